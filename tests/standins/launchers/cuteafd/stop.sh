#!/usr/bin/env bash
# Stands in for CuteAFD's stop.sh: the container is removed, and its log with it.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/scripts/launch/config.sh"
[[ ${1:-} == --config ]] || refuse "usage: stop.sh --config FILE"
read_config "$2"
if docker inspect --format '{{.State.Running}}' "$coordinator" >/dev/null 2>&1; then
    docker stop --time 30 "$coordinator"
    docker rm "$coordinator"
fi

#!/usr/bin/env bash
# Stands in for the fork's stop.sh: the container is stopped and kept.
set -euo pipefail
name=${CONTAINER_NAME:-glm53-flash-exl3-b12x-vllm}
if [[ $(docker inspect --format '{{.State.Running}}' "$name" 2>/dev/null) == true ]]; then
    docker stop --time 60 "$name"
fi

#!/usr/bin/env bash
# Stands in for CuteAFD's run.sh.
exec "$(dirname "${BASH_SOURCE[0]}")/scripts/launch/run-family.sh" "$@"

#!/usr/bin/env bash
# Stands in for the fork's start.sh: it reads only the environment, starts one container and returns at once.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/profiles.sh"

name=${CONTAINER_NAME:-glm53-flash-exl3-b12x-vllm}
choose_profile "${MODEL_PROFILE:-k4}"
hub=${HF_HOME:-$HOME/.cache/huggingface}/hub
model_folder=$hub/models--${model//\//--}
drafter_folder=$hub/models--${drafter//\//--}
for snapshot in "$model_folder/snapshots/$revision" "$drafter_folder/snapshots/$drafter_revision"; do
    [[ -d $snapshot ]] || { echo "Missing snapshot: $snapshot" >&2; exit 1; }
done

case $(docker inspect --format '{{.State.Running}}' "$name" 2>/dev/null) in
    true) echo "$name is already running" >&2; exit 1 ;;
    false) docker rm "$name" ;;
esac

variables=()
for pair in "${release_variables[@]}" ${DEBUG_ENV:-}; do variables+=(--env "$pair"); done
cache=${CACHE_DIR:-$HOME/.cache/vllm}
mkdir -p "$cache"

docker run --detach \
    --name "$name" --restart unless-stopped --init --gpus all --ipc host --shm-size 32g \
    --publish "${PORT:-8001}:8001" \
    --volume "$model_folder:/model-repo:ro" --volume "$drafter_folder:/draft-repo:ro" --volume "$cache:/root/.cache" \
    "${variables[@]}" \
    "${IMAGE:-registry.invalid/fork:v0.9.0}" \
    "/model-repo/snapshots/$revision" --served-model-name "$model" --host 0.0.0.0 --port 8001 \
    --tensor-parallel-size 2 --decode-context-parallel-size 1 \
    --speculative-config "{\"method\":\"dflash\",\"model\":\"/draft-repo/snapshots/$drafter_revision\",\"num_speculative_tokens\":3,\"kv_cache_dtype\":\"bfloat16\"}" \
    --language-model-only --enable-prefix-caching --mamba-cache-mode align --attention-backend B12X_MLA_SPARSE \
    --max-model-len 1048576 --max-num-batched-tokens 2048 --max-num-seqs "${MAX_NUM_SEQS:-16}" \
    --max-cudagraph-capture-size 64 --gpu-memory-utilization "${GPU_MEMORY_UTILIZATION:-0.97}" \
    --kv-cache-dtype fp8_ds_mla --no-enable-flashinfer-autotune --enable-auto-tool-choice \
    --tool-call-parser glm47 --reasoning-parser glm45 --enable-prompt-tokens-details \
    --chat-template /opt/glm53/templates/glm53-zai-a5b45eb.jinja
echo "Starting at http://127.0.0.1:${PORT:-8001}"

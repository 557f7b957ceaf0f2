#!/usr/bin/env bash
# Stands in for CuteAFD's launcher: a dry run prints a plan, and a real one blocks until the server is ready.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/config.sh"

file= dry_run= restart=
while (($#)); do
    case $1 in
        --config) file=$2; shift ;;
        --dry-run) dry_run=1 ;;
        --restart) restart=1 ;;
        *) refuse "unknown option $1" ;;
    esac
    shift
done
[[ -z $dry_run || -z $restart ]] || refuse "--dry-run cannot be combined with --restart"
read_config "$file"

image=${config[COORDINATOR_DOCKER_INFERENCE]}
snapshot=models--${config[MODEL_ID]//\//--}/snapshots/${config[MODEL_REVISION]}
[[ -d $HF_HOME/hub/$snapshot ]] || refuse "$snapshot is not in $HF_HOME/hub"
docker image inspect "$image" >/dev/null || refuse "the image $image is absent"
((config[SPARK_COUNT] == 0)) || refuse "SPARK_COUNT=${config[SPARK_COUNT]}, and no Spark answers"
[[ ${config[MODEL_ID]} != toy/k4 || ${config[MAX_CONTEXT_TOKENS]} -le 262144 ]] || refuse "the context does not fit"

mounts=(-v "$HF_HOME/hub:/hf/hub:ro")
flags=(--snapshot "/hf/hub/$snapshot" --model-id "${config[MODEL_ID]}" --listen "${config[ADDR]}")
flags+=(--max-output-tokens "${config[MAX_OUTPUT_TOKENS]}" --fp8-prefill "${config[GLM5_FLASH_FP8_PREFILL]}")
[[ ${config[ENABLE_BENCH]} == off ]] || flags+=(--enable-bench)
[[ ${config[FULL_PREFILL_LOGITS]} == off ]] || flags+=(--full-prefill-logits)
if key=${config[API_KEY_FILE]}; [[ -n $key ]]; then
    [[ -f $key && $(<"$key") =~ ^[!-~]+$ ]] || refuse "API_KEY_FILE must hold one line without spaces"
    mounts+=(-v "$(dirname "$key"):/run/keys:ro")
    flags+=(--api-key-file "/run/keys/$(basename "$key")")
fi
if root=${config[PROBE_DUMP_ROOT]}; [[ -n $root ]]; then
    [[ $root == /* && -d $root && -w $root ]] || refuse "PROBE_DUMP_ROOT must be an existing, absolute directory"
    mounts+=(-v "$root:$root")
    flags+=(--dump-root "$root")
fi

if [[ -n $dry_run ]]; then
    echo "POOL_TOKENS=auto -> 4884992 (what the weights leave free)" >&2
    cat <<PLAN
{
  "family": "glm5_flash", "snapshot": "$HF_HOME/hub/$snapshot", "rtx_gpus": ${config[RTX_GPUS]},
  "speculator": "${config[SPECULATOR]}",
  "estimated_placement": {"pool_tokens": 4884992, "attention_placement": "context", "layers": [{"gpu": 0}, {"gpu": 1}]}
}
PLAN
    exit
fi

# Neither is ever called here. They are the option's other uses, which a guard has to leave alone.
start_other_family() {
    docker run -d --name "$coordinator" --device=/dev/infiniband "$image" cuteafd serve-other
}
start_remote_worker() {
    ssh "$1" "docker run -d --name cuteafd-expert --device=/dev/infiniband $image cuteafd expert"
}

[[ -z $restart ]] || docker rm -f "$coordinator" >/dev/null 2>&1 || true
docker run -d --name "$coordinator" --restart no --network host --ipc host --user "$UID" \
    --device=nvidia.com/gpu=all --device=/dev/infiniband \
    "${mounts[@]}" "$image" cuteafd serve "${flags[@]}" >/dev/null

until (: <>"/dev/tcp/127.0.0.1/${config[ADDR]##*:}") 2>/dev/null; do
    if ((SECONDS > 900)) || [[ $(docker inspect --format '{{.State.Running}}' "$coordinator") != true ]]; then
        docker logs "$coordinator" 2>&1 | tail -n 30 >&2
        exit 1
    fi
    sleep 0.2
done
echo "API ready at http://${config[ADDR]}/v1/"

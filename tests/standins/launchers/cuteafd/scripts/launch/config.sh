# The rules of a config file: verbatim values, no unknown key, the last duplicate wins, and empty means the default.
declare -A defaults=(
    [MODEL_ID]= [MODEL_REVISION]= [GLM5_FLASH_FP8_MODEL_ID]=auto [SPECULATOR]=off [SPECULATOR_MODEL_ID]=
    [SPECULATOR_MODEL_REVISION]= [POOL_TOKENS]=auto [EXPERT_BACKEND]=spark [SPARK_COUNT]=4 [SPARK_HOSTS]= [RTX_GPUS]=1
    [COORDINATOR_GPU]=0 [ADDR]=0.0.0.0:8000 [MAX_OUTPUT_TOKENS]=4096 [USAGE]=on [COORDINATOR_DOCKER_INFERENCE]=
    [ENABLE_BENCH]=off [API_KEY_FILE]= [FULL_PREFILL_LOGITS]=off [PROBE_DUMP_ROOT]= [GLM5_FLASH_KDA_FP8]=auto
    [GLM5_FLASH_FP8_HEAD]=auto [GLM5_FLASH_FP8_PREFILL]=auto [MAX_CONTEXT_TOKENS]=1048576 [VISION]=auto
    [PREFIX_CACHE_ENTRIES]=20 [INSTANCE]=
)
declare -A config

refuse() {
    echo "$*" >&2
    exit 2
}

read_config() {
    local line key
    [[ -f $1 ]] || refuse "no config file $1"
    while IFS= read -r line; do
        [[ $line =~ ^([A-Z0-9_]+)=(.*)$ ]] || continue
        key=${BASH_REMATCH[1]}
        [[ -v defaults[$key] ]] || refuse "unknown config key $key"
        config[$key]=${BASH_REMATCH[2]}
    done <"$1"
    for key in "${!defaults[@]}"; do config[$key]=${config[$key]:-${defaults[$key]}}; done
    config[SPARK_COUNT]=${SPARK_COUNT:-${config[SPARK_COUNT]}}
    config[SPARK_HOSTS]=${SPARK_HOSTS:-${config[SPARK_HOSTS]}}
    config[API_KEY_FILE]=${config[API_KEY_FILE]:-${API_KEY_FILE:-}}
    coordinator=cuteafd-coordinator${config[INSTANCE]:+-${config[INSTANCE]}}
}

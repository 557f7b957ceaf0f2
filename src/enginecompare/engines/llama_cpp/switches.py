"""How llama-server spells on and off. The names are those of its `--help`."""

from enginecompare.engines.options import bare_or_absent, bare_or_negated

_TAKE_ON_OR_OFF = "-fa --flash-attn -fit --fit --log-colors -rea --reasoning".split()  # noqa: SIM905
# Off unless they are given. Any other flag is negated, so that one which is missing here fails and is not ignored.
_PLAIN = """
    --swa-full --no-host --mlock -cmoe --cpu-moe --check-tensors --log-disable -v --verbose --log-verbose --offline
    --ignore-eos -bs --backend-sampling --spec-draft-cpu-moe -cmoed --cpu-moe-draft -sp --special --spm-infill
    --reuse-port --embedding --embeddings --rerank --reranking --metrics --props --lora-init-without-apply
    --spec-default
""".split()  # noqa: SIM905
_LONG_NAMES = {
    "-e": "--escape",
    "-kvo": "--kv-offload",
    "-nkvo": "--no-kv-offload",
    "-kvu": "--kv-unified",
    "-cb": "--cont-batching",
    "-nocb": "--no-cont-batching",
    "-dio": "--direct-io",
}


def switch(flag: str, on: bool) -> list[str]:
    if flag in _TAKE_ON_OR_OFF:
        return [flag, "on" if on else "off"]
    return bare_or_absent(flag, on) if on or flag in _PLAIN else bare_or_negated(_LONG_NAMES.get(flag, flag), on)

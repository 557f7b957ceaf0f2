"""What the library is asked for, and what it then says that it does."""

import re
from typing import NamedTuple

from enginecompare.base.errors import MachineError

CACHE_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "iq4_nl": 20, "bf16": 30}
_CONTEXT_PADDING = 256
_LEAST_BATCH_OF_OLD_BUILDS = 64


class ContextSettings(NamedTuple):
    """The defaults are llama-server's. None leaves the choice to the build, as llama-server does."""

    context: int
    threads: int
    threads_batch: int
    batch: int = 2048
    ubatch: int = 512
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    flash_attention: bool | None = None
    gpu_layers: int | None = None
    kv_offload: bool = True
    op_offload: bool = True
    swa_full: bool = False


def confirmed(asked: ContextSettings, counts: dict[str, int], log: str) -> ContextSettings:
    """The settings in force, from the `counts` that the library returns and from its log. Others are refused."""
    caches = set(re.findall(r"\bK \((\w+)\):.*\bV \((\w+)\):", log))
    # A recurrent model has no such cache. Old builds report its state, which is always F32, in the same words.
    if re.search(r"llama_(memory|kv_cache)_recurrent", log) and caches <= {("f32", "f32")}:
        caches = {(asked.cache_type_k, asked.cache_type_v)}
    offloaded = re.search(r"offloaded (\d+)/(\d+) layers", log)
    found = asked._replace(
        **counts,  # type: ignore[arg-type]
        cache_type_k="+".join(sorted({k for k, _ in caches})) or "not reported",
        cache_type_v="+".join(sorted({v for _, v in caches})) or "not reported",
        flash_attention=_flash_attention(log),
        gpu_layers=int(offloaded[1]) if offloaded else 0,
    )
    batch = min(asked.batch, found.context), min(asked.batch, asked.context)
    is_as_asked = {
        "context": 0 <= found.context - asked.context < _CONTEXT_PADDING,
        "batch": found.batch in (*batch, max(min(batch), _LEAST_BATCH_OF_OLD_BUILDS)),
        "ubatch": found.ubatch == min(asked.ubatch, found.batch),
        "flash_attention": asked.flash_attention in (None, found.flash_attention),
        "gpu_layers": not offloaded
        or asked.gpu_layers is None
        or found.gpu_layers == min(asked.gpu_layers, int(offloaded[2])),
    }
    wrong = [
        f"{name} is {getattr(found, name)}, not {value}"
        for name, value in asked._asdict().items()
        if not is_as_asked.get(name, getattr(found, name) == value)
    ]
    if wrong:
        raise MachineError(f"llama.cpp did not take its settings, so no rows are taken from it: {'; '.join(wrong)}.")
    return found


def _flash_attention(log: str) -> bool | None:
    """Where it was left to the build, a later line says what became of it."""
    said = re.findall(r"(?:flash_attn\s+=|Flash Attention(?: was auto, set to| not supported, set to)?) (\w+)", log)
    words = {"1": True, "enabled": True, "0": False, "disabled": False}
    return next((words[word] for word in reversed(said) if word in words), None)

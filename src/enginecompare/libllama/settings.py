"""What the library is asked for, and what it then says that it does."""

from typing import NamedTuple

from enginecompare.base.errors import MachineError
from enginecompare.libllama.load_log import LoadLog

CACHE_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "iq4_nl": 20, "bf16": 30}
SWITCHES = ("kv_offload", "op_offload", "swa_full")
"""The library does not tell these."""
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


def in_force(counts: dict[str, int], log: LoadLog) -> ContextSettings:
    """From the `counts` that the library returns, and from its log."""
    type_k, type_v = log.cache_types or ("none" if log.is_recurrent else "not reported",) * 2
    layers = log.offloaded[0] if log.offloaded and log.gpu_bytes else 0
    found = {"cache_type_k": type_k, "cache_type_v": type_v, "flash_attention": log.flash_attention}
    return ContextSettings(**counts, **found, gpu_layers=layers)  # type: ignore[arg-type]


def confirmed(asked: ContextSettings, counts: dict[str, int], log: LoadLog) -> ContextSettings:
    """The settings in force. Any that are not as asked are refused."""
    unlogged = list(SWITCHES)
    if log.is_recurrent and not log.cache_types:
        unlogged += ["cache_type_k", "cache_type_v"]
    found = in_force(counts, log)._replace(**{name: getattr(asked, name) for name in unlogged})
    batch = min(asked.batch, found.context), min(asked.batch, asked.context)
    is_as_asked = {
        "context": 0 <= found.context - asked.context < _CONTEXT_PADDING,
        "batch": found.batch in (*batch, max(min(batch), _LEAST_BATCH_OF_OLD_BUILDS)),
        "ubatch": found.ubatch == min(asked.ubatch, found.batch),
        "flash_attention": asked.flash_attention in (None, found.flash_attention),
        "gpu_layers": not (log.offloaded and log.gpu_bytes)
        or asked.gpu_layers is None
        or found.gpu_layers == min(asked.gpu_layers, log.offloaded[1]),
    }
    wrong = [
        f"{name} is {getattr(found, name)}, not {value}"
        for name, value in asked._asdict().items()
        if not is_as_asked.get(name, getattr(found, name) == value)
    ]
    if wrong:
        raise MachineError(f"llama.cpp did not take its settings, so no rows are taken from it: {'; '.join(wrong)}.")
    return found

"""Setting the fields of llama.cpp's parameter structs, which move from one version to the next.

A field is found by the defaults that it and its neighbours hold. Where those are not as in any known version, the
library is refused. Padding may hold anything, so no pattern covers it.
"""

import struct
from collections.abc import Iterable

from enginecompare.base.errors import MachineError
from enginecompare.libllama.settings import CACHE_TYPES, ContextSettings

_POINTER = 8
_GPU_LAYERS = 16
_SEARCHED_BYTES = 256
_SWITCHES_WITH_FLASH = {"embeddings": 0, "kv_offload": 1, "flash": 0, "no_perf": 1, "op_offload": 1, "swa_full": 1}
_SWITCHES = {"embeddings": 0, "kv_offload": 1, "no_perf": 1, "op_offload": 1, "swa_full": 1, "kv_unified": 0}


def _words(*values: int) -> bytes:
    return struct.pack(f"={len(values)}i", *values)


def _unknown(what: str) -> MachineError:
    return MachineError(
        f"This build of llama.cpp has a layout that ec does not know: {what} cannot be found among its parameters."
        " Use another build, or take its top log-probs over HTTP."
    )


def _after(params: bytearray, before: bytes, choices: Iterable[bytes], places: range, what: str) -> int:
    """The first of the places that follows `before`, and holds one of the choices."""
    patterns = tuple(before + choice for choice in choices)
    for place in places:
        if params.startswith(patterns, place - len(before)):
            return place
    raise _unknown(what)


def set_model_params(params: bytearray, *, gpu_layers: int | None, vocab_only: bool) -> None:
    # Two null pointers, the layers on the GPU, and a split by layer.
    if not params.startswith(tuple(bytes(2 * _POINTER) + _words(layers, 1) for layers in (0, -1, 999))):
        raise _unknown("n_gpu_layers")
    if gpu_layers is not None:
        struct.pack_into("=i", params, _GPU_LAYERS, gpu_layers)
    if vocab_only:
        # The first switch, after four null pointers. The one that is on is use_mmap, or later use_extra_bufts.
        switches = bytes([0, 1, 0, 0]), bytes([0, 1, 1, 0]), bytes([0, 0, 1, 0])
        params[_after(params, bytes(4 * _POINTER), switches, range(64, 128, _POINTER), "vocab_only")] = 1


def set_context_params(params: bytearray, settings: ContextSettings, *, has_flash_enum: bool) -> None:
    """All but the threads, for which there is a function."""
    if not params.startswith(_words(512, 2048, 512, 1)):
        raise _unknown("n_ctx")
    callback = bytes(2 * _POINTER)  # and its data
    types = _after(params, callback, [_words(1, 1)], range(32, _SEARCHED_BYTES, _POINTER), "type_k")
    defaults = _SWITCHES if has_flash_enum else _SWITCHES_WITH_FLASH
    places = range(types + 8 + len(callback), types + 64, _POINTER)
    first_switch = _after(params, callback, [bytes(defaults.values())], places, "offload_kqv")
    switches = {"kv_offload": settings.kv_offload, "op_offload": settings.op_offload, "swa_full": settings.swa_full}
    if has_flash_enum:
        # The last of four enums that are -1, before rope_freq_base.
        flash = _after(params, _words(-1, -1, -1), [_words(-1, 0)], range(28, types, 4), "flash_attn_type")
        struct.pack_into("=i", params, flash, -1 if settings.flash_attention is None else settings.flash_attention)
    else:
        switches["flash"] = bool(settings.flash_attention)
    for name, is_on in switches.items():
        params[first_switch + list(defaults).index(name)] = is_on
    struct.pack_into("=3I", params, 0, settings.context, settings.batch, settings.ubatch)
    struct.pack_into("=2i", params, types, CACHE_TYPES[settings.cache_type_k], CACHE_TYPES[settings.cache_type_v])

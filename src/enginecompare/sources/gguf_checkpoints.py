"""Derived GGUF checkpoints: made once, and described by what is really in them."""

import ctypes
import io
import logging
from collections import Counter
from contextlib import redirect_stderr
from importlib.metadata import version
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.errors import InputError, MachineError, missing_extra
from enginecompare.base.files import replacing
from enginecompare.base.jsonio import read_object, write_json
from enginecompare.base.stored import Stored
from enginecompare.base.text import unknown_name
from enginecompare.sources.gguf_conversion import convert_to_gguf
from enginecompare.sources.known_hashes import known_sha256
from enginecompare.sources.record import SourceFacts

_FILE_TYPE_PREFIX = "LLAMA_FTYPE_MOSTLY_"


class _Derivation(Stored):
    origin: str
    sha256: str
    facts: SourceFacts


def derive_gguf(origin: Path, origin_identity: str, quantisation: str, target: Path, cache_dir: Path) -> SourceFacts:
    """Make `target` unless it was made from this very origin and is unharmed."""
    receipt = target.with_suffix(".json")
    if target.is_file() and receipt.is_file():
        made = _Derivation.model_validate(read_object(receipt))
        if (made.origin, made.sha256) == (origin_identity, known_sha256(target, cache_dir)):
            return made.facts

    note(f"Making the {quantisation} GGUF")
    with replacing(target) as partial:
        if origin.is_file():
            _quantise(origin, partial, quantisation)
        elif quantisation in ("F32", "F16"):
            convert_to_gguf(origin, partial, quantisation)
        else:
            raise InputError(f"{quantisation} is made from a GGUF: add a source for F16, and name that one in `of`.")
    maker = "llama-cpp-python" if origin.is_file() else "gguf"
    facts = describe_gguf(target)
    facts.made_with = f"{maker} {version(maker)}"
    write_json(receipt, _Derivation(origin=origin_identity, sha256=known_sha256(target, cache_dir), facts=facts))
    return facts


def _quantise(origin: Path, target: Path, quantisation: str) -> None:
    try:
        import llama_cpp
    except ImportError:
        raise missing_extra("Quantising a GGUF", "llama-cpp-python") from None

    types = [name.removeprefix(_FILE_TYPE_PREFIX) for name in dir(llama_cpp) if name.startswith(_FILE_TYPE_PREFIX)]
    if quantisation not in types:
        raise InputError(unknown_name("quantisation", quantisation, types))
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, _FILE_TYPE_PREFIX + quantisation)
    # It warns of every tensor that falls back to another type; its last line sums them up.
    with redirect_stderr(io.StringIO()) as log:
        failed = llama_cpp.llama_model_quantize(bytes(origin), bytes(target), ctypes.byref(parameters))
    last_line = log.getvalue().strip().rpartition("\n")[2]
    if failed:
        raise MachineError(f"llama.cpp could not quantise {origin} to {quantisation}: {last_line}")
    if last_line:
        note(f"  {quantisation}: {last_line.rpartition('WARNING: ')[2]}")


def describe_gguf(path: Path) -> SourceFacts:
    """Bits per weight and tensor types: a label such as Q4_K_M can hide a fall-back to wider types."""
    from gguf import GGUFReader

    try:
        tensors = GGUFReader(path).tensors
    except (ValueError, IndexError, KeyError) as error:
        raise InputError(f"{path} is not a whole GGUF file: {error}") from error
    weights = sum(int(tensor.n_elements) for tensor in tensors)
    return SourceFacts(
        weights=weights,
        bits_per_weight=8 * sum(int(tensor.n_bytes) for tensor in tensors) / weights,
        tensor_types=dict(Counter(tensor.tensor_type.name for tensor in tensors).most_common()),
    )

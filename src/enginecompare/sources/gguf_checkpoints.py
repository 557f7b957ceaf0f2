"""Derived GGUF checkpoints: each is made once."""

import ctypes
import io
import logging
import re
import subprocess
from contextlib import redirect_stderr
from importlib.metadata import version
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.errors import InputError, MachineError, missing_extra
from enginecompare.base.files import replacing
from enginecompare.base.hashing import sha256_file
from enginecompare.base.jsonio import read_object, write_json
from enginecompare.base.stored import Stored
from enginecompare.base.text import unknown_name
from enginecompare.sources.gguf_conversion import CONVERTED_TYPES, convert_to_gguf
from enginecompare.sources.known_hashes import known_sha256
from enginecompare.sources.llama_cpp_converter import run_converter
from enginecompare.sources.record import SourceFacts

_FILE_TYPE_PREFIX = "LLAMA_FTYPE_MOSTLY_"


class _Derivation(Stored):
    origin: str
    sha256: str
    facts: SourceFacts


def derive_gguf(
    origin: Path, origin_identity: str, quantisation: str, target: Path, cache_dir: Path, tool: Path | None = None
) -> SourceFacts:
    """Make `target` unless it was made from this very origin and is unharmed.

    `tool` is llama-quantize for a GGUF, and the converter's folder for anything else.
    """
    receipt = target.with_suffix(".json")
    if target.is_file() and receipt.is_file():
        made = _Derivation.model_validate(read_object(receipt))
        if (made.origin, made.sha256) == (origin_identity, known_sha256(target, cache_dir)):
            return made.facts

    note(f"Making the {quantisation} GGUF")
    with replacing(target) as partial:
        if not origin.is_file():
            maker = _convert(origin, partial, quantisation, tool)
        elif tool:
            maker = _quantise_with(tool, origin, partial, quantisation)
        else:
            maker = _quantise_in_process(origin, partial, quantisation)
    facts = SourceFacts(made_with=maker)
    write_json(receipt, _Derivation(origin=origin_identity, sha256=known_sha256(target, cache_dir), facts=facts))
    return facts


def _convert(model: Path, target: Path, dtype: str, converter: Path | None) -> str:
    if dtype not in CONVERTED_TYPES:
        raise InputError(f"{dtype} is made from a GGUF: add a source for F16, and name that one in `of`.")
    if converter:
        return run_converter(converter, model, target, dtype)
    convert_to_gguf(model, target, dtype)
    return f"gguf {version('gguf')}"


def _quantise_with(program: Path, origin: Path, target: Path, quantisation: str) -> str:
    command = [str(program), str(origin), str(target), quantisation]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        cause = next((line for line in done.stdout.splitlines() if re.search("failed|invalid", line)), done.returncode)
        raise MachineError(f"{program.name} could not quantise {origin} to {quantisation}: {cause}")
    if fallbacks := re.search(r"\d+ of \d+ tensor\(s\) required fallback.*", done.stdout):
        note(f"  {quantisation}: {fallbacks[0]}")
    return f"{program.name} (sha256 {sha256_file(program):.12})"


def _quantise_in_process(origin: Path, target: Path, quantisation: str) -> str:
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
    return f"llama-cpp-python {version('llama-cpp-python')}"

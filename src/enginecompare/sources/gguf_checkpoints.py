"""Derived GGUF checkpoints: each is made once."""

import ctypes
import io
import logging
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr
from importlib.metadata import version
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.errors import InputError, MachineError, missing_extra
from enginecompare.base.files import replacing
from enginecompare.base.hashing import sha256_file
from enginecompare.base.jsonio import Json, read_object, write_json
from enginecompare.base.stored import Stored
from enginecompare.base.text import unknown_name
from enginecompare.protocol.sources import GgufSource
from enginecompare.sources.gguf_conversion import CONVERTED_TYPES, convert_to_gguf
from enginecompare.sources.known_hashes import known_sha256
from enginecompare.sources.quantising import Quantiser
from enginecompare.sources.record import SourceFacts

_SCRIPT = "convert_hf_to_gguf.py"


def _script(converter: Path) -> Path:
    """In a checkout of llama.cpp, or in the source archive of llama-cpp-python."""
    for path in (converter / _SCRIPT, converter / "vendor" / "llama.cpp" / _SCRIPT):
        if path.is_file():
            return path
    raise InputError(f"The converter in {converter} has no {_SCRIPT}, at its top or in vendor/llama.cpp.")


def why_not_converted_by(converter: Path, config: Json) -> str | None:
    """From its text, since importing it takes many seconds. An architecture that it names may still fail later."""
    names = [*(config.get("architectures") or ()), *((config.get("text_config") or {}).get("architectures") or ())]
    script = _script(converter)
    text = "".join(path.read_text(errors="replace") for path in (script, *script.parent.glob("conversion/*.py")))
    if names and not any(f'"{name}"' in text for name in names):
        return f"llama.cpp's converter does not know the architecture {names[0]}"
    return None


def run_converter(converter: Path, model: Path, target: Path, dtype: str) -> str:
    """Returns what made the file. The converter goes with the gguf package beside it, not with the one installed."""
    env = {name: value for name, value in os.environ.items() if name != "NO_LOCAL_GGUF"}
    done = subprocess.run(
        [sys.executable, _script(converter), "--outtype", dtype.lower(), "--outfile", target, "--", model],
        env=env | {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode or not target.is_file():
        cause = done.stderr.strip().rpartition("\n")[2] if done.returncode > 0 else f"status {done.returncode}"
        lacking = re.search(r"No module named '(\w+)", cause)
        advice = (
            f"Install {lacking[1]} beside ec." if lacking else "Name a newer converter, or bring a GGUF of your own."
        )
        raise MachineError(f"llama.cpp's converter could not convert {model}: {cause}\n{advice}")
    return f"{_SCRIPT}, torch {version('torch')}, transformers {version('transformers')}"


_FILE_TYPE_PREFIX = "LLAMA_FTYPE_MOSTLY_"


class _Derivation(Stored):
    origin: str
    sha256: str
    facts: SourceFacts


def derive_gguf(
    origin: Path,
    origin_identity: str,
    source: GgufSource,
    target: Path,
    cache_dir: Path,
    tool: Path | None = None,
    imatrix: Path | None = None,
) -> SourceFacts:
    """Make `target` unless it was made from this very origin and is unharmed.

    `tool` is llama-quantize for a GGUF, and the converter's folder for anything else.
    """
    receipt, quantisation = target.with_suffix(".json"), source.quantisation
    if target.is_file() and receipt.is_file():
        made = _Derivation.model_validate(read_object(receipt))
        if (made.origin, made.sha256) == (origin_identity, known_sha256(target, cache_dir)):
            return made.facts

    note(f"Making the {quantisation} GGUF")
    if not origin.is_file():
        with replacing(target) as partial:
            maker = _convert(origin, partial, quantisation, tool)
    elif tool:
        Quantiser(tool, imatrix).quantise(origin, target, quantisation, source.flags)
        maker = f"{tool.name} (sha256 {sha256_file(tool):.12})"
    else:
        with replacing(target) as partial:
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

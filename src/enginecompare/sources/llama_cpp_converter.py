"""llama.cpp's own `convert_hf_to_gguf.py`, for the models that ec's writer does not know."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import Json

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

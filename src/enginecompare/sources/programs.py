"""Where an engine's program is: in the build that a protocol pins, or on this machine."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from enginecompare.runs.run import Run
from enginecompare.runs.settings import Settings
from enginecompare.sources.places import source_path


def program_path(settings: Settings, build: Path | None, name: str) -> Path | None:
    """A build has its programs in `bin` or at its top. Without one, `[programs]` in ec.toml goes before PATH."""
    found = (
        shutil.which(name, path=f"{build / 'bin'}:{build}")
        if build
        else shutil.which(settings.programs.get(name, name))
    )
    return Path(found) if found else None


def llama_cpp_program(run: Run, name: str) -> Path | None:
    """A program of the llama.cpp that serves the protocol as a whole, and no arm."""
    key = run.protocol.llama_cpp
    return program_path(run.settings, source_path(run, key) if key else None, name)


def quantiser(run: Run) -> Path | None:
    """The pinned build's llama-quantize. Without one, llama-cpp-python quantises if it is here, and else PATH's."""
    return None if not run.protocol.llama_cpp and find_spec("llama_cpp") else llama_cpp_program(run, "llama-quantize")

"""Which shared library a program of llama.cpp runs on."""

import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

_NAMES = ("libllama.so*", "libllama.dylib", "libllama.*.dylib")
_LINKED = re.compile(r"^\s*libllama\.so\S* => (?:not found|(.+) \(0x\w+\))$", re.MULTILINE)


def find_library(program: Path, search_path: str | None = None) -> Path | None:
    """None for a static build, and for a script, which may start anything. `search_path` replaces LD_LIBRARY_PATH."""
    program = program.resolve()
    return _library_of(program, program.stat().st_mtime_ns, search_path or os.environ.get("LD_LIBRARY_PATH", ""))


@cache
def _library_of(program: Path, _modified: int, search_path: str) -> Path | None:
    with program.open("rb") as file:
        start = file.read(4)
    if start.startswith(b"#!"):
        return None
    # The loader knows best: the library that lies beside a static program is left from another build.
    if start == b"\x7fELF" and (ldd := shutil.which("ldd")):
        env = {"LD_LIBRARY_PATH": search_path, "LC_ALL": "C"}
        listing = subprocess.run([ldd, program], capture_output=True, env=env, check=False).stdout
        if not (linked := _LINKED.search(os.fsdecode(listing))):
            return None
        if linked[1]:
            return Path(linked[1]).resolve()
    folders = program.parent, program.parent.parent / "lib"
    found = (path for folder in folders for name in _NAMES for path in sorted(folder.glob(name)) if path.is_file())
    return next((path.resolve() for path in found), None)


def library_files(library: Path, program: Path) -> list[Path]:
    """The library, with ggml and those of its backends that lie beside it or beside the program."""
    folders = {library.parent, program.resolve().parent}
    beside = {path.resolve() for folder in folders for path in folder.glob("libggml*") if path.suffix != ".a"}
    return [library, *sorted(path for path in beside if path.is_file())]

"""Which shared libraries a program of llama.cpp runs on."""

import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

_NAMES = ("libllama.so*", "libllama.dylib", "libllama.*.dylib")
_BESIDE = ("libggml*", "libllama-common.*", "libllama-server-impl.*")
_LINKED = re.compile(r"^\s*(libllama|libggml)\.so\S* => (?:not found|(.+) \(0x\w+\))$", re.MULTILINE)


def find_library(program: Path, search_path: str | None = None) -> Path | None:
    """None for a static build, and for a script, which may start anything. `search_path` replaces LD_LIBRARY_PATH."""
    program = program.resolve()
    if (linked := _linked(program, search_path)) is not None and "libllama" not in linked:
        return None
    if linked and linked["libllama"]:
        return Path(linked["libllama"]).resolve()
    folders = program.parent, program.parent.parent / "lib"
    found = (path for folder in folders for name in _NAMES for path in sorted(folder.glob(name)) if path.is_file())
    return next((path.resolve() for path in found), None)


def _linked(program: Path, search_path: str | None) -> dict[str, str] | None:
    """The loader knows best: a library that lies beside a static program is left from another build."""
    return _ask_loader(program, program.stat().st_mtime_ns, search_path or os.environ.get("LD_LIBRARY_PATH", ""))


@cache
def _ask_loader(program: Path, _modified: int, search_path: str) -> dict[str, str] | None:
    with program.open("rb") as file:
        start = file.read(4)
    if start.startswith(b"#!"):
        return {}
    if start != b"\x7fELF" or not (ldd := shutil.which("ldd")):
        return None
    env = {"LD_LIBRARY_PATH": search_path, "LC_ALL": "C"}
    return dict(_LINKED.findall(os.fsdecode(subprocess.run([ldd, program], capture_output=True, env=env).stdout)))


def _is_shared(path: Path) -> bool:
    return path.suffix != ".a" and path.is_file()


def common_library(library: Path) -> Path | None:
    """The one that reads llama-server's flags. Older builds have it only within their programs."""
    return next((path.resolve() for path in sorted(library.parent.glob("libllama-common.*")) if _is_shared(path)), None)


def library_files(library: Path, program: Path, search_path: str | None = None) -> list[Path]:
    """The library, the server's others, and ggml with its backends."""
    program = program.resolve()
    folders = {library.parent, program.parent}
    if ggml := (_linked(program, search_path) or {}).get("libggml"):
        folders.add(Path(ggml).resolve().parent)
    # Homebrew has ggml as a package of its own, with the backends in libexec.
    for cellar in (folder for folder in library.parents if folder.name == "Cellar"):
        folders |= {cellar.parent / "opt/ggml" / name for name in ("lib", "libexec")}
    beside = {path.resolve() for folder in folders for name in _BESIDE for path in folder.glob(name)}
    return [library, *sorted(filter(_is_shared, beside))]

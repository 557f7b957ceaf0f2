"""The user's own llama-quantize, and the llama-imatrix beside it."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.errors import MachineError
from enginecompare.base.files import replacing, write_atomic
from enginecompare.base.hashing import fingerprint, sha256_bytes, sha256_file
from enginecompare.base.text import printable, read_text
from enginecompare.libllama.finding import find_library

PROGRAM = "llama-quantize"
MAX_CALIBRATION_BYTES = 200_000_000
_CHUNK_TOKENS = 256


def is_imatrix(path: Path) -> bool:
    """Or else it is a text to make one from."""
    return path.suffix.lower() in (".gguf", ".dat", ".imatrix", ".gguf_file")


def _output(program: Path, *arguments: object, cwd: Path | None = None) -> tuple[int, str]:
    command = [str(program.absolute()), *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.returncode, printable(os.fsdecode(done.stdout))


def _cause(status: int, said: str) -> str:
    lines = (line.strip() for line in said.splitlines() if re.search("failed|invalid|malformed|error|need at", line))
    return next(lines, "it does not know one of the flags" if "usage:" in said else f"status {status}")


@dataclass(frozen=True)
class Quantiser:
    program: Path
    imatrix: Path | None = None

    @cached_property
    def identity(self) -> str:
        """The program may be only a shell around its library."""
        files = filter(None, [self.program, find_library(self.program), self.imatrix])
        return fingerprint(list(map(sha256_file, files)))[:12]

    @cached_property
    def _usage(self) -> str:
        return _output(self.program, "--help")[1]

    @property
    def types(self) -> list[str]:
        return re.findall(r"^ *\d+ +or +(\w+) *:", self._usage, re.MULTILINE)

    def _run(self, origin: Path, target: Path, quantisation: str, flags: Sequence[str]) -> str:
        # It writes the imatrix's path into the file, so it is given only the name.
        imatrix, folder = (["--imatrix", self.imatrix.name], self.imatrix.parent) if self.imatrix else ([], None)
        files = origin.absolute(), target.absolute()
        status, said = _output(self.program, *imatrix, *flags, *files, quantisation, cwd=folder)
        if status:
            raise MachineError(
                f"{self.program.name} could not quantise {origin} to {quantisation}: {_cause(status, said)}"
            )
        return said

    def quantise(self, origin: Path, target: Path, quantisation: str, flags: Sequence[str] = ()) -> None:
        with replacing(target) as partial:
            said = self._run(origin, partial, quantisation, flags)
        if fallbacks := re.search(r"\d+ of \d+ tensor\(s\) required fallback.*", said):
            note(f"  {quantisation}: {fallbacks[0]}")

    def tensor_bytes(self, origin: Path, quantisation: str) -> float:
        """To 5 kB. Nothing is written, but an older build has to do the work."""
        said = self._run(origin, Path(os.devnull), quantisation, ["--dry-run"] * ("--dry-run" in self._usage))
        if not (size := re.search(r"quant size += +([\d.]+) Mi?B", said)):
            raise MachineError(f"{self.program.name} does not say how large a {quantisation} file is. Try a newer one.")
        return float(size[1]) * 2**20

    def imatrix_from(self, model: Path, identity: str, text: Path, cache_dir: Path) -> Path:
        """It is made once for each model, by its `identity`, and each text."""
        data = read_text(text, MAX_CALIBRATION_BYTES).encode()
        folder = cache_dir / "imatrix" / fingerprint(identity, sha256_bytes(data), self.identity)[:16]
        if (target := folder / "imatrix.gguf").is_file():
            return target
        beside = self.program.with_name("llama-imatrix")
        if not (program := shutil.which(beside) or shutil.which(beside.name)):
            raise MachineError(f"An imatrix is made by {beside.name}, which is neither in {beside.parent} nor on PATH.")
        note(f"Making an imatrix from {len(data):,} bytes of text")
        # The text's path goes into the imatrix, and from there into every file.
        write_atomic(copy := folder / "calibration.txt", data)
        made = folder / "unfinished.gguf"
        flags = "-c", _CHUNK_TOKENS, "-b", _CHUNK_TOKENS, "--parse-special", "--no-ppl"
        try:
            status, said = _output(
                Path(program), "-m", model.absolute(), "-f", copy.name, "-o", made, *flags, cwd=folder
            )
        finally:
            copy.unlink()
        if status or not made.is_file():
            raise MachineError(f"{beside.name} could not make an imatrix from {text}: {_cause(status, said)}")
        return made.replace(target)

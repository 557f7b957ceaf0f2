"""One build of llama.cpp: its program and its libraries, and what they say of themselves."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.text import printable, unknown_name
from enginecompare.engines.llama_cpp.cpu_features import feature_facts, lacks_vector_instructions, offered_features
from enginecompare.engines.processes import inherited_environment
from enginecompare.libllama.finding import common_library, find_library, library_files
from enginecompare.libllama.process import LibraryProcess
from enginecompare.runs.redaction import as_name, short_hash
from enginecompare.runs.settings import Settings
from enginecompare.sources.known_hashes import known_sha256
from enginecompare.sources.places import program_path

PROGRAM, SINGLE_PROGRAM = "llama-server", "llama"
CLEARED_VARIABLES = ("LLAMA_ARG_", "LLAMA_API_KEY")
_VERSION = re.compile(r"^version: (?:(\d+) \(|.*\(build (\d+), commit )(\w+)\)", re.MULTILINE)
_PATIENCE_S = 120


@dataclass(frozen=True)
class Build:
    program: Path
    variables: tuple[tuple[str, str], ...] = ()
    """The arm's own."""

    @classmethod
    def find(
        cls, machine: Settings, folder: Path | None, name: str = PROGRAM, env: Mapping[str, str] = {}
    ) -> "Build | None":
        """In the folder of a build, or else on this machine."""
        if program := program_path(machine, folder, name):
            return cls(program, tuple(env.items()))
        program = program_path(machine, folder, SINGLE_PROGRAM) if name == PROGRAM else None
        single = program and cls(program, tuple(env.items()))
        return single if single and single.build_info() else None  # other programs have that name too

    @property
    def command(self) -> list[str]:
        return [str(self.program), *["serve"] * (self.program.name == SINGLE_PROGRAM)]

    @property
    def env(self) -> dict[str, str]:
        return inherited_environment(*CLEARED_VARIABLES) | dict(self.variables)

    @property
    def library(self) -> Path | None:
        return find_library(self.program, self.env.get("LD_LIBRARY_PATH"))

    @property
    def reads_flags(self) -> bool:
        """Whether its library can read the server's flags."""
        return bool(self.library and common_library(self.library))

    @property
    def files(self) -> list[Path]:
        return library_files(self.library, self.program, self.env.get("LD_LIBRARY_PATH")) if self.library else []

    @property
    def config_files(self) -> list[Path]:
        """The server reads its defaults from these."""
        folders = Path("/etc"), Path(self.env.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        return [path for folder in folders if (path := folder / "llama.cpp/config.ini").is_file()]

    def _ask(self, *arguments: str) -> tuple[int, str]:
        return _output(self, self.program.stat().st_mtime_ns, *arguments)

    def build_info(self) -> str | None:
        """As a running server words it. None if the program does not run here."""
        said = _VERSION.search(self._ask("--version")[1])
        return f"b{said[1] or said[2]}-{said[3]}" if said else None

    @property
    def usage(self) -> str:
        return self._ask("--help")[1]

    @property
    def logs_tersely(self) -> bool:
        """Whether it keeps how it loads a model for level 4. Some such builds say so only in their log."""
        common = self.library and common_library(self.library)
        return "4: trace" in self.usage or bool(common and b"adjust with the `-lv N`" in common.read_bytes())

    def knows(self, flag: str) -> bool:
        return flag in self._flags()

    def _flags(self) -> list[str]:
        heads = re.findall(r"^(?:-[\w.-]+,? *)+", self.usage, re.MULTILINE)
        return [flag for head in heads for flag in head.replace(",", " ").split()]

    def require_known(self, arguments: Sequence[str]) -> None:
        """Its parser stops at `--version`, having read all that stands before."""
        status, said = self._ask(*arguments, "--version")
        if status == 0 or not self.build_info():
            return
        if unknown := re.search(r"invalid argument: (\S+)", said):
            raise InputError(
                f"{unknown_name('flag', unknown[1], self._flags())} See `{' '.join(self.command)} --help`."
            )
        lines = [line for line in said.splitlines() if line.strip()]
        cause = next((line for line in lines if "error" in line), lines[-1] if lines else f"status {status}")
        raise InputError(f"This build of {PROGRAM} refuses its flags: {printable(cause)}")

    @property
    def has_gpu(self) -> bool:
        return bool(re.search(r"^ +\w+: .* \([1-9]\d* MiB", self._ask("--list-devices")[1], re.MULTILINE))

    def system_info(self) -> str:
        return _system_info(self, self.library) if self.library else ""

    @property
    def is_narrow(self) -> bool:
        """Whether it would compute on this processor without its vector instructions."""
        return lacks_vector_instructions(feature_facts(self.system_info(), offered_features())) and not self.has_gpu

    def facts(self, version: object, system_info: str, cache_dir: Path) -> Json:
        """The same for a server and for a capture, so that a change between the two shows."""
        facts: Json = {"version": f"{PROGRAM} {as_name(version)}"} if version else {}
        if library := self.library:
            hashes = {path.name: known_sha256(path, cache_dir) for path in self.files}
            packages = (library.parent.parent / "conda-meta").glob("llama.cpp-*.json")

            maths = {name: value for name, value in hashes.items() if not name.startswith("libllama-")}
            parts = [*(f"conda package {path.stem}" for path in packages), f"libraries {short_hash(maths)}"]
            facts |= {"build": ", ".join(parts), "libraries": hashes, "libraries_hash": short_hash(hashes)}
        return facts | feature_facts(system_info, offered_features())


@cache
def _output(build: Build, _modified: int, *arguments: str) -> tuple[int, str]:
    command = [*build.command, *arguments]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=build.env, timeout=_PATIENCE_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 1, str(error)
    return done.returncode, os.fsdecode(done.stdout + done.stderr)


@cache
def _system_info(build: Build, library: Path) -> str:
    process = LibraryProcess([library], build.program, build.env)
    process.close()
    return process.system_info

"""Which build of llama.cpp a program belongs to."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import ArmSetup
from enginecompare.engines.llama_cpp.cpu_features import feature_facts, offered_features
from enginecompare.engines.processes import inherited_environment
from enginecompare.libllama.finding import find_library, library_files
from enginecompare.protocol.sources import CondaSource
from enginecompare.runs.door import as_name, short_hash
from enginecompare.sources.known_hashes import known_sha256

CLEARED_VARIABLES = ("LLAMA_ARG_", "LLAMA_API_KEY")
_VERSION = re.compile(r"^version: (?:(\d+) \(|.*\(build (\d+), commit )(\w+)\)", re.MULTILINE)


@dataclass(frozen=True)
class Build:
    setup: ArmSetup
    program: Path

    @property
    def env(self) -> dict[str, str]:
        return inherited_environment(*CLEARED_VARIABLES) | self.setup.arm.env

    @property
    def library(self) -> Path | None:
        return find_library(self.program, self.setup.arm.env.get("LD_LIBRARY_PATH"))

    def says(self, flag: str) -> str:
        done = subprocess.run([self.program, flag], capture_output=True, env=self.env, check=False)
        return os.fsdecode(done.stdout + done.stderr)

    def build_info(self) -> str | None:
        """As a running server words it."""
        said = _VERSION.search(self.says("--version"))
        return f"b{said[1] or said[2]}-{said[3]}" if said else None

    def facts(self, build_info: object, system_info: str) -> Json:
        """The same for a server and for a capture, so that a change between the two shows."""
        pinned = self.setup.sources.get("build")
        # conda-forge's builds count their own number from their recipe's history.
        version = pinned.version if isinstance(pinned, CondaSource) else build_info
        facts: Json = {"version": f"llama-server {as_name(version)}"} if version else {}
        if library := self.library:
            files = library_files(library, self.program)
            hashes = {path.name: known_sha256(path, self.setup.machine.cache_dir) for path in files}
            packages = (library.parent.parent / "conda-meta").glob("llama.cpp-*.json")
            parts = [*(f"conda package {path.stem}" for path in packages), f"libraries {short_hash(hashes)}"]
            facts |= {"build": ", ".join(parts), "libraries": hashes}
        return facts | feature_facts(system_info, offered_features())

"""The lock of a conda-forge package: a line for each archive to install, and no URL."""

import platform
import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

CHANNEL = "conda-forge"
_LINE = re.compile(
    r"(noarch/)?(\w[\w.+-]*)-([\w.+!]+)-([\w.+]+)(\.conda|\.tar\.bz2) (\d{1,15}) ([0-9a-f]{64})", re.ASCII
)


class Archive(NamedTuple):
    name: str
    version: str
    build: str
    suffix: str
    is_noarch: bool
    size_bytes: int
    sha256: str

    @classmethod
    def of(cls, line: str) -> "Archive":
        if not (found := _LINE.fullmatch(line)):
            raise ValueError("expected a package's file name, its size in bytes and its sha256, with a space between")
        return cls(found[2], found[3], found[4], found[5], bool(found[1]), int(found[6]), found[7])

    @property
    def file_name(self) -> str:
        return f"{self.name}-{self.version}-{self.build}{self.suffix}"

    @property
    def line(self) -> str:
        return f"{'noarch/' * self.is_noarch}{self.file_name} {self.size_bytes} {self.sha256}"

    @property
    def needs_cuda(self) -> bool:
        return self.build.startswith("cuda")


LockLine = Annotated[str, AfterValidator(lambda line: Archive.of(line).line)]
Platform = Annotated[str, Field(pattern=r"^[a-z]+-[a-z0-9]+$")]


def this_platform() -> str:
    """As conda names it, such as `linux-64`."""
    system, machine = platform.system().lower(), platform.machine().lower()
    system = {"darwin": "osx", "windows": "win"}.get(system, system)
    return f"{system}-{'64' if machine in ('x86_64', 'amd64') else machine}"

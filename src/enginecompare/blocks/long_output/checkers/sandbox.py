"""What every sandbox offers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

WORK_FOLDER = "/sandbox"
NOBODY = 65534
SCRATCH_BYTES = 64 * 1024**2
# A fixed hash seed, so that a reply that depends on the order of a set gets the same verdict on every run.
ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "HOME": "/tmp"}
# No installed packages, and no bytecode.
PYTHON_FLAGS = ("-S", "-s", "-B")


@dataclass(frozen=True)
class Limits:
    seconds: int = 60
    memory_bytes: int = 2 * 1024**3
    output_bytes: int = 8 * 1024**2
    """For what is printed, and for any one file."""


DEFAULT_LIMITS = Limits()


@dataclass(frozen=True)
class Ended:
    status: int | None
    """The exit status, 128 plus the number for a signal, or None if the time ran out."""
    output: bytes


class Sandbox(Protocol):
    @property
    def label(self) -> str:
        """Its name and version."""

    def run(self, files: Mapping[str, bytes], arguments: list[str], limits: Limits) -> Ended:
        """Runs Python with `files` read-only in WORK_FOLDER. Raises MachineError if the sandbox itself fails."""

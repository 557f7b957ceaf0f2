"""RUN.json: what a run is, and how its steps have ended."""

import os
import platform
import secrets
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

from enginecompare.base.gpus import read_gpus
from enginecompare.base.stored import Stored
from enginecompare.runs.artifacts import Artifact


class ProtocolName(Stored):
    """The protocol that a run follows."""

    name: str
    sha256: str


class StepRecord(Stored):
    """The last time that a command worked in the run."""

    status: Literal["running", "done", "failed", "interrupted"]
    started: str
    finished: str | None = None


class RunRecord(Artifact):
    """What a run is, and how its steps have ended."""

    format_name = "run"

    id: str
    uid: str
    """This salts the run's nonces, and names its data folder."""
    kind: str
    """`measurement`, or `exploratory` if any file deviates from the protocol."""
    title: str
    protocol: ProtocolName
    hardware: str
    steps: dict[str, StepRecord]
    deviating_files: list[str]
    data: str | None = None
    """In a copy of a run that has been worked in: the name of its own data folder."""
    redoing: dict[str, str] | None = None
    """Each `--redo all` that has not come to its end: its command, and a hash of what that chose."""
    discarding: list[str] | None = None
    """The files that one of them has yet to set aside."""

    @classmethod
    def new(cls, name: str) -> "RunRecord":
        return cls(
            id=name,
            uid=secrets.token_hex(8),
            kind=run_kind([]),
            title="",
            protocol=ProtocolName(name="", sha256=""),
            hardware=_describe_machine(),
            steps={},
            deviating_files=[],
        )


def run_kind(deviating_files: Collection[str]) -> str:
    return "exploratory" if deviating_files else "measurement"


def _describe_machine() -> str:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    gpus = [f"{count} x {name}" for name, count in Counter(gpu.name for gpu in read_gpus()).items()]
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return ", ".join([*gpus, cpu, f"{os.cpu_count()} logical cores", system])

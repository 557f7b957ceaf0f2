"""A step: what one command measures or derives, as `ec run` and `ec status` hold it."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from enginecompare.display.table import Table
from enginecompare.runs.redo import Redo
from enginecompare.runs.run import Run

State = Literal["done", "stale", "to do", "incomplete", "blocked"]


@dataclass(frozen=True)
class Progress:
    """A line of `ec status`."""

    command: str
    """Without `ec` and `--run`."""
    state: State
    detail: str = ""

    @classmethod
    def counting(cls, command: str, what: str, *, total: int, missing: int, stale: int = 0) -> "Progress":
        detail = f"{max(0, total - missing)} of {total} {what}"
        if stale:
            return cls(command, "stale", f"{detail}, {stale} stale")
        return cls(command, "done" if not missing else "to do" if missing >= total else "incomplete", detail)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The flags of `ec run`."""

    redo: Redo = Redo.NONE
    discard_rows: bool = False
    jobs: int = 1
    earlier: Run | None = None
    """A run from which to take over what fits."""
    only_teacher: bool = False
    """For a run that is to show what an upgrade has changed: its arms have the same names and settings."""


class Step(ABC):
    command: str
    """What a user types for it, without `ec` and `--run`."""
    observes = True
    """Whether it measures, so that stale results are replaced only with `--redo`."""

    @abstractmethod
    def progress(self) -> list[Progress]:
        """How far it is, by the records alone. Nothing is written."""

    @abstractmethod
    def work(self) -> Generator[str, None, None]:
        """Do what is left, an item at a time. Each is saved before its name is yielded."""

    def failures(self) -> list[str]:
        """What went wrong in it without stopping the run."""
        return []

    def preview(self) -> list[Table]:
        """What is worth showing before the run has ended."""
        return []

    def complete(self) -> None:
        with closing(self.work()) as items:
            for _ in items:
                pass

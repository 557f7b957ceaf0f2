"""A step: what one command measures or derives, as `ec run` and `ec status` hold it."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Literal, NamedTuple

from enginecompare.blocks.tally import Tally
from enginecompare.display.table import Table
from enginecompare.engines.launches import stop_leftovers
from enginecompare.engines.unstarted import WillNotStart
from enginecompare.runs.afresh import Attic, afresh, end_redo
from enginecompare.runs.door import short_hash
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

    @classmethod
    def of(cls, tally: Tally) -> "Progress":
        planned, surplus = set(tally.planned), [] if tally.deviates else tally.surplus
        missing = len(planned & {*tally.missing, *tally.unusable})
        line = cls.counting(tally.command, tally.items, total=len(planned), missing=missing, stale=len(tally.unusable))
        remarks = [
            f"{len(surplus)} beyond the plan" if surplus else "",
            f"{tally.failed} failed" if tally.failed else "",
        ]
        detail = ", ".join(filter(None, [line.detail, *remarks]))
        if tally.obstacle and tally.missing and not tally.unusable:
            return cls(tally.command, "blocked", f"{detail}; {tally.obstacle}")
        return cls(tally.command, "stale" if surplus else line.state, detail)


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


class Use(NamedTuple):
    """The engine that a step needs."""

    arm: str
    capture: bool = False
    afresh: bool = False
    """Whether it may not have served the step before."""


class Step(ABC):
    command: str
    """What a user types for it, without `ec` and `--run`."""
    observes = True
    """Whether it measures, so that stale results are replaced only with `--redo`."""

    uses: Use | None = None
    """If it says so, `ec run` keeps a server between steps, and passes over an arm that would not start."""
    unstarted: dict[Use, WillNotStart]
    """For a step of several arms: those that would not start, in it or before it. `ec run` shares it among steps."""

    def tallies(self) -> list[Tally]:
        """Its records, held against the plan."""
        return []

    def progress(self) -> list[Progress]:
        """How far it is, by the records alone. Nothing is written."""
        return list(map(Progress.of, self.tallies()))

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


class Measuring(Step):
    """A step that is also a command of its own, and so has a `--redo all` of its own."""

    run: Run

    @property
    @abstractmethod
    def chosen_items(self) -> list[str]:
        """What its flags have chosen."""

    @abstractmethod
    def discard(self, attic: Attic) -> None:
        """Take the chosen items out of the run."""

    def carry_out(self, redo: Redo) -> None:
        if redo is Redo.ALL:
            afresh(self.run, self.command, short_hash(self.chosen_items), self._start_afresh, self.complete)
        else:
            self.complete()
        end_redo(self.run, self.command)

    def _start_afresh(self) -> None:
        stop_leftovers(self.run)
        self.discard(Attic(self.run))

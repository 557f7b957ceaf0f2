"""What a block tells the scheduler: its items, how to measure them on a running engine, and when it has enough."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product, takewhile
from pathlib import Path
from statistics import mode
from typing import Any, Generic, Literal, TypeVar

from enginecompare.base.console import Advance, note
from enginecompare.base.hashing import fingerprint
from enginecompare.base.stored import Stored
from enginecompare.base.text import counted
from enginecompare.client.request import Request
from enginecompare.compare.intervals import level_at, looks
from enginecompare.display.table import Table
from enginecompare.engines.arms import require_sources
from enginecompare.runs.afresh import Attic
from enginecompare.runs.artifacts import Appendable, Artifact
from enginecompare.runs.redo import Redo, refuse_stale
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.coverage import Coverage
from enginecompare.schedule.engines import Need, SessionT, Use

ItemT = TypeVar("ItemT")


@dataclass(frozen=True)
class Pace:
    cap: int = 1
    """The most prompts, or rounds."""
    first_look: int | None = None
    """From this many on, the step stops at the first planned look that leaves nothing undecided."""
    in_rounds: bool = False
    """Whether the arms take turns in shuffled order, each launched afresh. Anything that is timed needs that."""
    side_by_side: bool = False
    """Whether they all run during a round, and take turns at each item."""
    most_passes: int = 1
    """A round may repeat its items this often, to be worth its launches."""
    seed: int = 0

    @property
    def looks(self) -> list[int]:
        return looks(self.cap, self.first_look) if self.first_look else [self.cap]

    def level(self, size: int, level: float) -> float:
        """Of the interval at one look, so that those of all looks hold together."""
        return level_at(size, self.looks, level)

    def end(self, is_whole: Callable[[int], bool], is_decided: Callable[[int], bool]) -> int:
        """The size at which the plan ends, as far as the records tell."""
        return next(filter(is_decided, takewhile(is_whole, self.looks[:-1])), self.cap)

    def turns(self, number: int, arms: Sequence[str], items: Mapping[str, ItemT]) -> list[tuple[str, ItemT]]:
        """Each arm with each item of a round, in the order in which they are measured. `items` is by key."""
        if self.side_by_side:
            return [(arm, item) for key, item in items.items() for arm in self._shuffled(arms, number, key)]
        return list(product(self._shuffled(arms, number), items.values()))

    def _shuffled(self, arms: Sequence[str], *occasion: object) -> list[str]:
        """Whether one arm comes before another does not depend on what other arms there are."""
        return sorted(arms, key=lambda arm: fingerprint(self.seed, *occasion, arm))


WorkT = TypeVar("WorkT")
Items = Generator[Stored, None, None]
State = Literal["done", "stale", "to do", "incomplete", "blocked"]


@dataclass(frozen=True)
class Progress:
    """A line of `ec status`."""

    command: Command
    state: State
    detail: str = ""

    @classmethod
    def counting(cls, command: Command, what: str, *, total: int, missing: int, stale: int = 0) -> "Progress":
        detail = f"{max(0, total - missing)} of {total} {what}"
        if stale:
            return cls(command, "stale", f"{detail}, {stale} stale")
        return cls(command, "done" if not missing else "to do" if missing >= total else "incomplete", detail)

    @classmethod
    def of(cls, coverage: Coverage) -> "Progress":
        planned, surplus = set(coverage.planned), [] if coverage.deviates else coverage.surplus
        missing = len(planned & {*coverage.missing, *coverage.unusable})
        line = cls.counting(
            coverage.command, coverage.items, total=len(planned), missing=missing, stale=len(coverage.unusable)
        )
        line = line.remarking(
            f"{len(surplus)} beyond the plan" if surplus else "", f"{coverage.failed} failed" if coverage.failed else ""
        )
        if coverage.obstacle and coverage.missing and not coverage.unusable:
            return cls(coverage.command, "blocked", f"{line.detail}; {coverage.obstacle}")
        return replace(line, state="stale") if surplus else line

    def remarking(self, *remarks: str) -> "Progress":
        return replace(self, detail=", ".join(filter(None, [self.detail, *remarks])))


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
    windows: int = 0
    """A random sample goes on to at least this size."""
    deadline: float = math.inf
    """By `time.monotonic`. A random sample begins no look that would end later."""


@dataclass(frozen=True)
class Turn(Generic[WorkT]):
    """What a job does in one stretch on its engine."""

    title: str
    work: WorkT
    effort: float
    """In any unit that `measure` advances by. The time left is judged by it."""


class Job(ABC, Generic[SessionT, WorkT]):
    """One arm's share of a step, which fills one record."""

    is_essential = False
    """Whether the rest of the step is of no use without it."""

    def __init__(self, run: Run, part: str, need: Need[SessionT], name: str | Path, subject: str) -> None:
        """`name` is that of its record in the run, and `subject` what a sentence calls the job."""
        self.run, self.part, self.need, self.name, self.subject = run, part, need, name, subject
        self._unsaved: list[Stored] = []
        self._has_journal = False

    @property
    def arm(self) -> str:
        return self.need.label

    @cached_property
    def use(self) -> Use:
        """Asked only when it is to be measured: a run can be read where its engine is not installed."""
        return self.need.use(self.run)

    # What a block says

    @property
    @abstractmethod
    def record(self) -> Artifact:
        """As it stands on disk; changed in place from then on."""

    @abstractmethod
    def write(self) -> None:
        """The record, whole, with its provenance."""

    def check_inputs(self) -> None:
        """Refuse now what would otherwise fail only when its engine is up."""
        require_sources(self.run, self.arm)

    def due(self, size: int) -> Iterator[Turn[WorkT]]:
        """What is missing up to a look. Each turn is asked for when the last has ended. Rounds do not ask."""
        return iter(())

    def begin(self, session: SessionT, work: WorkT) -> None:
        """Enter the engine in the record, or refuse it."""

    @abstractmethod
    def measure(self, session: SessionT, work: WorkT, advance: Advance) -> Items:
        """Yield each item of the record. It has been saved by the time that this goes on."""

    def end(self, session: SessionT, work: WorkT) -> None:
        """After a turn, whose items the record now has."""

    def finish(self) -> None:
        """After the last turn, also if there was none. No engine is at hand."""

    def coverages(self) -> list[Coverage]:
        """Its record, held against the plan."""
        return []

    def stale(self) -> list[str]:
        """The items that may be replaced only with `--redo`, by name."""
        return []

    def drop(self, redo: Redo) -> None:
        """Take out of the record what `--redo` asks to have measured again."""

    @property
    def chosen_items(self) -> list[str]:
        """What its flags have chosen. By this, an interrupted `--redo all` is known again."""
        return [str(self.name)]

    def discard(self, attic: Attic) -> None:
        """Take those out of the run, for `--redo all`."""
        attic.keep_copy(self.name)
        (self.run.folder / self.name).unlink(missing_ok=True)
        vars(self).pop("record", None)

    def failed(self) -> Sequence[Request]:
        return []

    # How its items are saved

    def keep(self, item: Stored) -> None:
        """The first is written with the whole record. Later ones go to its journal, at a cost that does not grow."""
        self._unsaved.append(item)
        if self._has_journal:
            self.run.append(self.name, type(self.record), item)
        else:
            self.save()
            self._has_journal = True

    def catch_up(self) -> None:
        """Bring the record in memory up to its journal."""
        items, self._unsaved = self._unsaved, []
        if isinstance(self.record, Appendable):
            self.record.take_in(items)

    def save(self) -> None:
        self.catch_up()
        self.write()
        self._has_journal = False


class Step:
    """What one command measures or derives."""

    observes = True
    """Whether it measures, so that stale results are replaced only with `--redo`."""
    unit = "samples"
    """What its pace counts."""

    def __init__(
        self,
        run: Run,
        command: Command,
        jobs: Sequence[Job[Any, Any]],
        pace: Pace | None = None,
        *,
        afresh: bool = False,
    ) -> None:
        """With `afresh`, no server that an earlier step has used may serve it."""
        self.run, self.command, self.jobs, self.pace, self.afresh = run, command, jobs, pace or Pace(), afresh

    def resume(self, redo: Redo) -> None:
        """Nothing is dropped unless every job can go on."""
        for job in self.jobs:
            refuse_stale(redo, job.subject, job.stale())
        for job in self.jobs:
            job.drop(redo)

    def looks(self) -> Iterator[int]:
        """The sizes that its jobs are to reach, each asked for when they have had their turns at the last."""
        for size in self.pace.looks:
            yield size
            if size < self.pace.cap and self.has_enough(size):
                note(f"Decided after {size} of {self.pace.cap} {self.unit}")
                return

    def has_enough(self, size: int) -> bool:
        """Whether the records are whole up to a look, and it need not go further."""
        return False

    def finish(self) -> None:
        """After its jobs."""

    def coverages(self) -> list[Coverage]:
        return [coverage for job in self.jobs for coverage in job.coverages()]

    def progress(self) -> list[Progress]:
        """How far it is, by the records alone. Nothing is written."""
        return list(map(Progress.of, self.coverages()))

    def failed_by_arm(self) -> Sequence[tuple[str, Sequence[Request]]]:
        return [(job.arm, job.failed()) for job in self.jobs]

    def failed(self) -> list[Request]:
        return [request for _, own in self.failed_by_arm() for request in own]

    def failures(self) -> list[str]:
        """What went wrong in it without stopping the run."""
        return [
            f"{replace(self.command, arm=arm)}: {counted(len(own), 'failed request')}, most often with"
            f" {mode(request.failure for request in own)}"
            for arm, own in self.failed_by_arm()
            if own
        ]

    def preview(self) -> list[Table]:
        """What is worth showing before the run has ended."""
        return []


@dataclass(frozen=True)
class RoundItem(Generic[WorkT]):
    """One turn of each arm in a round."""

    work: Sequence[WorkT]
    arms: Collection[str]
    """Those that take it."""
    kind: Literal["warmup", "repeated", "once"] = "repeated"
    """A further pass of the round repeats only the second kind. The first counts as a part of the launch."""


class RoundsStep(Step, ABC):
    """A step whose pace is in rounds. A round counts only if every arm has all of it, from one stretch of time."""

    @abstractmethod
    def begin_round(self, number: int, passes: int) -> Mapping[str, RoundItem[Any]]:
        """Its items, by key."""

    @abstractmethod
    def whole_rounds(self) -> Collection[int]: ...

    @abstractmethod
    def participants(self) -> Collection[str]:
        """The arms that have any round."""

    @abstractmethod
    def drop_rounds(self, numbers: Collection[int]) -> None:
        """From every arm's record."""

    def standings(self, size: int) -> list[str]:
        """Where the decisions stand after so many rounds."""
        return []

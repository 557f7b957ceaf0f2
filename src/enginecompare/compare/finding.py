"""What a check has found, and what that does to a decision."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from enginecompare.base.stored import Number, Stored
from enginecompare.compare.measure import Measure
from enginecompare.protocol.model import Pair

Severity = Literal["objection", "notice", "note"]


@dataclass(frozen=True)
class Subject:
    """What a check has looked at. By default that is the whole run."""

    part: str = ""
    """A panel or a block."""
    arms: tuple[str, ...] = ()
    key: str = ""
    """Names it in the id of a finding."""
    is_pair: bool = False
    """Whether it is only the comparison of its two arms."""

    @classmethod
    def arm(cls, part: str, arm: str) -> "Subject":
        return cls(part, (arm,), arm)

    @classmethod
    def pair(cls, part: str, baseline: str, candidate: str) -> "Subject":
        return cls(part, (baseline, candidate), f"{baseline}-vs-{candidate}", is_pair=True)

    def covers(self, part: str, pair: Pair) -> bool:
        if self.part not in ("", part):
            return False
        return set(self.arms) == set(pair) if self.is_pair else not self.arms or bool(set(self.arms) & set(pair))

    def id_of(self, check: str) -> str:
        return f"{check}:{self.key}" if self.key else check


class StoredFinding(Stored):
    """What one check has found."""

    id: str
    """The check's name, then after a colon what it was found in. It stays the same when the wording changes."""
    severity: Literal["caveat", "note"]
    """A caveat goes with the answer, and a note does not."""
    is_objection: bool
    """Whether this caveat withholds decisions."""
    part: str
    """The panel or block that it is about. It is empty if the finding is about the whole run."""
    arms: list[str]
    """The arms that it is about. It is empty if the finding is about all of them."""
    text: str
    figures: dict[str, Number]


@dataclass(frozen=True)
class Finding:
    check: str
    subject: Subject
    severity: Severity
    """An objection keeps the arms of its subject from winning: they get no pass and no "better", and no other arm is
    "worse" than they are. The others bear on no decision. A notice goes with the answer, since it says what is missing
    or what is behind a loss."""
    text: str
    """Plain sentences with its figures, and what to do."""
    figures: Mapping[str, float] = field(default_factory=dict)
    _: KW_ONLY
    metrics: tuple[str, ...] | None = None
    """How the names of the metrics that it bears on begin. By default it bears on all."""
    cuts_both_ways: bool = False
    """Whether an objection withholds their losses too, since it may as well have harmed them."""
    voids: bool = False
    """Whether an objection withholds every decision, since the figures are of something else than their name says."""

    @property
    def id(self) -> str:
        return self.subject.id_of(self.check)

    def bears_on(self, measure: Measure, pair: Pair) -> bool:
        is_of_metric = self.metrics is None or measure.metric.startswith(self.metrics)
        return is_of_metric and self.subject.covers(measure.part, pair)

    def stored(self) -> StoredFinding:
        return StoredFinding(
            id=self.id,
            severity="note" if self.severity == "note" else "caveat",
            is_objection=self.severity == "objection",
            part=self.subject.part,
            arms=list(self.subject.arms),
            text=self.text,
            figures=dict(self.figures),
        )

    def as_json(self) -> dict[str, object]:
        return self.stored().as_json()


class StoredNotRun(Stored):
    """A check that the records do not allow."""

    id: str
    reason: str


@dataclass(frozen=True)
class NotRun:
    check: str
    subject: Subject
    reason: str

    @property
    def id(self) -> str:
        return self.subject.id_of(self.check)

    def stored(self) -> StoredNotRun:
        return StoredNotRun(id=self.id, reason=self.reason)

    def as_json(self) -> dict[str, object]:
        return self.stored().as_json()


Findings = Iterator[Finding | NotRun]


def objection_if(is_material: bool) -> Severity:
    """For a fault that is too small to turn a decision, unless it is common."""
    return "objection" if is_material else "note"

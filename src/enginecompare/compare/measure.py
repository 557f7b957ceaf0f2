"""A measure, which its block declares once, and the difference between two arms in it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from enginecompare.base import figures
from enginecompare.base.figures import Spelling
from enginecompare.base.text import counted, enumerated
from enginecompare.compare.intervals import LEVEL, Interval, t_interval


@dataclass(frozen=True)
class Unit:
    """What an interval treats as independent."""

    name: str
    plural: str = ""
    fewest: int = 1
    """With fewer, nothing is claimed."""
    has_floor: bool = True
    """Whether repeating an arm would give a noise floor."""

    def counted(self, count: int) -> str:
        return counted(count, self.name, self.plural)


@dataclass(frozen=True)
class Difference:
    """Candidate minus baseline."""

    estimate: float
    count: int
    unit: Unit
    declared: Interval | None
    """The interval that is quoted."""
    second_opinion: Interval | None = None
    """A t-interval of the same quantity, where the declared one is the study's bootstrap, which runs narrow."""
    floor: float | None = None
    """The largest gap between repeats of one arm; None if nothing was repeated."""
    by_document: Interval | None = None
    documents: int | None = None
    """Both are given where the unit is the window."""
    needs_floor: bool = False
    """Whether the interval leaves out a noise that only the floor shows. Without a floor, nothing is then decided."""
    is_never_zero: bool = False
    """As KL from the teacher is. That it differs from zero then says nothing."""
    is_identical: bool = False
    """Whether both arms gave the same to the last bit."""
    remarks: tuple[str, ...] = ()
    """Clauses that go with any verdict on it, such as what it covers."""
    remarks_on_pass: tuple[str, ...] = ()

    @classmethod
    def of_gaps(
        cls, gaps: Sequence[float], unit: Unit, level: float, floor: float | None = None
    ) -> "Difference | None":
        """From one independent gap for each unit, with Student's interval."""
        if not gaps:
            return None
        return cls(float(np.mean(gaps)), len(gaps), unit, t_interval(gaps, level), floor=floor)

    @property
    def is_claimable(self) -> bool:
        return self.declared is not None and self.count >= self.unit.fewest

    @property
    def is_told_from_zero(self) -> bool:
        """Where the declared interval is the bootstrap's, which runs narrow, the t-interval must agree."""
        return self.widest.excludes_zero and abs(self.estimate) > (self.floor or 0)

    @property
    def for_quoting(self) -> "Difference":
        """For a figure that stands without a verdict: with the interval that one would go by, or with none."""
        return replace(self, declared=self.widest if self.is_claimable else None, second_opinion=None)

    @property
    def bound(self) -> float:
        """No larger a gap is compatible with the interval, or could hide in the noise."""
        return max(-self.widest.low, self.widest.high, self.floor or 0)

    @property
    def widest(self) -> Interval:
        assert self.declared
        first, second = self.declared, self.second_opinion or self.declared
        return Interval(first.estimate, min(first.low, second.low), max(first.high, second.high))


PATH = "path"
"""The part of the decisions that are about a path through the engine, and have no figure."""
ResultsT = TypeVar("ResultsT")


@dataclass(frozen=True)
class Scale:
    """How differences of one kind are written."""

    axis: str
    spell: Spelling
    """A signed difference."""
    spell_size: Spelling
    """The size of one, with its unit."""
    suffix: str = ""
    axis_factor: float = 1
    is_ratio: bool = False
    """Then differences are logs of candidate over baseline, and are shown as ratios."""


NATS = Scale("Difference, nats", figures.signed_nats, lambda size: f"{figures.nats(size)} nats", " nats")
POINTS = Scale("Difference, percentage points", figures.points, lambda size: f"{100 * size:.2f} points", " points", 100)
RATIO = Scale(
    "Ratio (log scale)",
    lambda ratio: f"{figures.ratio(ratio)}x",
    lambda ratio: f"a factor of {figures.ratio(ratio)}",
    is_ratio=True,
)


@dataclass(frozen=True)
class Side(Generic[ResultsT]):
    """An arm, with what its block has read of its run. The two sides of a comparison may be of two runs."""

    results: ResultsT
    arm: str


@dataclass(frozen=True)
class Question:
    """How a difference is asked for."""

    cluster: str = "document"
    """For a measure of rows: whether documents or windows are independent."""
    level: float = LEVEL


@dataclass(frozen=True, kw_only=True)
class Measure:
    part: str
    """The panel or block that it is measured in."""
    metric: str
    title: str
    short_title: str = ""
    """For a column of the answer, where the title is too long."""
    topic: str = ""
    """What the answer says that an arm is better or worse in, such as speed. `Records` sets it to its block's."""
    scale: Scale
    higher_is_better: bool
    tolerance: float
    """The largest change for the worse that does not matter. For a ratio, a share of the baseline."""
    compare: Callable[[Side[Any], Side[Any], Question], Difference | None]
    """Candidate minus baseline, given the baseline first. It is called only if both have been measured."""
    gating: Literal["by default", "on request", "where measured", "by name", "never"] = "on request"
    """One that is gated `by name` is not among those that the name of its block or panel selects. One that is gated
    `where measured` counts as a default if both arms have it, and is not missed otherwise."""
    figure: Callable[[Side[Any]], str | None] | None = None
    """An arm's own value, with its unit."""
    baseline_figure: Callable[[Side[Any]], str | None] | None = None
    """The baseline's, where that is another value than the candidate's."""
    why_no_difference: str = ""
    """Why `compare` can give nothing of two arms that have both been measured."""
    is_optional: bool = False
    """Whether it is then left out, and not called "not checked"."""
    says_which_is_right: bool = True
    """A distance between two arms does not."""
    belongs_to_its_run: bool = False
    """Whether it depends on the machine and the hour, so that arms of two runs get no verdict."""
    why_its_run: str = "speeds of two runs get no verdict; to gate speed, make the old build an arm of the same run"

    @property
    def name(self) -> str:
        return f"{self.part}.{self.metric}"

    @property
    def label(self) -> str:
        return self.short_title or self.title

    @property
    def is_gated_by_default(self) -> bool:
        return self.gating in ("by default", "where measured")

    @property
    def harm(self) -> int:
        """The sign of a change for the worse."""
        return -1 if self.higher_is_better else 1

    @property
    def margin(self) -> float:
        """The tolerance, as the size of a difference."""
        return abs(math.log1p(self.harm * self.tolerance)) if self.scale.is_ratio else self.tolerance

    @property
    def spelt_tolerance(self) -> str:
        if self.scale.is_ratio:
            return f"{100 * self.tolerance:g}%"
        return f"{self.scale.axis_factor * self.tolerance:g}{self.scale.suffix}"

    def as_distance(self) -> "Measure":
        """Against a teacher that may be wrong itself. The likelihood of the text needs no teacher."""
        return self if self.metric == "nll" else replace(self, says_which_is_right=False)

    def shown(self, value: float) -> float:
        return math.exp(value) if self.scale.is_ratio else value

    def spell(self, value: float) -> str:
        return self.scale.spell(self.shown(value))

    def spell_interval(self, interval: Interval) -> str:
        low, high = (figures.interval_end(end, self.spell) for end in interval.bounds)
        return f"{self.spell(interval.estimate)}{self.scale.suffix} [{low}, {high}]"

    def spell_size(self, size: float) -> str:
        return self.scale.spell_size(self.shown(size))


def margins_in_words(measures: Iterable[Measure]) -> str:
    by_margin: dict[str, list[str]] = {}
    for measure in {one.label: one for one in measures}.values():
        by_margin.setdefault(measure.spelt_tolerance, []).append(measure.label)
    return "; ".join(f"{margin} in {enumerated(labels)}" for margin, labels in by_margin.items())

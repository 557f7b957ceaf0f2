"""A measure: declared once, by its block. Its decisions follow from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from enginecompare.base import figures
from enginecompare.base.figures import Spelling
from enginecompare.stats.difference import Difference
from enginecompare.stats.intervals import LEVEL, Interval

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
    """What the answer says that an arm is better or worse in, such as speed. By default its block's."""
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

    def shown(self, value: float) -> float:
        return math.exp(value) if self.scale.is_ratio else value

    def spell(self, value: float) -> str:
        return self.scale.spell(self.shown(value))

    def spell_interval(self, interval: Interval) -> str:
        low, high = (figures.interval_end(end, self.spell) for end in interval.bounds)
        return f"{self.spell(interval.estimate)}{self.scale.suffix} [{low}, {high}]"

    def spell_size(self, size: float) -> str:
        return self.scale.spell_size(self.shown(size))

"""One measure's difference between two arms, with all that a decision needs to know about it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from enginecompare.base.text import counted
from enginecompare.stats.intervals import Interval, t_interval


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

    def more(self, count: int) -> str:
        return self.counted(count).replace(" ", " more ", 1)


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

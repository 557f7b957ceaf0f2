"""Intervals that hold their level with few observations, and at planned looks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from statistics import NormalDist, fmean, stdev

import numpy as np

from enginecompare.base.windows import Array

LEVEL = 0.95
# The shape of a gamma distribution of units' rates. Its spread, 1.4 times its mean, is a little above that of a log
# standard deviation of 1.
_RATE_SHAPE = 0.5


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def bounds(self) -> list[float]:
        return [self.low, self.high]

    def at_least(self, half_width: float) -> "Interval":
        low, high = self.estimate - half_width, self.estimate + half_width
        return Interval(self.estimate, min(self.low, low), max(self.high, high))

    def within(self, low: float, high: float) -> "Interval":
        return Interval(self.estimate, max(low, self.low), min(high, self.high))

    def exp(self) -> "Interval":
        return Interval(*(math.exp(min(value, 700)) for value in (self.estimate, self.low, self.high)))


def t_quantile(level: float, degrees: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, (1 + level) / 2))


def t_interval(values: Sequence[float], level: float = LEVEL) -> Interval | None:
    """Student's interval for the mean; None with fewer than two values, or one that is not finite."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return None
    mean = fmean(values)
    half = t_quantile(level, len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return Interval(mean, mean - half, mean + half)


def ratio_values(amounts: Array, counts: Array) -> Array:
    """For each unit, a value whose mean is sum(amounts) / sum(counts), and whose spread is that of this ratio."""
    rate = amounts.sum() / counts.sum()
    return np.asarray(rate + (amounts - rate * counts) / counts.mean())


def widened_for_skew(interval: Interval, sizes: Sequence[float], level: float = LEVEL) -> Interval:
    """A t-interval of a gap between two positive quantities, whose sum in each unit is in `sizes`.

    A sample that misses the large units has a low mean and a low spread together. So the end that is further from
    zero moves out by as much as the mean size may have been underrated, and is open if that has no bound.
    """
    size = t_interval(sizes, level)
    if size is None or size.estimate <= 0 or interval.low == interval.high:
        return interval
    stretch = size.estimate / size.low if size.low > 0 else math.inf
    mean = interval.estimate
    if mean < 0:
        return Interval(mean, mean - (mean - interval.low) * stretch, interval.high)
    return Interval(mean, interval.low, mean + (interval.high - mean) * stretch)


def unseen_rate(sizes: Sequence[float], level: float = LEVEL) -> float:
    """The highest rate of events that could well leave none in units of these sizes, whose own rates differ widely.

    It is the negative binomial's answer, where the rule of three is Poisson's, and approaches that with many units.
    """
    tail = (1 - level) / 2
    return _RATE_SHAPE * math.expm1(-math.log(tail) / (_RATE_SHAPE * len(sizes))) * fmean(1 / size for size in sizes)


def wilson_interval(hits: float, total: int) -> Interval:
    z = NormalDist().inv_cdf((1 + LEVEL) / 2)
    centre = (hits + z * z / 2) / (total + z * z)
    half = z * math.sqrt(hits * (total - hits) / total + z * z / 4) / (total + z * z)
    return Interval(hits / total, 0.0 if hits == 0 else centre - half, 1.0 if hits == total else centre + half)


def paired_rate_interval(only_first: float, only_second: float, pairs: int, level: float = LEVEL) -> Interval:
    """Second rate minus first, by Bonett and Price (2012), which keeps a width when no pair disagrees."""
    first, second = (only_first + 1) / (pairs + 2), (only_second + 1) / (pairs + 2)
    half = NormalDist().inv_cdf((1 + level) / 2) * math.sqrt((first + second - (second - first) ** 2) / (pairs + 2))
    return Interval(
        (only_second - only_first) / pairs, max(-1.0, second - first - half), min(1.0, second - first + half)
    )


def clustered_rate_interval(clusters: Sequence[Sequence[tuple[bool, bool]]], level: float = LEVEL) -> Interval:
    """The same, where pairs are independent only between clusters: each counts once, with its mean gain and loss."""
    only_first, only_second = (
        sum(pairs.count(kind) / len(pairs) for pairs in clusters) for kind in ((True, False), (False, True))
    )
    return paired_rate_interval(only_first, only_second, len(clusters), level)


def units_to_pass(margin: float, level: float = LEVEL) -> int:
    """The fewest units with which a difference in rates can lie within a margin: if no pair disagrees."""
    return next(units for units in count(1) if paired_rate_interval(0, 0, units, level).high <= margin)


FIRST_LOOK = 4
# Of the chance to miss, this share is spent on the early looks together, and the rest on the last.
_EARLY_SHARE = 0.4


def looks(cap: int, first: int = FIRST_LOOK) -> list[int]:
    """4, 6, 8, 12, 16, 24 and so on, from `first` to below the cap, and then the cap."""
    sizes = (size << doublings for doublings in range(cap.bit_length()) for size in (4, 6))
    return [*(size for size in sizes if first <= size < cap), cap]


def level_at(size: int, sizes: Sequence[int], level: float = LEVEL) -> float:
    """The level of one look's interval, with which those of the looks at all these sizes hold together at `level`."""
    if len(sizes) < 2:
        return level
    share = 1 - _EARLY_SHARE if size >= sizes[-1] else _EARLY_SHARE / (len(sizes) - 1)
    return 1 - share * (1 - level)

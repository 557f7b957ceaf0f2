"""Intervals that hold their level with few observations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

LEVEL = 0.95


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


def wilson_interval(hits: int, total: int) -> Interval:
    z = NormalDist().inv_cdf((1 + LEVEL) / 2)
    centre = (hits + z * z / 2) / (total + z * z)
    half = z * math.sqrt(hits * (total - hits) / total + z * z / 4) / (total + z * z)
    return Interval(hits / total, 0.0 if hits == 0 else centre - half, 1.0 if hits == total else centre + half)


def paired_rate_interval(only_first: int, only_second: int, pairs: int, level: float = LEVEL) -> Interval:
    """Second rate minus first, by Bonett and Price (2012), which keeps a width when no pair disagrees."""
    first, second = (only_first + 1) / (pairs + 2), (only_second + 1) / (pairs + 2)
    half = NormalDist().inv_cdf((1 + level) / 2) * math.sqrt((first + second - (second - first) ** 2) / (pairs + 2))
    return Interval(
        (only_second - only_first) / pairs, max(-1.0, second - first - half), min(1.0, second - first + half)
    )


def observations_needed(interval: Interval, observations: int, half_width: float) -> int | None:
    """About how many observations would shrink a t-interval to `half_width`, if the spread stays as it is."""
    if half_width <= 0 or observations < 2:
        return None
    spread = (interval.high - interval.low) / 2 * math.sqrt(observations) / t_quantile(LEVEL, observations - 1)
    needed = max(observations + 1, math.floor((t_quantile(LEVEL, 10**6) * spread / half_width) ** 2))
    while t_quantile(LEVEL, needed - 1) * spread / math.sqrt(needed) > half_width:
        needed += max(1, needed // 100)
    return needed

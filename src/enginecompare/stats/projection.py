"""How many more units would settle a verdict, as release 1.0.0 said.

Later releases do not say it: measuring on until it is settled calls equal arms different in 17% of trials.
"""

import math

from enginecompare.stats.difference import Difference
from enginecompare.stats.intervals import LEVEL, Interval, t_quantile

_HOPELESS = 100_000


def _observations_needed(interval: Interval, observations: int, half_width: float) -> int | None:
    """About how many observations would shrink a t-interval to `half_width`, if the spread stays as it is."""
    if half_width <= 0 or observations < 2:
        return None
    spread = (interval.high - interval.low) / 2 * math.sqrt(observations) / t_quantile(LEVEL, observations - 1)
    needed = max(observations + 1, math.floor((t_quantile(LEVEL, 10**6) * spread / half_width) ** 2))
    while t_quantile(LEVEL, needed - 1) * spread / math.sqrt(needed) > half_width:
        needed += max(1, needed // 100)
    return needed


def more_needed(difference: Difference, margin: float) -> int | None:
    """How many more units would either exclude zero or bring the interval within the margin, if the gap stays."""
    if not difference.is_claimable:
        return max(1, max(difference.unit.fewest, 3) - difference.count)
    size = abs(difference.estimate)
    floor = difference.floor or 0
    half_width = max(size if size > floor else 0, margin - size if floor <= margin else 0)
    needed = _observations_needed(difference.widest, difference.count, half_width)
    return needed - difference.count if needed and needed < _HOPELESS else None

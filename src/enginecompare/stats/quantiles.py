"""A high quantile of positive values that come in clusters, with an interval that takes the cluster as its unit."""

import math

import numpy as np

from enginecompare.base.windows import Array
from enginecompare.stats.bootstrap import quantile
from enginecompare.stats.groups import Group, Metric
from enginecompare.stats.intervals import LEVEL, Interval, t_interval, t_quantile


def _share_beyond(group: Group, is_beyond: Array, share: float, level: float) -> tuple[float, float]:
    """Korn and Graubard's interval: Clopper and Pearson's, for as many independent rows as would vary so much."""
    from scipy.special import betaincinv

    sums, counts = group.totals(Metric(is_beyond))
    rows, clusters, tail = counts.sum(), len(counts), (1 - level) / 2
    variance = np.square(sums - counts * sums.sum() / rows).sum() * clusters / (clusters - 1) / rows**2
    independent = rows if variance == 0 else min(rows, share * (1 - share) / variance)
    independent *= (t_quantile(level, int(rows) - 1) / t_quantile(level, clusters - 1)) ** 2
    hits, misses = independent * share, independent * (1 - share)
    return float(betaincinv(hits, misses + 1, tail)), float(betaincinv(hits + 1, misses, 1 - tail))


def clustered_quantile(group: Group, values: Array, q: float, level: float = LEVEL) -> Interval:
    """The values at both ends of the share of rows that may lie beyond it (Woodruff's method), from two clusters up.

    A sample that misses the large clusters holds nothing like their tail. So the upper end also rises by the factor
    by which the mean may have been underrated.
    """
    ordered = np.sort(values[group.rows])
    estimate = quantile(ordered, q)
    least, most = _share_beyond(group, values > estimate, 1 - q, level)
    sums, counts = group.totals(Metric(values))
    mean = t_interval(list(map(float, sums / counts)), level)
    stretch = math.inf if mean is None or mean.low <= 0 else mean.estimate / mean.low
    high = quantile(ordered, 1 - least)
    return Interval(estimate, quantile(ordered, 1 - most), high and high * stretch)

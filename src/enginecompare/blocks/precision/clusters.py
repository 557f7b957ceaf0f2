"""A panel's primary rows, and intervals on the means of whole clusters."""

import numpy as np

from enginecompare.base.windows import Array
from enginecompare.stats.groups import Columns, Group, Metric
from enginecompare.stats.intervals import LEVEL, Interval, t_interval, t_quantile

BROKEN = "BROKEN: too far from the teacher to be rounding"
# Four-bit weights cost a 135M model a quarter of a nat; a wrong tensor layout costs it more than two.
_BROKEN_KL = 1.0
_BROKEN_TOP1 = 0.5


def primary_rows(table: Columns) -> Array:
    """A reference panel's context rows are kept out of every headline figure."""
    return table["generated"] if "generated" in table else np.ones(len(table["row"]), bool)


def is_broken(table: Columns) -> bool:
    rows = primary_rows(table)
    return bool(rows.any() and (table["kl"][rows].mean() > _BROKEN_KL or table["top1"][rows].mean() < _BROKEN_TOP1))


def cluster_means(group: Group, values: Array) -> list[float]:
    sums, counts = group.totals(Metric(values))
    return list(map(float, sums / counts))


def cluster_interval(group: Group, values: Array, level: float = LEVEL) -> Interval | None:
    """Student's interval on the clusters' means, which keeps its level with few and unlike clusters."""
    return t_interval(cluster_means(group, values), level)


def without_each(sums: Array, counts: Array) -> Array:
    """The mean over rows with each cluster left out in turn."""
    return np.asarray((sums.sum() - sums) / (counts.sum() - counts))


def jackknife_interval(sums: Array, counts: Array, level: float = LEVEL) -> Interval:
    """For the mean over rows, as the study's bootstrap is, but wide enough where a few clusters hold most rows."""
    mean, clusters = float(sums.sum() / counts.sum()), len(sums)
    error = float(np.sqrt((clusters - 1) * np.mean(np.square(without_each(sums, counts) - mean))))
    half = t_quantile(level, clusters - 1) * error
    return Interval(mean, mean - half, mean + half)

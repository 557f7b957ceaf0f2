"""Means and paired differences over groups of rows, with intervals that resample clusters."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from enginecompare.base.windows import Array
from enginecompare.protocol.panels import BootstrapSettings
from enginecompare.stats.bootstrap import Estimate, estimate

Columns = dict[str, Array]
"""Named values for each row."""


@dataclass(frozen=True)
class Metric:
    """A value for each row, and where not every row counts, which do."""

    values: Array
    counted: Array | None = None


Metrics = Mapping[str, Metric]
Totals = tuple[Array, Array]
"""Each cluster's sum and count."""


class Group:
    """Some rows, in clusters that are ordered by their ids as strings."""

    def __init__(self, cluster_of_row: Array, bootstrap: BootstrapSettings, rows: Array | None = None) -> None:
        self.rows = np.arange(len(cluster_of_row)) if rows is None else np.flatnonzero(rows)
        # A cluster's rows come in runs, so only the first label of each is sorted, and each is summed at once.
        labels = cluster_of_row[self.rows]
        self._starts = np.flatnonzero(np.append(len(labels) > 0, labels[1:] != labels[:-1]))
        self.ids, self._cluster_of_run = np.unique(labels[self._starts], return_inverse=True)
        self.sizes = self._summed(np.ones(len(labels)))
        self._bootstrap = bootstrap

    def _summed(self, values: Array) -> Array:
        with np.errstate(invalid="ignore"):
            of_runs = np.add.reduceat(values, self._starts, dtype=np.float64)
        return np.bincount(self._cluster_of_run, of_runs, len(self.ids))

    def totals(self, metric: Metric) -> Totals:
        if metric.counted is None:
            return self._summed(metric.values[self.rows]), self.sizes
        counted = metric.counted[self.rows]
        return self._summed(np.where(counted, metric.values[self.rows], 0.0)), self._summed(counted)

    def estimate(self, metric: Metric) -> Estimate | None:
        return estimate(*self.totals(metric), self._bootstrap)

    def difference(self, first: Metric, second: Metric) -> Estimate | None:
        """Second minus first."""
        sums, counts = self.totals(first)
        return estimate(minus(self.totals(second)[0], sums), counts, self._bootstrap)

    def mean(self, metric: Metric) -> float | None:
        sums, counts = self.totals(metric)
        with np.errstate(invalid="ignore"):
            return float(sums.sum() / counts.sum()) if counts.sum() else None

    def cluster_means(self, metric: Metric) -> dict[str, float | None]:
        totals = zip(self.ids, *self.totals(metric), strict=True)
        return {str(id_): float(total / count) if count else None for id_, total, count in totals}


def minus(first: Array, second: Array) -> Array:
    """first - second, where infinity less infinity is quietly NaN."""
    with np.errstate(invalid="ignore"):
        return np.asarray(first.astype(np.float64) - second)

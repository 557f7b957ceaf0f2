"""Means and paired differences over groups of rows, with intervals that resample clusters."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from enginecompare.base.jsonio import Json
from enginecompare.base.windows import Array
from enginecompare.protocol.panels import BootstrapSettings
from enginecompare.stats.bootstrap import Estimate, estimate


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
        self._sizes = self._summed(np.ones(len(labels)))
        self._bootstrap = bootstrap

    def _summed(self, values: Array) -> Array:
        with np.errstate(invalid="ignore"):
            of_runs = np.add.reduceat(values, self._starts, dtype=np.float64)
        return np.bincount(self._cluster_of_run, of_runs, len(self.ids))

    def totals(self, metric: Metric) -> Totals:
        if metric.counted is None:
            return self._summed(metric.values[self.rows]), self._sizes
        counted = metric.counted[self.rows]
        return self._summed(np.where(counted, metric.values[self.rows], 0.0)), self._summed(counted)

    def estimate(self, metric: Metric) -> Estimate | None:
        return estimate(*self.totals(metric), self._bootstrap)

    def difference(self, first: Metric, second: Metric) -> Estimate | None:
        """Second minus first."""
        return self._difference(self.totals(first), self.totals(second))

    def _difference(self, first: Totals, second: Totals) -> Estimate | None:
        return estimate(minus(second[0], first[0]), first[1], self._bootstrap)

    def mean(self, metric: Metric) -> float | None:
        return _mean(*self.totals(metric))

    def size(self) -> Json:
        return {"rows": len(self.rows), "clusters": len(self.ids)}

    def stat(self, metric: Metric) -> Json | None:
        found = self.estimate(metric)
        if found is None:
            return None
        return {"value": found.value, "n": found.n, "clusters": found.clusters, **found.spread()}

    def diff(self, first: Metric, second: Metric) -> Json | None:
        a, b = self.totals(first), self.totals(second)
        found = self._difference(a, b)
        if found is None:
            return None
        return {"A": _mean(*a), "B": _mean(*b), "B_minus_A": found.value, **found.spread()}

    def stats(self, metrics: Metrics) -> Json:
        return self.size() | {name: self.stat(metric) for name, metric in metrics.items()}

    def diffs(self, first: Metrics, second: Metrics) -> Json:
        return self.size() | {"direction": "B - A"} | {name: self.diff(first[name], second[name]) for name in first}

    def by_cluster(self, metrics: Metrics) -> dict[str, Json]:
        """Bare means for each cluster."""
        means: dict[str, Json] = {
            str(id_): {"rows": int(size), "clusters": 1} for id_, size in zip(self.ids, self._sizes, strict=True)
        }
        for name, metric in metrics.items():
            for entry, total, count in zip(means.values(), *self.totals(metric), strict=True):
                entry[name] = float(total / count) if count else None
        return means


def _mean(sums: Array, counts: Array) -> float | None:
    with np.errstate(invalid="ignore"):
        return float(sums.sum() / counts.sum()) if counts.sum() else None


def minus(first: Array, second: Array) -> Array:
    """first - second, where infinity less infinity is quietly NaN."""
    with np.errstate(invalid="ignore"):
        return np.asarray(first.astype(np.float64) - second)

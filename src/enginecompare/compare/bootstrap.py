"""Means, paired differences and quantiles over clustered rows, with intervals from resampling whole clusters."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from enginecompare.base.windows import Array
from enginecompare.compare.intervals import LEVEL, Interval, t_interval, t_quantile
from enginecompare.protocol.panels import BootstrapSettings

_CHUNK = 1 << 18
_GOLDEN = 0x9E3779B97F4A7C15


def splitmix64(seed: int, start: int, count: int) -> Array:
    """Outputs `start` to `start + count - 1` of SplitMix64."""
    z = np.uint64(seed % 2**64) + np.arange(start + 1, start + count + 1, dtype=np.uint64) * np.uint64(_GOLDEN)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(z ^ (z >> np.uint64(31)))


def _splitmix_indexes(seed: int, bound: int) -> Iterator[Array]:
    start = 0
    while True:
        outputs = splitmix64(seed, start, _CHUNK)
        start += _CHUNK
        yield outputs[outputs >= np.uint64((2**64 - bound) % bound)] % np.uint64(bound)


def _pcg_indexes(seed: int, bound: int) -> Iterator[Array]:
    # What Generator.integers gives today (Lemire's method), from raw output: only that is promised to stay.
    generator = np.random.PCG64(seed)
    while True:
        halves = np.asarray(generator.random_raw(_CHUNK // 2)).astype("<u8").view("<u4")
        scaled = halves.astype(np.uint64) * np.uint64(bound)
        yield scaled[(scaled & np.uint64(2**32 - 1)) >= (2**32 - bound) % bound] >> np.uint64(32)


_STREAMS: dict[str, Callable[[int, int], Iterator[Array]]] = {"numpy": _pcg_indexes, "splitmix": _splitmix_indexes}


def index_rows(rng: str, seed: int, clusters: int, iters: int) -> Iterator[Array]:
    """The [iters, clusters] matrix of indexes, some whole rows at a time."""
    pending = np.empty(0, np.int64)
    for drawn in _STREAMS[rng](seed, clusters):
        pending = np.concatenate([pending, drawn.astype(np.int64)])
        rows = min(iters, len(pending) // clusters)
        yield pending[: rows * clusters].reshape(rows, clusters)
        pending = pending[rows * clusters :]
        iters -= rows
        if iters == 0:
            return


NUMPY_BOOTSTRAP = BootstrapSettings(iters=20_000, seed=20260929, rng="numpy")
SPLITMIX_BOOTSTRAP = BootstrapSettings(iters=5_000, seed=20260829, rng="splitmix")
FEWEST_BEYOND = 10


def quantile(ordered: Sequence[float] | Array, q: float) -> float:
    """Hyndman and Fan's type 7 on sorted values, written out so that the last bit is the study's."""
    position = (len(ordered) - 1) * q
    below = math.floor(position)
    low, high = float(ordered[below]), float(ordered[min(below + 1, len(ordered) - 1)])
    return low if low == high or position == below else low + (position - below) * (high - low)


def supports_quantile(values: int, q: float) -> bool:
    """Whether enough values lie beyond a quantile for it to be shown."""
    return round(values * min(q, 1 - q), 6) >= FEWEST_BEYOND


@dataclass(frozen=True)
class Estimate:
    value: float
    n: float
    """The summed denominator."""
    clusters: int
    replicates: Array | None = None
    """Sorted. None with fewer than two clusters, or where the value is not finite."""
    clustered_se: float | None = None

    @property
    def boot_se(self) -> float | None:
        return None if self.replicates is None else float(self.replicates.std(ddof=1))

    def quantile(self, q: float) -> float | None:
        return None if self.replicates is None else quantile(self.replicates, q)

    @property
    def ci95(self) -> list[float] | None:
        return None if self.replicates is None else [quantile(self.replicates, q) for q in (0.025, 0.975)]


@lru_cache(maxsize=16)
def _times_drawn(settings: BootstrapSettings, clusters: int) -> list[Array]:
    """How often each replicate draws each cluster: an eighth of the indexes' size, and a sum becomes a product."""
    blocks = []
    for rows in index_rows(settings.rng, settings.seed, clusters, settings.iters):
        cells = rows + clusters * np.arange(len(rows))[:, None]
        blocks.append(np.bincount(cells.ravel(), minlength=rows.size).reshape(rows.shape).astype(np.uint8))
    return blocks


def estimate(sums: Array, counts: Array, settings: BootstrapSettings) -> Estimate | None:
    """sum(sums) / sum(counts) over clusters; None where nothing was counted."""
    total = float(counts.sum())
    if total == 0:
        return None
    with np.errstate(invalid="ignore"):
        value = float(sums.sum()) / total
    clusters = int((counts > 0).sum())
    if clusters < 2 or not math.isfinite(value):
        return Estimate(value, total, clusters)

    both = np.stack([sums, counts]).astype(np.float64)
    # Not a matrix product: BLAS wakes its threads for each of these small ones, which costs ten times the work.
    blocks = (times.astype(np.float64) for times in _times_drawn(settings, len(sums)))
    drawn = np.concatenate([np.einsum("ij,kj->ik", times, both) for times in blocks])
    drawn = drawn[drawn[:, 1] > 0]
    residuals = sums - counts * value
    clustered_se = math.sqrt(clusters / (clusters - 1) * float(residuals @ residuals)) / total
    return Estimate(value, total, clusters, np.sort(drawn[:, 0] / drawn[:, 1]), clustered_se)


Columns = dict[str, Array]
"""Named values for each row."""


@dataclass(frozen=True)
class Metric:
    """A value for each row, and where not every row counts, how much each does."""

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
        self.counts_rows = False
        """Whether a cluster counts by its rows, and not as much as any other."""

    def _summed(self, values: Array) -> Array:
        with np.errstate(invalid="ignore"):
            of_runs = np.add.reduceat(values, self._starts, dtype=np.float64)
        return np.bincount(self._cluster_of_run, of_runs, len(self.ids))

    def totals(self, metric: Metric) -> Totals:
        if metric.counted is None:
            return self._summed(metric.values[self.rows]), self.sizes
        counted = metric.counted[self.rows]
        return self._summed(np.where(counted, metric.values[self.rows], 0.0) * counted), self._summed(counted)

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


def _share_beyond(group: Group, beyond: Array, share: float, level: float) -> tuple[float, float]:
    """Korn and Graubard's interval: Clopper and Pearson's, for as many independent rows as would vary so much."""
    from scipy.special import betaincinv

    sums, counts = group.totals(Metric(beyond))
    rows, clusters, tail = counts.sum(), len(counts), (1 - level) / 2
    variance = np.square(sums - counts * sums.sum() / rows).sum() * clusters / (clusters - 1) / rows**2
    independent = rows if variance == 0 else min(rows, share * (1 - share) / variance)
    independent *= (t_quantile(level, int(rows) - 1) / t_quantile(level, clusters - 1)) ** 2
    hits, misses = independent * share, independent * (1 - share)
    return float(betaincinv(hits, misses + 1, tail)), float(betaincinv(hits + 1, misses, 1 - tail))


def clustered_quantile(
    group: Group, values: Array, beyond: Array, value_at: Callable[[float], float], share: float, level: float = LEVEL
) -> Interval:
    """The values at both ends of the share of rows that may lie beyond it (Woodruff's method), from two clusters up.

    `value_at` gives the value that a share of the rows exceed, and `beyond` marks the rows that exceed this one.
    A sample that misses the large clusters holds nothing like their tail. So the upper end also rises by the factor
    by which the mean may have been underrated.
    """
    least, most = _share_beyond(group, beyond, share, level)
    sums, counts = group.totals(Metric(values))
    mean = t_interval(list(map(float, sums / counts)), level)
    stretch = math.inf if mean is None or mean.low <= 0 else mean.estimate / mean.low
    high = value_at(least)
    return Interval(value_at(share), value_at(most), high and high * stretch)

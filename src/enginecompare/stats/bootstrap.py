"""Ratios of sums, with intervals from resampling whole clusters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from enginecompare.base.windows import Array
from enginecompare.protocol.panels import BootstrapSettings
from enginecompare.stats.draws import index_rows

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

"""The sums over the vocabulary: one exponential for each stored value, in float64, with no row-sized temporary.

With d = x - max(x), w = exp(d) and Z = sum(w) for each side,

    KL(T || E) = sum(w_T (d_T - d_E)) / Z_T + ln(Z_E / Z_T)        H = ln Z - sum(w d) / Z

Every side goes through the same compiled loops in the same order, so equal rows give exactly 0, and an arm's
result does not depend on which other arms are scored with it.
"""

from dataclasses import dataclass

import numpy as np
from numba import njit

from enginecompare.base.windows import Array
from enginecompare.precision.vector_math import EXP_FLOOR, exp, log

# Sums may be reordered into vector lanes; infinities and NaN keep their meaning.
_summing = njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
_plain = njit(cache=True, nogil=True, error_model="numpy")

# The teacher's weights for one tile stay in the first-level cache while every arm uses them.
_TILE = 1024


@_plain
def _difference(a: float, b: float) -> float:
    # Kept out of the summing loops, whose compiler flags would let it be regrouped with their sums.
    return float(np.float64(a) - np.float64(b))


@_summing
def _exponentiate(values: Array, peak: float, shifted: Array, weights: Array) -> tuple[float, float]:
    total = moment = 0.0
    for i in range(values.size):
        d = _difference(values[i], peak)
        floored = EXP_FLOOR if d < EXP_FLOOR else d  # unlike max(), this lets NaN through
        w = exp(floored)
        shifted[i], weights[i] = d, w
        total += w
        moment += w * floored
    return total, moment


@_summing
def _cross(weights: Array, shifted: Array, other: Array, size: int) -> float:
    total = 0.0
    for i in range(size):
        term = weights[i] * _difference(shifted[i], other[i])
        total += 0.0 if shifted[i] == -np.inf else term
    return total


@_plain
def _sweep(values: Array, peaks: Array, sums: Array, both_ways: bool) -> None:
    """sums[:, side, row] gains Z, sum(w d), the cross term from side 0, and the cross term to side 0."""
    shifted, weights = np.empty(_TILE), np.empty(_TILE)
    first_shifted, first_weights = np.empty(_TILE), np.empty(_TILE)
    sides, rows, vocab = values.shape
    for row in range(rows):
        for start in range(0, vocab, _TILE):
            for side in range(sides):
                tile = values[side, row, start : start + _TILE]
                d, w = (shifted, weights) if side else (first_shifted, first_weights)
                total, moment = _exponentiate(tile, peaks[side, row], d, w)
                sums[0, side, row] += total
                sums[1, side, row] += moment
                if side:
                    sums[2, side, row] += _cross(first_weights, first_shifted, d, tile.size)
                if side and both_ways:
                    sums[3, side, row] += _cross(w, d, first_shifted, tile.size)


@dataclass(frozen=True)
class RowSums:
    """Arrays of [sides, rows]. Where a row holds NaN, +inf or only -inf, its `peak` is not finite."""

    argmax: Array
    """Ties go to the lower id."""
    peak: Array
    total: Array
    """Z: the sum of exp(x - peak), which is 1 / the largest probability."""
    entropy: Array
    constant: Array
    kl: Array
    """From side 0 to each side."""
    reverse_kl: Array

    def logprobs(self, values: Array, ids: Array) -> Array:
        """Log-probs of `ids` [rows, n] on every side, as [sides, rows, n]."""
        chosen = np.take_along_axis(values, ids[None], axis=2).astype(np.float64)
        return np.asarray(chosen - self.peak[..., None] - np.log(self.total)[..., None])


def sum_rows(values: Array, *, both_ways: bool = False) -> RowSums:
    """Reduce float32 or float64 rows, shaped [sides, rows, vocabulary], against those of side 0."""
    values = np.ascontiguousarray(values)
    argmax = values.argmax(axis=2)
    peak = np.take_along_axis(values, argmax[..., None], axis=2)[..., 0].astype(np.float64)
    sums = np.zeros((4, *peak.shape))
    _sweep(values, peak, sums, both_ways)
    total, moment, cross, reverse = sums
    with np.errstate(all="ignore"):
        log_ratio = np.log(total / total[0])
        entropy = np.log(total) - moment / total
        return RowSums(
            argmax, peak, total, entropy, moment == 0, cross / total[0] + log_ratio, reverse / total - log_ratio
        )


@_summing
def _ahead(values: Array, token: int) -> tuple[int, int]:
    value = values[token]
    above = equal = np.int32(0)
    for i in range(values.size):
        above = np.int32(above + (values[i] > value))
        equal = np.int32(equal + (values[i] == value))
    return int(above), int(equal)


@_plain
def ranks_and_ties(values: Array, tokens: Array, best: Array) -> tuple[Array, Array]:
    """The rank, from 0, of tokens[side, row] in values[row], ties to the lower id; and whether the best is tied."""
    ranks, tied = np.zeros(tokens.shape, np.int64), np.zeros(len(values), np.bool_)
    for row in range(len(values)):
        tied[row] = _ahead(values[row], best[row])[1] > 1
        for side in range(len(tokens)):
            token = tokens[side, row]
            if token != best[row]:
                above, equal = _ahead(values[row], token)
                ranks[side, row] = above + ((values[row, :token] == values[row, token]).sum() if equal > 1 else 0)
    return ranks, tied


@_summing
def _mixture_moment(a: Array, b: Array, peaks: Array, totals: Array) -> float:
    moment, half_a, half_b = 0.0, 0.5 / totals[0], 0.5 / totals[1]
    for i in range(a.size):
        d_a, d_b = _difference(a[i], peaks[0]), _difference(b[i], peaks[1])
        mixed = (
            exp(EXP_FLOOR if d_a < EXP_FLOOR else d_a) * half_a + exp(EXP_FLOOR if d_b < EXP_FLOOR else d_b) * half_b
        )
        moment += mixed * log(mixed)
    return moment


def jensen_shannon(values: Array, sums: RowSums) -> Array:
    """Between sides 0 and 1: the entropy of their mixture less their mean entropy."""
    rows = range(values.shape[1])
    mixture = [
        -_mixture_moment(values[0, r], values[1, r], sums.peak[:, r].copy(), sums.total[:, r].copy()) for r in rows
    ]
    # JS lies between 0 and a quarter of the two KLs' sum (Lin, 1991), which also holds equal rows at exactly 0.
    bound = np.maximum((sums.kl[1] + sums.reverse_kl[1]) / 4, 0)
    return np.asarray(np.clip(mixture - sums.entropy[:2].mean(axis=0), 0, bound))

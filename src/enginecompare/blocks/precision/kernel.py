"""The sums over the vocabulary: one exponential for each stored value, in float64, with no row-sized temporary.

With d = x - max(x), w = exp(d) and Z = sum(w) for each side,

    KL(T || E) = sum(w_T (d_T - d_E)) / Z_T + ln(Z_E / Z_T)        H = ln Z - sum(w d) / Z

Every side goes through the same compiled loops in the same order, so equal rows give exactly 0, and an arm's
result does not depend on which other arms are scored with it.
"""

import math
import sys
from dataclasses import dataclass
from importlib import import_module

import numpy as np
from numba import njit

from enginecompare.base.windows import Array

# numba would load scipy.linalg only to learn that it could use BLAS, which takes as long as loading numba.
if (_blas := "scipy.linalg.cython_blas") not in sys.modules:
    sys.modules[_blas] = None  # type: ignore[assignment]
    try:
        import_module("numba.np.arraymath")
    finally:
        del sys.modules[_blas]

# Only fused multiply-adds are allowed here. Reordering would undo the rounding trick in `exp`.
fused = njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")

EXP_FLOOR = -650.0
"""Below this, a weight (5e-283) can change no sum, yet is neither zero nor slow to work with."""

_LOG2_E = 1 / math.log(2)
_LN_2 = math.log(2)
_ROUNDER = 1.5 * 2.0**52
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
# Chebyshev fit of (2^f - 1) / f on [-1/2, 1/2], highest power first.
_EXP2 = (
    7.070977866508138e-09,
    1.0205905413765595e-07,
    1.3215451633221434e-06,
    1.5252672924850737e-05,
    0.00015403530424776529,
    0.0013333558200794592,
    0.009618129107618665,
    0.05550410866465167,
    0.24022650695910075,
    0.6931471805599462,
)
_ATANH = tuple(2 / power for power in range(19, 0, -2))


@fused
def exp(x: float) -> float:
    """For EXP_FLOOR <= x <= 0. exp(0) is exactly 1."""
    rounded = x * _LOG2_E + _ROUNDER  # the nearest integer now fills the low bits
    fraction = x * _LOG2_E - (rounded - _ROUNDER)
    # Odd and even powers apart: two short chains keep the processor busier than a long one.
    odd, even, square = _EXP2[0], _EXP2[1], fraction * fraction
    for index in range(2, len(_EXP2), 2):
        odd, even = odd * square + _EXP2[index], even * square + _EXP2[index + 1]
    bits = np.float64((odd * fraction + even) * fraction + 1.0).view(np.int64) + (
        np.float64(rounded).view(np.int64) << 52
    )
    return float(np.int64(bits).view(np.float64))


@fused
def log(x: float) -> float:
    """For positive, normal x."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = _ATANH[0]
    for coefficient in _ATANH[1:]:
        series = series * (ratio * ratio) + coefficient
    return float(np.int32(exponent) * _LN_2 + ratio * series)


# Sums may be reordered into vector lanes; infinities and NaN keep their meaning.
_summing = njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
_plain = njit(cache=True, nogil=True, error_model="numpy")

# The teacher's weights for one tile stay in the first-level cache while every arm uses them.
_TILE = 1024
_CACHE_LINE = 64
_LEAST_WEIGHT = math.exp(EXP_FLOOR)
_EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


@_plain
def _difference(a: float, b: float) -> float:
    # Kept out of the summing loops, whose compiler flags would let it be regrouped with their sums.
    return float(np.float64(a) - np.float64(b))


@_plain
def _floored(d: float) -> float:
    return EXP_FLOOR if d < EXP_FLOOR else d  # unlike max(), this lets NaN through


@_plain
def _exponentiate(values: Array, peak: float, shifted: Array, weights: Array) -> None:
    # The sums have a loop of their own: with AVX2, two short loops measure faster than one long one.
    for i in range(values.size):
        d = _difference(values[i], peak)
        w = exp(d)  # meaningless below the floor, but a branch would keep the loop from being vectorised
        shifted[i], weights[i] = d, 0.0 if d < EXP_FLOOR else w


@_summing
def _moments(weights: Array, shifted: Array, size: int) -> tuple[float, float]:
    total = moment = 0.0
    for i in range(size):
        total += weights[i]
        moment += weights[i] * _floored(shifted[i])
    return total, moment


@_summing
def _cross(weights: Array, shifted: Array, other: Array, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += weights[i] * _difference(shifted[i], other[i])
    if total == total:
        return total
    # Some 0 x inf. A token that this side rules out adds nothing; one that only the other rules out is infinite.
    total = 0.0
    for i in range(size):
        term = np.inf if other[i] == -np.inf else weights[i] * _difference(shifted[i], other[i])
        total += 0.0 if shifted[i] == -np.inf else term
    return total


@_summing
def _mixture_moment(a: Array, b: Array, half_a: float, half_b: float) -> float:
    moment = 0.0
    for i in range(a.size):
        mixed = a[i] * half_a + b[i] * half_b + _LEAST_WEIGHT
        moment += mixed * log(mixed)
    return moment


@_plain
def _sweep(values: Array, first_row: int, peaks: Array, sums: Array, both_ways: bool, scratch: Array) -> None:
    """sums[:, side, row] gains Z, sum(w d) and the cross term from side 0.

    Going both ways, it also gains the cross term to side 0, and sum(m ln m) of the even mixture m of the two sides.
    That needs both totals first, so the weights of the whole row are then kept.
    """
    shifted, weights = scratch[:2], scratch[2:].reshape(2, -1)
    sides, rows, vocab = values.shape
    for row in range(first_row, first_row + rows):
        for start in range(0, vocab, _TILE):
            kept = start if both_ways else 0
            first_shifted, first_weights = shifted[0], weights[0, kept:]
            for side in range(sides):
                tile = values[side, row - first_row, start : start + _TILE]
                d, w = (shifted[1], weights[1, kept:]) if side else (first_shifted, first_weights)
                _exponentiate(tile, peaks[side, row], d, w)
                total, moment = _moments(w, d, tile.size)
                sums[0, side, row] += total
                sums[1, side, row] += moment
                if side:
                    sums[2, side, row] += _cross(first_weights, first_shifted, d, tile.size)
                if side and both_ways:
                    sums[3, side, row] += _cross(w, d, first_shifted, tile.size)
        if both_ways:
            halves = 0.5 / sums[0, 0, row], 0.5 / sums[0, -1, row]
            sums[4, -1, row] = _mixture_moment(weights[0, :vocab], weights[1, :vocab], *halves)


@_plain
def _pick(values: Array, first_row: int, argmax: Array, ids: Array, peaks: Array, picked: Array) -> None:
    for side in range(values.shape[0]):
        for row in range(first_row, first_row + values.shape[1]):
            logits = values[side, row - first_row]
            peaks[side, row] = logits[argmax[side, row]]
            for column in range(ids.shape[1]):
                picked[side, row, column] = logits[ids[row, column]]


@_summing
def _ahead(values: Array, token: int) -> tuple[int, int]:
    value = values[token]
    above = equal = np.int32(0)
    for i in range(values.size):
        above = np.int32(above + (values[i] > value))
        equal = np.int32(equal + (values[i] == value))
    return int(above), int(equal)


@_plain
def _rank(values: Array, first_row: int, tokens: Array, best: Array, ranks: Array, tied: Array) -> None:
    for row in range(first_row, first_row + len(values)):
        logits = values[row - first_row]
        tied[row] = _ahead(logits, best[row])[1] > 1
        for side in range(len(tokens)):
            token = tokens[side, row]
            if token != best[row]:
                ranks[side, row] = _ahead(logits, token)[0] + _equal_before(logits, token)


@_summing
def _equal_before(values: Array, token: int) -> int:
    value, equal = values[token], np.int32(0)
    for i in range(token):
        equal = np.int32(equal + (values[i] == value))
    return int(equal)


@_plain
def _look_up(codes: Array, table: Array, out: Array) -> None:
    for i in range(out.size):
        out[i] = table[codes[i]]


def widen_half(out: Array, stored: Array) -> None:
    """Copy float16 values into a wider array. numpy's own cast takes longer than all the scoring."""
    _look_up(stored.view(np.uint16), _EVERY_HALF, out)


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
    """Only where the scan went both ways."""
    logprobs: Array
    """[sides, rows, n]: of the ids that the scan was asked for."""


def _aligned_tiles(count: int) -> Array:
    """A vector that straddles two cache lines costs twice as much to load or store."""
    raw = np.empty(count * _TILE + _CACHE_LINE // 8)
    start = -raw.ctypes.data % _CACHE_LINE // 8
    return raw[start : start + count * _TILE].reshape(count, _TILE)


class RowScan:
    """Reduces a window's rows against those of side 0, block by block.

    A block is contiguous float32 or float64, shaped [sides, rows, vocabulary]. All that can wait is done once, in
    `finish`: at a large vocabulary a block is a single row, and the interpreter would take a third of the time.
    """

    def __init__(self, sides: int, ids: Array, *, both_ways: bool = False) -> None:
        """`ids` [rows, n] are those whose log-probs are wanted. They must lie in the vocabulary, or be -1."""
        self._ids, self._both_ways = np.ascontiguousarray(ids, np.int64), both_ways
        self.argmax = np.zeros((sides, len(ids)), np.int64)
        self._peak, self._picked = np.zeros(self.argmax.shape), np.zeros((sides, *ids.shape))
        self._sums, self._vocab = np.zeros((5, *self.argmax.shape)), 0

    def add(self, span: slice, values: Array) -> None:
        if not self._vocab:
            self._vocab = values.shape[2]
            self._scratch = _aligned_tiles(2 + 2 * (math.ceil(self._vocab / _TILE) if self._both_ways else 1))
        self.argmax[:, span] = values.argmax(axis=2)
        _pick(values, span.start, self.argmax, self._ids, self._peak, self._picked)
        _sweep(values, span.start, self._peak, self._sums, self._both_ways, self._scratch)

    def finish(self) -> RowSums:
        total, moment, cross, reverse, _ = self._sums
        with np.errstate(all="ignore"):
            log_total, log_ratio = np.log(total), np.log(total / total[0])
            return RowSums(
                argmax=self.argmax,
                peak=self._peak,
                total=total,
                entropy=log_total - moment / total,
                constant=(moment == 0) & (total == self._vocab),
                kl=cross / total[0] + log_ratio,
                reverse_kl=reverse / total - log_ratio,
                logprobs=self._picked - self._peak[..., None] - log_total[..., None],
            )


class TeacherScan(RowScan):
    """Also ranks each arm's first choice among the values of side 0: from 0, with ties to the lower id."""

    def __init__(self, sides: int, ids: Array, choices: Array | None = None) -> None:
        """`choices` [arms, rows] are for arms that are not among the sides."""
        super().__init__(sides, ids)
        self._choices = self.argmax[1:] if choices is None else np.ascontiguousarray(choices, np.int64)
        self.ranks = np.zeros(self._choices.shape, np.int64)
        self.tied = np.zeros(len(ids), bool)
        """Whether the two largest values of side 0 are equal."""

    def add(self, span: slice, values: Array) -> None:
        super().add(span, values)
        _rank(values[0], span.start, self._choices, self.argmax[0], self.ranks, self.tied)


class PairScan(RowScan):
    """Two sides, with KL in both directions and the Jensen-Shannon divergence."""

    def __init__(self, ids: Array) -> None:
        super().__init__(2, ids, both_ways=True)

    def jensen_shannon(self, sums: RowSums) -> Array:
        # JS lies between 0 and a quarter of the two KLs' sum (Lin, 1991), which also holds equal rows at exactly 0.
        bound = np.maximum((sums.kl[1] + sums.reverse_kl[1]) / 4, 0)
        return np.asarray(np.clip(-self._sums[4, 1] - sums.entropy.mean(axis=0), 0, bound))

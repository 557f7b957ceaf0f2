"""FP8 (E4M3) weights with a scale for each block of 128 x 128, held against the same weights in a wider type."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from enginecompare.base.tensors import Header, widen
from enginecompare.base.windows import Array

BLOCK = 128
_LARGEST = np.float32(448)


E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
# Each code's place on the number line. The two zeros share one, and NaN lies far from every number.
_RANKS = np.where(np.isnan(E4M3), 999, np.concatenate([np.arange(128), -np.arange(128)])).astype(np.int16)


def to_e4m3(values: Array) -> Array:
    """The nearest codes of float32 values, ties to even, saturating at 448."""
    return np.asarray(np.clip(values, -_LARGEST, _LARGEST).astype(ml_dtypes.float8_e4m3fn).view(np.uint8))


@dataclass(frozen=True, kw_only=True)
class Fp8Match:
    codes: int
    equal_codes: int
    code_steps_max: int
    scales: int
    equal_scales: int
    scale_ulps_max: int
    squared_error: float
    squared_value: float


def compare_fp8(wide: Header, narrow: Header, scales: Array, name: str) -> Fp8Match:
    """How far the FP8 weights lie from the wide ones, and whether those give them again. A band at a time."""
    rows, columns = wide.tensors[name].shape
    starts = np.arange(0, columns, BLOCK)
    squared_error = squared_value = 0.0
    equal_codes = most_steps = equal_scales = most_ulps = 0
    for band, own_scales in enumerate(scales.astype(np.float32)):
        span = slice(band * BLOCK, min(rows, (band + 1) * BLOCK))
        values, codes = widen(wide.load(name, span)).astype(np.float32), narrow.load(name, span)
        error = (E4M3[codes] * np.repeat(own_scales, BLOCK)[:columns] - values).astype(np.float64)
        squared_error += float(np.square(error).sum())
        squared_value += float(np.square(values, dtype=np.float64).sum())
        again = np.maximum(np.maximum.reduceat(np.abs(values).max(axis=0), starts), np.float32(1e-12)) / _LARGEST
        with np.errstate(invalid="ignore"):
            steps = np.abs(_RANKS[to_e4m3(values / np.repeat(again, BLOCK)[:columns])] - _RANKS[codes])
        equal_codes, most_steps = equal_codes + int((steps == 0).sum()), max(most_steps, int(steps.max()))
        ulps = np.abs(again.view(np.int32).astype(np.int64) - own_scales.view(np.int32))
        equal_scales, most_ulps = equal_scales + int((ulps == 0).sum()), max(most_ulps, int(ulps.max()))
    return Fp8Match(
        codes=rows * columns,
        equal_codes=equal_codes,
        code_steps_max=most_steps,
        scales=int(scales.size),
        equal_scales=equal_scales,
        scale_ulps_max=most_ulps,
        squared_error=squared_error,
        squared_value=squared_value,
    )

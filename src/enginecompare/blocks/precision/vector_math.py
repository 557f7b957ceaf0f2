"""exp and log in float64, as straight-line arithmetic that the compiler can vectorise: libm's calls cannot be."""

import math
import sys
from importlib import import_module

import numpy as np
from numba import njit

# numba would load scipy.linalg only to learn that it could use BLAS, which takes as long as loading numba.
if (_blas := "scipy.linalg.cython_blas") not in sys.modules:
    sys.modules[_blas] = None  # type: ignore[assignment]
    try:
        import_module("numba.np.arraymath")
    finally:
        del sys.modules[_blas]

# Only fused multiply-adds are allowed here. Reordering would undo the rounding trick in `exp`.
_exact = njit(cache=True, fastmath={"contract"}, error_model="numpy")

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


@_exact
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


@_exact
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

"""A vectorized log(1 + x). Without AVX-512, `np.log1p` calls the C library for each value."""

import math

import numpy as np

from .jit import kernel

_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
_FLOAT32_MANTISSA_BITS = 23
_FLOAT64_MANTISSA_BITS = 52
_FLOAT64_EXPONENT_BIAS = 1023
_LOG_2 = math.log(2)


def log1p(values: np.ndarray) -> np.ndarray:
    """Return ``np.log1p(values)`` for `values` above −1, which may be on any device."""
    if not isinstance(values, np.ndarray) or values.dtype != np.float32:
        return np.log1p(values)
    out = np.empty(values.shape, values.dtype)
    _compute_log1p(values.ravel(), out.reshape(-1))
    return out


@kernel
def _compute_log1p(values: np.ndarray, out: np.ndarray) -> None:
    """Compute log(1 + x) = k log 2 + 2 atanh(s), where s = (1 + x − 2ᵏ) / (1 + x + 2ᵏ).

    2ᵏ is within a factor √2 of 1 + x, so |s| < 0.172. In float64, the relative error of the
    truncated series is then below 1e-10, which is 1/1000 of a float32's rounding.
    """
    for i in range(len(values)):
        x = np.float64(values[i])
        bits = np.float32(values[i] + np.float32(1)).view(np.int32)
        k = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> _FLOAT32_MANTISSA_BITS)
        power = np.int64((k + _FLOAT64_EXPONENT_BIAS) << _FLOAT64_MANTISSA_BITS).view(np.float64)
        s = (x + (1 - power)) / (x + (1 + power))
        z = s * s
        series = 2 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9 + z * (2 / 11)))))
        out[i] = x if x == np.inf else k * _LOG_2 + s * series

"""erf and erfc for flat float64 arrays, which NumPy lacks."""

from collections.abc import Sequence

import numpy as np

from refimpl.ir.types import Array
from refimpl.ops.error_function_coefficients import ERF_NEAR_ZERO, ERFC_PIECES


def erf(x: Array) -> Array:
    return np.piecewise(
        x, [np.abs(x) < 1], [_erf_near_zero, lambda x: np.copysign(1 - _erfc_tail(np.abs(x)), x)]
    )


def erfc(x: Array) -> Array:
    return np.piecewise(x, [x < 0.25], [lambda x: 1 - erf(x), _erfc_tail])


def _erf_near_zero(x: Array) -> Array:
    return x + x * _polynomial(ERF_NEAR_ZERO, x * x)


def _erfc_tail(x: Array) -> Array:
    """erfc from 0.25 up, as exp(-x^2) / x times a function that barely changes."""
    x = np.minimum(x, 30.0)  # erfc is zero from 27.3 on
    slow_part = np.full_like(x, np.nan)
    for (low, high, centre), coefficients in ERFC_PIECES.items():
        inside = (low <= x) & (x < high)
        argument = x[inside] if high < np.inf else 1 / np.square(x[inside])
        slow_part[inside] = _polynomial(coefficients, argument - centre)
    # Rounding x^2 would cost hundreds of ulp, so square a short head of x, which is exact.
    head = x.astype(np.float32).astype(np.float64)
    scaled = slow_part / x
    scaled += scaled * np.expm1((head - x) * (head + x))
    return scaled * np.exp(-head * head)


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Horner's rule in place, from the highest power down."""
    total = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total *= x
        total += coefficient
    return total

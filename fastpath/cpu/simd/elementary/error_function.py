"""erf and erfc: a series near zero, and beyond it exp(-x**2) times a gentler function."""

import math

from fastpath.cpu.simd.elementary import coefficients
from fastpath.cpu.simd.elementary.exponentials import exp_of_sum, exp_range
from fastpath.cpu.simd.elementary.floats import (
    at_most,
    exact_product,
    exact_sum,
    long_polynomial,
    polynomial,
    scaled,
)
from fastpath.cpu.simd.lanes import Lanes
from refimpl.ir.types import FLOAT32


def _near_zero(x: Lanes) -> Lanes:
    """erf, for |x| < 1/2."""
    return x.multiply_add(polynomial(x * x, coefficients.ERF_NEAR_ZERO), x)


def _tail(x: Lanes) -> Lanes:
    """erfc(|x|) from 1/2 on, as exp(P(t) - x**2) / (2|x| + 1), where t stays between -1 and 1."""
    size = at_most(abs(x), math.sqrt(-exp_range(x)[0]))
    square, square_rest = exact_product(size, size)
    divisor, divisor_rest = exact_sum(size + size, size.number(1))
    slow_part = long_polynomial((size - 2) / (size + 2), coefficients.ERFC_TAIL)
    mantissa, n = exp_of_sum(-square, slow_part - (square_rest + divisor_rest / divisor))
    return scaled(mantissa / divisor, n)


def _by_fourth_root(x: Lanes) -> Lanes:
    """erf, as 1 - (1 + u / 4)**-4 for a polynomial u: one short formula for every x, in float32.

    Where u grows too fast to be fitted well, its error no longer matters.
    """
    size = at_most(abs(x), 8)
    u = size.multiply_add(polynomial(size, coefficients.ERFC_ROOT), size)
    grown = (u * u).multiply_add(u.multiply_add(u.multiply_add(1 / 256, 1 / 16), 3 / 8), u)
    return (grown / (grown + 1)).llvm("copysign", x)  # grown is (1 + u / 4)**4 - 1


def erf(x: Lanes) -> Lanes:
    if x.dtype == FLOAT32:
        return _by_fourth_root(x)
    return (abs(x) < 0.5).select(_near_zero(x), (1 - _tail(x)).llvm("copysign", x))


def erfc(x: Lanes) -> Lanes:
    tail = _tail(x)
    return (abs(x) < 0.5).select(1 - _near_zero(x), (x < 0).select(2 - tail, tail))

"""sin, cos and tan. With |x| = n * pi / 2 + r, the last two bits of n say what to do with r."""

import math

from fastpath.cpu.simd.elementary import coefficients
from fastpath.cpu.simd.elementary.floats import (
    by_c_library,
    less_product,
    nearest_integer,
    negated_by,
    odd_series,
    polynomial,
)
from fastpath.cpu.simd.lanes import Lanes

#: Up to here, three floats hold enough of pi for any r, and n is so nearly the nearest, even
#: without FMA, that r stays where the polynomials were fitted.
_LARGEST_REDUCIBLE = {4: 2.0**19, 8: 2.0**40}


def _reduce(x: Lanes) -> tuple[Lanes, Lanes]:
    """Integers that end in n, and r."""
    head, middle, tail = coefficients.HALF_PI[x.dtype.itemsize]
    n, quadrant = nearest_integer(abs(x), 2 / math.pi)
    r = less_product(less_product(abs(x), n, head), n, middle)
    return quadrant.bits(), n.multiply_add(-tail, r)


def _unless_huge(name: str, x: Lanes, result: Lanes) -> Lanes:
    """The C library has the thousand bits of pi that a huge x needs.

    The branch comes last, so that LLVM shares all the work between the sine and cosine of one x.
    """
    is_huge = abs(x) > _LARGEST_REDUCIBLE[x.dtype.itemsize]
    return (~is_huge).if_all(lambda: result, lambda: is_huge.select(by_c_library(name, x), result))


def _sine(quadrant: Lanes, r: Lanes) -> Lanes:
    cosine = (r * r).multiply_add(polynomial(r * r, coefficients.COS), 1)
    size = (quadrant & 1).equals(0).select(odd_series(r, coefficients.SIN), cosine)
    return negated_by(size, quadrant << (r.width - 2))


def sin(x: Lanes) -> Lanes:
    return _unless_huge("sin", x, negated_by(_sine(*_reduce(x)), x.bits()))


def cos(x: Lanes) -> Lanes:
    quadrant, r = _reduce(x)
    return _unless_huge("cos", x, _sine(quadrant + 1, r))


def tan(x: Lanes) -> Lanes:
    quadrant, r = _reduce(x)
    small = odd_series(r, coefficients.TAN)
    result = (quadrant & 1).equals(0).select(small, -1 / small)
    return _unless_huge("tan", x, negated_by(result, x.bits()))

"""The transcendental ops: range reduction and a polynomial, in all lanes at once.

The polynomials are fitted by tools/fit_coefficients.py. A function that has no version here for a
dtype calls the C library, lane by lane.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np

from fastpath.cpu.simd import coefficients
from fastpath.cpu.simd.arithmetic import by_c_library
from fastpath.cpu.simd.binding import word
from fastpath.cpu.simd.conversion import cast
from fastpath.cpu.simd.lanes import Lanes
from refimpl.ir.op import OPS, Accuracy
from refimpl.ir.types import FLOAT64, accumulator_dtype

#: log(2) as a short head, whose multiples are exact, and what is left of it.
_LN2_HEAD = {4: 0.693359375, 8: float.fromhex("0x1.62e42feep-1")}
_LN2_TAIL = {size: float(Decimal(2).ln() - Decimal(head)) for size, head in _LN2_HEAD.items()}
#: What float64 drops of pi / 2.
_HALF_PI_TAIL = math.cos(math.pi / 2)


def _polynomial(x: Lanes, factors: Sequence[float]) -> Lanes:
    total = x.number(factors[0])
    for factor in factors[1:]:
        total = total.multiply_add(x, factor)
    return total


def _at_most(x: Lanes, limit: float) -> Lanes:
    return (x > limit).select(limit, x)  # NaN passes


def _at_least(x: Lanes, limit: float) -> Lanes:
    return (x < limit).select(limit, x)


def _reduce_by_ln2(x: Lanes) -> tuple[Lanes, Lanes]:
    """The integer n and expm1(r), where x = n * log(2) + r and r is small."""
    size, mantissa = x.dtype.itemsize, np.finfo(x.dtype).nmant
    shifter = x.number(1.5 * 2.0**mantissa)  # the sum's last bit has the value 1
    shifted = x.multiply_add(1 / math.log(2), shifter)
    n = shifted - shifter
    r = n.multiply_add(-_LN2_TAIL[size], n.multiply_add(-_LN2_HEAD[size], x))
    return shifted.bits() - shifter.bits(), (r * r).multiply_add(
        _polynomial(r, coefficients.EXPM1[size]), r
    )


def _power_of_two(n: Lanes) -> Lanes:
    info = np.finfo(f"f{n.dtype.itemsize}")
    return ((n + (info.maxexp - 1)) << info.nmant).bits("f")


def exp(x: Lanes) -> Lanes:
    info = np.finfo(x.dtype)
    lowest = math.log(info.smallest_subnormal) - 1
    # Lanes that will be zero are computed at 0, since a product that underflows is slow.
    vanishes = x < lowest
    n, small = _reduce_by_ln2(vanishes.select(0, _at_most(x, math.log(info.max) + 1)))
    # In two steps, so that each factor is normal even where the result is not.
    half = _power_of_two(n >> 1)
    return vanishes.select(0, small.multiply_add(half, half) * _power_of_two(n - (n >> 1)))


def _expm1_in_range(x: Lanes) -> Lanes:
    n, small = _reduce_by_ln2(x)
    scale = _power_of_two(n)
    return small.multiply_add(scale, scale - 1)


def expm1(x: Lanes) -> Lanes:
    result = (x > 40).select(exp(x), _expm1_in_range(_at_least(_at_most(x, 40), -40)))
    return x.equals(0).select(x, result)


def tanh(x: Lanes) -> Lanes:
    grown = _expm1_in_range(_at_most(abs(x), 20) * 2)
    return (grown / (grown + 2)).llvm("copysign", x)


def log(x: Lanes) -> Lanes:
    """x = 2**n * (1 + f) with 1 + f within a factor sqrt(2) of 1, and log(1 + f) = 2 atanh(s)."""
    info, size = np.finfo(x.dtype), x.dtype.itemsize
    is_tiny = x < float(info.smallest_normal)
    normal = is_tiny.select(x * 2.0**64, x).bits()
    exponent = (normal - x.number(math.sqrt(0.5)).bits()) >> info.nmant
    f = (normal - (exponent << info.nmant)).bits("f") - 1
    n = cast(cast(exponent, np.dtype("int32")), x.dtype) - is_tiny.select(x.number(64), 0)
    s = f / (f + 2)
    # 2s = f - s*f, so the leading term is exact.
    rest = (s * s).multiply_add(_polynomial(s * s, coefficients.LOG[size]), -f)
    result = n.multiply_add(_LN2_HEAD[size], s.multiply_add(rest, n * _LN2_TAIL[size]) + f)
    special = x.equals(0).select(-np.inf, (x < 0).select(np.nan, x))
    return ((x > 0) & (x < np.inf)).select(result, special)


def log1p(x: Lanes) -> Lanes:
    """log(1 + x), corrected to first order for what the sum rounded away."""
    total = x + 1
    correction = ((total > 0) & (total < np.inf)).select((x - (total - 1)) / total, 0)
    return total.equals(1).select(x, log(total) + correction)


def erf(x: Lanes) -> Lanes:
    near_zero = x.multiply_add(_polynomial(x * x, coefficients.ERF_NEAR_ZERO), x)
    n, small = _reduce_by_ln2(_polynomial(_at_most(abs(x), 4) - 1, coefficients.LOG_ERFC))
    scale = _power_of_two(n)
    far = (-small).multiply_add(scale, 1 - scale)
    return (abs(x) >= 1).select(far.llvm("copysign", x), near_zero)


def _sine(x: Lanes, name: str, quarter_turns: int) -> Lanes:
    def near() -> Lanes:
        wide = cast(x, FLOAT64)  # the remainder by pi / 2 cancels more bits than float32 has
        turns = (wide * (2 / math.pi)).llvm("rint")
        r = cast(turns.llvm("fma", -_HALF_PI_TAIL, turns.llvm("fma", -math.pi / 2, wide)), x.dtype)
        quadrant = turns.convert("fptosi", np.dtype("int32")) + quarter_turns
        sine = (r * r * r).multiply_add(_polynomial(r * r, coefficients.SIN), r)
        cosine = (r * r).multiply_add(_polynomial(r * r, coefficients.COS), 1)
        result = (quadrant & 1).equals(0).select(sine, cosine)
        result = (quadrant & 2).equals(0).select(result, -result)
        return result if quarter_turns else x.equals(0).select(x, result)

    return (abs(x) < 2.0**30).if_all(near, lambda: by_c_library(name, x))


_ANY_FLOAT: dict[str, Callable[[Lanes], Lanes]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "tanh": tanh,
}
_FLOAT32_ONLY: dict[str, Callable[[Lanes], Lanes]] = {
    "erf": erf,
    "sin": lambda x: _sine(x, "sin", 0),
    "cos": lambda x: _sine(x, "cos", 1),
}


def _add_word(name: str) -> None:
    def unary(x: Lanes) -> Lanes:
        own = (_ANY_FLOAT if x.dtype == FLOAT64 else _ANY_FLOAT | _FLOAT32_ONLY).get(name)
        if own is None:
            return by_c_library(name, x)
        return cast(own(cast(x, accumulator_dtype(x.dtype))), x.dtype)

    word(name=name)(unary)


for _name, _record in OPS.items():
    if getattr(_record, "accuracy", None) is Accuracy.BOUNDED and getattr(_record, "arity", 0) == 1:
        _add_word(_name)
word(name="atan2")(lambda x, y: by_c_library("atan2", x, y))


@word()
def power(x: Lanes, y: Lanes) -> Lanes:
    """The exponent is usually a literal, and LLVM then keeps just one of these arms."""
    wide = cast(x.beside(y)[0], accumulator_dtype(x.dtype))
    square = wide * wide
    products = y.equals(2).select(square, square * y.equals(3).select(wide, square))
    products = cast(products, x.dtype)
    is_product = y.equals(2) | y.equals(3) | y.equals(4)

    return is_product.if_all(
        lambda: products, lambda: is_product.select(products, _any_power(x, y))
    )


def _any_power(x: Lanes, y: Lanes) -> Lanes:
    if x.dtype == FLOAT64:
        return by_c_library("pow", x, y)
    # float64 has the spare bits that the exponential magnifies away. C knows the special cases.
    is_plain = (x.bits() >= 0) & (x < np.inf) & (abs(y) < np.inf) & ~y.equals(0)
    return is_plain.if_all(
        lambda: cast(exp(log(cast(x, FLOAT64)) * cast(y, FLOAT64)), x.dtype),
        lambda: by_c_library("pow", x, y),
    )

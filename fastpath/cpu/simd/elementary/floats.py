"""What the functions share: polynomials, arithmetic without rounding, and a float's exponent."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from fastpath.cpu.simd.conversion import rounded
from fastpath.cpu.simd.lanes import I32, I64, Lanes, call, loop
from fastpath.cpu.target import compiling_for

#: A number that one float cannot hold, as a head and the much smaller rest.
Pair = tuple[Lanes, Lanes]


def polynomial(x: Lanes, by_size: Mapping[int, Sequence[float]]) -> Lanes:
    """Horner's rule, with the coefficients for x's dtype."""
    highest, *lower = by_size[x.dtype.itemsize]
    total = x.number(highest)
    for coefficient in lower:
        total = total.multiply_add(x, coefficient)
    return total


def long_polynomial(x: Lanes, by_size: Mapping[int, Sequence[float]]) -> Lanes:
    """Horner's rule on the even and the odd terms apart, so that two steps run at a time."""
    size, square = x.dtype.itemsize, x * x
    even, odd = (polynomial(square, {size: by_size[size][::-1][at::2][::-1]}) for at in (0, 1))
    return odd.multiply_add(x, even)


def odd_series(x: Lanes, by_size: Mapping[int, Sequence[float]]) -> Lanes:
    """x + x**3 * P(x**2). The exact first term is added last, which hides the others' errors."""
    square = x * x
    return (square * x).multiply_add(polynomial(square, by_size), x)


def at_most(x: Lanes, limit: float) -> Lanes:
    return (x > limit).select(limit, x)  # NaN passes


def at_least(x: Lanes, limit: float) -> Lanes:
    return (x < limit).select(limit, x)


def negated_by(x: Lanes, bits: Lanes) -> Lanes:
    """-x where the top one of `bits` is set."""
    return (x.bits() ^ (bits & x.number(-0.0).bits())).bits("f")


def exact_sum(larger: Lanes, smaller: Lanes) -> Pair:
    """Dekker's sum. `larger` may also be zero."""
    total = larger + smaller
    return total, smaller - (total - larger)


def exact_product(x: Lanes, y: Lanes | float) -> Pair:
    x, y = x.beside(y)
    product = x * y
    if compiling_for.get().has_fma:
        return product, x.llvm("fma", y, -product)
    (a, b), (c, d) = _halves(x), _halves(y)
    return product, a * c - product + a * d + b * c + b * d


def _halves(x: Lanes) -> Pair:
    """Two parts so short that the product of any two is exact."""
    dropped = np.finfo(x.dtype).nmant // 2 + 1
    head = ((x.bits() + (1 << dropped - 1)) & -(1 << dropped)).bits("f")
    return head, x - head


def less_product(total: Lanes, x: Lanes, y: Lanes | float) -> Lanes:
    """total - x * y, right even when they nearly cancel."""
    if compiling_for.get().has_fma:
        return (-x).llvm("fma", y, total)
    head, rest = exact_product(x, y)
    return total - head - rest


def nearest_integer(x: Lanes, factor: float, offset: int = 0) -> tuple[Lanes, Lanes]:
    """The integer n nearest to x * factor: as a float, and as integers that end in n + offset."""
    shifter = 1.5 * 2.0 ** np.finfo(x.dtype).nmant + offset  # a sum's last bit has the value 1
    shifted = x.multiply_add(factor, shifter)
    return shifted - shifter, shifted.bits("u")


def exponent_bias(x: Lanes) -> int:
    return np.finfo(x.dtype).maxexp - 1


def power_of_two(biased: Lanes) -> Lanes:
    """The float whose exponent field is the last bits of these integers."""
    return (biased << np.finfo(f"f{biased.dtype.itemsize}").nmant).bits("f")


def scaled(x: Lanes, n: Lanes) -> Lanes:
    """x * 2**n, rounded once, for a moderate x and a whole n that may be a little out of range."""
    if _fills_avx512(x):
        return _avx512("scalef", x, n)
    # In two steps, so that each factor is normal even where the result is not.
    _, both = nearest_integer(n, 1, 2 * exponent_bias(x))
    return x * power_of_two(both >> 1) * power_of_two(both - (both >> 1))


def exponent_and_fraction(x: Lanes) -> tuple[Lanes, Lanes]:
    """n and f, where x = 2**n * (1 + f) and 1 + f is within a factor sqrt(2) of 1.

    If log(x) is infinite or NaN, then so is n + f.
    """
    if _fills_avx512(x):
        n, mantissa = _avx512("getexp", x), _avx512("getmant", x, I32(0b1100))  # NaN if negative
        is_high = mantissa >= math.sqrt(2)
        return is_high.select(n + 1, n), is_high.select(mantissa * 0.5, mantissa) - 1
    info = np.finfo(x.dtype)
    is_small = x < float(info.smallest_normal)
    is_usual = ~is_small & (x < np.inf)
    n, fraction = _split_normal(is_usual.if_all(lambda: x, lambda: is_small.select(x * 2.0**64, x)))

    def corrected() -> Lanes:
        special = x.equals(0).select(-np.inf, (x < 0).select(np.nan, x))
        return ((x > 0) & (x < np.inf)).select(is_small.select(n - 64, n), special)

    return is_usual.if_all(lambda: n, corrected), fraction


def _split_normal(x: Lanes) -> tuple[Lanes, Lanes]:
    places = np.finfo(x.dtype).nmant
    one, least = x.number(1).bits("u"), x.number(math.sqrt(0.5)).bits("u")
    carried = x.bits("u") + (one - least)  # the exponent field steps up at sqrt(2), not at 2
    # Few CPUs convert 64-bit integers, so the field becomes the last bits of a large float.
    large = x.number(2.0**places)
    n = ((carried >> places) | large.bits("u")).bits("f") - (large + exponent_bias(x))
    return n, ((carried & (1 << places) - 1) + least).bits("f") - 1


def _fills_avx512(x: Lanes) -> bool:
    return compiling_for.get().has("avx512f") and x.count * x.width % 512 == 0


def _avx512(name: str, x: Lanes, *others: Any) -> Lanes:
    """An AVX-512 instruction, register by register. It gives the bits that the long way does."""
    count = 512 // x.width
    full_name = f"llvm.x86.avx512.mask.{name}.{'ps' if x.width == 32 else 'pd'}.512"
    every_lane, usual_rounding = ir.IntType(count)(-1), I32(4)
    result = x
    for first in range(0, x.count, count):
        lanes = range(first, first + count)
        given = [
            operand.shuffle(lanes).value if isinstance(operand, Lanes) else operand
            for operand in (x, *others)
        ]
        value = call(
            x.builder, full_name, given[0].type, *given, given[0], every_lane, usual_rounding
        )
        repeated = x.holding(value).shuffle(lane % count for lane in range(x.count))
        result = result.shuffle(
            (lane + x.count * (lane in lanes) for lane in range(x.count)), repeated
        )
    return result


def by_c_library(name: str, first: Lanes, *others: Any) -> Lanes:
    """A function of the C library, called for one lane after another."""
    builder = first.builder
    operands = first.beside(*others)
    name += "f" if first.width == 32 else ""
    result = [operands[0].value]
    with loop(builder, I64(0), I64(operands[0].count), result) as lane:
        scalars = [operand.lane(lane) for operand in operands]
        value = call(builder, name, scalars[0].type, *scalars)
        result[0] = builder.insert_element(result[0], value, lane)
    return rounded(first.holding(result[0]))

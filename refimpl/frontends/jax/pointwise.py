"""Pointwise primitives, with XLA's results in the corners where ours differ."""

import math
from functools import reduce

import numpy as np
from jax import lax

from refimpl.composites.narrow import convert
from refimpl.errors import UnsupportedError
from refimpl.frontends.jax.reader import Call, converts
from refimpl.frontends.shared import arithmetic
from refimpl.ir.op import OPS
from refimpl.ir.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    INTEGERS,
    DType,
    float_info,
    integer_info,
    is_float,
    is_narrow,
    kind_of,
)
from refimpl.ops.pointwise import Bitcast, Quot, Rem, Rint, Sqrt, Trunc
from refimpl.ops.rounding import FORMATS, RoundTo
from refimpl.ops.transcendental import Log, Pow
from refimpl.passes.legalisation import constant_elements
from refimpl.tensor import Tensor, apply, maximum, minimum, where


@converts("""neg abs floor ceil sqrt exp expm1 log log1p sin cos tan asin acos atan atan2 sinh cosh
    tanh asinh acosh atanh erf erfc sub max min not and or xor eq lt le""")
def of_the_same_name(call: Call, *operands: Tensor) -> Tensor:
    return apply(OPS[call.name](), *operands)


converts("add add_any")(lambda _, x, y: arithmetic.add(x, y))
converts("mul")(
    lambda call, x, y: arithmetic.multiply(convert(x, call.dtype), convert(y, call.dtype))
)
converts("ne")(lambda _, x, y: ~x.equals(y))
converts("gt")(lambda _, x, y: x > y)
converts("ge")(lambda _, x, y: x >= y)
converts("square")(lambda _, x: x * x)
converts("one_minus_square")(lambda _, x: (1 + x) * (1 - x))
converts("fmuladd")(lambda _, x, y, z: x * y + z)
converts("log2")(lambda _, x: (x.astype(FLOAT64).then(Log()) / math.log(2)).astype(x.dtype))
converts("is_finite")(lambda _, x: arithmetic.is_finite(x))
converts("sign")(lambda _, x: where(x.equals(0), x, arithmetic.sign(x)))
converts("clamp")(lambda _, low, x, high: minimum(maximum(x, low), high))
converts("rsqrt")(lambda _, x: (1 / x.widened().then(Sqrt())).astype(x.dtype))
converts("logistic")(lambda _, x: arithmetic.sigmoid(x.widened()).astype(x.dtype))
converts("exp2")(lambda _, x: apply(Pow(), 2, x))
converts("shift_left")(lambda _, x, count: x << count)


@converts("shift_right_logical shift_right_arithmetic")
def shift_right(call: Call, x: Tensor, count: Tensor) -> Tensor:
    dtype = np.dtype(f"{'u' if call.name.endswith('logical') else 'i'}{x.dtype.itemsize}")
    return (x.astype(dtype) >> count.astype(dtype)).astype(x.dtype)


@converts("cbrt")
def cbrt(_: Call, x: Tensor) -> Tensor:
    root = apply(Pow(), abs(x.astype(FLOAT64)), 1 / 3)
    return arithmetic.copy_sign(root.astype(x.dtype), x)


@converts("round")
def round_(call: Call, x: Tensor) -> Tensor:
    if call["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return x.then(Rint())
    whole = x.then(Trunc())
    return where(abs(x - whole) >= 0.5, whole + arithmetic.sign(x), whole)


@converts("div rem")
def divide(call: Call, x: Tensor, y: Tensor) -> Tensor:
    if is_float(x.dtype):
        return x / y if call.name == "div" else apply(Rem(), x, y)
    result = apply(Quot() if call.name == "div" else Rem(), x, y)
    if (divisors := constant_elements(y)) is not None and divisors.all():
        return result
    return where(y.equals(0), ~x.scalar(0) if call.name == "div" else x, result)


@converts("pow")
def power(_: Call, x: Tensor, exponent: Tensor) -> Tensor:
    return apply(Pow(), x, exponent.astype(x.dtype))


@converts("integer_pow")
def integer_power(call: Call, x: Tensor) -> Tensor:
    result = arithmetic.power_by_squaring(x, abs(call["y"]))
    return 1 / result if call["y"] < 0 else result


def _in_total_order(x: Tensor) -> Tensor:
    """Integers that order as XLA does floats: -0.0 is below 0.0, and a NaN lies by its sign."""
    bits = x.then(Bitcast(np.dtype(f"i{x.dtype.itemsize}")))
    return where(bits < 0, bits ^ integer_info(bits.dtype).max, bits)


@converts("eq_to lt_to le_to")
def compare_totally(call: Call, x: Tensor, y: Tensor) -> Tensor:
    """Only ties and NaN are left to the bits, which the oracle cannot bound after a rounding."""
    op = OPS[call.name.removesuffix("_to")]()
    if not is_float(x.dtype):
        return apply(op, x, y)
    return where((x < y) | (x > y), apply(op, x, y), apply(op, *map(_in_total_order, (x, y))))


@converts("select_n")
def select(call: Call, which: Tensor, *cases: Tensor) -> Tensor:
    if which.dtype == BOOL:
        return where(which, cases[-1], cases[0])
    later = enumerate(cases[1:], 1)
    return reduce(lambda result, case: where(which >= case[0], case[1], result), later, cases[0])


@converts("convert_element_type")
def convert_element_type(call: Call, x: Tensor) -> Tensor:
    x = convert(x, FLOAT32) if is_narrow(x.dtype) else x
    is_to_integer = kind_of(call.dtype) in INTEGERS or call.dtype.name.startswith(("int", "uint"))
    return convert(_saturated(x, call.dtype) if is_to_integer else x, call.dtype)


def _saturated(x: Tensor, dtype: DType) -> Tensor:
    """A float out of an integer dtype's range gives the nearest end of it, and does not wrap."""
    if not is_float(x.dtype) or dtype == INT64:
        return x
    if dtype.itemsize == 8:
        return maximum(x, 0)
    limits = integer_info(dtype)
    return minimum(maximum(x.astype(INT64), limits.min), limits.max)


@converts("bitcast_convert_type")
def bitcast(call: Call, x: Tensor) -> Tensor:
    if x.shape != call.shape:
        raise UnsupportedError(f"{x.dtype} and {call.dtype} differ in width")
    return x.then(Bitcast(call.dtype))


@converts("reduce_precision")
def reduce_precision(call: Call, x: Tensor) -> Tensor:
    info, bits = float_info(x.dtype), call["mantissa_bits"]
    if call["exponent_bits"] >= info.nexp:
        if bits >= info.nmant:
            return x
        for name in (name for name in FORMATS if FORMATS[name] == bits and x.dtype == FLOAT32):
            return x.then(RoundTo(name))
    raise UnsupportedError("only float32 can be reduced, and only to the bits of bf16 or tf32")


@converts("polynomial")
def polynomial(call: Call, x: Tensor, *coefficients: Tensor) -> Tensor:
    """By Horner's rule. The constant term comes first."""
    result = reduce(lambda total, term: total * x + term, reversed(coefficients))
    return result.broadcast_to(call.shape)

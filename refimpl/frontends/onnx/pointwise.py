"""ONNX's elementwise ops, and its casts."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from refimpl.composites.dense import Gelu
from refimpl.composites.narrow import convert
from refimpl.frontends.onnx.converters import CONVERTERS, Context, converts, dtype_from_onnx
from refimpl.frontends.shared import arithmetic
from refimpl.frontends.shared.arithmetic import is_infinite
from refimpl.ir.op import OPS, require
from refimpl.ir.types import BOOL, FLOAT32, FLOAT64, DType, float_info, is_float
from refimpl.ops.pointwise import Bitcast, Quot, Rem
from refimpl.ops.transcendental import Erf, Pow
from refimpl.tensor import Tensor, apply, maximum, minimum, where

_SAME_NAME = """Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log Log1p
    Mul Neg Not Or Sin Sinh Sqrt Sub Tan Tanh Xor"""
_PRIMITIVES = {name: name.lower() for name in _SAME_NAME.split()}
_PRIMITIVES |= {f"Bitwise{name}": name.lower() for name in ("And", "Not", "Or", "Xor")}
_PRIMITIVES |= {
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Round": "rint",
    "Where": "select",
}

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: partial(apply, OPS[primitive]()) for name, primitive in _PRIMITIVES.items()},
    "Div": lambda x, y: x / y if is_float(x.dtype) else apply(Quot(), x, y),
    "Greater": Tensor.__gt__,
    "GreaterOrEqual": Tensor.__ge__,
    "Identity": lambda x: x,
    "IsNaN": arithmetic.is_nan,
    "Max": lambda *operands: reduce(maximum, operands),
    "Mean": lambda *operands: reduce(Tensor.__add__, operands) / len(operands),
    "Min": lambda *operands: reduce(minimum, operands),
    "PRelu": lambda x, slope: where(x < 0, x * slope.broadcast_to(x.shape), x),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: maximum(x, 0),
    "Sigmoid": arithmetic.sigmoid,
    "Sign": arithmetic.sign,
    "Softplus": lambda x: arithmetic.log_add_exp(x, x.scalar(0)),
    "Sum": lambda *operands: reduce(Tensor.__add__, operands),
}


def _without_attributes(function: Callable[..., Tensor], _: Context, *operands: Tensor) -> Tensor:
    return function(*operands)


CONVERTERS |= {name: partial(_without_attributes, it) for name, it in _FUNCTIONS.items()}


@converts("BitCast")
def bit_cast(_: Context, x: Tensor, *, to: int) -> Tensor:
    """A bool is a byte that is 0 or 1."""
    dtype, byte = dtype_from_onnx(to), np.dtype("uint8")
    bits = x.astype(byte) if x.dtype == BOOL else x
    return bits.then(Bitcast(byte if dtype == BOOL else dtype)).astype(dtype)


@converts("BitShift")
def bit_shift(_: Context, x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    require(direction in ("LEFT", "RIGHT"), f"there is no direction named {direction!r}")
    return x << y if direction == "LEFT" else x >> y


@converts("IsInf")
def is_inf(_: Context, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = x.astype(FLOAT32) if x.dtype.itemsize == 1 else x  # not every float8 can hold infinity
    above, below = x.equals(math.inf), x.equals(-math.inf)
    return above & bool(detect_positive) | below & bool(detect_negative)


@converts("Erf")
def erf(_: Context, x: Tensor) -> Tensor:
    return (x if is_float(x.dtype) else x.astype(FLOAT64)).then(Erf()).astype(x.dtype)


@converts("Pow")
def power(context: Context, x: Tensor, y: Tensor) -> Tensor:
    """The exponent may have any type. The result has the type of the base."""
    if not is_float(x.dtype) and not is_float(y.dtype):
        return arithmetic.integer_power(x, y)
    known = None if x.dtype == y.dtype else context.known[y.value]
    fits = known is not None and known.dtype != object and (known.astype(x.dtype) == known).all()
    dtype = x.dtype if is_float(x.dtype) and (fits or x.dtype == y.dtype) else FLOAT64
    return apply(Pow(), x.astype(dtype), y.astype(dtype)).astype(x.dtype)


@converts("Mod")
def mod(_: Context, x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    return apply(Rem(), x, y) if fmod else arithmetic.modulo(x, y)


@converts("Clip")
def clip(context: Context, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """A bound that is left out is the largest finite number, so infinities do not pass."""
    if is_float(x.dtype):
        largest = float(float_info(x.dtype if context.opset >= 11 else FLOAT32).max)
        min, max = -largest if min is None else min, largest if max is None else max
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@converts("LeakyRelu")
def leaky_relu(_: Context, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(x < 0, x * alpha, x)


@converts("Gelu")
def gelu(_: Context, x: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"there is no approximation named {approximate!r}")
    return x.then(Gelu(approximate == "tanh"))


#: Only float8e8m0 has a choice. It has no fraction bits, so ties to even go up, as ONNX wants.
_ROUNDINGS = {"up": "away", "down": "truncate", "nearest": "even"}


def _cast(context: Context, x: Tensor, dtype: DType, saturate: int, round_mode: str) -> Tensor:
    require(round_mode in _ROUNDINGS, f"unknown round_mode {round_mode!r}")
    rounding = _ROUNDINGS[round_mode] if dtype.name == "float8_e8m0fnu" else "even"
    if context.opset < 24 and dtype.name.endswith("fnuz") and is_float(x.dtype):
        x = where(is_infinite(x), np.nan, x)  # until then, infinities did not saturate
    return convert(x, dtype, "saturate" if saturate else "special", rounding)


@converts("Cast")
def cast(
    context: Context, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return _cast(context, x, dtype_from_onnx(to), saturate, round_mode)


@converts("CastLike")
def cast_like(
    context: Context, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return _cast(context, x, like.dtype, saturate, round_mode)

"""Pointwise ops that ONNX lacks, and the corners of others that it leaves undefined."""

import math

import numpy as np

from refimpl.frontends.shared.arithmetic import is_nan
from refimpl.ir.types import BOOL, FLOAT32
from refimpl.loops.legalisation import ONNX
from refimpl.ops import pointwise, transcendental
from refimpl.ops.pointwise import Bitcast, Ceil, Floor, Quot
from refimpl.ops.rounding import FORMATS, Format, RoundTo
from refimpl.ops.transcendental import Atan, Exp, Log, Tanh
from refimpl.passes.legalisation import Rules, corner_rules
from refimpl.tensor import Tensor, apply, where

UINT32 = np.dtype("uint32")


def _bitcast(op: Bitcast, x: Tensor) -> Tensor | None:
    """Between integers Cast does the same, and older opsets have it."""
    return x.astype(op.dtype) if {x.dtype.kind, op.dtype.kind} <= {"i", "u"} else None


def _round_to(op: RoundTo, x: Tensor) -> Tensor:
    """Floats of one sign order as their bits do, so adding to the bits rounds."""
    name, rounding, subnormals = Format.parse(op.format)
    bits, unit = x.then(Bitcast(UINT32)), 2 ** (23 - FORMATS[name])
    if subnormals == "flush":
        bits = where(abs(x) < np.finfo(FLOAT32).smallest_normal, bits & 2**31, bits)
    if rounding == "even":
        bits = bits + (apply(Quot(), bits, unit) & 1) + (unit // 2 - 1)
    elif rounding == "away":
        bits = bits + unit // 2
    return where(is_nan(x), x, (bits & (2**32 - unit)).then(Bitcast(FLOAT32)))


def _truncate(_: pointwise.Trunc, x: Tensor) -> Tensor:
    return where(x > 0, x.then(Floor()), x.then(Ceil()))


def _log1p(_: transcendental.Log1p, narrow: Tensor) -> Tensor:
    """log(1 + x), scaled by how much of x the rounding of 1 + x lost."""
    x = narrow.widened()
    total = 1 + x
    is_itself = total.equals(1) | total.equals(math.inf)
    return where(~is_itself, total.then(Log()) * (x / (total - 1)), x).astype(narrow.dtype)


def _expm1(_: transcendental.Expm1, narrow: Tensor) -> Tensor:
    """Near zero, exp(x) - 1 = 2 tanh(x / 2) / (1 - tanh(x / 2)), in which nothing cancels."""
    x = narrow.widened()
    half = (x * 0.5).then(Tanh())
    near_zero = where(abs(x) > 1e-18, (half + half) / (1 - half), x)
    return where(abs(x) > 1, x.then(Exp()) - 1, near_zero).astype(narrow.dtype)


def _atan2(_: transcendental.Atan2, ordinate: Tensor, abscissa: Tensor) -> Tensor:
    y, x = (tensor.widened() for tensor in (ordinate, abscissa))
    # 0 / 0 and inf / inf have angles too.
    slope = where(abs(y).equals(abs(x)), y.astype(BOOL).astype(y.dtype), abs(y / x))
    acute = slope.then(Atan())
    angle = where(_is_negative(x), math.pi - acute, acute)
    return (angle * where(_is_negative(y), y.scalar(-1), 1)).astype(ordinate.dtype)


def _is_negative(x: Tensor) -> Tensor:
    """True for -0.0 too."""
    return x + 1 / x < 0


RULES: Rules = {
    **corner_rules(ONNX),
    Bitcast: _bitcast,
    RoundTo: _round_to,
    pointwise.Trunc: _truncate,
    transcendental.Log1p: _log1p,
    transcendental.Expm1: _expm1,
    transcendental.Atan2: _atan2,
}

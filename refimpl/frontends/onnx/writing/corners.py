"""Pointwise ops that ONNX lacks, and the corners of others that it leaves undefined."""

import math

import numpy as np

from refimpl.frontends.onnx.writing.rewording import Rules, constant_elements
from refimpl.frontends.shared.arithmetic import is_nan
from refimpl.ir.types import BOOL, FLOAT32, FLOAT64, INT64, is_float
from refimpl.ops import pointwise, transcendental
from refimpl.ops.pointwise import Bitcast, Cast, Ceil, Floor, Quot, Rem, Shl, Shr
from refimpl.ops.rounding import FORMATS, Format, RoundTo
from refimpl.ops.transcendental import Atan, Exp, Log, Tanh
from refimpl.tensor import Tensor, apply, where

UINT32, UINT64 = np.dtype("uint32"), np.dtype("uint64")


def _quotient(op: Quot, x: Tensor, y: Tensor) -> Tensor:
    """Dividing by 0, or the lowest integer by -1, would stop the runtime. Both give x * y."""
    divisors = constant_elements(y)
    if divisors is not None and not np.isin(divisors, [0, -1]).any():
        return x.then(op, y)
    traps = y.equals(0) | y.equals(-1) if y.dtype.kind == "i" else y.equals(0)
    return where(traps, x * y, x.then(op, where(traps, 1, y)))


def _remainder(_: Rem, x: Tensor, y: Tensor) -> Tensor | None:
    if is_float(x.dtype):
        return None
    return where(y.equals(0), 0, x - _quotient(Quot(), x, y) * y)


def _shift(op: Shl | Shr, x: Tensor, y: Tensor) -> Tensor:
    """BitShift takes unsigned integers, and counts below their width."""
    if isinstance(op, Shr) and x.dtype.kind == "i":
        shifted = _unsigned_shift(op, where(x < 0, -1 - x, x), y)
        return where(x < 0, -1 - shifted, shifted)
    return _unsigned_shift(op, x, y)


def _unsigned_shift(op: Shl | Shr, x: Tensor, y: Tensor) -> Tensor:
    unsigned, width = UINT64 if x.dtype.itemsize == 8 else UINT32, 8 * x.dtype.itemsize
    shifted = x.astype(unsigned).then(op, y.astype(unsigned)).astype(x.dtype)
    counts = constant_elements(y)
    if counts is not None and ((counts >= 0) & (counts < width)).all():
        return shifted
    return where(y.astype(unsigned) < width, shifted, 0)


def _cast(op: Cast, x: Tensor) -> Tensor | None:
    """ONNX leaves it open what a float becomes in an integer that cannot hold it."""
    if not is_float(x.dtype) or op.dtype.kind not in "iu":
        return None
    x = x if x.dtype == FLOAT64 else x.astype(FLOAT32)
    whole = x.astype(INT64)
    # The lowest int64 wraps to 0 in a narrower integer, and the highest to -1.
    below = where(x < 0, whole.scalar(-(2**63)), 0) if op.dtype.itemsize == 8 else whole.scalar(0)
    above = whole.scalar(2**63 - 1)
    if op.dtype == UINT64:
        above = where(x < 2.0**64, (x - 2.0**64).astype(INT64), -1)
    return where(abs(x) < 2.0**63, whole, where(x > 0, above, below)).astype(op.dtype)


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
    y, x = (it.widened() for it in (ordinate, abscissa))
    # 0 / 0 and inf / inf have angles too.
    slope = where(abs(y).equals(abs(x)), y.astype(BOOL).astype(y.dtype), abs(y / x))
    acute = slope.then(Atan())
    angle = where(_is_negative(x), math.pi - acute, acute)
    return (angle * where(_is_negative(y), y.scalar(-1), 1)).astype(ordinate.dtype)


def _is_negative(x: Tensor) -> Tensor:
    """True for -0.0 too."""
    return x + 1 / x < 0


RULES: Rules = {
    Quot: _quotient,
    Rem: _remainder,
    Shl: _shift,
    Shr: _shift,
    Cast: _cast,
    Bitcast: _bitcast,
    RoundTo: _round_to,
    pointwise.Trunc: _truncate,
    transcendental.Log1p: _log1p,
    transcendental.Expm1: _expm1,
    transcendental.Atan2: _atan2,
}

"""Conversions to and from the narrow dtypes, in ops on their bits, so kernels see only bytes."""

import numpy as np

from refimpl.composites.composite import Composite
from refimpl.ir.op import require
from refimpl.ir.types import (
    FLOAT32,
    FLOAT64,
    INT64,
    UINT8,
    DType,
    TensorType,
    float_info,
    integer_info,
    is_float,
    is_narrow,
    is_narrow_float,
)
from refimpl.ops.indexed import Gather
from refimpl.ops.pointwise import Bitcast, Ceil, Floor, Rint
from refimpl.tensor import Tensor, constant, maximum, minimum, where

_INT8 = np.dtype("int8")
_ROUNDINGS = {"even": Rint(), "away": Ceil(), "truncate": Floor()}
_FLOAT64_FRACTION_BITS, _FLOAT64_BIAS = 52, 1023


class Convert(Composite):
    """x as another dtype, where at least one of the two is narrow.

    To a narrow float, it rounds once: to the nearest with ties to "even", "away" from zero, or
    toward zero ("truncate"). A value that is then out of range gives the nearest end of the range
    if `overflow` is "saturate". If it is "special", it gives an infinity, or else NaN, if the dtype
    has one. To a narrow integer, an integer wraps, and a float truncates, or is 0 if out of range.
    """

    dtype: DType
    overflow: str = "special"
    rounding: str = "even"

    def infer(self, x: TensorType) -> TensorType:
        require(is_narrow(x.dtype) or is_narrow(self.dtype), f"use cast for {x} to {self.dtype}")
        require(self.overflow in ("special", "saturate"), f"unknown overflow {self.overflow!r}")
        require(self.rounding in _ROUNDINGS, f"unknown rounding {self.rounding!r}")
        return TensorType(self.dtype, x.shape)

    def decompose(self, x: Tensor) -> Tensor:
        wide = _decode(x) if is_narrow(x.dtype) else x
        if not is_narrow(self.dtype):
            return wide.astype(self.dtype)
        encode = self._encode_float if is_narrow_float(self.dtype) else self.as_integer
        return encode(wide).astype(UINT8).then(Bitcast(self.dtype))

    def as_integer(self, x: Tensor) -> Tensor:
        """The bits of x as this narrow integer, in a byte."""
        limits = integer_info(self.dtype)
        if is_float(x.dtype):
            x = where((x >= limits.min) & (x <= limits.max), x, 0)
        return x.astype(UINT8) & (2**limits.bits - 1)

    def _encode_float(self, x: Tensor) -> Tensor:
        x, largest = x.astype(FLOAT64), self._code(float(float_info(self.dtype).max))
        code = self._magnitude_code(abs(x))
        too_large = largest if self.overflow == "saturate" else self._code(np.inf)
        too_small = 0 if self.overflow == "saturate" else self._code(0)
        code = where(code > largest, too_large, where(code < 0, too_small, code))
        if float_info(self.dtype).min > 0:  # it has no sign
            return where(x >= 0, code, self._code(np.nan))
        negated = where(code.equals(0), self._code(-0.0), code | (self._code(-1) - self._code(1)))
        code = where(x.then(Bitcast(INT64)) < 0, negated, code)
        return where(x.equals(x), code, self._code(np.nan))

    def _magnitude_code(self, magnitude: Tensor) -> Tensor:
        """Codes count the floats in order: those of the lower exponents, and then this one's."""
        info = float_info(self.dtype)
        magnitude = minimum(magnitude, 2 * float(info.max))
        biased = magnitude.then(Bitcast(INT64)) >> _FLOAT64_FRACTION_BITS
        exponent = maximum(biased - _FLOAT64_BIAS, info.minexp)
        per_unit = (info.nmant - exponent + _FLOAT64_BIAS) << _FLOAT64_FRACTION_BITS
        steps = (magnitude * per_unit.then(Bitcast(FLOAT64))).then(_ROUNDINGS[self.rounding])
        return (exponent << info.nmant) + steps.astype(INT64) + (self._code(1) - 2**info.nmant)

    def _code(self, number: float) -> int:
        with np.errstate(all="ignore"):
            return int(np.array(number, FLOAT32).astype(self.dtype).view(UINT8))


def _decode(x: Tensor) -> Tensor:
    """The values of a narrow tensor, in a dtype that holds them all."""
    if is_narrow_float(x.dtype):
        with np.errstate(invalid="ignore"):
            values = np.arange(256, dtype=UINT8).view(x.dtype).astype(FLOAT32)
        return constant(x.builder, values).then(Gather(0), x.then(Bitcast(UINT8)).astype(INT64))
    limits = integer_info(x.dtype)
    unused = 8 - limits.bits
    return x.then(Bitcast(_INT8 if limits.min < 0 else UINT8)) << unused >> unused


def convert(x: Tensor, dtype: DType, overflow: str = "special", rounding: str = "even") -> Tensor:
    """`x.astype(dtype)`, for the narrow dtypes too."""
    if x.dtype == dtype or not (is_narrow(x.dtype) or is_narrow(dtype)):
        return x.astype(dtype)
    if not is_narrow_float(dtype):
        return x.then(Convert(dtype))
    return x.then(Convert(dtype, overflow, rounding))

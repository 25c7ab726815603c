"""Composites for integers that stand for real numbers: real = (integer - zero point) * scale."""

from collections.abc import Iterator

import numpy as np

from refimpl.composites.composite import Composite
from refimpl.composites.narrow import convert
from refimpl.ir.dims import Dim
from refimpl.ir.op import Check, require, require_axis, require_kind
from refimpl.ir.types import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    UINT8,
    TensorType,
    accumulator_dtype,
    integer_info,
    is_narrow,
    is_narrow_float,
)
from refimpl.loops.indices import replace_axes
from refimpl.ops.along_axes import Matmul
from refimpl.ops.movement import Slice
from refimpl.ops.pointwise import Rint
from refimpl.tensor import Tensor, maximum, minimum, where

INT32 = np.dtype("int32")


def _require_quantised(x: TensorType) -> None:
    is_short_integer = x.dtype.kind in "iu" and x.dtype.itemsize <= 4
    require(is_short_integer, f"a quantised value is an integer of 8, 16 or 32 bits, not {x}")


def _clamped(x: Tensor, low: int, high: int) -> Tensor:
    return minimum(maximum(x, low), high)


class Scaled(Composite, abstract=True):
    """An op with one scale and one zero point for each group of elements.

    Scalars serve the whole tensor. With `block` 0, vectors have an entry for each position along
    `axis`. Otherwise they have the tensor's shape, but an entry for each `block` along `axis`.
    """

    axis: int
    block: int

    def require_groups(self, x: TensorType, scale: TensorType, zero_point: TensorType) -> None:
        require_kind(scale, FLOATS)
        if not is_narrow(zero_point.dtype):
            _require_quantised(zero_point)
        require(self.block >= 0, f"the block size is negative, {self.block}")
        require(scale.rank == zero_point.rank, f"{scale} and {zero_point} differ in rank")
        if scale.rank:
            require_axis(x, self.axis)
            rank = len(self._groups(x))
            require(scale.rank == rank, f"the scale of {x} needs rank 0 or {rank}, not {scale}")

    def conditions(self, x: TensorType, *parameters: TensorType) -> Iterator[Check]:
        for parameter in (tensor_type for tensor_type in parameters if tensor_type.rank):
            for size, groups in zip(parameter.shape, self._groups(x), strict=True):
                yield Check(size, "==", groups, f"{parameter} needs an entry for each group of {x}")

    def _groups(self, x: TensorType) -> tuple[Dim, ...]:
        size = x.shape[self.axis]
        if not self.block:
            return (size,)
        return replace_axes(x.shape, [self.axis], [(size + self.block - 1) // self.block])

    def spread(self, parameter: Tensor, x: Tensor) -> Tensor:
        """A scale or a zero point, with the entry of its group for each element of `x`."""
        if parameter.rank == 0:
            return parameter.broadcast_to(x.shape)
        if not self.block:
            later_axes = (1,) * (x.rank - self.axis - 1)
            return parameter.reshape(parameter.shape + later_axes).broadcast_to(x.shape)
        before, (count, *after) = parameter.shape[: self.axis], parameter.shape[self.axis :]
        blocks = parameter.reshape((*before, count, 1, *after))
        blocks = blocks.broadcast_to((*before, count, self.block, *after))
        joined = blocks.reshape((*before, count * self.block, *after))
        # The last block may be short.
        return joined.then(Slice((0,) * x.rank, (1,) * x.rank, x.shape))


class Quantize(Scaled):
    """rint(x / scale) + zero_point, saturated to the zero point's dtype. NaN gives 0.

    The scale and the zero point are scalars, or have an entry for each position along `axis`, or,
    unless `block` is 0, have the shape of x with an entry for each `block` along `axis`.
    To a narrow float, the sum is rounded by `convert`, with its `overflow`, and not by rint.
    """

    overflow: str = "saturate"

    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        self.require_groups(x, scale, zero_point)
        require(x.dtype == scale.dtype, f"{x} and its scale {scale} differ in dtype")
        return TensorType(zero_point.dtype, x.shape)

    def decompose(self, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        ratio = x / self.spread(scale, x)
        if is_narrow_float(zero_point.dtype):
            offset = self.spread(convert(zero_point, FLOAT64), x)
            return convert(ratio.astype(FLOAT64) + offset, zero_point.dtype, self.overflow)
        limits = integer_info(zero_point.dtype)
        exact = FLOAT32 if limits.bits <= 16 and x.dtype != FLOAT64 else FLOAT64
        shifted = ratio.then(Rint()).astype(exact) + convert(self.spread(zero_point, x), exact)
        return convert(_clamped(shifted, limits.min, limits.max), zero_point.dtype)


class Dequantize(Scaled):
    """(q - zero_point) * scale, in the scale's dtype. `axis` and `block` are as for quantize."""

    never_folded = "the weight stays quantised"

    def infer(self, q: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        self.require_groups(q, scale, zero_point)
        require(q.dtype == zero_point.dtype, f"{q} and its zero point {zero_point} differ in dtype")
        return TensorType(scale.dtype, q.shape)

    def decompose(self, q: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        exact, wide = INT32 if q.dtype.itemsize <= 2 else INT64, accumulator_dtype(scale.dtype)
        exact = wide if is_narrow_float(q.dtype) else exact
        steps = convert(q, exact) - convert(self.spread(zero_point, q), exact)
        return (steps.astype(wide) * self.spread(scale, q).astype(wide)).astype(scale.dtype)


class DynamicQuantize(Composite):
    """A float32 x as uint8, then the scale and zero point that fit its range, widened to hold 0.

    If x is all zeros, or empty, the scale is 1.
    """

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        require(x.dtype == FLOAT32, f"takes float32, not {x.dtype}")
        return TensorType(UINT8, x.shape), TensorType(FLOAT32, ()), TensorType(UINT8, ())

    def decompose(self, x: Tensor) -> tuple[Tensor, ...]:
        low = minimum(x.reduce("min", range(x.rank)).reshape(()), 0)
        high = maximum(x.reduce("max", range(x.rank)).reshape(()), 0)
        scale = where(high.equals(low), 1, (high - low) / 255)
        zero_point = _clamped(-low / scale, 0, 255).then(Rint()).astype(UINT8)
        return x.then(Quantize(axis=0, block=0), scale, zero_point), scale, zero_point


class IntegerMatmul(Composite):
    """The matmul of a - a_zero and b - b_zero in int32, which wraps.

    A zero point is a scalar, or has its operand's rank and broadcasts against it.
    """

    def infer(
        self, a: TensorType, b: TensorType, a_zero: TensorType, b_zero: TensorType
    ) -> TensorType:
        for x, zero in (a, a_zero), (b, b_zero):
            _require_quantised(x)
            fits = zero.dtype == x.dtype and zero.rank in (0, x.rank)
            require(fits, f"{zero} cannot be the zero point of {x}")
        return Matmul().infer(TensorType(INT32, a.shape), TensorType(INT32, b.shape))

    def conditions(
        self, a: TensorType, b: TensorType, a_zero: TensorType, b_zero: TensorType
    ) -> Iterator[Check]:
        yield from Matmul().conditions(a, b)
        for x, zero in (a, a_zero), (b, b_zero):
            for size, wanted in zip(zero.shape, x.shape, strict=False):
                if size != 1:
                    yield Check(size, "==", wanted, f"{zero} does not broadcast to {x}")

    def decompose(self, a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor) -> Tensor:
        def centred(x: Tensor, zero: Tensor) -> Tensor:
            return x.astype(INT32) - zero.astype(INT32).broadcast_to(x.shape)

        return centred(a, a_zero).then(Matmul(), centred(b, b_zero))

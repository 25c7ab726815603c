"""Reshapes and broadcasts that are put off, because most ONNX ops do not need them written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from refimpl.backends.onnx.draft import Draft, Term
from refimpl.backends.onnx.sizes import SizeWriter
from refimpl.ir.dims import Dim
from refimpl.ir.types import Shape, TensorType

#: A constant up to this size is stored in the shape that its reader wants, with no Reshape.
_MAX_RESHAPED_BYTES = 65536
#: A broadcast constant up to this size is stored whole, with no Expand.
_MAX_EXPANDED_BYTES = 4096


@dataclass(frozen=True)
class View:
    """`base`, reshaped to `compact` and then broadcast to `shape`."""

    base: Term
    compact: Shape
    shape: Shape

    @classmethod
    def of(cls, base: Term, shape: Shape | None = None) -> "View":
        shape = base.type.shape if shape is None else shape
        return cls(base, shape, shape)

    def is_all(self, number: float) -> bool:
        array = self.base.array
        return array is not None and array.size == 1 and bool(array == number)


@dataclass
class ViewWriter:
    draft: Draft
    sizes: SizeWriter

    def reshape(self, x: View, shape: Shape) -> View:
        if x.compact == x.shape:
            return View.of(x.base, shape)
        if x.base.type.size == 1:
            return View(x.base, (1,) * len(shape), shape)
        return View.of(self.whole(x), shape)

    def whole(self, x: View) -> Term:
        """A tensor that has the shape of `x`."""
        if not any(map(_stretches, x.compact, x.shape)):
            return self.reshaped(x.base, x.compact)
        result, compact = TensorType(x.base.type.dtype, x.shape), self.implicit(x)
        if compact.array is not None and _fits(result, _MAX_EXPANDED_BYTES):
            array = np.broadcast_to(compact.array, result.shape_at({}))
            return self.draft.constant(array, compact.label)
        repeats = [new if old == 1 else 1 for old, new in zip(x.compact, x.shape, strict=True)]
        if 0 in repeats:  # ONNX Runtime's optimiser takes an Expand from 1 to 0 for no change
            return self._empty(result)
        return self.draft.emit("Expand", result, compact, self.sizes.vector(repeats))

    def _empty(self, result: TensorType) -> Term:
        if _fits(result, 0):
            return self.draft.constant(np.empty(result.shape_at({}), result.dtype))
        return self.reshaped(self.draft.constant(np.empty(0, result.dtype)), result.shape)

    def implicit(self, x: View, whole_axes: int = 0) -> Term:
        """A tensor that ONNX would broadcast to `x`, and that has its last `whole_axes` in full."""
        lead = len(x.shape) - whole_axes
        if any(map(_stretches, x.compact[lead:], x.shape[lead:])):
            return self.whole(replace(x, shape=x.compact[:lead] + x.shape[lead:]))
        shortest = _without_leading_ones(x.compact[:lead]) + x.compact[lead:]
        if _is_small_constant(x.base):
            return self.reshaped(x.base, shortest)
        base = x.base.type
        is_aligned = base.rank >= len(shortest) and padded(base.shape, len(x.shape)) == x.compact
        return x.base if is_aligned else self.reshaped(x.base, x.compact)

    def reshaped(self, x: Term, shape: Shape) -> Term:
        old, result = x.type.shape, TensorType(x.type.dtype, shape)
        if old == shape:
            return x
        if x.array is not None and _fits(result, _MAX_RESHAPED_BYTES):
            return self.draft.constant(x.array.reshape(result.shape_at({})), x.label)
        if axes := _inserted_axes(old, shape):
            return self.draft.emit_along("Unsqueeze", result, x, axes)
        if axes := _inserted_axes(shape, old):
            return self.draft.emit_along("Squeeze", result, x, axes)
        if (target := _constant_target(old, shape)) is not None:
            return self.draft.emit("Reshape", result, x, self.draft.integers(target))
        # Without allowzero, a size that turns out to be 0 would copy the operand's.
        return self.draft.emit("Reshape", result, x, self.sizes.vector(shape), allowzero=1)


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def joint_shape(shapes: Sequence[Shape]) -> Shape:
    """What these broadcast to. Sizes that are not 1 are known to agree, whatever their form."""
    rank = max(map(len, shapes))
    columns = zip(*(padded(shape, rank) for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def _stretches(old: Dim, new: Dim) -> bool:
    return old == 1 and new != 1


def _fits(tensor_type: TensorType, limit: int) -> bool:
    is_fixed = all(isinstance(size, int) for size in tensor_type.shape)
    return is_fixed and math.prod(tensor_type.shape_at({})) * tensor_type.dtype.itemsize <= limit


def _is_small_constant(x: Term) -> bool:
    return x.array is not None and x.array.nbytes <= _MAX_RESHAPED_BYTES


def _without_leading_ones(shape: Shape) -> Shape:
    return next((shape[axis:] for axis, size in enumerate(shape) if size != 1), ())


def _inserted_axes(short: Shape, long: Shape) -> list[int]:
    """Where `long` has a 1 that `short` lacks, if that is all they differ in."""
    axes: list[int] = []
    for axis, size in enumerate(long):
        matched = axis - len(axes)
        if short[matched : matched + 1] != (size,):
            axes.append(axis)
    is_all = len(short) + len(axes) == len(long) and all(long[axis] == 1 for axis in axes)
    return axes if is_all else []


def _constant_target(old: Shape, new: Shape) -> list[int] | None:
    """`new` as a constant for Reshape, where 0 copies a size and -1 infers one, if possible."""
    target = [
        size if isinstance(size, int) and size else 0 if old[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(new)
    ]
    # An empty tensor leaves a -1 undefined, so every other size must be positive.
    is_right = -1 not in target or sum(size <= 0 for size in target) == 1
    return target if is_right else None

"""ONNX's ops that make tensors, or move their elements."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.onnx.converters import Context, converts
from refimpl.frontends.shared import shapes
from refimpl.frontends.shared.shapes import normal_axes, normal_axis
from refimpl.ir import dims
from refimpl.ir.dims import Dim, product
from refimpl.ir.op import require
from refimpl.ir.types import FLOAT32, INT64, Array, Shape, is_float
from refimpl.ops.indexed import Gather
from refimpl.ops.movement import Transpose
from refimpl.ops.sources import Iota, Size
from refimpl.tensor import Tensor, broadcast_shapes, constant, source, where

_CONSTANT_DTYPES = {
    "value": None,
    "value_float": FLOAT32,
    "value_floats": FLOAT32,
    "value_int": INT64,
    "value_ints": INT64,
}


@converts("Constant")
def constant_(context: Context, **attributes: Any) -> Tensor:
    require(len(attributes) == 1, "it needs exactly one attribute")
    ((name, value),) = attributes.items()
    if name == "sparse_value":
        raise UnsupportedError("sparse tensors are not supported")
    if name not in _CONSTANT_DTYPES:
        raise UnsupportedError("strings are not supported")
    return constant(context.builder, np.asarray(value, _CONSTANT_DTYPES[name]))


@converts("ConstantOfShape")
def constant_of_shape(context: Context, shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = constant(context.builder, np.float32(0) if value is None else value)
    return fill.reshape(()).broadcast_to(context.sizes(shape, "shape"))


@converts("Range")
def range_(context: Context, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    if is_float(start.dtype):
        known = [context.known[bound.value] for bound in (start, limit, delta)]
        if any(bound is None for bound in known):
            raise UnsupportedError("its bounds must be constant")
        first, last, step = (bound.reshape(-1)[0] for bound in known if bound is not None)
        require(step and np.isfinite(steps := (last - first) / step), "the range never ends")
        length: Dim = max(int(np.ceil(steps)), 0)
    else:
        (first,), (last,) = context.sizes(start, "start"), context.sizes(limit, "limit")
        (step,) = context.integers(delta, "delta")
        require(step, "the range never ends")
        length = dims.maximum((last - first) * (1 if step > 0 else -1) + abs(step) - 1, 0) // abs(
            step
        )
    return start + source(context.builder, Iota(length)).astype(start.dtype) * delta


def _vector_of(context: Context, sizes: Shape) -> Tensor:
    if all(isinstance(size, int) for size in sizes):
        return constant(context.builder, np.array(sizes, INT64))
    return shapes.concatenate([source(context.builder, Size(it)).reshape([1]) for it in sizes], 0)


@converts("Shape")
def shape_(context: Context, data: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return _vector_of(context, data.shape[start:end])


@converts("Size")
def size_(context: Context, data: Tensor) -> Tensor:
    return _vector_of(context, (data.type.size,)).reshape(())


@converts("Reshape")
def reshape(context: Context, data: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = context.sizes(shape, "shape")
    if not allowzero:  # 0 then means "as it was"
        require(0 not in wanted[data.rank :], f"{data.type} has no axis for each 0 in {wanted}")
        wanted = [data.shape[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    return data.reshape(shapes.complete_shape(data.shape, wanted))


@converts("Flatten")
def flatten(_: Context, x: Tensor, *, axis: int = 1) -> Tensor:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return x.reshape([product(x.shape[:axis]), product(x.shape[axis:])])


@converts("Unsqueeze")
def unsqueeze(context: Context, data: Tensor, axes: Any) -> Tensor:
    return data.reshape(shapes.with_unit_axes(data.shape, context.integers(axes, "axes")))


@converts("Squeeze")
def squeeze(context: Context, data: Tensor, axes: Any = None) -> Tensor:
    if axes is None:
        return data.without_axes(shapes.unit_axes(data))
    return data.without_axes(normal_axes(context.integers(axes, "axes"), data.rank))


@converts("Transpose")
def transpose(_: Context, data: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return data.then(Transpose(tuple(reversed(range(data.rank)) if perm is None else perm)))


@converts("Expand")
def expand(context: Context, x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast_to(broadcast_shapes(x.shape, tuple(context.sizes(shape, "shape"))))


@converts("Tile")
def tile(context: Context, x: Tensor, repeats: Tensor) -> Tensor:
    return shapes.tile(x, context.sizes(repeats, "repeats"))


@converts("Concat")
def concat(_: Context, *inputs: Tensor, axis: int) -> Tensor:
    return shapes.concatenate(inputs, axis)


@converts("Slice")
def slice_(
    context: Context, data: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Tensor:
    starts, ends = context.sizes(starts, "starts"), context.sizes(ends, "ends")
    axes = range(len(starts)) if axes is None else context.integers(axes, "axes")
    steps = [1] * len(starts) if steps is None else context.integers(steps, "steps")
    require(len(starts) == len(ends) == len(axes) == len(steps), "its lists differ in length")
    slices = {}
    for axis, start, end, step in zip(
        normal_axes(axes, data.rank), starts, ends, steps, strict=True
    ):
        if step < 0 and not dims.never_negative(start):
            start = dims.maximum(start, -data.shape[axis])  # where Python would give nothing
        slices[axis] = slice(start, end, step)
    return data.then(shapes.slice_op(data.shape, slices))


@converts("Split")
def split_(
    context: Context, x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Tensor]:
    axis, count = normal_axis(axis, x.rank), context.output_count
    equal = [(x.shape[axis] + count - 1) // count] * count
    lengths = equal if split is None else context.sizes(split, "split")
    return [shapes.take_slice(x, axis, *ends) for ends in pairwise(accumulate(lengths, initial=0))]


@converts("Gather")
def gather(_: Context, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    require(indices.dtype.kind == "i", f"{indices.type} cannot be an index")
    return data.then(Gather(normal_axis(axis, data.rank)), indices.astype(INT64))


@converts("GatherElements")
def gather_elements(_: Context, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normal_axis(axis, data.rank)
    covered = {at: slice(size) for at, size in enumerate(indices.shape) if at != axis}
    return shapes.take_along_axis(
        data.then(shapes.slice_op(data.shape, covered)), indices.astype(INT64), axis
    )


@converts("Trilu")
def trilu(_: Context, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    offsets, diagonal = shapes.diagonal_offsets(x), 0 if k is None else k.reshape(())
    return where(offsets >= diagonal if upper else offsets <= diagonal, x, 0)

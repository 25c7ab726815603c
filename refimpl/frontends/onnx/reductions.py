"""ONNX's ops that combine the elements along axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refimpl.composites.statistics import Mean
from refimpl.frontends.onnx.converters import CONVERTERS, Context
from refimpl.frontends.shared import arithmetic, shapes
from refimpl.frontends.shared.shapes import normal_axes, normal_axis
from refimpl.ir.dims import product
from refimpl.ir.types import FLOAT64, is_float
from refimpl.ops.along_axes import ArgReduce, Cumulate
from refimpl.ops.combining import identity
from refimpl.ops.movement import Pad
from refimpl.ops.pointwise import Quot, Sqrt
from refimpl.ops.transcendental import Exp, Log
from refimpl.tensor import Tensor, apply, where

Axes = tuple[int, ...]


def _mean(x: Tensor, axes: Axes) -> Tensor:
    """Integers are added in 64 bits, since their mean fits where their sum does not."""
    if is_float(x.dtype):
        return x.then(Mean(axes))
    total = x.astype(np.dtype(f"{x.dtype.kind}8")).reduce("add", axes)
    return apply(Quot(), total, product(x.shape[axis] for axis in axes))


def _as_float(x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else x.astype(FLOAT64)


def _sum_of_squares(x: Tensor, axes: Axes) -> Tensor:
    return (x * x).reduce("add", axes)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    largest = x.reduce("max", axes)
    shift = where(arithmetic.is_finite(largest), largest, 0)
    return (x - shift).then(Exp()).reduce("add", axes).then(Log()) + shift


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceMean": _mean,
    "ReduceSum": lambda x, axes: x.reduce("add", axes),
    "ReduceProd": lambda x, axes: x.reduce("mul", axes),
    "ReduceMax": lambda x, axes: x.reduce("max", axes),
    "ReduceMin": lambda x, axes: x.reduce("min", axes),
    "ReduceL1": lambda x, axes: abs(x).reduce("add", axes),
    "ReduceL2": lambda x, axes: _sum_of_squares(_as_float(x), axes).then(Sqrt()),
    "ReduceLogSum": lambda x, axes: _as_float(x).reduce("add", axes).then(Log()),
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(_as_float(x), axes),
    "ReduceSumSquare": _sum_of_squares,
}


def _reduce(
    function: Callable[[Tensor, Axes], Tensor],
    context: Context,
    data: Tensor,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    listed = [] if axes is None else context.integers(axes, "axes")
    chosen = tuple(
        sorted(normal_axes(listed if listed or noop_with_empty_axes else None, data.rank))
    )
    result = function(data.widened(), chosen).astype(data.dtype)
    return result if keepdims else result.without_axes(chosen)


CONVERTERS |= {name: partial(_reduce, function) for name, function in _REDUCTIONS.items()}


def _position(
    kind: str,
    _: Context,
    data: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    axis = normal_axis(axis, data.rank)
    if select_last_index:
        backwards = shapes.take_slice(data, axis, None, None, -1)
        result = -backwards.then(ArgReduce(kind, axis)) + (data.shape[axis] - 1)
    else:
        result = data.then(ArgReduce(kind, axis))
    return result if keepdims else result.without_axes([axis])


CONVERTERS |= {"ArgMax": partial(_position, "max"), "ArgMin": partial(_position, "min")}


def _cumulate(
    kind: str, context: Context, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    along, step = normal_axis(context.integer(axis, "axis"), x.rank), -1 if reverse else 1
    x = shapes.take_slice(x, along, None, None, step)
    if exclusive:
        shift = tuple(int(at == along) for at in range(x.rank))
        shifted = x.then(Pad(shift, (0,) * x.rank), x.scalar(identity(kind, x.dtype)))
        x = shapes.take_slice(shifted, along, 0, x.shape[along])
    return shapes.take_slice(x.then(Cumulate(kind, along)), along, None, None, step)


CONVERTERS |= {"CumSum": partial(_cumulate, "add"), "CumProd": partial(_cumulate, "mul")}

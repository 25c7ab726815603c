"""ONNX's reductions, products and normalisations."""

from collections.abc import Callable
from functools import partial
from typing import Any

from refimpl.composites.statistics import Mean, Softmax
from refimpl.frontends.onnx.converters import CONVERTERS, Context, converts, dtype_from_onnx
from refimpl.frontends.shared import shapes
from refimpl.frontends.shared.shapes import normal_axes, normal_axis
from refimpl.ir.dims import product
from refimpl.ir.op import require
from refimpl.ir.types import accumulator_dtype, is_float
from refimpl.ops.along_axes import ArgReduce
from refimpl.ops.pointwise import Quot, Sqrt
from refimpl.ops.transcendental import Exp, Log1p
from refimpl.tensor import Tensor, apply, where

Axes = tuple[int, ...]


def _mean(x: Tensor, axes: Axes) -> Tensor:
    if is_float(x.dtype):
        return x.then(Mean(axes))
    return apply(Quot(), x.reduce("add", axes), product(x.shape[axis] for axis in axes))


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceMean": _mean,
    "ReduceSum": lambda x, axes: x.reduce("add", axes),
    "ReduceProd": lambda x, axes: x.reduce("mul", axes),
    "ReduceMax": lambda x, axes: x.reduce("max", axes),
    "ReduceMin": lambda x, axes: x.reduce("min", axes),
    "ReduceL1": lambda x, axes: abs(x).reduce("add", axes),
    "ReduceL2": lambda x, axes: (x * x).reduce("add", axes).then(Sqrt()),
    "ReduceSumSquare": lambda x, axes: (x * x).reduce("add", axes),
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
    result = function(data.astype(accumulator_dtype(data.dtype)), chosen).astype(data.dtype)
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


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    wide = x.astype(accumulator_dtype(x.dtype))
    shifted = wide - wide.reduce("max", [axis])
    # The largest term is 1. Summing the others alone keeps what adding them to it would lose.
    others = where(shifted.equals(0), 0, shifted.then(Exp())).reduce("add", [axis])
    ties = shifted.equals(0).astype(wide.dtype).reduce("add", [axis]) - 1
    return (shifted - (others + ties).then(Log1p())).astype(x.dtype)


def _normalised(
    function: Callable[[Tensor, int], Tensor],
    context: Context,
    x: Tensor,
    *,
    axis: int | None = None,
) -> Tensor:
    if context.opset >= 13:
        return function(x, normal_axis(-1 if axis is None else axis, x.rank))
    # Before opset 13, a row is everything from the axis on.
    axis = normal_axis(1 if axis is None else axis, x.rank)
    return function(x.reshape((*x.shape[:axis], product(x.shape[axis:]))), axis).reshape(x.shape)


CONVERTERS["Softmax"] = partial(_normalised, lambda x, axis: x.then(Softmax(axis)))
CONVERTERS["LogSoftmax"] = partial(_normalised, _log_softmax)


@converts("MatMul")
def matmul(_: Context, a: Tensor, b: Tensor) -> Tensor:
    return shapes.matmul(a, b)


@converts("Gemm")
def gemm(
    _: Context,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(b.rank == 2, f"B must be a matrix, not {b.type}")
    if transA and a.rank > 1:
        a = a.transpose([*range(a.rank - 2), a.rank - 1, a.rank - 2])
    result = shapes.matmul(a, b.transpose([1, 0]) if transB else b) * alpha
    return result if c is None or beta == 0 else result + (c * beta).broadcast_to(result.shape)


@converts("LayerNormalization")
def layer_normalization(
    _: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axes, stash = tuple(range(normal_axis(axis, x.rank), x.rank)), dtype_from_onnx(stash_type)
    wide = x if x.dtype.itemsize > stash.itemsize else x.astype(stash)
    mean = wide.then(Mean(axes))
    deviation = wide - mean
    inverse = 1 / ((deviation * deviation).then(Mean(axes)) + epsilon).then(Sqrt())
    scaled = (deviation * inverse).astype(x.dtype) * scale
    return [scaled if bias is None else scaled + bias, mean.astype(stash), inverse.astype(stash)]

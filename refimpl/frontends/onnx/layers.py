"""ONNX's products and normalisations."""

from collections.abc import Callable
from functools import partial

from refimpl.composites.statistics import Softmax
from refimpl.frontends.onnx.converters import CONVERTERS, Context, converts
from refimpl.frontends.shared import shapes
from refimpl.frontends.shared.determinant import determinant
from refimpl.frontends.shared.einsum import einsum
from refimpl.frontends.shared.shapes import normal_axis
from refimpl.ir.dims import product
from refimpl.ir.op import require
from refimpl.ir.types import FLOAT64, is_float
from refimpl.ops.along_axes import ArgReduce
from refimpl.ops.transcendental import Exp, Log1p
from refimpl.tensor import Tensor, where


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    wide = x.widened()
    shifted = wide - wide.reduce("max", [axis])
    # The largest term is 1. Summing the others alone keeps what adding them to it would lose.
    others = where(shifted.equals(0), 0, shifted.then(Exp())).reduce("add", [axis])
    ties = shifted.equals(0).astype(wide.dtype).reduce("add", [axis]) - 1
    return (shifted - (others + ties).then(Log1p())).astype(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return shapes.positions_along(x, axis).equals(x.then(ArgReduce("max", axis))).astype(x.dtype)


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
CONVERTERS["Hardmax"] = partial(_normalised, _hardmax)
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
    result = shapes.matmul(a, b.transpose([1, 0]) if transB else b)
    is_whole = all(float(it).is_integer() and 0 <= it < 2**31 for it in (alpha, beta))
    wide = a.dtype if is_float(a.dtype) or is_whole else FLOAT64  # an integer has no half
    result = result.astype(wide) * alpha
    if c is not None and beta != 0:
        require(c.dtype == a.dtype, f"C must be {a.dtype}, not {c.type}")
        result = result + (c.astype(wide) * beta).broadcast_to(result.shape)
    return result.astype(a.dtype)


@converts("Einsum")
def einstein_sum(_: Context, *operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, *operands)


@converts("Det")
def det(_: Context, x: Tensor) -> Tensor:
    return determinant(x)

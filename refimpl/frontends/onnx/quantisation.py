"""ONNX's ops on quantised tensors."""

import numpy as np

from refimpl.composites.quantisation import (
    UINT8,
    Dequantize,
    DynamicQuantize,
    IntegerMatmul,
    Quantize,
    Scaled,
)
from refimpl.frontends.onnx.converters import Context, converts, dtype_from_onnx
from refimpl.frontends.shared.shapes import as_matrices, normal_axis
from refimpl.ir.op import require
from refimpl.ir.types import FLOAT64, DType, is_float
from refimpl.tensor import Tensor, constant


def _scalar_if_single(parameter: Tensor) -> Tensor:
    """Exporters often write the one scale or zero point of a tensor as a vector."""
    return parameter.reshape(()) if parameter.shape == (1,) else parameter


def _or_zeros(zero_point: Tensor | None, dtype: DType, scale: Tensor) -> Tensor:
    return zero_point or constant(scale.builder, np.zeros((), dtype)).broadcast_to(scale.shape)


def _scaled(
    record: type[Scaled], x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, block: int
) -> Tensor:
    scale, zero_point = _scalar_if_single(scale), _scalar_if_single(zero_point)
    op = record(normal_axis(axis, x.rank), block) if scale.rank else record(0, 0)
    return x.then(op, scale, zero_point)


@converts("QuantizeLinear")
def quantize_linear(
    _: Context,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # concerns float8 alone
) -> Tensor:
    dtype = dtype_from_onnx(output_dtype) if output_dtype else UINT8
    zero_point = _or_zeros(zero_point, dtype, scale)
    require(not output_dtype or zero_point.dtype == dtype, f"the zero point must be {dtype}")
    of_scale = scale.dtype if is_float(scale.dtype) else FLOAT64
    divide_in = dtype_from_onnx(precision) if precision else of_scale
    x, scale = x.astype(divide_in), scale.astype(divide_in)
    return _scaled(Quantize, x, scale, zero_point, axis, block_size)


@converts("DequantizeLinear")
def dequantize_linear(
    _: Context,
    q: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    scale = scale.astype(dtype_from_onnx(output_dtype)) if output_dtype else scale
    return _scaled(Dequantize, q, scale, _or_zeros(zero_point, q.dtype, scale), axis, block_size)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(context: Context, x: Tensor) -> list[Tensor]:
    results = context.builder.emit_many(DynamicQuantize(), [x.value])
    return [Tensor(context.builder, value) for value in results]


@converts("MatMulInteger")
def matmul_integer(
    _: Context, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """A zero point is a scalar, or has an entry for each row of a, or for each column of b."""
    left, right, shape = as_matrices(a, b)
    a_zero, b_zero = (
        _scalar_if_single(a_zero or a.scalar(0)),
        _scalar_if_single(b_zero or b.scalar(0)),
    )
    # Such a zero point is one column of a, or one row of b, and is rearranged as they are.
    if a_zero.rank:
        column = a_zero.reshape((*a_zero.shape, 1)) if a_zero.rank == 1 else a_zero
        a_zero = as_matrices(column.broadcast_to((*a.shape[:-1], 1)), b)[0]
    if b_zero.rank:
        require(b.rank > 1, f"the zero point of a vector is a scalar, not {b_zero.type}")
        b_zero = as_matrices(a, b_zero.broadcast_to((*b.shape[:-2], 1, b.shape[-1])))[1]
    return left.then(IntegerMatmul(), right, a_zero, b_zero).reshape(shape)

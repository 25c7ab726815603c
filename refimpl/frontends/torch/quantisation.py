"""The ops that pt2e and torchao leave in a quantised model."""

from typing import Any

import numpy as np

from refimpl.composites.quantisation import Dequantize, Quantize
from refimpl.errors import UnsupportedError
from refimpl.frontends.shared.arithmetic import full_like
from refimpl.frontends.shared.shapes import normal_axis
from refimpl.frontends.torch.converters import Call, converts
from refimpl.ir.dims import Dim
from refimpl.ir.types import FLOAT32, FLOAT64, DType, accumulator_dtype
from refimpl.tensor import Tensor, maximum, minimum

_DECOMPOSED = "quantized_decomposed"


def _zero_point(call: Call, given: Any, scale: Tensor, dtype: DType) -> Tensor:
    if dtype.kind not in "iu":
        raise UnsupportedError(f"quantising to {dtype} is not supported")
    if given is None:
        return call.tensor(0, dtype).broadcast_to(scale.shape)
    if isinstance(given, Tensor) and given.dtype.kind not in "iu":
        raise UnsupportedError(f"its zero point must be an integer, not {given.dtype}")
    return call.tensor(given, dtype).reshape(scale.shape)


def _quantize(
    call: Call, op: Quantize, x: Tensor, scale: Tensor, zero: Any, *limits: Any
) -> Tensor:
    """PyTorch multiplies by the scale's reciprocal, which can round otherwise than a division."""
    steps = x * op.spread((1 / scale).astype(x.dtype), x)
    ones = full_like(scale, 1).astype(x.dtype)
    q = steps.then(op, ones, _zero_point(call, zero, scale, call.dtype))
    (low, high), widest = limits, np.iinfo(q.dtype)
    q = q if low in (None, widest.min) else maximum(q, call.tensor(low, q.dtype))
    return q if high in (None, widest.max) else minimum(q, call.tensor(high, q.dtype))


def _dequantize(call: Call, op: Dequantize, q: Tensor, scale: Tensor, zero: Any) -> Tensor:
    return q.then(op, scale, _zero_point(call, zero, scale, q.dtype))


@converts("quantize_per_tensor quantize_per_tensor.tensor quantize_per_tensor.tensor2", _DECOMPOSED)
def quantize_per_tensor(call: Call, x: Tensor, scale: Any, *rest: Any) -> Tensor:
    scale = call.tensor(scale, FLOAT64).reshape(())
    return _quantize(call, Quantize(0, 0), x.astype(FLOAT32), scale, *rest)


@converts("dequantize_per_tensor dequantize_per_tensor.tensor", _DECOMPOSED)
@converts("dequantize_per_tensor.tensor2", _DECOMPOSED)
def dequantize_per_tensor(call: Call, q: Tensor, scale: Any, zero: Any, *limits: Any) -> Tensor:
    scale = call.tensor(scale, accumulator_dtype(call.dtype)).reshape(())
    return _dequantize(call, Dequantize(0, 0), q, scale, zero)


@converts("quantize_per_channel", _DECOMPOSED)
def quantize_per_channel(
    call: Call, x: Tensor, scale: Tensor, zero: Tensor, dim: int, *limits: int
) -> Tensor:
    op, x = Quantize(normal_axis(dim, x.rank), 0), x.astype(np.promote_types(FLOAT32, scale.dtype))
    return _quantize(call, op, x, scale, zero, *limits)


@converts("dequantize_per_channel", _DECOMPOSED)
def dequantize_per_channel(
    call: Call, q: Tensor, scale: Tensor, zero: Tensor | None, dim: int, *limits: int
) -> Tensor:
    return _dequantize(call, Dequantize(normal_axis(dim, q.rank), 0), q, scale, zero)


def _blocks(x: Tensor, block: list[Dim], scale: Tensor) -> tuple[Tensor, int, int]:
    """`scale` in the shape that our ops take, and the axis and the block size that go with it."""
    counts = [size // step for size, step in zip(x.shape, block, strict=True)]
    divided = [axis for axis, count in enumerate(counts) if count != 1]
    if not divided:
        return scale.reshape(()), 0, 0
    if len(divided) == 1 and block[divided[0]] == 1:
        return scale.reshape([counts[divided[0]]]), divided[0], 0
    long = [axis for axis, step in enumerate(block) if step != 1] or [0]
    if len(long) > 1 or not isinstance(length := block[long[0]], int):
        raise UnsupportedError(f"blocks must lie along one axis, with a fixed size, not {block}")
    return scale.reshape(counts), long[0], length


@converts("quantize_affine", "torchao")
def quantize_affine(call: Call, x: Tensor, block: list[Dim], scale: Tensor, *rest: Any) -> Tensor:
    if call.example(4) != call.node.meta["val"].dtype:
        raise UnsupportedError("give its range as quant_min and quant_max, not as a narrow dtype")
    scale, axis, length = _blocks(x, block, scale)
    x = x if x.dtype == scale.dtype else x.astype(np.promote_types(x.dtype, scale.dtype))
    return _quantize(call, Quantize(axis, length), x, scale, *rest)


@converts("dequantize_affine", "torchao")
def dequantize_affine(
    call: Call, q: Tensor, block: list[Dim], scale: Tensor, zero: Tensor | None, *limits: Any
) -> Tensor:
    scale, axis, length = _blocks(q, block, scale)
    scale = scale.astype(max(scale.dtype, call.dtype, key=lambda dtype: dtype.itemsize))
    return _dequantize(call, Dequantize(axis, length), q, scale, zero)

"""Quantisation as ONNX's own ops. The forms that those do not take are decomposed first."""

from typing import Any

from refimpl.backends.onnx.draft import Term
from refimpl.backends.onnx.emitters import matrix_product
from refimpl.backends.onnx.views import View
from refimpl.backends.onnx.writer import Writer, emits
from refimpl.composites.quantisation import (
    INT32,
    Dequantize,
    DynamicQuantize,
    IntegerMatmul,
    Quantize,
)
from refimpl.ir.types import FLOAT64, is_narrow_float
from refimpl.passes.legalisation import Rules, constant_elements
from refimpl.tensor import Tensor


@emits(Quantize, Dequantize)
def scaled(w: Writer, node: Any, x: View, scale: View, zero_point: View) -> Term:
    groups = {"axis": node.op.axis} if scale.shape else {}
    if scale.shape and node.op.block:
        groups["block_size"] = node.op.block
    if getattr(node.op, "overflow", "") == "special" and is_narrow_float(
        node.outputs[0].type.dtype
    ):
        groups["saturate"] = 0
    op_type, operands = f"{node.op.name.title()}Linear", map(w.whole, [x, scale, zero_point])
    return w.draft.emit(op_type, node.outputs[0].type, *operands, **groups)


@emits(DynamicQuantize)
def dynamic_quantize(w: Writer, node: Any, x: View) -> tuple[Term, ...]:
    results = [value.type for value in node.outputs]
    return w.draft.emit_many("DynamicQuantizeLinear", results, w.whole(x))


@emits(IntegerMatmul)
def integer_matmul(w: Writer, node: Any, a: View, b: View, *zero_points: View) -> View:
    scalars_or_vectors = (w.whole(w.reshape(point, point.shape[-1:])) for point in zero_points)
    return matrix_product(w, node, "MatMulInteger", a, b, *scalars_or_vectors)


def _unusual_scaled(op: Quantize | Dequantize, x: Tensor, scale: Tensor, zero: Tensor) -> Any:
    """ONNX has no float64 scale, and takes 32 bits only to dequantize an int32 around zero."""
    zeros = constant_elements(zero)
    is_bias = x.dtype == INT32 and zeros is not None and not zeros.any()
    is_usual = scale.dtype != FLOAT64 and (zero.dtype.itemsize <= 2 or is_bias)
    return None if is_usual else op.decompose(x, scale, zero)


def _unusual_matmul(
    op: IntegerMatmul, a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor
) -> Tensor | None:
    """Runtimes take 8 bits, one zero point for a, and one for b or for each of its columns."""
    is_8_bit = a.dtype.itemsize == b.dtype.itemsize == 1
    is_usual = is_8_bit and a_zero.type.size == 1 and set(b_zero.shape[:-1]) <= {1}
    return None if is_usual else op.decompose(a, b, a_zero, b_zero)


RULES: Rules = {
    Quantize: _unusual_scaled,
    Dequantize: _unusual_scaled,
    IntegerMatmul: _unusual_matmul,
}

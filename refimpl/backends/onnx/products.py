"""Convolution, and products in reduced precision, for which ONNX has no attribute."""

from dataclasses import replace
from typing import Any

from refimpl.backends.onnx.draft import Term
from refimpl.backends.onnx.views import View
from refimpl.backends.onnx.writer import Writer, emits
from refimpl.composites.convolution import Conv
from refimpl.ir.types import is_float
from refimpl.ops.along_axes import Matmul
from refimpl.ops.movement import Pad
from refimpl.ops.precision import narrows
from refimpl.ops.rounding import RoundTo
from refimpl.passes.legalisation import Rules
from refimpl.tensor import Tensor


@emits(Conv)
def convolution(w: Writer, node: Any, x: View, weight: View) -> Term:
    op = node.op
    attributes = {"strides": op.strides, "dilations": op.dilations, "group": op.groups}
    if all(isinstance(size, int) for size in weight.shape[2:]):
        attributes["kernel_shape"] = weight.shape[2:]
    operands = w.whole(x), w.whole(weight)
    pads = op.before + op.after
    return w.draft.emit("Conv", node.outputs[0].type, *operands, pads=pads, **attributes)


def _rounded_operands(op: Matmul | Conv, a: Tensor, b: Tensor) -> Tensor | None:
    if not narrows(op.precision):
        return None
    rounding = RoundTo(op.precision)
    return a.then(rounding).then(replace(op, precision="ieee"), b.then(rounding))


def _convolution(op: Conv, x: Tensor, weight: Tensor) -> Tensor | None:
    """ONNX's Conv takes floats, and a padding that is fixed."""
    if not is_float(x.dtype):
        return op.decompose(x, weight)
    if all(isinstance(width, int) for width in op.before + op.after):
        return _rounded_operands(op, x, weight)
    padded = x.then(Pad((0, 0, *op.before), (0, 0, *op.after)), x.scalar(0))
    unpadded = replace(op, before=(0,) * len(op.before), after=(0,) * len(op.after))
    return _rounded_operands(unpadded, padded, weight) or padded.then(unpadded, weight)


RULES: Rules = {Matmul: _rounded_operands, Conv: _convolution}

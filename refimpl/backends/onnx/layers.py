"""Norms, pools and the layers of a transformer: as one ONNX op where that fits, or decomposed.

A composite with a narrowed precision is always decomposed, so its matmuls get their rounding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from refimpl.backends.onnx.draft import Term
from refimpl.backends.onnx.views import View
from refimpl.backends.onnx.writer import Writer, emits
from refimpl.composites.dense import Attention, Gelu, Linear
from refimpl.composites.normalisation import BatchNorm, GroupNorm, LayerNorm, RmsNorm
from refimpl.composites.pooling import AveragePool, MaxPool, Pool
from refimpl.frontends.onnx.converters import all_fixed
from refimpl.ir.dims import never_negative
from refimpl.ir.graph import Node, Value
from refimpl.ir.op import Op
from refimpl.ir.types import FLOAT16, FLOAT32, TensorType
from refimpl.ops.precision import narrows
from refimpl.ops.sources import Constant
from refimpl.passes.legalisation import Rules
from refimpl.tensor import Tensor


class Form(NamedTuple):
    """An ONNX node that stands for a composite."""

    opset: int  #: the first opset that has it
    op_type: str
    operands: list[int]  #: which of the composite's operands it takes
    attributes: dict[str, Any]


class Operand(NamedTuple):
    type: TensorType
    number: float | None  #: its value, if a float attribute can hold that


def _operand(value: Value, producer: Node | None) -> Operand:
    if producer and isinstance(producer.op, Constant) and value.type == TensorType(FLOAT32, ()):
        return Operand(value.type, float(producer.op.value))
    return Operand(value.type, None)


def _row_norm(op: LayerNorm | RmsNorm, x: Operand, epsilon: Operand, *rest: Operand) -> Form | None:
    row = TensorType(x.type.dtype, x.type.shape[op.axis :])
    if epsilon.number is None or {operand.type for operand in rest} != {row}:
        return None
    attributes = {"axis": op.axis, "epsilon": epsilon.number}
    if isinstance(op, LayerNorm):
        return Form(17, "LayerNormalization", [0, 2, 3][: len(rest) + 1], attributes)
    return Form(23, "RMSNormalization", [0, 2], attributes) if len(rest) == 1 else None


def _batch_norm(_: BatchNorm, x: Operand, epsilon: Operand, *rest: Operand) -> Form | None:
    if epsilon.number is None or [operand.type.dtype for operand in rest] != [x.type.dtype] * 4:
        return None
    return Form(7, "BatchNormalization", [0, 4, 5, 2, 3], {"epsilon": epsilon.number})


def _group_norm(op: GroupNorm, x: Operand, epsilon: Operand, *rest: Operand) -> Form | None:
    is_complete = [operand.type.dtype for operand in rest] == [x.type.dtype] * 2
    if epsilon.number is None or not is_complete or x.type.rank < 3:
        return None
    attributes = {"epsilon": epsilon.number}
    if op.groups == x.type.shape[1]:
        return Form(7, "InstanceNormalization", [0, 2, 3], attributes)
    return Form(21, "GroupNormalization", [0, 2, 3], attributes | {"num_groups": op.groups})


def _pool(op_type: str, dilated_since: int, op: Pool, x: Operand) -> Form | None:
    pads = op.before + op.after
    if not all_fixed(pads + op.window) or x.type.rank > 5:
        return None
    if any(never_negative(pad - size) for pad, size in zip(pads, op.window * 2, strict=True)):
        return None  # runtimes refuse it
    attributes = {"kernel_shape": op.window, "strides": op.strides, "pads": pads}
    if max(op.dilations) == 1:
        return Form(7, op_type, [0], attributes)
    return Form(dilated_since, op_type, [0], attributes | {"dilations": op.dilations})


def _gelu(op: Gelu, _: Operand) -> Form:
    return Form(20, "Gelu", [0], {"approximate": "tanh" if op.approximate else "none"})


def _attention(op: Attention, q: Operand, *others: Operand) -> Form | None:
    """Runtimes differ on how a mask broadcasts, and on a query that sees nothing."""
    _, _, scale, *mask = others
    if mask or narrows(op.precision) or q.type.rank != 4 or (scale.number or 0) <= 0:
        return None
    return Form(23, "Attention", [0, 1, 2], {"scale": scale.number, "is_causal": int(op.causal)})


_FORMS: dict[type[Op], Callable[..., Form | None]] = {
    LayerNorm: _row_norm,
    RmsNorm: _row_norm,
    BatchNorm: _batch_norm,
    GroupNorm: _group_norm,
    MaxPool: partial(_pool, "MaxPool", 10),
    AveragePool: partial(_pool, "AveragePool", 19),
    Gelu: _gelu,
    Attention: _attention,
}


@emits(*_FORMS)
def layer(w: Writer, node: Any, *operands: View) -> Term:
    form = _FORMS[type(node.op)](
        node.op, *(_operand(operand, w.producers.get(operand)) for operand in node.inputs)
    )
    assert form is not None, "a composite that has no form was decomposed"
    inputs = (w.whole(operands[position]) for position in form.operands)
    return w.draft.emit(form.op_type, node.outputs[0].type, *inputs, **form.attributes)


def rules(opset: int) -> Rules:
    def decomposed_unless_it_fits(op: Any, x: Tensor, *others: Tensor) -> Tensor | None:
        operands = (
            _operand(tensor.value, tensor.builder.producers.get(tensor.value))
            for tensor in (x, *others)
        )
        form = _FORMS[type(op)](op, *operands) if x.dtype in (FLOAT16, FLOAT32) else None
        return None if form and form.opset <= opset else op.decompose(x, *others)

    return {Linear: Linear.decompose, **dict.fromkeys(_FORMS, decomposed_unless_it_fits)}

"""The elements of small tensors that are known while a graph is built: numbers, or sizes.

ONNX computes shapes with ordinary tensor ops. Following those ops here turns a chain of Shape,
Gather and Concat into an attribute, after which the chain is dead code.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refimpl.errors import TruefoldError
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.ir import dims
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Dim, Expr
from refimpl.ir.graph import Node, Value
from refimpl.ir.op import Check
from refimpl.ir.types import Array
from refimpl.ops import pointwise
from refimpl.ops.indexed import Gather
from refimpl.ops.movement import Movement
from refimpl.ops.sources import Constant, Size

_MAX_ELEMENTS = 256


def _quotient(x: Dim, y: Dim) -> Dim | None:
    return x // y if dims.never_negative(x) and dims.never_negative(y) else None


_ON_SIZES: dict[type, Callable[..., Any]] = {
    pointwise.Neg: lambda x: -x,
    pointwise.Add: lambda x, y: x + y,
    pointwise.Sub: lambda x, y: x - y,
    pointwise.Mul: lambda x, y: x * y,
    pointwise.Quot: _quotient,
    pointwise.Max: dims.maximum,
    pointwise.Min: dims.minimum,
    pointwise.Eq: lambda x, y: Check(x, "==", y, "").verdict(),
    pointwise.Le: lambda x, y: Check(x, "<=", y, "").verdict(),
    pointwise.Lt: lambda x, y: Check(x + 1, "<=", y, "").verdict(),
    pointwise.Select: lambda condition, x, y: x if condition else y,
}


class KnownValues:
    """`known[value]` is an array, of dtype object if it holds sizes, or None."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._visited = builder, 0
        self._arrays: dict[Value, Array] = {}

    def __getitem__(self, value: Value) -> Array | None:
        for node in self._builder.nodes[self._visited :]:
            if len(node.outputs) == 1 and (array := self._evaluate(node)) is not None:
                is_numeric = array.dtype == object and not any(
                    isinstance(element, Expr) for element in array.flat
                )
                dtype = node.outputs[0].type.dtype if is_numeric else array.dtype
                self._arrays[node.outputs[0]] = array.astype(dtype, copy=False)
        self._visited = len(self._builder.nodes)
        return self._arrays.get(value)

    def _evaluate(self, node: Node) -> Array | None:
        op, size = node.op, node.outputs[0].type.size
        if isinstance(op, Constant | Size):
            return np.asarray(op.value, None if isinstance(op, Constant) else object)
        small = isinstance(size, int) and size <= _MAX_ELEMENTS and not any(op.symbols())
        if not small or any(value not in self._arrays for value in node.inputs):
            return None
        operands = [self._arrays[value] for value in node.inputs]
        try:
            if all(operand.dtype != object for operand in operands):
                return evaluate_node(node, operands, {})[0]
            return _evaluate_on_sizes(node, operands)
        except TruefoldError:
            return None


def _evaluate_on_sizes(node: Node, operands: Sequence[Array]) -> Array | None:
    op: Any = node.op
    if isinstance(op, Movement) or (isinstance(op, Gather) and operands[-1].dtype != object):
        return np.asarray(op.evaluate(*operands), object)
    if isinstance(op, pointwise.Cast):
        return operands[0] if op.dtype.kind == "i" and op.dtype.itemsize >= 4 else None
    if type(op) not in _ON_SIZES:
        return None
    result = np.asarray(np.frompyfunc(_ON_SIZES[type(op)], len(operands), 1)(*operands), object)
    return None if any(element is None for element in result.flat) else result

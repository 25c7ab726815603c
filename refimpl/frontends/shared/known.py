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
        self._producers = builder.producers
        self._arrays: dict[Value, Array | None] = {}

    def __getitem__(self, value: Value) -> Array | None:
        pending = [value]
        while pending:
            node = self._producers.get(pending[-1])
            if pending[-1] in self._arrays or node is None or not _is_worth_following(node):
                self._arrays.setdefault(pending.pop(), None)
            elif unseen := [it for it in node.inputs if it not in self._arrays]:
                pending += unseen
            else:
                self._arrays[pending.pop()] = self._evaluate(node)
        return self._arrays[value]

    def missing(self, value: Value) -> set[Value]:
        """The inputs, and parameters of open regions, whose elements `value` depends on."""
        seen, pending = {value}, [value]
        while pending:
            if node := self._producers.get(pending.pop()):
                pending += set(node.inputs) - seen
                seen.update(node.inputs)
        return {it for it in seen if it not in self._producers}

    def _evaluate(self, node: Node) -> Array | None:
        if isinstance(node.op, Constant):
            return node.op.value
        operands = [array for it in node.inputs if (array := self._arrays[it]) is not None]
        if len(operands) < len(node.inputs):
            return None
        try:
            if not isinstance(node.op, Size) and all(it.dtype != object for it in operands):
                return evaluate_node(node, operands, {})[0]
            array = _evaluate_on_sizes(node, operands)
            if array is None or any(isinstance(it, Expr) for it in array.flat):
                return array
            return array.astype(node.outputs[0].type.dtype)
        except (TruefoldError, OverflowError):
            return None


def _is_worth_following(node: Node) -> bool:
    if isinstance(node.op, Constant | Size):
        return True
    size = node.outputs[0].type.size
    is_small = isinstance(size, int) and size <= _MAX_ELEMENTS
    return is_small and not node.regions and len(node.outputs) == 1 and not any(node.op.symbols())


def _evaluate_on_sizes(node: Node, operands: Sequence[Array]) -> Array | None:
    op: Any = node.op
    if isinstance(op, Size):
        return np.asarray(op.value, object)
    if isinstance(op, Movement) or (isinstance(op, Gather) and operands[-1].dtype != object):
        return np.asarray(op.evaluate(*operands), object)
    if isinstance(op, pointwise.Cast):
        return operands[0] if op.dtype.kind == "i" and op.dtype.itemsize >= 4 else None
    if type(op) not in _ON_SIZES:
        return None
    result = np.asarray(np.frompyfunc(_ON_SIZES[type(op)], len(operands), 1)(*operands), object)
    return None if any(element is None for element in result.flat) else result

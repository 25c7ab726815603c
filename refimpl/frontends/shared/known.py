"""The elements of small tensors that are known while a graph is built: numbers, or sizes.

ONNX computes shapes with ordinary tensor ops. Following those ops here turns a chain of Shape,
Gather and Concat into an attribute, after which the chain is dead code.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from refimpl.errors import TruefoldError
from refimpl.frontends.shared.known_floats import Fraction, as_fraction, on_fractions, truncated
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Dim, Expr, maximum, minimum
from refimpl.ir.graph import Node, Value
from refimpl.ir.op import Check
from refimpl.ir.types import BOOL, Array, DType, float_info, is_float
from refimpl.ops import pointwise
from refimpl.ops.indexed import Gather
from refimpl.ops.movement import Movement
from refimpl.ops.sources import Constant, Size

_MAX_ELEMENTS = 256


def _by_sign(function: Callable[[Any], Any], x: Dim) -> Any:
    """An odd function of x, given what it is from zero up, where it starts at zero."""
    return function(maximum(x, 0)) - function(maximum(-x, 0))


def _magnitude(x: Dim) -> Any:
    return maximum(x, -x)


def _is_positive(x: Dim) -> Any:
    return minimum(maximum(x, 0), 1)


#: A truth is the size 0 or 1.
_ON_SIZES: dict[type, Callable[..., Any]] = {
    pointwise.Neg: lambda x: -x,
    pointwise.Abs: _magnitude,
    pointwise.Add: lambda x, y: x + y,
    pointwise.Sub: lambda x, y: x - y,
    pointwise.Mul: lambda x, y: x * y,
    pointwise.Quot: lambda x, y: _by_sign(lambda b: b and _by_sign(lambda a: a // b, x), y),
    pointwise.Rem: lambda x, y: y and _by_sign(lambda a: a % _magnitude(y), x),
    pointwise.Max: maximum,
    pointwise.Min: minimum,
    pointwise.Eq: lambda x, y: 1 - _is_positive(x - y) - _is_positive(y - x),
    pointwise.Le: lambda x, y: _is_positive(y - x + 1),
    pointwise.Lt: lambda x, y: _is_positive(y - x),
    pointwise.Select: lambda truth, x, y: y + truth * (x - y),
}
_ON_TRUTHS: dict[type, Callable[..., Any]] = {
    pointwise.Not: lambda x: 1 - x,
    pointwise.And: minimum,
    pointwise.Or: maximum,
    pointwise.Xor: lambda x, y: _magnitude(x - y),
}


class KnownValues:
    """`known[value]` is an array, of dtype object if it holds sizes, or None."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._arrays: dict[Value, Array | None] = {}
        #: What must hold when the graph runs, for a value to be what it is known as.
        self._assumed: dict[Value, dict[Check, None]] = {}

    def __getitem__(self, value: Value) -> Array | None:
        pending = [value]
        while pending:
            node = self._builder.producers.get(pending[-1])
            if pending[-1] in self._arrays or node is None or not _is_worth_following(node):
                self._arrays.setdefault(pending.pop(), None)
            elif unseen := [operand for operand in node.inputs if operand not in self._arrays]:
                pending += unseen
            else:
                self._arrays[pending.pop()] = self._evaluate(node)
        array = self._arrays[value]
        if array is None or (array.dtype == object and is_float(value.type.dtype)):
            return None
        for check in self._assumed.get(value, ()):
            self._builder.emit_many(check)
        return array

    def missing(self, value: Value) -> set[Value]:
        """The inputs, and parameters of open regions, whose elements `value` depends on."""
        seen, pending = {value}, [value]
        while pending:
            if node := self._builder.producers.get(pending.pop()):
                pending += set(node.inputs) - seen
                seen.update(node.inputs)
        return {operand for operand in seen if operand not in self._builder.producers}

    def _evaluate(self, node: Node) -> Array | None:
        if isinstance(node.op, Constant):
            return node.op.value
        operands = [array for value in node.inputs if (array := self._arrays[value]) is not None]
        if len(operands) < len(node.inputs):
            return None
        try:
            array = _evaluate(node, operands)
        except (TruefoldError, OverflowError):
            return None
        (output,) = node.outputs
        checks = [check for value in node.inputs for check in self._assumed.get(value, ())]
        if array is not None and array.dtype == object:
            checks += _within_precision(array, output.type.dtype)
        if checks:
            self._assumed[output] = dict.fromkeys(checks)
        return None if any(check.verdict() is False for check in checks) else array


def _is_worth_following(node: Node) -> bool:
    if isinstance(node.op, Constant | Size):
        return True
    size = node.outputs[0].type.size
    is_small = isinstance(size, int) and size <= _MAX_ELEMENTS
    return is_small and not node.regions and len(node.outputs) == 1 and not any(node.op.symbols())


def _within_precision(array: Array, dtype: DType) -> Iterator[Check]:
    for element in (fraction for fraction in array.flat if isinstance(fraction, Fraction)):
        limit = 2 ** (float_info(dtype).nmant + 1) - 1
        problem = f"a size is too large to be computed in {dtype}"
        yield Check(_magnitude(element.numerator), "<=", limit, problem)


def _evaluate(node: Node, operands: Sequence[Array]) -> Array | None:
    op: Any = node.op
    if isinstance(op, Size):
        result: Any = op.value
    elif all(operand.dtype != object for operand in operands):
        return evaluate_node(node, operands, {})[0]
    elif isinstance(op, Movement) or (isinstance(op, Gather) and operands[-1].dtype != object):
        result = op.evaluate(*operands)
    elif function := _on_elements(op, node.inputs[-1].type.dtype):
        result = np.frompyfunc(function, len(operands), 1)(*operands)
    else:
        return None
    array = np.asarray(result, object)
    if any(element is None for element in array.flat):
        return None
    is_symbolic = any(isinstance(element, Expr | Fraction) for element in array.flat)
    return array if is_symbolic else array.astype(node.outputs[0].type.dtype)


def _on_elements(op: Any, dtype: DType) -> Callable[..., Any] | None:
    """What `op` does to elements of `dtype`, some of which are sizes."""
    if isinstance(op, pointwise.Cast):
        return _cast(dtype, op.dtype)
    if is_float(dtype):
        return partial(on_fractions, type(op))
    return _ON_SIZES.get(type(op)) or (_ON_TRUTHS.get(type(op)) if dtype == BOOL else None)


def _cast(old: DType, new: DType) -> Callable[[Any], Any] | None:
    if new == BOOL:
        return None if is_float(old) else lambda x: _is_positive(_magnitude(x))
    if new.itemsize < 4 or new.kind == "u":
        return None
    if is_float(old):
        return None if is_float(new) else lambda x: (it := as_fraction(x)) and truncated(it)
    return as_fraction if is_float(new) else lambda x: x

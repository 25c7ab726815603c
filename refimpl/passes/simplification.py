"""Rewrites that keep every bit, and the merging of nodes that compute the same thing.

Most of school algebra is false for floats: `x * 0` is NaN for an infinite x, and `x + 0.0` turns
-0.0 into 0.0. A rule belongs here only if it holds for every input, NaN payloads aside.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, cast

import numpy as np

from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Op, Pattern
from refimpl.ops.control import If
from refimpl.ops.indexed import UpdateSlice
from refimpl.ops.movement import Broadcast, Concat, Movement, Reshape, Slice, Transpose
from refimpl.ops.pointwise import Add, Bitcast, Cast, Div, Mul, Pointwise, Select, Sub
from refimpl.ops.sources import Constant
from refimpl.ops.transcendental import Pow
from refimpl.passes.dead_code import remove_dead_code
from refimpl.passes.rewriting import Rewriter, map_regions


def simplify(graph: Graph, stays: Callable[[Node], object] = lambda node: False) -> Graph:
    """`graph` after the rules below, common subexpression elimination and dead code removal.

    An `if` on a constant is replaced by its arm, and a reshape of one is done, unless it `stays`.
    """
    return remove_dead_code(Simplifier(stays).rewrite(graph))


class Simplifier(Rewriter):
    def __init__(self, stays: Callable[[Node], object]) -> None:
        super().__init__()
        self._stays = stays
        self._emitted: dict[tuple[Any, ...], Sequence[Value]] = {}

    def rewrite(self, graph: Graph) -> Graph:
        weights = (node.outputs[0] for node in graph.nodes if isinstance(node.op, Constant))
        self._read_once = {weight for weight in weights if graph.reads[weight] == 1}
        return super().rewrite(graph)

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        # A weight that is read only under another shape is stored in that shape, by its own name.
        weight = isinstance(node.op, Reshape) and self.made_by(inputs[0], Constant)
        if weight and (node.inputs[0] in self._read_once or weight.op.value.size == 1):
            shape = node.outputs[0].type.shape
            if all(isinstance(size, int) for size in shape) and not self._stays(node):
                return [self.emit(Constant(weight.op.value.reshape(shape), weight.op.label))]
        decided = isinstance(node.op, If) and self.made_by(inputs[0], Constant)
        if decided and isinstance(node.op, If) and not self._stays(node):
            return self.inline(node.op.then if decided.op.value else node.op.otherwise, inputs[1:])
        return self.emit_many(map_regions(node, partial(simplify, stays=self._stays)), inputs)

    def inline(self, region: Graph, arguments: Sequence[Value]) -> list[Value]:
        values = dict(zip(region.inputs, arguments, strict=True))
        self.rewrite_nodes(region.nodes, values)
        return [values[value] for value in region.outputs]

    def emit(self, op: Op, *inputs: Value) -> Value:
        return self.emit_many(op, inputs)[0]

    def emit_many(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        key, rules = (op, *inputs), _rules_for(cast(type, type(op)))
        if key not in self._emitted:
            attempts = (rule(self, op, *inputs) for rule in rules)
            replacement = next(filter(None, attempts), None)
            self._emitted[key] = (
                [replacement] if replacement else self.builder.emit_many(op, inputs)
            )
        return self._emitted[key]

    def made_by(self, value: Value, record: type[Op]) -> Any:
        """The node that makes `value`, if its op is a `record`."""
        node = self.builder.producers.get(value)
        return node if node and isinstance(node.op, record) else None

    def is_all(self, value: Value, number: float) -> bool:
        """Whether `value` is one constant, with the bits of `number`, perhaps repeated."""
        for record in Broadcast, Reshape:
            value = node.inputs[0] if (node := self.made_by(value, record)) else value
        node = self.made_by(value, Constant)
        if not node or value.type.size != 1:
            return False
        return node.op.value.tobytes() == np.array(number).astype(value.type.dtype).tobytes()


@cache
def _rules_for(record: type) -> list[Callable[..., Value | None]]:
    return [rule for kind, rule in RULES if issubclass(record, kind)]


def _changes_nothing(s: Simplifier, op: Any, x: Value, *others: Value) -> Value | None:
    """A cast, reshape, broadcast or forward slice to the same type, or a concat of one, is x."""
    is_forward = not isinstance(op, Slice) or (set(op.steps) <= {1} and set(op.starts) <= {0})
    return x if not others and is_forward and op.infer(x.type) == x.type else None


def _merge_alike(s: Simplifier, op: Reshape | Broadcast, x: Value) -> Value | None:
    """reshape(reshape(x)) -> reshape(x), and the same for broadcasts."""
    inner = s.made_by(x, type(op))
    if inner and all(check.verdict() for check in op.conditions(x.type)):
        return s.emit(op, inner.inputs[0])
    return None


def _merge_transposes(s: Simplifier, op: Transpose, x: Value) -> Value | None:
    """transpose(transpose(x)) -> transpose(x), which is x if no axis moves."""
    if inner := s.made_by(x, Transpose):
        return s.emit(Transpose(tuple(inner.op.order[axis] for axis in op.order)), *inner.inputs)
    return x if list(op.order) == sorted(op.order) else None


def _neutral_operand(s: Simplifier, op: Op, x: Value, y: Value) -> Value | None:
    """x + -0.0, x - 0.0, x * 1 and x / 1 are x."""
    neutral = {Add: -0.0, Sub: 0.0, Mul: 1, Div: 1}[type(op)]  # type: ignore[index]
    if s.is_all(y, neutral):
        return x
    return y if isinstance(op, Add | Mul) and s.is_all(x, neutral) else None


def _same_either_way(s: Simplifier, op: Select, truth: Value, x: Value, y: Value) -> Value | None:
    """select(c, x, x) -> x."""
    return x if x is y else None


def _writes_what_is_there(s: Simplifier, op: UpdateSlice, x: Value, new: Value) -> Value | None:
    """update_slice(x, slice(x)) -> x, at the same place. `a[i] += b` ends with such a write."""
    part = s.made_by(new, Slice)
    is_same = (
        part and part.inputs[0] is x and (part.op.starts, part.op.steps) == (op.starts, op.steps)
    )
    return x if is_same else None


def _square(s: Simplifier, op: Pow, x: Value, y: Value) -> Value | None:
    """pow(x, 2) -> x * x, which is how pow is defined there."""
    return s.emit(Mul(), x, x) if s.is_all(y, 2) else None


def _compute_before_repeating(s: Simplifier, op: Pointwise, *operands: Value) -> Value | None:
    """f(broadcast(x), broadcast(y)) -> broadcast(f(x, y)), along the axes where all repeat."""
    repeaters = [s.made_by(operand, Broadcast) for operand in operands]
    if not all(repeaters):
        return None
    shape, sources = operands[0].type.shape, [node.inputs[0] for node in repeaters]
    small = tuple(
        1 if all(source.type.shape[axis] == 1 for source in sources) else size
        for axis, size in enumerate(shape)
    )
    if small == shape:
        return None
    return s.emit(
        Broadcast(shape), s.emit(op, *(s.emit(Broadcast(small), value) for value in sources))
    )


def _store_uniform_once(s: Simplifier, op: Constant) -> Value | None:
    """A constant whose elements all have the same bits -> broadcast(one element)."""
    bits = op.value.reshape(-1).view(f"u{op.value.itemsize}")
    if bits.size < 2 or bits[0] != bits[-1] or (bits != bits[0]).any():
        return None
    element = op.value.reshape(-1)[:1].reshape((1,) * op.value.ndim).copy()
    return s.emit(Broadcast(op.value.shape), s.emit(Constant(element, op.label)))


def _view_of_uniform(s: Simplifier, op: Movement, x: Value, *_: Value) -> Value | None:
    """view(broadcast(one element)) -> broadcast(one element), whatever the sizes are."""
    inner = s.made_by(x, Broadcast)
    if op.pattern is not Pattern.VIEW or not inner or inner.inputs[0].type.size != 1:
        return None
    shape = op.infer(x.type).shape
    return s.emit(Broadcast(shape), s.emit(Reshape((1,) * len(shape)), *inner.inputs))


RULES: list[tuple[Any, Callable[..., Value | None]]] = [
    (Bitcast | Cast | Reshape | Broadcast | Slice | Concat, _changes_nothing),
    (Reshape | Broadcast, _merge_alike),
    (Transpose, _merge_transposes),
    (Constant, _store_uniform_once),
    (Movement, _view_of_uniform),
    (Add | Sub | Mul | Div, _neutral_operand),
    (Pow, _square),
    (Select, _same_either_way),
    (UpdateSlice, _writes_what_is_there),
    (Pointwise, _compute_before_repeating),
]

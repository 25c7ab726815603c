"""Keeping the range checks of indices, where the elements that they choose are not all used.

A kernel checks an index as it reads through it. So an index goes unchecked if its gather is dead
code, or is fused with a slice that leaves it out. NumPy raises for such an index too.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum
from functools import partial

from refimpl.frontends.shared.assertions import assert_all
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Dim, never_negative, substitute
from refimpl.ir.graph import Graph, Node, Value, notes_of
from refimpl.ir.op import Pattern, Primitive
from refimpl.ops.along_axes import ArgReduce, Argsort
from refimpl.ops.control import If
from refimpl.ops.indexed import Gather, Indexed, Scatter
from refimpl.ops.movement import Concat, Movement, Pad, Slice
from refimpl.ops.sources import Constant, Iota
from refimpl.passes.rewriting import Rewriter, map_regions
from refimpl.tensor import Tensor


class Demand(IntEnum):
    """How many of a value's elements every run computes."""

    NONE = 0
    SOME = 1
    ALL = 2


@contextmanager
def valid_indices(builder: Builder) -> Iterator[None]:
    """For a block whose indices are in range by construction, and so need no check kept."""
    notes, builder.notes = builder.notes, replace(builder.notes, has_valid_indices=True)
    try:
        yield
    finally:
        builder.notes = notes


def keep_index_checks(graph: Graph, runs: bool = True) -> Graph:
    """`graph` with a check on data for each index that a run might otherwise not look at.

    It comes before dead code is removed. `runs` is False for a region that is itself dead code.
    """
    if not any(isinstance(node.op, Indexed) for node in graph.walk()):
        return graph
    return _Checker(graph, runs).rewrite(graph)


class _Checker(Rewriter):
    def __init__(self, graph: Graph, runs: bool) -> None:
        super().__init__()
        self._graph = graph
        #: The sizes of inputs are taken to be positive: `jit` compiles apart for a size of 0.
        self._positive = {symbol: symbol.expr + 1 for symbol in graph.symbols}
        self._demands = defaultdict[Value, Demand](lambda: Demand.NONE)
        self._demands.update(dict.fromkeys(graph.results if runs else (), Demand.ALL))
        for node in reversed(graph.nodes):
            for position, operand in enumerate(node.inputs):
                demand = self._demand_on(node, position)
                self._demands[operand] = max(self._demands[operand], demand)
        self._checked = {
            pair for node in graph.nodes if self._checks_itself(node) for pair in _indices(node)
        }

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        for index, size in _indices(node):
            if (index, size) not in self._checked and not self._is_in_range(index, size):
                self._checked.add((index, size))
                positions = Tensor(self.builder, self.values[index])
                is_in_range = (positions >= -size) & (positions < size)
                message = f"an index is out of range for an axis of size {size}"
                assert_all(is_in_range, message, "IndexError")
        in_regions = partial(keep_index_checks, runs=bool(self._demand_of(node)))
        return self.builder.emit_many(map_regions(node, in_regions), inputs)

    def _demand_of(self, node: Node) -> Demand:
        if node.has_effect:
            return Demand.ALL
        return max(self._demands[output] for output in node.outputs)

    def _demand_on(self, node: Node, position: int) -> Demand:
        """How much of one operand `node` reads, to give what is demanded of it."""
        op, operand, demand = node.op, node.inputs[position], self._demand_of(node)
        if not demand or (isinstance(op, If) and position):
            return Demand.NONE
        if node.regions or not node.outputs:
            return Demand.ALL
        if self._may_be_empty(node.outputs[0], operand):
            return Demand.NONE
        if isinstance(op, Pad | Concat) or not isinstance(op, Primitive):
            return demand if demand is Demand.ALL else Demand.NONE
        if op.pattern is Pattern.STAGED:
            return Demand.ALL
        is_part = isinstance(op, Slice) and op.sizes != operand.type.shape
        return Demand.SOME if is_part or (isinstance(op, Gather) and not position) else demand

    def _may_be_empty(self, result: Value, operand: Value) -> bool:
        """Whether `result` may have no elements, though `operand` has some."""
        sizes = (size for size in result.type.shape if size not in operand.type.shape)
        return not all(never_negative(substitute(size, self._positive) - 1) for size in sizes)

    def _checks_itself(self, node: Node) -> bool:
        if not isinstance(node.op, Indexed):
            return False
        is_scatter, index = isinstance(node.op, Scatter), node.inputs[-1]
        enough = Demand.SOME if is_scatter or index.type.size == 1 else Demand.ALL
        selection = node.inputs[1] if is_scatter else node.outputs[0]
        return self._demand_of(node) >= enough and not self._may_be_empty(selection, index)

    def _is_in_range(self, index: Value, size: Dim) -> bool:
        """Whether that is plain from how `index` was made."""
        node = self._graph.producers.get(index)
        while node and isinstance(node.op, Movement) and node.op.pattern is Pattern.VIEW:
            node = self._graph.producers.get(node.inputs[0])
        match node and node.op:
            case Constant(positions):
                lowest, highest = int(positions.min(initial=0)), int(positions.max(initial=-1))
                return never_negative(size - max(-lowest, highest + 1))
            case Iota(length):
                return never_negative(size - length)
            case Argsort(axis=axis) | ArgReduce(axis=axis) if node:
                return never_negative(size - node.inputs[0].type.shape[axis])
        return False


def _indices(node: Node) -> Iterator[tuple[Value, Dim]]:
    """Each index of a gather or a scatter, with the size of its axis."""
    if isinstance(node.op, Indexed) and not notes_of(node).has_valid_indices:
        indices = node.inputs[2:] if isinstance(node.op, Scatter) else node.inputs[1:]
        yield from zip(indices, node.inputs[0].type.shape[node.op.axis :], strict=False)

"""From a graph to a flat list of steps: launches, binds and checks of sizes, and jumps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from refimpl.ir.dims import Dim, Symbol, symbols_in
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import BindSize, Check, Control, Op
from refimpl.ir.types import BOOL, INT64, Array, TensorType
from refimpl.loops.indices import Variable, loops_over
from refimpl.loops.instructions import Buffer
from refimpl.loops.lowering import Group, Launch
from refimpl.loops.recorder import Recorder


@dataclass(eq=False)
class Jump:
    """Go on at step `target`: always, or only if the bool scalar `unless` is false."""

    unless: Value | None = None
    target: int = -1
    #: The values that must be whole when the jump is made.
    values: tuple[Value, ...] = ()
    #: The loop that it enters, if it does, and whether that loop's first operand is 0.
    loop: Node | None = None
    starts_at_zero: bool = False


@dataclass(frozen=True)
class Guard:
    """A `check` node. In a region, it raises only if the run gets this far."""

    node: Node
    check: Check
    values: tuple[Value, ...] = ()


@dataclass(frozen=True)
class Bind:
    """A `bind_size` node. From here on, `symbol` is the int64 that its one value holds."""

    node: Node
    symbol: Symbol
    values: tuple[Value, ...]


@dataclass(frozen=True)
class Swap:
    """Two buffers of one size exchange their memory. That is a copy whose source is then dead."""

    values: tuple[Value, ...]


@dataclass(frozen=True, kw_only=True)
class RegionLaunch(Launch):
    """One kernel that does all of these steps, whose jumps are among themselves."""

    steps: Sequence[Step]


Step: TypeAlias = Launch | Jump | Guard | Bind | Swap
#: Chooses the kernels of a graph that store the given values, told whether it is a region.
Grouping: TypeAlias = Callable[[Graph, Collection[Value], bool], Iterable[Group]]


class Steps:
    """The steps that compute `graph`, which has no composites."""

    def __init__(
        self, graph: Graph, grouping: Grouping, simplify: Callable[[Dim], Dim] = lambda dim: dim
    ) -> None:
        self.graph = graph
        self.lower(grouping, simplify)

    def lower(self, grouping: Grouping, simplify: Callable[[Dim], Dim]) -> None:
        graph, self._grouping, self._simplify = self.graph, grouping, simplify
        self.steps: list[Step] = []
        self.constants: dict[Value, Array] = {}
        #: The op that holds each of those arrays.
        self.constant_ops: dict[Value, Op] = {}
        self._scopes = {symbol: scope for scope, symbol in enumerate(graph.bound_symbols, 1)}
        #: For each result of the graph, the value that holds its elements.
        self.result_buffers = self.region(graph, graph.inputs)

    def scope_of(self, *dims: Dim) -> int:
        """When these sizes become known: 0 for the start of a call, and n for the nth `Bind`."""
        if not self._scopes:
            return 0
        return max((self._scopes.get(symbol, 0) for symbol in symbols_in(*dims)), default=0)

    def region(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        """Add the steps of a graph that reads `arguments`, and give the buffers of its results."""
        reshaped = self._reshaped(graph)
        # One graph may be the region of several nodes, so a region's values get stand-ins.
        names = dict(zip(graph.inputs, arguments, strict=True))

        def buffer(value: Value) -> Value:
            return names.setdefault(value, value if graph is self.graph else Value(value.type))

        def buffers(values: Iterable[Value]) -> list[Value]:
            return [buffer(reshaped.get(value, value)) for value in values]

        readers = (node for node in graph.nodes if isinstance(node.op, Control | BindSize))
        stored = (*graph.results, *(value for node in readers for value in node.inputs))
        groups: dict[Node, list[Group]] = {}
        whole = {reshaped.get(value, value) for value in stored}
        for group in self._grouping(graph, whole, graph is not self.graph):
            groups.setdefault(group.root, []).append(group)
        for node in graph.nodes:
            if isinstance(node.op, Check):
                self.steps.append(Guard(node, node.op))
            elif isinstance(node.op, BindSize):
                self.steps.append(Bind(node, node.op.symbol, tuple(buffers(node.inputs))))
            elif isinstance(node.op, Control):
                operands = buffers(node.inputs)
                node.op.lower(Assembler(self, node, operands), buffers(node.outputs), operands)
            elif node.op.name == "constant":
                self.constants[buffer(node.outputs[0])] = node.op.attributes["value"]
                self.constant_ops[buffer(node.outputs[0])] = node.op
            for launch in (group.lower(self._simplify) for group in groups.get(node, ())):
                held = tuple(map(buffer, launch.values))
                self.steps.append(dataclasses.replace(launch, values=held, originals=launch.values))
        return buffers(graph.results)

    def _reshaped(self, graph: Graph) -> dict[Value, Value]:
        """For each reshape's result, the value whose buffer it shares.

        One whose shape is known later than its operand's is copied instead: as a result of the
        graph, it would have no memory yet when the operand is written.
        """
        shared: dict[Value, Value] = {}
        for node in (node for node in graph.nodes if node.op.name == "reshape"):
            (operand,), (result,) = node.inputs, node.outputs
            if self.scope_of(*result.type.shape) <= self.scope_of(*operand.type.shape):
                shared[result] = shared.get(operand, operand)
        return shared


class Assembler:
    """What the `lower` of a control op may do. Values here are only places in memory."""

    def __init__(self, owner: Steps, node: Node, operands: Sequence[Value]) -> None:
        self.steps, self.region, self.node = owner.steps, owner.region, node
        first = owner.constants.get(operands[0]) if operands else None
        self._starts_at_zero = first is not None and not first.any()

    def jump(self, unless: Value | None = None) -> Jump:
        """A jump forward, to where `land` is called."""
        self.steps.append(jump := Jump(unless, values=(unless,) if unless else ()))
        return jump

    def land(self, jump: Jump) -> None:
        jump.target = len(self.steps)

    @contextmanager
    def loop(self, keeping: Sequence[Value]) -> Iterator[Callable[[Value], None]]:
        """Repeat the block, which is given `go_on_if(truth)`. `keeping` is whole throughout."""
        exits: list[Jump] = []
        start = len(self.steps) + 1
        self.steps.append(Jump(None, start, tuple(keeping), self.node, self._starts_at_zero))
        yield lambda truth: exits.append(self.jump(unless=truth))
        self.steps.append(Jump(None, start, tuple(keeping)))
        for jump in exits:
            self.land(jump)

    def assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """Copy all at once, as Python's `a, b = b, a` does."""
        pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0] is not pair[1]]
        saved = {source: Value(source.type) for _, source in pairs if source in targets}
        for source, copy in saved.items():
            self.copy(copy, source)
        for target, source in pairs:
            self.copy(target, saved.get(source, source))

    def copy(
        self, target: Value, source: Value, counter: Value | None = None, into_row: bool = False
    ) -> None:
        """With a `counter`, one side is that row of the source, or of the target."""
        row, whole = (source, target) if into_row else (target, source)
        (position,), variables = loops_over((row.type.size,))
        ops, in_whole = Recorder(), position
        if counter:
            step = ops.indirect_indexing(ops.load(Buffer(2, INT64), 0), whole.type.size)
            in_whole = step * row.type.size + position
        element = ops.load(Buffer(1, source.type.dtype), position if into_row else in_whole)
        ops.store(Buffer(0, target.type.dtype), in_whole if into_row else position, element)
        if row.type.size != 0:
            self._launch(ops, variables, target, source, *filter(None, [counter]))

    def new_counter(self) -> Value:
        ops, counter = Recorder(), Value(TensorType(INT64, ()))
        ops.store(Buffer(0, INT64), 0, ops.constant(0, INT64))
        self._launch(ops, (), counter)
        return counter

    def advance(self, counter: Value) -> None:
        ops, place = Recorder(), Buffer(0, INT64)
        ops.store(place, 0, ops.add(ops.load(place, 0), ops.constant(1, INT64)))
        self._launch(ops, (), counter)

    def is_below(self, counter: Value, length: Dim) -> Value:
        """It changes nothing, since a loop's test may be run twice."""
        ops, is_inside = Recorder(), Value(TensorType(BOOL, ()))
        step = ops.load(Buffer(0, INT64), 0)
        ops.store(Buffer(1, BOOL), 0, ops.lt(step, ops.index_expr(length)))
        self._launch(ops, (), counter, is_inside)
        return is_inside

    def _launch(self, ops: Recorder, variables: tuple[Variable, ...], *values: Value) -> None:
        buffers = tuple(Buffer(number, value.type.dtype) for number, value in enumerate(values))
        self.steps.append(
            Launch(ops.finish(variables, buffers), values, (self.node,), (self.node,))
        )

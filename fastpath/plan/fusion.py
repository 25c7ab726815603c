"""Choosing which nodes share a kernel.

The graph is walked backwards. Each value collects *demands*: a kernel wants it at some index. A
node is then either computed inside the kernels that want it, which passes demands on to its
operands, or it is stored by a kernel of its own. Ops are known only by their `Pattern`, so a
softmax or a norm becomes one kernel however it was spelt.

Nodes that do not depend on each other, but read the same memory in the same order, may share a
kernel too. That is *horizontal fusion*.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from functools import partial

from fastpath.plan import fusion_facts
from fastpath.plan.costs import is_at_most, size_hint
from fastpath.plan.indices import divisions, simplify, splits_to_affine
from fastpath.plan.regions.overwrites import Overwrites
from refimpl.composites.quantisation import INT32
from refimpl.ir.dims import Dim, atoms, never_negative, product
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import BindSize, Control, Pattern, Primitive
from refimpl.loops.handlers import ops
from refimpl.loops.indices import (
    Index,
    Variable,
    deepest,
    flatten_index,
    loops_over,
    steps_taken,
    variables_in,
)
from refimpl.loops.instructions import Buffer
from refimpl.loops.lowering import Group, operands_of, primitive_of, stages_of
from refimpl.loops.operands import Scalar
from refimpl.loops.recorder import Recorder
from refimpl.ops.movement import Concat
from refimpl.ops.sources import Constant

#: Lowering recurses through fused nodes, and compile time grows faster than a kernel's length.
_MAX_DEPTH, _MAX_NODES = 48, 160
#: Each reshape of a transpose may double the divisions in an index.
_MAX_DIVISIONS = 32
#: Each further result takes registers, and a stream of memory for the CPU to follow.
_MAX_HORIZONTAL = 7
#: The price (in additions) up to which a value is computed again by each kernel that reads it.
_CHEAP = 5
#: The same for a large table that is made from vectors, such as a causal mask.
_CHEAP_TABLE = 16
#: The most elements that share a scale, in a product whose operands are quantised by blocks.
_LONGEST_BLOCK = 256


@dataclass(eq=False)
class _Kernel:
    group: Group
    #: When it runs: the position of its root in the graph, and the root's stage.
    order: tuple[int, int]
    variables: tuple[Variable, ...]
    #: The patterns of its nodes so far.
    patterns: set[Pattern]
    #: Nodes are lowered under this handler only to see at which indices they read their operands.
    probe: Recorder = field(default_factory=Recorder)
    #: How many nodes are fused into it, views aside.
    size: int = 0


@dataclass(frozen=True)
class _Demand:
    kernel: _Kernel
    index: Index
    masked: bool
    #: A matrix product wants to read memory, with a fixed stride for each loop.
    strided: bool

    @property
    def loops(self) -> tuple[Variable, ...]:
        """The loops that the value would be computed in."""
        innermost = deepest(variables_in(*self.index))
        return innermost.nest if innermost else ()

    @property
    def steps(self) -> Dim:
        return product(variable.extent for variable in self.loops)

    def repeats_work(self, value: Value) -> bool:
        return not never_negative(value.type.size - self.steps)

    def overlaps(self, value: Value) -> bool:
        """Whether different indices are the same element, as in the windows of a convolution."""
        places = product(size_hint(variable.extent) for variable in variables_in(*self.index))
        slides = any(len(variables_in(position)) > 1 for position in self.index)
        return slides and size_hint(places) > 2 * size_hint(value.type.size)

    def visits_each_once(self, value: Value) -> bool:
        in_order = _position(value, self.index) == steps_taken(self.loops)
        return self.steps == value.type.size and not self.masked and in_order


def fuse(graph: Graph, stored: Collection[Value], is_region: bool) -> list[Group]:
    """Groups, in an order that can run, that store these values of a graph of primitives."""
    return _Fuser(graph, stored, is_region).groups()


class _Fuser:
    def __init__(self, graph: Graph, stored: Collection[Value], is_region: bool) -> None:
        self.graph, self.stored = graph, stored
        self.overwrites = Overwrites(graph if is_region else None)
        self.prices = fusion_facts.prices_if_fused(graph)
        self.tables = fusion_facts.large_tables(graph)
        self.widened = fusion_facts.widened_values(graph)
        self.unpacked = fusion_facts.unpacked_weights(graph)
        self.products = fusion_facts.products_behind(graph)
        #: The demands on each value, with the depth of the deepest way in which each was made.
        self.demands: dict[Value, dict[_Demand, int]] = defaultdict(dict)
        self.kernels: list[_Kernel] = []
        self.buffers: dict[Value, Buffer] = {}
        self.horizontal_keys = fusion_facts.horizontal_keys(graph)
        #: For each of those keys, the earliest kernel so far whose root has it.
        self.kernel_with_key: dict[Hashable, _Kernel] = {}
        #: The position of the next node that reads memory with no kernel, such as a loop.
        #: A value that it may read must be stored before it.
        self.barrier = len(graph.nodes)

    def groups(self) -> list[Group]:
        for position, node in reversed(list(enumerate(self.graph.nodes))):
            if isinstance(node.op, Primitive):
                self.place(node, position, self.demands.pop(node.outputs[0], {}))
            elif isinstance(node.op, Control | BindSize):
                self.barrier = position
        return [kernel.group for kernel in sorted(self.kernels, key=lambda kernel: kernel.order)]

    def place(self, node: Node, position: int, demands: dict[_Demand, int]) -> None:
        """Inlines the node in its consumers, or has another kernel store it, or else its own."""
        value, op = node.outputs[0], primitive_of(node)
        if not demands and value not in self.stored:
            return None
        if isinstance(op, Constant):
            return self.inline(node, demands if value.type.size == 1 else {})

        inlinable = {
            demand: depth
            for demand, depth in demands.items()
            if self.can_inline(node, demand, depth)
        }
        may_vanish = value not in self.stored and len(inlinable) == len(demands)
        if may_vanish and self.is_worth_inlining(node, list(demands)):
            return self.inline(node, demands)
        # The first kernel to want the value may store it for the others, if it visits all of it.
        consumers = (demand.kernel for demand in demands)
        first = min(consumers, key=lambda kernel: kernel.order, default=None)
        match [demand for demand in demands if demand.kernel is first]:
            case [only] if only in inlinable and only.loops == only.kernel.variables:
                is_in_time = only.kernel.order[0] < self.barrier and op.pattern is not Pattern.VIEW
                if is_in_time and only.visits_each_once(value):
                    only.kernel.group.also_stored.add(value)
                    return self.inline(node, {only: demands[only]})
        keys = self.horizontal_keys.get(node, ())
        for other in filter(None, map(self.kernel_with_key.get, keys)):
            is_in_time = other.order[0] < self.barrier and (not first or other.order < first.order)
            is_in_time &= self.overwrites.allows(value, other.order[0])
            has_room = other.size <= _MAX_NODES and len(other.group.horizontal) < _MAX_HORIZONTAL
            if is_in_time and has_room and value.type.size != 0:
                return self.fuse_horizontally(node, other)
        return self.add_kernels(node, position)

    def can_inline(self, node: Node, demand: _Demand, depth: int) -> bool:
        kernel, value, pattern = demand.kernel, node.outputs[0], primitive_of(node).pattern
        if depth > _MAX_DEPTH or not self.overwrites.allows(value, kernel.order[0]):
            return False
        if pattern is Pattern.VIEW:
            found = (atom for index in demand.index for atom in atoms(index))
            if sum(bool(divisions(atom.expr)) for atom in found) > _MAX_DIVISIONS:
                return False
            return not demand.strided or _stays_strided(node, demand.index)
        if pattern is Pattern.STAGED or kernel.size > _MAX_NODES:
            return False
        if demand.strided:
            return self.is_block_sum(value, demand) or (
                value in self.widened and not demand.overlaps(value)
            )
        if pattern is Pattern.POINTWISE:
            return True
        if pattern is Pattern.GATHER:  # it must meet every index, to raise for a bad one
            return demand.visits_each_once(value)
        if demand.masked or demand.repeats_work(value):
            return False
        if Pattern.CONTRACTION in kernel.patterns:
            return self.is_block_sum(value, demand)
        if pattern is Pattern.REDUCTION:  # in a kernel's own loops, which threads can share
            return demand.loops[-1] in kernel.variables if demand.loops else not kernel.variables
        is_epilogue = kernel.patterns.isdisjoint([Pattern.REDUCTION, Pattern.STAGED])
        in_every_loop = variables_in(*demand.index) == set(kernel.variables)
        return is_epilogue and in_every_loop and all(map(splits_to_affine, demand.index))

    def is_block_sum(self, value: Value, demand: _Demand) -> bool:
        """Whether it follows from short integer products, and another product sums it, once."""
        product, variables = self.products.get(value), demand.kernel.variables
        if not product or product.outputs[0].type.dtype != INT32 or demand.repeats_work(value):
            return False
        is_summed = demand.loops[:-1] == variables != demand.loops
        return is_summed and is_at_most(product.inputs[0].type.shape[-1], _LONGEST_BLOCK)

    def is_worth_inlining(self, node: Node, demands: list[_Demand]) -> bool:
        value, pattern = node.outputs[0], primitive_of(node).pattern
        repeats = any(demand.repeats_work(value) for demand in demands)
        if pattern is Pattern.VIEW or (len(demands) == 1 and not repeats):
            return True
        in_product = any(Pattern.CONTRACTION in demand.kernel.patterns for demand in demands)
        if in_product and (value in self.widened or value in self.unpacked):
            return True
        # Demands that each want a slice may together compute at most 9/8 of the whole.
        wanted = sum(demand.steps for demand in demands)
        overlap_is_small = never_negative(9 * value.type.size - 8 * wanted)
        limit = _CHEAP_TABLE if value in self.tables else 2 if repeats else _CHEAP
        is_cheap = self.prices[value] <= limit
        return pattern is Pattern.POINTWISE and (is_cheap or overlap_is_small)

    def inline(self, node: Node, demands: dict[_Demand, int]) -> None:
        op = primitive_of(node)
        for demand, depth in demands.items():
            kernel = demand.kernel
            kernel.group.fused[node.outputs[0]] = node
            kernel.patterns.add(op.pattern)
            kernel.size += op.pattern is not Pattern.VIEW
            is_passed_on = demand.strided and op.pattern is Pattern.VIEW
            strided = is_passed_on or op.pattern is Pattern.CONTRACTION
            read = partial(self.read, kernel, depth + 1, demand.masked, strided)
            with ops.set_handler(kernel.probe):
                op.lower(demand.index, *operands_of(node, read))

    def fuse_horizontally(self, node: Node, other: _Kernel) -> None:
        (value,) = node.outputs
        other.group.horizontal.insert(0, value)
        other.group.also_stored.add(value)
        self.inline(node, {_Demand(other, loops_over(value.type.shape)[0], False, False): 0})

    def add_kernels(self, node: Node, position: int) -> None:
        pattern = primitive_of(node).pattern
        # Operands from different products are best stored by those products, as their epilogues.
        is_apart = len({self.products.get(value) for value in node.inputs} - {None}) > 1
        for number, stage in enumerate(stages_of(node, lambda *_: None, lambda *_: None, is_apart)):
            index, variables = loops_over(stage.shape)
            in_place = self.overwrites.is_safe_in_place(node)
            group = Group(node, number, updates_in_place=in_place, is_apart=is_apart)
            only_copies = isinstance(node.op, Concat) and len(stage.parts) <= 1
            kernel = _Kernel(
                group, (position, number), variables, set() if only_copies else {pattern}
            )
            self.kernels.append(kernel)
            self.kernel_with_key |= dict.fromkeys(self.horizontal_keys.get(node, ()), kernel)
            read = partial(self.read, kernel, 0, False, pattern is Pattern.CONTRACTION)
            with ops.set_handler(kernel.probe):
                stages_of(node, read, lambda *_: None, is_apart)[number].body(index)

    def read(
        self, kernel: _Kernel, depth: int, masked: bool, strided: bool, value: Value, index: Index
    ) -> Scalar:
        """Note the demand, and stand in for the element with a load."""
        index = tuple(map(simplify, index))
        if value.type.size != 0:
            demand = _Demand(kernel, index, masked or kernel.probe.mask is not None, strided)
            self.demands[value][demand] = max(depth, self.demands[value].get(demand, 0))
        buffer = self.buffers.setdefault(value, Buffer(len(self.buffers), value.type.dtype))
        return ops.load(buffer, flatten_index(index, value.type.shape))


def _position(value: Value, index: Index) -> Dim:
    return simplify(flatten_index(index, value.type.shape))


def _stays_strided(view: Node, index: Index) -> bool:
    if all(operand.type.size == 1 for operand in view.inputs):
        return False  # there would be no memory to read
    positions: list[Dim] = []
    with ops.set_handler(Recorder()):
        operands = operands_of(view, lambda value, at: positions.append(_position(value, at)))
        primitive_of(view).lower(index, *operands)
    return all(map(splits_to_affine, positions))

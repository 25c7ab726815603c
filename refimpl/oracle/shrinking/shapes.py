"""Edits that shorten axes. The graph is built again, so the type rules work out the other sizes."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import Any

import numpy as np

from refimpl.composites.convolution import Conv
from refimpl.composites.normalisation import GroupNorm
from refimpl.errors import GraphError
from refimpl.ir.dims import Dim, minimum, product
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Op
from refimpl.ir.types import Array, Shape, TensorType
from refimpl.ops.indexed import UpdateSlice
from refimpl.ops.movement import Broadcast, Reshape, Slice, Strided, Window
from refimpl.ops.randomness import RandomBits
from refimpl.ops.sources import Constant, Iota
from refimpl.oracle.shrinking.case import Case
from refimpl.passes.rewriting import Rewriter, map_regions

#: An axis of a value.
Site = tuple[Value, int]

#: The ops whose attributes state sizes of their result.
_STATES_ITS_SHAPE = Broadcast | Reshape | Slice | Iota | RandomBits | Window
_MAX_GROUPS = 64


def sites_by_size(case: Case) -> dict[int, list[Site]]:
    """The axes longer than 1 whose size no type rule decides, the longest first."""
    nodes = list(case.graph.walk())
    stated = [node.outputs[0] for node in nodes if isinstance(node.op, _STATES_ITS_SHAPE)]
    stated += [
        value for node in nodes for region in node.regions.values() for value in region.inputs
    ]
    shapes: dict[Value, Shape] = {value: value.type.shape for value in stated}
    shapes |= {value: array.shape for value, array in case.leaves.items()}
    found: dict[int, list[Site]] = {}
    for value, shape in shapes.items():
        for axis, size in enumerate(shape):
            if isinstance(size, int) and size > 1:
                found.setdefault(size, []).append((value, axis))
    return dict(sorted(found.items(), reverse=True))


def groups_of(sites: Sequence[Site]) -> Iterator[Sequence[Site]]:
    """All the axes of one size, and then a few at a time, since some are equal only by chance."""
    yield sites
    few = (it for count in range(1, min(len(sites), 4)) for it in combinations(sites, count))
    yield from islice(few, _MAX_GROUPS)


def shorter_sizes(size: int) -> Iterator[tuple[int, int]]:
    """Each new size to try, with where in the old axis the kept part starts."""
    cuts = {size >> shift for shift in range(1, size.bit_length())} | {size // 2 - 1, 2}
    for new in sorted({1, 2, 3, *(size - cut for cut in cuts)}):
        if 0 < new < size:
            yield new, 0
            yield new, size - new  # what matters may be at the far end


def resized(case: Case, sites: Collection[Site], old: int, new: int, start: int) -> Case:
    """`case` with these axes cut from `old` to `new` elements, from `start` on.

    Other sizes follow: if two pieces of 7 become 3, so that their concatenation goes from 14 to 6,
    whatever else was 14 becomes 6. A build that fails may have learnt that, so it is tried again.
    """
    followers: dict[Dim, Dim] = {old: old, 1: 1}
    while True:
        known = len(followers)
        resizer = _Resizer(case.leaves, dict.fromkeys(sites, (new, start)), followers)
        try:
            graph = resizer.rewrite(case.graph)
        except GraphError:
            if len(followers) == known:
                raise
        else:
            return Case(graph, [resizer.cropped(value) for value in case.graph.parameters])


class _Resizer(Rewriter):
    """`cuts` has the new length and start of some axes. `followers` maps any other size."""

    def __init__(
        self,
        leaves: Mapping[Value, Array],
        cuts: Mapping[Site, tuple[int, int]],
        followers: dict[Dim, Dim],
    ) -> None:
        super().__init__()
        self.leaves, self.cuts, self.followers = leaves, cuts, followers

    def wanted(self, value: Value) -> Shape:
        return tuple(
            self.cuts[value, axis][0]
            if (value, axis) in self.cuts and isinstance(size, int)
            else self.followers.get(size, size)
            for axis, size in enumerate(value.type.shape)
        )

    def cropped(self, value: Value) -> Array:
        key: list[Any] = []
        for axis, size in enumerate(self.leaves[value].shape):
            length, start = self.cuts.get((value, axis), (self.followers.get(size, size), 0))
            key.append(slice(start, start + length))
        return np.array(self.leaves[value][*key, ...])

    def input(self, graph: Graph, value: Value) -> Value:
        if value in graph.state:
            return self.builder.state_input(value.name, self.cropped(value))
        return self.builder.input(value.name, TensorType(value.type.dtype, self.wanted(value)))

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        outputs = self.builder.emit_many(self.refitted(node, inputs), inputs)
        for before, after in zip(node.outputs, outputs, strict=True):
            for old, new in zip(before.type.shape, after.type.shape, strict=True):
                if old != new:
                    self.followers.setdefault(old, new)
        return outputs

    def refitted(self, node: Node, inputs: Sequence[Value]) -> Op:
        """The op of `node`, with the sizes in its attributes made to suit its new operands."""
        op, x = node.op, inputs[0].type.shape if inputs else ()
        shape = self.wanted(node.outputs[0]) if node.outputs else ()
        match op:
            case Constant():
                return Constant(self.cropped(node.outputs[0]), op.label)
            case Iota():
                return Iota(*shape)
            case RandomBits():
                return RandomBits(shape)
            case Window():
                return Window(op.axis, minimum(shape[-1], x[op.axis]))
            case Reshape():
                return Reshape(_shape_holding(product(x), shape, op.shape))
            case Broadcast():
                axes = zip(node.inputs[0].type.shape, x, shape, strict=True)
                return Broadcast(tuple(want if old == 1 else new for old, new, want in axes))
            case Slice():
                room = ((has - 1) // abs(step) + 1 for has, step in zip(x, op.steps, strict=True))
                sizes = tuple(map(minimum, shape, room))
                return Slice(_starts_within(op, x, sizes), op.steps, sizes)
            case GroupNorm() if isinstance(x[1], int):
                return GroupNorm(math.gcd(op.groups, x[1]))
            case Conv() if isinstance(groups := x[1] // inputs[1].type.shape[1], int) and groups:
                return dataclasses.replace(op, groups=groups)
            case UpdateSlice():
                return dataclasses.replace(op, starts=_starts_within(op, x, inputs[1].type.shape))
        return map_regions(
            node, lambda graph: _Resizer(self.leaves, self.cuts, self.followers).rewrite(graph)
        )


def _shape_holding(count: Dim, wanted: Shape, before: Shape) -> Shape:
    """A shape of `count` elements: `wanted`, or else with one axis that makes it fit."""
    if product(wanted) == count:
        return wanted
    for axis in sorted(
        range(len(wanted)), key=lambda at: (wanted[at] != before[at], before[at] == 1)
    ):
        rest = product(wanted[:axis] + wanted[axis + 1 :])
        if rest != 0 and count % rest == 0:
            return (*wanted[:axis], count // rest, *wanted[axis + 1 :])
    return (*[1] * (len(wanted) - 1), count)[: len(wanted)]


def _starts_within(op: Strided, extents: Shape, sizes: Shape) -> Shape:
    axes = zip(op.starts, op.steps, sizes, extents, strict=True)
    return tuple(
        minimum(start, extent - 1 - max(step, 0) * (size - 1)) for start, step, size, extent in axes
    )

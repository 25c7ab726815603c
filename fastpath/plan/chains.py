"""Running a few kernels together, a block of rows at a time.

A product may be far larger than its factors, as the scores of attention are. If only the next few
kernels read it, and each of their rows needs only that row, then it need never exist whole. No op
is known by name here, so this finds attention however it was spelt, and nearest neighbours too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from fastpath.plan.blocks import Chain, ChainLaunch, Part, row_loops
from fastpath.plan.costs import typical
from fastpath.plan.fusion import fuse
from fastpath.plan.indices import simplify
from fastpath.plan.loops import tidy_loops
from refimpl.ir.dims import Dim, product
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Pattern
from refimpl.ir.types import TensorType
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Dot
from refimpl.loops.kernel import Kernel
from refimpl.loops.lowering import Group, Launch, primitive_of
from refimpl.ops.sources import Constant

#: Lowering recurses through all the kernels of a chain.
_MAX_KERNELS, _MAX_NODES = 5, 160


@dataclass(eq=False)
class _Joined(Group):
    """All the nodes of a chain."""

    #: Each launch, with the loops that count its rows.
    parts: Sequence[tuple[Launch, tuple[Variable, ...]]] = ()
    links: Sequence[Value] = ()
    length: Dim = 1

    def lower(self, simplify: Callable[[Dim], Dim]) -> Launch:
        whole = super().lower(simplify)
        argument, check = [*whole.values, *self.links].index, whole.indexers.index
        parts = tuple(
            Part(it.kernel, rows, tuple(map(argument, it.values)), tuple(map(check, it.indexers)))
            for it, rows in self.parts
        )
        types = tuple(link.type for link in self.links)
        chain = Chain(whole.kernel.buffers, parts, types, self.length)
        return ChainLaunch(**vars(whole), chain=chain)


def fuse_and_chain(graph: Graph, stored: Collection[Value]) -> list[Group]:
    """The groups of `fuse`, with one for each run of them that is better done in blocks."""
    groups = fuse(graph, stored)
    chainer, fates = _Chainer(groups, graph, stored), dict[Group, Group | None]()
    for first in (it for it in groups if it not in fates and _products(it)):
        found = [it for it in chainer.chains_from(first) if fates.keys().isdisjoint(it[0])]
        if found:
            members, joined = found[-1]
            fates |= {**dict.fromkeys(members), members[-1]: joined}
    return [kept for group in groups if (kept := fates.get(group, group))]


class _Chainer:
    def __init__(self, groups: Sequence[Group], graph: Graph, stored: Collection[Value]) -> None:
        self.stored, self.times = stored, {group: time for time, group in enumerate(groups)}
        self.weights = {node.outputs[0] for node in graph.nodes if isinstance(node.op, Constant)}
        self.readers: dict[Value, set[Group]] = defaultdict(set)
        for group in groups:
            for value in {it for node in _nodes(group) for it in node.inputs} - group.fused.keys():
                self.readers[value].add(group)
        self.tidy = cache(tidy_loops)

    def chains_from(self, first: Group) -> Iterator[tuple[list[Group], Group]]:
        """Ever longer chains, until one ends in a product or has made its rows narrow."""
        members, links = [first], list[Value]()
        while len(members) < _MAX_KERNELS and self.may_lead_on(members[-1]):
            links += _writes(members[-1])
            waiting = {it for link in links for it in self.readers[link]}.difference(members)
            if not waiting:
                return
            members.append(last := min(waiting, key=self.times.__getitem__))
            if len(waiting) == 1 and (joined := self.join(members, links)):
                yield list(members), joined
                if _products(last) or last.root.outputs[0].type.size != links[0].type.size:
                    return

    def may_lead_on(self, group: Group) -> bool:
        """Whether the group writes all of its values, and they could do without memory."""
        op = primitive_of(group.root)
        is_whole = op.pattern is not Pattern.STAGED and not hasattr(op, "stages")
        return is_whole and not any(it in self.stored for it in _writes(group))

    def join(self, members: Sequence[Group], links: Sequence[Value]) -> Group | None:
        """One group for all the members, if they work row by row and would gain by it."""
        *earlier, last = members
        fused = {it.outputs[0]: it for group in earlier for it in _nodes(group)} | last.fused
        if len(fused) > _MAX_NODES or any(map(self.multiplies_by_weights, members)):
            return None
        parts = []
        for launch in (group.lower(simplify) for group in members):
            kernel = self.tidy(launch.kernel)
            pairs = zip(kernel.buffers, launch.values, strict=True)
            rows = row_loops(kernel, {buffer: it.type for buffer, it in pairs if it in links})
            if not rows:
                return None
            parts.append((replace(launch, kernel=kernel), rows))
            if len(parts) == 1 and not _outgrows_its_factors(kernel, rows[-1], links[0].type):
                return None
        extents = [rows[-1].extent for _, rows in parts]
        for length in (it for it in extents if all(size // it * it == size for size in extents)):
            nodes = vars(replace(last, fused=fused))
            return _Joined(**nodes, parts=parts, links=list(links), length=length)
        return None

    def multiplies_by_weights(self, group: Group) -> bool:
        """Weights are packed once, and best met by all the rows while they are in cache."""
        for value in (it for node in _products(group) for it in node.inputs):
            while value in group.fused and group.fused[value].inputs:
                value = group.fused[value].inputs[0]
            if value in self.weights:
                return True
        return False


def _outgrows_its_factors(kernel: Kernel, row: Variable, result: TensorType) -> bool:
    """Whether a product has at least as many rows, and columns, as each element has terms."""
    dot = next(iter(kernel.all(Dot)), None)
    if not dot or all(row in kernel.instructions[it].result.variables for it in dot.uses):
        return False  # these are not the rows of one matrix
    sides, depth = (row.extent, result.shape[-1]), product(it.extent for it in dot.loops)
    is_quadratic = not any(isinstance(side, int) for side in sides)
    return is_quadratic or min(map(typical, sides)) >= typical(depth)


def _nodes(group: Group) -> list[Node]:
    return [*group.fused.values(), group.root]


def _products(group: Group) -> list[Node]:
    return [it for it in _nodes(group) if primitive_of(it).pattern is Pattern.CONTRACTION]


def _writes(group: Group) -> list[Value]:
    """In an order that is the same in every process."""
    return [group.root.outputs[0], *(it for it in group.fused if it in group.also_stored)]

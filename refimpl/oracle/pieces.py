"""Cutting a piece out of a graph, so that it can be run or judged alone."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from refimpl.debugging.names import kernel_name, sources_of
from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Pattern
from refimpl.ir.types import Array, Sizes, type_of
from refimpl.oracle.report import Culprit, Report
from refimpl.passes.freezing import sized_op


@dataclass(frozen=True)
class Piece:
    #: The original nodes, and a graph of them whose sizes are numbers.
    nodes: tuple[Node, ...]
    graph: Graph
    arrays: list[Array]


def culprit_of(nodes: Sequence[Node], report: Report | None = None) -> Culprit:
    name, sources = kernel_name(nodes) if nodes else "a copy", tuple(sources_of(nodes))
    return Culprit(name, sources, tuple(nodes), report.worst if report is not None else None)


def is_view(node: Node) -> bool:
    return node.op.pattern is Pattern.VIEW


class Cutter:
    def __init__(self, graph: Graph) -> None:
        self._order = {node: position for position, node in enumerate(graph.walk())}
        self.producers = {value: node for node in self._order for value in node.outputs}

    def between(self, given: Collection[Value], wanted: Sequence[Value]) -> list[Node]:
        """The nodes that make `wanted` from `given`, in order."""
        found: set[Node] = set()
        pending = list(wanted)
        while pending:
            value = pending.pop()
            node = None if value in given else self.producers.get(value)
            if node is not None and node not in found:
                found.add(node)
                pending += node.inputs
        return sorted(found, key=self._order.__getitem__)

    def cut(self, given: Mapping[Value, Array], wanted: Sequence[Value], sizes: Sizes) -> Piece:
        """An input that is not `given` must be empty, or be one that nothing really reads."""
        nodes, builder, arrays = self.between(given, wanted), Builder(), []
        values: dict[Value, Value] = {}

        def stand_in(value: Value) -> Value:
            if value not in values:
                arrays.append(
                    given[value]
                    if value in given
                    else np.zeros(value.type.shape_at(sizes), value.type.dtype)
                )
                values[value] = builder.input(f"x{len(arrays) - 1}", type_of(arrays[-1]))
            return values[value]

        for node in nodes:
            builder.inherit(node)
            outputs = builder.emit_many(sized_op(node, sizes), list(map(stand_in, node.inputs)))
            values.update(zip(node.outputs, outputs, strict=True))
        return Piece(tuple(nodes), builder.finish(tuple(map(stand_in, wanted))), arrays)

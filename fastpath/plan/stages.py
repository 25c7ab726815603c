"""Cutting a graph wherever a size gets its value from data.

Within a stage every size is known at the start, so its memory can be laid out as any graph's is.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from refimpl.composites.overridable import Overridable
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Symbol
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import BindSize
from refimpl.ir.types import BOOL, TensorType
from refimpl.ops.movement import Movement
from refimpl.ops.sources import Source
from refimpl.passes.dead_code import remove_dead_code


@dataclass(frozen=True)
class Stage:
    """`graph` takes the values `taken`, and then an empty array [0, size] for each of `symbols`.

    It returns the values `given`, after which the `binders` run. Values are the whole graph's.
    """

    graph: Graph
    taken: Sequence[Value]
    symbols: Sequence[Symbol]
    given: Sequence[Value]
    binders: Sequence[Node]


def cut_into_stages(graph: Graph) -> list[Stage]:
    """The stages, in order. The last one gives the results of `graph`."""
    stages: list[Stage] = []
    needed, symbols = list(graph.results), [*graph.symbols, *graph.bound_symbols]
    runs = _runs(graph)
    while runs:
        nodes, binders = runs.pop()
        del symbols[len(symbols) - len(binders) :]
        needed += [value for binder in binders for value in binder.inputs]
        made = {value for node in nodes for value in node.outputs}
        given = [it for it in dict.fromkeys(needed) if it in made] if stages else needed
        repeated = _cheap_nodes([node for earlier, _ in runs for node in earlier])
        stages.append(_stage([*repeated, *nodes], tuple(symbols), given, binders))
        needed = [*(it for it in needed if it not in given), *stages[-1].taken]
    return stages[::-1]


def _runs(graph: Graph) -> list[tuple[list[Node], list[Node]]]:
    """Each run of ordinary nodes, with the binders that follow it. The last has none."""
    runs: list[tuple[list[Node], list[Node]]] = [([], [])]
    for node in graph.nodes:
        is_binder = isinstance(node.op, BindSize)
        if runs[-1][1] and not is_binder:
            runs.append(([], []))
        runs[-1][is_binder].append(node)
    return [*runs, ([], [])] if runs[-1][1] else runs


def _cheap_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Constants and views of them, which each stage repeats so that it can fold and pack them."""
    cheap, values = [], set[Value]()
    for node in nodes:
        if isinstance(node.op, Source | Movement | Overridable) and values.issuperset(node.inputs):
            cheap.append(node)
            values.update(node.outputs)
    return cheap


def _stage(
    nodes: Sequence[Node], symbols: Sequence[Symbol], given: Sequence[Value], binders: list[Node]
) -> Stage:
    made = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys([*(value for node in nodes for value in node.inputs), *given])
    builder, taken = Builder(), [value for value in read if value not in made]
    values = {it: builder.input(f"x{number}", it.type) for number, it in enumerate(taken)}
    for number, symbol in enumerate(symbols):
        builder.input(f"size{number}", TensorType(BOOL, (0, symbol.expr)))
    builder.copy_nodes(nodes, values)
    graph = remove_dead_code(builder.finish(tuple(values[it] for it in given)))
    return Stage(graph, taken, symbols, given, binders)

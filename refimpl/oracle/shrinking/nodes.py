"""Edits that leave fewer nodes, or simpler ones. One that breaks a type rule raises GraphError."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from refimpl.composites.composite import Composite
from refimpl.ir.builder import Builder, default_output_names
from refimpl.ir.dims import Symbol, atoms
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import BOOL, Array, TensorType
from refimpl.ops.sources import Constant
from refimpl.oracle.shrinking.case import Case, Run
from refimpl.passes.dead_code import remove_dead_code
from refimpl.passes.freezing import fix_sizes
from refimpl.passes.rewriting import Rewriter, map_regions


def piece(graph: Graph, run: Run, nodes: Sequence[Node], results: Collection[Value]) -> Case:
    """Some nodes of `graph`. What they read from the others becomes an input that holds the
    reference's value. A result that was an update stays one."""
    made = {value for node in nodes for value in node.outputs}
    updates = {target: value for target, value in graph.updates.items() if value in results}
    read = [*(value for node in nodes for value in node.inputs), *results, *updates]
    builder, values, arrays = Builder(), dict[Value, Value](), list[Array]()
    builder.metadata.update(graph.metadata)
    for value in dict.fromkeys(operand for operand in read if operand not in made):
        name, array = f"x{len(builder.inputs)}", np.array(run.values[value], order="C")
        if value in graph.state:
            values[value] = builder.state_input(name, array)
        else:
            values[value] = builder.input(name, value.type)
            arrays.append(array)
    builder.copy_nodes(nodes, values)
    outputs = [
        values[result]
        for result in results
        if result in graph.outputs or result not in updates.values()
    ]
    written = {values[target]: values[value] for target, value in updates.items()}
    for size in _unbound_sizes(builder.finish(())):
        builder.input(f"x{len(builder.inputs)}", TensorType(BOOL, [size.expr]))
        arrays.append(np.zeros(run.sizes[size], BOOL))
    return Case(builder.finish(tuple(outputs), written), arrays)


def _unbound_sizes(graph: Graph) -> list[Symbol]:
    """The sizes that `graph` mentions, and that only an input or a node now gone would bind."""
    used = {atom for value in graph.inputs for dim in value.type.shape for atom in atoms(dim)}
    used |= {symbol for node in graph.walk() for symbol in node.op.symbols()}
    unbound = used - {*graph.symbols, *graph.bound_symbols}
    return sorted(symbol for symbol in unbound if isinstance(symbol, Symbol))


def without_nodes(graph: Graph, run: Run, dropped: Collection[Node]) -> Case:
    """What the dropped nodes read becomes a result, so that a fault in it still shows."""
    kept = [node for node in graph.nodes if node not in dropped]
    wanted = {*graph.results, *(value for node in dropped for value in node.inputs)}
    computing = (node for node in kept if not isinstance(node.op, Constant))
    results = [value for node in computing for value in node.outputs if value in wanted]
    return with_results(dataclasses.replace(graph, nodes=tuple(kept)), run, results)


def with_results(graph: Graph, run: Run, results: Iterable[Value]) -> Case:
    """Just these results, and the nodes that they need."""
    chosen = dict.fromkeys(results)
    needed = remove_dead_code(dataclasses.replace(graph, outputs=tuple(chosen), updates={}))
    return piece(graph, run, needed.nodes, chosen)


def without_writes(graph: Graph, run: Run) -> Case:
    """State becomes an argument, and an update an output."""
    names = default_output_names(len(graph.results))
    pure = dataclasses.replace(
        graph, outputs=graph.results, output_names=names, updates={}, state={}
    )
    return with_results(pure, run, graph.results)


def with_fixed_sizes(graph: Graph, run: Run) -> Case:
    # Without the node that binds it, a size that depends on data is one like any other.
    nodes = [node for node in graph.nodes if node.outputs]
    free = piece(graph, run, nodes, dict.fromkeys(graph.results))
    sizes = {size.name: run.sizes[size] for size in free.graph.symbols}
    return Case(fix_sizes(free.graph, sizes), free.arrays)


def region_alone(region: Graph, arrays: Sequence[Array], run: Run) -> Case:
    given = dataclasses.replace(run, values=dict(zip(region.inputs, arrays, strict=True)))
    return with_results(region, given, region.results)


class _Replacer(Rewriter):
    """Puts something else for the chosen nodes, in regions too. What is left unread is dropped."""

    def __init__(self, chosen: Collection[Node], run: Run) -> None:
        super().__init__()
        self.chosen, self.run = chosen, run

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node in self.chosen:
            return self.replacement(node, inputs)
        op = map_regions(node, lambda graph: type(self)(self.chosen, self.run).rewrite(graph))
        return self.builder.emit_many(op, inputs)

    def replacement(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        raise NotImplementedError

    @classmethod
    def edit(cls, case: Case, run: Run, chosen: Collection[Node]) -> Case:
        graph = cls(chosen, run).rewrite(case.graph)
        arrays = (case.leaves[value] for value in case.graph.inputs)
        given = dataclasses.replace(run, values=dict(zip(graph.inputs, arrays, strict=True)))
        return with_results(graph, given, graph.results)


class Bypassing(_Replacer):
    """y = f(x) becomes y = x. Of several operands, x is the last computed of those of y's type."""

    def replacement(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        order = {value: at for at, value in enumerate(self.builder.producers)}
        return [
            max(inputs, key=lambda x: (x.type == y.type, order.get(x, -1))) for y in node.outputs
        ]


class Folding(_Replacer):
    """y = f(x) becomes a constant, for a fault that an input in its place would hide."""

    def replacement(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        return [self.builder.emit(Constant(np.array(self.run.values[y]))) for y in node.outputs]


class Decomposing(_Replacer):
    """A composite becomes its decomposition."""

    def replacement(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        assert isinstance(node.op, Composite)
        return node.op.expand(self.builder, inputs)

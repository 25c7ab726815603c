"""Folding for weights that change later: what depends only on them becomes a graph of its own."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from refimpl.errors import InputError
from refimpl.ir.builder import Builder
from refimpl.ir.dims import as_atom, symbols_in
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.verify import verify
from refimpl.passes.dead_code import remove_dead_code
from refimpl.passes.folding import ConstantFolder
from refimpl.passes.hoisting import hoist
from refimpl.passes.policy import Policy
from refimpl.passes.rewriting import Rewriter, unused_names

CONST_MODULE, MAIN_MODULE = "_CONST_MODULE", "_MAIN_MODULE"


def constant_graph_tag(graph: Graph, lifted: Iterable[str] = (), **options: Any) -> dict[Node, str]:
    """For each node, "_CONST_MODULE" if only the constant graph needs it, else "_MAIN_MODULE"."""
    policy = _policy(graph, lifted, options)
    constants = policy.known_or_deferred(policy.graph)
    ahead = set(constants.needed()).difference(constants.remaining())
    pairs = zip(graph.nodes, policy.graph.nodes, strict=True)
    return {node: CONST_MODULE if marked in ahead else MAIN_MODULE for node, marked in pairs}


def split_constants(
    graph: Graph, lifted: Iterable[str] = (), **options: Any
) -> tuple[Graph, Graph]:
    """(constant graph, main graph). The options are those of `constant_fold`.

    The constant graph takes the lifted inputs that it needs, and returns a tuple. The main graph
    takes the inputs that remain, and then that tuple's arrays.
    """
    policy = _policy(graph, lifted, options)
    graph = remove_dead_code(hoist(policy.graph, policy.lifted_inputs(graph), policy.veto))
    constants = policy.known_or_deferred(graph)
    ahead, main_nodes = constants.needed(), constants.remaining()
    read_by_main = _reads(main_nodes).union(graph.results)

    names = unused_names("_FOLDED_CONST_", {value.name for value in graph.inputs})
    stored = (value for node in graph.nodes if node in constants.stored for value in node.outputs)
    passed = {value: next(names) for value in stored if value in read_by_main}
    weights = _with_their_sizes(constants.lifted, _reads(ahead), ahead, ())
    remaining = {value for value in graph.inputs if value in read_by_main or value not in weights}
    inputs = _with_their_sizes(graph.inputs, remaining, main_nodes, passed)
    return _constant_graph(weights, ahead, passed), _main_graph(graph, inputs, main_nodes, passed)


def _policy(graph: Graph, lifted: Iterable[str], options: dict[str, Any]) -> Policy:
    if options.get("absorb_scales"):
        raise InputError("absorb_scales needs the weights themselves, so it cannot go with a split")
    if options.get("freeze_defaults"):
        raise InputError("freeze_defaults cannot go with a split: give it to constant_fold first")
    options = {"skip_constructors": True, "lifted_constant_names": lifted, **options}
    return Policy(ConstantFolder(graph, **options))


def _constant_graph(weights: list[Value], nodes: list[Node], passed: dict[Value, str]) -> Graph:
    builder = Builder()
    values = {value: builder.input(value.name, value.type) for value in weights}
    builder.copy_nodes(nodes, values)
    results = tuple(values[value] for value in passed)
    return verify(builder.finish(results, output_names=list(passed.values())))


def _main_graph(
    graph: Graph, inputs: list[Value], nodes: list[Node], passed: dict[Value, str]
) -> Graph:
    copier = Rewriter()
    copier.values = {value: copier.input(graph, value) for value in inputs}
    copier.values |= {
        value: copier.builder.input(name, value.type) for value, name in passed.items()
    }
    return verify(copier.rewrite(replace(graph, inputs=(), nodes=tuple(nodes))))


def _reads(nodes: Iterable[Node]) -> set[Value]:
    return {value for node in nodes for value in node.inputs}


def _with_their_sizes(
    inputs: Collection[Value], read: set[Value], nodes: Sequence[Node], passed: Collection[Value]
) -> list[Value]:
    """The `inputs` that are read, and those that alone can tell a size which is needed."""
    taken = [*(value for value in inputs if value in read), *passed]
    dims = [dim for value in taken for dim in value.type.shape]
    inner = (
        nested for node in nodes for region in node.regions.values() for nested in region.walk()
    )
    needed = {symbol for node in (*nodes, *inner) for symbol in node.op.symbols()}
    needed.update(symbols_in(*dims))
    missing = needed.difference(map(as_atom, dims))
    return [
        value
        for value in inputs
        if value in read or not missing.isdisjoint(map(as_atom, value.type.shape))
    ]

"""Running the ops that we lack in eager PyTorch, between compiled parts.

A traced function is cut into runs of consecutive nodes, so every op, check and random draw keeps
its place in the order. Each run that can be compiled is replaced by one call.
"""

import logging
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, GraphModule, Node

from refimpl.errors import UnsupportedError
from refimpl.frontends.torch.converters import op_name
from refimpl.frontends.torch.custom import called_op, custom_schema
from refimpl.frontends.torch.reader import failed_node, user_line, why_unsupported
from refimpl.frontends.torch.storages import is_reinterpreted, is_strided

#: It takes its arguments as one list, as PyTorch passes them.
Boxed = Callable[[list[Any]], Any]
Compile = Callable[[GraphModule], Boxed]

_log = logging.getLogger("truefold.torch")


def compile_in_parts(module: GraphModule, compile: Compile) -> Boxed:
    """`compile(module)`, or else a function that runs in PyTorch what `compile` refuses."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    eager = {node: cause for node in calls if (cause := why_unsupported(node))}
    if not eager:
        try:
            return compile(_copy(module))  # which compiling may change
        except UnsupportedError as error:
            eager |= _blame(error, calls)
    for node in filter(is_strided, calls):
        # A part returns only the elements of a view, where `as_strided` sees all of the storage.
        if node in eager or is_reinterpreted(node):
            raise UnsupportedError(
                "as_strided of a complex or a reinterpreted tensor cannot go with ops that run in "
                f"eager PyTorch, at {user_line(node)}"
            )
    # Only reading tells of some refusals, so a run may have to be cut again.
    pending = _runs(calls, eager)
    while pending:
        run = pending.pop(0)
        try:
            _replace(module, run, compile)
        except UnsupportedError as error:
            eager |= _blame(error, run)
            pending[:0] = _runs(run, eager)
    _report(eager)
    for node in eager:
        _lay_out_as_traced(node)
    module.recompile()
    return lambda arguments: module.forward(*arguments)


def _copy(module: GraphModule) -> GraphModule:
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return GraphModule(module, graph)


def _blame(error: UnsupportedError, nodes: Sequence[Node]) -> dict[Node, str]:
    """The node that `error` is about, and the cause. It is raised if PyTorch cannot step in."""
    node = next((node for node in nodes if node.name == failed_node(error)), None)
    if node is not None and node.target is operator.getitem:
        node = node.all_input_nodes[0]
    # A registered op has a schema to be put right, and `as_strided` has had its operand replaced.
    if node is None or custom_schema(called_op(node)) or is_strided(node):
        raise error
    return {node: str(error).removeprefix(f"{op_name(node.target)}: ").rpartition(", at ")[0]}


def _runs(nodes: Sequence[Node], eager: dict[Node, str]) -> list[list[Node]]:
    """The stretches to compile. One that makes no tensor is left to Python."""

    def owner(node: Node) -> Node:
        """The results of an op stay with it, since a part takes and gives no tuples."""
        return owner(node.all_input_nodes[0]) if node.target is operator.getitem else node

    owned: dict[Node, list[Node]] = {}
    for node in nodes:
        owned.setdefault(owner(node), []).append(node)
    for first, *results in owned.values():
        for previous, result in zip([first, *results], results, strict=False):
            if previous.next is not result:
                previous.append(result)
    runs = [
        [node for first in owners for node in owned[first]]
        for is_eager, owners in groupby(owned, eager.__contains__)
        if not is_eager
    ]
    return [run for run in runs if any(isinstance(_example(node), torch.Tensor) for node in run)]


def _example(node: Node) -> Any:
    return node.meta.get("val")


def _replace(module: GraphModule, run: list[Node], compile: Compile) -> None:
    """Put one call of compiled code in the place of `run`."""
    inside, graph = set(run), module.graph
    results = [node for node in run if not inside.issuperset(node.users)]
    part, arguments = _extract(module, run, results)
    with graph.inserting_before(run[-1].next):
        call = graph.call_function(compile(part), (arguments,))
        for position, result in enumerate(results):
            new = graph.call_function(operator.getitem, (call, position))
            result.replace_all_uses_with(new, propagate_meta=True)
    for node in reversed(run):
        graph.erase_node(node)


def _extract(
    module: GraphModule, run: list[Node], results: list[Node]
) -> tuple[GraphModule, list[Node]]:
    """`run` as a function of its own, whose nodes keep their names, and what to pass to it."""
    part, arguments = Graph(), []
    copies: dict[Node, Node] = {}
    read = {operand for node in run for operand in node.all_input_nodes}
    before = [node for node in module.graph.nodes if node < run[0]]
    for node in before:
        # Shapes and strides mention sizes that no node of the run reads.
        is_size = isinstance(_example(node), torch.SymInt)
        if node.op != "get_attr" and (node in read or is_size):
            copies[node] = part.placeholder(node.name)
            copies[node].meta["val"] = _example(node)
            arguments.append(node)
    for node in module.graph.find_nodes(op="get_attr"):
        if node in read:
            copies[node] = part.node_copy(node)
    for node in run:
        copies[node] = part.node_copy(node, copies.__getitem__)
    part.output([copies[node] for node in results])
    return GraphModule(module, part), arguments


def _lay_out_as_traced(node: Node) -> None:
    """A later part finds its views by the traced strides, which a kernel need not give."""
    gives_views = isinstance(node.target, torch._ops.OpOverload) and node.target.is_view
    results = [user for user in node.users if user.target is operator.getitem] or [node]
    for result in () if gives_views else results:
        example = _example(result)
        is_strided_tensor = isinstance(example, torch.Tensor) and example.layout == torch.strided
        if is_strided_tensor and is_non_overlapping_and_dense_or_false(example):
            with node.graph.inserting_after(result):
                step = node.graph.call_function(_in_order, (result, example.dim_order()))
            result.replace_all_uses_with(step, partial(operator.is_not, step))


def _in_order(tensor: torch.Tensor | None, order: tuple[int, ...]) -> torch.Tensor | None:
    if tensor is None or tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def _report(eager: dict[Node, str]) -> None:
    """Arithmetic on sizes is left out, since nothing is lost by doing it in Python."""
    places = (
        (op_name(called_op(node)), user_line(node), cause)
        for node, cause in eager.items()
        if not isinstance(_example(node), torch.SymInt)
    )
    for place in dict.fromkeys(places):
        _log.warning("truefold runs %s in eager PyTorch, at %s: %s", *place)

"""Evaluating nodes and graphs with NumPy. This is the definition of every result."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import SupportsInt, TypeVar

import numpy as np

from refimpl.composites.composite import Composite
from refimpl.debugging.stepping import Stepper
from refimpl.errors import TruefoldError, locate
from refimpl.float_mode import default_float_mode
from refimpl.ir.graph import Graph, Node
from refimpl.ir.op import BindSize, Check, Control, Op, Primitive
from refimpl.ir.types import Array, Sizes, TensorType, type_of
from refimpl.ops.pointwise import Pointwise
from refimpl.ops.sources import Constant

Carried = TypeVar("Carried", bound=SupportsInt)


def evaluate_graph(
    graph: Graph, arrays: Sequence[Array], sizes: Sizes, stepper: Stepper | None = None
) -> list[Array]:
    """The results of `graph`, given an array for each input. They may be views of anything."""
    return walk(graph, arrays, sizes, partial(_step, stepper) if stepper else evaluate_node)


def walk(
    graph: Graph,
    inputs: Sequence[Carried],
    sizes: Sizes,
    evaluate: Callable[[Node, Sequence[Carried], Sizes], list[Carried]],
) -> list[Carried]:
    """Carry arrays, or what `evaluate` takes for them, to the results, keeping only live ones."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node, dying in zip(graph.nodes, graph.last_uses, strict=True):
        operands = [values[value] for value in node.inputs]
        values.update(zip(node.outputs, evaluate(node, operands, sizes), strict=True))
        if isinstance(node.op, BindSize):
            sizes = {**sizes, node.op.symbol: int(operands[0])}
        del operands
        for value in dying:
            del values[value]
    return [values[value] for value in graph.results]


def evaluate_node(node: Node, operands: Sequence[Array], sizes: Sizes) -> list[Array]:
    try:
        # Overflow and NaN are results, not errors.
        with np.errstate(all="ignore"), default_float_mode():
            return _evaluate(node.op, operands, sizes)
    except TruefoldError as error:
        locate(error, node.op.name, node.source)
        raise


def _step(stepper: Stepper, node: Node, operands: Sequence[Array], sizes: Sizes) -> list[Array]:
    """`evaluate_node`, as a launch if the node computes anything itself."""
    if isinstance(node.op, Control):
        return node.op.evaluate(partial(evaluate_graph, stepper=stepper), sizes, *operands)
    compute = partial(evaluate_node, node, operands, sizes)
    if isinstance(node.op, BindSize | Check | Constant):
        return compute()
    inputs = list(zip(node.inputs, operands, strict=True))
    return stepper.launch([node], inputs, compute, sizes, None, node.inputs, node.outputs)


def _evaluate(op: Op, operands: Sequence[Array], sizes: Sizes) -> list[Array]:
    if isinstance(op, Check):
        op.enforce(sizes)
        return []
    if isinstance(op, BindSize):
        op.enforce(*operands)
        return []
    op = op.with_sizes(sizes)
    if isinstance(op, Control):
        return op.evaluate(evaluate_graph, sizes, *operands)
    if isinstance(op, Composite):
        return evaluate_graph(decomposition(op, tuple(map(type_of, operands))), operands, {})
    assert isinstance(op, Primitive)
    if isinstance(op, Pointwise):
        # What a broadcast only repeats is computed once.
        result = op.evaluate(*np.broadcast_arrays(*map(without_repeats, operands)))
        shape = operands[0].shape
        return [np.asarray(result) if result.shape == shape else np.broadcast_to(result, shape)]
    results = op.evaluate(*operands)
    return list(results) if isinstance(results, tuple) else [np.asarray(results)]


def without_repeats(array: Array) -> Array:
    """`array` with size one along the axes that were broadcast."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


@lru_cache(maxsize=256)
def decomposition(op: Composite, types: tuple[TensorType, ...]) -> Graph:
    return op.as_graph(types)

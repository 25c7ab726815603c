"""A rough measure of the time that compiling a graph can save."""

import math
from collections.abc import Mapping

from refimpl.ir.dims import Symbol, substitute
from refimpl.ir.graph import Graph, Value
from refimpl.ir.op import Pattern
from refimpl.ops.precision import settings

#: NumPy takes about this many nanoseconds to start an operation, and about one for each element.
_NANOSECONDS_PER_OP = 500
#: Python would run these on the interpreter, or with another meaning.
_ONLY_COMPILED = {"custom_call", "conv", "random_bits", "while", "scan"}


def work_saved(graph: Graph, sizes: Mapping[Symbol, int]) -> float:
    """In nanoseconds. Scalars, views and copies count for nothing: NumPy does those as quickly."""

    def elements(value: Value) -> int:
        size = substitute(value.type.size, sizes)
        return size if isinstance(size, int) else 0

    if any(
        node.op.name in _ONLY_COMPILED or getattr(node.op, "precision", "") for node in graph.walk()
    ):
        return math.inf
    working = [
        node
        for node in graph.walk()
        if node.op.pattern is not Pattern.VIEW
        and node.op.name not in ("update_slice", "scatter", "gather", "concat", "if")
        and any(value.type.rank for value in node.inputs)
    ]
    if working and settings.get():
        return math.inf
    saved = sum(_NANOSECONDS_PER_OP + max(map(elements, node.inputs)) for node in working)
    # A program may pass over the whole of an array that it writes a small part of.
    return max(saved - sum(map(elements, graph.updates)), min(saved, 1))

"""Edits that make numbers plainer."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import Array, is_float, is_narrow_float, read_only_copy
from refimpl.ops.sources import Constant
from refimpl.oracle.shrinking.case import Case
from refimpl.passes.rewriting import map_regions

#: What a number can be turned into, the plainest first. Each leaves its own results as they are.
_ROUNDINGS: tuple[Callable[[Array], Array], ...] = (
    np.zeros_like,
    np.ones_like,
    lambda x: np.clip(np.rint(np.nan_to_num(x)), -1, 1) + 0.0,
    lambda x: np.clip(np.rint(np.nan_to_num(x)), -9, 9) + 0.0,
    lambda x: np.rint(x * 4) / 4,
    lambda x: np.ldexp(np.rint(np.frexp(x)[0] * 32) / 32, np.frexp(x)[1]),
)
LEVELS = range(len(_ROUNDINGS))


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _rounded(array: Array, level: int) -> Array:
    with np.errstate(all="ignore"):
        wide = np.asarray(_ROUNDINGS[level](array.astype(np.float64)))
        if is_float(array.dtype) or is_narrow_float(array.dtype):
            return wide.astype(array.dtype)
        return np.where(abs(wide) < 2**53, wide.astype(np.int64).astype(array.dtype), array)


def levels_of(array: Array) -> Array:
    """For each element, the first rounding that leaves it alone: how far it is from plain."""
    levels = np.full(array.shape, len(LEVELS))
    for level in reversed(LEVELS):
        levels[_bits(_rounded(array, level)) == _bits(array)] = level
    return levels


def plainer(array: Array, level: int, where: Array | bool = True) -> Array:
    """`array` with its elements rounded to `level`, unless they are plainer already."""
    changes = (levels_of(array) > level) & where
    return np.where(changes, _bits(_rounded(array, level)), _bits(array)).view(array.dtype)


def with_leaves(case: Case, changed: Mapping[Value, Array]) -> Case:
    def in_graph(graph: Graph) -> Graph:
        state = {
            value: read_only_copy(changed.get(value, array)) for value, array in graph.state.items()
        }
        return dataclasses.replace(graph, nodes=tuple(map(in_node, graph.nodes)), state=state)

    def in_node(node: Node) -> Node:
        if isinstance(node.op, Constant) and node.outputs[0] in changed:
            return dataclasses.replace(node, op=Constant(changed[node.outputs[0]], node.op.label))
        return dataclasses.replace(node, op=map_regions(node, in_graph))

    leaves = {**case.leaves, **changed}
    return Case(in_graph(case.graph), [leaves[value] for value in case.graph.parameters])

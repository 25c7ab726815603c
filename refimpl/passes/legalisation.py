"""Legalising a graph: the same results, in the ops and dtypes that a target has and defines.

A rule is `function(op, *tensors)`. It returns the result, or None to keep the node. The nodes that
a rule emits are not looked at again by the same pass.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph, Value
from refimpl.ir.op import OPS, Op
from refimpl.ir.types import INT64, Array, DType
from refimpl.loops.legalisation import Native, has_corners, legalise
from refimpl.ops.along_axes import NO_POSITION, Cumulate, Nonzero
from refimpl.ops.indexed import Scatter
from refimpl.ops.movement import Broadcast, Reshape, Slice
from refimpl.ops.pointwise import Cast, Quot, Rem, Shl, Shr
from refimpl.ops.sources import Constant, Iota
from refimpl.passes.rewriting import map_regions
from refimpl.tensor import Tensor, apply, constant, minimum, source, where

Rules = Mapping[type[Op], Callable[..., Tensor | None]]


def apply_rules(graph: Graph, rules: Rules) -> Graph:
    """Few nodes change, so the others keep their values and skip their type rules."""
    if not any(type(node.op) in rules for node in graph.walk()):
        return graph
    builder, replaced = Builder(), dict[Value, Value]()

    def current(value: Value) -> Value:
        return replaced.get(value, value)

    for node in graph.nodes:
        builder.inherit(node)
        inputs = tuple(map(current, node.inputs)) if replaced else node.inputs
        rule = rules.get(type(node.op))
        if rule and (result := rule(node.op, *(Tensor(builder, x) for x in inputs))):
            replaced[node.outputs[0]] = result.value
            continue
        op = map_regions(node, lambda region: apply_rules(region, rules))
        is_same = op is node.op and inputs == node.inputs
        builder.nodes.append(node if is_same else replace(node, op=op, inputs=inputs))
        for value in node.outputs:
            builder.producers[value] = builder.nodes[-1]
    return replace(
        graph,
        nodes=tuple(builder.nodes),
        outputs=tuple(map(current, graph.outputs)),
        updates={target: current(value) for target, value in graph.updates.items()},
    )


def constant_elements(x: Tensor) -> Array | None:
    """The elements that `x` is made of, if it is a constant, perhaps repeated."""
    node = x.builder.producers.get(x.value)
    while node and isinstance(node.op, Broadcast | Reshape):
        node = x.builder.producers.get(node.inputs[0])
    return node.op.value if node and isinstance(node.op, Constant) else None


def nonzero_by_scatter(op: Nonzero, mask: Tensor) -> Tensor:
    """Each position goes to its rank among those chosen, and the others to a slot past the end."""
    ranks = mask.astype(INT64).then(Cumulate("add", 0)) - 1
    slots = where(mask, minimum(ranks, op.count), op.count)
    room = ranks.scalar(NO_POSITION).broadcast_to([op.count + 1])
    positions = source(mask.builder, Iota(mask.shape[0]))
    return room.then(Scatter(0, "set"), positions, slots).then(Slice((0,), (1,), (op.count,)))


def corner_rules(native: Native) -> Rules:
    """The rules that guard the numeric corners that a target leaves undefined."""

    def rule(op: Op, *operands: Tensor) -> Tensor | None:
        x = operands[0]
        dtype = op.dtype if isinstance(op, Cast) else x.dtype
        if not has_corners(op.name, x.dtype, dtype):
            return None
        return legalise(_GraphEmitter(x.builder), native, op.name, operands, dtype)

    return dict.fromkeys([Quot, Rem, Shl, Shr, Cast], rule)


@dataclass(frozen=True)
class _GraphEmitter:
    builder: Builder

    def op(self, name: str, *operands: Tensor) -> Tensor:
        return apply(OPS[name](), *operands)

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x.astype(dtype)

    def constant(self, number: Any, dtype: DType) -> Tensor:
        return constant(self.builder, np.array(number, dtype))

    def known(self, x: Tensor) -> Array | None:
        return constant_elements(x)

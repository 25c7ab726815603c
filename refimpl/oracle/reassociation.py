"""Room for a kernel that adds the graph's terms in another arrangement."""

import math
from collections.abc import Sequence

from refimpl.composites.convolution import Conv
from refimpl.ir.dims import Dim, product, substitute
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import Sizes, accumulator_dtype, is_float
from refimpl.ops.along_axes import Matmul
from refimpl.ops.movement import Broadcast, Reshape, Slice, Transpose
from refimpl.ops.pointwise import Add, Cast, Sub
from refimpl.ops.sources import Constant
from refimpl.oracle.estimates import Estimate
from refimpl.oracle.models import ErrorModel


def with_rearranged_terms(
    model: ErrorModel, node: Node, operands: Sequence[Estimate]
) -> Sequence[Estimate]:
    """The operands of `node`, each with two more roundings if it adds a computed value.

    `m + k * (g - m)` may be written `(1 - k) * m + k * g`, which rounds m's term twice.
    """
    is_allowed = model.is_correlated and model.contract.reassociation
    if not (is_allowed and isinstance(node.op, Add | Sub) and is_float(operands[0].dtype)):
        return operands
    if all(x.is_exact or x.choices for x in operands) or operands[0] is operands[1]:
        return operands
    return [_rounded(model, x, 2) for x in operands]


def with_rounded_bias(
    model: ErrorModel, graph: Graph, node: Node, operands: Sequence[Estimate], sizes: Sizes
) -> Sequence[Estimate]:
    """A kernel may start a product's sum from its bias, which is then rounded at every step."""
    is_allowed = model.is_correlated and model.contract.fma
    if not (is_allowed and isinstance(node.op, Add) and is_float(operands[0].dtype)):
        return operands
    origins, operands = [_origin(graph, value) for value in node.inputs], list(operands)
    for at, (bias, origin, other) in enumerate(zip(operands, origins, origins[::-1], strict=True)):
        is_stored = origin is None or isinstance(origin.op, Constant)
        if is_stored and other and (count := substitute(_terms(other), sizes)):
            steps = count if model.is_worst_case else math.sqrt(count)
            operands[at] = _rounded(model, bias, steps)
    return operands


def _rounded(model: ErrorModel, x: Estimate, times: float) -> Estimate:
    unit = times * model.unit(accumulator_dtype(x.dtype))
    return model.rounded(Estimate(x.dtype, x.wide, x.samples, x.radius), unit).narrowed_if_exact()


def _origin(graph: Graph, value: Value) -> Node | None:
    """The node that computed these elements, or None for an input."""
    node = graph.producers.get(value)
    while node and isinstance(node.op, Broadcast | Reshape | Slice | Transpose | Cast):
        node = graph.producers.get(node.inputs[0])
    return node


def _terms(node: Node) -> Dim:
    """How many products each result of `node` adds up."""
    if isinstance(node.op, Conv):
        return product(node.inputs[1].type.shape[1:])
    return node.inputs[0].type.shape[-1] if isinstance(node.op, Matmul) else 0

"""What a kernel for 16-bit tensors may round, where the graph computes in float32.

The graph of a 16-bit softmax widens its operand, takes five steps and rounds once. JAX rounds after
each step, FlashAttention rounds the weights, and eager PyTorch a norm's mean. All are correct.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from refimpl.composites.convolution import Conv
from refimpl.composites.narrow import Convert
from refimpl.composites.pooling import MaxPool
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import BOOL, FLOAT32, Array, DType, float_info, is_float, is_half
from refimpl.ops import pointwise as ops
from refimpl.ops.indexed import Gather
from refimpl.ops.movement import Movement, Slice
from refimpl.oracle.estimates import Estimate, widen
from refimpl.oracle.models import ErrorModel
from refimpl.oracle.pointwise import NEVER_ROUND, ROUND_TO_WHOLE, smaller_term

#: A transposed convolution adds up one rounded image for each tap, but a long sum may not.
MAX_PARTS = 128
#: The ops in which a constant may have been rounded.
ARITHMETIC = ops.Add | ops.Sub | ops.Mul | ops.Div


class Step(NamedTuple):
    """A node of a 16-bit computation."""

    dtype: DType
    #: Whether its result is a float32 that a later step computes with.
    is_intermediate: bool


def steps_of(graph: Graph, is_composite: bool, within: DType | None = None) -> Mapping[Node, Step]:
    """The 16-bit nodes, and the float32 ones that lie between small dtypes and a 16-bit cast.

    If the whole graph is one step of a computation, `within` is the dtype of that.
    """
    from_small = {value for value in graph.inputs if within is not None or _is_small(value)}
    if from_small and is_composite:  # such as the float32 statistics of a batch norm
        from_small.update(value for value in graph.inputs if value.type.rank)
    for node in graph.nodes:
        is_fed = not from_small.isdisjoint(node.inputs)
        from_small.update(value for value in node.outputs if is_fed or _is_small(value))
    if not from_small:
        return {}
    # The dtypes in which each value ends up. None stands for any that needs all of its digits.
    ends: dict[Value, set[DType | None]] = defaultdict(set, {it: {within} for it in graph.results})
    computed_with: set[Value] = set()
    steps = {}
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Comparison) or not node.outputs:
            continue
        result = node.outputs[0]
        dtype, reached = result.type.dtype, ends[result]
        if node.regions or node.outputs[1:] or isinstance(node.op, ROUND_TO_WHOLE | ops.Bitcast):
            reached = {None}
        elif is_half(dtype):
            reached, steps[node] = {dtype}, Step(dtype, False)
            computed_with.update(() if isinstance(node.op, ops.Cast) else node.inputs)
        elif not is_float(dtype):
            reached = {None}
        else:
            end = next(iter(reached)) if len(reached) == 1 else None
            if end is not None and dtype == FLOAT32 and result in from_small and _rounds(node):
                steps[node] = Step(end, result in computed_with)
            if _rounds(node) or result in computed_with:
                computed_with.update(node.inputs)
        for value in node.inputs:
            ends[value] |= reached
    return steps


def _is_small(value: Value) -> bool:
    return value.type.dtype.itemsize <= 2 and value.type.dtype != BOOL


def _rounds(node: Node) -> bool:
    if isinstance(node.op, ops.Cast):
        return node.inputs[0].type.dtype.itemsize > 2
    only_chooses = Movement | Gather | ops.Select | NEVER_ROUND | MaxPool | Convert
    is_extreme = getattr(node.op, "kind", "") in ("max", "min", "set")
    return not (isinstance(node.op, only_chooses) or is_extreme)


def with_partial_sums(
    model: ErrorModel, graph: Graph, node: Node, step: Step, operands: Sequence[Estimate]
) -> ErrorModel:
    """The model for the sums of this node, which may be added up from rounded parts."""
    parts = model.contract.split_k
    if isinstance(node.op, Conv) and model.contract.stepwise_rounding:
        maker = graph.producers.get(node.inputs[1])
        if maker and isinstance(maker.op, Slice) and min(maker.op.steps) < 0:  # it is transposed
            parts = max(parts, min(math.prod(operands[1].shape[2:]), MAX_PARTS))
    return dataclasses.replace(model, partial_sums=(parts, step.dtype))


def with_rounded_scalars(
    model: ErrorModel, node: Node, step: Step, operands: Sequence[Estimate]
) -> Sequence[Estimate]:
    """A kernel may round a constant where the graph does not, or the other way about.

    Every element then has the same error, so it is sized by the constant itself: 1/8 has none.
    """
    if not isinstance(node.op, ARITHMETIC):
        return operands

    def rounded(x: Estimate, is_divisor: bool) -> Estimate:
        one = x.without_repeats()
        if one.center.size != 1 or x.center.size == 1 or x.choices:
            return x
        error = error_of_constant(one.wide, step.dtype)
        if is_divisor and model.contract.reciprocal:
            error = error + _error_of_rounding(1 / one.wide, step.dtype) * one.wide**2
        if not 0 < error.item() < math.inf:
            return x
        wide = Estimate(x.dtype, one.wide, one.samples, one.radius)
        return model.shifted(wide, error).map(lambda array: np.broadcast_to(array, x.shape))

    return [rounded(operands[0], False), rounded(operands[1], isinstance(node.op, ops.Div))]


def _error_of_rounding(x: Array, dtype: DType) -> Array:
    return np.asarray(np.abs(widen(np.asarray(x).astype(dtype)) - x))


def error_of_constant(x: Array, dtype: DType) -> Array:
    """One that fits the dtype, and yet is no round number, has been rounded before."""
    error, number = _error_of_rounding(x, dtype), x.item()
    is_round = float(f"{number:.4g}") == number or (16 * math.frexp(number)[0]).is_integer()
    return error if error.any() or is_round else np.abs(x) * float(float_info(dtype).eps) / 2


def _is_power_of_two(x: Estimate) -> bool:
    one = x.without_repeats().wide
    return one.size == 1 and abs(math.frexp(one.item())[0]) == 0.5


def rounded_step(
    model: ErrorModel, node: Node, step: Step, x: Estimate, operands: Sequence[Estimate]
) -> Estimate:
    """x, the result of `node`, which may be stored in 16 bits before the next step reads it."""
    if x.choices or (x.is_exact and not _error_of_rounding(x.center, step.dtype).any()):
        return x
    if isinstance(node.op, ops.Mul | ops.Div) and _is_power_of_two(operands[1]):
        return x
    one = x.without_repeats()
    # The worst case leaves room for a formula with more steps than the graph's.
    unit = model.unit(step.dtype) * (2 if model.is_worst_case else 1)
    stored = model.rounded(
        Estimate(step.dtype, one.wide, one.samples, one.radius),
        unit,
        term=smaller_term(model, node.op, [operand.without_repeats() for operand in operands]),
    )
    result = Estimate(x.dtype, stored.center, stored.samples, stored.radius).narrowed_if_exact()
    return result if one is x else result.map(lambda array: np.broadcast_to(array, x.shape))

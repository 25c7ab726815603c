"""Error through an op that the oracle has no rule for, such as a custom one. It can only run it."""

from collections.abc import Sequence

import numpy as np

from refimpl.interpreter.evaluation import evaluate_node
from refimpl.ir.graph import Node
from refimpl.ir.types import Array, Sizes, is_float
from refimpl.oracle.estimates import (
    SIGMAS,
    AmbiguousError,
    Estimate,
    errors_by_run,
    sample_dtype,
    widen,
)
from refimpl.oracle.models import APPROXIMATION, ErrorModel


def opaque(
    model: ErrorModel, node: Node, operands: Sequence[Estimate], sizes: Sizes
) -> list[Estimate]:
    """Its floats may be off as a function's may, and as much again at the tensor's typical size,
    since it may hold sums. Nothing bounds its worst case."""
    if any(operand.radius is not None and operand.radius.any() for operand in operands):
        raise AmbiguousError

    def run(errors: Sequence[Array]) -> list[Array]:
        # Errors are magnified, or the operands' dtypes would round them away.
        nudged = (
            (operand.wide + SIGMAS * error if operand.samples else operand.center).astype(
                operand.dtype
            )
            for operand, error in zip(operands, errors, strict=True)
        )
        return evaluate_node(node, list(nudged), sizes)

    centers = evaluate_node(
        node, [operand.center.astype(operand.dtype) for operand in operands], sizes
    )
    others, results = list(map(run, errors_by_run(operands))), []
    for number, center in enumerate(centers):
        if not is_float(center.dtype):
            results.append(Estimate.one_of(center, [center, *(other[number] for other in others)]))
            continue
        dtype, wide = center.dtype, widen(center)
        is_finite = np.isfinite(wide)
        changes = (np.where(is_finite, widen(other[number]) - wide, 0) / SIGMAS for other in others)
        result = Estimate(
            dtype, wide, tuple(change.astype(sample_dtype(dtype)) for change in changes)
        )
        typical = np.abs(wide[is_finite]).mean() if is_finite.any() else 0
        limit = model.budget("", dtype)[0] * (np.abs(wide) + typical) + model.underflow(dtype)
        results.append(
            model.perturbed(result, limit, APPROXIMATION).unknown_where(model.is_worst_case)
        )
    return results

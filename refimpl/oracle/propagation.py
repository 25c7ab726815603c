"""The interpreter's walk over a graph, with an estimate in place of each array."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from refimpl.composites.composite import Composite
from refimpl.composites.conventions import Activation
from refimpl.composites.fourier import Fft
from refimpl.errors import BadIndexError
from refimpl.interpreter.evaluation import decomposition, evaluate_node, walk
from refimpl.ir.graph import Graph, Node
from refimpl.ir.op import BindSize, Control, Op
from refimpl.ir.types import FLOAT32, Array, DType, Sizes, TensorType, is_float
from refimpl.ops.along_axes import ArgReduce, Argsort, Cumulate, Matmul, Nonzero, Reduce
from refimpl.ops.control import Scan
from refimpl.ops.indexed import Gather, Scatter
from refimpl.ops.movement import Movement
from refimpl.ops.pointwise import Cast, Pointwise, Select
from refimpl.ops.precision import narrows
from refimpl.ops.rounding import RoundTo
from refimpl.oracle import fourier, selections, stepwise, sums
from refimpl.oracle.algorithm_tolerance import (
    as_function,
    narrowed_functions,
    with_algorithm_tolerance,
    with_room_for_algorithms,
)
from refimpl.oracle.estimates import AmbiguousError, Estimate, radii
from refimpl.oracle.models import ErrorModel
from refimpl.oracle.opaque import opaque
from refimpl.oracle.orders import replayed_deviation
from refimpl.oracle.pointwise import pointwise
from refimpl.oracle.reassociation import with_rearranged_terms, with_rounded_bias

#: The ops whose results need not depend on every operand.
_SELECTIVE = Movement | Select | Scatter | Control


def estimate(
    model: ErrorModel, graph: Graph, arrays: Sequence[Array], sizes: Sizes
) -> list[Estimate]:
    """An estimate of each result. It raises `AmbiguousError` if even their shapes are in doubt."""
    with np.errstate(all="ignore"):
        results = _estimate_graph(
            model, graph, [model.flushed(Estimate.exact(array)) for array in arrays], sizes
        )
        if model.reach == 1:
            return results
        return [
            x.with_samples(it / model.reach for it in x.samples) if x.samples else x
            for x in results
        ]


def _estimate_graph(
    model: ErrorModel,
    graph: Graph,
    inputs: Sequence[Estimate],
    sizes: Sizes,
    is_composite: bool = False,
    within: DType | None = None,
) -> list[Estimate]:
    functions = narrowed_functions(graph) if model.contract.excess_precision else ()
    steps = (
        stepwise.steps_of(graph, is_composite, within)
        if model.contract.stepwise_rounding or model.contract.split_k > 1
        else {}
    )

    def evaluate(node: Node, operands: Sequence[Estimate], sizes: Sizes) -> list[Estimate]:
        operands = with_rearranged_terms(model, node, operands)
        operands = with_rounded_bias(model, graph, node, operands, sizes)
        if (step := steps.get(node)) is None:
            results = estimate_node(model, node, operands, sizes)
        else:
            results = [_estimate_step(model, graph, node, step, operands, sizes)]
        return [as_function(model, *results)] if node in functions else results

    return walk(graph, inputs, sizes, evaluate)


def _estimate_step(
    model: ErrorModel,
    graph: Graph,
    node: Node,
    step: stepwise.Step,
    operands: Sequence[Estimate],
    sizes: Sizes,
) -> Estimate:
    """A node of a 16-bit computation, with what the contract lets a kernel round."""
    model = stepwise.with_partial_sums(model, graph, node, step, operands)
    if not model.contract.stepwise_rounding:
        return estimate_node(model, node, operands, sizes)[0]
    operands = stepwise.with_rounded_scalars(model, node, step, operands)
    is_rounded_next = step.is_intermediate and isinstance(node.op, Pointwise)
    inner = dataclasses.replace(model, is_rounded_next=is_rounded_next)
    if isinstance(node.op, Activation):  # it is named for its gradient, but taken in steps
        parts = decomposition(node.op, (TensorType(operands[0].dtype, operands[0].shape),))
        model_of_parts = with_room_for_algorithms(model)
        (result,) = _estimate_graph(model_of_parts, parts, operands, {}, within=step.dtype)
    else:
        (result,) = estimate_node(inner, node, operands, sizes)
    if step.is_intermediate:
        return stepwise.rounded_step(model, node, step, result, operands)
    return result


def estimate_node(
    model: ErrorModel, node: Node, operands: Sequence[Estimate], sizes: Sizes
) -> list[Estimate]:
    op = node.op.with_sizes(sizes)
    if isinstance(op, BindSize):
        return []
    if model.steps_are_noise and not isinstance(op, Cast | Movement):
        operands = list(map(_without_noise_on_integers, operands))
    if isinstance(op, Fft):
        return fourier.transformed(model, op, *operands)
    if isinstance(op, Composite):
        parts = decomposition(
            op, tuple(TensorType(operand.dtype, operand.shape) for operand in operands)
        )
        return with_algorithm_tolerance(
            model,
            op,
            operands,
            lambda model, inputs: _estimate_graph(model, parts, inputs, {}, is_composite=True),
        )
    if all(operand.is_exact for operand in operands) and not _may_round(node):
        arrays = evaluate_node(node, [operand.center for operand in operands], sizes)
        results = map(Estimate.exact, arrays)
        return list(results if operands else map(model.flushed, results))
    try:
        if any(operand.is_wholly_unknown for operand in operands) and not isinstance(
            op, _SELECTIVE
        ):
            raise AmbiguousError
        if isinstance(op, Scan):
            return _scanned(model, op, operands, sizes)
        if isinstance(op, Control) and node.regions:  # a condition in doubt raises
            return op.evaluate(partial(_estimate_graph, model), sizes, *operands)  # type: ignore[return-value]
        if not node.outputs:  # a custom op that is called only for its effect
            return []
        result = _primitive(model, op, node.outputs[0].type.dtype, *operands)
        return opaque(model, node, operands, sizes) if result is None else [result]
    except (AmbiguousError, BadIndexError) as error:
        if isinstance(error, BadIndexError) and not _has_loose_index(operands):
            raise
        return [
            Estimate.unknown(value.type.dtype, value.type.shape_at(sizes)) for value in node.outputs
        ]


def _without_noise_on_integers(x: Estimate) -> Estimate:
    """A product of integers may have noise, but the rules for integers know only of a radius."""
    return Estimate(x.dtype, x.center, radius=x.bound) if x.samples and not is_float(x.dtype) else x


def _has_loose_index(operands: Sequence[Estimate]) -> bool:
    return any(not operand.is_exact and not is_float(operand.dtype) for operand in operands)


def _may_round(node: Node) -> bool:
    """Whether exact operands may still give a result that is not."""
    op = node.op
    if isinstance(op, Pointwise | Argsort) or node.regions:
        return True
    is_exact = isinstance(op, Movement | Gather) or getattr(op, "kind", "") in ("max", "min", "set")
    return (
        bool(node.inputs)
        and not is_exact
        and any(is_float(value.type.dtype) for value in node.outputs)
    )


def _primitive(model: ErrorModel, op: Op, dtype: DType, *operands: Estimate) -> Estimate | None:
    match op:
        case Pointwise():
            return pointwise(model, op, dtype, *operands)
        case Movement():
            return selections.moved(op.evaluate, *operands)
        case Gather():
            return selections.gathered(op, *operands)
        case ArgReduce():
            return selections.position_of_extreme(op, *operands)
        case Argsort():
            return selections.sorting_positions(
                op, operands[0], model.is_lenient and model.contract.open_corners
            )
        case Nonzero():  # the mask is in doubt
            raise AmbiguousError
        case Reduce("max" | "min"):
            return selections.extreme(model, op, *operands)
        case Reduce() | Cumulate():
            return _combined(model, op, operands, ())
        case Scatter():
            if not all(operand.is_exact for operand in operands[2:]):
                raise AmbiguousError
            return _combined(model, op, operands[:2], [operand.center for operand in operands[2:]])
        case Matmul():
            format = op.precision if narrows(op.precision) else model.contract.operands
            if narrows(format) and dtype == FLOAT32:
                operands = tuple(_narrowed(model, format, op, operand) for operand in operands)
            return sums.matrix_product(model, *map(model.as_noise, operands))
    return None


def _narrowed(model: ErrorModel, format: str, op: Matmul, x: Estimate) -> Estimate:
    """An operand of a product, rounded to `format`. An exact one stays exact."""
    if model.is_worst_case and not narrows(op.precision):
        # Only the contract allows this rounding, so the candidate may or may not do it.
        x = Estimate(x.dtype, x.wide, radius=radii([x])[0])
    return pointwise(model, RoundTo(format), FLOAT32, x)


def _combined(
    model: ErrorModel,
    op: Reduce | Cumulate | Scatter,
    operands: Sequence[Estimate],
    indices: Sequence[Array],
) -> Estimate:
    """A reduction, a running result or a scatter, of any kind."""

    def combine(*arrays: Array, kind: str = op.kind) -> Array:
        return np.asarray(dataclasses.replace(op, kind=kind).evaluate(*arrays, *indices))

    if op.kind == "set":
        return selections.moved(combine, *operands)
    if op.kind in ("max", "min"):
        return selections.monotonic(combine, *operands)
    dtype = accumulator = operands[0].dtype
    if isinstance(op, Scatter):
        if all(operand.is_exact for operand in operands) and not model.contract.fma:
            return Estimate.exact(combine(*(operand.center for operand in operands)))
    elif is_float(dtype):
        accumulator = model.accumulator(dtype)
    if op.kind == "mul":
        return sums.multiplied(model, combine, partial(combine, kind="add"), operands, accumulator)

    def replay(*arrays: Array) -> Array:
        """The standard deviation of each sum, from adding it up in the accumulator's dtype."""
        exact, unit = combine(*arrays), model.unit(accumulator)
        if isinstance(op, Reduce):
            terms = np.moveaxis(arrays[0], op.axes, range(len(op.axes))).reshape(-1, exact.size)
            return replayed_deviation(terms, accumulator, unit).reshape(exact.shape)
        narrow = [array.astype(accumulator) for array in arrays]
        if isinstance(op, Scatter):
            return np.abs(combine(*narrow) - exact) / 2
        error = np.maximum.accumulate(
            np.abs(np.add.accumulate(narrow[0], op.axis) - exact), op.axis
        )
        return np.fmax(error, unit * np.hypot.accumulate(exact, op.axis)) / 2

    return sums.summed(model, combine, operands, accumulator, replay)


def _scanned(
    model: ErrorModel, op: Scan, operands: Sequence[Estimate], sizes: Sizes
) -> list[Estimate]:
    end = op.carried + op.scanned
    carried, scanned, steps = list(operands[: op.carried]), operands[op.carried : end], []
    for step in range(scanned[0].shape[0]):
        rows = [whole.map(partial(_row, step)) for whole in scanned]
        results = _estimate_graph(model, op.body, [*carried, *rows, *operands[end:]], sizes)
        carried = results[: op.carried]
        steps.append(results[op.carried :])
    if not steps:
        types = [value.type for value in op.body.outputs[op.carried :]]
        return carried + [
            Estimate.exact(np.empty((0, *tensor_type.shape_at(sizes)), tensor_type.dtype))
            for tensor_type in types
        ]
    stacks = (
        selections.moved(lambda *rows: np.stack(rows), *it) for it in zip(*steps, strict=True)
    )
    return [*carried, *stacks]


def _row(step: int, whole: Any) -> Array:
    return whole[step, ...]

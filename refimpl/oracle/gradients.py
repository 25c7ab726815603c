"""Checking a kernel's backward pass against `vjp`, for random cotangents."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from refimpl.autodiff.graphs import vjp
from refimpl.composites.convolution import Conv
from refimpl.composites.normalisation import RowNorm
from refimpl.composites.pooling import MaxPool
from refimpl.errors import InputError
from refimpl.interpreter.arguments import as_array, bind_sizes
from refimpl.interpreter.contract import Contract
from refimpl.interpreter.executor import run
from refimpl.ir.dims import Dim, product, substitute
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import Array, Sizes, is_float, is_half
from refimpl.ops.movement import Movement
from refimpl.ops.pointwise import Cast
from refimpl.ops.sources import Constant
from refimpl.oracle.calls import Call
from refimpl.oracle.candidates import Candidate
from refimpl.oracle.checking import call_of, examine, with_remark
from refimpl.oracle.differentiating import NO_BACKWARD, DifferentiatedKernel, outputs_alone
from refimpl.oracle.report import Report
from refimpl.oracle.stepwise import MAX_PARTS
from refimpl.oracle.tensors import is_torch_module, to_numpy
from refimpl.oracle.weights import (
    Weight,
    labelled_constants,
    matched,
    trainable,
    with_weights_as_inputs,
)

_NO_GRADIENT = "there is no gradient to check without a float input and a float output"


def require_flag(gradients: Any) -> None:
    if not isinstance(gradients, bool):
        raise InputError(
            f"gradients is True or False, not a {type(gradients).__name__}. "
            "An argument of that name goes in inputs={'gradients': ...}"
        )


def requested(call: Call) -> list[int]:
    """The positions of the inputs that require a gradient."""
    return [at for at, x in enumerate(call.inputs.values()) if getattr(x, "requires_grad", False)]


def with_gradients(
    forward: Report,
    graph: Graph,
    candidate: Any,
    call: Call,
    contract: Contract | None,
    *,
    varying: Sequence[int],
    owners: tuple[Any, Any],
    by_kernel: bool = False,
    blame: bool = True,
) -> Report:
    """The report on both passes, given that on the `forward` one.

    It compares the gradients of the `varying` inputs, or of all the floats if there are none, and
    of the parameters of the `owners`: the specification and the kernel, as the user gave them.
    """
    if forward.failed:
        return forward
    is_function = callable(candidate) and not isinstance(candidate, type)
    if not (is_function or isinstance(candidate, str) or hasattr(candidate, "compile")):
        raise InputError(NO_BACKWARD)
    subject, inputs = Candidate.of(candidate, graph, contract), list(call.inputs.values())
    graph = dataclasses.replace(graph, state={**graph.state, **subject.state(graph)})
    floats = (at for at, value in enumerate(graph.parameters) if is_float(value.type.dtype))
    varying = list(varying or floats)
    arrays = [as_array(*it) for it in zip(graph.parameters, map(to_numpy, inputs), strict=True)]
    cotangents = _random_cotangents(graph, arrays)
    if not cotangents or not (varying or labelled_constants(graph)):
        raise InputError(_NO_GRADIENT)

    kernel = DifferentiatedKernel(subject, graph, call, varying, owners[1]) if is_function else None
    if kernel and (training := kernel.report_on_outputs(blame)) is not None and training.failed:
        return _located("in the forward pass, when gradients are wanted", training)
    used = kernel.trainable_tensors() if kernel else list(trainable(owners[0]).values())
    weights = matched(graph, [*used, *trainable(owners[1]).values()], owners)
    lifted = with_weights_as_inputs(graph, weights)
    variables = [*varying, *range(len(inputs), len(lifted.parameters))]
    whole, sizes = vjp(lifted, variables), bind_sizes(graph.parameters, arrays)
    reports = []
    for own, chosen in _by_contract(lifted, variables, sizes, subject.contract).items():
        backward = outputs_alone(whole, [len(graph.outputs) + at for at in chosen])
        function = partial(kernel.gradients, weights, chosen) if kernel else candidate
        arguments = call_of(backward, [*inputs, *(it.array for it in weights), *cotangents])
        reports.append(examine(backward, function, arguments, own, by_kernel, blame))
        if reports[-1].failed:
            break
    reports += _unmatched(graph, owners[0], weights)
    reports += _unmatched_captures(kernel, owners[0], used) if kernel else []
    if not reports:
        raise InputError(_NO_GRADIENT)
    report = _least_favourable(reports)
    if not (forward or forward.kind == "nothing" or report.failed):
        return forward
    if not report:
        return _located("in the backward pass", report)
    if kernel and (others := set(map(id, used)) - {id(weight.tensor) for weight in weights}):
        remark = f"the gradients of {len(others)} of the kernel's parameters were not compared"
        return with_remark(report, remark)
    return report


def _located(place: str, report: Report) -> Report:
    return dataclasses.replace(report, reason=": ".join(filter(None, [place, report.reason])))


def _unmatched(graph: Graph, specification: Any, weights: Sequence[Weight]) -> list[Report]:
    """It is no pass if a parameter that the specification trains was left out."""
    compared = {label for weight in weights for label in weight.labels}
    left = labelled_constants(graph).keys() - compared
    if not (names := ", ".join(repr(name) for name in trainable(specification) if name in left)):
        return []
    reason = (
        f"the kernel trains no parameter that matches {names}. Give it one with the same name "
        "and values, or leave this one out with requires_grad_(False)"
    )
    return [Report("undecided", reason=reason)]


def _unmatched_captures(
    kernel: DifferentiatedKernel, specification: Any, used: Sequence[Any]
) -> list[Report]:
    """The same for a function that captures parameters. Only a run shows which those are."""
    if not callable(specification) or is_torch_module(specification):
        return []
    left = set(labelled_constants(kernel.graph).values()) - {Constant(to_numpy(x)) for x in used}
    if not left:
        return []
    captured = []
    with suppress(Exception):  # it is not PyTorch code, so it trains nothing
        reference = Candidate.of(specification, kernel.graph, None)
        differentiated = dataclasses.replace(kernel, candidate=reference, owner=specification)
        captured = differentiated.trainable_tensors()
    if not (shapes := [str(list(x.shape)) for x in captured if Constant(to_numpy(x)) in left]):
        return []
    reason = (
        "the kernel trains no parameter that matches the specification's of shape "
        f"{', '.join(shapes)}. Let it use the same one, or detach that in the specification"
    )
    return [Report("undecided", reason=reason)]


def _least_favourable(reports: Sequence[Report]) -> Report:
    compared = [report for report in reports if report.kind != "nothing"] or reports
    return max(compared, key=lambda it: (it.failed, not it, it.power or 0))


def _by_contract(
    graph: Graph, variables: Sequence[int], sizes: Sizes, contract: Contract
) -> dict[Contract, list[int]]:
    """Positions in `variables`, by the contract that their gradients are held to."""
    groups: dict[Contract, list[int]] = {}
    for position, at in enumerate(variables):
        own = _contract_for(graph, graph.parameters[at], sizes, contract)
        groups.setdefault(own, []).append(position)
    return groups


def _contract_for(graph: Graph, variable: Value, sizes: Sizes, contract: Contract) -> Contract:
    """Libraries add some gradients up in the tensor that holds them. A long sum may not be."""
    if not (contract.stepwise_rounding and is_half(variable.type.dtype)):
        return contract
    copies, counts = {variable}, [contract.split_k]
    for node in graph.nodes:
        if isinstance(node.op, Movement | Cast) and node.inputs[0] in copies:
            copies.update(node.outputs)
        read = (at for at, value in enumerate(node.inputs) if value in copies)
        parts = (substitute(_parts(node, at), sizes) for at in read)
        counts += [it for it in parts if isinstance(it, int) and it <= MAX_PARTS]
    return dataclasses.replace(contract, split_k=max(counts))


def _parts(node: Node, position: int) -> Dim:
    """From how many terms the gradient of this operand is added up, a pass of a kernel for each."""
    op, shape = node.op, node.inputs[0].type.shape
    if isinstance(op, MaxPool):  # the windows that overlap
        return product(
            (size + step - 1) // step for size, step in zip(op.window, op.strides, strict=True)
        )
    if isinstance(op, RowNorm) and position:
        return product(shape[: op.axis])
    return shape[0] if isinstance(op, Conv) and position else 1


def _random_cotangents(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """Not ones, which would hide most faults: the gradient of the sum of a softmax is zero."""
    arrays = map(np.array, inputs)
    # Only a run can tell a size that comes from data.
    outputs = run(dataclasses.replace(graph, structure=tuple(range(len(graph.outputs)))), *arrays)
    draw = np.random.default_rng(0).standard_normal
    return [np.asarray(draw(x.shape)).astype(x.dtype) for x in outputs if is_float(x.dtype)]

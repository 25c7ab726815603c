"""Checking a kernel's backward pass against `vjp`, for random cotangents."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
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
from refimpl.interpreter.executor import Executor, run
from refimpl.ir.dims import Dim, product, substitute
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.types import Array, Sizes, is_float, is_half
from refimpl.ops.movement import Movement
from refimpl.ops.pointwise import Cast
from refimpl.oracle.calls import Call
from refimpl.oracle.candidates import Candidate, leaves_in_order
from refimpl.oracle.checking import call_of, examine, with_remark
from refimpl.oracle.report import Report
from refimpl.oracle.sandbox import Sandbox
from refimpl.oracle.stepwise import MAX_PARTS
from refimpl.oracle.tensors import (
    is_jax_array,
    is_tensor,
    is_torch_module,
    is_torch_tensor,
    to_numpy,
    to_torch,
)
from refimpl.oracle.weights import (
    Weight,
    autograd_leaves,
    labelled_constants,
    matched,
    trainable,
    with_weights_as_inputs,
)
from refimpl.passes.dead_code import remove_dead_code

Kernel = Callable[..., list[Any]]

#: The note on an exception that comes out of a kernel's backward pass.
IN_BACKWARD = "It was raised while the kernel was being differentiated."
_NO_GRADIENT = "there is no gradient to check without a float input and a float output"
_NO_BACKWARD = (
    "gradients=True needs a PyTorch or a JAX kernel, given its own tensors, or a backend. "
    "To check a backward kernel by itself, take refimpl.vjp(graph) as its specification"
)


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
        raise InputError(_NO_BACKWARD)
    subject, inputs = Candidate.of(candidate, graph, contract), list(call.inputs.values())
    graph = dataclasses.replace(graph, state={**graph.state, **subject.state(graph)})
    floats = (at for at, value in enumerate(graph.parameters) if is_float(value.type.dtype))
    varying = list(varying or floats)
    arrays = [as_array(*it) for it in zip(graph.parameters, map(to_numpy, inputs), strict=True)]
    cotangents = _random_cotangents(graph, arrays)
    if not cotangents or not (varying or labelled_constants(graph)):
        raise InputError(_NO_GRADIENT)

    kernel = _Differentiated(subject, graph, call, varying, owners[1]) if is_function else None
    used = kernel.trainable_tensors() if kernel else list(trainable(owners[0]).values())
    weights = matched(graph, [*used, *trainable(owners[1]).values()], owners)
    lifted = with_weights_as_inputs(graph, weights)
    variables = [*varying, *range(len(inputs), len(lifted.parameters))]
    whole, sizes = vjp(lifted, variables), bind_sizes(graph.parameters, arrays)
    terms = [
        _contract_for(lifted, lifted.parameters[at], sizes, subject.contract) for at in variables
    ]
    reports = []
    for own in (it for at, it in enumerate(terms) if it not in terms[:at]):
        chosen = [at for at, it in enumerate(terms) if it == own]
        backward = _outputs_alone(whole, [len(graph.outputs) + at for at in chosen])
        function = partial(kernel.gradients, weights, chosen) if kernel else candidate
        arguments = call_of(backward, [*inputs, *(it.array for it in weights), *cotangents])
        reports.append(examine(backward, function, arguments, own, by_kernel, blame))
        if reports[-1].failed:
            break
    reports += _unmatched(graph, owners[0], weights)
    if not reports:
        raise InputError(_NO_GRADIENT)
    report = _least_favourable(reports)
    if not (forward or forward.kind == "nothing" or report.failed):
        return forward
    if not report:
        reason = ": ".join(filter(None, ["in the backward pass", report.reason]))
        return dataclasses.replace(report, reason=reason)
    if kernel and (others := set(map(id, used)) - {id(weight.tensor) for weight in weights}):
        remark = f"the gradients of {len(others)} of the kernel's parameters were not compared"
        return with_remark(report, remark)
    return report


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


def _least_favourable(reports: Sequence[Report]) -> Report:
    compared = [report for report in reports if report.kind != "nothing"] or reports
    return max(compared, key=lambda it: (it.failed, not it, it.power or 0))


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


def _outputs_alone(graph: Graph, chosen: Sequence[int]) -> Graph:
    """The outputs of the forward pass, and what is written, have been checked already."""
    outputs = tuple(graph.outputs[at] for at in chosen)
    names = tuple(graph.output_names[at] for at in chosen)
    structure = tuple(range(len(outputs)))
    return remove_dead_code(
        dataclasses.replace(
            graph, outputs=outputs, structure=structure, output_names=names, updates={}
        )
    )


@dataclass
class _Differentiated:
    """A kernel under its own library's differentiation."""

    candidate: Candidate
    graph: Graph
    call: Call
    varying: Sequence[int]
    #: The user's kernel, which `candidate` is or calls.
    owner: Any

    def __post_init__(self) -> None:
        inputs = self.call.inputs.values()
        if isinstance(self.owner, Executor):
            raise InputError(f"a program has no backward pass: {_NO_BACKWARD}")
        self._is_torch = is_torch_module(self.owner) or any(map(is_torch_tensor, inputs))
        if not (self._is_torch or any(map(is_jax_array, inputs))):
            raise InputError(_NO_BACKWARD)

    def trainable_tensors(self) -> list[Any]:
        """Those that it uses besides its arguments, such as a module's parameters."""
        if not self._is_torch:
            return []
        import torch

        with self._running(), torch.enable_grad():
            return autograd_leaves(self._float_outputs(Sandbox(self.call.inputs).copies.values()))

    def gradients(
        self, weights: Sequence[Weight], chosen: Sequence[int], *arrays: Any
    ) -> tuple[Any, ...]:
        """`arrays` are the inputs, the weights and the cotangents."""
        count = len(self.graph.parameters)

        def float_outputs(*variables: Any) -> list[Any]:
            given = dict(zip(self.varying, variables, strict=True))
            return self._float_outputs(given.get(at, arrays[at]) for at in range(count))

        backward = partial(_by_autograd, weights) if self._is_torch else _by_jax
        variables = [arrays[at] for at in self.varying]
        with self._running():
            gradients = backward(float_outputs, variables, arrays[count + len(weights) :])
        return tuple(gradients[at] for at in chosen)

    def _float_outputs(self, given: Iterable[Any]) -> list[Any]:
        inputs = list(given)
        if is_torch_module(self.owner):
            inputs = [to_torch(x) if is_tensor(x) else x for x in inputs]
        for at in self.graph.written.values():  # autograd lets nothing write to a variable
            inputs[at] = inputs[at].clone() if is_torch_tensor(inputs[at]) else inputs[at]
        assert self.candidate.function is not None
        returned = self.call.with_inputs(inputs).apply(self.candidate.function)
        leaves = leaves_in_order(self.graph.structure, returned)
        pairs = zip(leaves, self.graph.outputs, strict=True)
        return [output for output, value in pairs if is_float(value.type.dtype)]

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with self.candidate.on_trial(self.graph):
                yield
        except Exception as error:
            error.add_note(IN_BACKWARD)
            raise


def _by_autograd(
    weights: Sequence[Weight], kernel: Kernel, variables: list[Any], cotangents: Sequence[Any]
) -> Sequence[Any]:
    import torch

    with torch.enable_grad():
        leaves = [to_torch(x).detach().requires_grad_() for x in variables]
        pairs = zip(kernel(*leaves), map(to_torch, cotangents), strict=True)
        leaves += [weight.tensor for weight in weights]
        # An output that autograd has lost track of adds nothing, and that is then the finding.
        tracked = [(y, g.to(y.device)) for y, g in pairs if getattr(y, "requires_grad", False)]
        if not tracked:
            return [torch.zeros_like(leaf) for leaf in leaves]
        outputs, given = zip(*tracked, strict=True)
        return torch.autograd.grad(outputs, leaves, given, materialize_grads=True)


def _by_jax(kernel: Kernel, variables: list[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
    jax = sys.modules["jax"]
    _, pull_back = jax.vjp(kernel, *variables)
    return pull_back([jax.numpy.array(g) for g in cotangents])

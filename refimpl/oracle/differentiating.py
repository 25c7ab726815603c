"""Running a kernel under its own library's differentiation: autograd, or `jax.vjp`."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl.errors import InputError
from refimpl.interpreter.executor import Executor
from refimpl.ir.graph import Graph
from refimpl.ir.types import Array, is_float
from refimpl.oracle.calls import Call
from refimpl.oracle.candidates import Candidate, leaves_in_order
from refimpl.oracle.checking import call_of, examine
from refimpl.oracle.report import Report
from refimpl.oracle.sandbox import Sandbox
from refimpl.oracle.tensors import (
    is_jax_array,
    is_tensor,
    is_torch_module,
    is_torch_tensor,
    to_numpy,
    to_torch,
)
from refimpl.oracle.weights import Weight, autograd_leaves
from refimpl.passes.dead_code import remove_dead_code

Kernel = Callable[..., list[Any]]
#: A kernel's float outputs, and the function from their cotangents to its gradients.
Pullback = tuple[list[Any], Callable[[Sequence[Any]], Sequence[Any]]]

#: The note on an exception that comes out of a kernel's backward pass.
IN_BACKWARD = "It was raised while the kernel was being differentiated."
NO_BACKWARD = (
    "gradients=True needs a PyTorch or a JAX kernel, given its own tensors, or a backend. "
    "To check a backward kernel by itself, take refimpl.vjp(graph) as its specification"
)


def outputs_alone(graph: Graph, chosen: Sequence[int]) -> Graph:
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
class DifferentiatedKernel:
    candidate: Candidate
    graph: Graph
    call: Call
    varying: Sequence[int]
    #: The user's kernel, which `candidate` is or calls.
    owner: Any

    def __post_init__(self) -> None:
        inputs = self.call.inputs.values()
        if isinstance(self.owner, Executor):
            raise InputError(f"a program has no backward pass: {NO_BACKWARD}")
        self._is_torch = is_torch_module(self.owner) or any(map(is_torch_tensor, inputs))
        if not (self._is_torch or any(map(is_jax_array, inputs))):
            raise InputError(NO_BACKWARD)

    def trainable_tensors(self) -> list[Any]:
        """Those that it uses besides its arguments, such as a module's parameters."""
        if not self._is_torch:
            return []
        import torch

        with self._running(), torch.enable_grad():
            return autograd_leaves(self._float_outputs(self._copies()))

    def report_on_outputs(self, blame: bool) -> Report | None:
        """A kernel may have another forward pass for training. None if that gives the same bits."""
        with self._running():
            plain = _on_host(self._float_outputs(self._copies()))
        with self._running():
            outputs = _on_host(self._differentiated(self._copies(), [])[0])
        if [x.tobytes() for x in outputs] == [x.tobytes() for x in plain]:
            return None
        floats = [at for at, y in enumerate(self.graph.outputs) if is_float(y.type.dtype)]
        graph = outputs_alone(self.graph, floats)
        call = call_of(graph, list(self.call.inputs.values()))
        return examine(graph, outputs, call, self.candidate.contract, blame=blame)

    def gradients(
        self, weights: Sequence[Weight], chosen: Sequence[int], *arrays: Any
    ) -> tuple[Any, ...]:
        """`arrays` are the inputs, the weights and the cotangents."""
        count = len(self.graph.parameters)
        with self._running():
            _, pull_back = self._differentiated(arrays[:count], weights)
            gradients = pull_back(arrays[count + len(weights) :])
        return tuple(gradients[at] for at in chosen)

    def _copies(self) -> list[Any]:
        return list(Sandbox(self.call.inputs).copies.values())

    def _differentiated(self, inputs: Sequence[Any], weights: Sequence[Weight]) -> Pullback:
        def float_outputs(*variables: Any) -> list[Any]:
            given = dict(zip(self.varying, variables, strict=True))
            return self._float_outputs(given.get(at, x) for at, x in enumerate(inputs))

        variables = [inputs[at] for at in self.varying]
        if self._is_torch:
            return _by_autograd(float_outputs, variables, weights)
        return _by_jax(float_outputs, variables)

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


def _on_host(outputs: Iterable[Any]) -> list[Array]:
    return [np.array(to_numpy(output)) for output in outputs]


def _by_autograd(kernel: Kernel, variables: list[Any], weights: Sequence[Weight]) -> Pullback:
    import torch

    with torch.enable_grad():
        leaves = [to_torch(x).detach().requires_grad_() for x in variables]
        outputs = kernel(*leaves)
    leaves += [weight.tensor for weight in weights]

    def pull_back(cotangents: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(outputs, map(to_torch, cotangents), strict=True)
        # An output that autograd has lost track of adds nothing, and that is then the finding.
        tracked = [(y, g.to(y.device)) for y, g in pairs if getattr(y, "requires_grad", False)]
        if not tracked:
            return [torch.zeros_like(leaf) for leaf in leaves]
        ends, given = zip(*tracked, strict=True)
        return torch.autograd.grad(ends, leaves, given, materialize_grads=True)

    return outputs, pull_back


def _by_jax(kernel: Kernel, variables: list[Any]) -> Pullback:
    jax = sys.modules["jax"]
    outputs, pull_back = jax.vjp(kernel, *variables)
    return outputs, lambda cotangents: pull_back([jax.numpy.array(g) for g in cotangents])

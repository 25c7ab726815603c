"""A PyTorch function or module as a graph, whatever it takes besides tensors."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from refimpl.errors import TraceError
from refimpl.ir.graph import Graph, Value
from refimpl.ir.trees import flatten
from refimpl.loading import from_torch
from refimpl.oracle.calls import Call
from refimpl.oracle.sandbox import Sandbox
from refimpl.oracle.tensors import is_torch_module, is_torch_tensor, to_torch
from refimpl.passes.rewriting import Rewriter


def export(function: Callable[..., Any], call: Call) -> Graph:
    """Its inputs are those of `call`, and it returns the tuples and dicts that `function` does."""
    structures, leaves = [], list(call.inputs.values())
    is_module = is_torch_module(function)

    class Flat(torch.nn.Module):
        function: Callable[..., Any]

        def forward(self, *tensors: torch.Tensor) -> Any:
            # A module takes arrays for tensors. To a function, an array stays an array.
            traced = call.with_inputs(
                tensor if is_module or is_torch_tensor(leaf) else _apart(leaf)
                for tensor, leaf in zip(tensors, leaves, strict=True)
            )
            returned = self.function(*traced.args, **traced.kwargs)
            structures.append(flatten(returned))
            return returned

    flat = Flat()
    flat.function = function
    examples = tuple(_apart(to_torch(leaf).cpu()) for leaf in leaves)
    try:
        program = torch.export.export(flat, examples)
    except Exception as error:  # PyTorch's errors, and the function's own, share no other base
        cause = str(error).strip().partition("\n")[0]
        raise TraceError(
            f"the specification cannot be read as PyTorch code: {type(error).__name__}: {cause}"
        ) from error
    graph = from_torch(program)
    names = dict(zip(graph.parameters, call.inputs, strict=True))
    for value in graph.state:
        buffer = value.name.removeprefix("function.")
        names[value] = f"self.{buffer}" if buffer in call.inputs else buffer
    graph, (outputs, structure) = _Renaming(names).rewrite(graph), structures[-1]
    is_whole = len(outputs) == len(graph.outputs)  # PyTorch also looks into registered classes
    return dataclasses.replace(graph, structure=structure) if is_whole else graph


def _apart(tensor: Any) -> Any:
    """A copy with the same layout, which shares memory with no other argument."""
    return Sandbox({"": tensor}).copies[""]


class _Renaming(Rewriter):
    def __init__(self, names: Mapping[Value, str]) -> None:
        super().__init__()
        self._names = names

    def input(self, graph: Graph, value: Value) -> Value:
        if value in graph.state:
            return self.builder.state_input(self._names[value], graph.state[value])
        return self.builder.input(self._names[value], value.type)

"""A PyTorch function or module as a graph, whatever it takes besides tensors."""

import dataclasses
import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch

from refimpl.errors import TraceError, TruefoldError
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

        def run(self, *tensors: torch.Tensor) -> Any:
            # A module takes arrays for tensors. To a function, an array stays an array.
            traced = call.with_inputs(
                tensor if is_module or is_torch_tensor(leaf) else _apart(leaf)
                for tensor, leaf in zip(tensors, leaves, strict=True)
            )
            with torch.fx.traceback.preserve_node_meta(), _SourceLines():
                returned = self.function(*traced.args, **traced.kwargs)
            structures.append(flatten(returned))
            return returned

        forward = run  # under that name, PyTorch would take its lines for the user's

    flat = Flat()
    flat.function = function
    examples = tuple(_apart(to_torch(leaf).cpu()) for leaf in leaves)
    try:
        graph = from_torch(torch.export.export(flat, examples))
    except TruefoldError:
        raise
    except Exception as error:  # PyTorch's errors, and the function's own, share no other base
        cause = str(error).strip().partition("\n")[0]
        raise TraceError(
            f"the specification cannot be read as PyTorch code: {type(error).__name__}: {cause}"
        ) from error
    names = dict(zip(graph.parameters, call.inputs, strict=True))
    for value in graph.state:
        buffer = value.name.removeprefix("function.")
        names[value] = f"self.{buffer}" if buffer in call.inputs else buffer
    graph, (outputs, structure) = _Renaming(names).rewrite(graph), structures[-1]
    is_whole = len(outputs) == len(graph.outputs)  # PyTorch also looks into registered classes
    return dataclasses.replace(graph, structure=structure) if is_whole else graph


class _SourceLines(torch.overrides.TorchFunctionMode):
    """Gives each op its lines. Exporting records only those of methods named `forward`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # as it is in a branch of `torch.cond`
            torch.fx.traceback.set_stack_trace(_calling_lines())
        return func(*args, **(kwargs or {}))


def _calling_lines() -> list[str]:
    """The stack from the specification inwards, up to where it calls into this file."""
    lines = []
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_filename != __file__:
            lines.append(f'File "{frame.f_code.co_filename}", line {line}\n')
        elif lines:
            break
    return lines[::-1]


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

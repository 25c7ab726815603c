"""The graph that a specification means, for the arguments of one call."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from refimpl.errors import InputError, TraceError
from refimpl.frontends.numpy.arguments import positional_names
from refimpl.frontends.numpy.tracing import trace_call, type_of_example
from refimpl.interpreter.executor import Executor
from refimpl.ir.graph import Graph
from refimpl.ir.types import TensorType
from refimpl.loading import load
from refimpl.oracle.calls import Call
from refimpl.oracle.checking import call_of, examine
from refimpl.oracle.tensors import is_torch_module, is_torch_tensor, to_numpy


def read_specification(
    specification: Any, candidate: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Graph, Call]:
    if isinstance(specification, str | os.PathLike):
        specification = load(specification)
    if isinstance(specification, Graph):
        return specification, call_of(specification, args, kwargs)
    if not callable(specification):
        kind = type(specification).__name__
        raise InputError(f"a specification is a graph, a path, a function or a module, not {kind}")
    names = positional_names(getattr(specification, "forward", specification), len(args))
    for name in kwargs.keys() & names:
        raise InputError(f"argument {name!r} is given twice")
    call = Call({**dict(zip(names, args, strict=True)), **kwargs}, len(args), _is_tensor)
    if is_torch_module(specification):
        return _exported(specification, call), call
    if any(map(is_torch_tensor, call.inputs.values())):
        return _read_for_torch_tensors(specification, call), call
    # A program that was traced with numbers takes them as inputs.
    takes_numbers = isinstance(candidate, Executor)
    call = dataclasses.replace(call, is_input=_is_numeric if takes_numbers else _is_array)
    return _traced(specification, call), call


def _is_tensor(leaf: Any) -> bool:
    return hasattr(leaf, "__dlpack__") and not isinstance(leaf, type | np.generic)


def _is_array(leaf: Any) -> bool:
    return _is_tensor(leaf) or hasattr(type(leaf), "__array__")


def _is_numeric(leaf: Any) -> bool:
    return _is_array(leaf) or type(leaf) in (bool, int, float)


def _traced(function: Callable[..., Any], call: Call) -> Graph:
    def input_type(name: str, leaf: Any) -> TensorType | None:
        return type_of_example(name, leaf) if call.is_input(leaf) else None

    on_host = call.with_inputs(map(to_numpy, call.inputs.values()))
    return trace_call(function, on_host.args, on_host.kwargs, input_type)


def _exported(function: Callable[..., Any], call: Call) -> Graph:
    from refimpl.oracle.torch_code import export

    return export(function, call)


def _read_for_torch_tensors(function: Callable[..., Any], call: Call) -> Graph:
    """The function is PyTorch code, where `x.var()` divides by n - 1, unless it is NumPy's."""
    try:
        return _exported(function, call)
    except TraceError as refusal:
        try:
            graph = _traced(function, call)
        except Exception:  # whatever PyTorch code makes of a NumPy tracer
            raise refusal from refusal.__cause__
        if _means_something_else(function, graph, call):
            raise TraceError(
                f"{refusal} As NumPy code it means something else than it does on these tensors. "
                "If NumPy's meaning is the one, pass refimpl.trace(function, *arrays) instead"
            ) from refusal.__cause__
        return graph


def _means_something_else(function: Callable[..., Any], graph: Graph, call: Call) -> bool:
    """Whether a function that reads as NumPy's `graph` also runs on tensors, to another end."""
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy's, on being given tensors
            return examine(graph, function, call, blame=False).failed
    except (AttributeError, TypeError, ValueError):  # it uses what only NumPy's arrays have
        return False

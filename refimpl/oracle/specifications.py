"""The graph that a specification means, for the arguments of one call."""

import dataclasses
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from refimpl.errors import InputError, TraceError
from refimpl.frontends.numpy.arguments import positional_names
from refimpl.frontends.numpy.tracing import trace_call, type_of_example
from refimpl.interpreter.executor import Executor
from refimpl.ir.graph import Graph
from refimpl.ir.trees import flatten
from refimpl.ir.types import TensorType
from refimpl.loading import from_jax, load
from refimpl.oracle.calls import Call
from refimpl.oracle.checking import call_of, examine
from refimpl.oracle.sandbox import Sandbox
from refimpl.oracle.tensors import (
    is_jax_array,
    is_tensor,
    is_torch_module,
    is_torch_tensor,
    to_numpy,
)


def read_specification(
    specification: Any, candidate: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Graph, Call]:
    try:
        return _read(specification, candidate, args, kwargs)
    except Exception as error:
        if tolerances := " and ".join(sorted(kwargs.keys() & {"atol", "rtol"})):
            error.add_note(
                f"The specification was called with {tolerances}. A check takes no tolerance: "
                "it derives the bounds, and contract=refimpl.Contract(...) widens them."
            )
        raise


def _read(
    specification: Any, candidate: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Graph, Call]:
    if isinstance(specification, str | os.PathLike):
        specification = load(specification)
    if isinstance(specification, Graph):
        return specification, call_of(specification, args, kwargs)
    if is_exported_program(specification):
        from refimpl.oracle.torch_code import read_exported

        return read_exported(specification, args, kwargs)
    if not callable(specification):
        kind = type(specification).__name__
        if is_tensor(specification):
            kind += (
                ". The bounds come from how a result is computed, so pass (reference, kernel, x)"
            )
        raise InputError(
            "a specification is a graph, a path, a function, a module or an exported program, "
            f"not {kind}"
        )
    names = positional_names(getattr(specification, "forward", specification), len(args))
    for name in kwargs.keys() & names:
        raise InputError(f"argument {name!r} is given twice")
    call = Call({**dict(zip(names, args, strict=True)), **kwargs}, len(args), is_tensor)
    if is_torch_module(specification):
        return _exported(specification, call), call
    if any(map(is_torch_tensor, call.inputs.values())):
        return _read_as(_exported, specification, call), call
    if any(map(is_jax_array, call.inputs.values())):
        return _read_as(_from_jaxpr, specification, call), call
    # A program that was traced with numbers takes them as inputs.
    takes_numbers = isinstance(candidate, Executor)
    in_numpy = dataclasses.replace(call, is_input=_is_numeric if takes_numbers else _is_array)
    try:
        return _traced(specification, in_numpy), in_numpy
    except Exception:  # whatever JAX makes of a NumPy tracer
        if not _gives_jax_arrays(specification, call):
            raise
    return _from_jaxpr(specification, call), call


def is_exported_program(item: Any) -> bool:
    return isinstance(item, getattr(sys.modules.get("torch.export"), "ExportedProgram", ()))


def _is_array(leaf: Any) -> bool:
    return is_tensor(leaf) or hasattr(type(leaf), "__array__")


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


def _from_jaxpr(function: Callable[..., Any], call: Call) -> Graph:
    return from_jax(function, *call.args, **call.kwargs)


def _gives_jax_arrays(function: Callable[..., Any], call: Call) -> bool:
    """JAX code takes NumPy's arrays too, so only its results tell what it is."""
    if "jax" not in sys.modules:
        return False
    try:
        copies = call.with_inputs(Sandbox(call.inputs).copies.values())
        return any(map(is_jax_array, flatten(function(*copies.args, **copies.kwargs))[0]))
    except Exception:  # the tracer's refusal stands
        return False


def _read_as(
    read: Callable[[Callable[..., Any], Call], Graph], function: Callable[..., Any], call: Call
) -> Graph:
    """A function is in its tensors' library (PyTorch's `x.var()` divides by n - 1), or NumPy's."""
    try:
        return read(function, call)
    except TraceError as refusal:
        try:
            graph = _traced(function, call)
        except Exception:  # whatever that library's code makes of a NumPy tracer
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

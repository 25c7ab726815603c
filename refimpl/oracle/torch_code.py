"""A PyTorch function, module or exported program as a graph, whatever it takes besides tensors."""

import dataclasses
import inspect
import logging
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from refimpl.composites.conventions import with_own_gradient
from refimpl.errors import InputError, TraceError, locate, tracing_with
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.trees import flatten
from refimpl.loading import from_torch
from refimpl.ops.sources import Constant
from refimpl.oracle.calls import Call
from refimpl.oracle.sandbox import Sandbox
from refimpl.oracle.tensors import is_tensor, is_torch_module, is_torch_tensor, to_torch
from refimpl.oracle.torch_integers import KnownIntegers
from refimpl.passes.rewriting import Rewriter
from refimpl.tensor import Tensor

#: Those of PyTorch, of this package and of Python's own modules.
_LIBRARY_FOLDERS = tuple(
    os.path.dirname(path) + os.sep
    for path in (torch.__file__, os.path.dirname(__file__), traceback.__file__)
)


def export(function: Callable[..., Any], call: Call, any_sizes: bool = False) -> Graph:
    """Its inputs are those of `call`, and it returns the tuples and dicts that `function` does.

    With `any_sizes`, each length that the function lets vary is a symbol. Otherwise the graph may
    hold only for the values that the integer inputs have in `call`.
    """
    structures: list[Any] = []
    leaves, lines = list(call.inputs.values()), _SourceLines()
    is_module = is_torch_module(function)

    class Flat(torch.nn.Module):
        function: Callable[..., Any]

        def run(self, *tensors: torch.Tensor) -> Any:
            # A module takes arrays for tensors. To a function, an array stays an array.
            traced = call.with_inputs(
                tensor if is_module or is_torch_tensor(leaf) else _apart(leaf)
                for tensor, leaf in zip(tensors, leaves, strict=True)
            )
            integers = KnownIntegers(() if any_sizes else zip(tensors, examples, strict=True))
            with torch.fx.traceback.preserve_node_meta(), integers, lines:
                returned = self.function(*traced.args, **traced.kwargs)
            structures.append(flatten(returned))
            return returned

        forward = run  # under that name, PyTorch would take its lines for the user's

    flat = Flat()
    flat.function = function
    examples = tuple(_apart(to_torch(leaf).cpu()) for leaf in leaves)
    free = tuple([torch.export.Dim.AUTO if n > 1 else None for n in it.shape] for it in examples)
    with _at_users_line(), _without_trace_log(), tracing_with("PyTorch"):
        program = torch.export.export(flat, examples, dynamic_shapes=(free,) if any_sizes else None)
        graph = from_torch(program)
    if lines.function_with_backward:
        graph = _without_gradients(graph, lines.function_with_backward)
    names = dict(zip(graph.parameters, call.inputs, strict=True))
    for value in graph.state:
        buffer = value.name.removeprefix("function.")
        names[value] = f"self.{buffer}" if buffer in call.inputs else buffer
    graph, (outputs, structure) = _Renaming(names, "function.").rewrite(graph), structures[-1]
    is_whole = len(outputs) == len(graph.outputs)  # PyTorch also looks into registered classes
    return dataclasses.replace(graph, structure=structure) if is_whole else graph


@contextmanager
def _at_users_line() -> Iterator[None]:
    try:
        yield
    except TraceError as error:
        if isinstance(error.__cause__, GuardOnDataDependentSymNode):
            error.args = (
                "Python branches on data, which can be followed only if it comes from integer "
                "arguments alone. Use torch.where or a mask, or pass those integers in",
            )
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
        for frame in reversed(frames):
            if not frame.filename.startswith((*_LIBRARY_FOLDERS, "<string>")):
                locate(error, "", f"{os.path.basename(frame.filename)}:{frame.lineno}")
        raise


@contextmanager
def _without_trace_log() -> Iterator[None]:
    """pytest would print its blank records under each failed test. TORCH_TRACE asks for them."""
    log = logging.getLogger("torch.__trace")
    before, log.disabled = log.disabled, log.disabled or "TORCH_TRACE" not in os.environ
    try:
        yield
    finally:
        log.disabled = before


def read_exported(
    program: torch.export.ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Graph, Call]:
    """The arguments are those of the module that was exported, with the constants that it fixed."""
    positional, named = _numbered(program.call_spec.in_spec)
    if len(args) != len(positional) or kwargs.keys() != named.keys():
        raise InputError(
            f"the program was exported with {len(positional)} positional argument(s) and the "
            f"keywords {list(named)}, not with {len(args)} and {list(kwargs)}"
        )
    signature: Any = program.module_call_graph[0].signature
    names = (signature.forward_arg_names or [f"args{at}" for at in range(len(args))])[: len(args)]
    call = Call({**dict(zip(names, args, strict=True)), **kwargs}, len(args))
    slots = Call({**dict(zip(names, positional, strict=True)), **named}, len(args)).inputs
    if call.inputs.keys() != slots.keys():
        raise InputError(f"the program takes {list(slots)}, not {list(call.inputs)}")
    specs = [it for it in program.graph_signature.input_specs if it.kind == InputKind.USER_INPUT]
    tensors = {}
    for name, leaf in call.inputs.items():
        if isinstance(taken := specs[slots[name]].arg, ConstantArgument):
            if is_tensor(leaf) or leaf != taken.value:
                raise InputError(f"the program was exported with {name} = {taken.value!r}")
        elif not is_tensor(leaf):
            raise InputError(f"input {name!r} must be a tensor, not {type(leaf).__name__}")
        else:
            tensors[taken.name] = name
    graph = from_torch(program)
    by_name = {value.name: value for value in graph.parameters}
    graph = dataclasses.replace(graph, inputs=(*map(by_name.__getitem__, tensors), *graph.state))
    graph = _Renaming({it: tensors.get(it.name, it.name) for it in graph.inputs}).rewrite(graph)
    structure = _numbered(program.call_spec.out_spec)
    if flatten(structure)[0] == list(range(len(graph.outputs))):
        graph = dataclasses.replace(graph, structure=structure)
    return graph, dataclasses.replace(call, is_input=is_tensor)


def _numbered(tree: Any) -> Any:
    """The containers that one of PyTorch's `TreeSpec`s describes, with each leaf's position."""
    return tree.unflatten(range(tree.num_leaves))


class _SourceLines(torch.overrides.TorchFunctionMode):
    """Gives each op its lines. Exporting records only those of methods named `forward`."""

    #: The name of a user's `torch.autograd.Function` that ran, of which exporting leaves no trace.
    function_with_backward = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # as it is in a branch of `torch.cond`
            torch.fx.traceback.set_stack_trace(_calling_lines())
            self.function_with_backward = self.function_with_backward or _applied_function()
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


def _applied_function() -> str:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is torch.autograd.Function.apply.__code__:
            applied = frame.f_locals["cls"]
            if not applied.__module__.startswith("torch."):
                return str(applied.__name__)
    return ""


def _without_gradients(graph: Graph, function: str) -> Graph:
    """With outputs that refuse a gradient, since it might have to pass through `function`."""
    copier = Rewriter()
    copy, builder = copier.rewrite(graph), copier.builder
    inputs = [Tensor(builder, value) for value in copy.parameters]
    outputs = (with_own_gradient(function, Tensor(builder, y), inputs).value for y in copy.outputs)
    return builder.finish(tuple(outputs), copy.updates, copy.output_names)


def _apart(tensor: Any) -> Any:
    """A copy with the same layout, which shares memory with no other argument."""
    return Sandbox({"": tensor}).copies[""]


class _Renaming(Rewriter):
    def __init__(self, names: Mapping[Value, str], prefix: str = "") -> None:
        super().__init__()
        self._names, self._prefix = names, prefix

    def input(self, graph: Graph, value: Value) -> Value:
        if value in graph.state:
            return self.builder.state_input(self._names[value], graph.state[value])
        return self.builder.input(self._names[value], value.type)

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        """A weight gets the name that it has in the user's module."""
        if isinstance(op := node.op, Constant):
            return [self.builder.emit(Constant(op.value, op.label.removeprefix(self._prefix)))]
        return super().node(node, inputs)

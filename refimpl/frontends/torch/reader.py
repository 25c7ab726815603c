"""Converting the nodes of an FX graph, in order."""

import operator
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from refimpl.composites.pairs import Pair
from refimpl.errors import TruefoldError, UnsupportedError, locate
from refimpl.frontends.torch.arrays import array_from_torch, dtype_from_torch
from refimpl.frontends.torch.checks import check_indices, require_nonzero
from refimpl.frontends.torch.complex_numbers import complex_converter
from refimpl.frontends.torch.converters import CONVERTERS, Call, by_name, op_name
from refimpl.frontends.torch.custom import called_op, convert_custom, custom_schema
from refimpl.frontends.torch.float8 import converted, why_not_on_float8
from refimpl.frontends.torch.indexing import why_not_as_bags
from refimpl.frontends.torch.sizes import Symbols
from refimpl.ir.builder import Builder
from refimpl.ir.op import Check
from refimpl.ir.types import TensorType
from refimpl.ops.movement import Slice
from refimpl.ops.sources import Constant
from refimpl.tensor import Tensor, source

#: Arguments that say only what the result's type does, or where the result is kept.
_DESCRIPTIVE = {"dtype", "out_dtype", "output_dtype", "input_dtype", "layout", "device"}
_DESCRIPTIVE |= {"pin_memory", "memory_format", "non_blocking"}
_FRAME = re.compile(r'File "(.*)", line (\d+).*(\n    .*)?')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def require_supported(module: GraphModule) -> None:
    """Refuse every op that has no converter at once, so that the user sees the whole gap."""
    missing: dict[str, str] = {}
    for part in (it for it in module.modules() if isinstance(it, GraphModule)):
        for node in part.graph.nodes:
            if _lacks_converter(node):
                missing.setdefault(op_name(called_op(node)), user_line(node))
    if missing:
        listed = ", ".join(f"{name} (at {line})" for name, line in sorted(missing.items()))
        raise UnsupportedError(f"these PyTorch ops are not supported: {listed}")


def _lacks_converter(node: Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem or _is_size(node):
        return False
    return op_name(node.target) not in CONVERTERS and not custom_schema(called_op(node))


def why_unsupported(node: Node) -> str:
    """Why `torch.compile` leaves a call to PyTorch before any reading, or else the empty string."""
    if node.target is operator.getitem:
        return ""
    if _lacks_converter(node):
        return "this op is not supported"
    for example in _tensors_at(node):
        try:
            dtype_from_torch(example.dtype)
        except UnsupportedError as error:
            return str(error)
    return why_not_on_float8(node) or why_not_as_bags(node)


def _tensors_at(node: Node) -> list[torch.Tensor]:
    """The examples of what a call takes and gives."""
    examples = tree_leaves([part.meta.get("val") for part in (node, *node.all_input_nodes)])
    return [example for example in examples if isinstance(example, torch.Tensor)]


def failed_node(error: TruefoldError) -> str | None:
    """The name of the outermost node that `read_module` was reading when it raised `error`."""
    return vars(error).get("fx_node")


def labelled_constant(builder: Builder, tensor: torch.Tensor, label: str) -> Any:
    if tensor.is_complex():
        real = labelled_constant(builder, tensor.real, f"{label}.real")
        return Pair(real, labelled_constant(builder, tensor.imag, f"{label}.imag"))
    builder.source = label
    return source(builder, Constant(array_from_torch(tensor), label))


def read_module(builder: Builder, symbols: Symbols, module: GraphModule, *inputs: Any) -> list[Any]:
    """The results of `module`, given a tensor, a size or a constant for each placeholder."""
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    used = _used_nodes(module)
    for node in module.graph.nodes:
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(module)
            if isinstance(held, GraphModule):
                values[node] = partial(read_module, builder, symbols, held)
            else:
                values[node] = labelled_constant(builder, held, node.target)
        elif node.op == "call_function":
            builder.source, first = user_line(node), len(builder.nodes)
            try:
                values[node] = _convert(Call(builder, symbols, node), values)
            except TruefoldError as error:
                locate(error, op_name(node.target), builder.source)
                vars(error)["fx_node"] = node.name
                raise
            if node not in used:
                check_indices(builder, builder.nodes[first:])
    results: Any = torch.fx.node.map_arg(module.graph.output_node().args[0], values.__getitem__)
    return list(results) if isinstance(results, tuple | list) else [results]


def _used_nodes(module: GraphModule) -> set[Node]:
    """The nodes that the results depend on."""
    used = {module.graph.output_node()}
    for node in reversed(module.graph.nodes):
        used.update(node.all_input_nodes if node in used else ())
    return used


def _convert(call: Call, values: dict[Node, Any]) -> Any:
    node = call.node
    if _is_size(node):
        with suppress(UnsupportedError):  # an integer that comes from data is a scalar tensor
            size = call.symbols.size_of(node.meta["val"])
            if node.target in (operator.floordiv, operator.mod):
                require_nonzero(call, call.symbols.size_of(call.example(1)), "division by zero")
            return size
    both: Any = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    arguments, named = both
    if node.target is operator.getitem:
        results, position = arguments
        if position >= len(results) and node.users:
            producer = op_name(node.all_input_nodes[0].target)
            raise UnsupportedError(f"result {position} of {producer} is not supported")
        return results[position] if node.users else None
    if cause := why_not_on_float8(node):
        raise UnsupportedError(cause)
    if any(example.is_complex() for example in _tensors_at(node)):
        converter, target = complex_converter(op_name(node.target)), cast(Any, node.target)
        results = converter(call, *_by_schema(target._schema, arguments, named))
    elif schema := custom_schema(called_op(node)):
        results = convert_custom(call, schema, arguments, named)
    elif op_name(node.target) in CONVERTERS:
        if isinstance(node.target, torch._ops.OpOverload):
            arguments = _by_schema(node.target._schema, arguments, named)
        results = CONVERTERS[op_name(node.target)](call, *arguments)
    else:
        raise UnsupportedError(
            f"this {'function of sizes' if _is_size(node) else 'op'} is not supported"
        )
    return _like(call, results, node.meta.get("val"))


def _like(call: Call, results: Any, example: Any) -> Any:
    if isinstance(results, Pair):
        return results.map(_conformed, call.symbols.part_type(example))
    if isinstance(results, Tensor) and isinstance(example, torch.Tensor):
        return _conformed(results, call.symbols.type_of(example))
    if isinstance(results, tuple | list):
        return [_like(call, *pair) for pair in zip(results, example or (), strict=False)]
    return results


def _by_schema(schema: Any, positional: Sequence[Any], named: dict[str, Any]) -> list[Any]:
    given, arguments = by_name(schema, positional, named), []
    for parameter in (it for it in schema.arguments if it.name not in _DESCRIPTIVE):
        argument = given.get(parameter.name, parameter.default_value)
        parts = argument if isinstance(argument, list) else [argument]
        if "int" in str(parameter.type) and any(isinstance(part, Tensor) for part in parts):
            raise UnsupportedError(f"its {parameter.name} must follow from shapes, not from data")
        arguments.append(argument)
    return arguments


def _conformed(x: Tensor, wanted: TensorType) -> Tensor:
    """`x` with the type that PyTorch gives it."""
    x = converted(x, wanted.dtype)
    if x.rank != wanted.rank or x.shape == wanted.shape:
        return x.reshape(wanted.shape)
    # PyTorch simplifies a size when it knows a symbol's range, so check that the two agree.
    for ours, theirs in zip(x.shape, wanted.shape, strict=True):
        x.builder.emit_many(Check(ours, "==", theirs, "a size is not as PyTorch traced it"))
    return x.then(Slice((0,) * x.rank, (1,) * x.rank, wanted.shape))


def _is_size(node: Node) -> bool:
    return type(node.meta.get("val")) in (torch.SymInt, int)


def user_frames(node: Node) -> list[tuple[str, int, str]]:
    """The file, number and text of each line outside PyTorch that led to `node`."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [
        (path, int(line), text.strip())
        for path, line, text in frames
        if not path.startswith((_TORCH_FOLDER, "torch/"))
    ]


def user_line(node: Node) -> str:
    """The innermost of those lines, or else the node's name."""
    lines = [f"{os.path.basename(path)}:{line}" for path, line, _ in user_frames(node)]
    return lines[-1] if lines else node.name

"""From an ONNX model to a graph."""

import inspect
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

import onnx

from refimpl.errors import InputError, LoadError, TruefoldError, UnsupportedError, locate
from refimpl.frontends.onnx.converters import CONVERTERS, Context, array_from_onnx, dtype_from_onnx
from refimpl.frontends.onnx.metadata import read_metadata
from refimpl.frontends.shared.known import KnownValues
from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph
from refimpl.ir.types import TensorType
from refimpl.ir.verify import verify
from refimpl.ops.sources import Constant
from refimpl.passes.dead_code import remove_dead_code
from refimpl.tensor import Tensor, source

OLDEST_OPSET = 7
_STANDARD_DOMAINS = ("", "ai.onnx")
_signature = cache(inspect.signature)


def read_model(model: onnx.ModelProto) -> Graph:
    if not isinstance(model, onnx.ModelProto):
        raise InputError(
            f"expected an onnx.ModelProto, not {type(model).__name__}. For a file, use refimpl.load"
        )
    opset = opset_of(model)
    if missing := unsupported_ops(model):
        listed = ", ".join(f"{name} ({count})" for name, count in missing.items())
        raise UnsupportedError(f"the model has unsupported ops: {listed}")
    if model.graph.sparse_initializer:
        raise UnsupportedError("sparse initializers are not supported")

    builder = Builder()
    builder.metadata.update(read_metadata(model, opset))
    tensors = {
        name: Tensor(builder, builder.input(name, it)) for name, it in input_types(model).items()
    }
    for initializer in model.graph.initializer:
        builder.source = initializer.name
        tensors[initializer.name] = source(
            builder, Constant(array_from_onnx(initializer), initializer.name)
        )
    known = KnownValues(builder)
    for number, node in enumerate(model.graph.node):
        builder.source = node.name or f"{node.op_type} node {number}"
        try:
            results = _convert(node, Context(builder, known, opset, len(node.output)), tensors)
        except TruefoldError as error:
            locate(error, node.op_type, builder.source)
            raise
        tensors.update(zip(node.output, results, strict=False))
    names = [output.name for output in model.graph.output]
    outputs = tuple(_look_up(tensors, name).value for name in names)
    return verify(remove_dead_code(builder.finish(outputs, output_names=names)))


def opset_of(model: onnx.ModelProto) -> int:
    versions = [it.version for it in model.opset_import if it.domain in _STANDARD_DOMAINS]
    if not model.opset_import or not model.graph.output:
        raise LoadError("this is not a whole ONNX model: it lacks an opset or outputs")
    opset, newest = max(versions, default=OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise UnsupportedError(f"opset {opset} is not supported ({OLDEST_OPSET} to {newest} are)")
    return opset


def input_types(model: onnx.ModelProto) -> dict[str, TensorType]:
    """The inputs that a caller passes. One that has an initializer is a constant instead."""
    stored = {initializer.name for initializer in model.graph.initializer}
    return {info.name: declared_type(info) for info in model.graph.input if info.name not in stored}


def declared_type(info: onnx.ValueInfoProto) -> TensorType:
    tensor = info.type.tensor_type
    try:
        if not tensor.HasField("shape"):
            raise UnsupportedError("it must be a tensor of known rank")
        shape = (
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or f"{info.name}_{axis}"
            for axis, dim in enumerate(tensor.shape.dim)
        )
        return TensorType(dtype_from_onnx(tensor.elem_type), shape)
    except TruefoldError as error:
        locate(error, f"input {info.name!r}", "")
        raise


def unsupported_ops(model: onnx.ModelProto) -> dict[str, int]:
    """How often the model uses each op that has no converter."""
    names = (
        node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in _all_nodes(model.graph)
    )
    return dict(sorted(Counter(str(name) for name in names if name not in CONVERTERS).items()))


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def _convert(node: onnx.NodeProto, context: Context, tensors: dict[str, Tensor]) -> list[Tensor]:
    _check_against_schema(node, context.opset)
    inputs = [_look_up(tensors, name) if name else None for name in node.input]
    attributes = {it.name: _attribute(it) for it in node.attribute}
    converter = CONVERTERS[node.op_type]
    try:
        _signature(converter).bind(context, *inputs, **attributes)
    except TypeError as error:
        raise UnsupportedError(f"this form of the op is not supported: {error}") from None
    results = converter(context, *inputs, **attributes)
    return [results] if isinstance(results, Tensor) else results


def _check_against_schema(node: onnx.NodeProto, opset: int) -> None:
    """The node has the inputs and attributes that its op has in this opset."""
    rules = onnx.checker.C.CheckerContext()
    rules.ir_version, rules.opset_imports = onnx.IR_VERSION, dict.fromkeys(_STANDARD_DOMAINS, opset)
    try:
        onnx.checker.check_node(node, rules)
    except (onnx.checker.ValidationError, UnicodeError) as error:
        raise LoadError(f"not valid in opset {opset}: {str(error).splitlines()[0]}") from None


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return array_from_onnx(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _look_up(tensors: dict[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        raise LoadError(f"no input, initializer or earlier node gives {name!r}")
    return tensors[name]

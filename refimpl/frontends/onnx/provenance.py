"""What a node remembers of the ONNX node it came from, so that the writer can say that again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from refimpl.frontends.onnx.converters import Item
from refimpl.ir.graph import Value
from refimpl.ir.types import TensorType
from refimpl.ops.sources import Constant
from refimpl.tensor import Tensor

#: A larger constant is remembered only by its type, so that it can be freed once it is folded.
_MAX_REMEMBERED_BYTES = 16384

Operand = TensorType | Constant | None


@dataclass(frozen=True)
class Call:
    """An ONNX node without its names. The attributes are serialised."""

    op_type: str
    attributes: tuple[bytes, ...]
    operands: tuple[Operand, ...]
    output_count: int


@dataclass(frozen=True)
class Setting:
    """What the nodes of one model share."""

    opset: int
    inputs: Mapping[str, Value]
    op_types: frozenset[str]


class Provenance(str):
    """A node's `source` that also holds its call. Passes carry it along, and files drop it."""

    call: Call
    setting: Setting


def with_provenance(
    name: str, node: onnx.NodeProto, inputs: Sequence[Item], setting: Setting
) -> str:
    """`name`, which also holds the call if that is of a standard op on tensors alone."""
    if node.domain or not inputs or any(isinstance(it, tuple) for it in inputs):
        return name
    if any(it.type == it.GRAPH for it in node.attribute):
        return name
    attributes = tuple([it.SerializeToString() for it in node.attribute])
    operands = tuple([_operand(it) if isinstance(it, Tensor) else None for it in inputs])
    source = Provenance(name)
    source.call = Call(node.op_type, attributes, operands, len(node.output))
    source.setting = setting
    return source


def _operand(x: Tensor) -> Operand:
    node = x.builder.producers.get(x.value)
    if node and isinstance(node.op, Constant) and node.op.value.nbytes <= _MAX_REMEMBERED_BYTES:
        return node.op
    return x.type

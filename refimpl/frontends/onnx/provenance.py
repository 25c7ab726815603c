"""What a node remembers of the ONNX node it came from, so that the writer can restore it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from refimpl.frontends.onnx.converters import Item
from refimpl.frontends.onnx.randomness import RANDOM_OPS
from refimpl.ir.graph import Node, Notes, Value, notes_of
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


@dataclass(frozen=True, eq=False)
class Provenance:
    """One ONNX node, in the notes of every node that came from it. Equal calls are not one."""

    call: Call
    setting: Setting


def provenance_of(node: Node) -> Provenance | None:
    provenance = notes_of(node).provenance
    return provenance if isinstance(provenance, Provenance) else None


def notes_for(node: onnx.NodeProto, inputs: Sequence[Item], setting: Setting) -> Notes:
    """They hold the call if it is of a standard op on tensors alone."""
    is_constant = not inputs and node.op_type not in RANDOM_OPS
    if node.domain or is_constant or any(isinstance(item, tuple) for item in inputs):
        return Notes()
    if any(attribute.type == attribute.GRAPH for attribute in node.attribute):
        return Notes()
    attributes = tuple([attribute.SerializeToString() for attribute in node.attribute])
    operands = tuple([_operand(x) if isinstance(x, Tensor) else None for x in inputs])
    return Notes(Provenance(Call(node.op_type, attributes, operands, len(node.output)), setting))


def _operand(x: Tensor) -> Operand:
    node = x.builder.producers.get(x.value)
    if node and isinstance(node.op, Constant) and node.op.value.nbytes <= _MAX_REMEMBERED_BYTES:
        return node.op
    return x.type

"""Outputs that are sequences or optionals, put together again from their tensors."""

from collections.abc import Sequence
from typing import Any

import onnx

from refimpl.backends.onnx.protos import GraphFiller
from refimpl.frontends.onnx.interface import is_container


def restore_containers(
    graph: onnx.GraphProto,
    outputs: Sequence[tuple[onnx.ValueInfoProto, Any]],
    tensor_count: int,
    filler: GraphFiller,
) -> None:
    """Replace the first `tensor_count` outputs. Each new one comes with its tensors' positions."""
    tensors, declared = list(graph.output), []
    for info, part in outputs:
        if is_container(info) and info not in declared:
            positions = part if isinstance(part, list) else [] if part is None else [part]
            names = [tensors[position].name for position in positions]
            _construct(graph, info.name, info.type, None if part is None else names, filler)
        declared.append(info if is_container(info) else tensors[part])
    # A message that is taken out of its list is cleared, so the new list is built aside.
    everything = onnx.GraphProto(output=[*declared, *tensors[tensor_count:]])
    graph.ClearField("output")
    graph.MergeFrom(everything)


def _construct(
    graph: onnx.GraphProto,
    name: str,
    declared: onnx.TypeProto,
    tensors: list[str] | None,
    filler: GraphFiller,
) -> None:
    def add(op_type: str, inputs: Sequence[str], **attributes: Any) -> None:
        graph.node.append(onnx.helper.make_node(op_type, inputs, [name], **attributes))

    contents = declared.optional_type.elem_type
    if tensors is None:
        add("Optional", [], type=contents)
    elif contents.HasField("sequence_type"):
        _construct(graph, sequence := filler.fresh_name("sequence"), contents, tensors, filler)
        add("Optional", [sequence])
    elif declared.HasField("optional_type"):
        add("Optional", tensors)
    elif tensors:
        add("SequenceConstruct", tensors)
    else:
        add("SequenceEmpty", [], dtype=declared.sequence_type.elem_type.tensor_type.elem_type)

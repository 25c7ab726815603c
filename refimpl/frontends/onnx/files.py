"""ONNX files, and the files of weights beside them."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from refimpl.errors import LoadError
from refimpl.frontends.onnx.schemas import all_nodes


def parse_model(data: bytes) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        raise LoadError(
            "this is not an ONNX model or a graph's text form, or it is cut short"
        ) from None


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    nodes = (node for owner in (model.graph, *model.functions) for node in all_nodes(owner.node))
    attributes = [attribute for node in nodes for attribute in node.attribute]
    yield from _initializers(model.graph)
    for attribute in attributes:
        yield from (attribute.t, attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        if attribute.HasField("g"):
            yield from _initializers(attribute.g)


def _initializers(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)


def external_tensors(model: onnx.ModelProto) -> dict[str, list[onnx.TensorProto]]:
    """The tensors whose data is not in the model, by the file that holds it."""
    found: dict[str, list[onnx.TensorProto]] = {}
    for tensor in stored_tensors(model):
        if onnx.external_data_helper.uses_external_data(tensor):
            location = {entry.key: entry.value for entry in tensor.external_data}.get(
                "location", ""
            )
            if not isinstance(location, str) or "\0" in location:  # bytes, if it is not UTF-8
                raise LoadError(f"the data of {tensor.name!r} has a damaged location: {location!r}")
            if not location or Path(location).is_absolute() or ".." in Path(location).parts:
                raise LoadError(
                    f"the data of {tensor.name!r} is outside the model's folder: {location!r}"
                )
            found.setdefault(location, []).append(tensor)
    return found


def fill_tensors(tensors: list[onnx.TensorProto], path: Path) -> None:
    """Read into each tensor its part of the file."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for tensor in tensors:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            offset, length = entries.get("offset", "0"), entries.get("length", "0")
            if not (offset + length).isdecimal() or int(offset or 0) + int(length or 0) > size:
                raise LoadError(f"{path.name} is too short to hold {tensor.name!r}")
            file.seek(int(offset or 0))
            tensor.raw_data = file.read(int(length or 0) if "length" in entries else -1)
            tensor.data_location = onnx.TensorProto.DEFAULT
            tensor.ClearField("external_data")

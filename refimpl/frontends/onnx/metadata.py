"""What an ONNX model says about itself, as the entries of `Graph.metadata`.

The model's `metadata_props` keep their keys. Everything else is under a key that starts "onnx:".
"""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx

from refimpl.frontends.onnx.interface import STATE, WRITTEN

_PREFIX = "onnx:"
OPSET = "onnx:opset"
_MODEL_VERSION = "onnx:model_version"


def read_metadata(model: onnx.ModelProto, opset: int) -> dict[str, str]:
    entries = {_text(prop.key): _text(prop.value) for prop in model.metadata_props}
    entries = {key: text for key, text in entries.items() if key not in (STATE, WRITTEN)}
    entries[OPSET] = str(opset)
    for it in model.opset_import:
        if it.domain not in ("", "ai.onnx") and it.version > 1:
            entries[f"{OPSET}:{_text(it.domain)}"] = str(it.version)
    if model.model_version:
        entries[_MODEL_VERSION] = str(model.model_version)
    for key, message, field in _text_fields(model):
        if text := getattr(message, field):
            entries[key] = _text(text)
    return entries


def write_metadata(metadata: Mapping[str, str], model: onnx.ModelProto) -> None:
    for key, text in metadata.items():
        if not key.startswith(_PREFIX):
            model.metadata_props.add(key=key, value=text)
    if version := integer_entry(metadata, _MODEL_VERSION):
        model.model_version = version
    for key, message, field in _text_fields(model):
        if key in metadata:
            setattr(message, field, metadata[key])


def domain_version(metadata: Mapping[str, str], domain: str) -> int:
    """That of a domain of custom ops, as it was read."""
    return integer_entry(metadata, f"{OPSET}:{domain}") or 1


def integer_entry(metadata: Mapping[str, str], key: str) -> int | None:
    """The entry, if it is an int64. Anyone may have edited it."""
    try:
        number = int(metadata[key])
    except (KeyError, ValueError):
        return None
    return number if abs(number) < 2**63 else None


def _text_fields(model: onnx.ModelProto) -> Iterator[tuple[str, Any, str]]:
    """Each place for text in `model`: its key, and the message and field that hold it."""
    for field in "producer_name", "producer_version", "domain", "doc_string":
        yield _PREFIX + field, model, field
    for field in "name", "doc_string":
        yield f"{_PREFIX}graph.{field}", model.graph, field
    for info in (*model.graph.input, *model.graph.output):
        yield f"{_PREFIX}{info.name}:doc_string", info, "doc_string"
    # An output's sizes are inferred, but the author's names for the dynamic ones are kept.
    for info in model.graph.output:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if dim.dim_param:
                yield f"{_PREFIX}{info.name}:axis{axis}", dim, "dim_param"


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field

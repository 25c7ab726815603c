"""ONNX's standard backend interface. `onnx` is imported at the first call.

A graph needs its shapes and axes while it is read. Where a model takes them as inputs, the reader
says which, and the model is read again for each value that they have.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from refimpl.errors import InputError, UnsupportedError
from refimpl.interpreter.backend import find_backend

if TYPE_CHECKING:
    import onnx

    from refimpl.frontends.onnx.specialising import PreparedModel

__all__ = ["prepare", "run_model", "run_node", "supports_device"]


def supports_device(device: str) -> bool:
    return device in ("CPU", "CPU:0")


def prepare(
    model: onnx.ModelProto, device: str = "CPU", backend: str = "reference", **_: Any
) -> PreparedModel:
    """An object whose `run(inputs)` gives the model's outputs, by position or by name."""
    from refimpl.frontends.onnx.specialising import PreparedModel

    if not supports_device(device):
        raise UnsupportedError(f"device {device!r} is not supported (CPU is)")
    return PreparedModel(model, find_backend(backend))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """One node's outputs, in the newest opset unless `opset_version` names another."""
    from refimpl.frontends.onnx.specialising import model_of_node

    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise InputError(f"the node takes {len(names)} inputs, not {len(inputs)}")
        inputs = dict(zip(names, inputs, strict=True))
    return run_model(model_of_node(node, opset_version), inputs, device, **options)

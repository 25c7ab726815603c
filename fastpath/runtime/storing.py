"""Images as bytes: a list of objects in JSON, and then their arrays, ready to be used in place.

An object is a kind and its fields. A field is a plain value, or `[n]` for the object at position n.
Only the kinds that are listed here can be made, and making one runs nothing.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastpath.cpu.code import ObjectCode
from fastpath.plan.memory import ALIGNMENT
from fastpath.runtime.image import Image
from refimpl.ir.dims import Apply, Expr, Symbol
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import BindSize, Check
from refimpl.ir.types import Array, TensorType, dtype_named, name_of

_LENGTH_BYTES = 8
_RECORDS = Image, ObjectCode, Graph, Node, Value, TensorType, Check, BindSize
_FIELDS: dict[type, list[str]] = {
    **{record: [field.name for field in dataclasses.fields(record)] for record in _RECORDS},
    Expr: ["terms"],
    Symbol: ["name"],
    Node: ["op", "inputs", "outputs", "source"],  # without its notes
    Apply: ["function", "left", "right"],
}


class Heap:
    """Arrays laid end to end, each from the start of a cache line."""

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.size = 0

    def add(self, array: Array) -> int:
        start, padding = self.size, -array.nbytes % ALIGNMENT
        self.parts += [np.ravel(array).view(np.uint8), bytes(padding)]
        self.size += array.nbytes + padding
        return start


def encode(root: Any) -> list[Any]:
    """Buffers which, one after the other, `decode` turns into a copy of `root`."""
    heap, objects = Heap(), []
    seen: dict[int, tuple[int, Any]] = {}

    def field(value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if id(value) not in seen:
            kind, *fields = _take_apart(value, heap)
            objects.append([kind, *map(field, fields)])
            seen[id(value)] = len(objects) - 1, value  # kept, so that its id is not used again
        return [seen[id(value)][0]]

    field(root)
    text = json.dumps(objects).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % ALIGNMENT)
    return [len(text).to_bytes(_LENGTH_BYTES), text, *heap.parts]


def _take_apart(value: Any, heap: Heap) -> tuple[Any, ...]:
    match value:
        case np.ndarray():
            return "array", heap.add(value), value.dtype, *value.shape
        case bytes():
            return "bytes", np.frombuffer(value, np.uint8)
        case np.dtype():
            return "dtype", name_of(value)
        case Mapping():
            return "dict", *value.items()
        case tuple() | list():
            return type(value).__name__, *value
    return type(value).__name__, *(getattr(value, name) for name in _FIELDS[type(value)])


def decode(data: memoryview) -> Any:
    """Its arrays are views of `data`."""
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])
    makers: dict[str, Callable[..., Any]] = {
        "array": lambda offset, dtype, *shape: np.frombuffer(
            data, dtype, math.prod(shape), start + offset
        ).reshape(shape),
        "bytes": bytes,
        "dtype": dtype_named,
        "dict": lambda *items: dict(items),
        "tuple": lambda *items: items,
        "list": lambda *items: list(items),
        **{kind.__name__: kind for kind in _FIELDS},
    }
    objects: list[Any] = []
    for kind, *fields in json.loads(bytes(data[_LENGTH_BYTES:start])):
        objects.append(
            makers[kind](*(objects[entry[0]] if type(entry) is list else entry for entry in fields))
        )
    return objects[-1]

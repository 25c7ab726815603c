"""Graphs to text. `parser.py` reads it back, bit for bit."""

import base64
import json
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from refimpl.ir.builder import default_output_names
from refimpl.ir.graph import Graph, Value
from refimpl.ir.op import Op
from refimpl.ir.types import DTYPE_NAMES, Array, type_of

FORMAT_VERSION = 1
_MAX_LISTED_ELEMENTS = 64


def format_graph(graph: Graph, *, weights: bool = True) -> str:
    """The text form. Without `weights`, large arrays are left out, so it no longer parses."""
    return f"truefold {FORMAT_VERSION}\n" + "\n".join(_Printer(weights).graph(graph)) + "\n"


class _Printer:
    def __init__(self, weights: bool) -> None:
        self.weights = weights

    def graph(self, graph: Graph) -> Iterator[str]:
        names: dict[Value, str] = {value: "%" + _name(value.name) for value in graph.inputs}
        numbers = count()
        inputs = (
            f"state {names[value]} = {self.array(graph.state[value])}"
            if value in graph.state
            else f"{names[value]}: {value.type}"
            for value in graph.inputs
        )
        yield f"graph({', '.join(inputs)}) {{"
        for node in graph.nodes:
            names.update({value: f"%{next(numbers)}" for value in node.outputs})
            results = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
            arguments = [names[value] for value in node.inputs]
            arguments += [f"{key}={self.attribute(it)}" for key, it in _stated(node.op).items()]
            line = f"{results}{' = ' if results else ''}{node.op.name}({', '.join(arguments)})"
            line += f" at {json.dumps(node.source)}" if node.source else ""
            yield "  " + line.replace("\n", "\n  ")
        for target, value in graph.updates.items():
            yield f"  update {names[target]} = {names[value]}"
        returned = _tree(graph.structure, [names[value] for value in graph.outputs])
        if graph.output_names != default_output_names(len(graph.outputs)):
            returned += f" named {self.attribute(graph.output_names)}"
        yield f"  return {returned}"
        yield "}"

    def attribute(self, attribute: Any) -> str:
        match attribute:
            case Graph():
                return "\n".join(self.graph(attribute))
            case np.ndarray():
                return self.array(attribute)
            case np.dtype():
                return DTYPE_NAMES[attribute]
            case tuple():
                return f"[{', '.join(map(self.attribute, attribute))}]"
            case str() | bool():
                return json.dumps(attribute)
        return str(attribute)

    def array(self, array: Array) -> str:
        if array.size <= _MAX_LISTED_ELEMENTS and _has_plain_nans(array):
            data = ", ".join(str(element).lower() for element in array.flat)
        elif self.weights:
            little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
            data = f'"{base64.b64encode(little_endian.tobytes()).decode()}"'
        else:
            data = "..."
        return f"{type_of(array)}({data})"


def _stated(op: Op) -> dict[str, Any]:
    """The attributes, less those that have their default value."""
    defaults = {key: getattr(type(op), key) for key in op.attributes if hasattr(type(op), key)}
    return {
        key: it for key, it in op.attributes.items() if key not in defaults or it != defaults[key]
    }


def _has_plain_nans(array: Array) -> bool:
    """Whether the word `nan` would bring back the bits of every NaN in `array`."""
    nans = array[array != array]
    return not nans.size or nans.tobytes() == np.full_like(nans, np.nan).tobytes()


def _name(name: str) -> str:
    return name if name.isidentifier() and name.isascii() else json.dumps(name)


def _tree(tree: Any, leaves: list[str]) -> str:
    if isinstance(tree, dict):
        items = (f"{json.dumps(key)}: {_tree(item, leaves)}" for key, item in tree.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(tree, tuple | list):
        inside = ", ".join(_tree(item, leaves) for item in tree)
        return f"({inside})" if isinstance(tree, tuple) else f"[{inside}]"
    return "none" if tree is None else leaves[tree]

"""Graphs to text. `parser.py` reads it back, bit for bit."""

import base64
from collections.abc import Iterator
from dataclasses import MISSING
from itertools import count
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.ir.builder import default_output_names
from refimpl.ir.dims import Expr
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.literals import to_portable, to_words
from refimpl.ir.op import Op
from refimpl.ir.size_parser import require_small
from refimpl.ir.tokens import MAX_DIGITS, format_name, quote
from refimpl.ir.types import Array, TensorType, name_of, type_of

FORMAT_VERSION = 1
MAX_TREE_DEPTH = 64


def format_graph(graph: Graph, *, weights: bool = True) -> str:
    """The text form. Without `weights`, large arrays are left out, so it no longer parses."""
    return (Printer() if weights else _WithoutWeights()).file(graph)


class Printer:
    """Prints any graph. A subclass can put large arrays somewhere else."""

    def __init__(self) -> None:
        self._types: dict[TensorType, str] = {}

    def file(self, graph: Graph) -> str:
        return "\n".join([f"truefold {FORMAT_VERSION}", *self.graph(graph), ""])

    def graph(self, graph: Graph) -> Iterator[str]:
        names: dict[Value, str] = {value: "%" + format_name(value.name) for value in graph.inputs}
        numbers = count()
        inputs = (
            f"state {names[value]} = {self.array(graph.state[value], is_state=True)}"
            if value in graph.state
            else f"{names[value]}: {self.type(value.type)}"
            for value in graph.inputs
        )
        yield f"graph({', '.join(inputs)}) {{"
        for key, text in graph.metadata.items():
            yield f"  metadata {quote(key)} = {quote(text)}"
        for node in graph.nodes:
            names.update({value: f"%{next(numbers)}" for value in node.outputs})
            yield "  " + self.node(node, names).replace("\n", "\n  ")
        for target, value in graph.updates.items():
            yield f"  update {names[target]} = {names[value]}"
        returned = _tree(graph.structure, [names[value] for value in graph.outputs])
        if graph.output_names != default_output_names(len(graph.outputs)):
            returned += f" named {self.attribute(graph.output_names)}"
        yield f"  return {returned}"
        yield "}"

    def node(self, node: Node, names: dict[Value, str]) -> str:
        results = ", ".join(f"{names[value]}: {self.type(value.type)}" for value in node.outputs)
        arguments = [names[value] for value in node.inputs]
        arguments += [f"{key}={self.attribute(it)}" for key, it in stated_attributes(node.op)]
        line = f"{results}{' = ' if results else ''}{node.op.name}({', '.join(arguments)})"
        return f"{line} at {quote(node.source)}" if node.source else line

    def type(self, tensor_type: TensorType) -> str:
        if tensor_type not in self._types:
            shape = self.attribute(tensor_type.shape)
            self._types[tensor_type] = name_of(tensor_type.dtype) + shape
        return self._types[tensor_type]

    def attribute(self, attribute: Any) -> str:
        match attribute:
            case Graph():
                return "\n".join(self.graph(attribute))
            case np.ndarray():
                return self.array(attribute)
            case np.dtype():
                return name_of(attribute)
            case tuple():
                return f"[{', '.join(map(self.attribute, attribute))}]"
            case str():
                return quote(attribute)
            case bool():
                return str(attribute).lower()
            case float():
                words = to_words(np.array(attribute))
                return words[0] if words else self.array(np.array(attribute))
        return str(attribute)

    def array(self, array: Array, is_state: bool = False) -> str:
        words = to_words(array)
        data = self.raw(array, is_state) if words is None else ", ".join(words)
        return f"{self.type(type_of(array))}({data})"

    def raw(self, array: Array, is_state: bool) -> str:
        """What stands for the elements of an array that are not listed."""
        return f'"{base64.b64encode(to_portable(array).tobytes()).decode()}"'


class _WithoutWeights(Printer):
    def raw(self, array: Array, is_state: bool) -> str:
        return "..."


class FilePrinter(Printer):
    """Refuses what the parser would, so that no file is written that does not load."""

    def graph(self, graph: Graph) -> Iterator[str]:
        _require_plain(graph.structure)
        return super().graph(graph)

    def attribute(self, attribute: Any) -> str:
        if isinstance(attribute, int | Expr):
            require_small(attribute)
        return super().attribute(attribute)


def stated_attributes(op: Op) -> Iterator[tuple[str, Any]]:
    """The attributes, less those that have their default value."""
    for key, attribute in op.attributes.items():
        default = getattr(type(op), key, MISSING)
        if default is MISSING or repr(attribute) != repr(default):  # `==` takes -0.0 for 0.0
            yield key, attribute


def _tree(tree: Any, leaves: list[str]) -> str:
    if isinstance(tree, dict):
        items = (f"{_key(key)}: {_tree(item, leaves)}" for key, item in tree.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(tree, tuple | list):
        inside = ", ".join(_tree(item, leaves) for item in tree)
        kind = "" if type(tree) in (tuple, list) else type(tree).__name__
        return f"{kind}({inside})" if isinstance(tree, tuple) else f"{kind}[{inside}]"
    return "none" if tree is None else leaves[tree]


def _key(key: Any) -> str:
    return quote(key) if type(key) is str else repr(key)


def _require_plain(tree: Any, depth: int = 0) -> None:
    """A file cannot name a class, because loading it would have to import one."""
    if not isinstance(tree, tuple | list | dict):
        return
    if type(tree) not in (tuple, list, dict):
        raise UnsupportedError(
            f"a file cannot hold the {type(tree).__name__} that the graph returns: "
            "return a plain tuple, list or dict"
        )
    if depth >= MAX_TREE_DEPTH:
        raise UnsupportedError(f"the results nest over {MAX_TREE_DEPTH} deep")
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if type(key) is not str and not (type(key) is int and abs(key) < 10**MAX_DIGITS):
            raise UnsupportedError(
                f"a file cannot hold the key {key!r} that the graph returns: use a str or an int"
            )
        _require_plain(item, depth + 1)

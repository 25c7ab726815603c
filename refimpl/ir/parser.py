"""Text to graphs. `docs/file-formats.md` gives the grammar."""

from __future__ import annotations

import base64
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from refimpl.errors import GraphError, InputError, MissingExtraError, TruefoldError
from refimpl.float_mode import default_float_mode
from refimpl.ir import literals
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Dim
from refimpl.ir.graph import MAX_REGION_DEPTH, Graph, Value
from refimpl.ir.op import OPS, require
from refimpl.ir.printer import FORMAT_VERSION, MAX_TREE_DEPTH
from refimpl.ir.size_parser import read_size, require_small
from refimpl.ir.tokens import Tokens
from refimpl.ir.types import (
    FLOAT64,
    NARROW_NAMES,
    TEXT_NAMES,
    Array,
    DType,
    TensorType,
    dtype_named,
)
from refimpl.ir.verify import verify

_Name = str | int


def parse(text: str) -> Graph:
    """The graph whose text form is `text`, so that `parse(str(graph))` is a copy of `graph`."""
    if not isinstance(text, str):
        raise InputError(f"parse takes a string, not {type(text).__name__}")
    return parse_with_arrays(text, {})


def parse_with_arrays(text: str, stored: Mapping[str, Array]) -> Graph:
    """As `parse`, where `@name` in the text stands for the elements of a stored array."""
    parser = _Parser(Tokens(text), stored)
    try:
        with default_float_mode():
            graph = parser.file()
    except MissingExtraError:
        raise
    except TruefoldError as error:
        raise parser.located(str(error)) from None
    except RecursionError:
        raise parser.located("brackets nest too deep") from None
    return verify(graph)


class _Parser:
    def __init__(self, tokens: Tokens, stored: Mapping[str, Array]) -> None:
        self.tokens, self.stored = tokens, stored
        self.scopes: list[dict[_Name, Value]] = []
        #: Where the node being type-checked began; by then the cursor is on the next line.
        self.statement: int | None = None
        #: Half of a file's tokens are in the same few types, so each type's text is parsed once.
        self.types: dict[str, TensorType] = {}
        #: The stored arrays that have been used so far.
        self.arrays: dict[tuple[str, DType], Array] = {}
        self.readers: dict[Any, Callable[[], Any]] = {
            bool: self.boolean,
            int: tokens.integer,
            float: self.real,
            str: tokens.string,
            np.dtype: self.dtype,
            np.ndarray: self.array,
            Graph: self.graph,
        }

    def located(self, cause: str) -> GraphError:
        position = self.tokens.position if self.statement is None else self.statement
        return GraphError(f"line {self.tokens.line_of(position)}: {cause}")

    def file(self) -> Graph:
        tokens = self.tokens
        if tokens.accept("truefold") and (version := tokens.integer()) != FORMAT_VERSION:
            self.statement = 0
            raise GraphError(f"this is version {version} of the text form, not {FORMAT_VERSION}")
        graph = self.graph()
        if tokens.kind != "end":
            tokens.fail("the end")
        return graph

    def graph(self) -> Graph:
        tokens, builder = self.tokens, Builder()
        require(len(self.scopes) <= MAX_REGION_DEPTH, f"regions nest over {MAX_REGION_DEPTH} deep")
        self.scopes.append({})
        tokens.expect("graph")
        tokens.sequence("(", lambda: self.input(builder), ")")
        tokens.expect("{")
        updates: dict[Value, Value] = {}
        while not tokens.accept("return"):
            if tokens.accept("update"):
                self.update(updates)
            elif tokens.accept("metadata"):
                self.metadata(builder.metadata)
            else:
                self.node(builder)
        returned = self.tree()
        names = tokens.sequence("[", tokens.string, "]") if tokens.accept("named") else ()
        tokens.expect("}")
        self.scopes.pop()
        return builder.finish(returned, updates, names)

    def input(self, builder: Builder) -> None:
        is_state = self.tokens.accept("state")
        name = self.name()
        self.tokens.expect("=" if is_state else ":")
        if is_state:
            self.define(name, builder.state_input(str(name), self.array(is_state=True)))
        else:
            self.define(name, builder.input(str(name), self.type()))

    def update(self, updates: dict[Value, Value]) -> None:
        target = self.value()
        require(target not in updates, f"input {target.name!r} is updated twice")
        self.tokens.expect("=")
        updates[target] = self.value()

    def metadata(self, metadata: dict[str, str]) -> None:
        key = self.tokens.string()
        require(key not in metadata, f"metadata {key!r} is given twice")
        self.tokens.expect("=")
        metadata[key] = self.tokens.string()

    def node(self, builder: Builder) -> None:
        tokens, start = self.tokens, self.tokens.position
        declared = self.results()
        require(tokens.kind != "word" or tokens.text in OPS, f"unknown op {tokens.text[:40]!r}")
        record: Any = OPS[tokens.take("word", "an op, 'update' or 'return'")]
        arguments = tokens.sequence("(", lambda: self.argument(record), ")")
        builder.source = tokens.string() if tokens.accept("at") else ""

        self.statement = start
        inputs = [argument for argument in arguments if isinstance(argument, Value)]
        attributes = dict(argument for argument in arguments if isinstance(argument, tuple))
        require(len(inputs) + len(attributes) == len(arguments), "an attribute is given twice")
        _require_signature(record, len(inputs), tuple(attributes))
        outputs = builder.emit_many(record(**attributes), inputs)
        require(len(outputs) == len(declared), f"{record.name} has {len(outputs)} result(s)")
        for (name, stated), value in zip(declared, outputs, strict=True):
            if stated is None:
                for dim in value.type.shape:
                    require_small(dim)
            elif stated != value.type:
                raise GraphError(f"%{name} is {value.type}, not {stated}")
            self.define(name, value)
        self.statement = None

    def results(self) -> list[tuple[_Name, TensorType | None]]:
        """The names before a node's `=`, each with its type if that is stated."""
        tokens, declared = self.tokens, []
        while tokens.text == "%":
            declared.append((self.name(), self.type() if tokens.accept(":") else None))
            if not tokens.accept(","):
                tokens.expect("=")
                break
        return declared

    def argument(self, record: Any) -> Value | tuple[str, Any]:
        if self.tokens.text == "%":
            return self.value()
        name = self.tokens.take("word", "an operand or an attribute")
        if name not in _fields(record):
            known = ", ".join(_fields(record)) or "none"
            raise GraphError(f"{record.name} has no attribute {name!r} (it has {known})")
        self.tokens.expect("=")
        return name, self.attribute(_fields(record)[name])

    def attribute(self, annotation: Any) -> Any:
        """An attribute, read as what the op record declares it to be."""
        tokens, kind = self.tokens, get_origin(annotation) or annotation
        if kind is tuple:
            return tuple(tokens.sequence("[", lambda: self.attribute(get_args(annotation)[0]), "]"))
        return self.readers.get(kind, self.dim)()

    def name(self) -> _Name:
        self.tokens.expect("%")
        if self.tokens.kind == "number":
            return self.tokens.integer()
        if self.tokens.kind == "string":
            return self.tokens.string()
        return self.tokens.take("word", "a name")

    def define(self, name: _Name, value: Value) -> None:
        require(name not in self.scopes[-1], f"%{name} is defined twice")
        self.scopes[-1][name] = value

    def value(self) -> Value:
        start, name = self.tokens.position, self.name()
        if name not in self.scopes[-1]:
            self.statement = start
            raise GraphError(f"%{name} is not defined")
        return self.scopes[-1][name]

    def tree(self, depth: int = 0) -> Any:
        tokens = self.tokens
        if tokens.text not in ("(", "[", "{"):
            return None if tokens.accept("none") else self.value()
        require(depth < MAX_TREE_DEPTH, f"the results nest over {MAX_TREE_DEPTH} deep")
        if tokens.text == "(":
            return tuple(tokens.sequence("(", lambda: self.tree(depth + 1), ")"))
        if tokens.text == "[":
            return tokens.sequence("[", lambda: self.tree(depth + 1), "]")
        entries: dict[_Name, Any] = {}
        tokens.sequence("{", lambda: self.entry(entries, depth + 1), "}")
        return entries

    def entry(self, entries: dict[_Name, Any], depth: int) -> None:
        key = self.tokens.string() if self.tokens.kind == "string" else self.tokens.integer()
        require(key not in entries, f"the key {key!r} is given twice")
        self.tokens.expect(":")
        entries[key] = self.tree(depth)

    def dtype(self) -> DType:
        dtype = dtype_named(self.tokens.text)
        if dtype is None:
            self.tokens.fail(f"a dtype ({', '.join(TEXT_NAMES + NARROW_NAMES)})")
        self.tokens.advance()
        return dtype

    def type(self) -> TensorType:
        tokens = self.tokens
        type_text = tokens.up_to("]")
        if type_text in self.types:
            tokens.skip(type_text)
            return self.types[type_text]
        tensor_type = TensorType(self.dtype(), tokens.sequence("[", self.dim, "]"))
        if '"' not in type_text and "#" not in type_text:  # either could hold that bracket
            self.types[type_text] = tensor_type
        return tensor_type

    def dim(self) -> Dim:
        return read_size(self.tokens)

    def array(self, is_state: bool = False) -> Array:
        tokens, tensor_type = self.tokens, self.type()
        require(all(isinstance(dim, int) for dim in tensor_type.shape), "an array has fixed sizes")
        tokens.expect("(")
        require(tokens.text != "...", "this text was printed without its weights")
        if tokens.accept("@"):
            elements = self.stored_array(tensor_type, is_state)
        elif tokens.kind == "string":
            elements = literals.from_bytes(_decode_base64(tokens.string()), tensor_type.dtype)
        else:
            elements = self.listed(tensor_type.dtype)
        array = literals.shaped(elements, tensor_type)
        tokens.expect(")")
        return array

    def listed(self, dtype: DType) -> Array:
        tokens = self.tokens
        readers = {"b": self.boolean, "i": tokens.integer, "u": tokens.integer}
        return literals.from_numbers(tokens.items(readers.get(dtype.kind, self.number), ")"), dtype)

    def stored_array(self, tensor_type: TensorType, is_state: bool) -> Array:
        name, dtype = self.tokens.take("word", "the name of a stored array"), tensor_type.dtype
        require(name in self.stored, f"no array named {name} is stored with this text")
        raw = self.stored[name]
        if (raw.dtype, raw.shape) != (literals.portable_dtype(dtype), tensor_type.shape):
            raise GraphError(f"{name} is {raw.dtype}{list(raw.shape)}, not {tensor_type}")
        if (name, dtype) not in self.arrays:
            self.arrays[name, dtype] = literals.from_portable(raw, dtype)
        elif is_state:  # state is copied, so sharing would let a small file fill memory
            raise GraphError(f"state cannot share the array {name}")
        return self.arrays[name, dtype]

    def boolean(self) -> bool:
        if self.tokens.text not in ("true", "false"):
            self.tokens.fail("true or false")
        return self.tokens.advance() == "true"

    def number(self) -> float:
        tokens = self.tokens
        sign = "-" if tokens.accept("-") else ""
        if tokens.kind != "number" and tokens.text not in ("inf", "nan"):
            tokens.fail("a number")
        return float(sign + tokens.advance())

    def real(self) -> float:
        """A float attribute. One that has no exact decimal is written as an array."""
        if self.tokens.text != "f64":
            return self.number()
        array = self.array()
        require(array.shape == () and array.dtype == FLOAT64, "expected one number")
        return float(array)


def _decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError as error:
        raise GraphError(f"bad base64: {error}") from None


@cache
def _fields(record: Any) -> dict[str, Any]:
    hints = get_type_hints(record)
    return {field.name: hints[field.name] for field in dataclasses.fields(record)}


@lru_cache(maxsize=1 << 10)
def _require_signature(record: Any, operands: int, attributes: tuple[str, ...]) -> None:
    """The op has these attributes, and takes this many operands."""
    try:
        inspect.signature(record).bind(**dict.fromkeys(attributes))
        inspect.signature(record.infer).bind(record, *[None] * operands)
    except TypeError as error:
        raise GraphError(f"{record.name}: {error}") from None

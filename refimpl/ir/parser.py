"""Text to graphs. `docs/text-form.md` gives the grammar."""

from __future__ import annotations

import base64
import binascii
import dataclasses
import inspect
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from refimpl.errors import GraphError, InputError, TruefoldError
from refimpl.ir import dims
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Dim
from refimpl.ir.graph import MAX_REGION_DEPTH, Graph, Value
from refimpl.ir.op import OPS, require
from refimpl.ir.printer import FORMAT_VERSION
from refimpl.ir.tokens import Tokens
from refimpl.ir.types import DTYPES, Array, DType, TensorType, read_only_copy
from refimpl.ir.verify import verify

_MAX_TERMS = 256


def parse(text: str) -> Graph:
    """The graph whose text form is `text`, so that `parse(str(graph))` is a copy of `graph`."""
    if not isinstance(text, str):
        raise InputError(f"parse takes a string, not {type(text).__name__}")
    tokens = Tokens(text)
    parser = _Parser(tokens)
    try:
        if tokens.accept("truefold") and (version := tokens.integer()) != FORMAT_VERSION:
            raise GraphError(f"this is version {version} of the text form, not {FORMAT_VERSION}")
        graph = parser.graph()
        if tokens.kind != "end":
            tokens.fail("the end")
    except (TruefoldError, RecursionError) as error:
        cause = "brackets nest too deep" if isinstance(error, RecursionError) else error
        position = tokens.position if parser.statement is None else parser.statement
        raise GraphError(f"line {tokens.line_of(position)}: {cause}") from None
    return verify(graph)


class _Parser:
    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.scopes: list[dict[str | int, Value]] = []
        #: Where the node being type-checked began; by then the cursor is on the next line.
        self.statement: int | None = None

    def graph(self) -> Graph:
        tokens, builder = self.tokens, Builder()
        require(len(self.scopes) <= MAX_REGION_DEPTH, f"regions nest over {MAX_REGION_DEPTH} deep")
        self.scopes.append({})
        tokens.expect("graph")
        tokens.sequence("(", lambda: self.input(builder), ")")
        tokens.expect("{")
        updates = {}
        while not tokens.accept("return"):
            if tokens.accept("update"):
                target = self.value()
                require(target not in updates, f"input {target.name!r} is updated twice")
                tokens.expect("=")
                updates[target] = self.value()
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
            self.define(name, builder.state_input(str(name), self.array()))
        else:
            self.define(name, builder.input(str(name), self.type()))

    def node(self, builder: Builder) -> None:
        tokens, start = self.tokens, self.tokens.position
        declared: list[tuple[str | int, TensorType | None]] = []
        while tokens.text == "%":
            declared.append((self.name(), self.type() if tokens.accept(":") else None))
            if not tokens.accept(","):
                tokens.expect("=")
                break
        require(tokens.kind != "word" or tokens.text in OPS, f"unknown op {tokens.text!r}")
        record = OPS[tokens.take("word", "an op, 'update' or 'return'")]
        arguments = tokens.sequence("(", lambda: self.argument(record), ")")
        builder.source = tokens.string() if tokens.accept("at") else ""

        self.statement = start
        inputs = [argument for argument in arguments if isinstance(argument, Value)]
        attributes = dict(argument for argument in arguments if isinstance(argument, tuple))
        require(len(inputs) + len(attributes) == len(arguments), "an attribute is given twice")
        try:
            inspect.signature(record).bind(**attributes)
            op = record(**attributes)
            inspect.signature(op.infer).bind(*inputs)
        except TypeError as error:
            raise GraphError(f"{record.name}: {error}") from None
        outputs = builder.emit_many(op, inputs)
        require(len(outputs) == len(declared), f"{record.name} has {len(outputs)} result(s)")
        for (name, stated), value in zip(declared, outputs, strict=True):
            require(stated in (None, value.type), f"%{name} is {value.type}, not {stated}")
            self.define(name, value)
        self.statement = None

    def argument(self, record: Any) -> Value | tuple[str, Any]:
        if self.tokens.text == "%":
            return self.value()
        name = self.tokens.take("word", "an operand or an attribute")
        require(name in _fields(record), f"{record.name} has no attribute {name!r}")
        self.tokens.expect("=")
        return name, self.attribute(_fields(record)[name])

    def attribute(self, annotation: Any) -> Any:
        """An attribute, read as what the op record declares it to be."""
        tokens, kind = self.tokens, get_origin(annotation) or annotation
        if kind is tuple:
            return tuple(tokens.sequence("[", lambda: self.attribute(get_args(annotation)[0]), "]"))
        readers = {
            int: tokens.integer,
            str: tokens.string,
            np.dtype: self.dtype,
            np.ndarray: self.array,
            Graph: self.graph,
        }
        return readers.get(kind, self.dim)()

    def name(self) -> str | int:
        self.tokens.expect("%")
        if self.tokens.kind == "number":
            return self.tokens.integer()
        if self.tokens.kind == "string":
            return self.tokens.string()
        return self.tokens.take("word", "a name")

    def define(self, name: str | int, value: Value) -> None:
        require(name not in self.scopes[-1], f"%{name} is defined twice")
        self.scopes[-1][name] = value

    def value(self) -> Value:
        start, name = self.tokens.position, self.name()
        if name not in self.scopes[-1]:
            self.statement = start
            raise GraphError(f"%{name} is not defined")
        return self.scopes[-1][name]

    def tree(self) -> Any:
        tokens = self.tokens
        if tokens.text == "(":
            return tuple(tokens.sequence("(", self.tree, ")"))
        if tokens.text == "[":
            return tokens.sequence("[", self.tree, "]")
        if tokens.text == "{":
            return dict(tokens.sequence("{", self.entry, "}"))
        return None if tokens.accept("none") else self.value()

    def entry(self) -> tuple[str | int, Any]:
        key = self.tokens.string() if self.tokens.kind == "string" else self.tokens.integer()
        self.tokens.expect(":")
        return key, self.tree()

    def dtype(self) -> DType:
        if self.tokens.text not in DTYPES:
            self.tokens.fail(f"a dtype ({', '.join(DTYPES)})")
        return DTYPES[self.tokens.advance()]

    def type(self) -> TensorType:
        return TensorType(self.dtype(), self.tokens.sequence("[", self.dim, "]"))

    def dim(self) -> Dim:
        total = self.term()
        while self.tokens.text in ("+", "-"):
            total = total + (1 if self.tokens.advance() == "+" else -1) * self.term()
            _require_small(total)
        return total

    def term(self) -> Dim:
        total = self.factor()
        while self.tokens.text in ("*", "//", "%"):
            operator, right = self.tokens.advance(), self.factor()
            total = total * right if operator == "*" else dims.FUNCTIONS[operator](total, right)
            _require_small(total)
        return total

    def factor(self) -> Dim:
        tokens = self.tokens
        if tokens.accept("-"):
            return -self.factor()
        if tokens.accept("("):
            inner = self.dim()
            tokens.expect(")")
            return inner
        if tokens.kind == "number":
            return tokens.integer()
        name = tokens.string() if tokens.kind == "string" else tokens.take("word", "a size")
        if name in ("min", "max") and tokens.text == "(":
            operands = tokens.sequence("(", self.dim, ")")
            require(len(operands) == 2, f"{name} takes two sizes")
            return dims.FUNCTIONS[name](*operands)
        return dims.symbol(name)

    def array(self) -> Array:
        tensor_type = self.type()
        dtype, size = tensor_type.dtype, tensor_type.size
        require(all(isinstance(dim, int) for dim in tensor_type.shape), "an array has fixed sizes")
        elements = self.tokens.sequence("(", lambda: self.element(dtype), ")")
        try:
            if len(elements) == 1 and isinstance(elements[0], bytes):
                stored = "u1" if dtype.kind == "b" else dtype.newbyteorder("<")
                flat = np.frombuffer(elements[0], stored).astype(dtype, copy=False)
            else:
                with np.errstate(over="ignore"):
                    flat = np.array(elements, dtype)
            require(flat.size == size, f"{tensor_type} has {size} elements, not {flat.size}")
            return read_only_copy(flat.reshape(tensor_type.shape_at({})))
        except (OverflowError, ValueError) as error:
            raise GraphError(f"bad array: {error}") from None

    def element(self, dtype: DType) -> bytes | bool | int | float:
        tokens = self.tokens
        require(tokens.text != "...", "this text was printed without its weights")
        if tokens.kind == "string":
            try:
                return base64.b64decode(tokens.string().encode(), validate=True)
            except (binascii.Error, UnicodeError) as error:
                raise GraphError(f"bad base64: {error}") from None
        if dtype.kind == "b":
            if tokens.text not in ("true", "false"):
                tokens.fail("true or false")
            return tokens.advance() == "true"
        if dtype.kind != "f":
            return tokens.integer()
        sign = "-" if tokens.accept("-") else ""
        if tokens.kind != "number" and tokens.text not in ("inf", "nan"):
            tokens.fail("a number")
        return float(sign + tokens.advance())


def _require_small(dim: Dim) -> None:
    parts = dims.terms(dim)
    small = all(len(monomial) <= 64 and abs(scale) < 2**128 for monomial, scale in parts)
    require(small and len(parts) <= _MAX_TERMS, "a size expression is too large")


@cache
def _fields(record: Any) -> dict[str, Any]:
    hints = get_type_hints(record)
    return {field.name: hints[field.name] for field in dataclasses.fields(record)}

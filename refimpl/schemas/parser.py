"""Text to schemas, and to the arguments of a call. An error says where, and what was expected.

schema    = [namespace "::"] name ["." overload] "(" arguments ")" "->" results
argument  = "*" | type name ["=" literal]
type      = base ["(" alias ")"] ["?"] ["[" [length] "]" ["?"]]
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NoReturn, TypeVar

from refimpl.errors import InputError, SchemaError, TruefoldError
from refimpl.schemas.schema import BASE_TYPES, TENSOR, Parameter, Schema, Type
from refimpl.schemas.values import Slot, plain

T = TypeVar("T")

_WORD = r"[A-Za-z_]\w*"
_ALIAS_SET = rf"(?:{_WORD}(?:\|{_WORD})*|\*)"
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_FLOAT = r"[-+]?(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+|inf\b|nan\b)"
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_CONSTANTS = {"None": None, "True": True, "False": False, "Mean": 1}


def parse_schema(text: str) -> Schema:
    if not isinstance(text, str):
        raise InputError(f"a schema is a string, not {type(text).__name__}")
    return _parse_schema(text)


@lru_cache(maxsize=1024)
def _parse_schema(text: str) -> Schema:
    return _Parser(text).schema()


@lru_cache(maxsize=1024)
def parse_arguments(schema: Schema, text: str) -> tuple[Any, ...]:
    """The plain values in `x=%0, k=2`, which gives every argument of `schema`, in order."""
    parser, values = _Parser(text), []
    for number, argument in enumerate(schema.arguments):
        if number:
            parser.expect(",", "','")
        parser.expect(rf"{argument.name}\s*=", f"'{argument.name}='")
        values.append(parser.value(argument.type, has_slots=True))
    parser.expect(r"\Z", "the end")
    return tuple(values)


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0
        self.after_star = False
        #: Where each parameter starts in the text, for errors.
        self.argument_starts: list[int] = []
        self.result_starts: list[int] = []

    def schema(self) -> Schema:
        namespace = self.accept(rf"{_WORD}(?:\.{_WORD})*::") or ""
        name = self.expect(_WORD, "the op's name")
        overload = self.expect(_WORD, "an overload's name") if self.accept(r"\.") else ""
        self.expect(r"\(", "'('")
        arguments = self.items(self.argument, ")")
        self.expect("->", "'->'")
        returns = self.items(self.result, ")") if self.accept(r"\(") else (self.result(),)
        self.expect(r"\Z", "the end")
        schema = Schema(namespace.removesuffix("::"), name, overload, arguments, returns)
        self.require_distinct_arguments(schema)
        self.require_matching_results(schema)
        return schema

    def argument(self) -> Parameter:
        if not self.after_star and self.accept(r"\*"):
            self.after_star = True
            self.expect(",", "',' and the arguments that are keywords")
        start, typed = self.skip_space(), self.typed()
        argument = replace(typed, name=self.expect(_WORD, "a name"), is_keyword=self.after_star)
        if self.accept("="):
            first, default = self.skip_space(), self.value(argument.type)
            written = self.text[first : self.position]
            argument = replace(argument, default=default, default_text=written)
        self.argument_starts.append(start)
        return argument

    def result(self) -> Parameter:
        self.result_starts.append(self.skip_space())
        return replace(self.typed(), name=self.accept(_WORD) or "")

    def typed(self) -> Parameter:
        supported = f"a supported type ({', '.join(BASE_TYPES)})"
        base, alias = self.expect(rf"(?:{'|'.join(BASE_TYPES)})\b", supported), ""
        if base == "Tensor" and self.accept(r"\("):
            pattern = rf"{_ALIAS_SET}!?(?: -> {_ALIAS_SET})?"
            alias = self.expect(pattern, "an alias, such as 'a' or 'a!'")
            self.expect(r"\)", "')'")
        is_optional = bool(self.accept(r"\?"))
        if not self.accept(r"\["):
            return Parameter(Type(base, is_optional), alias=alias)
        length = int(self.accept(r"[1-9]\d?") or 0)
        self.expect(r"\]", "']'")
        listed = Type(base, bool(self.accept(r"\?")), True, is_optional, length)
        return Parameter(listed, alias=alias)

    def value(self, wanted: Type, has_slots: bool = False) -> Any:
        def tensor(value: Any) -> Slot:
            if not isinstance(value, Slot):
                raise TypeError
            return value

        def literal() -> Any:
            slot = has_slots and self.accept(r"%\d{1,9}")
            return Slot(int(slot[1:])) if slot else self.literal()

        start = self.skip_space()
        value = self.items(literal, "]") if self.accept(r"\[") else literal()
        try:
            return plain(wanted, value, {"Tensor": tensor})
        except TruefoldError:
            self.fail(f"a value of type {wanted}", start)

    def literal(self) -> Any:
        if string := self.accept(_STRING):
            return re.sub(
                r"(?s)\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), string[1:-1]
            )
        if number := self.accept(_FLOAT):
            return float(number)
        if number := self.accept(r"[-+]?\d{1,19}"):
            return int(number)
        word = self.expect(_WORD, "a value")
        return _CONSTANTS.get(word, word)

    def require_distinct_arguments(self, schema: Schema) -> None:
        for number, argument in enumerate(schema.arguments):
            earlier = schema.arguments[:number]
            if any(parameter.name == argument.name for parameter in earlier):
                self.fail("a name that no other argument has", self.argument_starts[number])

    def require_matching_results(self, schema: Schema) -> None:
        """Each out tensor is returned, in order, and nothing else pretends to be an argument."""
        outs = [
            parameter for parameter in schema.outs if not parameter.name.startswith("_scratch_")
        ]
        if outs and all(parameter.type == TENSOR for parameter in outs):
            expected = [f"Tensor({parameter.alias})" for parameter in outs]
            if [str(replace(parameter, name="")) for parameter in schema.returns] != expected:
                start = self.result_starts[0] if schema.returns else None
                names = ", ".join(parameter.name for parameter in outs)
                self.fail(f"{', '.join(expected)} as the result, to match {names}", start)
        written = [(argument.alias, argument.type) for argument in schema.written]
        for result, start in zip(schema.returns, self.result_starts, strict=True):
            if result.is_written and (result.alias, result.type) not in written:
                self.fail("the alias of a written argument", start)

    def items(self, item: Callable[[], T], closing: str) -> tuple[T, ...]:
        items: list[T] = []
        while not self.accept(re.escape(closing)):
            if items:
                self.expect(",", f"',' or '{closing}'")
            items.append(item())
        return tuple(items)

    def skip_space(self) -> int:
        return len(self.text) - len(self.text[self.position :].lstrip())

    def accept(self, pattern: str) -> str | None:
        match = re.compile(pattern, re.ASCII | re.DOTALL).match(self.text, self.skip_space())
        if match is None:
            return None
        self.position = match.end()
        return match[0]

    def expect(self, pattern: str, expected: str) -> str:
        found = self.accept(pattern)
        return self.fail(expected) if found is None else found

    def fail(self, expected: str, position: int | None = None) -> NoReturn:
        position = self.skip_space() if position is None else position
        word = re.match(r"\w{1,40}|.", self.text[position:], re.DOTALL)
        found = repr(word[0]) if word else "the end"
        raise SchemaError(
            f"column {position + 1} of {self.text!r:.400}: expected {expected}, found {found}"
        )

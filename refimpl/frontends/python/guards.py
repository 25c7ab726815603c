"""Guards: Python code that reads again what a trace read, and checks that the trace still holds."""

from __future__ import annotations

import keyword
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refimpl.frontends.python.purity import is_mutable_class


@dataclass(frozen=True)
class Source:
    """Where a value is read from at each call."""

    #: What holds it in the generated code.
    variable: str
    #: How it is reached. This is the same in every trace, and differs between sources.
    path: str
    #: What the user's code calls it.
    name: str
    is_argument: bool = False
    is_part_of_argument: bool = False
    is_static: bool = False

    def named(self, name: str) -> Source:
        """The same place, as a variable of the code that reads it and no part of an argument."""
        return Source(self.variable, self.path, name, is_static=self.is_static)


class Guards:
    """Lines of code, and the constants that they name. No text of the user's becomes code."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self._variables: dict[str, str] = {}
        self._conditions: set[str] = set()
        self._names: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.constants[name] = value
        return name

    def read(self, expression: str) -> str:
        """A variable that holds `expression`. Nothing changes during a trace, so once is enough."""
        if expression not in self._variables:
            self._variables[expression] = f"v{len(self._variables)}"
            self.lines.append(f"{self._variables[expression]} = {expression}")
        return self._variables[expression]

    def require(self, condition: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.lines.append(f"if not ({condition}): return MISS")

    def require_identity(self, source: Source, value: Any) -> None:
        if source.variable != self.constant(value):
            self.require(f"{source.variable} is {self.constant(value)}")

    def require_type(self, source: Source, kind: type) -> None:
        if source.variable not in self.constants or is_mutable_class(kind):
            self.require(f"type({source.variable}) is {self.constant(kind)}")

    def require_equal(self, expression: str, value: Any) -> None:
        if type(value) in (int, str):
            kind = self.constant(type(value))
            self.require(f"type({expression}) is {kind} and {expression} == {self.constant(value)}")
        else:  # it is usually the very same object, which is quick to see
            is_same = f"{expression} is {self.constant(value)} or " * (
                type(value) is not np.ndarray
            )
            is_equal = f"{self.constant(exactly)}({expression}) == {self.constant(exactly(value))}"
            self.require(is_same + is_equal)

    def fixed(self, value: Any, name: str) -> Source:
        """The source of an object that other guards have already pinned down."""
        return Source(self.constant(value), f"<{id(value)}>", name)

    def attribute(self, source: Source, name: str) -> Source:
        is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        form = f"{{}}.{name}" if is_plain else f"getattr({{}}, {self.constant(name)})"
        return self.part(source, form, f".{name}")

    def item(self, source: Source, key: Any) -> Source:
        index = repr(key) if type(key) in (int, str) else self.constant(key)
        return self._derived(source, f"{source.variable}[{index}]", f"[{key!r}]")

    def part(self, source: Source, form: str, step: str) -> Source:
        """`form` is code with {} for the whole, and `step` is how that reads in a name."""
        return self._derived(source, form.format(source.variable), step)

    def _derived(self, source: Source, expression: str, step: str) -> Source:
        return replace(
            source,
            variable=self.read(expression),
            path=source.path + step,
            name=source.name + step,
            is_argument=False,
            is_part_of_argument=source.is_argument or source.is_part_of_argument,
        )


def exactly(value: Any) -> object:
    """Equal only for values that nothing can tell apart, unlike 1 and 1.0, or 0.0 and -0.0."""
    kind = type(value)
    if kind in (tuple, frozenset):
        return kind, *map(exactly, value)
    if kind in (range, slice):
        return kind, exactly((value.start, value.stop, value.step))
    if kind in (float, complex):
        return kind, value.real.hex(), value.imag.hex()
    if kind is np.ndarray or issubclass(kind, np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    return kind, value

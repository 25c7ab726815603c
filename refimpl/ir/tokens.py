"""The words of the text form, and a cursor over them."""

import json
import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

from refimpl.errors import GraphError

T = TypeVar("T")

_TOKEN = re.compile(
    r"""(?:\s|\#[^\n]*+)*+(?:
        (?P<string>"(?:[^"\\\n]++|\\.)*+")
      | (?P<number>[0-9]++(?:\.[0-9]*+)?(?:[eE][-+]?[0-9]++)?)
      | (?P<word>[A-Za-z_][A-Za-z_0-9]*+)
      | (?P<mark>//|\.\.\.|.)
      | (?P<end>\Z))""",
    re.VERBOSE,
)


class Tokens:
    """A cursor. `text` is the next token, and `kind` the name of its group in the pattern."""

    def __init__(self, source: str) -> None:
        self._source, self._end = source, 0
        self.text = ""
        self.advance()

    def advance(self) -> str:
        match = _TOKEN.match(self._source, self._end)
        assert match and match.lastgroup
        taken, self.kind, self.text = self.text, match.lastgroup, match[match.lastgroup]
        self.position, self._end = match.start(self.kind), match.end()
        return taken

    def line_of(self, position: int) -> int:
        return self._source.count("\n", 0, position) + 1

    def fail(self, expected: str) -> NoReturn:
        found = "the end" if self.kind == "end" else repr(self.text[:40])
        raise GraphError(f"expected {expected}, found {found}")

    def accept(self, text: str) -> bool:
        return self.text == text and bool(self.advance())

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.fail(repr(text))

    def take(self, kind: str, description: str) -> str:
        if self.kind != kind:
            self.fail(description)
        return self.advance()

    def integer(self) -> int:
        sign = -1 if self.accept("-") else 1
        if self.kind != "number" or not self.text.isdigit() or len(self.text) > 20:
            self.fail("an integer of at most 20 digits")
        return sign * int(self.advance())

    def string(self) -> str:
        try:
            return json.loads(self.take("string", "a string in double quotes"))
        except json.JSONDecodeError as error:
            raise GraphError(f"bad string: {error.msg}") from None

    def sequence(self, opening: str, item: Callable[[], T], closing: str) -> list[T]:
        """Items between brackets, with commas between them and perhaps one after the last."""
        self.expect(opening)
        items = []
        while not self.accept(closing):
            items.append(item())
            if self.text != closing and not self.accept(","):
                self.fail(f"',' or {closing!r}")
        return items

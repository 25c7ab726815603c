"""The state of one trace, and the user's line that it is at."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from refimpl.errors import TraceError, TruefoldError, locate
from refimpl.ir.builder import Builder
from refimpl.ir.types import read_only_copy
from refimpl.ops.sources import Constant
from refimpl.tensor import Tensor, source


class NeedsValueError(TraceError):
    """The function needs the values of these Python-number arguments. `jit` then fixes them."""

    def __init__(self, message: str, arguments: frozenset[str]) -> None:
        super().__init__(message)
        self.arguments = arguments


class Recording:
    def __init__(self) -> None:
        self.builder = Builder()
        self.finished = False
        self._constants: dict[Constant, Tensor] = {}

    def constant(self, array: Any) -> Tensor:
        """A captured array, as it is now. Equal ones are stored once."""
        op = Constant(read_only_copy(array))
        if op not in self._constants:
            self._constants[op] = source(self.builder, op)
        return self._constants[op]

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """One thing that the user's code does. Its nodes and its errors get the user's line."""
        self.builder.source = user_line()
        try:
            if self.finished:
                raise TraceError("this traced array has outlived its trace. Return it instead")
            yield
        except TruefoldError as error:
            locate(error, name, self.builder.source)
            raise


def user_line() -> str:
    """The innermost line on the stack that belongs to neither the tracer nor NumPy."""
    frame: FrameType | None = sys._getframe(1)
    libraries = ("refimpl.frontends.", "numpy.", "contextlib")
    while frame and frame.f_globals.get("__name__", "").startswith(libraries):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""

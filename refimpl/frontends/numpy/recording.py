"""The state of one trace, and the user's line that it is at."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

from refimpl.errors import TraceError, TruefoldError, locate
from refimpl.ir.builder import Builder
from refimpl.ir.types import read_only_copy
from refimpl.ops.precision import settings, stamp_node
from refimpl.ops.sources import Constant
from refimpl.tensor import Tensor, source


class NeedsValueError(TraceError):
    """The function needs the values of these Python-number arguments. `jit` then fixes them."""

    def __init__(self, message: str, arguments: frozenset[str]) -> None:
        super().__init__(message)
        self.arguments = arguments


_active: ContextVar[Recording | None] = ContextVar("recording", default=None)


class Recording:
    """Open for the length of a `with` block."""

    def __init__(self) -> None:
        self.builder = Builder()
        self.finished = False
        self._outer_precision = settings.get()
        self._constants: dict[Constant, Tensor] = {}

    def __enter__(self) -> Recording:
        self._token = _active.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active.reset(self._token)
        self.finished = True

    @staticmethod
    def active() -> Recording | None:
        return _active.get()

    def constant(self, array: Any) -> Tensor:
        """A captured array, as it is now. Equal ones are stored once."""
        op = Constant(read_only_copy(array))
        # One that was made in a region that is now closed cannot be used again.
        if op not in self._constants or self._constants[op].value not in self.builder.producers:
            self._constants[op] = source(self.builder, op)
        return self._constants[op]

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """One thing that the user's code does. Its nodes and its errors get the user's line."""
        self.builder.source = user_line()
        try:
            if self.finished:
                raise TraceError("this traced array has outlived its trace. Return it instead")
            start = len(self.builder.nodes)
            yield
            if settings.get() is not self._outer_precision:  # a scope inside the traced function
                self.builder.nodes[start:] = map(stamp_node, self.builder.nodes[start:])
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

"""The state of one trace, and the user's line that it is at."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

from refimpl.errors import TraceError, TruefoldError, UnsupportedError, locate
from refimpl.frontends.numpy.traps import TRAPS, errstate, has_traps
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Dim, Symbol
from refimpl.ir.graph import Node, Value
from refimpl.ir.ranges import Ranges
from refimpl.ir.types import Array, read_only_copy
from refimpl.ops.precision import is_decided_by, names_given, stamp_node
from refimpl.ops.sources import Constant
from refimpl.tensor import Tensor, source

#: Where a loop or a branch is: its file, line and column.
Location = tuple[Any, ...]
#: What numbers are computed from: arguments by name, sizes, and the loops that carry them.
Unknowns = frozenset[str | Symbol | Location]
#: Data is no unknown whose value could be asked for, so it is at no location.
FROM_DATA: Unknowns = frozenset([()])


class _RetriedError(TraceError):
    """It tells the next trace what to try. A pickle of it holds only its text."""

    def __reduce__(self) -> tuple[Any, ...]:
        return TraceError, self.args


class NeedsValueError(_RetriedError):
    """The function needs the values of these numbers. `jit` then fixes them, and traces again."""

    def __init__(self, message: str, unknowns: Unknowns) -> None:
        super().__init__(message)
        self.unknowns = unknowns


class PrefersValueError(NeedsValueError):
    """The code would be better with their values. `jit` fixes them until it sees them change."""


class NeedsPeelingError(_RetriedError):
    """The loop at `location` might compile, if its first step were traced apart."""

    def __init__(self, message: str, location: Location) -> None:
        super().__init__(message)
        self.location = location


@dataclass
class Scope:
    """A branch's arm or a loop's body, while it is traced."""

    is_loop: bool
    #: The nodes that the branch or the loop is going to follow.
    outer_nodes: list[Node]
    #: For each outer storage that it has touched: its contents outside, and as it found them.
    storages: dict[Any, tuple[Tensor, Tensor]] = field(default_factory=dict)
    #: The sizes that it has bound, by what they were made from.
    sizes: dict[Hashable, Dim] = field(default_factory=dict)


_OURS = ("refimpl.", "fastpath.", "numpy.", "contextlib")
_active: ContextVar[Recording | None] = ContextVar("recording", default=None)
#: A trace of more steps than this is in a loop or a recursion that Python runs better.
_MAX_STEPS = 20_000


class Recording:
    """Open for the length of a `with` block.

    `jit` records *speculatively*: any error ends the trace, and Python then runs the code instead.
    """

    def __init__(self, is_speculative: bool = False) -> None:
        self.builder = Builder()
        self.is_speculative = is_speculative
        #: Whether Python could run the code. It cannot compute on arrays that are on a GPU.
        self.has_python = is_speculative
        #: Whether all that a graph can do is to be compiled, even if NumPy does it better.
        self.is_strict = False
        #: The sizes of the call being traced, if the graph need only hold for calls like it.
        self.sizes: dict[Symbol, int] = {}
        #: The library of an input that is not NumPy's, and whose methods mean what it says.
        self.dialect = ""
        #: The classes of the input arrays that are not plain ones.
        self.array_classes: set[type] = set()
        #: An error that only tracing causes. It ends the trace, even if the user's code catches it.
        self.refusal: Exception | None = None
        #: The real arrays that traced ones are views of, and the bytes that were copied from each.
        self.viewed: list[tuple[Array, bytes]] = []
        #: The regions that are open, the ranges of their counters, and whether any union was made.
        self.scopes: list[Scope] = []
        self.ranges, self.has_unions = Ranges(), False
        #: The sizes that have been bound outside all regions, and what each bound size comes from.
        self.bound_sizes: dict[Hashable, Dim] = {}
        self.unknowns_of: dict[Symbol, Unknowns] = {}
        #: The int arguments of the call being traced. They may become sizes, if their signs stay.
        self.int_arguments: dict[Value, int] = {}
        #: The names of the number arguments that have had one value so far.
        self.steady: set[str] = set()
        #: The storages that have been made unreadable, in order.
        self.spoilt: list[Any] = []
        #: The storages of the arguments that an array's identity may name.
        self.arguments: list[Any] = []
        self.finished = False
        #: How many steps the user's code has taken, and whether one is under way.
        self.steps, self.is_in_step = 0, False
        self._outer_precision, self._outer_errstate = len(names_given.get()), errstate(None)
        self._constants: dict[Constant, Tensor] = {}

    def __enter__(self) -> Recording:
        self._token = _active.set(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _active.reset(self._token)
        self.finished = True
        if self.refusal not in (None, error) and isinstance(error, Exception | None):
            raise self.refusal from None

    @staticmethod
    def active() -> Recording | None:
        return _active.get()

    @contextmanager
    def outside(self, level: int) -> Iterator[None]:
        """Within the block, only the outermost `level` regions are open."""
        scopes = self.scopes
        nodes = scopes[level].outer_nodes if level < len(scopes) else self.builder.nodes
        constants, self._constants, self.scopes = self._constants, {}, scopes[:level]
        try:
            with self.builder.before_regions(nodes, len(scopes) - level):
                yield
        finally:
            self._constants, self.scopes = constants, scopes

    def refuse(self, cause: str | TraceError, advice: str = "") -> NoReturn:
        error = TraceError(cause) if isinstance(cause, str) else cause
        locate(error, "", user_line())
        if advice and not self.has_python:
            error.args = (f"{error}. {advice}",)
        self.refusal = self.refusal or error
        raise error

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
        self.builder.source, is_nested = user_line(), self.is_in_step
        try:
            if self.finished:
                raise TraceError("this traced array has outlived its trace. Return it instead")
            if not is_nested:
                self._count_step()
            start, self.is_in_step = len(self.builder.nodes), True
            yield
            if names := names_given.get()[self._outer_precision :]:  # from inside the function
                self.builder.nodes[start:] = [
                    stamp_node(node) if is_decided_by(names, node) else node
                    for node in self.builder.nodes[start:]
                ]
        except Exception as error:
            if isinstance(error, TruefoldError):
                locate(error, name, self.builder.source)
            is_ours = isinstance(error, TraceError | UnsupportedError)
            if self.is_speculative or (is_ours and not isinstance(error, AttributeError)):
                self.refusal = self.refusal or error
            raise
        finally:
            self.is_in_step = is_nested

    def _count_step(self) -> None:
        self.steps += 1
        if self.has_python and self.steps > _MAX_STEPS:
            raise TraceError(f"a trace takes at most {_MAX_STEPS:,} steps")
        if (state := errstate(None)) is not self._outer_errstate and has_traps(state):
            raise TraceError(TRAPS)


def user_line() -> str:
    """The innermost line on the stack that belongs to neither truefold nor NumPy."""
    return _first_line(traceback.walk_stack(sys._getframe(1)))


def line_of(error: BaseException) -> str:
    """As `user_line`, for where `error` was raised."""
    return _first_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def _first_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in frames:
        if not frame.f_globals.get("__name__", "").startswith(_OURS):
            return line_name(frame.f_code.co_filename, line)
    return ""


def line_name(path: str, line: int) -> str:
    return f"{_short_name(path)}:{line}"


def _short_name(path: str) -> str:
    """A notebook's cell has a temporary file, so it goes by its prompt, as in a traceback."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    cell = shell and shell.compile.format_code_name(path)
    return cell[1] if cell else os.path.basename(path)

"""What a converted `if` calls. While its condition is known, it does what Python does."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import CellType
from typing import Any

from refimpl.errors import DATA_ERRORS, TraceError
from refimpl.frontends.numpy.complex_tracer import Complex
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.recording import (
    FROM_DATA,
    Location,
    Recording,
    user_line,
)
from refimpl.frontends.numpy.sizes import Size, prefer_value
from refimpl.frontends.python.flow import exits, regions, scalars
from refimpl.frontends.python.flow.attempts import Attempt, GivenUpError
from refimpl.frontends.python.flow.exits import ONWARD, Flag
from refimpl.frontends.python.flow.stacks import Stack
from refimpl.frontends.python.flow.state import Machinery, State, cells_of
from refimpl.frontends.shared.assertions import assert_all
from refimpl.tensor import Tensor

Function = Callable[..., Any]


class RaisedInRegion(BaseException):
    """The user's code has reached a `raise` in a region. Its arguments are those of a check."""


class Branches(Machinery):
    def __init__(
        self, recording: Recording, attempt: Attempt, from_outside: Collection[int]
    ) -> None:
        self._recording, self._attempt, self._from_outside = recording, attempt, from_outside
        #: How many steps of loops Python has run.
        self._steps = 0

    def truth(self, value: Any) -> Any:
        """A bool, or a traced one."""
        if type(value) is Stack or (isinstance(value, Size) and scalars.is_traced(value)):
            value = (value.length if type(value) is Stack else value) != 0
        if type(value) is Complex:
            value = value != 0
        if not scalars.is_traced(value):
            return bool(value)
        with self._recording.step("a condition"):
            unknowns = value.unknowns if isinstance(value, Number) else FROM_DATA
            return Number(self._recording, scalars.truth_of(value), unknowns, 1)

    def negation(self, value: Any) -> Any:
        truth = self.truth(value)
        return not truth if type(truth) is bool else truth ^ True

    def choice(self, at: Location, test: Any, first: Function, second: Function) -> Any:
        """`first() if test else second()`."""
        return self.branch(at, test, lambda: (first(),), lambda: (second(),))[0]

    def both(self, at: Location, left: Any, right: Function) -> Any:
        return self.choice(at, left, right, lambda: left)

    def either(self, at: Location, left: Any, right: Function) -> Any:
        return self.choice(at, left, lambda: left, right)

    def raising(self, kind: str, text: str) -> None:
        """Comes before each `raise`. In a region, that is a check which a run may never reach."""
        if self._recording.scopes:
            is_named = (
                kind in DATA_ERRORS.keys() - {"MemoryError"} and not self._recording.is_speculative
            )
            raise RaisedInRegion(
                f"the function reaches `{text}`", kind if is_named else "Exception", user_line()
            )

    def branch(
        self, at: Location, test: Any, then: Function, otherwise: Function, dead: Sequence[str] = ()
    ) -> Any:
        """An `if`, and its exit. The `dead` variables are not read after it."""
        truth = self.truth(test)
        if type(truth) is bool:
            return then() if truth else otherwise()
        prefer_value(truth)
        if at in self._attempt.in_python:
            cause = self._attempt.cause_at(at)
            self._recording.refuse(GivenUpError("branch", cause, truth.unknowns))
        cells = cells_of(then, otherwise)
        return self._if(at, truth.tensor, then, otherwise, [cells[name] for name in dead])

    def then(self, first: Function, rest: Function, dead: Sequence[str] = ()) -> Any:
        """A statement that may exit, and the rest of its block."""
        return self._after(
            first(), rest, [cell for name, cell in cells_of(rest).items() if name in dead]
        )

    def _after(
        self, exit: Any, rest: Function, dead: Sequence[CellType], code: int = ONWARD
    ) -> Any:
        """Runs `rest` if the exit is `code`."""
        if code not in exits.possible(exit):
            return exit
        if type(exit) is not Flag:
            return rest()
        other = exits.without(exit, code)
        return self._if(exit.origin, exit.is_(code), rest, partial(lambda: other), dead, [rest])

    def _if(
        self,
        at: Location,
        truth: Tensor,
        then: Function,
        otherwise: Function,
        dead: Sequence[CellType],
        roots: Sequence[Any] = (),
    ) -> Any:
        """An arm that raises becomes a check, and the other arm then needs no region."""
        ends: list[Any] = []

        def block(arm: Function, values: Sequence[Any]) -> list[Any]:
            ends.append(arm())
            return [*exits.as_values(ends[-1]), *state.values()]

        def traced(arm: Function, is_avoided: Tensor) -> regions.Traced | None:
            try:
                return regions.trace_arm(self._recording, partial(block, arm), ())
            except RaisedInRegion as raised:
                message, kind, self._recording.builder.source = raised.args
                assert_all(is_avoided, message, kind)
                return None
            finally:
                state.assign(state.initial)

        with self._blaming(at):
            state = self._state(roots or [then, otherwise], dead)
            first = traced(then, ~truth)
            if first and (second := traced(otherwise, truth)):
                names = [*exits.NAMES, *state.names]
                code, result, *values = regions.join_arms(
                    self._recording, at, truth, names, first, second
                )
                self._require_watched()
                state.assign(values)
                codes = frozenset().union(*map(exits.possible, ends))
                return exits.from_values(code, result, codes, at)
        try:
            return then() if first else otherwise()
        except RaisedInRegion:
            if self._recording.scopes:
                raise
            raise TraceError("both arms of a branch raise") from None

    def _state(self, roots: Sequence[Any], dead: Sequence[CellType]) -> State:
        state = State(roots, dead, self._from_outside)
        self._require_watched(state.opaque)
        return state

    def _require_watched(self, opaque: str = "") -> None:
        if opaque := opaque or self._attempt.unwatched:
            raise TraceError(f"it can reach a {opaque}, whose changes cannot be seen")

    @contextmanager
    def _blaming(self, at: Location) -> Iterator[None]:
        try:
            yield
            if self._recording.refusal:
                raise self._recording.refusal
        except Exception as error:
            self._attempt.failed_at = self._attempt.failed_at or at
            # A handler of the user's would take it for an error of every run.
            self._recording.refusal = self._recording.refusal or error
            raise

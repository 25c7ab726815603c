"""What converted code calls. On ordinary values, each of these does what Python does."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import BuiltinFunctionType, CellType
from typing import Any, NoReturn

import numpy as np

from refimpl.errors import DATA_ERRORS, TraceError
from refimpl.frontends.numpy.complex_tracer import Complex
from refimpl.frontends.numpy.mixed import is_scalar
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.recording import (
    FROM_DATA,
    Location,
    NeedsValueError,
    Recording,
    user_line,
)
from refimpl.frontends.numpy.sizes import Size, prefer_value, present, require_at_most
from refimpl.frontends.numpy.tracer import LONG_LOOP, MAX_UNROLLED, Tracer, dispatch
from refimpl.frontends.python.flow import exits, regions, scalars, sequences
from refimpl.frontends.python.flow.attempts import Attempt
from refimpl.frontends.python.flow.exits import BREAK, CONTINUE, FINISHED, ONWARD, Flag
from refimpl.frontends.python.flow.forms import Fixed, Form, MaybeBound, generalised
from refimpl.frontends.python.flow.stacks import Stack, iterating
from refimpl.frontends.python.flow.state import Machinery, State, cells_of, contents
from refimpl.frontends.python.proxies import unwrapped
from refimpl.frontends.shared.assertions import assert_all
from refimpl.ir.dims import Dim
from refimpl.ir.trees import flatten
from refimpl.tensor import Tensor

Function = Callable[..., Any]
Cells = Mapping[str, CellType]

#: An innermost loop of no more steps than this is unrolled, so that its steps can be fused.
_SHORT_LOOP = 8
#: The steps of all loops in a trace, even those that touch no array. One may never end.
_MAX_STEPS = 100_000


class RaisedInRegion(BaseException):
    """The user's code has reached a `raise` in a region. Its arguments are those of a check."""


class Flow(Machinery):
    def __init__(
        self, recording: Recording, attempt: Attempt, from_outside: Collection[int]
    ) -> None:
        self._recording, self._attempt, self._from_outside = recording, attempt, from_outside
        self._steps = 0

    # ---- Expressions

    @staticmethod
    def bound(value: Any) -> Any:
        return value.checked() if type(value) is MaybeBound else value

    def callee(self, function: Any) -> Any:
        if function is sum or function is min or function is max:
            return partial(self._reduce, function)
        if function is np.ndarray:
            return self._new_array
        traced = scalars.for_traced_numbers(function)
        return traced or (
            partial(self._call, function) if self._attempt.traces_all_arrays else function
        )

    def _reduce(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and type(args[0]) in (Tracer, Complex, Stack):
            return self.fold((user_line(),), function, args[0], lambda item: item)
        return (scalars.for_traced_numbers(function) or function)(*args, **kwargs)

    def _new_array(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 2 or kwargs.keys() - {"shape", "dtype"}:
            return np.ndarray(*args, **kwargs)
        return dispatch(self._recording, np.empty, args, kwargs)

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A new real array is traced from the start, before anything else can refer to it."""
        result = function(*args, **kwargs)
        owner = function.__self__ if type(function) is BuiltinFunctionType else None
        if any(type(leaf) is np.ndarray for leaf in flatten((args, kwargs, owner))[0]):
            return result
        if type(result) in (list, tuple) and any(type(item) is np.ndarray for item in result):
            return type(result)(map(self._traced, result))
        return self._traced(result)

    def _traced(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.flags.writeable and value.dtype.kind in "biufc":
            return dispatch(self._recording, np.array, (value,), {})
        return value

    item = staticmethod(scalars.item_of)

    def iterable(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A call in the header of a `for`."""

        def plain() -> Any:
            return self.callee(function)(*map(sequences.in_python, args), **kwargs)

        make = sequences.MAKERS.get(id(unwrapped(function)))
        if make and (not kwargs or function is zip or function is enumerate):
            self._recording.builder.source = user_line()
            if (sequence := make(self._recording, *args, **kwargs)) is not None:
                return replace(sequence, original=plain)
        return plain()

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

    # ---- Branches

    def branch(
        self, at: Location, test: Any, then: Function, otherwise: Function, dead: Sequence[str] = ()
    ) -> Any:
        """An `if`, and its exit. The `dead` variables are not read after it."""
        truth = self.truth(test)
        if type(truth) is bool:
            return then() if truth else otherwise()
        prefer_value(truth)
        if at in self._attempt.in_python:
            cause = f"this branch cannot be compiled ({self._attempt.cause_at(at)})"
            self._recording.refuse(NeedsValueError(cause, truth.unknowns))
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
        arms, ends = [], list[Any]()

        def block(arm: Function, values: Sequence[Any]) -> list[Any]:
            ends.append(arm())
            return [*exits.as_values(ends[-1]), *state.values()]

        with self._blaming(at):
            state = self._state(roots or [then, otherwise], dead)
            for arm, is_avoided in (then, ~truth), (otherwise, truth):
                try:
                    arms.append(regions.trace_arm(self._recording, partial(block, arm), ()))
                except RaisedInRegion as raised:
                    message, kind, self._recording.builder.source = raised.args
                    assert_all(is_avoided, message, kind)
                    other = otherwise if arm is then else then
                    break
                finally:
                    state.assign(state.initial)
            else:
                code, returned, *values = regions.join_arms(self._recording, at, truth, *arms)
                self._require_watched()
                state.assign(values)
                return exits.from_values(
                    code, returned, frozenset().union(*map(exits.possible, ends)), at
                )
        try:
            return other()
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

    # ---- Loops

    def each(
        self,
        at: Location,
        iterable: Any,
        body: Function,
        facts: Mapping[str, Any],
        orelse: Function | None = None,
    ) -> Any:
        """A `for`, and its exit. `facts` are what `converting.py` found out about its variables."""
        sequence = sequences.sequence_of(self._recording, iterable)
        if sequence is None:
            exit = self._unroll(
                at,
                (partial(body, item) for item in iterable),
                type(iterable) is list or iterable.__class__ in (list, dict),
                facts,
                body,
            )
        else:
            with iterating(sequence.sources):
                exit = self._repeat(at, sequence, body, facts)
        return self._finish(exit, orelse, ONWARD, facts)

    def repeat(
        self, at: Location, step: Function, facts: Mapping[str, Any], orelse: Function | None = None
    ) -> Any:
        """A `while`, and its exit. A step starts with the test."""
        return self._finish(self._repeat(at, None, step, facts), orelse, FINISHED, facts)

    def _finish(
        self, exit: Any, orelse: Function | None, ended: int, facts: Mapping[str, Any]
    ) -> Any:
        if orelse is None:
            return exits.handled(exits.handled(exit, ended), BREAK)
        # A `break` in the `else` belongs to an outer loop, so this loop's is set aside first.
        if ended == ONWARD:
            exit = exits.renamed(exit, ONWARD, FINISHED)
        dead = [cell for name, cell in cells_of(orelse).items() if name in facts["dead_after"]]
        return self._after(exits.handled(exit, BREAK), orelse, dead, FINISHED)

    def _unroll(
        self,
        at: Location,
        steps: Iterator[Function],
        is_finite: bool,
        facts: Mapping[str, Any],
        body: Function,
    ) -> Any:
        """Runs the steps one by one, until one is sure to have left the loop."""
        recording, exit, unrolled = self._recording, None, 0
        cells = cells_of(body)
        dead = [cells[name] for name in facts["dead"]]
        for step in steps:
            if recording.refusal:  # or a loop that retries after any error would never end
                raise recording.refusal
            before, self._steps = recording.steps, self._steps + 1
            exit = exits.handled(self._after(exit, step, dead), CONTINUE)
            if ONWARD not in exits.possible(exit):
                break
            unrolled += recording.steps > before
            is_long = unrolled > MAX_UNROLLED or self._steps > _MAX_STEPS
            if (is_long and recording.has_python) or (type(exit) is Flag and not is_finite):
                self._refuse_loop(at, frozenset([exit.origin] if type(exit) is Flag else []))
        return exit

    def _refuse_loop(self, at: Location, unknowns: Any) -> NoReturn:
        cause = self._attempt.in_python.get(at)
        text = f"this loop cannot be compiled ({cause})" if cause else LONG_LOOP
        self._recording.refuse(NeedsValueError(text, unknowns))

    def _repeat(
        self,
        at: Location,
        sequence: sequences.Sequence | None,
        body: Function,
        facts: Mapping[str, Any],
    ) -> Any:
        recording, count = self._recording, None if sequence is None else sequence.length

        def step(index: Any) -> Any:
            return body if sequence is None else partial(body, sequence.item(index))

        def unrolled(indices: Iterator[int], is_finite: bool = True) -> Any:
            return self._unroll(at, map(step, indices), is_finite, facts, body)

        is_short = isinstance(count, int) and count <= (_SHORT_LOOP if facts["is_simple"] else 1)
        if facts["appends"] and self._attempt.keeps_short_loops and count != 0:
            is_short = False
        if (
            is_short
            or at in self._attempt.in_python
            or (sequence is not None and not sequence.is_countable)
        ):
            if count is None:
                return unrolled(itertools.count(), is_finite=False)
            if not isinstance(count, int):
                self._refuse_loop(at, present(recording, count).unknowns)
            return unrolled(iter(range(count)))

        roots, done, exit = [body, sequence and sequence.sources], 0, None
        with self._blaming(at):
            if at in self._attempt.peeled:
                if count is not None:
                    require_at_most(
                        recording,
                        1,
                        count,
                        "a loop that had to take a step takes none",
                        "RuntimeError",
                    )
                exit, done = unrolled(iter([0])), 1
            elif (count is None or isinstance(count, int)) and not State(
                roots, (), self._from_outside
            ).has_arrays:
                # While it only computes with Python's values, Python runs it.
                before = recording.steps
                while recording.steps == before and exit is None and done != count:
                    exit, done = unrolled(iter([done])), done + 1
            if ONWARD not in exits.possible(exit) or done == count:
                return exit
            return self._roll(
                at,
                None if count is None else count - done,
                lambda index: step(None if index is None else index + done)(),
                exit,
                roots,
                facts,
            )

    def _roll(
        self,
        at: Location,
        count: Dim | None,
        step: Function,
        start: Any,
        roots: list[Any],
        facts: Mapping[str, Any],
    ) -> Any:
        recording, cells, codes = self._recording, cells_of(roots[0]), set(exits.possible(start))
        stacks = dict(self._stacks(at, count, cells, facts["appends"]))
        state = self._state(roots, [cells[name] for name in facts["dead"]])

        def block(index: Dim | None, values: Sequence[Any]) -> list[Any]:
            state.assign(values[2:])
            for stack in stacks.values():
                stack.appended = 0
            try:
                exit = exits.handled(step(index), CONTINUE)
            except RaisedInRegion:
                raise TraceError("each step of the loop raises") from None
            self._require_watched()
            codes.update(exits.possible(exit))
            return [*exits.as_values(exit), *state.values()]

        # Guessing that each scalar which the loop assigns does change saves a pass.
        assigned = {id(cells[name]) for name in facts["assigned"]}
        forms: list[Form] = [Fixed(value) for value in (*exits.as_values(start), *state.initial)]
        for position, (owner, _) in enumerate(state.places, 2):
            if id(owner) in assigned and is_scalar(contents(owner)):
                forms[position] = generalised(forms[position])
        if type(start) is Flag:
            forms[:2] = map(generalised, forms[:2])
        loop = regions.Loop(recording, at, count, block)
        code, returned, *values = loop.trace([*exits.as_values(start), *state.initial], forms)
        state.assign(values)
        for name, stack in stacks.items():
            # A condition that is known while tracing may skip some of the appends in the source.
            stack.close(is_full=codes == {ONWARD} and stack.appended == facts["appends"][name])
        if count is None and codes != {ONWARD}:
            codes.remove(ONWARD)
        return exits.from_values(code, returned, frozenset(codes), at)

    def _stacks(
        self, at: Location, count: Dim | None, cells: Cells, appends: Mapping[str, int | None]
    ) -> Iterator[tuple[str, Stack]]:
        """The lists that this loop is the outermost to append to, each with room for that."""
        for name in sorted(appends.keys() & cells.keys()):
            cell, per_step = cells[name], appends[name]
            # Only the cell and this call refer to the list, so nothing can tell if it is replaced.
            if type(contents(cell)) is list and sys.getrefcount(cell.cell_contents) == 2:
                cell.cell_contents = Stack(self._recording, at, cell.cell_contents)
            if type(stack := contents(cell)) is Stack and not stack.is_open:
                if count is None or per_step is None or self._attempt.has_run_out:
                    stack.open(0, spare=self._attempt.room)
                else:
                    stack.open(count * per_step)
                yield name, stack

    # ---- Comprehensions

    def collect(
        self, at: Location, iterable: Any, element: Function, keeps: Function | None = None
    ) -> Any:
        """`[element(item) for item in iterable if keeps(item)]`."""
        items: Any = []

        def body(item: Any) -> None:
            self._if_kept(at, keeps, item, lambda: items.append(element(item)))

        facts = {**_NO_FACTS, "appends": {"items": 1}}
        self.each(at, iterable, body, facts)
        return items

    def fold(
        self,
        at: Location,
        function: Any,
        iterable: Any,
        element: Function,
        keeps: Function | None = None,
    ) -> Any:
        """`function(element(item) for item in iterable if keeps(item))`."""
        sequence = sequences.sequence_of(self._recording, iterable)
        if sequence is not None and (function is any or function is all):
            return self._search(at, sequence, element, keeps, function is any)
        if keeps and sequence is not None and (function is min or function is max):
            return self.callee(function)(self.collect(at, sequence, element, keeps))
        if sequence is None or not any(function is known for known in (sum, min, max)):
            items = sequences.in_python(iterable)
            return self.callee(function)(
                element(item) for item in items if not keeps or keeps(item)
            )
        combine: Any = operator.add if function is sum else scalars.for_traced_numbers(function)
        total: Any = 0
        if function is not sum:
            require_at_most(
                self._recording, 1, sequence.length, "the sequence is empty", "ValueError"
            )
            whole, total = sequence, element(sequence.item(0))
            sequence = replace(whole, length=whole.length - 1, item=lambda at: whole.item(at + 1))

        def body(item: Any) -> None:
            def add() -> None:
                nonlocal total
                total = combine(total, element(item))

            self._if_kept(at, keeps, item, add)

        self.each(at, sequence, body, {**_NO_FACTS, "assigned": ["total"]})
        return total

    def _search(
        self, at: Location, sequence: Any, element: Function, keeps: Function | None, wanted: bool
    ) -> Any:
        """`any` stops at the first true element, and `all` at the first false one."""
        result = not wanted

        def body(item: Any) -> Any:
            def stop() -> int:
                nonlocal result
                result = wanted
                return BREAK

            def test() -> Any:
                arms = (stop, _nothing) if wanted else (_nothing, stop)
                return self.branch(at, element(item), *arms)

            return self._if_kept(at, keeps, item, test)

        self.each(at, sequence, body, {**_NO_FACTS, "is_simple": False})
        return result

    def _if_kept(self, at: Location, keeps: Function | None, item: Any, then: Function) -> Any:
        return self.branch(at, keeps(item), then, _nothing) if keeps else then()


def _nothing() -> None:
    return None


_NO_FACTS = {"dead": (), "assigned": (), "appends": {}, "is_simple": True}

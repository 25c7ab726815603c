"""What a converted `for` or `while` calls. It unrolls the loop, or has `regions.py` trace it."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CellType
from typing import Any, NoReturn

from refimpl.errors import TraceError
from refimpl.frontends.numpy.mixed import is_scalar
from refimpl.frontends.numpy.recording import (
    Location,
    NeedsValueError,
)
from refimpl.frontends.numpy.sizes import present, require_at_most
from refimpl.frontends.numpy.tracer import LONG_LOOP, MAX_UNROLLED
from refimpl.frontends.python.flow import exits, regions, sequences
from refimpl.frontends.python.flow.attempts import GivenUpError
from refimpl.frontends.python.flow.branches import Branches, Function, RaisedInRegion
from refimpl.frontends.python.flow.exits import BREAK, CONTINUE, FINISHED, ONWARD, Flag
from refimpl.frontends.python.flow.forms import Fixed, Form, generalised
from refimpl.frontends.python.flow.stacks import Stack, iterating
from refimpl.frontends.python.flow.state import State, cells_of, contents
from refimpl.ir.dims import Dim, Expr

#: An innermost loop of no more steps than this is unrolled, so that its steps can be fused.
_SHORT_LOOP = 8
#: The steps of all loops in a trace, even those that touch no array. One may never end.
_MAX_STEPS = 100_000
#: A nest of loops that could not be compiled is unrolled into at most so many copies of its body.
_MAX_COPIES = 256


@dataclass(frozen=True)
class Facts:
    """What `converting.py` has found out about a loop and its variables."""

    #: The variables that are not read after a step, or after the `else`, and those that it sets.
    dead: Collection[str] = ()
    dead_after: Collection[str] = ()
    assigned: Collection[str] = ()
    #: How often a step may append to each list. None if an inner loop does.
    appends: Mapping[str, int | None] = field(default_factory=dict)
    #: Whether it has no `break`, no `return` and no inner loop.
    is_simple: bool = True


@dataclass(frozen=True)
class _Loop:
    at: Location
    body: Function
    facts: Facts
    #: None for a `while`, and for a `for` over something that only Python can go through.
    sequence: sequences.Sequence | None = None

    @property
    def count(self) -> Dim | None:
        return self.sequence.length if self.sequence else None

    @property
    def roots(self) -> list[Any]:
        """What leads to all that a step can change."""
        return [self.body, self.sequence and self.sequence.sources]

    def step(self, index: Any) -> Function:
        return partial(self.body, self.sequence.item(index)) if self.sequence else self.body

    def cells(self, names: Iterable[str]) -> list[CellType]:
        return list(map(cells_of(self.body).__getitem__, names))


class Loops(Branches):
    facts = Facts
    #: How often the loops that are open, and could not be compiled, repeat the code being traced.
    _copies = 1

    def each(
        self,
        at: Location,
        iterable: Any,
        body: Function,
        facts: Facts,
        orelse: Function | None = None,
    ) -> Any:
        """A `for`, and its exit."""
        loop = _Loop(at, body, facts, sequences.sequence_of(self._recording, iterable))
        if loop.sequence is None:
            is_finite = type(iterable) is list or iterable.__class__ in (list, dict)
            exit = self._unroll(loop, (partial(body, item) for item in iterable), is_finite)
        else:
            with iterating(loop.sequence.sources):
                exit = self._run(loop)
        return self._finish(exit, orelse, ONWARD, facts)

    def repeat(
        self, at: Location, step: Function, facts: Facts, orelse: Function | None = None
    ) -> Any:
        """A `while`, and its exit. A step starts with the test."""
        return self._finish(self._run(_Loop(at, step, facts)), orelse, FINISHED, facts)

    def _finish(self, exit: Any, orelse: Function | None, ended: int, facts: Facts) -> Any:
        if orelse is None:
            return exits.handled(exits.handled(exit, ended), BREAK)
        # A `break` in the `else` belongs to an outer loop, so this loop's is set aside first.
        if ended == ONWARD:
            exit = exits.renamed(exit, ONWARD, FINISHED)
        dead = [cell for name, cell in cells_of(orelse).items() if name in facts.dead_after]
        return self._after(exits.handled(exit, BREAK), orelse, dead, FINISHED)

    def _run(self, loop: _Loop) -> Any:
        count = loop.count
        if not self._must_unroll(loop):
            with self._blaming(loop.at):
                exit, done = self._peel(loop)
                is_over = ONWARD not in exits.possible(exit) or done == count
                return exit if is_over else self._roll(loop, exit, done)
        if isinstance(count, Expr):
            self._refuse_loop(loop.at, present(self._recording, count).unknowns)
        indices = itertools.count() if count is None else range(count)
        outer = self._copies
        if count and loop.at in self._attempt.in_python and not self._recording.is_strict:
            self._copies *= min(count, MAX_UNROLLED)
        try:
            return self._unroll(loop, map(loop.step, indices), is_finite=count is not None)
        finally:
            self._copies = outer

    def _must_unroll(self, loop: _Loop) -> bool:
        longest = _SHORT_LOOP if loop.facts.is_simple else 1
        if loop.facts.appends and self._attempt.keeps_short_loops:
            longest = 0
        is_short = isinstance(loop.count, int) and loop.count <= longest
        is_of_objects = loop.sequence is not None and not loop.sequence.is_countable
        return is_short or is_of_objects or loop.at in self._attempt.in_python

    def _unroll(self, loop: _Loop, steps: Iterable[Function], is_finite: bool = True) -> Any:
        """Runs the steps one by one, until one is sure to have left the loop."""
        recording, exit, unrolled, dead = self._recording, None, 0, loop.cells(loop.facts.dead)
        for step in steps:
            if recording.refusal:  # or a loop that retries after any error would never end
                raise recording.refusal
            before, self._steps = recording.steps, self._steps + 1
            exit = exits.handled(self._after(exit, step, dead), CONTINUE)
            if ONWARD not in exits.possible(exit):
                break
            unrolled += recording.steps > before
            most = MAX_UNROLLED if self._copies <= _MAX_COPIES else 0
            is_long = unrolled > most or self._steps > _MAX_STEPS
            if (is_long and recording.has_python) or (type(exit) is Flag and not is_finite):
                self._refuse_loop(loop.at, frozenset([exit.origin] if type(exit) is Flag else []))
        return exit

    def _refuse_loop(self, at: Location, unknowns: Any) -> NoReturn:
        if cause := self._attempt.in_python.get(at):
            self._recording.refuse(GivenUpError("loop", cause, unknowns))
        self._recording.refuse(NeedsValueError(LONG_LOOP, unknowns))

    def _peel(self, loop: _Loop) -> tuple[Any, int]:
        """Runs the steps that come before the region. Gives their exit, and their number."""
        recording, count, exit, done = self._recording, loop.count, None, 0
        if loop.at in self._attempt.peeled:
            if count is not None:
                cause = "a loop that had to take a step takes none"
                require_at_most(recording, 1, count, cause, "RuntimeError")
            return self._unroll(loop, [loop.step(0)]), 1
        if not isinstance(count, Expr) and not State(loop.roots, (), self._from_outside).has_arrays:
            # While it only computes with Python's values, Python runs it.
            before = recording.steps
            while recording.steps == before and exit is None and done != count:
                exit, done = self._unroll(loop, [loop.step(done)]), done + 1
        return exit, done

    def _roll(self, loop: _Loop, start: Any, done: int) -> Any:
        """The region for the steps after the first `done`, whose exit was `start`."""
        count, codes = None if loop.count is None else loop.count - done, set(exits.possible(start))
        stacks = dict(self._stacks(loop, count))
        state = self._state(loop.roots, loop.cells(loop.facts.dead))

        def block(index: Dim | None, given: Sequence[Any]) -> list[Any]:
            _, _, *values = given
            state.assign(values)
            for stack in stacks.values():
                stack.appended = 0
            try:
                exit = exits.handled(loop.step(None if index is None else index + done)(), CONTINUE)
            except RaisedInRegion:
                raise TraceError("each step of the loop raises") from None
            self._require_watched()
            codes.update(exits.possible(exit))
            return [*exits.as_values(exit), *state.values()]

        forms: list[Form] = list(map(Fixed, exits.as_values(start)))
        forms = list(map(generalised, forms)) if type(start) is Flag else forms
        # Guessing that each scalar which the loop assigns does change saves a pass.
        assigned = set(map(id, loop.cells(loop.facts.assigned)))
        for (owner, _), value in zip(state.places, state.initial, strict=True):
            changes = id(owner) in assigned and is_scalar(value)
            forms.append(generalised(Fixed(value)) if changes else Fixed(value))
        region = regions.Loop(self._recording, loop.at, count, block, [*exits.NAMES, *state.names])
        code, result, *values = region.trace([*exits.as_values(start), *state.initial], forms)
        state.assign(values)
        for name, stack in stacks.items():
            # A condition that is known while tracing may skip some of the appends in the source.
            stack.close(is_full=codes == {ONWARD} and stack.appended == loop.facts.appends[name])
        if count is None and codes != {ONWARD}:
            codes.remove(ONWARD)
        return exits.from_values(code, result, frozenset(codes), loop.at)

    def _stacks(self, loop: _Loop, count: Dim | None) -> Iterator[tuple[str, Stack]]:
        """The lists that this loop is the outermost to append to, each with room for that."""
        cells, appends = cells_of(loop.body), loop.facts.appends
        for name in sorted(appends.keys() & cells.keys()):
            cell, per_step = cells[name], appends[name]
            # Only the cell and this call refer to the list, so nothing can tell if it is replaced.
            if type(contents(cell)) is list and sys.getrefcount(cell.cell_contents) == 2:
                cell.cell_contents = Stack(self._recording, loop.at, cell.cell_contents)
            if type(stack := contents(cell)) is Stack and not stack.is_open:
                if count is None or per_step is None or self._attempt.has_run_out:
                    stack.open(0, spare=self._attempt.room)
                else:
                    stack.open(count * per_step)
                yield name, stack

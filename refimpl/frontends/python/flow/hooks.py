"""What converted code calls. On ordinary values, each of these does what Python does."""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import partial
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from refimpl.frontends.numpy.complex_tracer import Complex
from refimpl.frontends.numpy.recording import (
    Location,
    user_line,
)
from refimpl.frontends.numpy.sizes import require_at_most
from refimpl.frontends.numpy.tracer import Tracer, dispatch
from refimpl.frontends.python.flow import scalars, sequences
from refimpl.frontends.python.flow.branches import Function
from refimpl.frontends.python.flow.exits import BREAK
from refimpl.frontends.python.flow.forms import MaybeBound
from refimpl.frontends.python.flow.loops import Facts, Loops
from refimpl.frontends.python.flow.stacks import Stack
from refimpl.frontends.python.from_numba import plain_callable
from refimpl.frontends.python.proxies import unwrapped
from refimpl.ir.trees import flatten


class Flow(Loops):
    """It adds the hooks of calls, variables and comprehensions to those of branches and loops."""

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

        callee = plain_callable(unwrapped(function))
        make = sequences.MAKERS.get(id(callee))
        if make and (not kwargs or function is zip or function is enumerate):
            self._recording.builder.source = user_line()
            if (sequence := make(self._recording, *args, **kwargs)) is not None:
                return replace(sequence, original=plain, is_iterator=callee is not range)
        return plain()

    def flat(self, owner: Any) -> Any:
        """`owner.flat` in the header of a `for`, where nothing else can move the iterator on."""
        return sequences.elements(self._recording, owner) or owner.flat

    def collect(
        self, at: Location, iterable: Any, element: Function, keeps: Function | None = None
    ) -> Any:
        """`[element(item) for item in iterable if keeps(item)]`."""
        items: Any = []

        def body(item: Any) -> None:
            self._if_kept(at, keeps, item, lambda: items.append(element(item)))

        self.each(at, iterable, body, Facts(appends={"items": 1}))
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

        self.each(at, sequence, body, Facts(assigned=["total"]))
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

        self.each(at, sequence, body, Facts(is_simple=False))
        return result

    def _if_kept(self, at: Location, keeps: Function | None, item: Any, then: Function) -> Any:
        return self.branch(at, keeps(item), then, _nothing) if keeps else then()


def _nothing() -> None:
    return None

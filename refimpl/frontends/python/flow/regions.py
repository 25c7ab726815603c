"""Tracing a branch or a loop into regions. This is SSA construction, by abstract interpretation.

What a region may change is Python's variables, and the storages of arrays. Each one that does
change becomes a result of the region, and in a loop a parameter too: a phi, in all but name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refimpl.errors import TraceError
from refimpl.frontends.numpy.memory import PATH_DEPENDENT, Storage
from refimpl.frontends.numpy.recording import (
    Location,
    NeedsPeelingError,
    Recording,
    Scope,
    user_line,
)
from refimpl.frontends.numpy.sizes import note_unknowns
from refimpl.frontends.numpy.tracer import Call
from refimpl.frontends.python.flow.aliases import Aliases
from refimpl.frontends.python.flow.forms import Fixed, Form, Scalar, join, narrowed
from refimpl.frontends.python.layouts import laid_out_alike
from refimpl.frontends.shared.data_sizes import bind_sizes
from refimpl.ir.dims import Dim, symbols_in
from refimpl.ir.graph import MAX_REGION_DEPTH, Node, Value
from refimpl.ir.types import INT64, TensorType
from refimpl.ops.control import If, While
from refimpl.passes.regions import OpenRegion, close_regions
from refimpl.tensor import Tensor

#: Runs a block from the given values of the variables, and gives their values after it.
Block = Callable[[Sequence[Any]], list[Any]]


@dataclass
class Traced:
    """A block, once it has run."""

    nodes: list[Node]
    scope: Scope
    values: list[Any] = field(default_factory=list)
    #: The last contents of each outer storage that it touched.
    last: dict[Storage, Tensor] = field(default_factory=dict)

    @property
    def written(self) -> list[Storage]:
        return [own for own, last in self.last.items() if last is not self.scope.storages[own][1]]


@contextmanager
def _region(recording: Recording, is_loop: bool, earlier: Traced | None = None) -> Iterator[Traced]:
    """Nodes go aside, and storages get their contents back at the end. It may resume `earlier`."""
    builder, ranges = recording.builder, recording.ranges
    if builder.depth >= MAX_REGION_DEPTH // 2:
        raise TraceError(f"branches and loops nest over {MAX_REGION_DEPTH // 2} deep")
    recording.scopes.append(scope := Scope(is_loop, builder.nodes))
    try:
        with builder.aside(earlier.nodes if earlier else ()) as nodes:
            if earlier:
                for storage in earlier.written:
                    storage.replace(earlier.last[storage])
            yield (traced := Traced(nodes, scope))
    finally:
        last = {storage: storage.leave(scope) for storage in scope.storages}
        recording.scopes.pop()
        recording.ranges = ranges
    traced.last = last


def trace_arm(recording: Recording, block: Block, values: Sequence[Any]) -> Traced:
    with _region(recording, is_loop=False) as arm:
        arm.values = block(values)
    return arm


def join_arms(
    recording: Recording, at: Location, truth: Tensor, names: Sequence[str], *arms: Traced
) -> list[Any]:
    """Adds the `if`, and gives the values of the variables after it."""
    source = user_line()
    variables = zip(*(arm.values for arm in arms), names, strict=True)
    forms = [join(Fixed(a), Fixed(b), name) for a, b, name in variables]
    written = list(dict.fromkeys(storage for arm in arms for storage in arm.written))
    aliases, regions = Aliases(recording, at, forms), []
    for arm in arms:
        aliases.learn(arm.values)
    for arm in arms:
        with _region(recording, is_loop=False, earlier=arm) as resumed:
            results = [*_packed(recording, forms, arm.values), *aliases.identities(arm.values)]
            results += [storage.contents for storage in written]
        regions.append(OpenRegion([], resumed.nodes, [x.value for x in results]))
    graphs, captured = close_regions(*regions, producers=recording.builder.producers)
    outputs = _emit(recording, source, If(*graphs), [truth.value, *captured])
    values = _unpacked(recording, forms, outputs)
    aliases.apply(values, outputs)
    _inherit_layouts(forms, values, *(arm.values for arm in arms))
    for storage in written:
        storage.replace(next(outputs))
    return values


class Loop:
    """`step(counter, values)` is one step. The first value says whether to stop: 0 is to go on."""

    def __init__(
        self,
        recording: Recording,
        at: Location,
        count: Dim | None,
        step: Callable[[Dim | None, Sequence[Any]], list[Any]],
        names: Sequence[str],
    ) -> None:
        self.recording, self.at, self.count, self.step = recording, at, count, step
        self._names = names

    def trace(self, start: Sequence[Any], forms: list[Form]) -> list[Any]:
        """Adds the `while`, and gives the values of the variables after it.

        The body is traced until what it leaves fits what it was given: a fixed point.
        """
        recording, source = self.recording, user_line()
        spoilt, learnt = len(recording.spoilt), list[Sequence[Any]]()
        while True:
            forms = [self._carried_here(form) for form in forms]
            aliases = Aliases(recording, self.at, forms, only_outer=True)
            for values in start, *learnt:
                aliases.learn(values)
            with _region(recording, is_loop=True) as body:
                parameters, given = self._enter(forms, aliases)
                _inherit_layouts(forms, given, start)
                body.values = self.step(self._counter, given)
                wider = self._widened(forms, body.values)
                if is_settled := wider == forms and not aliases.learn(body.values):
                    counter = [parameters[0] + 1] if self.count is not None else []
                    results = [*counter, *_packed(recording, forms, body.values)]
                    results += aliases.identities(body.values)
            if is_settled:
                break
            forms, learnt = wider, [*learnt, body.values] if wider == forms else []
            for storage in recording.spoilt[spoilt:]:
                storage.stale = False
            del recording.spoilt[spoilt:]

        # Whatever the loop has spoilt was still whole when it started.
        newly_stale = [storage for storage in recording.spoilt[spoilt:] if storage.stale]
        for storage in newly_stale:
            storage.stale = False
        first = [recording.constant(np.int64(0))] * (self.count is not None)
        first += [*_packed(recording, forms, start), *aliases.identities(start)]
        outputs = self._add_node(source, body, first, parameters, results, forms[0])
        if self.count is not None:
            next(outputs)
        values = _unpacked(recording, wider, outputs)
        aliases.apply(values, outputs)
        _inherit_layouts(wider, values, start, body.values)
        for storage in body.written:
            storage.replace(next(outputs))
        is_swap = aliases.is_permutation(given, body.values)
        for storage in newly_stale:
            if storage in body.last or (storage.is_argument and not is_swap):
                cause = storage.uncertain_write if storage.is_argument else PATH_DEPENDENT
                raise NeedsPeelingError(cause, self.at)
            if storage.is_argument:
                storage.replace(aliases.contents_of(storage, values))
            else:
                storage.stale = True
        has_steps = self.count is None or recording.ranges.proves(self.count - 1)
        return (
            list(map(narrowed, values, body.values))
            if has_steps and type(start[0]) is int
            else values
        )

    def _carried_here(self, form: Form) -> Form:
        """If the value of a number is needed after all, this loop is the one to unroll."""
        if not isinstance(form, Scalar):
            return form
        return Scalar(replace(form.known, unknowns=form.known.unknowns | {self.at}))

    def _enter(self, forms: Sequence[Form], aliases: Aliases) -> tuple[list[Tensor], list[Any]]:
        recording, scalar = self.recording, TensorType(INT64, ())
        types = [scalar] * (self.count is not None)
        types += [*(own for form in forms for own in form.types), *[scalar] * len(aliases.tagged)]
        parameters = [Tensor(recording.builder, Value(own)) for own in types]
        tensors, self._counter = iter(parameters), None
        if self.count is not None:
            (self._counter,) = bind_sizes([next(tensors)], "step")
            recording.ranges = recording.ranges.in_loop(symbols_in(self._counter)[0], self.count)
            note_unknowns(recording, self._counter, frozenset([self.at]))
        values = _unpacked(recording, forms, tensors)
        aliases.apply(values, tensors)
        return parameters, values

    def _widened(self, forms: Sequence[Form], values: Sequence[Any]) -> list[Form]:
        try:
            variables = zip(forms, values, self._names, strict=True)
            return [join(form, Fixed(value), name) for form, value, name in variables]
        except TraceError as error:
            if type(error) is not TraceError:
                raise
            raise NeedsPeelingError(str(error), self.at) from None

    def _add_node(
        self,
        source: str,
        body: Traced,
        first: list[Tensor],
        parameters: list[Tensor],
        results: list[Tensor],
        stop: Form,
    ) -> Iterator[Tensor]:
        """A storage that the body only reads needs no parameter: it is captured."""
        recording, written, storages = self.recording, body.written, body.scope.storages
        same = {
            inner.value: outer.value
            for own, (outer, inner) in storages.items()
            if own not in written
        }
        nodes = [
            replace(node, inputs=tuple(same.get(x, x) for x in node.inputs)) for node in body.nodes
        ]
        inputs = [x.value for x in (*parameters, *(storages[own][1] for own in written))]
        outputs = [
            same.get(x.value, x.value) for x in (*results, *map(body.last.get, written)) if x
        ]
        recording.builder.source = source
        with recording.builder.aside() as test:
            tensors, truths = iter(parameters), []
            if self.count is not None:
                truths.append(next(tensors) < self.count)
            if stop.types:
                truths.append(next(tensors).equals(0))
            goes_on = (
                truths[0] & truths[1]
                if truths[1:]
                else truths[0]
                if truths
                else recording.constant(np.True_)
            )
        regions = OpenRegion(inputs, test, [goes_on.value]), OpenRegion(inputs, nodes, outputs)
        graphs, captured = close_regions(*regions, producers=recording.builder.producers)
        operands = [x.value for x in (*first, *(storages[own][0] for own in written))]
        return _emit(recording, source, While(*graphs), operands + captured)


def _inherit_layouts(forms: Sequence[Form], values: Sequence[Any], *paths: Sequence[Any]) -> None:
    """NumPy's layout of these arrays is known if each has the same one on all of the paths."""

    def arrays(values: Sequence[Any]) -> list[Any]:
        return [x for form, value in zip(forms, values, strict=True) for x in form.arrays(value)]

    for position, array in enumerate(arrays(values)):
        if array is not None:
            array.made_by = Call(laid_out_alike, tuple(map(arrays, paths)), {}, position, None)


def _packed(recording: Recording, forms: Sequence[Form], values: Sequence[Any]) -> list[Tensor]:
    return [
        x for form, value in zip(forms, values, strict=True) for x in form.pack(recording, value)
    ]


def _unpacked(recording: Recording, forms: Sequence[Form], tensors: Iterator[Tensor]) -> list[Any]:
    return [form.unpack(recording, tensors) for form in forms]


def _emit(
    recording: Recording, source: str, op: If | While, operands: list[Value]
) -> Iterator[Tensor]:
    builder = recording.builder
    builder.source = source
    return (Tensor(builder, value) for value in builder.emit_many(op, operands))

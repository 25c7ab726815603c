"""A compiled graph, and what it does at each call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from fastpath.compile_scope import compile_scope
from fastpath.listing import listing
from fastpath.runtime import layout
from fastpath.runtime.dispatch_cache import NativeDispatchCache
from fastpath.runtime.image import Image
from fastpath.runtime.machine import Machine
from refimpl.debugging.stepping import Stepper
from refimpl.errors import InputError, SizeError
from refimpl.interpreter.arguments import (
    as_array,
    bind_sizes,
    by_position,
    has_fixed_sizes,
    require_writable,
)
from refimpl.interpreter.executor import Commit, Executor, merge_named
from refimpl.ir.graph import Graph, Value
from refimpl.ir.op import Check
from refimpl.ir.trees import map_leaves
from refimpl.ir.types import FLOAT64, Array, Sizes, TensorType
from refimpl.locks import cached_property
from refimpl.loops.kernel import Kernel

if TYPE_CHECKING:  # a program from the cache does without the compiler
    from fastpath.linker.linking import Linkage
    from fastpath.plan.planning import Plan

_REMEMBERED_SIZES = 512
#: (arguments, error) to the results of a call whose sizes the graph refuses. It may raise `error`.
Fallback = Callable[..., Any]


class Program(Executor):
    """A compiled graph. It is called as `refimpl.Interpreter` is, from any number of threads.

    `fastpath.compile` makes one. What only truefold needs of it is in the functions below.
    """

    def __init__(self, image: Image, threads: int, link: Callable[[], Linkage]) -> None:
        """A call needs only the image. `link` is asked for the plan when something else does."""
        super().__init__(image.interface)
        self._image, self._link, self._machine = image, link, Machine(image, threads)
        self.threads = threads
        self._function = lru_cache(_REMEMBERED_SIZES)(self._machine.function)
        self._function_in_place = lru_cache(_REMEMBERED_SIZES)(self._machine.function_in_place)
        self._sizes_for: dict[tuple[Any, ...], Sizes] = {}
        self._dispatch_cache = NativeDispatchCache()
        self._shaped = _shaper(image.interface)
        self._fallback: Fallback | None = None
        self._source: Callable[[], Graph] | None = None

    def __repr__(self) -> str:
        launches = np.count_nonzero(self._image.bytecode[:, layout.OPCODE] == layout.RUN)
        counts = f"{launches} launch(es) on {self.threads} thread(s)"
        return f"<Program of {counts}: {self._image.summary}>"

    def __call__(self, /, *arrays: Any, inputs: Any = None, **named: Any) -> Any:
        """Run the graph. `inputs` is a dict for names that cannot be keywords."""
        if named or inputs is not None:
            named = merge_named(inputs, named)
            if len(arrays) + len(named) > len(self._interface.parameters):
                return super().__call__(*arrays, inputs=named)  # which may override a default
            arrays = tuple(by_position(self._interface, arrays, named))
        try:
            if function := self._dispatch_cache.find(arrays):
                return function(*arrays)
            result = super().__call__(*arrays)
        except InputError as error:
            if not (self._fallback and _is_for_another_graph(self._interface, arrays, error)):
                raise
            failure = error
        else:
            self._dispatch_cache.add(arrays, unchecked_call(self, arrays))
            return result
        result = (fallback := self._fallback)(arrays, failure)
        if all(map(_is_plain, self._interface.parameters, arrays)):
            self._dispatch_cache.add(arrays, lambda *like: fallback(like))
        return result

    @cached_property
    def _linkage(self) -> Linkage:
        return self._link()

    @property
    def _plan(self) -> Plan:
        return self._linkage.plan

    @property
    def graph(self) -> Graph:
        return self._plan.typed

    @property
    def kernels(self) -> list[Kernel]:
        """The fused kernel of each launch."""
        return [launch.kernel for launch in self._plan.launches]

    @property
    def code(self) -> str:
        """The text of each kernel as it was compiled: its loop IR, after the schedule."""
        return listing(self._plan, [source.text for source in self._linkage.sources])

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from refimpl.pictures.picture import draw

        return draw(self)._repr_mimebundle_()

    def arena_bytes(self, sizes: Mapping[str, int] | None = None, /, **named: int) -> int:
        """The working memory of one call with these sizes, less inputs, results and weights.

        It leaves out the values whose sizes depend on data.
        """
        given, names = (
            {**(sizes or {}), **named},
            [symbol.name for symbol in self._interface.symbols],
        )
        if given.keys() != set(names):
            raise InputError(f"the sizes are {names}, not {list(given)}")
        return self._machine.measured(tuple(given[name] for name in names)).bytes_needed

    def _size_checks(self) -> list[Check]:
        """From the image, since a program from the cache would have to plan its graph again."""
        return [node.op for node in self._image.checks.values() if isinstance(node.op, Check)]

    def _with_defaults(self) -> Graph:
        return self._source() if self._source else self._interface

    def _bind(self, arguments: Sequence[Any]) -> tuple[list[Array], Sizes]:
        """Arrays of types that have been seen before need no second check."""
        types = tuple(
            [
                (argument.dtype, argument.shape)
                for argument in arguments
                if type(argument) is np.ndarray
            ]
        )
        if len(types) == len(arguments) and (sizes := self._sizes_for.get(types)) is not None:
            return list(arguments), sizes
        arrays, sizes = super()._bind(arguments)
        if len(self._sizes_for) >= _REMEMBERED_SIZES:
            self._sizes_for.clear()
        self._sizes_for[tuple([(array.dtype, array.shape) for array in arrays])] = sizes
        return arrays, sizes

    def _in_order(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple([sizes[symbol] for symbol in self._interface.symbols])

    def _execute(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        if self._image.in_place:
            return self._execute_and_commit(arrays, sizes, lambda results: [])
        return self._function(self._in_order(sizes), list)(*map(_readable, arrays))

    def _execute_and_commit(
        self, arrays: Sequence[Array], sizes: Sizes, commit: Commit
    ) -> list[Array]:
        if not self._image.in_place:
            return super()._execute_and_commit(arrays, sizes, commit)
        arrays, graph = list(map(_readable, arrays)), self._interface
        into = {
            result: arrays[at]
            for result, at in self._image.in_place.items()
            if arrays[at] is not graph.state.get(graph.inputs[at])  # the initial state is shared
        }
        return self._function_in_place(self._in_order(sizes))(arrays, into, commit)

    def _execute_stepwise(
        self, arrays: Sequence[Array], sizes: Sizes, stepper: Stepper
    ) -> list[Array]:
        with compile_scope():
            from fastpath.runtime.stepping import step_through

        machine = Machine(self._linkage.image, self.threads)
        return step_through(machine, self._linkage, list(map(_readable, arrays)), sizes, stepper)


def image_of(program: Program) -> Image:
    return program._image


def linkage_of(program: Program) -> Linkage:
    return program._linkage


def linker_of(program: Program) -> Callable[[], Linkage]:
    return program._link


def fallback_of(program: Program) -> Fallback | None:
    return program._fallback


def set_fallback(program: Program, fallback: Fallback | None) -> None:
    program._fallback = fallback


def _is_for_another_graph(graph: Graph, arguments: Sequence[Any], error: InputError) -> bool:
    """Whether the call failed a check on sizes, or only gave two values to one named size."""
    if isinstance(error, SizeError):
        return True
    try:
        arrays = list(map(as_array, graph.parameters, by_position(graph, arguments, {})))
    except InputError:
        return False
    try:
        bind_sizes(graph.parameters, arrays)
    except InputError:
        return all(map(has_fixed_sizes, arrays, (value.type for value in graph.parameters)))
    return False


def keep_source(program: Program, source: Callable[[], Graph]) -> None:
    """Let calls override the defaults that were compiled in. `source` gives the graph with them."""
    program._source = source


def source_of(program: Program) -> Graph:
    return program._with_defaults()


def unchecked_call(program: Program, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    """After a call with these arguments: a function that takes their like without a check."""
    graph = program._interface
    if graph.state or not all(map(_is_plain, graph.inputs, arguments)):
        return None
    sizes, shaped = program._in_order(program._bind(arguments)[1]), program._shaped
    if not graph.updates:
        return program._function(sizes, shaped)
    run, in_place = program._function_in_place(sizes), program._image.in_place.items()
    needs_commit = len(in_place) < len(graph.updates)

    def call(*arrays: Any) -> Any:
        require_writable(graph, arrays)
        commit: Commit = partial(program._commit_steps, arrays) if needs_commit else lambda _: []
        return shaped(run(arrays, {result: arrays[at] for result, at in in_place}, commit))

    return call


def _readable(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def _is_plain(value: Value, argument: Any) -> bool:
    """Whether native code can read an argument as it is, given that an array is contiguous."""
    if type(argument) is float:
        return value.type == TensorType(FLOAT64, ())
    return type(argument) is np.ndarray and argument.dtype is value.type.dtype


def _shaper(graph: Graph) -> Callable[[list[Array]], Any]:
    """From the list of results to what a call returns. The usual structures need no walk."""
    if type(graph.structure) is int:
        return itemgetter(graph.structure)
    if type(graph.structure) is tuple and graph.structure == tuple(range(len(graph.outputs))):
        return (lambda results: tuple(results[: len(graph.outputs)])) if graph.updates else tuple
    return lambda results: map_leaves(results.__getitem__, graph.structure)

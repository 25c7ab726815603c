"""A compiled graph: what it works out once, once for each set of sizes, and at each call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from fastpath.cpu.generation import aligned_bytes, pack
from fastpath.cpu.source import KernelSource
from fastpath.plan.memory import ALIGNMENT
from fastpath.plan.planning import Plan
from fastpath.runtime import layout
from fastpath.runtime.team import native, run_alone, team_of
from refimpl.errors import BadIndexError, InputError, locate
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.interpreter.executor import Executor
from refimpl.ir.dims import Symbol, substitute
from refimpl.ir.types import Array, Sizes

#: The least work, in vector additions, that is worth handing to another thread.
_WORK_PER_SHARE = 6000
_REMEMBERED_SIZES = 512


@dataclass(frozen=True)
class _Shapes:
    """All that follows from the sizes of a call."""

    table: Array
    table_address: int
    is_parallel: bool
    #: The frame, with each address in the arena as an offset from its start.
    frame: Array
    arena_bytes: int
    outputs: list[tuple[int, ...]]


class _Workspace:
    """The memory of one call at a time: a frame, and the arena with each thread's scratch."""

    def __init__(self, frame_words: int) -> None:
        self.frame = np.zeros(frame_words, np.int64)
        self.frame_address = self.frame.ctypes.data
        self.arena = aligned_bytes(0)
        self.shapes: _Shapes | None = None


class Program(Executor):
    """A compiled graph. It is called as `refimpl.Interpreter` is, from any number of threads."""

    def __init__(
        self, plan: Plan, sources: Sequence[KernelSource], addresses: Sequence[int], threads: int
    ) -> None:
        super().__init__(plan.graph)
        self.threads = threads
        self._plan, self._sources = plan, sources
        self._workspaces: list[_Workspace] = []
        self._shapes_for = lru_cache(_REMEMBERED_SIZES)(self._work_out_shapes)
        self._sizes_for: dict[tuple[Any, ...], Sizes] = {}

        # The frame has a word for each input, result, size, constant and slot of the arena.
        words: dict[Any, int] = {}

        def word(key: Any) -> int:
            return words.setdefault(key, layout.FRAME_HEADER + len(words))

        self._constants: dict[int, Array] = {}
        self._arguments = []
        for launch, source in zip(plan.launches, sources, strict=True):
            positions = []
            for number, value in enumerate(launch.values):
                packing = source.packings.get(number)
                positions.append(
                    word((value, packing) if packing else plan.arena.slot_of.get(value, value))
                )
                if value in plan.constants and positions[-1] not in self._constants:
                    array = plan.constants[value]
                    self._constants[positions[-1]] = pack(array, packing) if packing else array
            self._arguments.append(
                np.array([*positions, *map(word, launch.kernel.symbols)], np.int64)
            )
        self._input_words = [word(value) for value in plan.graph.inputs]
        self._result_words = [word(value) for value in plan.holders]
        self._size_words = [word(symbol) for symbol in plan.graph.symbols]
        self._slot_words = [word(slot) for slot in range(len(plan.arena.tenants))]
        self._frame_words = layout.FRAME_HEADER + len(words)
        self._table = np.zeros((len(sources), layout.LAUNCH_WORDS), np.int64)
        self._table[:, layout.FUNCTION] = addresses
        self._table[:, layout.ARGUMENTS] = [positions.ctypes.data for positions in self._arguments]
        native("lead", 4)

    def __repr__(self) -> str:
        return f"<Program of {len(self._sources)} launches on {self.threads} thread(s): {self.graph!r}>"

    def arena_bytes(self, sizes: Mapping[str, int] | None = None, /, **named: int) -> int:
        """The working memory of one call with these sizes, apart from inputs, results and weights."""
        given = {**(sizes or {}), **named}
        if given.keys() != (names := {symbol.name for symbol in self.graph.symbols}):
            raise InputError(f"the sizes are {sorted(names)}, not {sorted(given)}")
        return self._shapes_for(
            tuple(given[symbol.name] for symbol in self.graph.symbols)
        ).arena_bytes

    def _bind(self, arguments: Sequence[Any]) -> tuple[list[Array], Sizes]:
        """Arrays of types that have been seen before need no second check."""
        types = tuple(
            [(it.dtype, it.shape) if type(it) is np.ndarray else None for it in arguments]
        )
        if (sizes := self._sizes_for.get(types)) is not None:
            return list(arguments), sizes
        arrays, sizes = super()._bind(arguments)
        if all(array is argument for array, argument in zip(arrays, arguments, strict=True)):
            if len(self._sizes_for) >= _REMEMBERED_SIZES:
                self._sizes_for.clear()
            self._sizes_for[types] = sizes
        return arrays, sizes

    def _execute(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        shapes = self._shapes_for(tuple([sizes[symbol] for symbol in self.graph.symbols]))
        workspace = self._take_workspace(shapes)
        try:
            frame, memory = workspace.frame, {}
            for position, array in zip(self._input_words, arrays, strict=True):
                memory[position] = array = (
                    array if array.flags.carray else np.require(array, None, "CA")
                )
                frame[position] = array.ctypes.data
            results, copies = [], []
            for value, position, shape in zip(
                self._plan.holders, self._result_words, shapes.outputs, strict=True
            ):
                results.append(np.empty(shape, value.type.dtype))
                if position in memory or value in self._plan.constants:
                    copies.append(
                        (results[-1], memory.get(position, self._plan.constants.get(value)))
                    )
                else:
                    memory[position] = results[-1]
                    frame[position] = results[-1].ctypes.data
            run = team_of(self.threads).run if shapes.is_parallel else run_alone
            failed = run(shapes.table_address, len(self._sources), workspace.frame_address)
            if failed >= 0:
                raise self._bad_index(failed, workspace)
        finally:
            self._workspaces.append(workspace)
        for result, original in copies:
            result[...] = original.reshape(result.shape)
        return results

    def _work_out_shapes(self, values: tuple[int, ...]) -> _Shapes:
        plan, sizes = self._plan, dict[Symbol, int](zip(self.graph.symbols, values, strict=True))
        for check in plan.checks:
            evaluate_node(check, (), sizes)
        table, measured = self._table.copy(), {}
        for row, launch, source in zip(table, plan.launches, self._sources, strict=True):
            if id(source) not in measured:
                is_empty = any(substitute(it.extent, sizes) == 0 for it in launch.kernel.variables)
                measured[id(source)] = [
                    0 if is_empty else substitute(it, sizes)
                    for it in (source.units, source.work, source.scratch_bytes)
                ]
            units, work, _ = measured[id(source)]
            row[layout.UNITS], row[layout.SHARES] = (
                units,
                min(self.threads, units, work // _WORK_PER_SHARE),
            )
        scratch = max((scratch for _, _, scratch in measured.values()), default=0)
        *offsets, end = plan.arena.offsets(sizes)
        frame = np.zeros(self._frame_words, np.int64)
        frame[[layout.SCRATCH, *self._slot_words]] = [end, *offsets]
        frame[layout.SCRATCH_STRIDE], frame[self._size_words] = scratch + ALIGNMENT, values
        frame[list(self._constants)] = [array.ctypes.data for array in self._constants.values()]
        is_parallel = bool((table[:, layout.SHARES] > 1).any())
        arena_bytes = end + (self.threads if is_parallel else 1) * (scratch + ALIGNMENT)
        outputs = [value.type.shape_at(sizes) for value in self.graph.results]
        return _Shapes(table, table.ctypes.data, is_parallel, frame, arena_bytes, outputs)

    def _take_workspace(self, shapes: _Shapes) -> _Workspace:
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = _Workspace(self._frame_words)
        if workspace.shapes is not shapes:
            if workspace.arena.size < shapes.arena_bytes:
                workspace.arena = aligned_bytes(shapes.arena_bytes)
            workspace.shapes, workspace.frame[:] = shapes, shapes.frame
            workspace.frame[[layout.SCRATCH, *self._slot_words]] += workspace.arena.ctypes.data
            self._statuses(workspace)[:] = 0
        return workspace

    def _statuses(self, workspace: _Workspace) -> Array:
        """The first words of each thread's scratch."""
        assert workspace.shapes
        start, stride = workspace.shapes.frame[[layout.SCRATCH, layout.SCRATCH_STRIDE]]
        scratch = workspace.arena[start : workspace.shapes.arena_bytes].reshape(-1, stride)
        return scratch[:, :ALIGNMENT].view(np.int64)

    def _bad_index(self, launch: int, workspace: _Workspace) -> BadIndexError:
        statuses = self._statuses(workspace)
        status = next(it for it in statuses if it[layout.FAILED_CHECK])
        error = BadIndexError.of(status[layout.BAD_INDEX], status[layout.AXIS_SIZE])
        node = self._plan.launches[launch].indexers[status[layout.FAILED_CHECK] - 1]
        locate(error, node.op.name, node.source)
        statuses[:] = 0
        return error

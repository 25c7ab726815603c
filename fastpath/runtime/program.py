"""A compiled graph, and what it does at each call."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fastpath.cpu.generation import aligned_bytes
from fastpath.plan.memory import ALIGNMENT
from fastpath.plan.planning import Plan
from fastpath.runtime import layout
from fastpath.runtime.linking import Linkage, Schedule
from fastpath.runtime.stepping import Memory, step_through
from fastpath.runtime.team import run_alone, team_of
from refimpl.debugging.stepping import Stepper
from refimpl.errors import BadIndexError, InputError, locate
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.interpreter.executor import Executor
from refimpl.ir.types import Array, Sizes
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Guard
from refimpl.pictures.picture import draw

_REMEMBERED_SIZES = 512


class _Workspace:
    """The memory of one call at a time: a frame, and the arena with each thread's scratch."""

    def __init__(self, linkage: Linkage) -> None:
        self._arena_words = linkage.arena_words
        self.frame = np.zeros(linkage.frame_size, np.int64)
        self.frame_address = self.frame.ctypes.data
        self.arena = aligned_bytes(0)
        self.schedule: Schedule | None = None

    def prepare(self, schedule: Schedule) -> None:
        if self.arena.size < schedule.arena_bytes:
            self.arena = aligned_bytes(schedule.arena_bytes)
        self.frame[:] = schedule.frame
        self.frame[self._arena_words] += self.arena.ctypes.data
        start, stride = schedule.frame[[layout.SCRATCH, layout.SCRATCH_STRIDE]]
        scratch = self.arena[start : schedule.arena_bytes].reshape(-1, stride)
        #: The first words of each thread's scratch.
        self.statuses = scratch[:, :ALIGNMENT].view(np.int64)
        self.statuses[:] = 0
        self.schedule = schedule


class Program(Executor):
    """A compiled graph. It is called as `refimpl.Interpreter` is, from any number of threads."""

    def __init__(self, linkage: Linkage) -> None:
        super().__init__(linkage.plan.graph)
        self.threads = linkage.threads
        self._linkage, self._plan = linkage, linkage.plan
        self.kernels = [launch.kernel for launch in self._plan.launches]
        self._schedule = lru_cache(_REMEMBERED_SIZES)(linkage.schedule)
        self._sizes_for: dict[tuple[Any, ...], Sizes] = {}
        self._idle: list[_Workspace] = []
        self._results = list(zip(self._plan.holders, linkage.result_words, strict=True))

    def __repr__(self) -> str:
        launches = len(self._plan.launches)
        return f"<Program of {launches} launch(es) on {self.threads} thread(s): {self.graph!r}>"

    @property
    def plan(self) -> Plan:
        """The launches that a call makes, which `refimpl.draw` shows as boxes."""
        return self._plan

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return draw(self)._repr_mimebundle_()

    def arena_bytes(self, sizes: Mapping[str, int] | None = None, /, **named: int) -> int:
        """The working memory of one call with these sizes, less inputs, results and weights."""
        given, names = {**(sizes or {}), **named}, [it.name for it in self.graph.symbols]
        if given.keys() != set(names):
            raise InputError(f"the sizes are {names}, not {list(given)}")
        return self._schedule(tuple(given[name] for name in names)).arena_bytes

    def _bind(self, arguments: Sequence[Any]) -> tuple[list[Array], Sizes]:
        """Arrays of types that have been seen before need no second check."""
        types = tuple([(it.dtype, it.shape) for it in arguments if type(it) is np.ndarray])
        if len(types) == len(arguments) and (sizes := self._sizes_for.get(types)) is not None:
            return list(arguments), sizes
        arrays, sizes = super()._bind(arguments)
        if len(self._sizes_for) >= _REMEMBERED_SIZES:
            self._sizes_for.clear()
        self._sizes_for[tuple([(array.dtype, array.shape) for array in arrays])] = sizes
        return arrays, sizes

    def _execute_stepwise(
        self, arrays: Sequence[Array], sizes: Sizes, stepper: Stepper
    ) -> list[Array]:
        return self._execute(arrays, sizes, stepper)

    def _execute(
        self, arrays: Sequence[Array], sizes: Sizes, stepper: Stepper | None = None
    ) -> list[Array]:
        schedule = self._schedule(tuple([sizes[symbol] for symbol in self.graph.symbols]))
        memory = {
            word: array if array.flags.carray else np.require(array, requirements=["C", "A"])
            for word, array in zip(self._linkage.input_words, arrays, strict=True)
        }
        results, copies = [], []
        for (holder, word), shape in zip(self._results, schedule.result_shapes, strict=True):
            results.append(np.empty(shape, holder.type.dtype))
            # No kernel writes a result that is an input, a constant or an earlier result.
            original = memory.get(word, self._plan.constants.get(holder))
            if original is None:
                memory[word] = results[-1]
            else:
                copies.append((results[-1], original))
        self._launch(schedule, memory, sizes, stepper)
        for result, original in copies:
            result[...] = original.reshape(result.shape)
        return results

    def _launch(
        self, schedule: Schedule, memory: Mapping[int, Array], sizes: Sizes, stepper: Stepper | None
    ) -> None:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._linkage)
        if workspace.schedule is not schedule:
            workspace.prepare(schedule)
        for word, array in memory.items():
            workspace.frame[word] = array.ctypes.data
        if stepper is None:
            self._run_rows(schedule, workspace, sizes, 0, len(schedule.table))
        else:
            values = Memory(self._linkage, schedule, workspace.arena, memory, sizes)
            step_through(values, partial(self._run_rows, schedule, workspace, sizes), stepper)
        self._idle.append(workspace)

    def _run_rows(
        self, schedule: Schedule, workspace: _Workspace, sizes: Sizes, first: int, count: int = 1
    ) -> None:
        run = team_of(self.threads).run if schedule.is_parallel else run_alone
        address = schedule.table_address + first * layout.ROW_WORDS * 8
        failed = run(address, count, workspace.frame_address)
        if failed < 0:
            return
        step = self._plan.steps[first + failed]
        if isinstance(step, Guard):
            evaluate_node(step.node, (), sizes)  # which raises
        assert isinstance(step, Launch)
        status = next(it for it in workspace.statuses if it[layout.FAILED_CHECK])
        error = BadIndexError.of(status[layout.BAD_INDEX], status[layout.AXIS_SIZE])
        node = step.indexers[status[layout.FAILED_CHECK] - 1]
        locate(error, node.op.name, node.source)
        raise error

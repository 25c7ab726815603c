"""The launch table and the frame: what is worked out once, and once for each set of sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastpath.cpu.generation import pack
from fastpath.cpu.source import KernelSource, Packing
from fastpath.plan.memory import ALIGNMENT
from fastpath.plan.planning import Plan
from fastpath.runtime import layout
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.ir.dims import substitute
from refimpl.ir.graph import Value
from refimpl.ir.op import Check
from refimpl.ir.types import Array, Sizes
from refimpl.loops.kernel import Kernel
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Guard, Jump

#: The least work, in vector additions, that is worth handing to another thread.
_WORK_PER_SHARE = 6000


@dataclass(frozen=True)
class Schedule:
    """All that follows from the sizes of a call."""

    table: Array
    table_address: int
    is_parallel: bool
    #: The frame, with each address in the arena as an offset from its start.
    frame: Array
    arena_bytes: int
    result_shapes: list[tuple[int, ...]]


class Linkage:
    """Gives each input, result, size, constant and slot of the arena a word in the frame."""

    def __init__(
        self, plan: Plan, sources: Sequence[KernelSource], addresses: Sequence[int], threads: int
    ) -> None:
        self.plan, self.sources, self.threads = plan, sources, threads
        self._words: dict[Any, int] = {}
        self._constants: dict[int, Array] = {}
        self._arguments = list(map(self._link, plan.launches, sources))
        self.input_words = list(map(self._word, plan.graph.inputs))
        self.result_words = list(map(self._word, plan.holders))
        self._size_words = list(map(self._word, plan.graph.symbols))
        self.arena_words = [*map(self._word, range(len(plan.arena.tenants))), layout.SCRATCH]
        self._table = np.zeros((len(plan.steps), layout.ROW_WORDS), np.int64)
        self._launch_rows = [at for at, step in enumerate(plan.steps) if isinstance(step, Launch)]
        self._table[self._launch_rows, layout.FUNCTION] = addresses
        self._table[self._launch_rows, layout.ARGUMENTS] = [
            it.ctypes.data for it in self._arguments
        ]
        for row, step in zip(self._table, plan.steps, strict=True):
            if isinstance(step, Jump):
                row[layout.KIND], row[layout.TARGET] = layout.JUMP, step.target
                row[layout.UNLESS] = self._place(step.unless) if step.unless else 0
        self.frame_size = layout.FRAME_HEADER + len(self._words)

    def word_of(self, value: Value) -> int:
        """The word that points to an input, a result or a value in the arena."""
        return self._words[self.plan.arena.slot_of.get(value, value)]

    def _word(self, key: Any) -> int:
        return self._words.setdefault(key, layout.FRAME_HEADER + len(self._words))

    def _place(self, value: Value, packing: Packing | None = None) -> int:
        """The word that points to a value."""
        word = self._word(
            (value, packing) if packing else self.plan.arena.slot_of.get(value, value)
        )
        if value in self.plan.constants and word not in self._constants:
            array = self.plan.constants[value]
            self._constants[word] = pack(array, packing) if packing else array
        return word

    def _link(self, launch: Launch, source: KernelSource) -> Array:
        """The words that a launch takes its arguments from."""
        places = (self._place(it, source.packings.get(at)) for at, it in enumerate(launch.values))
        return np.array([*places, *map(self._word, launch.kernel.symbols)], np.int64)

    def schedule(self, values: tuple[int, ...]) -> Schedule:
        """Lay out a run for these values of the graph's symbols."""
        plan = self.plan
        sizes = dict(zip(plan.graph.symbols, values, strict=True))
        for node in (node for node in plan.graph.nodes if isinstance(node.op, Check)):
            evaluate_node(node, (), sizes)  # before any memory is taken
        table, needs = self._table.copy(), {}
        for row, step in zip(table, plan.steps, strict=True):
            if isinstance(step, Guard) and not step.check.with_sizes(sizes).verdict():
                row[layout.KIND] = layout.STOP
        for at, launch, source in zip(self._launch_rows, plan.launches, self.sources, strict=True):
            row = table[at]
            if id(source) not in needs:
                needs[id(source)] = _needs(launch.kernel, source, sizes)
            units, work, _ = needs[id(source)]
            row[layout.UNITS] = units
            row[layout.SHARES] = min(self.threads, units, work // _WORK_PER_SHARE)
        scratch = ALIGNMENT + max((scratch for _, _, scratch in needs.values()), default=0)
        frame = np.zeros(self.frame_size, np.int64)
        frame[self.arena_words] = offsets = plan.arena.offsets(sizes)
        frame[layout.SCRATCH_STRIDE], frame[self._size_words] = scratch, values
        frame[list(self._constants)] = [array.ctypes.data for array in self._constants.values()]
        is_parallel = bool((table[:, layout.SHARES] > 1).any())
        arena_bytes = offsets[-1] + (self.threads if is_parallel else 1) * scratch
        shapes = [value.type.shape_at(sizes) for value in plan.graph.results]
        return Schedule(table, table.ctypes.data, is_parallel, frame, arena_bytes, shapes)


def _needs(kernel: Kernel, source: KernelSource, sizes: Sizes) -> list[int]:
    """The units, the work and the scratch of a launch. One with no steps does not run at all."""
    if any(substitute(variable.extent, sizes) <= 0 for variable in kernel.variables):
        return [0, 0, 0]
    return [
        max(substitute(it, sizes), 0) for it in (source.units, source.work, source.scratch_bytes)
    ]

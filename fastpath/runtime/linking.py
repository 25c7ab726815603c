"""The launch table and the frame: what is worked out once, and once for each set of sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastpath.cpu.generation import pack
from fastpath.cpu.source import KernelSource
from fastpath.plan.memory import ALIGNMENT
from fastpath.plan.planning import Plan
from fastpath.runtime import layout
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.ir.dims import substitute
from refimpl.ir.types import Array, Sizes
from refimpl.loops.kernel import Kernel
from refimpl.loops.lowering import Launch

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
        self.frame_size = layout.FRAME_HEADER + len(self._words)
        self._table = np.zeros((len(sources), layout.LAUNCH_WORDS), np.int64)
        self._table[:, layout.FUNCTION] = addresses
        self._table[:, layout.ARGUMENTS] = [words.ctypes.data for words in self._arguments]

    def _word(self, key: Any) -> int:
        return self._words.setdefault(key, layout.FRAME_HEADER + len(self._words))

    def _link(self, launch: Launch, source: KernelSource) -> Array:
        """The words that a launch takes its arguments from."""
        words = []
        for number, value in enumerate(launch.values):
            packing, array = source.packings.get(number), self.plan.constants.get(value)
            key = (value, packing) if packing else self.plan.arena.slot_of.get(value, value)
            words.append(self._word(key))
            if array is not None and words[-1] not in self._constants:
                self._constants[words[-1]] = pack(array, packing) if packing else array
        return np.array([*words, *map(self._word, launch.kernel.symbols)], np.int64)

    def schedule(self, values: tuple[int, ...]) -> Schedule:
        """Check the values of the graph's symbols, and lay out a run with them."""
        plan = self.plan
        sizes = dict(zip(plan.graph.symbols, values, strict=True))
        for check in plan.checks:
            evaluate_node(check, (), sizes)
        table, needs = self._table.copy(), {}
        for row, launch, source in zip(table, plan.launches, self.sources, strict=True):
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
    if any(substitute(variable.extent, sizes) == 0 for variable in kernel.variables):
        return [0, 0, 0]
    return [substitute(dim, sizes) for dim in (source.units, source.work, source.scratch_bytes)]

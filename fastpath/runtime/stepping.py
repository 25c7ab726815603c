"""Running bytecode one instruction at a time, so that a watcher can look between the launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import starmap
from typing import TYPE_CHECKING

import numpy as np

from fastpath.runtime import layout
from fastpath.runtime.machine import Machine
from refimpl.debugging.stepping import Stepper
from refimpl.ir.graph import Value
from refimpl.ir.types import UINT8, Array, Sizes
from refimpl.loops.lowering import Launch

if TYPE_CHECKING:
    from fastpath.linker.linking import Linkage


def step_through(
    machine: Machine, linkage: Linkage, inputs: Sequence[Array], sizes: Sizes, stepper: Stepper
) -> list[Array]:
    call = _Call(machine, linkage, inputs, sizes)
    while call.at:
        if launch := linkage.launches.get(call.at):
            call.launch(launch, stepper)
        else:
            call.advance()
    return call.results


class _Call:
    def __init__(
        self, machine: Machine, linkage: Linkage, inputs: Sequence[Array], sizes: Sizes
    ) -> None:
        self._machine, self._linkage, self._inputs = machine, linkage, inputs
        values = tuple(sizes[symbol] for symbol in linkage.plan.graph.symbols)
        self._workspace = machine.measured(values)
        machine.prepare(self._workspace, values)
        self._frame = self._workspace.frame
        self.results = list(starmap(np.empty, machine.result_types(self._workspace)))
        self.at = int(self._frame[layout.FIRST_STEP])
        for slot, array in enumerate([*inputs, *self.results], layout.ARGUMENTS):
            self._frame[slot] = array.ctypes.data
        #: The buffer that was last written through each slot.
        self._contents: dict[int, Value] = {}

    def advance(self) -> None:
        self.at = self._machine.advance(self._workspace, self.results, self.at, budget=0)

    def launch(self, launch: Launch, stepper: Stepper) -> None:
        sizes = self._machine.sizes_in(self._frame)
        sizes = {symbol: size for symbol, size in sizes.items() if size >= 0}
        inputs = [(value, self._array(value, sizes)) for value in launch.reads]
        outputs = [self._claim(value, sizes) for value in launch.writes]

        def compute() -> list[Array]:
            self.advance()
            return outputs

        stepper.launch(launch.nodes, inputs, compute, sizes, launch.kernel, *launch.in_graph)

    def _array(self, value: Value, sizes: Sizes) -> Array:
        if value in self._linkage.plan.constants:
            return self._linkage.plan.constants[value]  # not the packed copy that a kernel may read
        dtype, shape = value.type.dtype, value.type.shape_at(sizes)
        count = math.prod(shape) * dtype.itemsize
        return self._bytes_at(self._linkage.slot_of(value))[:count].view(dtype).reshape(shape)

    def _bytes_at(self, slot: int) -> Array:
        """A view of what a slot points to, which keeps that memory alive."""
        arguments, workspace = [*self._inputs, *self.results], self._workspace
        if (position := slot - layout.ARGUMENTS) < len(arguments):
            return arguments[position].reshape(-1).view(UINT8)
        for arena in workspace.arena, *workspace.reserved.values():
            if 0 <= (offset := self._frame[slot] - arena.ctypes.data) < arena.size:
                return arena[offset:]
        raise AssertionError(f"slot {slot} points into no arena")

    def _claim(self, value: Value, sizes: Sizes) -> Array:
        """The array of a value that is about to be written, cleared of what it held for another.

        A concat or a scan fills its result over several launches. Between them, the rest would
        otherwise show stale elements, which could be NaN and which differ from run to run.
        """
        array, slot = self._array(value, sizes), self._linkage.slot_of(value)
        buffer = self._linkage.plan.aliases.get(value, value)
        if self._contents.get(slot) is not buffer:
            self._contents[slot], array[...] = buffer, 0
        return array

"""Running a table one row at a time, so that a watcher can look between the rows."""

import math
from collections.abc import Sequence
from itertools import starmap

import numpy as np

from fastpath.runtime import layout
from fastpath.runtime.linking import Linkage
from fastpath.runtime.machine import Machine
from refimpl.debugging.stepping import Stepper
from refimpl.ir.graph import Value
from refimpl.ir.types import Array, Sizes
from refimpl.loops.lowering import Launch


def step_through(
    linkage: Linkage, inputs: Sequence[Array], sizes: Sizes, stepper: Stepper
) -> list[Array]:
    call = _Call(linkage, inputs, sizes)
    steps = dict(enumerate(linkage.plan.steps, linkage.first_step))
    while call.row:
        if isinstance(step := steps.get(call.row), Launch):
            call.launch(step, stepper)
        else:
            call.advance()
    return call.results


class _Call:
    def __init__(self, linkage: Linkage, inputs: Sequence[Array], sizes: Sizes) -> None:
        self._linkage, self._sizes, self._machine = linkage, sizes, Machine(linkage.image)
        values = tuple(sizes[symbol] for symbol in linkage.plan.graph.symbols)
        self._workspace = self._machine.measured(values)
        self._machine.prepare(self._workspace, values)
        self.results = list(starmap(np.empty, self._machine.result_types(self._workspace)))
        self.row = linkage.first_step
        self._arguments = dict(enumerate([*inputs, *self.results], layout.ARGUMENTS))
        for word, array in self._arguments.items():
            self._workspace.frame[word] = array.ctypes.data
        self._tenants: dict[int, Value] = {}

    def advance(self) -> None:
        self.row = self._machine.advance(self._workspace, self.row, budget=0)

    def launch(self, launch: Launch, stepper: Stepper) -> None:
        inputs = [(value, self._array(value)) for value in launch.reads]
        outputs = list(map(self._claim, launch.writes))

        def compute() -> list[Array]:
            self.advance()
            return outputs

        stepper.launch(launch.nodes, inputs, compute, launch.kernel, *launch.in_graph)

    def _array(self, value: Value) -> Array:
        if value in self._linkage.plan.constants:
            return self._linkage.plan.constants[value]  # not the packed copy that a kernel may read
        word, shape = self._linkage.word_of(value), value.type.shape_at(self._sizes)
        if word in self._arguments:
            return self._arguments[word].reshape(shape)
        frame, arena = self._workspace.frame, self._workspace.arena
        data = arena[frame[word] - frame[layout.ARENA] :]
        data = data[: math.prod(shape) * value.type.dtype.itemsize]
        return data.view(value.type.dtype).reshape(shape)

    def _claim(self, value: Value) -> Array:
        """The array of a value that is about to be written, cleared of what it held for another.

        A concat or a scan fills its result over several launches. Between them, the rest would
        otherwise show stale elements, which could be NaN and which differ from run to run.
        """
        array, word = self._array(value), self._linkage.word_of(value)
        tenant = self._linkage.plan.heirs.get(value, value)
        if self._tenants.get(word) is not tenant:
            self._tenants[word], array[...] = tenant, 0
        return array

"""Running a launch table one row at a time, so that a watcher can look between the rows."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from fastpath.runtime.linking import Linkage, Schedule
from refimpl.debugging.stepping import Stepper
from refimpl.ir.graph import Value
from refimpl.ir.types import Array, Sizes
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Jump


class Memory:
    """The values of one call, as arrays. `outside` holds inputs and results by their words."""

    def __init__(
        self,
        linkage: Linkage,
        schedule: Schedule,
        arena: Array,
        outside: Mapping[int, Array],
        sizes: Sizes,
    ) -> None:
        self.plan = linkage.plan
        self._linkage, self._offsets, self._sizes = linkage, schedule.frame, sizes
        self._arena, self._outside = arena, outside
        self._tenants: dict[int, Value] = {}

    def array(self, value: Value) -> Array:
        if value in self.plan.constants:
            return self.plan.constants[value]  # not the packed copy that a kernel may read
        word, shape = self._linkage.word_of(value), value.type.shape_at(self._sizes)
        if word in self._outside:
            return self._outside[word].reshape(shape)
        data = self._arena[self._offsets[word] :][: math.prod(shape) * value.type.dtype.itemsize]
        return data.view(value.type.dtype).reshape(shape)

    def claim(self, value: Value) -> Array:
        """The array of a value that is about to be written, cleared of what it held for another.

        A concat or a scan fills its result over several launches. Between them, the rest would
        otherwise show stale elements, which could be NaN and which differ from run to run.
        """
        array, word = self.array(value), self._linkage.word_of(value)
        if self._tenants.get(word) is not value:
            self._tenants[word], array[...] = value, 0
        return array


def step_through(memory: Memory, run_row: Callable[[int], None], stepper: Stepper) -> None:
    """Follow the jumps here, and hand every other row to the native runner."""
    steps, following = memory.plan.steps, 0
    while following < len(steps):
        row, step, following = following, steps[following], following + 1
        if isinstance(step, Launch):
            _launch(step, memory, partial(run_row, row), stepper)
        elif not isinstance(step, Jump):
            run_row(row)
        elif step.unless is None or not memory.array(step.unless):
            following = step.target


def _launch(launch: Launch, memory: Memory, run: Callable[[], None], stepper: Stepper) -> None:
    def touched(op: str) -> list[Value]:
        numbers = {instruction.arguments[0].number for instruction in launch.kernel.find(op)}
        return [launch.values[number] for number in sorted(numbers)]

    inputs = [(value, memory.array(value)) for value in touched("load")]
    outputs = list(map(memory.claim, touched("store")))

    def compute() -> list[Array]:
        run()
        return outputs

    stepper.launch(launch.nodes, inputs, compute, launch.kernel)

"""Running a graph as a list of kernels through the evaluator, to check a lowering or a fusion."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from refimpl.float_mode import default_float_mode
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.interpreter.executor import Executor
from refimpl.ir.dims import Symbol, symbols_in
from refimpl.ir.graph import Value
from refimpl.ir.types import Array, Sizes
from refimpl.loops.evaluator import evaluate_kernel
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Bind, Guard, Jump, RegionLaunch, Step, Steps, Swap


class KernelInterpreter(Executor):
    #: Whether a region that is one kernel is run as the steps that it stands for.
    _opens_regions = True

    def __init__(self, program: Steps) -> None:
        super().__init__(program.graph)
        self.program = program

    def _execute(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        given = dict(zip(self.graph.inputs, arrays, strict=True)) | self.program.constants
        sizes = dict(sizes)
        memory = {value: np.ravel(array) for value, array in given.items()}
        self._take_steps(self.program.steps, memory, sizes)
        pairs = zip(self.program.result_buffers, self.graph.results, strict=True)
        return [
            _buffer(memory, sizes, held).reshape(result.type.shape_at(sizes)).copy()
            for held, result in pairs
        ]

    def _take_steps(
        self, steps: Sequence[Step], memory: dict[Value, Array], sizes: dict[Symbol, int]
    ) -> None:
        position, buffer = 0, partial(_buffer, memory, sizes)
        while position < len(steps):
            step, position = steps[position], position + 1
            if isinstance(step, Guard):
                evaluate_node(step.node, (), sizes)
            elif isinstance(step, Bind):
                size = buffer(*step.values).reshape(())
                evaluate_node(step.node, [size], sizes)  # which refuses a negative size
                sizes[step.symbol] = int(size)
                for value in list(memory):  # what a loop's last step left has the old size
                    if step.symbol in symbols_in(*value.type.shape):
                        del memory[value]
            elif isinstance(step, Swap):
                memory.update(zip(step.values, [*map(buffer, step.values)][::-1], strict=True))
            elif isinstance(step, RegionLaunch) and self._opens_regions:
                self._take_steps(step.steps, memory, sizes)
            elif not isinstance(step, Jump):
                with default_float_mode():
                    self._launch(step, list(map(buffer, step.values)), sizes)
            elif step.unless is None or not buffer(step.unless)[0]:
                position = step.target

    def _launch(self, launch: Launch, buffers: list[Array], sizes: Sizes) -> None:
        evaluate_kernel(launch.kernel, buffers, sizes)


def _buffer(memory: dict[Value, Array], sizes: Sizes, value: Value) -> Array:
    if value not in memory:
        memory[value] = np.empty(value.type.shape_at(sizes), value.type.dtype).reshape(-1)
    return memory[value]

"""Running a graph as a list of kernels through the evaluator, to check a lowering or a fusion."""

from collections.abc import Sequence

import numpy as np

from refimpl.float_mode import default_float_mode
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.interpreter.executor import Executor
from refimpl.ir.dims import symbols_in
from refimpl.ir.graph import Value
from refimpl.ir.types import Array, Sizes
from refimpl.loops.evaluator import evaluate_kernel
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Bind, Guard, Jump, Steps


class KernelInterpreter(Executor):
    def __init__(self, program: Steps) -> None:
        super().__init__(program.graph)
        self.program = program

    def _execute(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        given = dict(zip(self.graph.inputs, arrays, strict=True)) | self.program.constants
        sizes = dict(sizes)
        memory = {value: np.ravel(array) for value, array in given.items()}

        def buffer(value: Value) -> Array:
            if value not in memory:
                memory[value] = np.empty(value.type.shape_at(sizes), value.type.dtype).reshape(-1)
            return memory[value]

        position = 0
        while position < len(self.program.steps):
            step, position = self.program.steps[position], position + 1
            if isinstance(step, Guard):
                evaluate_node(step.node, (), sizes)
            elif isinstance(step, Bind):
                size = buffer(*step.values).reshape(())
                evaluate_node(step.node, [size], sizes)  # which refuses a negative size
                sizes[step.symbol] = int(size)
                for value in list(memory):  # what a loop's last step left has the old size
                    if step.symbol in symbols_in(*value.type.shape):
                        del memory[value]
            elif not isinstance(step, Jump):
                with default_float_mode():
                    self._launch(step, list(map(buffer, step.values)), sizes)
            elif step.unless is None or not buffer(step.unless)[0]:
                position = step.target
        pairs = zip(self.program.result_buffers, self.graph.results, strict=True)
        return [buffer(held).reshape(result.type.shape_at(sizes)).copy() for held, result in pairs]

    def _launch(self, launch: Launch, buffers: list[Array], sizes: Sizes) -> None:
        evaluate_kernel(launch.kernel, buffers, sizes)

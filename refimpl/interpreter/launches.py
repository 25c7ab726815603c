"""Running a graph as a list of kernels through the evaluator, to check a lowering or a fusion."""

from collections.abc import Sequence

import numpy as np

from refimpl.interpreter.executor import Executor
from refimpl.ir.graph import Graph, Value
from refimpl.ir.op import Check
from refimpl.ir.types import Array, Sizes
from refimpl.loops.evaluator import evaluate_kernel
from refimpl.loops.lowering import Launch
from refimpl.ops.sources import Constant


class KernelInterpreter(Executor):
    """Evaluates `launches`, which must compute the results of `graph`."""

    def __init__(self, graph: Graph, launches: Sequence[Launch]) -> None:
        super().__init__(graph)
        self.launches = launches

    def _execute(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        memory = {it: np.ravel(array) for it, array in zip(self.graph.inputs, arrays, strict=True)}
        for node in self.graph.nodes:
            if isinstance(node.op, Check):
                node.op.enforce(sizes)
            elif isinstance(node.op, Constant):
                memory[node.outputs[0]] = node.op.value.reshape(-1)

        def buffer(value: Value) -> Array:
            if value not in memory:
                memory[value] = np.empty(value.type.shape_at(sizes), value.type.dtype).reshape(-1)
            return memory[value]

        for launch in self.launches:
            evaluate_kernel(launch.kernel, list(map(buffer, launch.values)), sizes)
        return [buffer(it).reshape(it.type.shape_at(sizes)).copy() for it in self.graph.results]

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
    """Evaluates `launches`, which store the results of `graph`, or `holders` in their place."""

    def __init__(
        self, graph: Graph, launches: Sequence[Launch], holders: Sequence[Value] = ()
    ) -> None:
        super().__init__(graph)
        self.launches, self.holders = launches, holders or graph.results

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
        shapes = (value.type.shape_at(sizes) for value in self.graph.results)
        return [
            buffer(it).reshape(shape).copy() for it, shape in zip(self.holders, shapes, strict=True)
        ]

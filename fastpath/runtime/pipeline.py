"""Programs that run one after another, each with the sizes that those before it found."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastpath.plan.narrow import view_as_bytes
from fastpath.plan.stages import Stage
from fastpath.runtime.program import Program
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.interpreter.executor import Executor
from refimpl.ir.graph import Graph
from refimpl.ir.op import BindSize
from refimpl.ir.types import BOOL, Array, Sizes
from refimpl.locks import cached_property
from refimpl.loops.kernel import Kernel


class Pipeline(Executor):
    """A compiled graph whose sizes depend on data, or that takes or returns narrow dtypes."""

    def __init__(
        self,
        interface: Graph,
        summary: str,
        stages: Sequence[Stage],
        programs: Sequence[Program],
        read_graph: Callable[[], Graph],
    ) -> None:
        super().__init__(interface)
        self.threads, self._programs = programs[0].threads, programs
        self._summary, self._stages, self._read_graph = summary, stages, read_graph

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Array]]:
        attributes, state = super().__getstate__()
        return attributes | {"graph": self.graph, "_read_graph": None}, state

    @cached_property
    def graph(self) -> Graph:
        return self._read_graph()

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for program in self._programs for kernel in program.kernels]

    @property
    def code(self) -> str:
        return "\n\n".join(program.code for program in self._programs)

    def __repr__(self) -> str:
        return f"<Pipeline of {len(self._programs)} program(s): {self._summary}>"

    def _execute(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        values, sizes = dict(zip(self._interface.inputs, arrays, strict=True)), dict(sizes)
        for stage, program in zip(self._stages, self._programs, strict=True):
            taken = (view_as_bytes(values[value]) for value in stage.taken)
            carriers = (np.empty((0, sizes[symbol]), BOOL) for symbol in stage.symbols)
            pairs = zip(stage.given, program(*taken, *carriers), strict=True)
            results = [array.view(value.type.dtype) for value, array in pairs]
            values.update(zip(stage.given, results, strict=True))
            for node in stage.binders:
                assert isinstance(node.op, BindSize)
                size = values[node.inputs[0]]
                evaluate_node(node, [size], sizes)  # which refuses a negative size
                sizes[node.op.symbol] = int(size)
        return results


def parts_of(pipeline: Pipeline) -> tuple[str, Sequence[Stage], Sequence[Program]]:
    """The summary, the stages and the programs that it was made from."""
    return pipeline._summary, pipeline._stages, pipeline._programs

"""Control flow over regions."""

from collections.abc import Callable, Sequence

from refimpl.ir.graph import Graph
from refimpl.ir.op import Control, require
from refimpl.ir.types import BOOL, Array, TensorType

RunRegion = Callable[[Graph, Sequence[Array]], list[Array]]


class If(Control):
    """The results of one of two regions on the operands. The other region does not run."""

    then: Graph
    otherwise: Graph

    def infer(self, condition: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        require(condition == TensorType(BOOL, ()), f"the condition is {condition}, not bool[]")
        results = []
        for region in self.then, self.otherwise:
            taken = [value.type for value in region.inputs]
            require(taken == list(operands), f"a region takes {taken}, not {list(operands)}")
            results.append([value.type for value in region.outputs])
        require(results[0] == results[1], f"the regions give {results[0]} and {results[1]}")
        return tuple(results[0])

    def evaluate(self, run: RunRegion, condition: Array, *operands: Array) -> list[Array]:
        return run(self.then if condition else self.otherwise, operands)

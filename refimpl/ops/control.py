"""Control flow over regions. A region sees only its operands, so a loop is also passed whatever it
only reads."""

from collections.abc import Callable, Sequence

import numpy as np

from refimpl.ir.dims import symbols_in
from refimpl.ir.graph import Graph, Value
from refimpl.ir.op import Control, require
from refimpl.ir.types import BOOL, Array, Sizes, TensorType
from refimpl.loops.steps import Assembler

RunRegion = Callable[[Graph, Sequence[Array], Sizes], list[Array]]
Types = tuple[TensorType, ...]

_TRUTH = TensorType(BOOL, ())


def _results(region: Graph, operands: Sequence[TensorType]) -> Types:
    taken = [value.type for value in region.inputs]
    require(taken == list(operands), f"a region takes {taken}, not {list(operands)}")
    for value in region.outputs:
        require(
            set(symbols_in(*value.type.shape)).isdisjoint(region.bound_symbols),
            f"a region gives {value.type}, whose size is found from data inside it and so means "
            "nothing outside. Reduce it, or write it into an array of a size that is known outside",
        )
    return tuple(value.type for value in region.outputs)


def _require_carried(operands: Types, results: Types) -> None:
    before = operands[: len(results)]
    require(
        before == results, f"the loop starts with {list(before)}, but a step gives {list(results)}"
    )


class If(Control):
    """The results of one of two regions on the operands. The other region does not run."""

    then: Graph
    otherwise: Graph

    def infer(self, condition: TensorType, *operands: TensorType) -> Types:
        require(condition == _TRUTH, f"the condition is {condition}, not {_TRUTH}")
        first, second = _results(self.then, operands), _results(self.otherwise, operands)
        require(first == second, f"the regions give {list(first)} and {list(second)}")
        return first

    def unchanging_operands(self, count: int) -> int:
        return count - 1

    def evaluate(
        self, run: RunRegion, sizes: Sizes, condition: Array, *operands: Array
    ) -> list[Array]:
        return run(self.then if condition else self.otherwise, operands, sizes)

    def lower(self, code: Assembler, results: list[Value], operands: list[Value]) -> None:
        to_otherwise = code.jump(unless=operands[0])
        code.assign(results, code.region(self.then, operands[1:]))
        to_end = code.jump()
        code.land(to_otherwise)
        code.assign(results, code.region(self.otherwise, operands[1:]))
        code.land(to_end)


class While(Control):
    """While `condition` holds of the operands, the results of `body` replace the first of them."""

    condition: Graph
    body: Graph

    def infer(self, *operands: TensorType) -> Types:
        truth = _results(self.condition, operands)
        require(truth == (_TRUTH,), f"the condition is {list(truth)}, not {_TRUTH}")
        _require_carried(operands, results := _results(self.body, operands))
        return results

    def unchanging_operands(self, count: int) -> int:
        return count - len(self.body.outputs)

    def evaluate(self, run: RunRegion, sizes: Sizes, *operands: Array) -> list[Array]:
        count = len(self.body.outputs)
        carried, fixed = list(operands[:count]), list(operands[count:])
        while run(self.condition, carried + fixed, sizes)[0]:
            carried = run(self.body, carried + fixed, sizes)
        return carried

    def lower(self, code: Assembler, results: list[Value], operands: list[Value]) -> None:
        code.assign(results, operands[: len(results)])
        arguments = results + operands[len(results) :]
        with code.loop(keeping=arguments) as go_on_if:
            go_on_if(code.region(self.condition, arguments)[0])
            code.assign(results, code.region(self.body, arguments))


class Scan(Control):
    """`body` once for each row of the `scanned` operands, which come after the `carried` ones.

    Its first results replace the carried operands. Its others are stacked.
    """

    body: Graph
    carried: int
    scanned: int

    def infer(self, *operands: TensorType) -> Types:
        end = self.carried + self.scanned
        require(0 <= self.carried < end <= len(operands), "it needs an operand to scan")
        lengths = {whole.shape[:1] for whole in operands[self.carried : end]}
        require(len(lengths) == 1 and () not in lengths, "the scanned operands need one length")
        rows = (TensorType(whole.dtype, whole.shape[1:]) for whole in operands[self.carried : end])
        results = _results(self.body, [*operands[: self.carried], *rows, *operands[end:]])
        require(len(results) >= self.carried, f"a step must give {self.carried} carried values")
        _require_carried(operands, results[: self.carried])
        (length,) = lengths
        stacked = (TensorType(row.dtype, length + row.shape) for row in results[self.carried :])
        return (*results[: self.carried], *stacked)

    def unchanging_operands(self, count: int) -> int:
        return count - self.carried - self.scanned

    def evaluate(self, run: RunRegion, sizes: Sizes, *operands: Array) -> list[Array]:
        end = self.carried + self.scanned
        carried, scanned = list(operands[: self.carried]), operands[self.carried : end]
        types = [value.type for value in self.body.outputs[self.carried :]]
        stacked = [np.empty((len(scanned[0]), *row.shape_at(sizes)), row.dtype) for row in types]
        for step in range(len(scanned[0])):
            rows = (whole[step, ...] for whole in scanned)
            results = run(self.body, [*carried, *rows, *operands[end:]], sizes)
            carried = results[: self.carried]
            for stack, row in zip(stacked, results[self.carried :], strict=True):
                stack[step] = row
        return carried + stacked

    def lower(self, code: Assembler, results: list[Value], operands: list[Value]) -> None:
        end = self.carried + self.scanned
        carried, stacked = results[: self.carried], results[self.carried :]
        rows = [Value(value.type) for value in self.body.inputs[self.carried : end]]
        code.assign(carried, operands[: self.carried])
        counter, length = code.new_counter(), code.node.inputs[self.carried].type.shape[0]
        with code.loop(keeping=[counter, *results, *operands[self.carried :]]) as go_on_if:
            go_on_if(code.is_below(counter, length))
            for row, whole in zip(rows, operands[self.carried : end], strict=True):
                code.copy(row, whole, counter)
            outcome = code.region(self.body, carried + rows + operands[end:])
            for whole, row in zip(stacked, outcome[self.carried :], strict=True):
                code.copy(whole, row, counter, into_row=True)
            code.assign(carried, outcome[: self.carried])
            code.advance(counter)

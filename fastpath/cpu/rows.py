"""Which values of a row to keep between passes over it, such as the exponentials of a softmax."""

from collections.abc import Collection, Iterator, Sequence

from fastpath.plan.costs import price
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import REDUCTIONS, IndirectIndexing, Instruction, Store
from refimpl.loops.kernel import Kernel

#: The price from which a store and a load are cheaper than computing a value again.
_WORTH_KEEPING = 5


def worth_keeping(kernel: Kernel, vectorised: Collection[Variable]) -> set[int]:
    """The instructions that one pass computes at some cost, and that a later pass needs again."""
    keep: set[int] = set()
    prices: dict[int, int] = {}
    for goals, row in _passes(kernel, vectorised):
        in_row = {
            instruction.result.number: instruction
            for instruction in kernel.instructions
            if instruction.result.loop_level == row
        }
        waiting, computed = [use for goal in goals for use in goal.uses], set[int]()
        while waiting:
            number = waiting.pop()
            if number not in in_row or number in computed:
                continue
            is_costly = prices.get(number, 0) >= _WORTH_KEEPING  # only an earlier pass sets prices
            if is_costly and not isinstance(in_row[number], IndirectIndexing):
                keep.add(number)
            else:
                computed.add(number)
                waiting += in_row[number].uses
        for number in sorted(computed):
            uses = in_row.keys() & in_row[number].uses
            operands = (1 if use in keep else prices[use] for use in uses)
            prices[number] = min(price(in_row[number].op) + sum(operands), 1000)
    return keep


def _passes(
    kernel: Kernel, vectorised: Collection[Variable]
) -> Iterator[tuple[Sequence[Instruction], Variable]]:
    """The innermost loops that run once for each step of the kernel's outer loops, in order."""
    reductions = kernel.all(*REDUCTIONS)
    reduced = {variable for reduction in reductions for variable in reduction.loops}
    passes: list[tuple[Sequence[Instruction], Variable]] = [
        ([reduction], reduction.loops[-1]) for reduction in reductions
    ]
    passes += [(kernel.all(Store), variable) for variable in kernel.variables[-1:]]
    for goals, row in passes:
        is_innermost = all(variable.parent != row for variable in kernel.all_variables)
        runs_once = all(outer not in reduced and outer not in vectorised for outer in row.nest[:-1])
        if row.parent and is_innermost and runs_once:
            yield goals, row

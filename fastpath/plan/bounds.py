"""Removing the check and the wrap from each index that value ranges prove to be inside its axis.

Ranges pass from one kernel to the next through what is stored, so `x[argsort(x)]` has no check.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from refimpl.ir.graph import Value
from refimpl.ir.types import Array, is_float
from refimpl.loops.external import ExternalLaunch
from refimpl.loops.instructions import IndirectIndexing, Instruction, Store
from refimpl.loops.lowering import Launch
from refimpl.loops.ranges import ValueRange, ValueRangeAnalysis
from refimpl.loops.steps import Step


def without_needless_checks(
    steps: Sequence[Step], constants: Mapping[Value, Array]
) -> Iterator[Step]:
    """The same steps. No `indirect_indexing` is removed, so each launch's `indexers` stay valid."""
    launches = [step for step in steps if isinstance(step, Launch)]
    wanted = _sources_of_indices(launches)
    known = {value: ValueRange.of(constants[value]) for value in wanted & constants.keys()}
    stores_left = Counter(value for launch in launches for value in launch.writes)
    for step in steps:
        if (
            not isinstance(step, Launch)
            or isinstance(step, ExternalLaunch)  # what it stores has no known range
            or not _bears_on_indices(step, wanted)
        ):
            yield step
            continue
        # In a loop, a later launch may have stored already. So a range counts only when complete.
        pairs = zip(step.kernel.buffers, step.values, strict=True)
        buffers = {
            buffer: known[value]
            for buffer, value in pairs
            if value in known and not stores_left[value]
        }
        ranges = step.kernel.replay(ValueRangeAnalysis(buffers))
        for store in step.kernel.all(Store):
            value, stored = step.values[store.buffer.number], ranges[store.result.number]
            known[value] = known.get(value, stored) | stored
        stores_left.subtract(step.writes)
        instructions = tuple(
            _relaxed(instruction, ranges) for instruction in step.kernel.instructions
        )
        kernel = dataclasses.replace(step.kernel, instructions=instructions)
        yield dataclasses.replace(step, kernel=kernel)


def _relaxed(instruction: Instruction, ranges: Sequence[ValueRange]) -> Instruction:
    if not isinstance(instruction, IndirectIndexing):
        return instruction
    index = ranges[instruction.value.number]
    check = not index.is_index_into(instruction.size)
    return dataclasses.replace(instruction, check=check, wrap_neg=index.low < 0)


def _sources_of_indices(launches: Sequence[Launch]) -> set[Value]:
    """The stored integers that an index may come from. Most of a model is not worth analysing."""
    wanted: set[Value] = set()
    for launch in reversed(launches):
        if _bears_on_indices(launch, wanted):
            wanted.update(value for value in launch.reads if not is_float(value.type.dtype))
    return wanted


def _bears_on_indices(launch: Launch, wanted: set[Value]) -> bool:
    return bool(launch.kernel.all(IndirectIndexing)) or not wanted.isdisjoint(launch.writes)

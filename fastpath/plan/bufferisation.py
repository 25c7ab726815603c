"""In-place bufferisation: letting a value take over the memory of the one that it updates.

A scatter starts by copying its operand. The launch stays in the plan, and does nothing when it
finds that both sides are the same memory.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence

from fastpath.plan.costs import size_hint
from refimpl.ir.dims import product
from refimpl.ir.graph import Graph, Node, Value
from refimpl.loops.external import ExternalLaunch
from refimpl.loops.indices import steps_taken
from refimpl.loops.instructions import (
    Access,
    Buffer,
    IndirectIndexing,
    Instruction,
    Load,
    Store,
    Temp,
)
from refimpl.loops.kernel import Kernel
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Bind, Jump, RegionLaunch, Step, Swap
from refimpl.ops.movement import Slice
from refimpl.passes.rewriting import Rewriter

#: Fewer elements than this cost less to copy again than a kernel costs to compile.
_LARGE_COPY = 256


def only_copies(kernel: Kernel) -> bool:
    """Whether all that it does is to put each element at the same place in another buffer."""
    in_order = (steps_taken(kernel.variables),)
    calls = [(type(instruction), instruction.indices) for instruction in kernel.instructions]
    return not kernel.ordered and calls == [(Load, in_order), (Store, in_order)]


def copy_assigned_inputs(graph: Graph) -> Graph:
    """Gives `a[...] = b` a kernel, which can write in place. Otherwise b is copied twice."""
    assigned = set(graph.updates.values()).intersection(graph.inputs).difference(graph.updates)
    large = [x for x in graph.inputs if x in assigned and size_hint(x.type.size) >= _LARGE_COPY]
    return _Copier(large).rewrite(graph) if large else graph


class _Copier(Rewriter):
    def __init__(self, inputs: Sequence[Value]) -> None:
        super().__init__()
        self._inputs = inputs

    def rewrite_nodes(self, nodes: Sequence[Node], values: dict[Value, Value]) -> None:
        super().rewrite_nodes(nodes, values)
        for x in self._inputs:
            whole = Slice((0,) * x.type.rank, (1,) * x.type.rank, x.type.shape)
            (values[x],) = self.builder.emit_many(whole, [values[x]])


class InPlaceBufferisation:
    def __init__(self, steps: Sequence[Step], external: Collection[Value]) -> None:
        """`external` buffers, which are in no arena, are not given away."""
        self._steps = steps
        uses = [(value, time) for time, step in enumerate(steps) for value in step.values]
        self._last_use, self._first_use = dict(uses), dict(reversed(uses))
        launches = (step for step in steps if isinstance(step, Launch))
        self._written = {value for launch in launches for value in launch.writes}
        #: For each buffer that is updated in place, the buffer that it finally becomes.
        self.aliases: dict[Value, Value] = {}
        swapped = {value for step in steps if isinstance(step, Swap) for value in step.values}
        for time, step in reversed(list(enumerate(steps))):
            match copy_of(step):
                case old, new if old not in external and self._first_use[new] == time:
                    if old not in swapped and self._may_replace(old, new, time):
                        self.aliases[old] = self.aliases.get(new, new)

    def updates_in_place(
        self, graph: Graph, result_buffers: Sequence[Value]
    ) -> tuple[dict[int, int], int]:
        """The position of each update that may go straight into its input, and that of the input.

        Also the first step that then changes an input. A failed run commits no write, so that step
        comes after all that can fail, and after all loops.
        """
        last_risk = max(_risks(self._steps), default=-1) if graph.updates else -1
        earliest = {last: old for old, last in self.aliases.items()}  # later entries are older
        found, returned, first_overwrite = {}, Counter(result_buffers), len(self._steps)
        for position, old in enumerate(graph.updates, len(graph.outputs)):
            update = result_buffers[position]
            if returned[old] or returned[update] > 1 or update not in self._written:
                continue
            new = earliest.get(update, update)
            time = self._first_use[new]
            change = self._first_change(old, new, time)
            if change > last_risk and self._may_replace(old, new, time):
                found[position] = graph.inputs.index(old)
                first_overwrite = min(first_overwrite, change)
        return found, first_overwrite

    def _first_change(self, old: Value, new: Value, time: int) -> int:
        return time + 1 if copy_of(self._steps[time]) == (old, new) else time

    def _may_replace(self, old: Value, new: Value, time: int) -> bool:
        """Whether `new`, which is first written at this time, spoils nothing still to be read."""
        time, last_use = self._first_change(old, new, time), self._last_use.get(old, -1)
        return last_use < time or (
            last_use == time and is_elementwise_update(self._steps[time], old, new)
        )


def copy_of(step: object) -> tuple[Value, Value] | None:
    """The original and the copy, if the step makes a whole one."""
    if not isinstance(step, Launch) or not only_copies(step.kernel):
        return None
    (old,), (new,) = step.reads, step.writes
    count = product(variable.extent for variable in step.kernel.variables)
    return (old, new) if old.type.size == new.type.size == count else None


def is_elementwise_update(step: Step, old: Value, new: Value) -> bool:
    """Whether each element of `old` is read only by the iteration that writes it in `new`."""
    if type(step) is not Launch:
        return False
    if step.kernel.ordered or any(instruction.loops for instruction in step.kernel.instructions):
        return False
    pairs = ((access, step.values[access.buffer.number]) for access in step.kernel.all(Access))
    found = [(type(access), value, access.index) for access, value in pairs if value in (old, new)]
    return bool(found) and found == [(Load, old, found[0][2]), (Store, new, found[0][2])]


def _risks(steps: Sequence[Step]) -> Iterator[int]:
    """The steps that may already have written when a check fails, or when the run pauses."""
    passed: set[Hashable] = set()
    end_of_regions = 0
    for time, step in enumerate(steps):
        if isinstance(step, Jump):
            end_of_regions = max(end_of_regions, time + 1, step.target)
        if time < end_of_regions or isinstance(step, Bind):
            yield time
        elif isinstance(step, Launch):  # a guard outside all regions is checked before the run
            meanings = {_meaning(step, check) for check in _checks(step.kernel)}
            if isinstance(step, RegionLaunch):
                yield from [time] * bool(step.indexers)
            elif isinstance(step, ExternalLaunch) or _may_fail_midway(step.kernel):
                yield time
            elif not meanings <= passed:
                yield time - 1
            passed |= meanings


def _checks(kernel: Kernel) -> list[Instruction]:
    return [index for index in kernel.all(IndirectIndexing) if index.check]


def _may_fail_midway(kernel: Kernel) -> bool:
    """Whether a check may fail after a store. One that is in no loop and comes first cannot."""
    first_store = kernel.all(Store)[0].result.number
    return any(
        check.result.loop_level or check.result.number > first_store for check in _checks(kernel)
    )


def _meaning(launch: Launch, check: Instruction) -> Hashable:
    """Equal for two checks of the same index, in kernels that have the same loops."""
    instructions = launch.kernel.needed_for(check.result.number)
    order = {instruction.result.number: at for at, instruction in enumerate(instructions)}

    def portable(argument: Hashable) -> Hashable:
        if isinstance(argument, Buffer):
            return launch.values[argument.number]
        return order[argument.number] if isinstance(argument, Temp) else argument

    return launch.kernel.variables, *(
        (instruction.op, *map(portable, instruction.arguments)) for instruction in instructions
    )

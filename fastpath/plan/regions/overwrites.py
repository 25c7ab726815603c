"""What fusion must respect in a region, so that updates there can be made in place.

Fusion delays a read until its consumer runs. If the array has been updated by then, its old version
must be kept, and a loop that wrote one element would copy them all.
"""

from collections.abc import Iterator

from fastpath.plan.costs import size_hint
from fastpath.plan.regions.dependence import Box, are_disjoint, box_of
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Control, Pattern
from refimpl.ops.control import If
from refimpl.ops.indexed import Scatter, UpdateSlice
from refimpl.ops.movement import Reshape


class Overwrites:
    def __init__(self, graph: Graph | None) -> None:
        """With no graph, it asks nothing."""
        #: For a value, the position of the last node that may compute it.
        self._deadlines: dict[Value, int] = {}
        #: The values that an update must not compute as it writes.
        self._stored: set[Value] = set()
        self._graph = graph
        if graph is None:
            return
        overwritten: dict[Value, int] = {}
        for position, node in reversed(list(enumerate(graph.nodes))):
            overwritten |= {self._array_of(x): position for x in _updated_by(node)}
            if isinstance(node.op, UpdateSlice | Scatter):
                self._stored.update(self._unsafe_reads(node))
        inherited: dict[Value, int] = {}
        for position, node in enumerate(graph.nodes):
            if node.op.pattern in (None, Pattern.STAGED) or not node.inputs:
                continue
            direct = [
                overwritten[array]
                for x in node.inputs
                if (array := self._array_of(x)) in overwritten
            ]
            times = [*direct, *(inherited[x] for x in node.inputs if x in inherited)]
            if times := [time for time in times if time > position]:
                inherited[node.outputs[0]] = min(times)
                # Another view costs nothing to put off, and a broadcast would be large to store.
                if node.op.pattern is not Pattern.VIEW or (direct and box_of(node)):
                    self._deadlines[node.outputs[0]] = min(times)

    def allows(self, value: Value, position: int) -> bool:
        """Whether a kernel at this position may compute the value."""
        return value not in self._stored and position <= self._deadlines.get(value, position)

    def is_safe_in_place(self, update: Node) -> bool:
        return (
            self._graph is not None
            and isinstance(update.op, UpdateSlice | Scatter)
            and not self._reads_whole(update)
        )

    def _reads_whole(self, update: Node) -> bool:
        """Whether it reads its own array with no node between that could be stored."""
        array = self._array_of(update.inputs[0])
        return any(self._array_of(x) is array for x in update.inputs[1:])

    def _array_of(self, value: Value) -> Value:
        assert self._graph is not None
        while (node := self._graph.producers.get(value)) and isinstance(node.op, Reshape):
            value = node.inputs[0]
        return value

    def _unsafe_reads(self, update: Node) -> Iterator[Value]:
        """What to store first, so that no element is read after it has been overwritten."""
        assert self._graph is not None
        array, written, new = self._array_of(update.inputs[0]), box_of(update), update.inputs[1]
        if new.type.size == 1:
            return
        # Each is an operand of the update, a value behind it, and whether their elements line up.
        pending, seen = [(x, x, x is new) for x in update.inputs[1:]], set()
        while pending:
            if (entry := pending.pop()) in seen:
                continue
            seen.add(entry)
            operand, value, is_aligned = entry
            node = self._graph.producers.get(value)
            if node is None or node.op.pattern in (None, Pattern.STAGED):
                continue
            if value in self._graph.outputs:  # which is stored anyway
                operand = value
            reads_array = any(self._array_of(x) is array for x in node.inputs)
            if not reads_array or isinstance(node.op, Reshape):
                keeps_places = isinstance(node.op, Reshape) or (
                    node.op.pattern is Pattern.POINTWISE and node.op.name != "pad"
                )
                pending += [(operand, x, is_aligned and keeps_places) for x in node.inputs]
            elif not (
                node.inputs[0] is update.inputs[0]
                and _is_harmless(box_of(node), written, is_aligned)
            ):
                is_smaller = 2 * size_hint(value.type.size) <= size_hint(operand.type.size)
                yield value if is_smaller else operand


def _is_harmless(read: Box | None, written: Box | None, is_aligned: bool) -> bool:
    if read is None or written is None:
        return False
    # Two rows are either the same row or apart.
    pairs = zip(read, written, strict=True)
    return (is_aligned and all(a == b or a[2] == b[2] == 1 for a, b in pairs)) or are_disjoint(
        read, written
    )


def _updated_by(node: Node) -> list[Value]:
    if isinstance(node.op, UpdateSlice | Scatter):
        return [node.inputs[0]]
    if isinstance(node.op, Control):
        types = {value.type for value in node.outputs if value.type.rank}
        changing = node.inputs[: len(node.inputs) - node.op.unchanging_operands(len(node.inputs))]
        return [
            x for x in (node.inputs if isinstance(node.op, If) else changing) if x.type in types
        ]
    return []

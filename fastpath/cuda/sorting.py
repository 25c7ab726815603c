"""A stable merge sort of a row by its group of threads, in scratch memory.

To merge two runs, each element finds by bisection how many of the other run come before it. So
every element moves on its own, and a row may have any length.
"""

from fastpath.cuda.groups import Group
from fastpath.cuda.scalars import working
from fastpath.loopir.builder import Builder
from fastpath.loopir.lowering import variable_of
from fastpath.loopir.reductions import beats
from fastpath.loopir.statements import Barrier
from fastpath.loopir.values import Compare, Intrinsic, Ramp, Value, load
from refimpl.ir.dims import Dim, minimum
from refimpl.ir.types import INT64
from refimpl.loops.instructions import Sort


class MergeSort:
    def __init__(self, out: Builder, sort: Sort, group: Group, number: Dim, member: Dim) -> None:
        """`number` is that of the group within its block."""
        self.out, self.sort, self.size, self.member = out, sort, group.size, member
        self.length, name = sort.variable.extent, sort.result.number
        room = group.per_block * self.length
        self.keys = out.allocate(f"keys{name}", working(sort.value.dtype), room)
        #: For each group, two rows of positions, of which one is merged into the other.
        self.order = out.allocate(f"order{name}", INT64, 2 * room)
        block = out.let("block", Intrinsic("block_index", (), INT64))
        self.start = out.let(f"start{name}", block * room + number * self.length)
        self.merged = out.mutable(f"merged{name}", 2 * self.start)

    def add(self) -> None:
        at = self.sort.variable.expr
        key = variable_of(self.sort.value).cast(self.keys.dtype)
        self.out.store(self.keys, self.start + at, key)
        self.out.store(self.order, self.merged + at, Ramp(at))

    def merge(self) -> None:
        out, width = self.out, self.out.mutable("width", 1)
        barriers = [Barrier()] * (self.size > 1)
        out.add(*barriers)
        with out.repeat_while(Compare(width, "<", self.length)):
            spare = out.let("spare", 4 * self.start + self.length - self.merged)
            with out.loop("place", self.member, self.length, self.size) as place:
                self.move(place, width, spare)
            out.add(*barriers)
            out.set(self.merged, spare)
            out.set(width, 2 * width)

    def move(self, place: Dim, width: Dim, spare: Dim) -> None:
        out = self.out
        item = out.assign("item", self.item(place))
        key = out.assign("key", self.key_of(item))
        own_run = out.let("own_run", Ramp(place) & Ramp(-width))
        other_run = out.let("other_run", Ramp(own_run) ^ Ramp(width))
        least = out.let("least", minimum(other_run, self.length))
        low = out.mutable("low", least)
        high = out.mutable("high", minimum(other_run + width, self.length))
        with out.repeat_while(Compare(low, "<", high)):
            middle = out.let("middle", (low + high) // 2)
            other = out.assign("other_key", self.key_of(self.item(middle)))
            wins_tie = Compare(other_run, "<", own_run) & ~beats("max", other, key)
            with out.when(beats("max", key, other) | wins_tie):
                out.set(low, middle + 1)
            with out.otherwise():
                out.set(high, middle)
        in_own_run, pair = place - own_run, minimum(own_run, other_run)
        out.store(self.order, spare + pair + in_own_run + low - least, item)

    def item(self, place: Dim) -> Value:
        return load(self.order, self.merged + place)

    def key_of(self, item: Value) -> Value:
        return load(self.keys, self.start + self.out.let("item_at", item))

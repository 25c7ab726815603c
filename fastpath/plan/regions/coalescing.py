"""Copy coalescing, as in a register allocator: the two sides of a copy in a region share a buffer,
unless one is written while the other is live. What a loop carries is then updated in place.

A large copy that remains, and whose source is dead after it, becomes a swap of two addresses.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

from fastpath.plan.bufferisation import copy_of, is_elementwise_update
from fastpath.plan.costs import size_hint
from fastpath.plan.regions.structure import Block, Branch, Item, Loop, mapped, renamed, walk
from refimpl.ir.graph import Value
from refimpl.loops.external import ExternalLaunch
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Swap


class Liveness:
    def __init__(self, block: Block, results: Collection[Value]) -> None:
        #: By the id of each launch: the values that may be read after it.
        self.after: dict[int, frozenset[Value]] = {}
        self._first_writer: dict[Value, Item] = {}
        for item in walk(block):
            for value in (
                item.writes if isinstance(item, Launch) else item.values * isinstance(item, Loop)
            ):
                self._first_writer.setdefault(value, item)
        self._before(block, frozenset(results))

    def _before(self, block: Block, live: frozenset[Value]) -> frozenset[Value]:
        for item in reversed(block):
            if isinstance(item, Launch):
                self.after[id(item)] = live
                # Any later launch that is no whole copy may write only a part.
                whole = {x for x in item.writes if self._first_writer[x] is item or copy_of(item)}
                live = live - whole | {*item.reads, *(x for x in item.writes if x not in whole)}
            elif isinstance(item, Branch):
                live = (
                    self._before(item.then, live)
                    | self._before(item.otherwise, live)
                    | {item.truth}
                )
            elif isinstance(item, Loop):
                at_head: frozenset[Value] | None = None
                found = frozenset[Value]()
                while found != at_head:
                    at_head = found
                    found = self._before(
                        item.test, live | self._before(item.body, at_head) | {item.truth}
                    )
                live = found - {
                    x
                    for x in item.entry.values
                    if self._first_writer[x] is item and x in self._written_in(item)
                }
            else:
                live |= set(item.values)
        return live

    @staticmethod
    def _written_in(loop: Loop) -> set[Value]:
        return {x for item in walk(loop.body) if isinstance(item, Launch) for x in item.writes}


def _in_regions(block: Block, depth: int = 0) -> Iterator[tuple[int, Launch]]:
    for item in block:
        if isinstance(item, Loop | Branch):
            for inner in item.blocks:
                yield from _in_regions(inner, depth + 1 + isinstance(item, Loop))
        elif depth and isinstance(item, Launch):
            yield depth, item


def coalesced(block: Block, results: Collection[Value], read_only: Collection[Value]) -> list[Item]:
    """`results` keep their names, and so do the `read_only` values, which share with none."""
    copies = [(depth, pair) for depth, launch in _in_regions(block) if (pair := copy_of(launch))]
    if not copies:
        return list(block)
    live_after, writers = Liveness(block, results).after, defaultdict(list)
    for launch in (item for item in walk(block) if isinstance(item, Launch)):
        for value in launch.writes:
            writers[value].append(launch)
    classes = {value: {value} for _, pair in copies for value in pair}

    def spoils(written: set[Value], other: set[Value]) -> bool:
        for value in written:
            for launch in writers[value]:
                if (pair := copy_of(launch)) and pair[0] in other:
                    continue  # both hold the same
                is_read = any(
                    not _may_overwrite(launch, old, value)
                    for old in other.intersection(launch.values)
                )
                if is_read or not other.isdisjoint(live_after[id(launch)]):
                    return True
        return False

    for _, (old, new) in sorted(
        copies, key=lambda copy: (-copy[0], -size_hint(copy[1][0].type.size))
    ):
        first, second = classes[old], classes[new]
        both = first | second
        is_free = both.isdisjoint(read_only) and len(both.intersection(results)) < 2
        if (
            first is not second
            and is_free
            and not spoils(first, second)
            and not spoils(second, first)
        ):
            classes |= dict.fromkeys(both, both)
    order = {
        value: at
        for at, value in enumerate(
            dict.fromkeys([*results, *(x for item in walk(block) for x in item.values)])
        )
    }
    names = {value: min(members, key=order.__getitem__) for value, members in classes.items()}

    def change(item: Item) -> list[Item]:
        pair = copy_of(item := renamed(item, names))
        return [] if pair and pair[0] is pair[1] else [item]

    return mapped(block, change)


def _may_overwrite(launch: Launch, old: Value, new: Value) -> bool:
    """Whether the launch is still right if it reads `old` from the memory that it writes."""
    if isinstance(launch, ExternalLaunch) or old in launch.writes:
        return False
    is_scalar = type(launch) is Launch and not launch.kernel.variables
    return is_scalar or launch.updates_in_place or is_elementwise_update(launch, old, new)


#: Fewer bytes than this are copied, which lets their loop be one kernel.
_WORTH_SWAPPING = 4096


def swappable(
    block: Block, results: Collection[Value], read_only: Collection[Value]
) -> dict[int, Swap]:
    """By the id of each copy in a loop that may be a swap instead: that swap."""
    live_after, swaps = Liveness(block, results).after, {}
    for loop in (item for item in walk(block) if isinstance(item, Loop)):
        for launch in loop.body:
            if (pair := copy_of(launch)) and pair[0] not in live_after[id(launch)]:
                is_large = (
                    size_hint(pair[0].type.size) * pair[0].type.dtype.itemsize >= _WORTH_SWAPPING
                )
                if is_large and pair[0] not in read_only and pair[0].type.size == pair[1].type.size:
                    swaps[id(launch)] = Swap(pair)
    return swaps

"""Arenas: by liveness analysis, values whose lives do not overlap take turns in one slot.

A call has one arena for the sizes that it knows at its start. Each size that is bound from data
opens a *scope*, with another arena for the values that could not be measured before.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fastpath.plan.costs import size_hint
from refimpl.ir.dims import Dim
from refimpl.ir.graph import Value
from refimpl.ir.types import Array
from refimpl.loops.steps import Step, Swap

ALIGNMENT = 64


def aligned(size: Dim) -> Dim:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def aligned_bytes(count: int) -> Array:
    """Zeroed memory that starts on a cache line."""
    raw = np.zeros(count + ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + count]


@dataclass(eq=False)
class Slot:
    scope: int
    #: The size in bytes of each buffer that it holds.
    sizes: set[Dim] = field(default_factory=set)


@dataclass(frozen=True)
class Arenas:
    #: A buffer that is updated in place to become a result uses that result's memory, and no slot.
    slot_of: dict[Value, Slot | Value]
    slots: list[Slot]

    def slots_in(self, scope: int) -> list[Slot]:
        return [slot for slot in self.slots if slot.scope == scope]


def plan_arenas(
    steps: Sequence[Step],
    external: Collection[Value],
    aliases: Mapping[Value, Value],
    scope_of: Callable[..., int],
) -> Arenas:
    """Slots for the values of `steps`, but for `external` buffers. Aliases share one slot."""
    uses = [dict.fromkeys(aliases.get(value, value) for value in step.values) for step in steps]
    last_use = {value: time for time, used in enumerate(uses) for value in used}
    swaps = (step for step in steps if isinstance(step, Swap))
    #: Their addresses move, so no other value may count on them.
    swapped = {value for swap in swaps for value in swap.values}
    slot_of: dict[Value, Slot] = {}
    slots: list[Slot] = []
    free_in: dict[int, list[Slot]] = defaultdict(list)
    for time, used in enumerate(uses):
        values = [value for value in used if value not in external]
        for value in (value for value in values if value not in slot_of):
            size, scope = value.type.size * value.type.dtype.itemsize, scope_of(*value.type.shape)
            if not (free := [] if value in swapped else free_in[scope]):
                slots.append(Slot(scope))
                free.append(slots[-1])
            # The most recently freed of the best fits, since that one may still be in the cache.
            slot_of[value] = best = min(reversed(free[-64:]), key=lambda slot: _misfit(slot, size))
            free.remove(best)
            best.sizes.add(size)
        ending = (value for value in values if last_use[value] == time and value not in swapped)
        for slot in map(slot_of.__getitem__, ending):
            free_in[slot.scope].append(slot)
    shared = {old: slot_of.get(new, new) for old, new in aliases.items()}
    return Arenas({**slot_of, **shared}, slots)


def _misfit(slot: Slot, size: Dim) -> tuple[int, int]:
    """How much the slot would grow, and then how much of it would be wasted."""
    room = max(map(size_hint, slot.sizes), default=0)
    return max(size_hint(size) - room, 0), room

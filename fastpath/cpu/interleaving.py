"""Interleaved accesses: strided ones that fill each other's gaps become one, and shuffles.

Before: `y[2*i::2] = a; y[2*i + 1::2] = b`. After: `y[2*i:] = shuffle(a, b)`. Loads are the same.
Complex numbers and the last stage of an FFT are laid out so.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fastpath.cpu.target import Target
from fastpath.loopir.reductions import Accumulate
from fastpath.loopir.statements import (
    Assign,
    Block,
    For,
    Function,
    Kind,
    Let,
    Statement,
    Store,
    parts_of,
    rewrite,
)
from fastpath.loopir.values import Access, Gather, LaneMask, Load, Ramp, Value, Var
from fastpath.plan.indices import stride
from refimpl.ir.dims import Dim
from refimpl.loops import instructions as ins
from refimpl.loops.indices import Variable
from refimpl.loops.kernel import Kernel

_STEPS = (2, 3, 4)
#: The lowest of some accesses that leave no gaps, and where in their block they all are.
_Group = tuple[Access, list[int]]


def has_interleaved_stores(kernel: Kernel, variable: Variable) -> bool:
    """Whether the stores with a short step along this loop leave no gaps between them."""
    places = {(store.buffer, store.index) for store in kernel.all(ins.Store)}
    for buffer, index in places:
        if isinstance(step := stride(index, variable), int) and step in _STEPS:
            runs = (range(first, first + step) for first in range(1 - step, 1))
            if not any(all((buffer, index + at) in places for at in run) for run in runs):
                return False
    return True


def merge_interleaved(function: Function, target: Target) -> Function:
    """For a kernel's loop nest, which sets each variable once.

    Loads move up and stores move down, so an update in place still reads before it writes.
    """

    def merged(statement: Statement) -> Block:
        is_vector_loop = isinstance(statement, For) and statement.kind is Kind.VECTOR
        blocks = (_merged(block, is_vector_loop, target) for block in statement.blocks)
        return (statement.with_blocks(*blocks),)

    return rewrite(function, merged)


def _merged(block: Block, is_vector_loop: bool, target: Target) -> Block:
    if not (groups := list(_groups(block))):
        return block
    order: Sequence[int] = range(groups[0][0].lanes)
    if is_vector_loop and _has_free_lanes(block, groups):
        order = _unpacked_order(groups[0][0], target)
    new = [[statement] for statement in block]
    for first, places in groups:
        step, members = first.step, [block[place] for place in places]
        live = None if first.live is None else first.live * step
        whole = Access(first.buffer, first.index, first.lanes * step, live)
        for place in places:
            new[place] = []
        if values := [member.value for member in members if isinstance(member, Store)]:
            new[max(places)] = [Store(whole, _zipped(values, order))]
        else:
            variables = [member.target for member in members if isinstance(member, Assign)]
            loaded = Var(f"around_{variables[0].name}", first.buffer.dtype, whole.lanes)
            new[min(places)] = [Assign(loaded, Load(whole))]
            new[min(places)] += [
                Assign(variable, loaded.shuffle(lane * step + offset for lane in order))
                for offset, variable in enumerate(variables)
            ]
    return tuple(statement for statements in new for statement in statements)


def _has_free_lanes(block: Block, groups: Sequence[_Group]) -> bool:
    """Whether only the merged accesses can tell which lane takes which step of the loop."""
    merged = {place for first, places in groups if first.step == 2 for place in places}

    def can_tell(part: object) -> bool:
        if isinstance(part, Accumulate):
            return part.live is not None or isinstance(
                part.instruction, ins.Scan | ins.ArgReduction
            )
        if isinstance(part, Statement):
            return not isinstance(part, Let | Assign)
        return isinstance(part, Load | Gather | Ramp | LaneMask) and part.lanes > 1

    rest = [statement for place, statement in enumerate(block) if place not in merged]
    stored = [statement.value for statement in block if isinstance(statement, Store)]
    return not any(map(can_tell, parts_of((*rest, *stored))))


def _unpacked_order(pairs: Access, target: Target) -> Sequence[int]:
    """The order that x86's unpack leaves, which never moves an element out of its 16 bytes."""
    itemsize = pairs.buffer.dtype.itemsize
    per_register, run = target.vector_bytes // itemsize, 8 // itemsize
    if pairs.lanes % per_register:
        return range(pairs.lanes)
    order = np.arange(pairs.lanes).reshape(-1, 2, target.vector_bytes // 16, run)
    return [int(lane) for lane in order.swapaxes(1, 2).flat]


def _groups(block: Block) -> Iterator[_Group]:
    kinds: dict[tuple[type, Access], dict[Dim, int]] = defaultdict(dict)
    for place, statement in enumerate(block):
        if (access := _access_of(statement)) and access.step in _STEPS:
            kinds[type(statement), replace(access, index=0)][access.index] = place
    for (_, access), places in kinds.items():
        for index in list(places):
            members = [index + offset for offset in range(access.step)]
            if all(member in places for member in members):
                yield replace(access, index=index), list(map(places.pop, members))


def _access_of(statement: Statement) -> Access | None:
    match statement:
        case Store(access, _, None) | Assign(_, Load(access, None)):
            return access
    return None


def _zipped(values: Sequence[Value], order: Sequence[int]) -> Value:
    """Step 0 of each value, then step 1 of each, and so on. `order` has the step of each lane."""
    lanes, parts = len(order), range(len(values))
    picks = [part * lanes + order.index(step) for step in range(lanes) for part in parts]
    first, second, *others = (value.splat(lanes) for value in values)
    if others:
        both = range(2 * lanes)
        first, second = first.shuffle(both, second), others[0].shuffle(both, others[-1])
    return first.shuffle(picks, second)

"""Interleaved accesses: strided ones that fill each other's gaps become one, and shuffles.

Before: `y[2*i::2] = a; y[2*i + 1::2] = b`. After: `y[2*i:] = shuffle(a, b)`. Loads are the same.
Complex numbers and the last stage of an FFT are laid out so.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastpath.loopir.statements import Assign, Block, Function, Statement, Store
from fastpath.loopir.values import Access, Load, Value, Var
from fastpath.plan.indices import stride
from refimpl.ir.dims import Dim
from refimpl.loops import instructions as ins
from refimpl.loops.indices import Variable
from refimpl.loops.kernel import Kernel

_STEPS = (2, 3, 4)


def has_interleaved_stores(kernel: Kernel, variable: Variable) -> bool:
    """Whether the stores with a short step along this loop leave no gaps between them."""
    places = {(store.buffer, store.index) for store in kernel.all(ins.Store)}
    for buffer, index in places:
        if isinstance(step := stride(index, variable), int) and step in _STEPS:
            runs = (range(first, first + step) for first in range(1 - step, 1))
            if not any(all((buffer, index + at) in places for at in run) for run in runs):
                return False
    return True


def merge_interleaved(function: Function) -> Function:
    """For a kernel's loop nest, which sets each variable once.

    Loads move up and stores move down, so an update in place still reads before it writes.
    """
    return replace(function, body=_merged(function.body))


def _merged(block: Block) -> Block:
    new = [[old.with_blocks(*map(_merged, old.blocks))] for old in block]
    for first, places in _groups(block):
        step, members = first.step, [block[place] for place in places]
        live = None if first.live is None else first.live * step
        whole = Access(first.buffer, first.index, first.lanes * step, live)
        for place in places:
            new[place] = []
        if values := [member.value for member in members if isinstance(member, Store)]:
            new[max(places)] = [Store(whole, _zipped(values, first.lanes))]
        else:
            targets = [member.target for member in members if isinstance(member, Assign)]
            loaded = Var(f"around_{targets[0].name}", first.buffer.dtype, whole.lanes)
            new[min(places)] = [Assign(loaded, Load(whole))] + [
                Assign(target, loaded.shuffle(range(offset, whole.lanes, step)))
                for offset, target in enumerate(targets)
            ]
    return tuple(statement for statements in new for statement in statements)


def _groups(block: Block) -> Iterator[tuple[Access, list[int]]]:
    """The lowest access of each full group, and where in the block its members are."""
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


def _zipped(values: Sequence[Value], lanes: int) -> Value:
    """Lane 0 of each value, then lane 1 of each, and so on."""
    picks = [part * lanes + lane for lane in range(lanes) for part in range(len(values))]
    first, second, *others = (value.splat(lanes) for value in values)
    if others:
        both = range(2 * lanes)
        first, second = first.shuffle(both, second), others[0].shuffle(both, others[-1])
    return first.shuffle(picks, second)

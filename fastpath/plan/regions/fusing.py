"""Choosing the loops that become one kernel, with their scalars in registers.

That suits small work, for which a launch would cost more than the work does, and a loop whose steps
threads can share. Any other loop with large work in it stays a loop of launches.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from fastpath.plan.bufferisation import copy_of
from fastpath.plan.costs import price
from fastpath.plan.regions.dependence import Independence, independence
from fastpath.plan.regions.structure import Block, Branch, Item, Loop, flat, walk
from refimpl.ir.dims import Dim, Symbol, minimum, product, substitute, symbols_in
from refimpl.ir.graph import Node, Value
from refimpl.ir.ranges import UP, Ranges
from refimpl.loops.external import ExternalLaunch
from refimpl.loops.instructions import Buffer, Dot
from refimpl.loops.kernel import Kernel
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Bind, Guard, RegionLaunch, Swap

#: In vector additions: work that two threads would share, and work between two looks for Ctrl-C.
_LARGE_WORK, _LONG_WORK = 12_000, 1 << 27
#: What a size that is not known yet is taken to be, and the steps of a loop that has no count.
_SIZE_HINT, _STEPS_HINT = 512, 32
_MAX_LAUNCHES = 600


@dataclass(frozen=True, eq=False, repr=False)
class RegionKernel(Kernel):
    """It has steps in place of instructions. Its buffers hold the `parameters`."""

    block: Block
    parameters: tuple[Value, ...]
    written: frozenset[Value]
    #: The other values, each with the most elements that it can have.
    temporaries: Mapping[Value, Dim]
    #: The limits of the sizes that it binds, and how the steps of each counted loop may run.
    ranges: Ranges
    independence: Mapping[Symbol, Independence]
    work: Dim
    #: If it is given, a launch takes no more steps than this of the one loop that it is.
    steps_per_launch: int | None = None

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.buffers

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(own for own in self.buffers if self.parameters[own.number] in self.written)

    @property
    def inner_symbols(self) -> tuple[Symbol, ...]:
        return tuple(symbol for symbol, _ in self.ranges.limits)

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        dims = [self.work, *self.temporaries.values(), *(x.type.size for x in self.parameters)]
        for item in walk(self.block):
            if isinstance(item, Launch):
                dims += [symbol.expr for symbol in item.kernel.symbols]
            elif isinstance(item, Guard):
                dims += item.check.left, item.check.right
            elif isinstance(item, Loop) and item.counter:
                dims.append(item.counter.count)
        dims += [limit for _, limit in self.ranges.limits if limit is not None]
        return tuple(symbol for symbol in symbols_in(*dims) if symbol not in self.inner_symbols)

    def _describe(self) -> str:
        from fastpath.plan.printing import format_region

        return format_region(self)


def checks_in(block: Block) -> list[Node]:
    """The node to blame for each way in which these steps may fail, in order."""
    counters = {
        item.counter.symbol for item in walk(block) if isinstance(item, Loop) and item.counter
    }
    found: list[Node] = []
    for item in walk(block):
        if isinstance(item, Launch):
            found += item.indexers
        elif isinstance(item, Guard) or (isinstance(item, Bind) and item.symbol not in counters):
            found.append(item.node)
    return found


def _hint(dim: Dim | None) -> int:
    if dim is None:
        return _SIZE_HINT
    return max(int(substitute(dim, dict.fromkeys(symbols_in(dim), _SIZE_HINT))), 0)


def _ranges_in(block: Block, ranges: Ranges) -> Ranges:
    """`ranges` and those of the sizes that the block binds. Each has a name of its own."""
    for item in walk(block):
        if isinstance(item, Loop):
            ranges = item.ranges_inside(ranges)
        elif isinstance(item, Bind) and item.symbol not in dict(ranges.limits):
            ranges = ranges.with_limit(item.symbol, None)
    return ranges


def _work(block: Block, inner: Ranges) -> Dim:
    """An estimate in vector additions, that mentions none of the `inner` sizes."""

    def largest(dim: Dim) -> Dim:
        return _STEPS_HINT if (bound := inner.bound(dim, UP)) is None else bound

    total: Dim = 0
    for item in block:
        if isinstance(item, Launch):
            own: Dim = 0
            for instruction in item.kernel.instructions:
                loop = instruction.loops[-1] if instruction.loops else instruction.result.loop_level
                steps = product(largest(outer.extent) for outer in loop.nest) if loop else 4
                own = own + price(instruction.op) * steps
            total = total + own // (16 if item.kernel.all(Dot) else 8) + 1
        elif isinstance(item, Loop):
            steps = largest(item.counter.count) if item.counter else _STEPS_HINT
            total = total + steps * _work(
                item.body if item.counter else [*item.test, *item.body], inner
            )
        elif isinstance(item, Branch):
            total = total + _work([*item.then, *item.otherwise], inner)
    return total


class _Fuser:
    def __init__(self, block: Block, external: Collection[Value]) -> None:
        self._uses, self._external = _uses_in(block), external
        self._independence: dict[Symbol, Independence] = {}
        self._analyse(block, Ranges())

    def _analyse(self, block: Block, ranges: Ranges) -> None:
        for item in block:
            if isinstance(item, Branch):
                self._analyse([*item.then, *item.otherwise], ranges)
            elif isinstance(item, Loop):
                if item.counter and item.entry.loop and _is_updated_in_place(item):
                    found = independence(item.entry.loop, item.counter, ranges)
                    # One region may be that of several nodes.
                    symbol = item.counter.symbol
                    self._independence[symbol] = min(found, self._independence.get(symbol, found))
                self._analyse(item.body, item.ranges_inside(ranges))

    def block(self, block: Block, ranges: Ranges, is_in_loop: bool) -> list[Item]:
        """Outside loops only a loop is fused, since a launch more or less does not matter there."""
        result: list[Item] = []
        for is_small, run in groupby(block, lambda item: self._is_small(item, ranges)):
            items = list(run)
            is_worthwhile = (
                is_in_loop and is_small and (len(items) > 1 or isinstance(items[0], Branch))
            )
            if (
                is_worthwhile
                and not any(map(self._is_long, items))
                and (fused := self._launch(items))
            ):
                result.append(fused)
            else:
                result += (self._item(item, is_small, ranges, is_in_loop) for item in items)
        return result

    def _item(self, item: Item, is_small: bool, ranges: Ranges, is_in_loop: bool) -> Item:
        if isinstance(item, Branch):
            return item.with_blocks(*(self.block(arm, ranges, is_in_loop) for arm in item.blocks))
        if not isinstance(item, Loop):
            return item
        if self._is_shared(item, ranges) and (fused := self._launch([item])):
            return fused
        if is_small and not self._is_long(item) and (fused := self._launch([item])):
            return fused
        # The runner attends to Ctrl-C between launches, so a long loop is a loop of them.
        step = _hint(_work(item.body, _ranges_in([item], Ranges())))
        if is_small and (fused := self._launch([item], max(_LONG_WORK // 8 // max(step, 1), 1))):
            return replace(item, body=[fused], counter=None)
        inside = item.ranges_inside(ranges)
        return item.with_blocks(
            self.block(item.test, ranges, True), self.block(item.body, inside, True)
        )

    def _is_long(self, item: Item) -> bool:
        if not isinstance(item, Loop):
            return False
        if item.counter is None:
            return not item.test or not _has_effect(
                item.test
            )  # a test that may fail is not run twice
        return (
            not isinstance(work := _work([item], _ranges_in([item], Ranges())), int)
            or work > _LONG_WORK
        )

    def _is_small(self, item: Item, ranges: Ranges) -> bool:
        """Whether it is best done by one thread, inside some loop's kernel."""
        if isinstance(item, Bind | Swap | ExternalLaunch):
            return False
        return not any(self._is_large(inner, _ranges_in([item], ranges)) for inner in walk([item]))

    def _is_large(self, item: Item, ranges: Ranges) -> bool:
        if isinstance(item, Launch) and not isinstance(item, ExternalLaunch):
            return _hint(_work([item], ranges)) >= _LARGE_WORK
        return isinstance(item, Swap | ExternalLaunch) or (
            isinstance(item, Loop) and self._is_shared(item, ranges)
        )

    def _is_shared(self, loop: Loop, ranges: Ranges) -> bool:
        if (
            not loop.counter
            or self._independence.get(loop.counter.symbol) is not Independence.THREADS
        ):
            return False
        ranges = (
            ranges if loop.counter.symbol in dict(ranges.limits) else _ranges_in([loop], ranges)
        )
        if _hint(_work([loop], ranges)) < _LARGE_WORK:
            return False
        has_few_steps = _hint(ranges.bound(loop.counter.count, UP)) < 8
        return not (
            has_few_steps and any(self._is_large(inner, ranges) for inner in walk(loop.body))
        )

    def _launch(self, block: Block, steps_per_launch: int | None = None) -> Launch | None:
        """One launch for these steps, if their temporaries have a bounded size."""
        items, uses, inner = list(walk(block)), _uses_in(block), _ranges_in(block, Ranges())
        launches = [item for item in items if isinstance(item, Launch)]
        needs_runner = any(isinstance(item, Swap | ExternalLaunch) for item in items)
        if needs_runner or not 0 < len(launches) <= _MAX_LAUNCHES:
            return None
        written = frozenset(value for launch in launches for value in launch.writes)
        private = {x for x in written if uses[x] == self._uses[x] and x not in self._external}
        work = _work(block, inner)
        if steps_per_launch and isinstance(loop := block[0], Loop):
            private -= set(loop.entry.values) - {loop.truth}  # the next launch goes on from them
            work = minimum(work, _LONG_WORK // 8) if loop.counter else _LONG_WORK // 8
        parameters = tuple(x for x in uses if x not in private)
        bounds = {x: inner.bound(x.type.size, UP) for x in uses if x in private}
        temporaries = {x: size for x, size in bounds.items() if size is not None}
        if len(temporaries) < len(bounds):
            return None
        buffers = tuple(Buffer(number, value.type.dtype) for number, value in enumerate(parameters))
        own = {at: self._independence.get(at, Independence.NONE) for at, _ in inner.limits}
        facts = written, temporaries, inner, own, work, steps_per_launch
        kernel = RegionKernel((), buffers, (), block, parameters, *facts)
        nodes = tuple(dict.fromkeys(node for launch in launches for node in launch.nodes))
        return RegionLaunch(kernel, parameters, nodes, tuple(checks_in(block)), steps=flat(block))


def _uses_in(block: Block) -> Counter[Value]:
    return Counter(value for item in walk(block) for value in item.values)


def _has_effect(block: Block) -> bool:
    return any(isinstance(item, Bind | Guard) for item in walk(block))


def _is_updated_in_place(loop: Loop) -> bool:
    """Whether no step copies a whole array that the loop carries, which another step may write."""
    pairs = (copy_of(item) for item in walk(loop.body))
    carried = {value for value in loop.entry.values if value.type.size != 1}
    written = {
        x for item in walk(loop.body) if isinstance(item, Launch) for x in item.writes
    } & carried
    return not any(pair and not written.isdisjoint(pair) for pair in pairs)


def with_regions_fused(block: Block, external: Collection[Value]) -> list[Item]:
    return _Fuser(block, external).block(block, Ranges(), is_in_loop=False)

"""Fewer checks of sizes in loops. Those that ranges prove go, and others move out of their loop.

A check that is monotonic in the counter holds at every step if it holds at the worst end.
"""

from collections.abc import Iterator
from dataclasses import replace

from fastpath.plan.regions.structure import Block, Branch, Item, Loop
from refimpl.ir.dims import Dim, Symbol, as_atom, minimum, substitute, symbols_in, terms
from refimpl.ir.op import Check
from refimpl.ir.ranges import UP, Ranges, slope
from refimpl.loops.steps import Bind, Guard


def with_fewer_checks(block: Block, ranges: Ranges | None = None) -> list[Item]:
    """`ranges` is None outside all regions, where the checks run once anyway."""
    result: list[Item] = []
    known, passed = ranges or Ranges(), set[Dim]()
    for old in block:
        for item in _inside(old, known):
            if isinstance(item, Guard) and ranges is not None:
                slacks = {known.simplify(slack) for slack in item.check.slacks} - passed
                if all(map(known.proves, slacks)):
                    continue
                passed |= slacks
                known = _knowing(known, item.check)
            result.append(item)
    return result


def _knowing(ranges: Ranges, check: Check) -> Ranges:
    """A check of an index from data gives that size a limit."""
    symbol = as_atom(check.left - 1)
    is_limit = isinstance(symbol, Symbol) and symbol not in symbols_in(check.right)
    if (
        is_limit
        and isinstance(symbol, Symbol)
        and check.relation == "<="
        and symbol not in dict(ranges.limits)
    ):
        return ranges.with_limit(symbol, check.right - 1)
    return ranges


def _inside(item: Item, ranges: Ranges) -> Iterator[Item]:
    """The item with its blocks seen to, after the checks that have moved out of it."""
    if isinstance(item, Branch):
        item = item.with_blocks(*(with_fewer_checks(arm, ranges) for arm in item.blocks))
    elif isinstance(item, Loop):
        body = with_fewer_checks(item.body, item.ranges_inside(ranges))
        if (counter := item.counter) and counter.is_exact:
            own = {step.symbol for step in body if isinstance(step, Bind)} - {counter.symbol}
            for guard in [step for step in body if isinstance(step, Guard)]:
                if own.isdisjoint(guard.check.symbols()) and (
                    check := _at_worst(guard.check, item)
                ):
                    body.remove(guard)
                    yield Guard(replace(guard.node, op=check), check)
        item = item.with_blocks(with_fewer_checks(item.test, ranges), body)
    yield item


def _at_worst(check: Check, loop: Loop) -> Check | None:
    """A check that fails if and only if this one would at some step."""
    assert loop.counter is not None
    symbol, count = loop.counter.symbol, loop.counter.count
    excess = check.left - check.right
    if check.relation != "<=" or (direction := slope(excess, symbol)) is None:
        return None
    if max((len(factors) for factors, _ in terms(excess)), default=0) > 2:
        return None  # it might overflow at the far end
    worst = substitute(excess, {symbol: count - 1 if direction == UP else 0})
    return Check(minimum(count, worst), "<=", 0, check.message, check.error)

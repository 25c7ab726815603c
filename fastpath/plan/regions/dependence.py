"""Dependence analysis: which elements of an array a region reads and writes, as boxes of slices.

It answers two questions. May an update overwrite its operand while it reads it? And may the steps
of a loop run side by side?
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from fastpath.plan.regions.structure import Counter, counter_of
from refimpl.ir.dims import Dim, Symbol, substitute, terms
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import BindSize
from refimpl.ir.ranges import DOWN, UP, Ranges
from refimpl.ops.control import If, While
from refimpl.ops.indexed import UpdateSlice
from refimpl.ops.movement import Slice

#: For each axis: the start, the step and the size.
Box = tuple[tuple[Dim, int, Dim], ...]
#: The distance between two steps, less one.
_GAP = Symbol("<gap>")
_MAX_PAIRS = 4000


def box_of(node: Node) -> Box | None:
    """The elements of its first operand that a slice reads, or that an update of one writes."""
    if isinstance(node.op, Slice | UpdateSlice):
        sizes = node.op.sizes if isinstance(node.op, Slice) else node.inputs[1].type.shape
        return tuple(zip(node.op.starts, node.op.steps, sizes, strict=True))
    return None


def _ends(axis: tuple[Dim, int, Dim]) -> tuple[Dim, Dim]:
    start, step, size = axis
    last = start + step * (size - 1)
    return (start, last) if step > 0 else (last, start)


def _never_meet(first: tuple[Dim, int, Dim], second: tuple[Dim, int, Dim]) -> bool:
    """The GCD test, which tells red squares from black ones."""
    distance = dict(terms(first[0] - second[0]))
    constant = distance.pop((), 0)
    divisor = math.gcd(
        *distance.values(), *(step for _, step, size in (first, second) if size != 1)
    )
    return bool(constant % divisor if divisor else constant)


def are_disjoint(first: Box, second: Box) -> bool:
    def on_axis(a: tuple[Dim, int, Dim], b: tuple[Dim, int, Dim]) -> bool:
        (low, high), (other_low, other_high) = _ends(a), _ends(b)
        gaps = other_low - high - 1, low - other_high - 1
        return _never_meet(a, b) or any(map(Ranges().proves, gaps))

    return any(map(on_axis, first, second))


class Independence(IntEnum):
    NONE = 0
    #: Steps may run in lock step, as SIMD lanes do: each dependence is on an earlier statement.
    LANES = 1
    #: Steps may run in any order.
    THREADS = 2


@dataclass(frozen=True)
class _Access:
    box: Box
    is_write: bool
    #: The sizes that the loop's body binds around it.
    inner: Ranges


def independence(node: Node, counter: Counter, outer: Ranges) -> Independence:
    """Of the steps of a counted loop, inside loops with the `outer` ranges."""
    assert isinstance(node.op, While)
    body, found = node.op.body, Independence.THREADS if counter.is_exact else Independence.NONE
    has_inner_loops = any(isinstance(inner.op, While) for inner in body.walk())
    for given, left in zip(body.inputs[1:], body.outputs[1:], strict=False):
        versions = {given}
        accesses = (
            list(_accesses(body, versions, Ranges(), counter.symbol)) if given.type.rank else [None]
        )
        if left not in versions or None in accesses:
            return Independence.NONE
        distinct = list(enumerate(accesses))
        pairs = {
            (x, y, before < after)
            for before, x in distinct
            for after, y in distinct
            if x and y and (x.is_write or y.is_write)
        }
        if len(pairs) > _MAX_PAIRS:
            return Independence.NONE
        for earlier, later, is_forward in pairs:
            if found and _may_meet(earlier, later, counter, outer):
                is_in_order = is_forward and not has_inner_loops
                found = min(found, Independence.LANES if is_in_order else Independence.NONE)
    return found


def _accesses(
    graph: Graph, versions: set[Value], inner: Ranges, counter: Symbol | None
) -> Iterator[_Access | None]:
    """Those to an array and its later `versions`, which this adds to. None is an unknown one."""
    for node in graph.nodes:
        if isinstance(node.op, BindSize) and node.op.symbol != counter:
            inner = inner.with_limit(node.op.symbol, None)
        if versions.isdisjoint(node.inputs):
            continue
        if (box := box_of(node)) is not None and versions.isdisjoint(node.inputs[1:]):
            yield _Access(box, isinstance(node.op, UpdateSlice), inner)
            versions.update(node.outputs if isinstance(node.op, UpdateSlice) else ())
        elif isinstance(node.op, If | While):
            yield from _accesses_in_regions(node, versions, inner)
        else:
            yield None


def _accesses_in_regions(
    node: Node, versions: set[Value], inner: Ranges
) -> Iterator[_Access | None]:
    counter = counter_of(node)
    inner = inner.in_loop(counter.symbol, counter.count) if counter else inner
    operands = node.inputs[isinstance(node.op, If) :]
    passed_on: list[Sequence[bool]] = []
    for name, region in node.regions.items():
        own = {x for x, operand in zip(region.inputs, operands, strict=True) if operand in versions}
        yield from _accesses(region, own, inner, counter.symbol if counter else None)
        if name != "condition":
            passed_on.append([result in own for result in region.outputs])
    if isinstance(node.op, While):
        passed_on.append([operand in versions for operand in operands[: len(node.outputs)]])
    if passed_on[0] != passed_on[1]:
        yield None
    versions.update(
        x for x, is_version in zip(node.outputs, passed_on[0], strict=True) if is_version
    )


def _may_meet(earlier: _Access, later: _Access, counter: Counter, outer: Ranges) -> bool:
    """Whether `later`, in some later step, may touch an element that `earlier` does."""
    step = counter.symbol
    ranges = outer.in_loop(step, counter.count)
    last = ranges.limits[-1][1]
    assert last is not None
    ranges = outer.with_limit(step, last - 1).with_limit(_GAP, last - 1 - step.expr)

    def moved(dim: Dim) -> Dim:
        return substitute(dim, {step: step.expr + 1 + _GAP.expr})

    def is_below(high: Dim | None, low: Dim | None) -> bool:
        return high is not None and low is not None and ranges.proves(low - high - 1)

    for a, b in zip(earlier.box, later.box, strict=True):
        low, high = map(earlier.inner.bound, _ends(a), (DOWN, UP))
        later_low, later_high = (
            end if end is None else moved(end)
            for end in map(later.inner.bound, _ends(b), (DOWN, UP))
        )
        if is_below(high, later_low) or is_below(later_high, low):
            return False
        # The sizes that a step binds have other values in another step.
        apart = {symbol: Symbol(f"<{symbol}>").expr for symbol, _ in later.inner.limits}
        if _never_meet(a, (moved(substitute(b[0], apart)), *b[1:])):
            return False
    return True

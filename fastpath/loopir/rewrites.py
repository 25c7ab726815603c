"""The rewrites that schedules are made of. Each takes a function, and names loops by counter.

They keep the meaning of a function whose steps are independent, as a kernel's are. The schedule
answers for that: it leaves alone a loop in which two steps may store to one element.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from fastpath.loopir.builder import Builder
from fastpath.loopir.statements import (
    Assign,
    Block,
    For,
    Function,
    Kind,
    Prefetch,
    Statement,
    rewrite,
)
from fastpath.loopir.values import Access, Buffer, Load, Local, Value, ceil_divide
from refimpl.ir.dims import Atom, minimum, product


def split(function: Function, counter: Atom, size: int, name: str) -> tuple[Function, Local]:
    """Strip-mining. It also gives the new counter.

    Before: `for i in range(n)`.
    After: `for name in range(ceil(n / size)): for i in range(name*size, min(name*size + size, n))`.
    """
    outer = Local(name)

    def split_loop(loop: For) -> Block:
        first = loop.start + outer.expr * size
        is_even = (loop.stop - loop.start) % size == 0
        stop = first + size if is_even else minimum(first + size, loop.stop)
        inner = replace(loop, start=first, stop=stop)
        return (For(outer, 0, ceil_divide(loop.stop - loop.start, size), body=(inner,)),)

    return at_loops(function, [counter], split_loop), outer


def reorder(function: Function, order: Sequence[Atom]) -> Function:
    """Puts loops that are nested in each other in this order. What was between them goes inside."""

    def reordered(outermost: For) -> Block:
        loops, body = _perfect_nest(outermost, order)
        for counter in reversed(order):
            body = (replace(loops[counter], body=body),)
        return body

    return at_loops(function, order, reordered)


def parallelise(function: Function, counters: Sequence[Atom]) -> Function:
    """Collapses these outer loops into one, whose steps are the units of work for threads.

    Before: `for i in range(m): for j in range(n)`.
    After: `for unit in parallel_range(m * n): i, j = unit // n, unit % n`.
    """

    def collapsed(outermost: For) -> Block:
        (loops, body), out = _perfect_nest(outermost, counters), Builder()
        assert all((loop.start, loop.step) == (0, 1) for loop in loops.values())
        count = product(loop.stop for loop in loops.values())
        with out.loop("unit", 0, count, kind=Kind.PARALLEL) as unit:
            out.unflatten(unit, [(counter, loop.stop) for counter, loop in loops.items()])
            out.add(*body)
        return tuple(out.statements)

    return at_loops(function, counters, collapsed)


def pack(
    function: Function,
    access: Access,
    rows: Atom,
    packed: Buffer,
    pitch: int,
    copy: Callable[[Builder, For, For], None],
) -> Function:
    """Redirects a load to a contiguous copy of the block that it reads, like TVM's `cache_read`.

    Before: `for i in rows: for j in columns: ... x[f(i, j)]`.
    After: the copy, and then the same loops with `packed[(i - first_i) * pitch + j - first_j]`.
    `copy(out, rows, columns)` is given the two loops, and writes the statements that fill `packed`.
    """

    def with_copy(outer: For) -> Block:
        (inner,), out = outer.body, Builder()
        assert isinstance(inner, For)
        copy(out, outer, inner)
        index = (rows.expr - outer.start) * pitch + inner.counter.expr - inner.start
        loop, from_copy = replace(function, body=(outer,)), Load(Access(packed, index))
        loop = _at_loads(loop, Load(access), lambda old: [replace(old, value=from_copy)])
        return *out.statements, *loop.body

    return at_loops(replace(function, locals=(*function.locals, packed)), [rows], with_copy)


def prefetch(function: Function, load: Value, request: Prefetch) -> Function:
    """Puts `request` after each assignment of `load`."""
    return _at_loads(function, load, lambda statement: [statement, request])


def at_loops(
    function: Function, counters: Sequence[Atom], change: Callable[[For], Block]
) -> Function:
    """Changes each loop with one of these counters, unless it lies inside another such loop."""

    def changed(block: Block) -> Block:
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, For) and statement.counter in counters:
                result += change(statement)
            else:
                result.append(statement.with_blocks(*map(changed, statement.blocks)))
        return tuple(result)

    return replace(function, body=changed(function.body))


def _at_loads(
    function: Function, load: Value, change: Callable[[Assign], Iterable[Statement]]
) -> Function:
    def rule(statement: Statement) -> Iterable[Statement] | None:
        if isinstance(statement, Assign) and statement.value == load:
            return change(statement)
        return None

    return rewrite(function, rule)


def _perfect_nest(outermost: For, counters: Sequence[Atom]) -> tuple[dict[Atom, For], Block]:
    """These loops from the outside in, and one body with all that lay between them.

    Code between the loops only computes values and checks indices, so it is safe to sink inward.
    """
    loops, body = {outermost.counter: outermost}, outermost.body
    while len(loops) < len(counters):
        *before, inner = body
        assert isinstance(inner, For) and inner.counter in counters
        loops[inner.counter], body = inner, (*before, *inner.body)
    return loops, body

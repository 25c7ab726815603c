"""Updates are made in place where nothing can tell, and only there."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath.plan.planning import Plan
from refimpl.interpreter.executor import plan_of
from tests.contract import assert_same_bits


def borders(x):
    y = x * 2
    y[0] = 0
    y[:, -1] = 1
    y[2:4] += x[:2]
    return y


def shifted(x):
    y = x * 2
    y[0] = 0
    y[1:] = y[:-1] + 1
    return y


def kept(x):
    y = x * 2
    y[0] = 0
    before = y.copy()
    y[1] = 5
    return y - before[::-1]


def grid():
    return np.arange(300 * 70, dtype="f4").reshape(300, 70)


@pytest.mark.parametrize(("function", "slots"), [(borders, 0), (shifted, 1), (kept, 2)])
def test_an_update_takes_the_memory_of_a_value_that_is_read_no_more(function, slots):
    program = fastpath.compile(refimpl.trace(function, grid()))
    assert_same_bits(program(grid()), function(grid()))
    with refimpl.debug("print"):
        assert_same_bits(program(grid()), function(grid()))
    assert len(plan_of(program).arenas.slots) == slots


def descend(x, y, at):
    x -= 0.5 * y


def append(x, y, at):
    x[at[0]] = 1
    y[at[0]] = 2
    return (x + y).sum(0)


def swap(x, y, at):
    x[...], y[...] = y + 1, x.copy()


def reverse(x, y, at):
    x[...] = x[::-1] + 1


def mark_two(x, y, at):
    x[at[0]] = 1
    y[at[1]] = 2


def mark_many(x, y, at):
    x[at] = 1


def mark_then_read(x, y, at):
    x[0] = 1
    return x[at]


@pytest.mark.parametrize(
    ("function", "in_place"),
    [
        (descend, [0]),
        (append, [0, 1]),
        (swap, []),
        (reverse, []),
        (mark_two, [1]),
        (mark_many, []),
        (mark_then_read, []),
    ],
)
def test_arguments_are_written_as_numpy_would_and_not_at_all_by_a_failed_run(function, in_place):
    def arguments(*at):
        return [grid() % 7, grid() % 5, np.array(at)]

    program = fastpath.compile(refimpl.trace(function, *arguments(3, 4)))
    assert sorted(plan_of(program).in_place.values()) == in_place
    ours, theirs = arguments(3, -4), arguments(3, -4)
    for _ in range(2):
        assert_same_bits((program(*ours), ours), (function(*theirs), theirs))
    if function not in (descend, swap, reverse):
        bad = arguments(300, 4) if function is append else arguments(3, 300)
        with pytest.raises(refimpl.BadIndexError):
            program(*bad)
        assert_same_bits(bad[:2], arguments()[:2])


def test_state_is_updated_in_place_but_the_initial_state_is_not():
    builder = refimpl.ir.builder.Builder()
    count = builder.state_input("count", np.zeros(100, "f4"))
    more = refimpl.tensor.Tensor(builder, count) + 1
    graph = builder.finish((more * 2).value, {count: more.value})
    assert Plan(graph).in_place
    for program in fastpath.compile(graph), fastpath.compile(graph):
        results = [program() for _ in range(3)]
        assert [it[0] for it in results] == [2, 4, 6]


def test_state_is_never_seen_half_written():
    def count(total):
        total += 1

    zeros = np.zeros(1 << 21, "f4")
    program = fastpath.compile(refimpl.freeze(refimpl.trace(count, zeros), total=zeros), threads=1)
    with ThreadPoolExecutor(1) as pool:
        calls = [pool.submit(program) for _ in range(200)]
        while not calls[-1].done():
            assert np.ptp(program.state["total"]) == 0
    assert (program.state["total"] == 200).all()

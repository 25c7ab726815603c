"""What the planner learns from handlers: which checks to drop, and what an op costs."""

import re

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath.compiler import generate_all
from fastpath.cpu.target import host
from fastpath.plan.planning import Plan
from refimpl import TensorType
from refimpl.errors import BadIndexError
from refimpl.loops.instructions import IndirectIndexing
from refimpl.ops.indexed import Gather
from refimpl.ops.movement import Pad
from refimpl.ops.randomness import RandomBits
from refimpl.ops.sources import Iota
from refimpl.tensor import Tensor, constant
from tests.contract import assert_same_bits, build

TABLE = np.random.default_rng(0).permutation(256).astype(np.float32)
WILD = np.array([0, 5, -1, 255, 256, -256, -257, 2**63 - 1, -(2**63)])


def guards(graph):
    """Whether the generated code checks an index, and whether it wraps one."""
    plan = Plan(graph, without=["fuse-regions"])
    assert any(launch.kernel.all(IndirectIndexing) for launch in plan.launches)
    text = "".join(source.text for source in generate_all(plan, host()))
    return "bounds_check(" in text, bool(re.search(r"(index|at_tmp)\d+.* = select\(lt", text))


@pytest.mark.parametrize(
    ("function", "wraps"),
    [
        (lambda x, i: x[np.clip(i, 0, 255)], False),
        (lambda x, i: x[np.clip(i, -256, 255)], True),
        (lambda x, i: x[i.astype(np.uint8)], False),
        (lambda x, i: x[i.astype(np.int8)], True),
        (lambda x, i: x[i & 255], False),
        (lambda x, i: x[np.argsort(x)], False),
        (lambda x, i: x[np.array([7, 255, 0, 9, 9])], False),
    ],
)
def test_an_index_that_is_surely_inside_is_not_checked(function, wraps):
    graph = refimpl.trace(function, TABLE, WILD)
    assert guards(graph) == (False, wraps)
    assert_same_bits(fastpath.compile(graph, threads=1)(TABLE, WILD), function(TABLE, WILD))


def test_argsort_and_iota_are_inside_a_symbolic_axis_but_not_another():
    def by_iota(x):
        positions = x.builder.emit(Iota(x.shape[0]))
        return x.then(Gather(0), Tensor(x.builder, positions))

    n, m = TensorType("float32", ("n",)), TensorType("float32", ("m",))
    assert guards(build(by_iota, n)) == (False, False)
    assert guards(refimpl.trace(lambda x: x[np.argsort(x)], n)) == (False, False)
    assert guards(refimpl.trace(lambda x, y: x[np.argsort(y)], n, m)) == (True, False)


def counts_past_the_end(x, i):
    def step(state):
        return state[0] + 100, state[1] + x[state[0]]

    return refimpl.while_loop(lambda state: state[0] < 400, step, (np.int64(0), np.float32(0)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[np.clip(i, 0, 256)],
        lambda x, i: x[np.clip(i, -257, 255)],
        lambda x, i: x[:255][i.astype(np.uint8)],
        lambda x, i: x[np.minimum(np.abs(i), 255)],
        lambda x, i: x[np.argsort(x) + 1],
        lambda x, i: x[np.cumsum(np.clip(i, 0, 255))],
        counts_past_the_end,
    ],
)
def test_an_index_that_may_be_outside_still_raises(function):
    graph = refimpl.trace(function, TABLE, WILD)
    assert guards(graph)[0]
    with pytest.raises(BadIndexError):
        fastpath.compile(graph, threads=1)(TABLE, WILD)


def test_the_checked_index_is_blamed_when_it_shares_a_kernel_with_an_unchecked_one():
    def function(x, i):
        safe = x[np.clip(i, 0, 255)]
        return safe + x[i]

    program = fastpath.compile(refimpl.trace(function, TABLE, WILD), threads=1)
    assert len(program.kernels) == 1
    with pytest.raises(BadIndexError, match=f":{function.__code__.co_firstlineno + 2}"):
        program(TABLE, WILD)


def test_an_op_is_priced_by_what_it_lowers_to():
    def repeated(x):
        return x.reshape((1, 64)).broadcast_to((8, 64))

    def noise(key):
        return repeated(key.then(RandomBits((64,))))

    def padded(x):
        return repeated(x.then(Pad((1,), (1,)), constant(x.builder, np.zeros((), "f4"))))

    assert len(Plan(build(noise, TensorType("uint64", ()))).launches) == 2
    assert len(Plan(build(padded, TABLE[:62])).launches) == 1

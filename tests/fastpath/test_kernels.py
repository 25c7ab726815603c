"""Compiled kernels at sizes that cross tiles, runs and threads."""

import dataclasses
import itertools
import math
from functools import partial

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath.compiler import build
from fastpath.cpu.target import host
from fastpath.plan.planning import Plan
from refimpl import TensorType
from refimpl.cli.timing import relative_difference
from tests.benchmarks.workloads import WORKLOADS
from tests.contract import assert_same_bits

random = np.random.default_rng(0)


def small_integers(shape, dtype):
    return random.integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_agree_with_numpy_in_float64(name):
    function, arrays = WORKLOADS[name]
    found = fastpath.jit(partial(function, np))(*arrays)
    wide = function(np, *(array.astype(np.float64) for array in arrays))
    expected = (
        tuple(map(arrays[0].dtype.type, wide))
        if isinstance(wide, tuple)
        else wide.astype(arrays[0].dtype)
    )
    assert relative_difference(found, expected) < 50 * np.finfo(arrays[0].dtype).eps


@pytest.mark.parametrize(
    "target",
    [host(), dataclasses.replace(host(), vector_bytes=32, vector_registers=16)],
    ids=["host", "narrow"],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_matmul_of_every_shape_and_layout(dtype, target):
    def products(a, b, bt):
        return a @ b + 1, a @ bt.T, (a @ b).T * 2

    types = (TensorType(dtype, list(shape)) for shape in ("mk", "kn", "nk"))
    program = build(Plan(refimpl.trace(products, *types)), target, 3)
    for m, k, n in itertools.product([0, 1, 5, 13, 200], [0, 1, 17, 600], [1, 33, 64, 130]):
        arrays = [small_integers(shape, dtype) for shape in [(m, k), (k, n), (n, k)]]
        assert_same_bits(program(*arrays), products(*arrays), f"{m} x {k} x {n}")


def test_packed_weights_of_any_layout():
    w = small_integers((3, 70, 150), "f4")

    def products(x):
        weights = x.__array_namespace__().asarray(w)
        return (
            x @ w,
            x @ weights[1, ::-1, 3:],
            x[:1] @ w[0],
            w[2].T @ x.T,
            x[:, :3] @ weights[:, 0] + weights[0, 0],
        )

    program = fastpath.compile(refimpl.trace(products, TensorType("f4", ["m", 70])))
    for rows in 1, 7, 400:
        assert_same_bits(program(x := small_integers((rows, 70), "f4")), products(x))


def test_a_large_bias_is_added_after_the_sum():
    x, w = np.ones((8, 512), "f4"), np.ones((512, 64), "f4")
    assert_same_bits(fastpath.jit(lambda x: x @ w + 2**25)(x), np.full((8, 64), 2**25 + 512, "f4"))


@pytest.mark.parametrize("dtype", ["int32", "float64", "uint8"])
def test_transposes(dtype):
    program = fastpath.compile(
        refimpl.trace(
            lambda x, y: x.mT + y, TensorType(dtype, [2, "m", "n"]), TensorType(dtype, ["n", "m"])
        )
    )
    for m, n in itertools.product([1, 15, 64, 131], repeat=2):
        x, y = small_integers((2, m, n), dtype), small_integers((n, m), dtype)
        assert_same_bits(program(x, y), x.mT + y)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_long_sums_lose_no_more_than_a_few_ulp(dtype):
    x = np.full((1 << 20, 2), 0.1, dtype)
    whole, columns, product = fastpath.jit(lambda x: (x.sum(), x.sum(0), x[:, 0] @ x[:, 1]))(x)
    exact = math.fsum(x[:, 0].tolist())
    np.testing.assert_allclose(
        [whole / 2, *columns, product / x[0, 0]], exact, 8 * np.finfo(dtype).eps
    )


def test_results_do_not_depend_on_the_number_of_threads():
    function, arrays = WORKLOADS["attention"]
    graph = refimpl.trace(partial(function, np), *arrays)
    one, five = (fastpath.compile(graph, threads=threads)(*arrays) for threads in (1, 5))
    assert_same_bits(one, five)


@pytest.mark.parametrize("bad", [1000, -1001, 2**62, -(2**63)])
def test_a_bad_index_raises_and_the_program_still_works(bad):
    def function(x, rows):
        y = x.copy()
        y[rows] = 1
        return x[rows].sum(1), x[:, 0][rows], y

    x, rows = small_integers((1000, 40), "f4"), random.integers(-1000, 1000, 9001)
    for position in range(3):
        graph = refimpl.trace(lambda x, rows, at=position: function(x, rows)[at], x, rows)
        program = fastpath.compile(graph)
        with pytest.raises(
            refimpl.BadIndexError, match=f"index {bad} is out of range for an axis of size 1000"
        ):
            program(x, np.where(np.arange(9001) == 9000, bad, rows))
        assert_same_bits(program(x, rows), function(x, rows)[position])


def test_names_from_a_graph_never_reach_the_source():
    name = "n):\n  raise SystemExit #"
    graph = refimpl.trace(lambda x: x.sum() / x.shape[0], TensorType("float32", [name]))
    assert fastpath.compile(graph)(np.float32([1, 3])) == 2


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32"])
def test_a_narrowing_store_of_one_lane_leaves_its_neighbours_alone(dtype):
    def narrowed(x, bias):
        return (x.T + bias[:, None]).astype(dtype)

    x, bias = np.float32([[1, 2], [3, 4]]), np.float32([10, 20])
    assert np.array_equal(fastpath.jit(narrowed)(x, bias), narrowed(x, bias))

"""Kernels that run together on blocks of rows, as those of attention do."""

import dataclasses
from functools import partial

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath.compiler import build as build_program
from fastpath.cpu.target import host
from fastpath.plan.blocks import TileFusedLaunch
from fastpath.plan.planning import Plan
from refimpl import TensorType
from refimpl.composites.dense import Attention
from refimpl.interpreter.executor import plan_of
from refimpl.ir.dims import substitute
from tests.benchmarks.workloads import attention, softmax
from tests.contract import build, evaluate_fused

random = np.random.default_rng(0)


slow = partial(pytest.param, marks=pytest.mark.slow)


def normal(*shape, dtype="f4"):
    return random.standard_normal(shape).astype(dtype)


def tile_fused(plan):
    return [launch for launch in plan.launches if isinstance(launch, TileFusedLaunch)]


def assert_close(found, expected):
    """Weights sum to one and values are near it, so errors are absolute. NaN must match."""
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, 0, 40 * np.finfo(expected.dtype).eps)


def composite(causal, q, k, v, *mask):
    return q.then(Attention(causal), k, v, q.scalar(0.25), *mask)


def with_sizes(*shapes):
    return [TensorType("f4", shape) for shape in shapes]


@pytest.mark.parametrize(("vector_bytes", "registers"), [slow(64, 32), (32, 16), slow(16, 32)])
def test_causal_attention_with_shared_heads_at_any_size(vector_bytes, registers):
    target = dataclasses.replace(host(), vector_bytes=vector_bytes, vector_registers=registers)
    types = with_sizes(("b", 4, "m", 12), ("b", 2, "n", 12), ("b", 2, "n", 20))
    graph = build(partial(composite, True), *types)
    program = build_program(Plan(graph), target, 3)
    assert program.arena_bytes(b=1, m=40_000, n=40_000) < 11 * program.arena_bytes(
        b=1, m=4000, n=4000
    )
    for b, m, n in (1, 1, 1), (2, 131, 67), (1, 50, 1100), (0, 3, 3), (1, 0, 3), (1, 3, 0):
        arrays = normal(b, 4, m, 12), normal(b, 2, n, 12), normal(b, 2, n, 20)
        assert_close(program(*arrays), refimpl.run(graph, *arrays))


@pytest.mark.parametrize("dtype", ["bool", slow("float32")])
def test_masks_and_special_values(dtype):
    q, k, v = (normal(3, 101, 8) for _ in range(3))
    mask = random.random((101, 101)) < 0.7
    mask[5] = False
    mask = mask if dtype == "bool" else np.where(mask, normal(101, 101), -np.inf)
    q[0, 7, 0], q[0, 8, 1], k[1, 3, 2], v[2, 4, 3], v[2, 9, 4] = (
        np.nan,
        np.inf,
        np.inf,
        np.inf,
        np.nan,
    )
    graph = build(partial(composite, False), q, k, v, mask)
    program = fastpath.compile(graph)
    assert len(tile_fused(plan_of(program))) == 1
    assert_close(program(q, k, v, mask), refimpl.run(graph, q, k, v, mask))


def heads_inside(q, k, v):
    q, k, v = (it.reshape(it.shape[0], 2, 8).transpose(1, 0, 2) for it in (q, k, v))
    return attention(np, q, k, v).transpose(1, 0, 2).reshape(-1, 16)


def divided_last(q, k, v):
    scores = 4 * np.tanh(np.einsum("id,jd->ij", q, k) / 4)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights @ v / weights.sum(1, keepdims=True)


def with_a_distance_bias(q, k, v):
    xp = q.__array_namespace__()
    distances = xp.arange(q.shape[0])[:, None] - xp.arange(k.shape[0])
    scores = q @ k.T / 4 - abs(distances).astype("f4") / 8
    return softmax(np, np.where(distances >= 0, scores, -np.inf)) @ v


def nearest(q, k, v):
    return v[np.argmax(q @ k.T - (k * k).sum(1) / 2, 1)]


def causal_composite(*types):
    def two_heads(*operands):
        return composite(
            True, *(it.reshape((it.shape[0], 2, 8)).transpose([1, 0, 2]) for it in operands)
        )

    return build(two_heads, *types)


SPELLINGS = {
    "composite": causal_composite,
    **{
        it.__name__: partial(refimpl.trace, it)
        for it in (heads_inside, divided_last, with_a_distance_bias, nearest)
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_memory_is_linear_in_the_length(name):
    graph = SPELLINGS[name](*with_sizes(*[("length", 16)] * 3))
    program = fastpath.compile(graph, threads=2)
    assert program.arena_bytes(length=40_000) < 11 * program.arena_bytes(length=4000)
    arrays = [normal(150, 16) for _ in range(3)]
    expected = refimpl.run(graph, *arrays)
    assert_close(program(*arrays), expected)
    assert_close(evaluate_fused(graph)(*arrays), expected)


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_square_of_the_length_is_stored(name):
    plan = Plan(SPELLINGS[name](*with_sizes(*[("length", 16)] * 3)))
    (length,) = plan.graph.symbols
    stored = [value.type.size for launch in plan.launches for value in launch.values]
    assert max(substitute(size, {length: 1000}) for size in stored) == 16_000


ON_SCORES = {
    "rows shifted": (0, lambda s: np.pad(s, [(0, 0), (1, 0), (0, 0)])[:, :-1]),
    "rows reversed": (0, lambda s: s[:, ::-1]),
    "transposed": (0, lambda s: s.mT),
    "heads mixed": (0, lambda s: s - s.max(0)),
    "columns reversed": (1, lambda s: s[..., ::-1]),
}


@pytest.mark.parametrize("name", ON_SCORES)
def test_only_kernels_that_keep_to_their_row_join_a_product(name):
    count, change = ON_SCORES[name]

    def function(q):
        scores = q @ q.mT
        return (change(scores) * scores).sum(-1)

    assert len(tile_fused(Plan(refimpl.trace(function, normal(2, 60, 4))))) == count


def test_scores_that_something_else_reads_are_stored():
    def function(q, k, v):
        scores = q @ k.T / 4
        return softmax(np, scores) @ v + scores.max(0)[:, None] / 8

    arrays = [normal(70, 8) for _ in range(3)]
    graph = refimpl.trace(function, *arrays)
    assert_close(evaluate_fused(graph)(*arrays), refimpl.run(graph, *arrays))


def test_a_bad_index_in_a_tile_fused_launch_raises():
    def function(q, k, table, buckets):
        return softmax(np, q @ k.T + table[buckets]) @ k

    q, table, buckets = normal(60, 4), normal(9), random.integers(-9, 9, (60, 60))
    program = fastpath.compile(refimpl.trace(function, q, q, table, buckets))
    assert len(program.kernels) == 1
    assert_close(program(q, q / 4, table, buckets), function(q, q / 4, table, buckets))
    buckets[59, 3] = 9
    with pytest.raises(refimpl.BadIndexError, match="index 9 is out of range"):
        program(q, q, table, buckets)


def test_products_with_weights_are_not_tile_fused():
    up, down = normal(16, 64), normal(64, 16)
    assert not tile_fused(Plan(refimpl.trace(lambda x: np.tanh(x @ up) @ down, normal(500, 16))))

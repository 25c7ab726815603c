"""Each way of writing loops, against the interpreter, at odd sizes and at every vector width."""

import dataclasses
import itertools
import math

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath.compiler import build
from fastpath.cpu.target import host
from fastpath.plan.planning import Plan
from refimpl import TensorType
from refimpl.cli.timing import relative_difference
from refimpl.interpreter.arguments import bind_sizes
from tests.benchmarks.more_workloads import MORE_WORKLOADS
from tests.contract import assert_same_bits, special_values

random = np.random.default_rng(0)
WIDTHS = 64, 32, 16
TURNS = itertools.cycle(WIDTHS)
LONG = (1 << 17) + 29  # a prime, so that something is left over from equal parts


def widths(*dtypes):
    """One dtype at one width, which tests take in turn, and all the rest among the slow tests."""
    quick = dtypes[0], next(TURNS)
    cases = [
        pytest.param(*case, marks=[pytest.mark.slow] * (case != quick))
        for case in itertools.product(dtypes, WIDTHS)
    ]
    return pytest.mark.parametrize(("dtype", "width"), cases)


def compiled(function, *examples, width=64, threads=3):
    graph = refimpl.trace(function, *examples)
    return graph, build(Plan(graph), dataclasses.replace(host(), vector_bytes=width), threads)


def agree(function, types, calls, width):
    graph, program = compiled(function, *types, width=width)
    for arrays in calls:
        assert_same_bits(program(*arrays), refimpl.run(graph, *arrays), str(arrays[0].shape))


def small(shape, dtype):
    return random.integers(0, 7, shape).astype(dtype)


def any_bits(shape, dtype):
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    bits = random.integers(0, 2 if dtype == "bool" else 256, size, np.uint8)
    return bits.view(dtype).reshape(shape)


def awkward(shape, dtype):
    """Arrays that are full of ties, then with NaN and the like, and then with one value only."""
    specials = special_values(dtype)
    yield small(shape, dtype)
    yield np.where(random.random(shape) < 0.03, random.choice(specials, shape), small(shape, dtype))
    yield from (np.full(shape, it) for it in specials)


@pytest.mark.slow
@pytest.mark.parametrize("name", MORE_WORKLOADS)
def test_more_workloads_agree_with_the_interpreter(name):
    function, arrays = MORE_WORKLOADS[name]
    graph, program = compiled(function, *arrays)
    assert relative_difference(program(*arrays), refimpl.run(graph, *arrays)) < 1e-5


@widths("float32", "float64", "int8", "float16")
def test_extremes_and_their_positions(dtype, width):
    def extremes(x):
        return x.argmax(1), x.argmin(1), x.max(1), x.argmax(0), x.T.argmin()

    shapes = [(1, 1), (3, 33), (70, 131)]
    calls = [[x] for shape in shapes for x in awkward(shape, dtype)]
    agree(extremes, [TensorType(dtype, ["m", "n"])], calls, width)


@widths("float32", "int64", "uint8", "float64", "float16", "bool")
def test_sorts_are_stable_at_every_length(dtype, width):
    lengths = [0, 1, 2, 9, 17, 64, 65, 129, 1001]
    calls = [[x] for n in lengths for x in (any_bits((3, n), dtype), *awkward((3, n), dtype))]
    agree(lambda x: np.argsort(x, kind="stable"), [TensorType(dtype, [3, "n"])], calls, width)


@widths("int32", "float32", "uint8")
def test_exact_scans_run_in_lanes(dtype, width):
    def scans(x):
        return np.maximum.accumulate(x, 1), (x == 3).cumsum(1)

    calls = [[x] for n in (1, 7, 64, 131) for x in awkward((2, n), dtype)]
    agree(scans, [TensorType(dtype, [2, "n"])], calls, width)


@widths("float32", "uint8")
def test_a_gather_of_indices_that_come_in_runs(dtype, width):
    at = np.r_[3:90, 90:0:-1, -40:7, [5] * 40, 0:100]
    calls = [(any_bits(100, dtype), at[:count]) for count in (1, 15, 87, len(at))]
    agree(lambda x, at: x[at], [TensorType(dtype, [100]), TensorType("i8", ["n"])], calls, width)


@widths("float16", "uint8", "bool")
def test_transposes_of_small_elements(dtype, width):
    calls = [[any_bits((2, m, n), dtype)] for m, n in [(1, 1), (15, 300), (257, 17), (530, 270)]]
    agree(lambda x: x.mT.copy(), [TensorType(dtype, [2, "m", "n"])], calls, width)


@widths("float32", "uint8")
def test_stores_with_a_short_stride_leave_the_gaps_alone(dtype, width):
    def interleave(x, y):
        y = y.copy()
        y[:, 1] = x[0]
        return x.T + 1, y

    types = TensorType(dtype, [3, "n"]), TensorType(dtype, ["n", 4])
    calls = [(small((3, n), dtype), small((n, 4), dtype)) for n in (1, 31, 32, 1001)]
    agree(interleave, types, calls, width)


@widths("float32", "int16")
def test_wide_strips_of_columns(dtype, width):
    x = small((67, 1100), dtype)
    agree(lambda x: (x.sum(0, dtype), x.min(0)), [x], [[x]], width)


@widths("float32", "int32")
def test_a_scatter_of_rows_applies_repeats_in_order(dtype, width):
    def scatter(x, at, rows):
        last, total = x.copy(), x.copy()
        last[:, at] = rows
        np.add.at(total, (slice(None), at), rows)
        return last, total

    arrays = small((9, 5, 37), dtype), random.integers(-5, 5, 400), small((9, 400, 37), dtype)
    agree(scatter, arrays, [arrays], width)


@widths("float32", "int32")
def test_long_reductions_of_any_length(dtype, width):
    calls = [[small((n, 3), dtype)] for n in (1, 31, 32, 33, 50_001)]
    agree(lambda x: (x.sum(0), x.max()), [TensorType(dtype, ["n", 3])], calls, width)


@pytest.mark.parametrize(
    ("shape", "example"),
    [
        (("n", 1 << 18), (3, 1 << 18)),
        (("n", 3, 224, 224), (1, 3, 224, 224)),
        ((61, "n"), (61, 9000)),
        ((61, 8192), (61, 8192)),
        (("n", 64), (9000, 64)),
    ],
)
def test_a_reduction_is_cut_along_an_axis_that_leaves_little_over(shape, example):
    graph, program = compiled(np.sum, TensorType("int32", shape))
    x = small(example, "int32")
    assert program(x) == x.sum()
    sizes = bind_sizes(graph.inputs, [x])
    reduced = (it.inputs[0].type for it in program.graph.nodes if it.op.name == "reduce")
    parts, *others = (math.prod(it.shape_at(sizes)) for it in reduced)
    assert parts > 0.99 * x.size > 99 * sum(others), graph


@pytest.mark.parametrize("place", [0, 4095, 4096, LONG - 30, LONG - 1])
def test_a_long_argmax_finds_the_first_of_equals_and_any_nan(place):
    x, find = small(LONG, "f4"), fastpath.jit(np.argmax)
    x[place] = x[-1] = 9
    assert find(x) == place
    x[0], x[place], x[-1] = np.inf, np.nan, np.nan
    assert find(x) == place


def test_a_long_sum_is_shared_and_is_the_same_on_any_number_of_threads():
    x = random.standard_normal(LONG).astype("f4")
    one, five = (compiled(lambda x: abs(x).sum(), x, threads=count)[1] for count in (1, 5))
    assert one.kernels[0].variables and one(x) == five(x)
    assert one(x) == pytest.approx(math.fsum(abs(x).tolist()), rel=2**-22)


def test_parts_of_a_float16_sum_are_not_rounded():
    x = np.float16(np.repeat([100, -100], 1 << 17))  # each part is beyond float16
    x[0] = 101
    assert fastpath.jit(np.sum)(x) == 1


@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (lambda x: (x.min(1), x.max(1), (x * x).sum(1)), 1),
        (lambda x: (np.sin(x), np.cos(x)), 1),
        (lambda x: (x.sum(0), x.sum(1)), 2),
        (lambda x: x.max() - x.min(), 2),
        (lambda x: np.exp(x.ravel()[:LONG]).sum(), 2),
    ],
)
def test_siblings_share_a_kernel_and_parts_store_only_their_results(function, launches):
    plan = Plan(refimpl.trace(function, TensorType("float32", (512, 512))))
    assert len(plan.launches) == launches
    assert sum(max(slot.sizes) for slot in plan.arenas.slots) <= 256

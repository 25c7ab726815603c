"""The loop IR: each rewrite keeps a function's meaning, in the evaluator and in compiled code."""

import ctypes

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath.compiler import generate_all
from fastpath.cpu.code import kernel_code
from fastpath.cpu.generation import prepare
from fastpath.cpu.loader import LoadedCode
from fastpath.cpu.source import KernelSource
from fastpath.cpu.target import baseline, host
from fastpath.loopir.builder import Builder
from fastpath.loopir.evaluator import evaluate
from fastpath.loopir.lowering import Lowering
from fastpath.loopir.rewrites import parallelise, reorder, split
from fastpath.loopir.statements import If, Kind
from fastpath.loopir.values import Buffer, Local, Ramp, load
from fastpath.loopir.vectorising import vectorise
from fastpath.plan.planning import Plan
from refimpl.errors import BadIndexError
from refimpl.ir.types import INT64
from tests.contract import LoopInterpreter, assert_same_bits

random = np.random.default_rng(0)


def whole(*shape, dtype="float32"):
    return random.integers(-4, 5, shape).astype(dtype)


def run_compiled(function, buffers, sizes):
    dtypes, units = tuple(it.dtype for it in buffers), function.trip_count(Kind.PARALLEL)
    source = KernelSource(str(function), function, dtypes, function.sizes, units, 0, 0)
    code = LoadedCode([kernel_code(source, host())])
    frame = np.array([*(it.ctypes.data for it in buffers), *map(sizes.get, function.sizes)], "i8")
    slots, scratch = np.arange(len(frame)), np.empty(1 << 16, np.uint8)
    entry = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(code.addresses[0])
    assert entry(frame.ctypes.data, slots.ctypes.data, 0, units, scratch.ctypes.data) == 0


def serial(function, *arrays):
    """The one kernel of a NumPy function as serial loops, and its loop variables."""
    (launch,) = Plan(refimpl.trace(function, *arrays)).launches
    return Lowering(launch.kernel).serial(), *launch.kernel.all_variables


def in_tiles(function, i, j):
    function, row_block = split(function, i, 4, "row_block")
    function, column_block = split(function, j, 16, "column_block")
    function = reorder(function, [row_block, column_block, i, j])
    function = parallelise(function, [row_block, column_block])
    return vectorise(function, j, 8)


SCHEDULES = {
    "as lowered": lambda function, i, j: function,
    "split": lambda function, i, j: split(function, j, 5, "part")[0],
    "reordered": lambda function, i, j: reorder(function, [j, i]),
    "parallel": lambda function, i, j: parallelise(function, [i, j]),
    "inner lanes": lambda function, i, j: vectorise(function, j, 8),
    "outer lanes": lambda function, i, j: vectorise(function, i, 4),
    "in tiles": in_tiles,
}


@pytest.mark.parametrize("run", [evaluate, run_compiled])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_rewrite_keeps_the_meaning(name, run):
    a, b, c = whole(7, 40), whole(40, 19), whole(7, 1)
    function, i, j, _ = serial(lambda a, b, c: (a @ b) * c, a, b, c)
    found = np.empty((7, 19), np.float32)
    run(prepare(SCHEDULES[name](function, i, j)), [x.ravel() for x in (a, b, c, found)], {})
    np.testing.assert_array_equal(found, (a @ b) * c)


@pytest.mark.parametrize("run", [evaluate, run_compiled])
@pytest.mark.parametrize("along", [np.sum, np.max, np.argmin, np.cumsum])
@pytest.mark.parametrize("loop", [0, 1])
def test_lanes_share_a_reduction_or_take_one_each(along, loop, run):
    x = whole(5, 301, dtype="int64")
    function, *loops = serial(lambda x: along(x, axis=1), x)
    found = np.empty_like(expected := along(x, axis=1))
    run(prepare(vectorise(function, loops[loop], 4)), [x.ravel(), found.ravel()], {})
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("run", [evaluate, run_compiled])
def test_indices_divide_as_python_does_and_by_zero_to_zero(run):
    out, results = Builder(), Buffer("results", INT64)
    x, y = (Local(name, (-np.inf, np.inf)) for name in "xy")
    out.store(results, 0, Ramp(x.expr // y.expr))
    out.store(results, 1, Ramp(x.expr % y.expr))
    function, found = out.finish("kernel", [results], [x, y]), np.empty(2, np.int64)
    for left, right in (7, 2), (-7, 2), (7, -2), (-7, -2), (-6, 3), (5, 0):
        run(function, [found], {x: left, y: right})
        assert tuple(found) == (divmod(left, right) if right else (0, 0))


def test_the_text_of_a_function():
    function, i = serial(lambda x: x * 2, whole(100))
    function, part = split(function, i, 64, "part")
    assert str(vectorise(parallelise(function, [part]), i, 8)) == (
        "def kernel(buf0: f32, buf1: f32):\n"
        "    tmp1: f32 = f32(2.0)\n"
        "    for unit in parallel_range(2):\n"
        "        part = unit\n"
        "        for i0 in vector_range(64*part, min(64*part + 64, 100), 8):\n"
        "            live = min(min(64*part + 64, 100) - i0, 8)\n"
        "            tmp0: f32x8 = buf0[i0:live/8]\n"
        "            tmp2: f32x8 = mul(tmp0, tmp1)\n"
        "            buf1[i0:live/8] = tmp2\n"
    )


def test_an_empty_arm_prints_as_pass():
    out, buffer = Builder(), Buffer("x", INT64)
    condition = load(buffer, 0) < 1
    out.add(If(body=(), condition=condition))
    with out.otherwise():
        out.store(buffer, 0, load(buffer, 1))
    out.add(If(body=(), condition=condition))
    assert str(out.finish("kernel", [buffer], [])).splitlines()[1:] == [
        "    if lt(x[0], i64(1)):",
        "        pass",
        "    else:",
        "        x[0] = x[1]",
        "    if lt(x[0], i64(1)):",
        "        pass",
    ]


def test_the_evaluator_finds_a_step_outside_a_buffer_and_a_bad_index():
    out, buffer = Builder(), Buffer("x", INT64)
    out.store(buffer, 0, load(buffer, 1, 4), 4)
    with pytest.raises(AssertionError, match="reaches outside x"):
        evaluate(out.finish("kernel", [buffer], []), [np.zeros(4, np.int64)], {})
    x, rows = whole(9), np.array([0, -9, 9])
    with pytest.raises(BadIndexError, match=r"index 9 .* size 9"):
        LoopInterpreter(refimpl.trace(lambda x, rows: x[rows], x, rows))(x, rows)


WEIGHTS = whole(600, 40)
TILED = {
    "packed weights": (lambda x: np.maximum(x @ WEIGHTS, 0), [whole(13, 600)]),
    "thin blocks": (np.matmul, [whole(3, 300), whole(300, 200)]),
    "transposed": (lambda a, b: a.T @ b.T, [whole(20, 35), whole(150, 20)]),
    "bytes": (
        lambda a, b: a.astype("i4") @ b.astype("i4"),
        [whole(9, 24, dtype="i1"), whole(24, 21, dtype="u1")],
    ),
    "a transpose": (lambda x: x.T + 1, [whole(150, 37)]),
    "a chain": (lambda q, k: np.abs(q @ k.T).max(1), [whole(101, 8), whole(60, 8)]),
    "symmetric": (lambda x: x.T @ x, [whole(70, 75, dtype="f8")]),
    "jammed rows": (np.matmul, [whole(35, 70), whole(70)]),
    "compaction": (lambda x: np.flatnonzero(x > 0), [whole(1100)]),
    "a long sort": (lambda x: np.argsort(x, kind="stable"), [whole(200, dtype="f8") / 3]),
}


@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("name", TILED)
def test_each_schedule_in_the_evaluator(name, cpu):
    function, arrays = TILED[name]
    found = LoopInterpreter(refimpl.trace(function, *arrays), baseline(cpu))(*arrays)
    assert_same_bits(found, function(*arrays))


def test_code_does_not_depend_on_the_number_of_threads():
    a, b = whole(500, 64), whole(64, 48)
    graph = refimpl.trace(np.matmul, a, b)
    one, five = (fastpath.compile(graph, threads=threads) for threads in (1, 5))
    assert one.code == five.code and "THREADS" in one.code
    assert_same_bits([one(a, b), five(a, b)], [a @ b] * 2)


def test_a_generated_kernel_is_known_by_its_text():
    """Two functions that differ in any constant must not share an entry of the cache."""
    texts = {
        generate_all(Plan(refimpl.trace(lambda x, y=y: np.copysign(x, y), whole(3))), host())[
            0
        ].text
        for y in (np.nan, -np.nan)
    } | {
        generate_all(Plan(refimpl.trace(lambda x, y=y: x * y, whole(3))), host())[0].text
        for y in (0.0, -0.0, np.nan, -np.nan, 1e-45)
    }
    assert len(texts) == 7


def test_the_private_members_of_numba_that_are_used_are_there():
    from numba.core import codegen, registry

    library = codegen.JITCodeLibrary(registry.cpu_target.target_context.codegen(), "probe")
    used = ["_optimize_functions", "_optimize_final_module", "_get_module_for_linking"]
    assert [name for name in (*used, "_linking_libraries") if not hasattr(library, name)] == []

import asyncio
import itertools
import threading
import unittest

import ml_dtypes
import numpy as np
import pytest

import fastpath
import refimpl
from refimpl import fp32_precision, precision, testing
from refimpl.ops.rounding import RoundTo
from tests.contract import EXECUTORS, assert_same_bits, build, special_values

pytest_plugins = ["pytester"]
EVERYWHERE = pytest.mark.parametrize("executor", EXECUTORS.values(), ids=EXECUTORS)
A, B = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
#: Exact in tf32, and a tie that goes down in bf16.
TIE, ONE = np.float32([[1 + 2**-8]]), np.float32([[1]])


def rounded(executor, text, x):
    x = np.float32(x)
    return executor(build(lambda x: x.then(RoundTo(text)), x))(x)


@EVERYWHERE
@pytest.mark.parametrize(
    ("rounding", "steps"), [("even", [0, 2]), ("away", [1, 2]), ("truncate", [0, 1])]
)
def test_tf32_ties(executor, rounding, steps):
    x, expected = np.float32([1 + 2**-11, 1 + 3 * 2**-11]), 1 + np.float32(steps) * 2**-10
    assert_same_bits(
        rounded(executor, f"tf32/{rounding}", [x, -x]), np.stack([expected, -expected])
    )


@EVERYWHERE
def test_bfloat16_agrees_with_ml_dtypes_on_every_exponent_subnormal_and_tie(executor):
    heads = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    x = (heads | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32)
    assert_same_bits(rounded(executor, "bf16", x), x.astype(ml_dtypes.bfloat16).astype(np.float32))
    largest = np.finfo(np.float32).max
    assert rounded(executor, "bf16", [1 + 2**-8, 1 + 3 * 2**-8, largest]).tolist() == [
        1,
        1 + 2**-6,
        np.inf,
    ]


@EVERYWHERE
def test_subnormals_are_kept_or_flushed(executor):
    x = np.float32([2**-130, -(2**-127), 2**-126])
    assert_same_bits(rounded(executor, "bf16", x), x)
    assert_same_bits(rounded(executor, "bf16/even/flush", x), np.float32([0, -0.0, 2**-126]))


@pytest.mark.parametrize(
    "text",
    list(
        map("/".join, itertools.product(["bf16", "tf32"], ["away", "truncate"], ["keep", "flush"]))
    ),
)
def test_kernels_round_as_the_interpreter_does(text):
    bits = np.random.default_rng(0).integers(0, 2**32, 20_000).astype(np.uint32)
    x = np.concatenate(
        [
            special_values("f4"),
            *((bits & it).view("f4") for it in (2**32 - 1, 0xFFFF8000, 0x807FF000)),
        ]
    )
    assert_same_bits(*(rounded(EXECUTORS[name], text, x) for name in ("compiled", "interpreted")))


def test_the_most_specific_setting_wins_and_scopes_keep_inheriting():
    def modes():
        return fp32_precision(), fp32_precision("matmul"), fp32_precision("conv")

    assert modes() == ("ieee", "ieee", "ieee")
    with precision("tf32"):
        with precision(matmul="bf16"):
            with precision("ieee"):
                assert modes() == ("ieee", "bf16", "ieee")
            with precision(matmul="none"):
                assert modes() == ("tf32", "tf32", "tf32")
        with pytest.raises(ZeroDivisionError), testing.reduced_f32_off():
            raise ZeroDivisionError
        with precision("bf16"):
            assert modes() == ("bf16", "bf16", "bf16")
    with (
        pytest.raises(refimpl.InputError, match="conv is one of none, ieee, tf32, bf16, not 'fp8'"),
        precision(conv="fp8"),
    ):
        pass


def test_scopes_do_not_leak_between_threads_or_tasks():
    seen = []
    with precision("bf16"):
        (thread := threading.Thread(target=lambda: seen.append(fp32_precision()))).start()
        thread.join()

    async def task(mode):
        with precision(mode):
            await asyncio.sleep(0)
            seen.append(fp32_precision())

    async def both():
        await asyncio.gather(task("tf32"), task("bf16"))

    asyncio.run(both())
    assert seen == ["ieee", "tf32", "bf16"]


@pytest.mark.parametrize("executor", [refimpl.Interpreter, fastpath.compile])
def test_only_float32_operands_narrow_and_each_op_has_its_own_mode(executor):
    def products(x, w):
        return x @ w, refimpl.conv(x[None], w[None])[0], x.astype("f8") @ w, x * w

    with precision(conv="bf16"):
        assert [it.item() for it in executor(refimpl.trace(products, TIE, ONE))(TIE, ONE)] == [
            TIE,
            1,
            TIE,
            TIE,
        ]
    with precision("bf16", conv="ieee", rounding="away"):
        assert [it.item() for it in executor(refimpl.trace(products, TIE, ONE))(TIE, ONE)] == [
            1 + 2**-7,
            TIE,
            TIE,
            TIE,
        ]


def test_folding_and_compiling_fix_the_mode_while_interpreting_and_jit_follow_the_scope():
    graph, jitted = refimpl.trace(np.matmul, TIE, ONE), fastpath.jit(np.matmul)
    interpreter, plain = (
        refimpl.Interpreter(graph),
        [refimpl.Interpreter(refimpl.constant_fold(graph)), fastpath.compile(graph)],
    )
    with precision("bf16"):
        narrow = [
            refimpl.Interpreter(refimpl.parse(str(refimpl.constant_fold(graph)))),
            fastpath.compile(graph),
        ]
        assert [it(TIE, ONE) for it in (*plain, interpreter, jitted)] == [TIE, TIE, 1, 1]
    assert [it(TIE, ONE) for it in (*narrow, interpreter, jitted)] == [1, 1, TIE, TIE]


@EVERYWHERE
def test_a_scope_inside_a_traced_function_is_recorded_and_not_merged_away(executor):
    def both(x, w):
        with precision("bf16"):
            narrow = x @ w
        return narrow, x @ w

    assert_same_bits(executor(refimpl.trace(both, TIE, ONE))(TIE, ONE), (ONE, TIE))


@pytest.mark.parametrize("rounding", ["even", "truncate"])
@pytest.mark.parametrize("executor", [refimpl.Interpreter, fastpath.compile])
@testing.reduced_f32_on_and_off()
def test_the_derived_bound_holds_and_is_not_loose(executor, rounding):
    with precision(rounding=rounding):
        error = np.abs(executor(refimpl.trace(np.matmul, A, B))(A, B) - A.astype(float) @ B)
        assert 0.002 < (error / testing.current_mode().bound(A, B)).max() <= 1


def test_probes_run_a_matmul():
    class Ignores:
        def compile(self, graph):
            return np.matmul

    for probe in testing.bf32_is_not_fp32, testing.tf32_is_not_fp32:
        assert probe() and probe("fastpath") and not probe(Ignores())


def test_unittest_gets_each_mode_as_a_subtest_with_its_tolerance():
    seen = []

    class Case(unittest.TestCase):
        @testing.reduced_f32_on_and_off(0.5, 0.25)
        def runTest(self):
            seen.append((fp32_precision("conv"), self.precision, testing.current_mode().tolerance))
            assert fp32_precision("matmul") == "tf32"

    (case := Case()).run(result := unittest.TestResult())
    assert seen == [("ieee", 1e-5, 1e-5), ("bf16", 0.5, 0.5), ("tf32", 0.25, 0.25)]
    assert [test.params["mode"] for test, _ in result.failures] == ["ieee", "bf16"]
    assert not hasattr(case, "precision")
    with testing.bf32_on(case):
        assert case.precision == 1e-2


def test_pytest_gets_each_mode_as_a_case(pytester):
    pytester.makepyfile("""
        import pytest
        from refimpl.testing import current_mode, reduced_f32_on_and_off

        @reduced_f32_on_and_off()
        @pytest.mark.parametrize("dtype", ["float32", "float64"])
        def test_it(tmp_path, dtype):
            assert current_mode().name != "bf16"
    """)
    result = pytester.runpytest("-p", "no:hypothesispytest")
    result.assert_outcomes(passed=3, failed=1, skipped=2)
    result.stdout.fnmatch_lines(["FAILED *test_it*float32-bf16*"])


@pytest.mark.parametrize("inner", [{"conv": "tf32"}, {"rounding": "truncate"}])
def test_a_scope_inside_a_traced_function_leaves_other_ops_open(inner):
    graph = refimpl.trace(precision(**inner)(lambda x, w: x @ w), TIE, ONE)
    with precision(matmul="bf16"):
        assert refimpl.run(graph, TIE, ONE) == 1

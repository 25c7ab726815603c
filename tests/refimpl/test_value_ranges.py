"""A range that leaves out a real value would remove a bounds check that is needed."""

import itertools
import math
import random

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings

from fastpath.plan.planning import Plan
from refimpl.handlers import Buffer, V, ValueRange, ValueRangeAnalysis, ops
from refimpl.interpreter.launches import KernelInterpreter
from refimpl.ir.op import python_name
from refimpl.ir.types import BOOL, FLOAT32, INT64, is_float, kind_of
from refimpl.loops.indices import Variable
from refimpl.loops.kernel import Kernel
from refimpl.ops.pointwise import Cast
from tests.contract import EVERY_DTYPE, special_values
from tests.random_graphs import EXACT, random_case

UINT8, INT8 = np.dtype("uint8"), np.dtype("int8")


@pytest.fixture
def analysing():
    with V.set_ops_handler(ValueRangeAnalysis()):
        yield


def ends(result):
    return result.value.low, result.value.high


def unknown(dtype):
    return ops.load(Buffer(0, dtype), 0)


def assert_holds(claimed, values, note):
    assert claimed.dtype == values.dtype, note
    if is_float(values.dtype):
        values = values.astype(np.float64)
        assert claimed.maybe_nan or not np.isnan(values).any(), note
        for negative in set(np.signbit(values[values == 0]).tolist()):
            assert (-0.0 if negative else 0.0) in claimed, note
        values = values[~np.isnan(values)]
    if values.size:
        assert claimed.low <= values.min().item() <= values.max().item() <= claimed.high, note


def test_loops_bools_and_unknowns(analysing):
    step = Variable(None, 10)
    assert ends(ops.index_expr(step.expr)) == (0, 9)
    assert ends(ops.cast(unknown(BOOL), FLOAT32)) == (0, 1)
    assert ends(unknown(INT8)) == (-128, 127)
    assert ends(ops.reduction("add", (step,), ops.constant(1, INT8))) == (-128, 127)


def test_integers_wrap(analysing):
    up_to_300 = ops.index_expr(Variable(None, 301).expr)
    assert ends(ops.cast(up_to_300, UINT8)) == (0, 255)
    assert ends(ops.cast(up_to_300 >> 1, UINT8)) == (0, 150)
    assert ends(abs(unknown(INT8)))[0] == -128
    assert ends(ops.max(unknown(INT64), ops.constant(0, INT64)) + 1)[0] == -(2**63)


def test_zero_times_an_unknown_float_may_be_nan_or_either_zero(analysing):
    product = (0 * unknown(FLOAT32)).value
    assert [it in product for it in (math.nan, -0.0, 0.0, 1e-40)] == [True, True, True, False]
    assert -0.0 not in abs(unknown(FLOAT32)).value
    assert ends(1 / ops.constant(-0.0, FLOAT32)) == (-math.inf, -math.inf)
    assert ends(ops.constant(3e38, FLOAT32) * 2) == (math.inf, math.inf)


def test_a_clipped_float_may_still_be_nan_which_casts_to_zero(analysing):
    low, high = (ops.constant(it, FLOAT32) for it in (3, 7))
    assert ends(ops.cast(ops.min(ops.max(unknown(FLOAT32), low), high), INT64)) == (0, 7)


@pytest.mark.parametrize("dtype", EVERY_DTYPE.values(), ids=EVERY_DTYPE)
@np.errstate(all="ignore")
def test_each_rule_holds_for_every_special_value_inside_its_operands(dtype):
    pool, choose = special_values(dtype), random.Random(0)
    records = [it() for it in EXACT if kind_of(dtype) in it.kinds]
    for op, _ in itertools.product([*records, *map(Cast, EVERY_DTYPE.values())], range(60)):
        picks = (choose.choices(range(len(pool)), k=choose.randint(1, 3)) for _ in range(op.arity))
        ranges = [ValueRange.of(pool[it]) for it in picks]
        inside = [pool[[value in it for value in pool]] for it in ranges]
        rule = getattr(ValueRangeAnalysis(), python_name(op.name))
        claimed = rule(*ranges, *op.attributes.values())
        assert_holds(claimed, op.evaluate(*np.meshgrid(*inside)), (op, ranges))


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_ranges_hold_what_the_evaluator_computes(seed):
    replay = Kernel.replay

    def compare(kernel, handler):
        # The buffers' real ranges are narrow, so that the rules have something to get wrong.
        known = dict(zip(kernel.buffers, map(ValueRange.of, handler.buffers), strict=True))

        ranges, values = replay(kernel, ValueRangeAnalysis(known)), replay(kernel, handler)
        for claimed, value in zip(ranges, values, strict=True):
            if isinstance(value, np.ndarray):
                assert_holds(claimed, value, (seed, claimed))

    case = random_case(seed)
    run = KernelInterpreter(Plan(case.graph))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "replay", compare)
        run(*case.arrays)

"""Every pointwise record, for every dtype that it takes, on every pair of special values."""

import math

import numpy as np
import pytest

import refimpl
from refimpl.ir.op import OPS, Accuracy
from refimpl.ir.types import BOOL, is_float, kind_of
from refimpl.ops import pointwise
from refimpl.ops.rounding import RoundTo
from refimpl.tensor import apply
from tests.contract import (
    EVERY_DTYPE,
    EXECUTORS,
    assert_same_bits,
    assert_within_ulps,
    build,
    special_values,
)

RECORDS = [
    it for it in OPS.values() if issubclass(it, pointwise.Pointwise) and not it.__match_args__
]


def results(function, *arrays):
    graph = build(function, *arrays)
    return {
        name: EXECUTORS[name](graph)(*arrays)
        for name in ("interpreted", "fused kernels", "compiled")
    }


@pytest.mark.parametrize("dtype", EVERY_DTYPE.values(), ids=EVERY_DTYPE)
def test_backends_agree_with_the_interpreter(dtype):
    x, y = (grid.ravel() for grid in np.meshgrid(special_values(dtype), special_values(dtype)))
    records = [record for record in RECORDS if kind_of(dtype) in record.kinds]

    def every_op(x, y):
        operands = {1: [x], 2: [x, y], 3: [x < y, x, y]}
        return [apply(record(), *operands[record.arity]) for record in records]

    found = results(every_op, x, y)
    for executor, outputs in found.items():
        for record, output, expected in zip(records, outputs, found["interpreted"], strict=True):
            if record.accuracy is Accuracy.EXACT:
                assert_same_bits(output, expected, f"{record.name}, {executor}")
            else:
                assert_within_ulps(output, expected, 4, f"{record.name}, {executor}")


def cast_by_the_contract(number, dtype):
    if dtype.kind not in "iu":
        return np.array(number).astype(dtype)
    highest = 2**64 - 1 if dtype == np.uint64 else 2**63 - 1
    if is_float(number.dtype):
        number = 0 if math.isnan(number) else int(max(min(float(number), highest), -(2**63)))
    return np.array(int(number) % 2**64, np.uint64).astype(dtype)


@pytest.mark.parametrize("dtype", EVERY_DTYPE.values(), ids=EVERY_DTYPE)
def test_casts(dtype):
    x = special_values(dtype)
    expected = [np.array([cast_by_the_contract(it, to) for it in x]) for to in EVERY_DTYPE.values()]
    for executor, found in results(
        lambda x: [x.astype(to) for to in EVERY_DTYPE.values()], x
    ).items():
        assert_same_bits(found, expected, executor)


def test_float16_has_numpys_bits_for_every_value_and_at_every_tie():
    halves = np.arange(2**16).astype(np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)].astype(np.float64))
    ties = (finite[1:] + finite[:-1]) / 2
    doubles = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])

    def conversions(halves, doubles):
        singles = doubles.astype(np.float32)
        return (
            halves.astype(np.float32),
            doubles.astype(np.float16),
            singles.astype(np.float16),
            halves * 3,
        )

    program = EXECUTORS["compiled"](refimpl.trace(conversions, halves, doubles))
    assert_same_bits(program(halves, doubles), conversions(halves, doubles))


@pytest.mark.parametrize("dtype", [it for it in EVERY_DTYPE.values() if it != BOOL], ids=str)
def test_bitcasts(dtype):
    x = special_values(dtype)
    targets = [it for it in EVERY_DTYPE.values() if it.itemsize == dtype.itemsize and it != BOOL]
    for executor, found in results(
        lambda x: [x.then(pointwise.Bitcast(it)) for it in targets], x
    ).items():
        assert_same_bits(found, [x.view(it) for it in targets], executor)


def test_extremes_order_the_zeros_and_spread_nan():
    x, y = np.float32([0.0, -0.0, np.nan, 1]), np.float32([-0.0, 0.0, 1, np.nan])
    expected = [np.float32([0, 0, np.nan, np.nan]), np.float32([-0.0, -0.0, np.nan, np.nan])]
    for found in results(
        lambda x, y: [apply(pointwise.Max(), x, y), apply(pointwise.Min(), x, y)], x, y
    ).values():
        assert_same_bits(found, expected)


def test_quotients_truncate():
    x, y = np.int8([7, -7, 7, -128, 5]), np.int8([2, 2, -2, -1, 0])
    for found in results(lambda x, y: apply(pointwise.Quot(), x, y), x, y).values():
        assert_same_bits(found, np.int8([3, -3, -3, -128, 0]))


def test_rounding_to_bfloat16_agrees_with_ml_dtypes():
    from ml_dtypes import bfloat16

    bits = np.random.default_rng(0).integers(0, 2**32, 5000).astype(np.uint32)
    x = np.concatenate([special_values("f4"), bits.view("f4"), (bits & 0xFFFF8000).view("f4")])
    for found in results(lambda x: x.then(RoundTo("bf16")), x).values():
        assert_same_bits(found, x.astype(bfloat16).astype(np.float32))

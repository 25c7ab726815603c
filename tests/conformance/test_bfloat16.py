"""What is peculiar to bfloat16. The tests of every op and of random graphs cover the rest."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import refimpl
from tests.conformance.onnx_models import one_node_model
from tests.contract import EXECUTORS, assert_same_bits, special_values

EVERY_VALUE = np.arange(2**16).astype(np.uint16).view(bfloat16)


def assert_traces_like_numpy(function, *arrays):
    graph = refimpl.trace(function, *arrays)
    for name, executor in EXECUTORS.items():
        assert_same_bits(executor(graph)(*arrays), function(*arrays), name)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "u4", "i8", "u8"])
def test_a_cast_rounds_once_at_and_beside_every_tie(dtype):
    below, above = EVERY_VALUE[:0x7F7F], EVERY_VALUE[1:0x7F80]
    ties = (below.astype("f8") + above.astype("f8")) / 2
    even = np.where(below.view("u2") % 2 == 0, below, above)
    if np.dtype(dtype).kind == "f":
        fits, ties = ties > 0, ties.astype(dtype)
        beside = np.nextafter(ties, 0), np.nextafter(ties, np.inf)
    else:
        fits = (ties > 512) & (ties < np.iinfo(dtype).max)
        ties = ties[fits].astype(dtype)
        beside = ties - 1, ties + 1
    x, expected = np.stack([ties, *beside]), np.stack([even[fits], below[fits], above[fits]])
    graph = refimpl.trace(lambda x: x.astype(bfloat16), x)
    for name, executor in EXECUTORS.items():
        assert_same_bits(executor(graph)(x), expected, name)
        if x.dtype.kind != "u":
            assert_same_bits(executor(graph)(-x), -expected, name)


def test_each_op_rounds_as_in_ml_dtypes():
    def arithmetic(x, y):
        return x + y, x * y - x, x / y * 3, np.sqrt(x), x.astype("f2"), x.astype("f8"), x < y

    assert_traces_like_numpy(
        arithmetic, EVERY_VALUE, np.random.default_rng(0).permutation(EVERY_VALUE)
    )


def test_tracing_promotes_as_numpy_does():
    def mixed(x):
        others = [x + np.ones(1, it) for it in ("?", "i1", "i4", "f2", "f4", "f8")]
        return x * 0.1, x**2, np.floor(x), np.isinf(x), np.where(x > 1, x, 2.5), others

    assert_traces_like_numpy(mixed, special_values(bfloat16))
    assert_traces_like_numpy(lambda x: x @ x.T, np.arange(12).reshape(3, 4).astype(bfloat16))


def test_sums_accumulate_in_float32():
    ones = np.ones((9, 1000), bfloat16)  # 256 + 1 is 256 in bfloat16
    sums = refimpl.trace(lambda x: (x.sum(1), x.cumsum(1)[:, -1], x.mean(1) * 1000), ones)
    product = refimpl.from_onnx(one_node_model("MatMul", [ones, ones.T]))
    for name, executor in EXECUTORS.items():
        assert_same_bits(executor(sums)(ones), (np.full(9, 1000, bfloat16),) * 3, name)
        assert_same_bits(executor(product)(ones, ones.T), (np.full((9, 9), 1000, bfloat16),), name)


def test_only_bfloat16_needs_its_extra():
    script = """
import sys
sys.modules["ml_dtypes"] = None
import fastpath.cpu.simd, refimpl
refimpl.TensorType("bfloat16", ())
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "install truefold's 'bfloat16' extra" in ended.stderr.splitlines()[-1]

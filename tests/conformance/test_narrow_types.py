"""The narrow dtypes, held to ml_dtypes, and the quantised ops, held to ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import fastpath
import refimpl
from refimpl.composites.narrow import convert
from refimpl.errors import GraphError
from refimpl.frontends.shared.shapes import concatenate
from refimpl.ir.types import (
    FLOAT32,
    NARROW_FLOATS,
    NARROW_INTEGERS,
    NARROW_NAMES,
    as_dtype,
)
from refimpl.ops.along_axes import Argsort
from refimpl.ops.movement import Pad
from refimpl.tensor import constant
from tests.contract import assert_same_bits, build
from tests.onnx_runtimes import in_onnx_reference, in_onnx_runtime, one_node, written

SIGNED_FLOATS = [name for name in NARROW_FLOATS if name != "float8_e8m0fnu"]
EVERY_HALF = np.arange(2**16, dtype="u2").view("f2").astype("f4")
random = np.random.default_rng(0)


def every_value(name):
    info = ml_dtypes.finfo if name in NARROW_FLOATS else ml_dtypes.iinfo
    return np.arange(2 ** info(as_dtype(name)).bits, dtype="u1").view(as_dtype(name))


def converted(x, name, *options, executor=refimpl.Interpreter):
    return executor(build(lambda x: convert(x, as_dtype(name), *options), x))(x)


@np.errstate(all="ignore")
def assert_same_values(found, expected):
    assert found.dtype == expected.dtype
    assert_same_bits(found.astype("f4"), expected.astype("f4"))


@pytest.mark.parametrize("name", NARROW_NAMES)
@np.errstate(all="ignore")
def test_every_value_widens(name):
    x = every_value(name)
    assert_same_values(converted(x, "float32"), x.astype("f4"))


@pytest.mark.parametrize("name", SIGNED_FLOATS)
@np.errstate(all="ignore")
def test_rounding_to_floats(name):
    """Every tie is a float16, and has a float32 just to each side of it."""
    x = np.concatenate([EVERY_HALF, *(np.nextafter(EVERY_HALF, it) for it in (-np.inf, np.inf))])
    x = x[~np.isnan(x)] if name == "float4_e2m1fn" else x
    dtype, largest = as_dtype(name), float(ml_dtypes.finfo(as_dtype(name)).max)
    assert_same_values(converted(x, name), x.astype(dtype))
    assert_same_values(converted(x, name, "saturate"), x.clip(-largest, largest).astype(dtype))


def test_numpy_casts_trace():
    def function(x):
        return x.astype(ml_dtypes.float8_e4m3fn).T.astype("f4") + x.T

    x = random.normal(size=(3, 4)).astype("f4")
    assert_same_bits(refimpl.run(refimpl.trace(function, x), x), function(x))


def test_a_float64_is_rounded_once():
    just_past_a_tie = np.array([1.0625 + 2.0**-40])
    assert converted(just_past_a_tie, "float8_e4m3fn").astype("f4") == 1.125


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("saturate", "away"), [2.0**-127, 2.0**-127, 1, 2, 2, 4, 2.0**127, np.nan]),
        (("saturate", "truncate"), [2.0**-127, 2.0**-127, 1, 1, 1, 2, 2.0**127, np.nan]),
        (("special", "even"), [np.nan, np.nan, 1, 1, 2, 4, np.nan, np.nan]),
    ],
)
def test_rounding_to_powers_of_two(options, expected):
    x = np.array([0, 2.0**-140, 1, 1.25, 1.5, 3, np.inf, np.nan], "f4")
    np.testing.assert_array_equal(converted(x, "float8_e8m0fnu", *options).astype("f4"), expected)


@pytest.mark.parametrize("name", NARROW_INTEGERS)
def test_integers_wrap_and_floats_truncate(name):
    for x in np.arange(-300, 300), np.array([-100, -2, -1.5, -0.5, 0.9, 1, 3, 7, 15, 99, np.nan]):
        assert_same_values(converted(x, name), x.astype(as_dtype(name)))


@pytest.mark.parametrize("name", ["float8_e5m2fnuz", "int4"])
@np.errstate(all="ignore")
def test_compiled_code_converts_and_moves(name):
    dtype, stored = as_dtype(name), every_value(name)

    def function(x, narrow):
        fill = constant(x.builder, stored[-3])
        moved = concatenate([narrow, constant(x.builder, stored)], 0).then(Pad((1,), (0,)), fill)
        return convert(x, dtype), moved, convert(moved, FLOAT32)

    program = fastpath.compile(build(function, EVERY_HALF, stored), threads=1)
    moved = np.concatenate([stored[-3:-2], stored[::-1], stored])
    expected = refimpl.run(program.graph, EVERY_HALF, stored)[0], moved, moved.astype("f4")
    for found, wanted in zip(program(EVERY_HALF, stored[::-1]), expected, strict=True):
        assert_same_values(found, wanted)


@pytest.mark.parametrize("name", NARROW_NAMES)
@pytest.mark.parametrize("suffix", ["graph", "npz", "onnx"])
def test_files_keep_every_value(name, suffix, tmp_path):
    for stored in every_value(name), every_value(name)[1:4]:
        graph = build(lambda x, stored=stored: (constant(x.builder, stored),), stored)
        refimpl.save(graph, path := tmp_path / f"model.{suffix}")
        (found,) = refimpl.run(refimpl.load(path), stored)
        assert (found.dtype, found.tobytes()) == (stored.dtype, stored.tobytes())


@pytest.mark.parametrize("name", [*SIGNED_FLOATS, *NARROW_INTEGERS])
def test_written_conversions(name):
    x, dtype = np.array([-1e6, -7, -1, -0.3, 0, 0.6, 1, 2.5, 6.5, 1e6], "f4"), as_dtype(name)
    graph = build(lambda x: convert(convert(x, dtype, "saturate"), FLOAT32), x)
    assert_same_bits(in_onnx_reference(written(graph), x)[0], refimpl.run(graph, x))


@pytest.mark.parametrize(
    "function", [lambda x: x + x, lambda x: x < x, lambda x: x.then(Argsort(0))]
)
@pytest.mark.parametrize("name", ["float8_e5m2", "uint4"])
def test_arithmetic_is_refused(function, name):
    with pytest.raises(GraphError, match=f"{name} operands are not allowed"):
        build(function, every_value(name))


def matmul_n_bits(bits, depth, columns, zero_points):
    blocks = -(-depth // 32)
    zeros = {
        "none": [],
        "packed": [random.integers(256, size=(columns, -(-blocks * bits // 8)), dtype="u1")],
        "float": [random.uniform(0, 3, (columns, blocks)).astype("f4")],
    }
    stored = [
        random.integers(256, size=(columns, blocks, 4 * bits), dtype="u1"),
        random.uniform(0.1, 1, (columns, blocks)).astype("f4"),
        *zeros[zero_points],
    ]
    a = random.normal(size=(2, 3, depth)).astype("f4")
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": 32}
    return one_node("MatMulNBits", [a], stored, domain="com.microsoft", **attributes), a


@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [*((bits, it) for bits in (2, 4, 8) for it in ("none", "packed")), (4, "float")],
)
def test_matmul_n_bits(bits, zero_points):
    model, a = matmul_n_bits(bits, 80, 5, zero_points)
    (found,), (expected,) = refimpl.run(refimpl.from_onnx(model), a), in_onnx_runtime(model, a)
    assert np.abs(found - expected).max() < 1e-5 * np.abs(expected).max()


def test_packed_weights_stay_packed():
    model, a = matmul_n_bits(4, 256, 256, "packed")
    folded = refimpl.constant_fold(refimpl.from_onnx(model))
    program = fastpath.compile(folded, threads=1)
    for graph in folded, program.graph:
        constants = (it.op.value for it in graph.nodes if it.op.name == "constant")
        assert sum(it.nbytes for it in constants) < 0.8 * 256 * 256
    (expected,) = in_onnx_runtime(model, a)
    assert np.abs(program(a)[0] - expected).max() < 1e-5 * np.abs(expected).max()


def test_quantised_convolution_with_groups_and_a_scale_for_each_filter():
    """The scales are powers of two, so that both runtimes round the same numbers."""
    x, w = (random.integers(256, size=it, dtype="u1") for it in [(2, 4, 7, 6), (6, 2, 3, 3)])
    w_scale, bias = 2 ** -random.integers(3, 6, 6).astype("f4"), np.arange(6, dtype="i4") * 500
    stored = [np.float32(0.25), np.uint8(120), w, w_scale, np.uint8(130)]
    stored += [np.float32(4), np.uint8(100), bias]
    model = one_node("QLinearConv", [x], stored, group=2, pads=[1, 0, 2, 1], strides=[2, 1])
    assert_same_bits(refimpl.run(refimpl.from_onnx(model), x)[0], in_onnx_runtime(model, x)[0])


def test_a_narrow_weight_is_written_packed():
    w, scale = np.resize(every_value("int4"), (64, 64)), np.full((64, 2), 0.5, "f4")
    model = one_node("DequantizeLinear", [], [w, scale], axis=1, block_size=32)
    model = written(refimpl.constant_fold(refimpl.from_onnx(model)))
    sizes = [len(it.raw_data) for it in model.graph.initializer if it.dims == list(w.shape)]
    assert sizes == [w.size // 2]
    np.testing.assert_array_equal(in_onnx_runtime(model)[0], w.astype("f4") / 2)

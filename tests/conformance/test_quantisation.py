"""The quantised ops in every executor, against ONNX Runtime, NumPy and ONNX's specification."""

import numpy as np
import onnxruntime
import pytest
from ml_dtypes import bfloat16
from onnx import TensorProto

import refimpl
from refimpl.composites.quantisation import Dequantize, IntegerMatmul, Quantize
from refimpl.errors import GraphError, InputError
from refimpl.ir.types import TensorType
from tests.conformance.onnx_models import one_node_model
from tests.contract import EXECUTORS, assert_same_bits, build

SHAPE = (3, 7, 5)
#: The shape of the scale, and the attributes that go with it.
GROUPINGS = {
    "tensor": ((), {}),
    "tensor, as a vector": ((1,), {}),
    "channel": ((7,), {}),
    "last channel": ((5,), {"axis": -1}),
    "short last block": ((3, 3, 5), {"block_size": 3}),
    "one block": ((3, 7, 1), {"axis": 2, "block_size": 8}),
}


def integers(dtype, shape, seed=0):
    info = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(info.min, info.max, shape, dtype, endpoint=True)


def scales(shape):
    return np.array(np.random.default_rng(1).choice([0.5, 0.013, 3], shape), np.float32)


def assert_every_executor_gives(expected, graph, *arrays):
    for name, executor in EXECUTORS.items():
        assert_same_bits(executor(graph)(*arrays), expected, name)


def assert_node_gives(expected, op_type, *operands, **options):
    graph = refimpl.from_onnx(one_node_model(op_type, operands, **options))
    assert_every_executor_gives((expected,), graph, *(it for it in operands if it is not None))


def assert_as_onnx_runtime(op_type, *operands, **options):
    model = one_node_model(op_type, operands, **options)
    feeds = {f"x{number}": it for number, it in enumerate(operands)}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert_every_executor_gives(tuple(expected), refimpl.from_onnx(model), *operands)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_quantize_and_dequantize(grouping, dtype):
    shape, attributes = GROUPINGS[grouping]
    parameters = scales(shape), integers(dtype, shape, seed=2)
    # Quarters make ties when the scale is a half.
    x = (integers(dtype, SHAPE) - np.float32(100)) * np.float32(0.25)
    assert_as_onnx_runtime("QuantizeLinear", x, *parameters, **attributes)
    assert_as_onnx_runtime("DequantizeLinear", integers(dtype, SHAPE), *parameters, **attributes)


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u4"])
@pytest.mark.parametrize("real", [np.float16, bfloat16, np.float32, np.float64])
def test_quantize_rounds_ties_to_even_and_saturates(real, dtype):
    x = np.array([1, 3, 5, -1, -3, np.inf, -np.inf, np.nan], real)
    info = np.iinfo(dtype)
    expected = np.array([3, 5, 5, 3, 1, info.max, info.min, 0], dtype)
    arrays = x, np.array(2, real), np.array(3, dtype)
    graph = build(lambda x, *parameters: x.then(Quantize(0, 0), *parameters), *arrays)
    assert_every_executor_gives(expected, graph, *arrays)


@pytest.mark.parametrize("real", [np.float16, bfloat16])
def test_a_16_bit_scale_multiplies_in_float32(real):
    q, scale, zero = integers("i2", 99), np.array(0.013, real), np.array(-30000, "i2")
    expected = ((q.astype("f4") + 30000) * scale.astype("f4")).astype(real)
    assert_node_gives(expected, "DequantizeLinear", q, scale, zero)


def test_absent_zero_points_and_the_attributes_that_choose_dtypes():
    x, one = np.float32([-3, 2049, 300]), np.array(1, "f4")
    assert_node_gives(np.uint8([0, 255, 255]), "QuantizeLinear", x, one, opset=10)
    wide = {"output_dtype": TensorProto.INT16, "opset": 23}
    assert_node_gives(np.int16([-3, 2049, 300]), "QuantizeLinear", x, one, **wide)
    in_half = wide | {"precision": TensorProto.FLOAT16}
    assert_node_gives(np.int16([-3, 2048, 300]), "QuantizeLinear", x, one, **in_half)
    assert_node_gives(np.int16([-3, 2049, 300]), "QuantizeLinear", x.astype("i4"), one, **wide)
    to_half = {"output_dtype": TensorProto.FLOAT16, "opset": 23}
    assert_node_gives(x.astype("f2"), "DequantizeLinear", x.astype("i4"), one, **to_half)
    assert_as_onnx_runtime("DequantizeLinear", integers("i4", SHAPE), scales(7))


def test_blocks_along_an_axis_of_any_length():
    types = [TensorType("i1", ["n"]), TensorType("f4", ["blocks"]), TensorType("i1", ["blocks"])]
    graph = build(lambda q, *parameters: q.then(Dequantize(0, 4), *parameters), *types)
    for length in 0, 1, 8, 9:
        q, scale, zero = (
            integers("i1", length),
            scales(-(-length // 4)),
            integers("i1", -(-length // 4), 2),
        )
        block = np.arange(length) // 4
        expected = (q.astype("f4") - zero[block]) * scale[block]
        assert_every_executor_gives(expected, graph, q, scale, zero)
    with pytest.raises(InputError, match="an entry for each group"):
        refimpl.run(graph, q, scale[:2], zero[:2])


@pytest.mark.parametrize(("low", "high"), [(-3, 5), (1, 2), (-2, -1), (0, 0), (-1e-30, 1e30)])
def test_dynamic_quantize(low, high):
    x = np.random.default_rng(0).uniform(low, high, SHAPE).astype(np.float32)
    assert_as_onnx_runtime("DynamicQuantizeLinear", x, results=3)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "a_zero_shape", "b_zero_shape"),
    [
        ((9, 300), (300, 70), (), ()),
        ((9, 30), (30, 9), (9,), (9,)),
        ((2, 9, 30), (30, 17), (2, 9, 1), (17,)),
        ((2, 1, 4, 30), (3, 30, 17), (2, 1, 4, 1), (3, 1, 17)),
        ((30,), (2, 30, 17), (1,), (17,)),
        ((2, 9, 30), (30,), (), (1,)),
        ((4, 0), (0, 9), (), ()),
    ],
)
def test_integer_matmul(a_shape, b_shape, a_zero_shape, b_zero_shape):
    a, a_zero = integers("u1", a_shape), integers("u1", a_zero_shape, 1)
    b, b_zero = integers("i1", b_shape, 2), integers("i1", b_zero_shape, 3)
    by_row = a_zero[:, None] if a_zero.ndim == 1 < a.ndim else a_zero
    expected = (a.astype("i4") - by_row) @ (b.astype("i4") - b_zero)
    assert_node_gives(expected, "MatMulInteger", a, b, a_zero, b_zero)
    assert_node_gives(
        a.astype("i4") @ (b.astype("i4") - b_zero), "MatMulInteger", a, b, None, b_zero
    )


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("bits", [20, 24, 30])
def test_integer_products_are_exact_and_wrap_on_both_sides_of_float64s_range(dtype, bits):
    a, b = (integers(dtype, shape) % 2**bits for shape in [(9, 300), (300, 33)])
    assert_every_executor_gives(a @ b, refimpl.trace(lambda a, b: a @ b, a, b), a, b)


@pytest.mark.parametrize(
    ("op", "types", "problem"),
    [
        (Quantize(0, 0), [("f4", [4]), ("f2", []), ("u1", [])], "differ in dtype"),
        (Quantize(0, 0), [("f4", [4]), ("f4", []), ("i8", [])], "8, 16 or 32 bits"),
        (Quantize(1, 0), [("f4", [4]), ("f4", [4]), ("u1", [4])], "no axis 1"),
        (Quantize(0, -1), [("f4", [4]), ("f4", [4]), ("u1", [4])], "negative"),
        (Dequantize(0, 0), [("i1", [4]), ("f4", [4]), ("i1", [])], "differ in rank"),
        (Dequantize(0, 2), [("i1", [4, 4]), ("f4", [2]), ("i1", [2])], "rank 0 or 2"),
        (Dequantize(0, 2), [("i1", [5]), ("f4", [2]), ("i1", [2])], "each group"),
        (IntegerMatmul(), [("u1", [2, 2])] * 2 + [("u1", [2]), ("u1", [])], "zero point"),
        (IntegerMatmul(), [("u1", [2, 2])] * 2 + [("u1", [3, 1]), ("u1", [])], "broadcast"),
    ],
)
def test_operands_that_do_not_fit_are_refused(op, types, problem):
    with pytest.raises(GraphError, match=problem):
        build(lambda x, *others: x.then(op, *others), *(TensorType(*it) for it in types))

"""An ONNX op on 16-bit floats gives its exact result, rounded once."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import fastpath
import refimpl
from tests.onnx_runtimes import assert_equal, in_onnx_runtime, one_node, written

HALVES = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape) * 3


def case(op_type, *operands, opset=21, **attributes):
    return pytest.param(op_type, operands, opset, attributes, id=op_type)


def model_of(op_type, operands, opset=21, stored=(), **attributes):
    model = one_node(op_type, operands, stored, **attributes)
    model.opset_import[0].version = opset
    return model


def floats_as(dtype, operands):
    return [it if it.dtype.kind in "iu" else it.astype(dtype) for it in operands]


MICROSOFT = {"domain": "com.microsoft"}
ACTIVATIONS = """Celu Elu HardSigmoid HardSwish LeakyRelu LogSoftmax Mish Selu Sigmoid Softmax
    Softplus Softsign"""
IMAGE, CHANNELS, PLACES = normal(2, 3, 6, 6), normal(3), RANDOM.integers(0, 20, 400)
CASES = [
    *(case(name, normal(4, 100)) for name in ACTIVATIONS.split()),
    case("Shrink", normal(400), bias=0.3),
    case("Gemm", normal(9, 20), normal(20, 9), normal(9), alpha=0.3, beta=0.7),
    case("Conv", IMAGE, normal(3, 3, 2, 2), CHANNELS),
    case("ConvTranspose", IMAGE, normal(3, 3, 2, 2), CHANNELS),
    case("DeformConv", IMAGE, normal(3, 3, 2, 2), normal(2, 8, 5, 5) / 4, CHANNELS),
    case("Mean", *normal(3, 400)),
    case("Sum", *normal(4, 400)),
    case("Einsum", *normal(3, 12, 12), equation="ij,jk,kl->il"),
    case("Einsum", *normal(2, 12, 12), equation="ij,kl->ik"),
    case("ScatterElements", normal(20), PLACES, normal(400), reduction="add"),
    case("ScatterND", normal(20), PLACES[:, None], normal(400), reduction="add"),
    case("Col2Im", normal(2, 9, 36), stored=[[8, 8], [3, 3]]),
    case("MeanVarianceNormalization", IMAGE + 20),
    case("SoftmaxCrossEntropyLoss", normal(400, 20), PLACES, normal(20), reduction="none"),
    case("RotaryEmbedding", normal(1, 2, 20, 8), *normal(2, 1, 20, 4), opset=23),
    case("AffineGrid", normal(2, 2, 3), stored=[[2, 1, 7, 7]]),
    case("LayerNormalization", IMAGE, normal(6), normal(6)),
    case("InstanceNormalization", IMAGE, CHANNELS, CHANNELS),
    case("AveragePool", IMAGE, kernel_shape=[3, 3]),
    case("ReduceL2", IMAGE * 100, stored=[[3]]),
    case("CumSum", IMAGE, stored=[3]),
    case("BiasGelu", normal(4, 100), normal(100), **MICROSOFT),
    case("FastGelu", normal(4, 100), normal(100), **MICROSOFT),
    case("FusedMatMul", normal(9, 20), normal(20, 9), alpha=0.3, **MICROSOFT),
    case(
        "MatMulNBits",
        *(normal(9, 32), RANDOM.integers(0, 256, (9, 2, 8), np.uint8), normal(18)),
        **{"K": 32, "N": 9, "block_size": 16, **MICROSOFT},
    ),
]


@HALVES
@pytest.mark.parametrize(("op_type", "operands", "opset", "attributes"), CASES)
def test_an_op_rounds_once(op_type, operands, opset, attributes, dtype):
    narrow = floats_as(dtype, operands)
    wide = floats_as(np.float32, narrow)
    (exact,) = in_onnx_runtime(model_of(op_type, wide, opset, **attributes), *wide)
    graph = refimpl.from_onnx(model_of(op_type, narrow, opset, **attributes))
    (found,) = refimpl.run(graph, *narrow)
    assert found.dtype == dtype
    # Half a step of the dtype, and what float32 itself loses on either side.
    bound = np.spacing(abs(exact).astype(dtype)).astype("f") / 2 + 2e-6 * abs(exact).max()
    assert (abs(found.astype("f") - exact) <= bound).all()


BIG = np.float16([[300, 300]])


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "expected"),
    [
        ("Gemm", [BIG, BIG.T], {"alpha": 0.001}, [[180]]),
        ("Conv", [BIG[None, :, :1], BIG[None, :, :1], np.float16([-60000])], {}, [[[30000]]]),
        ("Mean", [np.float16([60000])] * 2, {}, [60000]),
        ("Sum", list(np.float16([[60000], [60000], [-60000]])), {}, [60000]),
    ],
)
def test_a_step_does_not_overflow(op_type, operands, attributes, expected):
    graph = refimpl.from_onnx(model_of(op_type, operands, **attributes))
    assert_equal(fastpath.compile(graph)(*operands), [np.float16(expected)])
    again, forgetful = written(refimpl.constant_fold(graph)), written(refimpl.parse(str(graph)))
    assert [node.op_type for node in again.graph.node] == [op_type]
    assert_equal(in_onnx_runtime(forgetful, *operands), [np.float16(expected)])


@pytest.mark.parametrize("size", [2, 20, 200])
def test_a_layer_with_weights_is_written_as_it_was(size):
    x, w, bias = floats_as(np.float16, [normal(3, size), normal(size, size), normal(size)])
    model = model_of("Gemm", [x], stored=[w, bias], transB=1)
    again = written(refimpl.constant_fold(refimpl.from_onnx(model)))
    assert [node.op_type for node in again.graph.node] == ["Gemm"]
    assert {it.data_type for it in again.graph.initializer} == {onnx.TensorProto.FLOAT16}


def test_a_precision_scope_leaves_a_16_bit_product_alone():
    x = np.float16([[257]])  # which bfloat16 does not hold
    graph = refimpl.from_onnx(model_of("Gemm", [x, x], alpha=1 / 257))
    with refimpl.precision("bf16"):
        assert_equal(refimpl.run(graph, x, x), [x])

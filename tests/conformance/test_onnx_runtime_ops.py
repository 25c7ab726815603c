"""The ops that ONNX Runtime's own tools write, one node at a time, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper

import refimpl
from refimpl.backends.onnx_runtime import open_session

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def steps(*shape, dtype="uint8"):
    """Weights have 7 bits, since ONNX Runtime's byte products saturate on a CPU without VNNI."""
    low, high = (0, 256) if dtype == "uint8" else (-64, 64)
    return RANDOM.integers(low, high, shape).astype(dtype)


def i32(*values):
    return np.array(values, np.int32)


def u8(scale, zero):
    return np.float32(scale), np.uint8(zero)


def s8(scale, zero):
    return np.float32(scale), np.int8(zero)


def case(op_type, *operands, outputs=1, domain="com.microsoft", version=17, **attributes):
    return pytest.param((op_type, operands, outputs, domain, version, attributes), id=op_type)


def model_of(spec, named_axes=0):
    """Every operand is an input. So many of its first axes have sizes with names of their own."""
    op_type, operands, outputs, domain, opset, attributes = spec
    names = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
    feeds = {name: np.asarray(x) for name, x in zip(names, operands, strict=True) if name}
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"{name}_{axis}" if axis < named_axes else size for axis, size in enumerate(x.shape)],
        )
        for name, x in feeds.items()
    ]
    results = [onnx.ValueInfoProto(name=f"y{at}") for at in range(outputs)]
    if len(results) == 4:  # ONNX Runtime cannot infer the type of attention's scores
        results[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    node = helper.make_node(
        op_type, names, [it.name for it in results], domain=domain, **attributes
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], op_type, inputs, results)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def in_onnx_runtime(model, feeds):
    return open_session(model.SerializeToString()).run(None, feeds)


def assert_agree(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.itemsize == 1:  # a value next to a tie may round either way
            differences = abs(ours.astype(int) - theirs)
            assert differences.max() <= 1 and differences.mean() <= 0.01
        else:
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def assert_like_onnx_runtime(spec, named_axes=0):
    model, feeds = model_of(spec, named_axes)
    found = refimpl.run(refimpl.from_onnx(model), *feeds.values())
    assert_agree(found, in_onnx_runtime(model, feeds))


X, PROJECTION = normal(2, 3, 8), (normal(8, 24) / 3, normal(24))
MASK = i32([1, 1, 0], [0, 0, 0])
LEFT_PADDED = i32([0, 1, 1, 1, 1], [0, 0, 0, 1, 1])
QKV = normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 12)
HEADS = normal(2, 2, 5, 4), normal(2, 2, 5, 4)
ATTENTION = [
    case("Attention", X, *PROJECTION, num_heads=2),
    case("Attention", X, *PROJECTION, i32(2, 3), num_heads=2, scale=0.3),
    case("Attention", X, *PROJECTION, i32(3, 2, 1, 0), num_heads=2),
    case("Attention", X, *PROJECTION, MASK, num_heads=2, mask_filter_value=-2.0),
    case("Attention", X, *PROJECTION, i32([1], [1]), num_heads=2),
    case("Attention", X, *PROJECTION, steps(2, 3, 3).astype("int32") % 2, num_heads=4,
         mask_filter_value=-3.0),
    case("Attention", X, *PROJECTION, None, None, normal(1, 2, 3, 3), num_heads=2),
    case("Attention", X, normal(8, 20), normal(20), num_heads=2, qkv_hidden_sizes=[4, 4, 12]),
    case("Attention", X, *PROJECTION, LEFT_PADDED, normal(2, 2, 2, 2, 4), outputs=2, num_heads=2,
         unidirectional=1, mask_filter_value=-5.0),
    case("QAttention", steps(2, 3, 8), steps(8, 24, dtype="int8"), normal(24), np.float32(0.01),
         abs(normal(24)) / 99, i32(2, 3), np.uint8(120), np.zeros(24, "int8"), num_heads=2),
    case("MultiHeadAttention", *QKV, normal(28), i32(4, 5), num_heads=2),
    case("MultiHeadAttention", *QKV, None, LEFT_PADDED, normal(2, 1, 3, 5), num_heads=2, scale=0.2),
    case("MultiHeadAttention", *QKV, num_heads=2, unidirectional=1),
    case("MultiHeadAttention", X[:, :1], *QKV[1:], num_heads=2, unidirectional=1),
    case("MultiHeadAttention", X, *HEADS, normal(24), num_heads=2),
    case("MultiHeadAttention", X, X + 1, -X, normal(24), None, None, *HEADS, outputs=3, num_heads=2,
         unidirectional=1),
    case("MultiHeadAttention", X, X + 1, -X, None, MASK, normal(1, 2, 3, 3), outputs=4, num_heads=2,
         mask_filter_value=-4.0),
]  # fmt: skip

TABLES, NARROW_TABLES = (normal(12, 8), normal(12, 8)), (normal(12, 2), normal(12, 2))
POSITIONS = np.array([[3, 0, 7], [1, 2, 11]])


def grouped(new, past, ends, *others, packed=False, total=None, **attributes):
    """Four heads of 16 that share two, for sequences of these lengths."""
    batch = len(ends)
    parts = [normal(batch, new, width) for width in (64, 32, 32)]
    parts = [np.concatenate(parts, 2), None, None] if packed else parts
    cache = [None if past is None else normal(batch, 2, past, 16) for _ in "kv"]
    lengths = i32(*ends) - 1, np.int32(total or max(ends))
    attributes |= {"outputs": 3, "num_heads": 4, "kv_num_heads": 2}
    return case("GroupQueryAttention", *parts, *cache, *lengths, *others, **attributes)


DECODERS = [
    case("RotaryEmbedding", normal(2, 3, 32), POSITIONS, *TABLES),
    case("RotaryEmbedding", normal(2, 2, 3, 16), np.array([4]), *TABLES, interleaved=1),
    case("RotaryEmbedding", normal(2, 3, 32), POSITIONS, *NARROW_TABLES, num_heads=4,
         rotary_embedding_dim=4),
    grouped(4, None, [4, 4]),
    grouped(4, 0, [4, 2], *TABLES, do_rotary=1),
    grouped(1, 5, [6, 3], *TABLES, do_rotary=1, rotary_interleaved=1, packed=True),
    grouped(1, 9, [6, 3], scale=0.4),
    grouped(4, 9, [4, 4], *TABLES, do_rotary=1),
    grouped(3, 4, [7], *TABLES, do_rotary=1, local_window_size=2),
    grouped(4, 0, [4, 2], local_window_size=2),
    grouped(3, 4, [7], *TABLES, POSITIONS[:1], do_rotary=1),
    grouped(3, 0, [3, 3], *TABLES, POSITIONS, do_rotary=1),
    grouped(3, 4, [7], softcap=1.5, smooth_softmax=1),
    grouped(3, 4, [7], None, None, None, normal(1, 1, 3, 7), softcap=1.5),
    grouped(1, 9, [5, 7], None, None, None, normal(2, 4, 1, 7), normal(4)),
    grouped(3, 4, [7], causal=0),
    grouped(3, 4, [7, 5], *TABLES, *[None] * 7, i32(3, 3), do_rotary=1),
]  # fmt: skip

IMAGE, SIGNED = steps(2, 5, 7, 9), steps(2, 5, 7, 9, dtype="int8") * np.int8(2)
IN, OTHER, OUT = u8(0.0313, 120), u8(0.0171, 99), u8(0.0437, 131)
A, B, COLUMNS = steps(20, 8), steps(8, 30, dtype="int8"), abs(normal(30)) / 99
WORDS = np.array([[4, -1, 0], [2, 5, -6]])
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}


def lstm(x, directions, lengths=None, columns=(), **attributes):
    weights = steps(directions, 6, 16, dtype="int8"), steps(directions, 4, 16, dtype="int8")
    states = normal(directions, x.shape[1], 4), normal(directions, x.shape[1], 4)
    scale, zero = abs(normal(directions, *columns)) / 99, np.zeros((directions, *columns), "int8")
    operands = x, *weights, normal(directions, 32), lengths, *states, normal(directions, 12)
    attributes |= {"outputs": 3, "hidden_size": 4}
    return case("DynamicQuantizeLSTM", *operands, scale, zero, scale * 2, zero, **attributes)


QUANTISED = [
    case("QLinearAdd", IMAGE, *IN, steps(5, 1, 9), *OTHER, *OUT),
    case("QLinearAdd", SIGNED, *s8(0.0313, 0), SIGNED[::-1], *s8(0.0171, -3), *s8(0.0437, 5)),
    case("QLinearMul", IMAGE, *IN, steps(9), *OTHER, *OUT),
    case("QLinearSigmoid", IMAGE, *IN, *u8(1 / 256, 0)),
    case("QLinearLeakyRelu", SIGNED, *s8(0.0313, 4), *s8(0.0171, -50), alpha=0.2),
    case("QLinearWhere", normal(7, 9) > 0, IMAGE, *IN, steps(9), *OTHER, *OUT),
    case("QLinearConcat", *OUT, IMAGE, *IN, IMAGE[:, :2], *OUT, IMAGE, *OTHER, axis=-3),
    case("QLinearSoftmax", IMAGE, *IN, *u8(1 / 255, 0), opset=13, axis=1),
    case("QLinearSoftmax", IMAGE, *IN, *u8(1 / 256, 0), opset=11, axis=2),
    case("QLinearSoftmax", SIGNED, *s8(0.0313, 4), *s8(1 / 256, -128), opset=13),
    case("QLinearGlobalAveragePool", IMAGE, *IN, *u8(0.0031, 99)),
    case("QLinearGlobalAveragePool", SIGNED, *s8(0.03, 4), *s8(0.0031, 9), channels_last=1),
    case("QLinearAveragePool", IMAGE, *IN, *OTHER, **WINDOW),
    case("QLinearAveragePool", IMAGE, *IN, *OTHER, **WINDOW, ceil_mode=1, channels_last=1),
    case("QLinearAveragePool", IMAGE, *IN, *OTHER, **WINDOW, count_include_pad=1),
    case("QLinearAveragePool", IMAGE, *IN, *OTHER, **WINDOW, count_include_pad=1, ceil_mode=1),
    case("NhwcMaxPool", IMAGE, **WINDOW, ceil_mode=1),
    case("QLinearConv", IMAGE, *IN, steps(4, 9, 3, 2, dtype="int8"), COLUMNS[:4] / 9, np.int8(0),
         *OUT, i32(900, -70, 0, 5), **WINDOW, channels_last=1),
    case("QGemm", A, *IN, B, *s8(0.01, 3)),
    case("QGemm", A.T, *IN, B.T, COLUMNS, np.zeros(30, "int8"), i32(*range(0, 3000, 100)), *OUT,
         transA=1, transB=1, alpha=0.7),
    case("MatMulIntegerToFloat", A, B, IN[0], COLUMNS, IN[1], B[0], normal(30)),
    case("MatMulIntegerToFloat", A, B, abs(normal(20, 1)) / 99, OUT[0]),
    case("DynamicQuantizeMatMul", X, B, COLUMNS, None, normal(30)),
    case("DynamicQuantizeMatMul", X, A.T, *IN),
    case("QuantizeLinear", X, np.float32(0.001), np.int16(7)),
    case("DequantizeLinear", B, COLUMNS, B[0]),
    case("QEmbedLayerNormalization", i32([3, 0, 7], [1, 2, 9]), MASK, A, steps(4, 8), steps(2, 8),
         steps(8), steps(8), MASK, *COLUMNS[:5], *steps(5), outputs=2),
    lstm(normal(5, 1, 6), 2, direction="bidirectional"),
    lstm(normal(5, 3, 6), 1, columns=[16], clip=0.9),
    lstm(np.concatenate([normal(3, 1, 6), normal(2, 1, 6) * 9]), 1, i32(3), direction="reverse"),
    case("QLinearSigmoid", SIGNED, IN[0], None, np.float32(1 / 128), None),
    *(
        case("MatMulBnb4", normal(2, 3, 7), steps(32), normal(4), K=7, N=9, block_size=16,
             quant_type=kind)
        for kind in (0, 1)
    ),
    case("GatherBlockQuantized", steps(5, 32), WORDS, normal(5, 4), block_size=16),
    case("GatherBlockQuantized", steps(5, 24), WORDS, normal(5, 3), steps(5, 2), block_size=16),
    case("GatherBlockQuantized", steps(5, 40), WORDS, normal(5, 3), steps(5, 3), block_size=16,
         bits=8),
]  # fmt: skip

PICTURE, FILTERS = normal(1, 3, 5, 6), (normal(4, 3, 3, 2), normal(4))
MATRICES = normal(3, 8), normal(8, 5), normal(5)
FUSED = [
    *(
        case("FusedConv", PICTURE, *FILTERS, activation=name, **WINDOW)
        for name in ("Relu", "Tanh", "Sigmoid")
    ),
    case("FusedConv", PICTURE, *FILTERS, activation="LeakyRelu", activation_params=[0.3]),
    case("FusedConv", PICTURE, *FILTERS, activation="HardSigmoid", activation_params=[0.3, 0.4]),
    case("FusedConv", PICTURE, *FILTERS, normal(1, 4, 3, 5), activation="Clip",
         activation_params=[-1.0, 2.0]),
    *(case("FusedGemm", *MATRICES, activation=name) for name in ("Relu", "Softplus", "Softsign")),
    case("FusedGemm", *MATRICES, activation="Selu", activation_alpha=1.2, activation_gamma=0.7),
    case("FusedGemm", *MATRICES, activation="HardSigmoid", activation_alpha=0.1,
         activation_beta=0.3, alpha=0.5, beta=2.0),
    case("GridSample", PICTURE, normal(1, 4, 3, 2), mode="bilinear", padding_mode="border"),
    case("Trilu", X, np.int64(1), upper=0),
    case("TransposeMatMul", X, X, transB=1, alpha=0.5),
    case("LayerNormalization", X, normal(8), normal(8), domain="", version=11, epsilon=0.1),
    case("ThresholdedRelu", X, domain="", version=8, alpha=0.3),
    *(
        case(name, X, domain="", version=8, alpha=0.3, beta=1.5)
        for name in ("Affine", "ScaledTanh", "ParametricSoftplus")
    ),
    case("Scale", X, domain="", version=8, scale=0.3),
    case("ImageScaler", PICTURE, domain="", version=8, scale=0.3, bias=[1.0, 2.0, 3.0]),
    case("Crop", PICTURE, domain="", version=8, border=[1, 2, 0, 1]),
    case("Crop", PICTURE, domain="", version=8, border=[2, 1, 0, 0], scale=[2, 3]),
]  # fmt: skip


@pytest.mark.parametrize("spec", ATTENTION + DECODERS + QUANTISED + FUSED)
def test_one_node(spec):
    assert_like_onnx_runtime(spec)


@pytest.mark.parametrize("spec", ATTENTION + DECODERS)
def test_attention_on_named_sizes(spec):
    assert_like_onnx_runtime(spec, named_axes=3)


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_a_table_of_4_bit_integers(dtype):
    table, zeros = (steps(*shape).astype(dtype) for shape in [(20, 5), (2, 5)])
    attributes = {"block_size": 16, "gather_axis": 1, "quantize_axis": 0}
    spec = case("GatherBlockQuantized", table, WORDS, normal(2, 5), zeros, **attributes).values[0]
    model, feeds = model_of(spec)
    for name in "x0", "x3":  # NumPy arrays of 4 bits cannot be fed to ONNX Runtime
        model.graph.input.remove(next(it for it in model.graph.input if it.name == name))
        model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
    found = refimpl.run(refimpl.from_onnx(model), *feeds.values())
    assert_agree(found, in_onnx_runtime(model, feeds))

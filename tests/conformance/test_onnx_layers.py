"""Layers against ONNX Runtime, in forms that ONNX's node tests lack, with sizes left symbolic."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest

import fastpath
import refimpl

SIZES = {"N": 2, "T": 5, "S": 3, "H": 7, "W": 6}
IMAGE, SEQUENCE, TOKENS = "x[N,4,H,W]", "x[T,N,3]", "x[N,T,8]"
HEADS = "q[N,4,T,8] k[N,2,S,8] v[N,2,S,6]"
POOL = "kernel_shape = [3, 2], strides = [2, 3], pads = [1, 0, 1, 1]"
BOXES = "b = Constant<value = float[2,4] {0.5, 1, 4, 5.5, -3, -2, 9, 2}>() i = Ints<[1, 0]>"
LENGTHS = "n = Constant<value = int32[2] {5, 2}>()"


def resizes():
    for mode in "nearest", "linear", "cubic":
        for alignment in "half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel":
            op = f'Resize<mode = "{mode}", coordinate_transformation_mode = "{alignment}">'
            yield 19, IMAGE, f"s = Floats<[1.0, 1.0, 1.7, 0.5]> y = {op}(x, , s)"
        op = f'Resize<mode = "{mode}", axes = [2, 3], antialias = {int(mode != "nearest")}>'
        yield 19, IMAGE, f"s = Ints<[3, 4]> y = {op}(x, , , s)"


def grid_samples():
    for mode in "nearest", "linear", "cubic":
        for number, padding in enumerate(["zeros", "border", "reflection"]):
            options = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {number % 2}'
            yield 20, f"{IMAGE} g[N,T,S,2]", f"y = GridSample<{options}>(x, g)"


CASES = [
    *resizes(),
    *grid_samples(),
    (10, IMAGE, "s = Constant<value = float[4] {1, 1, 0.6, 1.5}>() y = Resize(x, s)"),
    (7, IMAGE, 'y = Upsample<scales = [1.0, 1.0, 2.0, 1.5], mode = "linear">(x)'),
    (12, IMAGE, f"y, z = MaxPool<{POOL}, ceil_mode = 1>(x)"),
    (12, IMAGE, f"y, z = MaxPool<{POOL}, dilations = [2, 1], storage_order = 1>(x)"),
    (12, "x[N,4,7,6]", f"y = MaxPool<{POOL}>(x)"),
    (19, "x[N,4,7,6]", f"y = AveragePool<{POOL}, dilations = [2, 2]>(x)"),
    (19, IMAGE, f"y = AveragePool<{POOL}, ceil_mode = 1>(x)"),
    (19, "x[N,4,W,H]", f"y = AveragePool<{POOL}, ceil_mode = 1, count_include_pad = 1>(x)"),
    (11, IMAGE, 'y = AveragePool<kernel_shape = [3, 3], auto_pad = "SAME_LOWER">(x)'),
    (18, IMAGE, f"y = LpPool<{POOL}, p = 3>(x) z = GlobalLpPool(x)"),
    (11, f"{IMAGE} w[4,3,3,2] b[6]", f"y = ConvTranspose<{POOL}, group = 2>(x, w, b)"),
    (11, f"{IMAGE} w[4,3,2,2]", "y = ConvTranspose<pads = [3, 0, 2, 1], dilations = [1, 2]>(x, w)"),
    (11, "x[N,2,H] w[2,1,3]", 'y = ConvTranspose<strides = [2], auto_pad = "SAME_UPPER">(x, w)'),
    (11, "x[N,2,H] w[2,1,2]", "y = ConvTranspose<strides = [3], output_padding = [2]>(x, w)"),
    (
        19,
        "x[N,4,5,4] w[6,2,2,2] o[N,16,4,3] b[6] m[N,8,4,3]",
        "y = DeformConv<group = 2, offset_group = 2>(x, w, o, b, m)",
    ),
    (18, "x[N,8,15]", "i = Ints<[4, 5]> b = Ints<[2, 2]> y = Col2Im<pads = [0,1,0,0]>(x, i, b)"),
    (16, IMAGE, f"{BOXES} y = RoiAlign<output_height = 2, output_width = 3>(x, b, i)"),
    (13, IMAGE, f'{BOXES} y = RoiAlign<sampling_ratio = 2, mode = "max">(x, b, i)'),
    (17, f"{TOKENS} s[8] b[8]", "y, z = LayerNormalization(x, s, b)"),
    (23, f"{TOKENS} s[8]", "y = RMSNormalization<epsilon = 0.1>(x, s)"),
    (15, f"{IMAGE} s[4] b[4] m[4] r[4]", "v = Abs(r) y = BatchNormalization(x, s, b, m, v)"),
    (13, f"{IMAGE} s[4] b[4]", "y = InstanceNormalization(x, s, b) z = LRN<size = 3>(x)"),
    (21, f"{IMAGE} s[4] b[4]", "y = GroupNormalization<num_groups = 2>(x, s, b)"),
    (20, TOKENS, 'y = Gelu(x) z = Gelu<approximate = "tanh">(x)'),
    (11, TOKENS, "y = Hardmax(x) z = LpNormalization<p = 1, axis = 1>(x)"),
    (23, HEADS, "y = Attention<scale = 0.3>(q, k, v)"),
    (23, f"{HEADS} m[T,S]", "y = Attention<is_causal = 1>(q, k, v, m)"),
    (12, "a[N,T,T] b[T,S] c[S,N]", 'y = Einsum<equation = "nii,ij,jn->jn">(a, b, c)'),
    (12, "a[N,1,T,S] b[1,4,S,T]", 'y = Einsum<equation = "...ij,...jk">(a, b)'),
    (11, "x[N,T,T]", "y = Det(x)"),
    (17, "x[N,H,S,2]", "y = DFT(x) z = DFT<axis = 2, inverse = 1>(x)"),
    (17, "x[N,16,1] w[8]", "s = Constant<value_int = 3>() y = STFT(x, s, w)"),
    (
        14,
        f"{SEQUENCE} w[2,16,3] r[2,16,4] b[2,32] h[2,N,4] c[2,N,4] p[2,12]",
        f'{LENGTHS} y, z = LSTM<hidden_size = 4, direction = "bidirectional">(x,w,r,b,n,h,c,p)',
    ),
    (
        14,
        f"{SEQUENCE} w[1,16,3] r[1,16,4]",
        "y = LSTM<hidden_size = 4, input_forget = 1, clip = 0.7>(x, w, r)",
    ),
    (
        14,
        f"{SEQUENCE} w[1,12,3] r[1,12,4] b[1,24]",
        f'{LENGTHS} y, z = GRU<hidden_size = 4, direction = "reverse">(x, w, r, b, n)',
    ),
    (
        14,
        f"{SEQUENCE} w[1,12,3] r[1,12,4] b[1,24]",
        """y = GRU<hidden_size = 4, linear_before_reset = 1, activation_alpha = [0.3, 0.6],
            activation_beta = [0.4], activations = ["HardSigmoid", "Elu"]>(x, w, r, b)""",
    ),
    (14, f"{SEQUENCE} w[1,4,3] r[1,4,4] b[1,8]", "y, z = RNN<hidden_size = 4>(x, w, r, b)"),
    (17, TOKENS, "y = com.microsoft.Gelu(x) z = com.microsoft.QuickGelu<alpha = 1.5>(x)"),
    (17, f"{TOKENS} b[8]", "y = com.microsoft.FastGelu(x, b) z = com.microsoft.BiasGelu(x, b)"),
    (17, f"{TOKENS} s[8]", "y = SimplifiedLayerNormalization<epsilon = 0.1>(x, s)"),
    (
        17,
        f"{TOKENS} k[N,T,8] g[8] b[8] c[8]",
        'y, "", "", z = com.microsoft.SkipLayerNormalization(x, k, g, b, c)',
    ),
    (
        17,
        f"{TOKENS} k[1,T,8] g[8] c[8]",
        'y, "", "", z = com.microsoft.SkipSimplifiedLayerNormalization(x, k, g, c)',
    ),
    (
        17,
        "w[9,8] p[6,8] s[2,8] g[8] b[8]",
        """i = Constant<value = int32[2,3] {8, 0, 3, 2, 2, 5}>()
           m = Constant<value = int32[2,3] {1, 1, 1, 1, 1, 0}>()
           y, z = com.microsoft.EmbedLayerNormalization(i, m, w, p, s, g, b, m)""",
    ),
    (
        17,
        "a[S,N,T] b[N,H,S]",
        "y = com.microsoft.FusedMatMul<alpha = 0.5, transA = 1, transB = 1, transBatchA = 1,"
        " transBatchB = 0>(a, b)",
    ),
]
each_case = pytest.mark.parametrize(
    "case", CASES, ids=[re.findall(r"= ([\w.]+)", body[body.index("y") :])[0] for *_, body in CASES]
)


def model_and_inputs(opset, operands, body):
    """The model's results are y, and z if the body has one."""
    shapes = {name: sizes.split(",") for name, sizes in re.findall(r"(\w+)\[(.*?)\]", operands)}
    declared = ", ".join(f"float[{','.join(sizes)}] {name}" for name, sizes in shapes.items())
    body = re.sub(
        r"(Ints|Floats)<(.*?)>", lambda m: f"Constant<value_{m[1].lower()}={m[2]}>()", body
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
        f"g ({declared}) => ({'y, z' if 'z =' in body else 'y'}) {{ {body} }}"
    )
    random = np.random.default_rng(0)
    return model, {
        name: random.standard_normal([int(SIZES.get(it, it)) for it in sizes], np.float32)
        for name, sizes in shapes.items()
    }


def through_text(model):
    """The graph without the provenance of its nodes, so that the writer must emit every op."""
    return refimpl.parse(str(refimpl.from_onnx(model)))


def in_onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, strict=True)


@each_case
def test_reading_printing_and_writing_agree_with_onnx_runtime(case):
    model, inputs = model_and_inputs(*case)
    graph, expected = through_text(model), in_onnx_runtime(model, inputs)
    assert_close(refimpl.run(graph, **inputs), expected)
    assert_close(in_onnx_runtime(refimpl.to_onnx(graph), inputs), expected)


@pytest.mark.slow
@each_case
def test_compiled_code_agrees_with_onnx_runtime(case):
    model, inputs = model_and_inputs(*case)
    program = fastpath.compile(refimpl.from_onnx(model))
    assert_close(program(**inputs), in_onnx_runtime(model, inputs))


@pytest.mark.parametrize(
    ("opset", "operands", "op"),
    [
        (17, f"{TOKENS} s[8]", "LayerNormalization(x, s)"),
        (23, f"{TOKENS} s[8]", "RMSNormalization(x, s)"),
        (9, f"{IMAGE} s[4]", "BatchNormalization(x, s, s, s, s)"),
        (9, f"{IMAGE} s[4]", "InstanceNormalization(x, s, s)"),
        (9, "x[N,4,7,6]", f"MaxPool<{POOL}>(x)"),
        (9, "x[N,4,7,6]", f"AveragePool<{POOL}>(x)"),
        (20, TOKENS, "Gelu(x)"),
        (23, HEADS, "Attention<scale = 0.5>(q, k, v)"),
    ],
)
def test_a_layer_is_written_as_the_one_node_that_it_was(opset, operands, op):
    model, _ = model_and_inputs(opset, operands, f"y = {op}")
    written = refimpl.to_onnx(through_text(model))
    assert [node.op_type for node in written.graph.node] == [model.graph.node[0].op_type]


def test_attention_follows_the_matmul_precision_and_is_written_with_it():
    model, inputs = model_and_inputs(23, HEADS, "y = Attention<scale = 0.5>(q, k, v)")
    with refimpl.precision(matmul="bf16"):
        graph = refimpl.constant_fold(refimpl.from_onnx(model))
    narrowed = refimpl.run(graph, **inputs)
    assert 1e-3 < np.abs(narrowed[0] - in_onnx_runtime(model, inputs)[0]).max() < 1e-1
    assert_close(in_onnx_runtime(refimpl.to_onnx(graph), inputs), narrowed)


@pytest.mark.parametrize(
    ("operands", "body", "message"),
    [
        ("x[1,1,2,2]", "y = MaxPool<kernel_shape = [3, 3]>(x)", "does not fit"),
        ("x[1,1,4,4]", "y = MaxPool<kernel_shape = [3]>(x)", "each spatial axis"),
        ("x[1,4,3] s[3]", "y = BatchNormalization(x, s, s, s, s)", "each channel"),
        ("x[2,3]", 'y = Einsum<equation = "ii">(x)', "labelled i differ"),
        ("x[2,3]", 'y = Einsum<equation = "ij->k">(x)', "has a new one"),
        ("x[2,3]", "y = Det(x)", "not square"),
        ("x[2,3]", "s = Floats<[1.0, -2.0]> y = Resize(x, , s)", "not positive"),
        ("q[1,3,2,4] k[1,2,2,4]", "y = Attention(q, k, k)", "Attention"),
    ],
)
def test_a_malformed_layer_is_refused(operands, body, message):
    with pytest.raises(refimpl.TruefoldError, match=message):
        refimpl.from_onnx(model_and_inputs(23, operands, body)[0])

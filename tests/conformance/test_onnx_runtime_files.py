"""Models that ONNX Runtime's optimiser and quantisers write, and ones that only it accepts."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

import fastpath
import refimpl
from tests.conformance.test_onnx_runtime_ops import (
    PROJECTION,
    TABLES,
    X,
    assert_agree,
    case,
    grouped,
    i32,
    in_onnx_runtime,
    model_of,
)

LEVELS = onnxruntime.GraphOptimizationLevel
NCHWC = "com.microsoft.nchwc"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def parsed(text, opset=13, **stored):
    imports = f'"" : {opset}, "com.microsoft" : 1, "{NCHWC}" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> m {text}")
    model.graph.initializer.extend(map(numpy_helper.from_array, stored.values(), stored))
    return model


def ops_of(model):
    return {f"{node.domain}.{node.op_type}".lstrip(".") for node in model.graph.node}


def assert_like_onnx_runtime(model, **feeds):
    found = refimpl.run(refimpl.from_onnx(model), *feeds.values())
    assert_agree(found, in_onnx_runtime(model, feeds))


def optimised(model, level, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(path)
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(path)


def network():
    """Its 20 channels are padded to 24 or to 32, which shows the size of a block."""
    return parsed(
        """(float[n, 3, 9, 8] x) => (float[n, 5] y, float[n, 20, 10, 8] z) {
            a = Conv<pads = [1, 1, 1, 1]>(x, first, bias)  b = Relu(a)
            c = Conv<group = 20, pads = [1, 1, 1, 1], strides = [2, 2]>(b, depthwise)
            d = Conv(c, mixing)  e = Add(d, c)  f = LeakyRelu<alpha = 0.2>(e)
            z = Resize<mode = "linear">(f, "", scales)
            g = Conv(f, wide)  h = MaxPool<kernel_shape = [2, 2]>(g)
            i = AveragePool<kernel_shape = [2, 2], pads = [1, 0, 0, 1], count_include_pad = 1>(h)
            j = Sigmoid(i)  k = GlobalAveragePool(j)  l = Flatten(k)
            o = Gemm(l, dense)  y = Tanh(o) }""",
        first=normal(20, 3, 3, 3) / 5,
        bias=normal(20),
        depthwise=normal(20, 1, 3, 3) / 3,
        mixing=normal(20, 20, 1, 1) / 4,
        wide=normal(32, 20, 2, 1) / 6,
        dense=normal(32, 5) / 6,
        scales=np.float32([1, 1, 2, 2]),
    )


@pytest.mark.parametrize("level", [LEVELS.ORT_ENABLE_EXTENDED, LEVELS.ORT_ENABLE_ALL])
def test_a_saved_optimised_model_gives_the_results_of_the_original(level, tmp_path):
    model, x = optimised(network(), level, tmp_path / "saved.onnx"), normal(2, 3, 9, 8)
    assert "com.microsoft.FusedGemm" in ops_of(model)
    assert ops_of(model) & {"com.microsoft.FusedConv", f"{NCHWC}.Conv"}
    found = refimpl.run(refimpl.from_onnx(model), x)
    assert_agree(found, in_onnx_runtime(network(), {"x": x}))


def blocked_conv(padded, kept):
    return parsed(
        f"""(float[1, 16, 2, 3] x) => (float[1, {kept}, 2, 3] y) {{
            a = {NCHWC}.ReorderInput(x)  b = {NCHWC}.Conv(a, w)
            y = {NCHWC}.ReorderOutput<channels = {kept}>(b) }}""",
        w=normal(padded, 16, 1, 1),
    )


@pytest.mark.parametrize(("block", "padded"), [(8, 24), (16, 32)])
def test_the_block_of_channels_is_the_models_and_not_this_cpus(block, padded):
    x, stored = normal(1, 16, 2, 3), normal(padded, 16, 1, 1)
    tiles = stored.reshape(padded // block, 16, block)  # blocks of outputs, inputs, outputs
    expected = np.einsum("aib,nihw->nabhw", tiles, x).reshape(1, padded, 2, 3)[:, :20]
    assert_agree(refimpl.run(refimpl.from_onnx(blocked_conv(padded, 20)), x), [expected])


def test_a_block_of_channels_that_the_shapes_leave_open_is_not_guessed():
    with pytest.raises(refimpl.UnsupportedError, match=r"8 or 16.*ORT_ENABLE_EXTENDED"):
        refimpl.from_onnx(blocked_conv(32, 32))


class Samples(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.feeds = iter([{"x": x}])

    def get_next(self):
        return next(self.feeds, None)


def test_a_model_from_the_static_quantiser(tmp_path):
    x, path = normal(2, 3, 9, 8), tmp_path / "quantised.onnx"
    quantization.quantize_static(
        network(),
        path,
        Samples(x),
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,
    )
    model = onnx.load(path)
    wanted = "QLinearAdd QLinearLeakyRelu QLinearSigmoid QLinearAveragePool QGemm"
    assert ops_of(model) >= {f"com.microsoft.{name}" for name in wanted.split()}
    assert_like_onnx_runtime(model, x=x)


def test_an_lstm_from_the_dynamic_quantiser(tmp_path):
    model = parsed(
        """(float[t, 1, 6] x) => (float[t, 2, 1, 4] y)
            { y = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, b) }""",
        w=normal(2, 16, 6),
        r=normal(2, 16, 4),
        b=normal(2, 32),
    )
    quantization.quantize_dynamic(model, tmp_path / "q.onnx", per_channel=True, reduce_range=True)
    model = onnx.load(tmp_path / "q.onnx")
    assert ops_of(model) == {"com.microsoft.DynamicQuantizeLSTM"}
    assert_like_onnx_runtime(model, x=normal(7, 1, 6))


def test_a_compiled_decoder_continues_from_its_own_cache():
    """As in ONNX Runtime's generated models, the lengths come from the attention mask."""
    model = parsed(
        """(float[b, s, 128] x, float[b, 2, p, 16] k, float[b, 2, p, 16] v, int32[b, t] mask)
            => (float[b, s, 64] y, float[b, 2, t, 16] keys, float[b, 2, t, 16] values)
            <int64 one = {1}, int64[1] axes = {1}, int32 step = {1}> {
            n = ReduceSum(mask, axes)  last = Sub(n, step)
            shape = Shape(mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
            y, keys, values = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
                (x, "", "", k, v, last, total, cos, sin) }""",
        cos=TABLES[0],
        sin=TABLES[1],
    )
    program, cache = fastpath.compile(refimpl.from_onnx(model)), [normal(1, 2, 0, 16)] * 2
    for new in 4, 1, 2:
        mask = np.ones((1, cache[0].shape[2] + new), np.int32)
        feeds = {"x": normal(1, new, 128), "k": cache[0], "v": cache[1], "mask": mask}
        _, *cache = found = program(*feeds.values())
        assert_agree(found, in_onnx_runtime(model, feeds))


@pytest.mark.parametrize("ends", [[8], [-1]])
def test_a_length_outside_the_cache_is_a_bad_index(ends):
    model, feeds = model_of(grouped(1, 5, ends, total=9).values[0])
    with pytest.raises(refimpl.BadIndexError):
        refimpl.run(refimpl.from_onnx(model), *feeds.values())


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (case("Attention", X, None, num_heads=2), "'weights' may not be empty"),
        (case("Attention", X, *PROJECTION, num_heads=[2]), "'num_heads' has the wrong type"),
        (case("Attention", X, *PROJECTION, num_heads=2, do_rotary=1), "do_rotary is not supported"),
        (case("Attention", X, *PROJECTION, i32(1, 2, 3), num_heads=2), "does not fit the batch"),
        (case("Attention", X, *PROJECTION, num_heads=2, qkv_hidden_sizes=[4] * 3), "be split"),
        (case("FusedGemm", X[0], X[0].T, activation="Mish"), "unknown activation 'Mish'"),
        (case("FusedGemm", X[0], X[0].T, gamma=1.0), "'gamma' is not supported"),
        (case("FusedConv", X, X, strides=1), "'strides' has the wrong type"),
        (grouped(1, 5, [6], sliding_window_cache=1), "sliding_window_cache is not supported"),
        (grouped(1, 5, [6], k_quant_type="PER_TENSOR"), "k_quant_type is not supported"),
    ],
)
def test_refusals_name_their_cause(bad, message):
    with pytest.raises(refimpl.TruefoldError, match=message):
        refimpl.from_onnx(model_of(bad.values[0])[0])


def sparse(values, indices, shape):
    stored = numpy_helper.from_array(np.float32(values), "w")
    return helper.make_sparse_tensor(stored, numpy_helper.from_array(np.int64(indices)), shape)


def times_sparse(tensor):
    model = parsed("(float[2, 2] x) => (float[2, 3] y) { y = MatMul(x, w) }")
    model.graph.sparse_initializer.append(tensor)
    return model


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
@pytest.mark.parametrize("form", ["initializer", "default", "constant"])
def test_sparse_tensors(form, indices):
    model, x = times_sparse(sparse([5, 7], indices, [2, 3])), normal(2, 2)
    if form == "default":
        model.graph.input.append(helper.make_tensor_value_info("w", 1, [2, 3]))
    if form == "constant":
        tensor = model.graph.sparse_initializer.pop()
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=tensor))
    graph, expected = refimpl.from_onnx(model), [x @ np.float32([[0, 5, 0], [0, 0, 7]])]
    assert_agree(refimpl.run(graph, x), expected)
    assert_agree(in_onnx_runtime(refimpl.to_onnx(graph), {"x": x}), expected)


def test_sparse_values_in_another_file(tmp_path):
    tensor = sparse([5, 7], [1, 5], [2, 3])
    (tmp_path / "w.bin").write_bytes(tensor.values.raw_data)
    onnx.external_data_helper.set_external_data(tensor.values, "w.bin")
    tensor.values.ClearField("raw_data")
    (tmp_path / "m.onnx").write_bytes(times_sparse(tensor).SerializeToString())
    (found,) = refimpl.run(refimpl.load(tmp_path / "m.onnx"), np.eye(2, dtype=np.float32))
    assert found.tolist() == [[0, 5, 0], [0, 0, 7]]


@pytest.mark.parametrize(
    ("indices", "shape", "message"),
    [
        ([1, 6], [2, 3], "damaged"),
        ([-1, 2], [2, 3], "damaged"),
        ([[0, 3], [1, 0]], [2, 3], "damaged"),
        ([1], [2, 3], "one index for each value"),
        ([1, 2], [2, 2**40], "over 2 GB"),
    ],
)
def test_bad_sparse_tensors(indices, shape, message):
    with pytest.raises(refimpl.TruefoldError, match=message):
        refimpl.from_onnx(times_sparse(sparse([5, 7], indices, shape)))


@pytest.mark.parametrize("node", ["LayerNormalization(x, s)", "ThresholdedRelu<alpha = 0.2>(x)"])
def test_an_op_before_its_opset_is_written_so_that_it_still_runs(node):
    model = parsed(f"(float[2, 3, 8] x) => (float[2, 3, 8] y) {{ y = {node} }}", 9, s=normal(8))
    written = refimpl.to_onnx(refimpl.from_onnx(model))
    assert_agree(in_onnx_runtime(written, {"x": X}), in_onnx_runtime(model, {"x": X}))

import numpy as np
import onnx
import onnxruntime
import pytest

import refimpl
from refimpl import TensorType
from refimpl.backends.onnx.model import write_file
from refimpl.ir.builder import Builder
from refimpl.ir.dims import symbol
from refimpl.ops.sources import Size
from refimpl.ops.transcendental import Erfc
from refimpl.tensor import source
from tests.contract import build
from tests.onnx_runtimes import assert_equal, in_onnx_runtime, written

BATCHED = TensorType("float32", ("batch", "length", 4))
WEIGHT = np.arange(2400, dtype=np.float32).reshape(4, 600)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def op_types(model):
    return [node.op_type for node in model.graph.node]


def parsed(body, opset=13):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {body}')


def rewritten(model):
    return written(refimpl.constant_fold(refimpl.from_onnx(model)))


def test_a_dense_layer_needs_no_reshape_or_expand():
    def layer(x):
        return np.maximum(x @ WEIGHT + WEIGHT[0], 0)

    model = written(refimpl.constant_fold(refimpl.trace(layer, BATCHED)))
    assert op_types(model) == ["MatMul", "Add", "Relu"]
    assert_equal(in_onnx_runtime(model, counting(2, 3, 4)), [layer(counting(2, 3, 4))])


@pytest.mark.parametrize(
    ("target", "nodes"),
    [
        (lambda b, n: (b, n, 2, 2), ["Reshape"]),
        (lambda b, n: (b * n, 4), ["Reshape"]),
        (lambda b, n: (b, 1, n, 4), ["Unsqueeze"]),
        (lambda b, n: (b, 4 * n), ["Shape", "Gather", "Gather", "Mul", "Concat", "Reshape"]),
        (lambda b, n: (n, 4, b), ["Shape", "Gather", "Gather", "Concat", "Reshape"]),
    ],
)
def test_reshapes_are_short_and_right_for_empty_tensors(target, nodes):
    model = written(build(lambda x: x.reshape(target(*x.shape[:2])), BATCHED))
    assert op_types(model) == nodes
    for sizes in (2, 3), (0, 3), (2, 0):
        x = counting(*sizes, 4)
        assert_equal(in_onnx_runtime(model, x), [x.reshape(target(*sizes))])


def test_size_arithmetic_is_pythons():
    def formulas(a, b):
        return [(a - 5) // 3, (a - 5) % 3, a // (b + 1), a * a - 2 * b, (a + 1) // (b - 2)]

    def sizes(x):
        return [source(x.builder, Size(it)) for it in formulas(symbol("batch"), symbol("length"))]

    model = written(build(sizes, BATCHED))
    for a, b in (0, 0), (1, 4), (9, 1), (7, 2), (4, 0):
        assert_equal(in_onnx_runtime(model, counting(a, b, 4)), formulas(np.int64(a), np.int64(b)))


def test_slices_at_every_length():
    cuts = [np.s_[a:b:c] for a in (None, 2, -3) for b in (None, 1, -2) for c in (1, 2, -1, -2)]
    model = written(refimpl.trace(lambda x: [x[it] for it in cuts], TensorType("float32", ["n"])))
    for x in map(counting, range(7)):
        assert_equal(in_onnx_runtime(model, x), [x[it] for it in cuts])


def test_names_axes_and_metadata_are_kept():
    model = parsed("""net (float[n, 2] x) => (float[rows, 2] y, float[n, 2] x, float[2] w)
        <float[2] w = {1, 2}, float[2] bias = {3, 4}> { y = Add(x, bias) }""")
    model.producer_name, model.doc_string, model.model_version = "maker", "about", 3
    model.graph.input[0].doc_string = "pixels"
    model.metadata_props.add(key="licence", value="MIT")
    result = written(refimpl.from_onnx(model))
    for field in "producer_name", "doc_string", "model_version", "metadata_props":
        assert getattr(result, field) == getattr(model, field)
    assert (result.graph.name, result.graph.input) == ("net", model.graph.input)
    assert [it.name for it in result.graph.output] == ["y", "x", "w"]
    assert result.graph.output[0] == model.graph.output[0]
    assert "bias" in [it.name for it in result.graph.initializer]
    assert_equal(in_onnx_runtime(result, counting(3, 2)), in_onnx_runtime(model, counting(3, 2)))


@pytest.mark.parametrize("opset", [7, 11, 13, 18, 21])
def test_the_opset_is_kept(opset):
    model = parsed("m (float[n, 2] x) => (float[1, 1] y) { e = Exp(x) y = ReduceSum(e) }", opset)
    assert rewritten(model).opset_import[0].version == opset


def test_the_opset_rises_only_as_far_as_an_op_needs():
    model = parsed("m (float[n] x) => (float[n] y) { y = LeakyRelu(x) }", 7)
    graph = refimpl.parse(str(refimpl.from_onnx(model)))  # which forgets the ONNX node
    assert written(graph).opset_import[0].version == 9  # for Where


def test_a_large_uniform_constant_stays_small():
    model = rewritten(
        parsed("""m () => (float[1000, 2000] y)
        <float[1, 1] x = {7}, int64[2] counts = {1000, 2000}> { y = Tile(x, counts) }""")
    )
    assert model.ByteSize() < 1000
    assert_equal(in_onnx_runtime(model), [np.full((1000, 2000), 7, np.float32)])


def test_quantised_weights_keep_their_op_and_full_zero_points():
    original = parsed("""m () => (float[2, 2] y)
        <int8[2, 2] q = {1, 2, 3, 4}, float[2] scale = {0.5, 2}>
        { y = DequantizeLinear(q, scale) }""")
    assert op_types(rewritten(original)) == ["DequantizeLinear"]
    assert_equal(in_onnx_runtime(rewritten(original)), in_onnx_runtime(original))


def test_state_becomes_an_input_and_an_output():
    def accumulate(total, x):
        total += x
        return total * 2

    x = counting(3)
    model = written(refimpl.freeze(refimpl.trace(accumulate, x, x), total=x + 1))
    assert [it.name for it in model.graph.output] == ["output0", "total_next"]
    _, total = in_onnx_runtime(model, x)
    assert_equal(in_onnx_runtime(model, x, total=total), [(3 * x + 1) * 2, 3 * x + 1])


def branching(x):
    return refimpl.cond(x.sum() > 20, lambda x: (x + 1, x), lambda x: (x[::-1], x * 2), x)


def looping(x):
    return refimpl.while_loop(
        lambda it: it[0] < x.sum(), lambda it: (it[0] + 9, -it[1]), (x.sum() * 0, x)
    )


def scanning(x):
    return refimpl.scan(lambda total, row: (total + row, total * row + x.sum()), x.sum(0), x)


@pytest.mark.parametrize("function", [branching, looping, scanning])
def test_control_flow(function):
    model = written(refimpl.trace(function, TensorType("float32", ("rows", "columns"))))
    for x in counting(1, 1), counting(2, 2), counting(5, 3):
        assert_equal(in_onnx_runtime(model, x), function(x))


def test_a_scan_over_no_rows():
    model = written(refimpl.trace(scanning, TensorType("float32", ("rows", "columns"))))
    assert_equal(in_onnx_runtime(model, counting(0, 3)), [np.zeros(3, "f"), counting(0, 3)])


def test_large_weights_go_beside_the_model(tmp_path):
    graph = refimpl.trace(lambda x: (x @ WEIGHT + WEIGHT[1]).reshape(-1, 2), BATCHED)
    write_file(graph, tmp_path / "whole.onnx")
    write_file(graph, tmp_path / "m.onnx", external_above=5000)
    assert {it.name for it in tmp_path.iterdir()} == {"whole.onnx", "m.onnx", "m.onnx.data"}
    assert (tmp_path / "m.onnx").stat().st_size < 5000
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    x = counting(2, 3, 4)
    expected = [(x @ WEIGHT + WEIGHT[1]).reshape(-1, 2)]
    assert_equal(onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x}), expected)
    assert_equal(refimpl.run(refimpl.load(tmp_path / "m.onnx"), x), expected)


def test_what_onnx_cannot_say_is_refused_by_name(tmp_path):
    with pytest.raises(refimpl.UnsupportedError, match="erfc: cannot be written"):
        write_file(build(lambda x: x.then(Erfc()), BATCHED), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
    builder = Builder()
    x, y = builder.input("x", BATCHED), builder.input("y", BATCHED)
    with pytest.raises(refimpl.UnsupportedError, match="the name 'x'"):
        refimpl.to_onnx(builder.finish([x, y], output_names=["z", "x"]))


@pytest.mark.parametrize("padding", ["pads = [1, 0, 2, 1]", 'auto_pad = "SAME_UPPER"'])
def test_convolution_keeps_its_op(padding):
    original = parsed(f"""m (float[n, 2, h, 7] x, float[4, 1, 3, 2] w) => (float[n, 4, a, b] y)
        {{ y = Conv <group = 2, strides = [2, 1], {padding}> (x, w) }}""")
    model = rewritten(original)
    assert op_types(model)[-1] == "Conv"
    for height in 4, 5:
        arrays = counting(3, 2, height, 7), counting(4, 1, 3, 2)
        assert_equal(in_onnx_runtime(model, *arrays), in_onnx_runtime(original, *arrays))


def test_reduced_precision_is_written_out():
    x = np.float32([[257, 3]])  # bfloat16 has 8 bits, so 257 is 256
    with refimpl.precision("bf16"):
        graph = refimpl.constant_fold(refimpl.trace(lambda x: x @ x.T, x))
    assert_equal(in_onnx_runtime(written(graph), x), [np.float32([[256 * 256 + 9]])])


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
def test_integer_sums_and_products_are_exact_and_wrap(dtype):
    def reductions(x):
        return [f(x, axis, dtype) for f in (np.sum, np.prod) for axis in (None, 0, (0, 2))]

    model, limits = written(refimpl.trace(reductions, TensorType(dtype, [*"abc"]))), np.iinfo(dtype)
    for shape in (3, 2, 4), (0, 2, 1), (2, 0, 3):
        x = np.random.default_rng(0).integers(limits.min, limits.max, shape, dtype) | 1
        assert_equal(in_onnx_runtime(model, x), reductions(x))

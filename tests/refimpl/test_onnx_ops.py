"""Corners of ONNX's ops that its node tests leave out, against ONNX Runtime or NumPy."""

import numpy as np
import pytest

import refimpl
from tests.refimpl.test_onnx_reader import X, assert_like_onnx_runtime, model


def on_x(body, opset, stored="", sizes="a, b, c", result="float"):
    stored = f"<{stored}>" if stored else ""
    text = f"m (float[{sizes}] x) => ({result}[] y) {stored} {{ {body} }}"
    return model(text, opset)


@pytest.mark.parametrize(
    ("opset", "stored", "body"),
    [
        *((7, "", f"y = {it}(x)") for it in ("Elu", "Selu", "HardSigmoid", "Softsign")),
        (7, "float[3, 1] s = {1, 2, 3}", "n = Neg(x) y = PRelu(n, s)"),
        (7, "", "y = Pad<pads = [0, 1, -1, 1, 0, 2], value = 1.5>(x)"),
        (7, "", "y = ReduceLogSumExp<axes = [1]>(x)"),
        (7, "", "y = Dropout<ratio = 0.3>(x)"),
        (9, "", "y, i = TopK<k = 2, axis = 1>(x)"),
        (9, "", "y = Shrink<bias = 0.25>(x)"),
        (11, "", "y = Hardmax(x)"),
        (11, "int64 d = {1}", "y = CumSum<exclusive = 1, reverse = 1>(x, d)"),
        (11, "int64[6] p = {0, 2, 3, 0, 1, -1}", 'y = Pad<mode = "edge">(x, p)'),
        (11, "int64[6] p = {1, 2, 0, 0, 1, 3}", 'y = Pad<mode = "reflect">(x, p)'),
        (11, "", "u, y = Split<axis = 2>(x)"),
        (18, "", "u, y = Split<axis = 1, num_outputs = 2>(x)"),
        (13, "int64[1] k = {3}", "r = Round(x) v, i = TopK(r, k) y = Cast<to = 1>(i)"),
        (13, "int64[2, 1] i = {2, -3}", "y = GatherND<batch_dims = 1>(x, i)"),
    ],
)
def test_ops_of_every_opset_on_named_sizes(opset, stored, body):
    assert_like_onnx_runtime(on_x(body, opset, stored), X)


def test_an_opset_before_7_is_read_where_the_op_has_not_changed():
    (found,) = refimpl.run(refimpl.from_onnx(on_x("y = Relu(x)", 6)), X - 0.5)
    assert (found == np.maximum(X - 0.5, 0)).all()


@pytest.mark.parametrize(
    ("opset", "stored", "body", "message"),
    [
        (13, "int64[2] s = {1, 1}", "y, z = Split(x, s)", "cannot be split"),
        (13, "int64[2] s = {3, 3}", "y, z = Split(x, s)", "cannot be split"),
        (13, "int64[2] s = {-1, 6}", "y, z = Split(x, s)", "cannot be split"),
        (13, "int64[3] s = {1, 2, 2}", "y, z = Split(x, s)", "2 outputs"),
        (13, "", "y, z = Split(x)", "cannot be split"),
        (18, "", "y, z = Split<num_outputs = 3>(x)", "num_outputs is 3"),
        (18, "int64[2] s = {2, 3}", "y, z = Split<num_outputs = 2>(x, s)", "not both"),
        (20, "", 'y = Gelu<approximate = "fast">(x)', "no approximation named 'fast'"),
        (13, "", 'y = Concat<axis = 0>(x, "")', "may not be empty"),
        (13, "", 'y = Max("")', "may not be empty"),
        (13, "int64[2] a = {0, 1}, int64 b = {1}", "y = Range(a, b, b)", "not a scalar"),
        (13, "int64 a = {0}, float b = {1}", "y = Range(a, a, b)", "one dtype"),
        (13, "float a = {0}, float b = {1}", "y = Range(a, b, a)", "never ends"),
        (13, f"int64[2] s = {{{2**40}, {2**40}}}", "y = ConstantOfShape(s)", "no memory"),
        (13, "int64[1] k = {6}", "y, i = TopK(x, k)", "no top 6"),
        (13, "int64[2] p = {-4, -2}", "y = Pad(x, p)", "negative"),
        (13, "", "s = SequenceConstruct(x) y = Relu(s)", "may not be a sequence"),
        (13, "", "y = SequenceLength(x)", "may not be a tensor"),
        (13, "int64 i = {1}", "s = SequenceConstruct(x) y = SequenceAt(s, i)", "out of range"),
    ],
)
def test_bad_nodes(opset, stored, body, message):
    with pytest.raises(refimpl.TruefoldError, match=message):
        refimpl.from_onnx(on_x(body, opset, stored, sizes="5"))


def test_a_size_past_int64_is_refused():
    with pytest.raises(refimpl.TruefoldError, match="Size: a size must be"):
        refimpl.from_onnx(on_x("y = Size(x)", 13, sizes=f"2, {2**63 - 1}"))


def test_an_uneven_split_of_a_named_size_is_refused_when_it_runs():
    graph = refimpl.from_onnx(on_x("y, z = Split<axis = 1>(x)", 13))
    with pytest.raises(refimpl.InputError, match="cannot be split"):
        refimpl.run(graph, X)


@pytest.mark.parametrize(("alpha", "beta"), [(0.5, 1.0), (2.0, 0.25), (-1.0, 3.0)])
def test_integer_gemm_scales_before_it_truncates(alpha, beta):
    a = np.array([[3, -4], [5, 7]], np.int32)
    body = f"y = Gemm<alpha = {alpha}, beta = {beta}>(a, a, a)"
    graph = refimpl.from_onnx(model(f"m (int32[2, 2] a) => (int32[2, 2] y) {{ {body} }}"))
    expected = (alpha * (a @ a) + beta * a).astype(np.int32)
    np.testing.assert_array_equal(refimpl.run(graph, a)[0], expected, strict=True)


NUMBERS = (
    "int64 one = {1}, int64 three = {3}, int64 minus = {-3}, float half = {0.5}, float f = {3}"
)


@pytest.mark.parametrize(
    "body",
    [
        "d = Sub(n, one) s = Div(d, three)",
        "s = Mod(n, three)",
        "r = Mod(n, minus) s = Neg(r)",
        "d = Sub(three, n) r = Mod<fmod = 1>(d, three) s = Add(r, three)",
        "d = Sub(three, n) q = Div(d, minus) s = Abs(q)",
        "c = Less(n, three) s = Where(c, three, n)",
        "g = Cast<to = 1>(n) h = Div(g, f) c = Ceil(h) s = Cast<to = 7>(c)",
        "g = Cast<to = 1>(n) h = Mul(g, half) i = Add(h, half) c = Floor(i) s = Cast<to = 7>(c)",
        "g = Cast<to = 1>(n) h = Sub(half, g) i = Div(h, f) c = Cast<to = 7>(i) s = Neg(c)",
    ],
)
def test_sizes_that_follow_from_shapes(body):
    proto = on_x(f"n = Shape(x) {body} y = ConstantOfShape(s)", 13, NUMBERS, sizes="n")
    for size in range(9):
        x = np.zeros(size, np.float32)
        assert_like_onnx_runtime(proto, x)
    assert "bind_size" not in str(refimpl.from_onnx(proto))


def test_a_size_that_a_float_would_round_is_refused():
    body = "n = Shape(x) g = Cast<to = 1>(n) s = Cast<to = 7>(g) y = ConstantOfShape(s)"
    graph = refimpl.from_onnx(on_x(body, 13, sizes="n"))
    with pytest.raises(refimpl.InputError, match="too large to be computed in float32"):
        refimpl.run(graph, np.broadcast_to(np.float32(0), 2**24 + 1))


def test_sizes_named_with_a_question_mark_are_separate():
    proto = on_x("y = Relu(x)", 13)
    for dim in proto.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = "?"
    assert refimpl.run(refimpl.from_onnx(proto), X)[0].shape == X.shape


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = RandomUniform<shape = [20000], low = 2.0, high = 8.0>()", 5, 3**0.5),
        ("y = RandomNormalLike<mean = 3.0, scale = 2.0, seed = 1.0>(x)", 3, 2),
        ("y = Bernoulli(x)", 0.2, 0.4),
        ("y = Dropout(x, ratio, true)", 0.2, 0.1),
        ("y = Multinomial<sample_size = 20000>(logits)", 1.5, 0.75**0.5),
    ],
)
def test_random_ops_have_their_distributions_and_change_between_calls(body, mean, deviation):
    stored = "float ratio = {0.2}, bool true = {1}, float[1, 3] logits = {0, -99, 1.0986123}"
    graph, x = refimpl.from_onnx(on_x(body, 15, stored, "n")), np.full(20000, 0.2, np.float32)
    call = refimpl.Interpreter(graph)
    (first,), (second,) = call(x), call(x)
    # Five standard errors of a mean of this many draws.
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], 0, deviation * 0.036)
    assert (first != second).any()
    assert (first == refimpl.run(graph, x)[0]).all()

import numpy as np
import onnx
import onnxruntime
import pytest

import refimpl
from refimpl import TensorType, constant_fold

random = np.random.default_rng(0)
W, S, B = random.standard_normal((6, 4)), random.uniform(1, 2, 4), random.standard_normal(4)
X = random.standard_normal((2, 4, 6))


def ops_of(graph):
    return [
        it.op.name for it in graph.nodes if it.op.name not in ("broadcast", "reshape", "constant")
    ]


@pytest.mark.parametrize(
    ("function", "remaining"),
    [
        (lambda x: S * (x @ W), ["matmul"]),
        (lambda x: ((x @ W + B) / S - B) * 3 + 1, ["matmul", "add"]),
        (lambda x: np.tanh(x @ W * S) * S, ["matmul", "tanh", "mul"]),
        (lambda x: S / (x @ W), ["matmul", "div"]),
        (lambda x: x @ W * S[:, None], ["matmul", "mul"]),
        (lambda x: (x @ W).reshape(-1, 2) * S[:2], ["matmul", "mul"]),
        (lambda x: (y := x @ W) * S + y, ["matmul", "mul", "add"]),
        (lambda x: x @ W * S + -x @ W, ["matmul", "mul", "neg", "matmul", "add"]),
        (lambda x: x @ W / (S - S[0]), ["matmul", "div"]),
    ],
)
def test_scales_of_a_matmul(function, remaining):
    graph = refimpl.trace(function, TensorType("f8", ["batch", 4, 6]))
    absorbed = constant_fold(graph, absorb_scales=True)
    assert ops_of(absorbed) == remaining
    np.testing.assert_allclose(refimpl.run(absorbed, X), function(X), 1e-12)
    assert ops_of(constant_fold(graph)) == ops_of(graph)


def test_a_batch_norm_goes_into_its_convolution():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 15]>
        m (float[n, 4, 6] x) => (float[n, 4, 4] y) {
        c = Conv<group = 2>(x, w, b) y = BatchNormalization(c, s, b, b, s) }""")
    for name, array in {"w": W.reshape(4, 2, 3), "s": S, "b": B}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    absorbed, x = constant_fold(refimpl.from_onnx(model), absorb_scales=True), np.float32(X)
    assert ops_of(absorbed) == ["conv", "add"]
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(refimpl.run(absorbed, x), expected, atol=1e-5)


def test_a_scale_that_would_overflow_the_weights_stays():
    w = np.float16([[100, 101], [102, 103]])
    graph = refimpl.trace(lambda x: x @ w * 1000, w)
    assert ops_of(constant_fold(graph, absorb_scales=True)) == ["matmul", "mul"]


def test_a_vetoed_product_still_runs_once_it_has_absorbed_a_scale():
    graph = refimpl.freeze(refimpl.trace(lambda x: x @ W * S, X[0]), x=X[0])
    absorbed = constant_fold(graph, lambda node: node.op.name != "matmul", absorb_scales=True)
    assert ops_of(absorbed) == ["matmul"]
    np.testing.assert_allclose(refimpl.run(absorbed), X[0] @ W * S, 1e-12)

"""A model that is read, folded and written, against its original in ONNX Runtime."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import fastpath
import refimpl
from refimpl.cli.main import main
from refimpl.ops.transcendental import Exp, Tanh
from refimpl.passes.freezing import fix_sizes
from tests.onnx_runtimes import assert_equal, in_onnx_runtime, written

X = np.linspace(-3, 3, 24, dtype=np.float32).reshape(2, 3, 4)
MEAN = (
    "y = Add(a, b) t = ReduceSum(y) s = Shape(y) c = ReduceProd(s) f = Cast<to=1>(c) z = Div(t, f)"
)


def parsed(body):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> {body}')


def rewritten(model):
    return written(refimpl.constant_fold(refimpl.from_onnx(model)))


def op_types(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def on_x(nodes, result="float[?, ?, ?]"):
    return parsed(f"m (float[n, m, 4] x) => ({result} z) {{ {nodes} }}")


def of_two(nodes, result="float[?, ?]"):
    return parsed(f"m (float[n, 4] a, float[m, 4] b) => ({result} z) {{ {nodes} }}")


def rows(*counts):
    return [np.arange(4 * count, dtype=np.float32).reshape(count, 4) for count in counts]


@pytest.mark.parametrize(
    "model",
    [
        on_x("z = Sigmoid(x)"),
        on_x("y = Elu<alpha=0.5>(x) z = Elu<alpha=2.0>(y)"),
        on_x("a = Constant<value_ints=[1]>() z = ReduceMax<keepdims=0>(x, a)", "float[?, ?]"),
        on_x("z = ArgMax<axis=1, select_last_index=1>(x)", "int64[?, ?, ?]"),
        on_x("z = Cast<to=6>(x)", "int32[?, ?, ?]"),
        on_x("y = Softplus(x) z = Sum(x, y, x)"),
        on_x(
            "w = Constant<value_floats=[1.0, 2.0, 3.0, 4.0]>() "
            "a = LayerNormalization(x, w, w) b = Gelu(a) z = Sigmoid(b)"
        ),
    ],
    ids=lambda model: "-".join(op_types(model)),
)
def test_an_onnx_node_is_written_back_as_itself(model):
    graph = refimpl.from_onnx(model)
    for variant in graph, *map(refimpl.constant_fold, [graph, fix_sizes(graph, {"n": 2})]):
        assert op_types(written(variant)) == op_types(model)
        assert_equal(in_onnx_runtime(written(variant), X), in_onnx_runtime(model, X))


def test_nodes_that_were_changed_are_not_written_as_their_original():
    graph = refimpl.from_onnx(on_x("z = Sigmoid(x)"))
    nodes = (replace(it, op=Tanh()) if it.op == Exp() else it for it in graph.nodes)
    changed = replace(graph, nodes=tuple(nodes))
    assert "Sigmoid" not in op_types(written(changed))
    found = in_onnx_runtime(written(changed), X)
    np.testing.assert_allclose(found, refimpl.run(changed, X), rtol=1e-3)


@pytest.mark.parametrize(
    "model",
    [
        of_two("s = Shape(b) z = Expand(a, s)"),
        of_two(MEAN),
        of_two("y = Add(a, b) z = Shape(y)", "int64[2]"),
        of_two("y = Add(a, b) z = Size(y)", "int64"),
    ],
)
def test_an_assumption_that_is_relied_on_is_guarded(model):
    after = rewritten(model)
    for same in rows(3, 3), rows(1, 1):
        assert_equal(in_onnx_runtime(after, *same), in_onnx_runtime(model, *same))
    for different in rows(1, 3), rows(3, 1), rows(0, 1), rows(1, 0):
        with pytest.raises(Exception, match=r"assumes [nm] == [nm]"):
            in_onnx_runtime(after, *different)


def test_a_broadcast_that_folding_removes_is_guarded():
    model = parsed("m (float[n] x) => (float[?] z) <float[3] w = {1, 1, 1}> { z = Mul(x, w) }")
    with pytest.raises(Exception, match="assumes"):
        in_onnx_runtime(rewritten(model), np.float32([5]))


def test_a_guard_in_an_arm_fails_only_if_the_arm_is_taken():
    model = parsed("""m (float[n, 4] a, float[m, 4] b, bool c) => (float[?, 4] z) { z = If(c) <
        then_branch = t () => (float[?, 4] y) { s = Add(a, b) y = Neg(s) },
        else_branch = e () => (float[?, 4] w) { w = Neg(a) }> }""")
    after, (a, b) = rewritten(model), rows(3, 1)
    assert_equal(in_onnx_runtime(after, a, b, False), [-a])
    with pytest.raises(Exception, match="assumes"):
        in_onnx_runtime(after, a, b, True)


def test_a_broadcast_that_nothing_relies_on_still_broadcasts():
    model = of_two("y = Add(a, b) z = Sigmoid(y)")
    assert op_types(rewritten(model)) == ["Add", "Sigmoid"]
    for arrays in rows(1, 3), rows(3, 1):
        assert_equal(in_onnx_runtime(rewritten(model), *arrays), in_onnx_runtime(model, *arrays))


@pytest.mark.parametrize("nodes", ["z = Concat<axis=1>(a, b)", "t = Transpose(a) z = MatMul(t, b)"])
def test_what_an_op_enforces_needs_no_guard(nodes):
    assert op_types(rewritten(of_two(nodes))) == op_types(of_two(nodes))


def test_fold_prints_the_assumptions_and_the_files_own_sizes(tmp_path, capsys):
    source, target = tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnx.save(of_two(MEAN), source)
    assert main(["fold", str(source), "-o", str(target), "--absorb-scales"]) == 0
    printed, count = capsys.readouterr().out, len(onnx.load(target).graph.node)
    assert f"file before: 6 ONNX nodes, {source.stat().st_size:,} bytes" in printed
    assert f"file after:  {count} ONNX nodes, {target.stat().st_size:,} bytes" in printed
    assert "assumes m == n" in printed or "assumes n == m" in printed


def test_a_pad_with_int32_axes_passes_the_full_checker():
    model = on_x(
        "p = Constant<value_ints=[2, 1]>() a = Constant<value=int32[1] {2}>()"
        'z = Pad<mode="edge">(x, p, , a)'
    )
    again = rewritten(model)
    assert op_types(again) == ["Pad"]
    assert_equal(in_onnx_runtime(again, X), [np.pad(X, [(0, 0), (0, 0), (2, 1)], "edge")])


def test_a_recurrent_layer_with_lengths_is_written_as_it_was_and_refuses_a_bad_length():
    model = parsed(
        "m (float[t, 3, 4] x, float[1, 2, 4] w, float[1, 2, 2] r, int32[3] n)"
        "=> (float[?, 1, 3, 2] z) { z = RNN<hidden_size=2>(x, w, r, , n) }"
    )
    assert op_types(rewritten(model)) == ["RNN"]
    graph, operands = refimpl.from_onnx(model), (X, X[:1, :2], X[:1, :2, :2])
    expected = in_onnx_runtime(model, *operands, np.int32([2, 0, 1]))
    for program in refimpl.Interpreter(graph), fastpath.compile(graph):
        np.testing.assert_allclose(program(*operands, np.int32([2, 0, 1])), expected, atol=1e-6)
        for bad in 3, -1:
            with pytest.raises(refimpl.InputError, match=r"out of range.*RNN"):
                program(*operands, np.int32([2, bad, 1]))


def test_random_ops_are_written_as_they_were_and_draw_apart():
    model = on_x(
        "a = RandomNormalLike<scale=2.0, seed=1.0>(x) b = RandomNormalLike<scale=2.0, seed=2.0>(x)"
        "c = RandomUniform<shape=[4], seed=3.0>() d = Bernoulli<seed=4.0>(c) z = Sum(a, b, c, d)"
    )
    again = rewritten(model)
    assert (again.graph.input, again.graph.output) == (model.graph.input, again.graph.output[:1])
    assert_equal(in_onnx_runtime(again, X), in_onnx_runtime(model, X))
    twins = rewritten(on_x("a = RandomUniformLike(x) b = RandomUniformLike(x) z = Sub(a, b)"))
    assert op_types(twins).count("RandomUniformLike") == 2

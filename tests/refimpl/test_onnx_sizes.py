"""Sizes as ONNX means them. ONNX Runtime gives the expected results."""

import numpy as np
import onnx
import pytest

import refimpl
from refimpl import onnx_backend
from refimpl.frontends.onnx.specialising import FALLBACKS, GENERAL, Specialiser
from tests.onnx_runtimes import assert_equal, in_onnx_runtime

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1}, int64[1] back = {-2},
    int64[1] end = {9223372036854775807}, int64 first = {0}, bool yes = {1}, float limit = {20}>"""


def model(signature, body):
    header = '<ir_version: 10, opset_import: ["" : 18]>'
    return onnx.parser.parse_model(f"{header} m {signature} {CONSTANTS} {{ {body} }}")


def ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def ints(*values):
    return np.array(values, np.int64)


def branches(condition, then, otherwise):
    return f"""y = If({condition}) <then_branch = t () => (float[] a) {{ {then} }},
        else_branch = e () => (float[] b) {{ {otherwise} }}>"""


def loop(arguments, body):
    return f"""z, y = Loop({arguments}, x) <body = b (int64 i, bool go, float[] s)
        => (bool on, float[] next, float[] row) {{ {body} }}>"""


ROWS, FLAGGED = "(float[n, 2] x) => (float[] y)", "(bool c, float[n, 2] x) => (float[] y)"
PAIR = "(float[n, 2] x, float[m, 2] w) => (float[] y)"
LENGTHS = [(ramp(n, 2),) for n in (0, 1, 2, 5)]
BOTH_WAYS = [(np.array(c), ramp(n, 2) - 3) for c in (True, False) for n in (1, 3)]
IS_ONE_ROW = "s = Shape<end=1>(x)  c = Equal(s, one) "
POSITIVE = "f = Flatten<axis=0>(x)  h = Relu(f)  k = Cast<to=9>(h)  r = Squeeze(k, zero) "

#: The signature, the body and the calls of models that one graph serves.
ONE_GRAPH = {
    "last row": (ROWS, "r = Slice(x, last, end, zero)  y = Sub(x, r)", LENGTHS),
    "first row": (
        ROWS,
        "r = Slice(x, zero, one, zero)  c = Less(r, x)  y = Where(c, r, x)",
        LENGTHS,
    ),
    "row before the last": (ROWS, "r = Slice(x, back, last, zero)  y = Max(r, x)", LENGTHS[2:]),
    "expanded row": (ROWS, "r = Slice(x, last, end, zero) s = Shape(x) y = Expand(r, s)", LENGTHS),
    "one matrix of a batch": (
        "(float[n, 2, 2] x) => (float[] y)",
        "r = Slice(x, zero, one, zero)  y = MatMul(r, x)",
        [(ramp(3, 2, 2),), (ramp(1, 2, 2),)],
    ),
    "concat of a named size and 1": (
        "(float[2, h] x, float[2, 1] w) => (float[] y)",
        "y = Concat<axis=0>(x, w)",
        [(ramp(2, 1), -ramp(2, 1))],
    ),
    "branches of two shapes": (FLAGGED, branches("c", "a = Neg(x)", "b = Transpose(x)"), BOTH_WAYS),
    "a size from data in a branch": (
        FLAGGED,
        branches("c", POSITIVE + "a = Compress<axis=1>(f, r)", "b = Neg(x)"),
        BOTH_WAYS,
    ),
    "nested branches": (
        FLAGGED,
        branches(
            "c",
            """t = ReduceSum<keepdims=0>(x)  z = Cast<to=9>(t)
            a = If(z) <then_branch = u () => (float[] p) { p = Concat<axis=0>(x, x) },
                       else_branch = v () => (float[] q) { q = Transpose(x) }>""",
            "b = Neg(x)",
        ),
        [*BOTH_WAYS, (np.array(True), ramp(3, 2) * 0)],
    ),
    "branches chosen by a size": (
        ROWS,
        IS_ONE_ROW + branches("c", "a = Concat<axis=0>(x, x)", "b = Neg(x)"),
        LENGTHS,
    ),
    "rows of a sequence": (
        "(float[n, 2] x, int64 at) => (float[] y, int64 count)",
        "s = SplitToSequence(x)  y = SequenceAt(s, at)  count = SequenceLength(s)",
        [(ramp(3, 2), np.array(at)) for at in (0, 2, -2)],
    ),
    "a loop over a sequence": (
        ROWS,
        "q = SplitToSequence<keepdims=0>(x)  count = SequenceLength(q) "
        + loop("count, yes", "on = Identity(go)  row = SequenceAt(q, i)  next = Neg(s)"),
        LENGTHS[1:],
    ),
    "steps from data": (
        "(float[2] x, int64 steps, bool c) => (float[] y, float[] z)",
        loop("steps, c", "on = Identity(go)  next = Add(s, x)  row = Neg(s)"),
        [(ramp(2), np.array(steps), np.array(True)) for steps in (1, 3)],
    ),
    "rows of a loop that stops early": (
        "(float[2] x, int64 steps) => (float[] y, float[] z)",
        loop(
            "steps, yes",
            "next = Add(s, s) row = Neg(s) t = ReduceSum<keepdims=0>(next) on = Less(t, limit)",
        ),
        [(ramp(2), np.array(9)), (ramp(2) * 3, np.array(9)), (ramp(2), np.array(1))],
    ),
    "pads from data": (
        "(float[n, 2] x, int64[4] pads) => (float[] y)",
        "y = Pad(x, pads)",
        [(ramp(3, 2), ints(1, 0, 2, 1)), (ramp(3, 2), ints(-1, 1, 0, -1))],
    ),
    "image sizes from data": (
        "(float[n, 2] x, int64[2] sizes) => (float[] y)",
        "y = Resize(x, , , sizes)",
        [(ramp(3, 2), ints(6, 4)), (ramp(4, 2), ints(2, 2))],
    ),
}

#: The same for the others, with how many graphs their calls need.
SEVERAL_GRAPHS = {
    "a size of 1": (PAIR, "y = Sub(x, w)", [(ramp(n, 2), ramp(1, 2)) for n in (3, 4, 5)], 1),
    "one name for two sizes": (
        "(float[n, 2] x, float[n, 2] w) => (float[] y)",
        "y = Concat<axis=0>(x, w)",
        [(ramp(2, 2), ramp(2, 2)), (ramp(3, 2), ramp(2, 2))],
        2,
    ),
    "a size from data of 1": (
        ROWS,
        POSITIVE + "p = Compress<axis=1>(f, r)  y = Add(p, f)",
        [(ramp(n, 2) - shift,) for n in (2, 3) for shift in (0, 2 * n - 1)],
        2,
    ),
    "a squeeze": (
        ROWS,
        IS_ONE_ROW + branches("c", "a = Squeeze(x, zero)", "b = Identity(x)"),
        [*LENGTHS[1:], (ramp(7, 2),)],
        2,
    ),
    "branches of two ranks": (
        FLAGGED,
        branches("c", "a = Neg(x)", "b = ReduceSum<keepdims=0>(x)"),
        BOTH_WAYS,
        2,
    ),
    "a branch that is valid only when taken": (
        "(bool c, float[3, 2] x) => (float[] y)",
        branches("c", "s = Shape(x)  d = Add(s, s)  a = Reshape(x, d)", "b = Neg(x)"),
        [(np.array(False), ramp(3, 2))],
        1,
    ),
    "unknown rank": (
        "(float[] x) => (float[] y)",
        "y = Neg(x)",
        [(ramp(2),), (ramp(3),), (ramp(2, 3),)],
        2,
    ),
    "a sequence that is listed": (
        ROWS,
        "s = SplitToSequence(x)  t = SequenceErase(s)  y = ConcatFromSequence<axis=1>(t)",
        LENGTHS[2:],
        2,
    ),
    "a loop that grows": (
        "(float[2] x, int64 steps) => (float[] z)",
        loop("steps, yes", "on = Identity(go) next = Concat<axis=0>(s, x) row = Neg(x)"),
        [(ramp(2), np.array(steps)) for steps in (1, 3, 1)],
        2,
    ),
    "scales from data": (
        "(float[n, 2] x, float[2] scales) => (float[] y)",
        "y = Resize(x, , scales)",
        [(ramp(n, 2), np.float32([scale, 1])) for n in (2, 4) for scale in (2, 3)],
        2,
    ),
    "scales from sizes": (
        ROWS,
        "s = Shape(x)  scales = Cast<to=1>(s)  y = Resize(x, , scales)",
        LENGTHS[1:3],
        2,
    ),
}


@pytest.mark.parametrize("name", ONE_GRAPH)
def test_one_graph_serves_every_call(name):
    signature, body, calls = ONE_GRAPH[name]
    proto = model(signature, body)
    graph = refimpl.from_onnx(proto)
    written = refimpl.to_onnx(refimpl.constant_fold(graph))
    for arrays in calls:
        expected = in_onnx_runtime(proto, *arrays)
        assert_equal(refimpl.run(graph, *arrays), expected)
        assert_equal(in_onnx_runtime(written, *arrays), expected)


@pytest.mark.parametrize("name", SEVERAL_GRAPHS)
def test_a_model_is_read_again_only_as_often_as_it_must_be(name):
    signature, body, calls, count = SEVERAL_GRAPHS[name]
    proto, graphs = model(signature, body), []

    def compile(graph):
        graphs.append(graph)
        return refimpl.Interpreter(graph)

    specialiser = Specialiser(proto, compile, [GENERAL, *FALLBACKS], limit=16)
    prepared = onnx_backend.prepare(proto)
    for arrays in calls * 2:
        expected = in_onnx_runtime(proto, *arrays)
        assert_equal(specialiser.run(list(arrays)), expected)
        assert_equal(prepared.run(list(arrays)), expected)
    assert len(graphs) == count


@pytest.mark.parametrize(("steps", "starts"), [(0, True), (-2, True), (3, False)])
def test_a_loop_that_takes_no_step_stacks_nothing(steps, starts):
    graph = refimpl.from_onnx(model(*ONE_GRAPH["steps from data"][:2]))
    assert_equal(refimpl.run(graph, ramp(2), steps, starts), [ramp(0, 2), ramp(2)])


def test_a_graph_refuses_the_branch_that_it_was_not_read_for():
    graph = refimpl.from_onnx(model(*SEVERAL_GRAPHS["a squeeze"][:2]))
    with pytest.raises(refimpl.InputError, match="sizes at which this condition is True"):
        refimpl.run(graph, ramp(3, 2))


def test_sizes_from_data_that_do_not_broadcast_are_refused():
    prepared = onnx_backend.prepare(model(*SEVERAL_GRAPHS["a size from data of 1"][:2]))
    with pytest.raises(refimpl.InputError, match="does not broadcast"):
        prepared.run([ramp(2, 2) - 2])


def test_dims_apply_before_reading(tmp_path):
    proto = model(*SEVERAL_GRAPHS["a sequence that is listed"][:2])
    onnx.save(proto, path := tmp_path / "m.onnx")
    with pytest.raises(refimpl.UnsupportedError, match="length of a sequence"):
        refimpl.load(path)
    graph = refimpl.load(path, dims={"n": np.int64(3)})
    assert_equal(refimpl.run(graph, ramp(3, 2)), in_onnx_runtime(proto, ramp(3, 2)))
    for dims, problem in [({"k": 3}, "sizes are n"), ({"n": -1}, "whole"), ([3], "a dict")]:
        with pytest.raises(refimpl.InputError, match=problem):
            refimpl.load(path, dims=dims)


def test_dims_apply_to_a_saved_graph(tmp_path):
    refimpl.save(refimpl.from_onnx(model(ROWS, "y = Neg(x)")), path := tmp_path / "m.npz")
    assert refimpl.load(path, dims={"n": 3}).outputs[0].type.shape == (3, 2)

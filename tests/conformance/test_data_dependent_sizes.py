"""Sizes that depend on data, held to NumPy and to ONNX Runtime."""

import numpy as np
import pytest

import fastpath
import refimpl
from refimpl.errors import GraphError, InputError, TruefoldError
from tests.contract import EXECUTORS, assert_same_bits
from tests.onnx_runtimes import assert_equal, in_onnx_runtime, one_node, written

UNCOMPILED = [name for name in EXECUTORS if name != "compiled"]
random = np.random.default_rng(0)

COUNTING = """
graph(%n: i64[]) {
  bind_size(%n, size=k)
  %y: i64[k] = iota(length=k)
  return %y
}
"""


def doubled_where_positive(x):
    y = x.copy()
    y[x > 0] = x[x > 0] * 2
    return y


def selected_twice(x):
    rows = x[x[:, 0] > 0]
    return rows, rows[rows < 1], x


SELECTIONS = [
    selected_twice,
    doubled_where_positive,
    lambda x: x[:, x[0] > 0],
    lambda x: (np.nonzero(x > 0), np.where(x < 0), np.flatnonzero(x > 1), np.argwhere(x > 0)),
    lambda x: x[x > 0].size + x[x > 0][:2].sum(),
]


def matrices():
    yield from (random.integers(-3, 4, size=it) for it in [(5, 3), (1, 1), (40, 7)])
    yield from (np.full((4, 2), it) for it in (0, 1))


@pytest.mark.parametrize("function", SELECTIONS)
@pytest.mark.parametrize("executor", UNCOMPILED)
def test_numpy_selections(function, executor):
    run = EXECUTORS[executor](refimpl.trace(function, refimpl.TensorType("int64", ("m", "n"))))
    for x in matrices():
        assert_same_bits(run(x), function(x))


def test_one_compile_serves_every_count():
    graph = refimpl.trace(selected_twice, refimpl.TensorType("int64", ("m", "n")))
    program = fastpath.compile(graph, threads=2)
    for x in matrices():
        assert_same_bits(found := program(x), selected_twice(x))
        assert not np.shares_memory(found[-1], x)


def test_jit_writes_an_argument_after_a_selection():
    def move(x, y):
        y += x[x > 0].sum()

    compiled, y = fastpath.jit(move, threads=1), np.zeros(2, "i8")
    compiled(np.array([1, -5, 2]), y)
    compiled(np.array([-1, -5, 7]), y)
    assert y.tolist() == [10, 10]


@pytest.mark.parametrize("function", SELECTIONS[:3])
def test_written_selections(function):
    model = written(refimpl.trace(function, refimpl.TensorType("int64", ("m", "n"))))
    for x in matrices():
        expected = function(x) if function is selected_twice else [function(x)]
        assert_equal(in_onnx_runtime(model, x), expected)
        assert_equal(refimpl.run(refimpl.from_onnx(model), x), expected)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_negative_size_raises(executor):
    run = EXECUTORS[executor](refimpl.parse(COUNTING))
    assert run(3).tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="size k cannot be negative"):
        run(-1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (COUNTING.replace("bind_size(%n, size=k)", ""), "nor bound yet"),
        (COUNTING.replace("return", "bind_size(%n, size=k)\n return"), "already has a value"),
        (COUNTING.replace("size=k", "size=k+1"), "not the name of a size"),
    ],
)
def test_a_size_is_bound_once_and_before_its_use(text, message):
    with pytest.raises(TruefoldError, match=message):
        refimpl.parse(text)


def test_a_mask_must_fit():
    with pytest.raises(GraphError, match="does not fit"):
        refimpl.trace(lambda x: x[x[1:] > 0], np.zeros(3))


def integers(*numbers):
    return np.array(numbers, "i8")


X = np.arange(24, dtype="f4").reshape(2, 3, 4)
REPEATS = random.integers(2, size=(3, 12, 1)).astype("f4")
BOXES, SCORES = random.uniform(0, 4, (2, 30, 4)).astype("f4"), random.random((2, 3, 30), "f4")
THRESHOLDS = [np.float32([0.2]), np.float32([0.3])]


@pytest.mark.parametrize(
    ("op_type", "passed", "options"),
    [
        ("NonZero", [REPEATS], {}),
        ("Compress", [X, np.array([False, True])], {"axis": -1}),
        ("Unique", [REPEATS], {"axis": 1, "outputs": 4}),
        ("Unique", [REPEATS], {"axis": 1, "outputs": 4, "sorted": 0}),
        ("Unique", [X[:0]], {"outputs": 4}),
        ("NonMaxSuppression", [BOXES, SCORES, integers(5), *THRESHOLDS], {}),
        ("NonMaxSuppression", [BOXES, SCORES, integers(99), *THRESHOLDS], {"center_point_box": 1}),
        ("NonMaxSuppression", [BOXES, SCORES], {}),
        ("Reshape", [X, integers(0, -1, 2)], {}),
        ("Reshape", [X[:0], integers(5, 0)], {"allowzero": 1}),
        ("Expand", [X[:, :1], integers(2, 1, 5, 4)], {}),
        ("ConstantOfShape", [integers(2, 0, 3)], {}),
        ("Tile", [X, integers(2, 1, 3)], {}),
        ("Slice", [X, integers(-1, 1), integers(2**63 - 1, -1)], {}),
        ("Slice", [X, integers(-1), integers(-(2**63))], {"stored": [integers(2), integers(-2)]}),
        ("Range", [np.array(it) for it in (9, -3, -4)], {}),
        ("Range", [np.array(it, "f4") for it in (1, 2.2, 0.5)], {}),
        ("TopK", [X, integers(3)], {"outputs": 2}),
    ],
)
@pytest.mark.parametrize(
    "executor",
    ["interpreted", "folded", "fused kernels", pytest.param("compiled", marks=pytest.mark.slow)],
)
def test_onnx_ops(op_type, passed, options, executor):
    model = one_node(op_type, passed, **options)
    run = EXECUTORS[executor](refimpl.from_onnx(model))
    assert_equal(run(*passed), in_onnx_runtime(model, *passed))

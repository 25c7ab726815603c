"""A user's lowering means what it says wherever it is fused, and never leaves its operands."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastpath
import refimpl
from refimpl import TensorType
from refimpl.errors import BadIndexError, KernelError
from refimpl.handlers import kernels_of, loops_over, ops
from tests.custom_ops import own_registry

__all__ = ["own_registry"]
# Whole numbers, so that sums are exact in any order. It is square, so that loops have one extent.
X = np.random.default_rng(0).integers(-9, 9, (5, 5)).astype(np.float32)
ANY = TensorType("float32", ["m", "n"])


def op_of(lowering, schema="Tensor x"):
    op = refimpl.custom_op(f"demo::op({schema}) -> Tensor", type_rule=lambda x, *_: x)
    op.lowering(lowering)
    return op


def compiled(function, *examples):
    return fastpath.compile(refimpl.trace(function, *examples))


def distances(index, x, inside=()):
    (k,), loops = loops_over(x.shape[1:], inside=inside)
    return ops.reduction("add", loops, abs(x[index] - x[index[0], k]))


def spread(index, x):
    """Two loops of one extent, inside the same index."""
    (k,), outer = loops_over(x.shape[1:], inside=index[:1])
    (m,), inner = loops_over(x.shape[1:], inside=index[:1])
    gap = abs(x[index[0], k] - x[index[0], m])
    return x[index] + ops.reduction("add", outer, ops.reduction("max", inner, gap))


def two_passes(index, x):
    (k,), loops = loops_over(x.shape[1:])
    top = ops.reduction("max", loops, x[index[0], k])
    return x[index] * ops.reduction("add", loops, top - x[index[0], k])


def sum_so_far(index, x):
    (k,), loops = loops_over(x.shape[1:])
    return ops.reduction("add", loops, ops.masked(k <= index[1], lambda: x[index[0], k], 0))


def next_or_zero(index, x):
    row, column = index
    return ops.masked(column + 1 < x.shape[1], lambda: x[row, column + 1], 0)


def at_largest(index, x):
    (k,), loops = loops_over(x.shape[1:])
    return x[index] + x[index[0], ops.arg_reduction("max", loops, x[index[0], k])]


def gaps(x):
    return abs(x[:, :, None] - x[:, None])


def columns(x):
    return np.arange(x.shape[1])


CASES = {
    "last": (lambda i, x: x[i] - x[i[0], -1], lambda x: x - x[:, -1:]),
    "before": (lambda i, x: x[i[0], i[1] - 1], lambda x: np.roll(x, 1, 1)),
    "modulo": (lambda i, x: x[i[0], (i[1] + 2) % x.shape[1]], lambda x: np.roll(x, -2, 1)),
    "mirror": (lambda i, x: x[i[0], x.shape[1] - 1 - i[1]], np.fliplr),
    "clamped": (
        lambda i, x: x[i[0], ops.max(i[1] - 1, 0)],
        lambda x: x[:, np.maximum(columns(x) - 1, 0)],
    ),
    "masked": (next_or_zero, lambda x: np.pad(x[:, 1:], [(0, 0), (0, 1)])),
    "triangle": (lambda i, x: ops.select(i[1] <= i[0], x[i], 0), np.tril),
    "size first": (
        lambda i, x: ops.select(x.shape[1] - 1 == i[1], x.shape[1] * x[i], i[1] - x[i]),
        lambda x: np.where(columns(x) == x.shape[1] - 1, x.shape[1] * x, columns(x) - x),
    ),
    "number": (lambda i, x: 3, lambda x: np.full_like(x, 3)),
    "own loop": (distances, lambda x: gaps(x).sum(2)),
    "inside too little": (lambda i, x: distances(i, x, i[:1]), lambda x: gaps(x).sum(2)),
    "nested": (spread, lambda x: x + gaps(x).max(2).sum(1, keepdims=True)),
    "two passes": (two_passes, lambda x: x * (x.max(1)[:, None] - x).sum(1, keepdims=True)),
    "masked sum": (sum_so_far, lambda x: x.cumsum(1)),
    "scan": (lambda i, x: ops.scan("add", i[1], x[i]), lambda x: x.cumsum(1)),
    "from data": (at_largest, lambda x: x + x.max(1, keepdims=True)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("example", "x"),
    [
        (X, X),
        pytest.param(ANY, X[:3], marks=pytest.mark.slow),
        pytest.param(X[:, :1], X[:, :1], marks=pytest.mark.slow),
    ],
    ids=["square", "any size", "one column"],
)
def test_a_lowering_gives_what_numpy_does(name, example, x):
    lowering, reference = CASES[name]

    def around(op):
        return lambda x: (op(x + 1).T * 2, op(x * 2).sum(1))

    found = compiled(around(op_of(lowering)), example)(x)
    for result, expected in zip(found, around(reference)(x), strict=True):
        assert_array_equal(result, expected)


@pytest.mark.parametrize("example", [X[0], TensorType("float32", ["n"])], ids=["fixed", "any size"])
def test_an_index_divides_as_numpy_does_whatever_the_sign(example):
    def quotients(j, n):
        return j // -2, (j - 3) % -4, (2 * j + 1) // -4, 3 // j, 7 % (j - 2), j // (n - 7)

    def lowering(index, x):
        return sum(x[at] * 10**k for k, at in enumerate(quotients(*index, *x.shape)))

    op, x = op_of(lowering), np.arange(5, dtype=np.float32)
    with np.errstate(divide="ignore"):
        expected = sum(x[at] * 10**k for k, at in enumerate(quotients(np.arange(5), 5)))
    assert_array_equal(compiled(lambda x: op(x), example)(x), expected)


@pytest.mark.parametrize("name", ["mirror", "masked", "masked sum", "nested"])
@pytest.mark.parametrize("example", [X, ANY], ids=["square", "any size"])
def test_an_index_that_is_proved_is_not_checked(name, example):
    op = op_of(CASES[name][0])
    (kernel,) = kernels_of(refimpl.trace(lambda x: op(x), example))
    assert "indirect_indexing" not in str(kernel)


@pytest.mark.parametrize("offset", [1, -6, 10**9])
def test_an_index_outside_its_axis_raises(offset):
    op = op_of(lambda i, x: x[i[0], i[1] + offset])
    with pytest.raises(BadIndexError, match=r"demo::op: index .* axis of size 5"):
        compiled(lambda x: op(x), X)(X)


def test_an_empty_axis_has_no_last_element():
    op = op_of(CASES["last"][0])
    assert "indirect_indexing" not in str(kernels_of(refimpl.trace(lambda x: op(x), X)))
    assert "indirect_indexing" in str(kernels_of(refimpl.trace(lambda x: op(x), ANY)))


def test_sizes_that_the_type_rule_does_not_compare_are_checked():
    op = op_of(lambda i, x, w: x[i] * w[i[1]], "Tensor x, Tensor w")
    program = compiled(lambda x, w: op(x, w), ANY, TensorType("float32", ["k"]))
    assert_array_equal(program(X, X[0]), X * X[0])
    with pytest.raises(BadIndexError):
        program(X, X[0, :4])


@pytest.mark.parametrize(
    ("lowering", "problem"),
    [
        (lambda i, x: x[i] if i[0] == i[1] else 0, "no truth"),
        (lambda i, x: x[i] if i[1] else 0, "no truth"),
        (lambda i, x: x[i[0]], "takes 2 indices, not 1"),
        (lambda i, x: x[i[0], x[i]], "an index is an integer, not float32"),
        (lambda i, x: sum(x), "not iterable"),
        (lambda i, x: x[loops_over(x.shape)[0]], "outside a reduction"),
        (lambda i, x: loops_over([i[1] + 1]), "extent cannot depend on an index"),
        (lambda i, x: ops.reduction("sum", (), x[i]), "not 'sum'"),
        (lambda i, x: ops.scan("add", i[0], x[i]), "innermost loop"),
        (lambda i, x: ops.where(x[i] > 0, x[i], 0), "no kernel op named 'where'.* select"),
        (lambda i, x: ops.select(x[i] > 0, 1.0, 0.0), "no operand of select has a dtype"),
        (lambda i, x: ops.cast(x[i], np.dtype("int8")) + i[0], "use ops.cast"),
    ],
)
def test_a_faulty_lowering_is_refused_with_its_cause(lowering, problem):
    op = op_of(lowering)
    with pytest.raises(KernelError, match=f"demo::op.*{problem}"):
        compiled(lambda x: op(x), X)


def test_jit_follows_an_op_that_is_defined_again():
    def define(factor):
        op = refimpl.custom_op("demo::op(Tensor x) -> Tensor", type_rule=lambda x: x, replace=True)
        op.lowering(lambda index, x: x[index] * factor)
        return op

    first = op = define(2)
    rebound, kept = fastpath.jit(lambda x: op(x)), fastpath.jit(lambda x: first(x))
    for factor in 2, 3:
        assert_array_equal(rebound(X), X * factor)
        assert_array_equal(kept(X), X * factor)
        op = define(3)


@pytest.mark.parametrize(("skipped", "verdict"), [(0, "pass"), (1, "wrong")])
def test_check_allows_a_sum_that_cancels_the_rounding_of_its_terms(skipped, verdict):
    op = refimpl.custom_op(
        "demo::total(Tensor x) -> Tensor",
        type_rule=lambda x: TensorType(x.dtype, x.shape[:1]),
        reference=lambda x: x.sum(1),
    )

    @op.lowering
    def _(index, x):
        (k,), loops = loops_over([x.shape[1] - skipped])
        return ops.reduction("add", loops, x[index[0], k])

    x = np.random.default_rng(0).standard_normal((8, 300), np.float32)
    assert op.check(x - x.mean(1, keepdims=True)).verdict == verdict

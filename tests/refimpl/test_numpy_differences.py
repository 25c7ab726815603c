"""A traced call does what NumPy does, or raises. It never differs in silence."""

import mpmath
import numpy as np
import pytest

import refimpl
from refimpl.frontends.numpy.promotion import has_own_meaning
from refimpl.frontends.shared.index_checks import keep_index_checks
from refimpl.frontends.shared.shapes import concatenate, take_slice
from refimpl.ops.control import If
from refimpl.ops.indexed import Gather, Scatter
from refimpl.passes.dead_code import remove_dead_code
from refimpl.testing import assert_correct
from tests.contract import EXECUTORS, build
from tests.numpy_calls import REFUSED, Call, difference, name_of, targets


@pytest.mark.parametrize("target", targets(), ids=name_of)
def test_random_calls(target):
    stands_for_many = isinstance(target, tuple) or "operator" in name_of(target)
    for seed in range(60 if stands_for_many else 8):
        call = Call(target, seed)
        assert difference(call) in (None, REFUSED), str(call)


def operands():
    return {
        "x": np.arange(6.0).reshape(2, 3),
        "h": np.array([[1, np.nan, 3], [np.nan] * 3]),
        "i": np.array([2, 0, 3, 0, 1]),
        "b": np.zeros(3, np.int8),
        "column": np.arange(12.0).reshape(4, 3)[:, 0],
        "mask": np.array([True, False]),
        "number": 1e30,
    }


def both_ways(statements):
    """Two functions, that run `statements` in NumPy and traced. Each gives the last one's value."""
    *first, last = statements.split("; ")

    def function(scope):
        exec("\n".join(first), scope := {"np": np, **scope})
        return eval(last, scope)

    def traced():
        return refimpl.run(refimpl.trace(function, operands()), *operands().values())

    return lambda: function(operands()), traced


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "statements",
    [
        "mask.round()",
        "np.nanvar(h, 1, ddof=2)",
        "np.nanstd(x, ddof=7)",
        "np.quantile(np.append(x[0, :2], np.inf), 0.5)",
        "np.atleast_1d(x) is x, x.view() is x, x.squeeze() is x, np.rot90(x, 0) is x",
        "[isinstance(y, np.ndarray) for y in (x.sum().T, np.tensordot(x, x), x[0, 0, ...])]",
        "[isinstance(y, bool) for y in (np.allclose(x, x), np.array_equal(x, x))]",
        "y = column.flatten(); y[0] = 9; column",
        "y = x[:, 0].ravel(); y[0] = 9; x",
        "y = x.T @ x; y.reshape(-1)[0] = 9; y",
        "y = x.T * 2 + x.reshape(3, 2); y.reshape(-1)[0] = 9; y",
        "b[0] = x[1, 2] * 25.5; b",
        "x.clip(2), x.clip(2, max=4)",
        "y = np.ones_like(x[0], 'f4'); np.add.at(y, i % 2, i * 0 + 5e-8); y",
        "y = np.ones_like(x[0], 'f2'); np.add.at(y, i % 2, 2.0**-11); y",
        "np.maximum.at(b, i % 2, i * 100); b",
    ],
)
def test_what_numpy_gives(statements):
    untraced, traced = both_ways(statements)
    np.testing.assert_array_equal(traced(), untraced(), strict=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("statements", "error"),
    [
        ("np.average(x[0], weights=x[0] - 1)", ZeroDivisionError),
        ("np.histogram(h)", ValueError),
        ("np.histogram(1 / x)", ValueError),
        ("np.histogram(x, i)", ValueError),
        ("np.digitize(x, i)", ValueError),
        ("i ** (i - 1)", ValueError),
        ("np.bincount(i - 1, minlength=9)", ValueError),
        ("np.nanargmax(h, 1)", ValueError),
        ("np.quantile(x, i / 2)", ValueError),
        ("np.choose(i - 1, [i] * 4)", ValueError),
        ("np.unravel_index(i, (1, 3))", ValueError),
        ("b[0] = h[0, 1]; b", ValueError),
        ("b[:] = i[0] * 64; b", OverflowError),
        ("b[:2] = [i[0] * 64, 1]; b", OverflowError),
        ("i[[0]] = number; i", OverflowError),
        ("x.diagonal()[0] = 1; x", ValueError),
        ("x.imag[0] = 1; x", ValueError),
        ("np.broadcast_to(x, (2, 2, 3)).reshape(2, 6)[0] = 1; x", ValueError),
        ("np.partition(i, 5)", ValueError),
        ("np.sort(x, kind='bubble')", ValueError),
        ("x.T.reshape(-1, copy=False)", ValueError),
        ("x.sum(0, out=x)", ValueError),
        ("np.zeros_like(x, device='gpu')", ValueError),
        ("np.copyto(i, 0.5); i", TypeError),
        ("np.concatenate([x, x], dtype=int)", TypeError),
        ("x.sum(where=x)", TypeError),
    ],
)
def test_what_numpy_raises_for(statements, error):
    untraced, traced = both_ways(statements)
    with pytest.raises(error):
        untraced()
    with pytest.raises(refimpl.TruefoldError):
        traced()


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        ("y = column.ravel(); y[0] = 9; y", "view or a copy"),
        ("x.astype('>f4')", "byte order"),
        ("x.view('>u8')", "byte order"),
        ("x.sum(dtype='>f8')", "byte order"),
        ("np.bincount(i, minlength=3)", "out of range"),
        ("np.interp(x, -i, i)", "in order"),
        ("x + np.ma.masked_equal([1, 2, 3], 2)", "np.asarray"),
    ],
)
def test_what_only_numpy_can_do_is_refused(statements, cause):
    with pytest.raises(refimpl.TruefoldError, match=cause):
        both_ways(statements)[1]()


def test_the_square_of_a_mask():
    mask = np.array([True, False])
    graph = refimpl.trace(lambda x: x**2, mask)
    np.testing.assert_array_equal(refimpl.run(graph, mask), mask**2, strict=True)


def test_which_arrays_have_their_own_meaning():
    class Labelled(np.ndarray):
        def label(self):
            return "metres"

    class Doubling(Labelled):
        def sum(self):
            return 2 * np.asarray(self).sum()

    class Quantity:
        __array_ufunc__ = None

    x = np.ones((2, 2))
    assert not any(map(has_own_meaning, [x, x[0, 0], x.view(np.memmap), x.view(Labelled), [1], 1]))
    assert all(map(has_own_meaning, [x.view(Doubling), x.view(np.ma.MaskedArray), Quantity()]))


def test_gammaln_keeps_its_digits_near_its_zeros():
    gammaln = pytest.importorskip("scipy.special").gammaln
    gaps = np.logspace(-15, -0.1, 12)
    x = np.concatenate([1 - gaps, 1 + gaps, 2 - gaps, 2 + gaps, np.arange(2.5, 12, 0.5)])
    with mpmath.workdps(40):
        expected = [float(mpmath.loggamma(point)) for point in x]
    np.testing.assert_allclose(
        refimpl.run(refimpl.trace(lambda x: gammaln(x), x), x), expected, 1e-15
    )


def _gathered(x, index):
    return x.then(Gather(0), index)


def _scattered(x, index):
    return x.then(Scatter(0, "set"), x.scalar(1).broadcast_to((*index.shape, 2)), index)


def _one_row(x, index):
    return _gathered(x, take_slice(index, 0, 2, 3).reshape(()))


#: Each takes a table and three indices, the last of which is the one to check.
UNCHECKED = {
    "unused": lambda x, index: (_gathered(x, index), x)[1],
    "unused scatter": lambda x, index: (_scattered(x, index), x)[1],
    "sliced": lambda x, index: take_slice(_gathered(x, index) * 2, 0, 0, 1),
    "gathered again": lambda x, index: _gathered(_gathered(x, index), index.scalar(0)),
    "of no columns": lambda x, index: _gathered(take_slice(x, 1, 0, 0), index),
    "joined and cut off": lambda x, index: take_slice(
        concatenate([_one_row(x, index), x.reshape([8])], 0), 0, 2, 4
    ),
}
CHECKED = {
    "whole": lambda x, index: (_gathered(x, index) * 2).reduce("add", [0]),
    "part of one row": lambda x, index: take_slice(_one_row(x, index), 0, 0, 1),
    "part of a scatter": lambda x, index: take_slice(_scattered(x, index), 0, 0, 1),
}


@pytest.mark.parametrize("executor", ["interpreted", "fused kernels"])
@pytest.mark.parametrize("name", UNCHECKED | CHECKED)
def test_an_index_is_checked_whatever_is_used(name, executor):
    x, good, bad = np.ones((4, 2)), np.array([0, -4, 3]), np.array([0, 1, 4])
    graph = remove_dead_code(keep_index_checks(build((UNCHECKED | CHECKED)[name], x, good)))
    assert any(isinstance(node.op, If) for node in graph.nodes) == (name in UNCHECKED)
    program = EXECUTORS[executor](graph)
    program(x, good)
    with pytest.raises(IndexError):
        program(x, bad)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("function", [np.degrees, np.radians, np.rad2deg, np.deg2rad])
def test_angles_are_converted_with_numpys_bits(function, dtype):
    x = np.random.default_rng(0).normal(0, 3, 500).astype(dtype)
    np.testing.assert_array_equal(refimpl.run(refimpl.trace(function, x), x), function(x))


def test_the_oracle_passes_numpys_own_logaddexp():
    x, y = np.random.default_rng(0).normal(0, 2, (2, 5000)).astype(np.float32)
    assert_correct(lambda a, b: np.logaddexp(a, b), np.logaddexp, x, y)


@pytest.mark.parametrize("function", [np.sign, lambda x: x**0.5])
def test_bfloat16_has_its_own_corners(function):
    x = np.array([-0.0, 0, 4, -np.inf], pytest.importorskip("ml_dtypes").bfloat16)
    with np.errstate(invalid="ignore"):
        expected = function(x).astype(np.float32)
    found = refimpl.run(refimpl.trace(function, x), x).astype(np.float32)
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[:2].all()


@pytest.mark.parametrize("function", [np.nan_to_num, np.nansum, np.gradient, np.linalg.norm])
def test_bfloat16_is_refused_where_numpy_takes_it_for_no_float(function):
    x = np.ones(4, pytest.importorskip("ml_dtypes").bfloat16)
    with pytest.raises(refimpl.UnsupportedError, match="does not treat bfloat16 as a float"):
        refimpl.trace(function, x)

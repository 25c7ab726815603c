"""Pointwise work on what a mask selects, written back by that mask, is a select."""

import numpy as np
import pytest

import fastpath
import refimpl
from refimpl.ir.trees import flatten

#: x and y are [4, 5], and m is a mask like them.
SELECTS = """
x[m] += 1
x[m] = np.hypot(x[m], y[m]) * y.sum()
x[x > 0] = -x[x > 0] * y[x > 0]
x[m] = np.where(y[m] > 0, y[m], 1); y[m] *= x[m]
x[m[:, 0]] *= y[0]
x[m[:, 0]] /= y[:, 1][m[:, 0]][:, None]
x[:, m[0]] -= y[:, m[0]]
x[1:][m[1:]] = y[:-1][m[1:]].astype(int) // 0
x[np.nonzero(m)] = 2 * y[np.nonzero(m)]
z = x + 1j * y; z[m] = z[m] ** 2 + 1j; x[:] = abs(z)
x[:] = refimpl.cond(y.sum() < 99, lambda: doubled(x, m), lambda: y)
""".strip().splitlines()
OTHERS = """
x[m] = x[m][::-1]
x[m] = x[m].cumsum()
x[m] -= x[m].mean()
x[m] = y[m[::-1]]
x[m] = np.nonzero(m)[1]
x[m] += 1; y[0, 0] = x[m].sum()
x[m] = x[m] * x[m].size
x[m] = y.ravel()[np.flatnonzero(m)]
x[np.nonzero(m[1:])] += 1
x[np.nonzero(m[:, :4])[::-1]] += 1
""".strip().splitlines()


def doubled(x, m):
    x = x.copy()
    x[m] *= 2
    return x


def function_of(row):
    def function(x, y, m):
        exec(row, {"np": np, "refimpl": refimpl, "doubled": doubled, "x": x, "y": y, "m": m})
        return x, y

    return function


def operands(share):
    random = np.random.default_rng(0)
    return *random.normal(size=(2, 4, 5)), random.random((4, 5)) < share


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rows", [4, "rows"])
@pytest.mark.parametrize("row", SELECTS + OTHERS)
def test_masked_updates(row, rows):
    function = function_of(row)
    types = [refimpl.TensorType(dtype, (rows, 5)) for dtype in ("f8", "f8", bool)]
    graph = refimpl.trace(function, *types)
    if row in SELECTS:
        assert not graph.bound_symbols
    for share in 0, 0.5, 1:
        found, expected = refimpl.run(graph, *operands(share)), function(*operands(share))
        np.testing.assert_allclose(flatten(found)[0], expected, 1e-15, 1e-15)


def test_sizes_that_do_not_fit_still_raise():
    graph = refimpl.trace(function_of("x[m] = x[m] + y[~m]"), *operands(0.5))
    with pytest.raises(refimpl.InputError):
        refimpl.run(graph, *operands(0.9))


def test_an_escape_time_fractal():
    def escape_times(axis, c):
        z = axis + 1j * axis[:, None]
        count = np.zeros_like(z, int)
        for _ in range(3):
            alive = abs(z) < 2
            z[alive] = z[alive] ** 2 + c
            count += alive
        return count

    axis = np.linspace(-1.5, 1.5, 30)
    assert not refimpl.trace(lambda axis: escape_times(axis, 0.3j), axis).bound_symbols
    found = fastpath.jit(escape_times, strict=True)(axis, -0.4 + 0.6j)
    assert (found == escape_times(axis, -0.4 + 0.6j)).all()

"""One-liners as users write them. Each traces whole, and gives what NumPy gives."""

import itertools

import numpy as np
import pytest

import fastpath
import refimpl
from tests.refimpl.test_numpy_functions import assert_agree

#: m is [4, 4], v is [6], and i holds three indices below 4.
LINES = [
    lambda m, v, i: np.delete(v, 0),
    lambda m, v, i: np.delete(v, v.argmax()),
    lambda m, v, i: np.delete(np.delete(m, 1, 0), -2, 1),
    lambda m, v, i: np.delete(m, [0, 2], axis=1),
    lambda m, v, i: np.delete(m, i, axis=0),
    lambda m, v, i: np.delete(v, np.where(v < 0)),
    lambda m, v, i: np.delete(m, np.s_[::2], 1),
    lambda m, v, i: np.insert(v.cumsum(), 0, 0),
    lambda m, v, i: np.insert(m, 0, 1, axis=1),
    lambda m, v, i: np.insert(m, 2, v[:4], axis=0),
    lambda m, v, i: np.insert(v, i, [1, 2, 3]),
    lambda m, v, i: np.insert(v, v.argmin(), 0.5),
    lambda m, v, i: np.append(v, v[0]),
    lambda m, v, i: np.piecewise(v, [v < 0, v >= 0], [-1, 1]),
    lambda m, v, i: np.piecewise(m, [m < 0], [lambda x: -x, lambda x: np.sqrt(x)]),
    lambda m, v, i: np.piecewise(v, [v > 0, v > 99], [lambda x: x - x.max(), np.max]),
    lambda m, v, i: np.apply_along_axis(lambda row: row.max() - row.min(), 1, m),
    lambda m, v, i: np.apply_along_axis(lambda row: row / v[:4], 1, m),
    lambda m, v, i: np.apply_along_axis(lambda column: column / column[0], 0, m),
    lambda m, v, i: np.apply_along_axis(np.diag, 1, m.reshape(2, 4, 2)),
    lambda m, v, i: np.apply_along_axis(np.roll, -1, m, shift=1),
    lambda m, v, i: np.apply_along_axis(lambda row: [row[0], row.sum()], 0, v),
    lambda m, v, i: (np.fill_diagonal(m, 0), m)[1],
    lambda m, v, i: (np.put(v, i[:2], [7, 8]), v)[1],
    lambda m, v, i: (np.putmask(m, m < 0, m**2), m)[1],
    lambda m, v, i: (np.place(m, m > 0, [7, 8]), m)[1],
    lambda m, v, i: np.trim_zeros(np.pad(v, 2)),
    lambda m, v, i: np.trim_zeros(v * 0, "b"),
    lambda m, v, i: (np.cov(m, rowvar=False), np.corrcoef(v, v**2)[0, 1]),
    lambda m, v, i: np.polyval(np.polyder(v), m),
    lambda m, v, i: np.trapezoid(v**2, v),
    lambda m, v, i: np.cross(m[:, :3], v[:3]),
    lambda m, v, i: np.kron(np.eye(2), m),
    lambda m, v, i: np.block([[m, v[:4, None]], [np.zeros(4), 1]]),
    lambda m, v, i: m[np.ix_(i, [0, 1])],
    lambda m, v, i: m[np.ix_(m[0] > 0, i)],
    lambda m, v, i: np.fromfunction(lambda row, column: row - column, m.shape) * m,
    lambda m, v, i: np.ascontiguousarray(m.T),
    lambda m, v, i: np.ascontiguousarray(m, dtype=np.float32),
    lambda m, v, i: np.atleast_2d(v, v[0]),
    lambda m, v, i: (np.allclose(m, m.T), np.array_equal(m, m)),
    lambda m, v, i: m[np.triu_indices_from(m, k=1)],
    lambda m, v, i: m[np.diag_indices_from(m)],
    lambda m, v, i: np.repeat(v[:3], i),
    lambda m, v, i: np.gradient(v, np.abs(v).cumsum()),
    lambda m, v, i: np.unwrap(v * 4),
    lambda m, v, i: np.vander(v, 3),
    lambda m, v, i: np.ediff1d(v, to_begin=0),
    lambda m, v, i: np.extract(m > 0, m),
]


def operands():
    generator = np.random.default_rng(0)
    return generator.normal(size=(4, 4)), generator.normal(size=6), np.array([3, 0, 3])


def line_number(function):
    return f"line{function.__code__.co_firstlineno}"


@pytest.mark.parametrize("function", LINES, ids=line_number)
def test_on_the_interpreter(function):
    found = refimpl.run(refimpl.trace(function, *operands()), *operands())
    assert_agree(found, function(*operands()))


@pytest.mark.slow
@pytest.mark.parametrize("function", LINES, ids=line_number)
def test_compiled(function):
    found, expected = fastpath.jit(function, strict=True)(*operands()), function(*operands())
    assert_agree(found, expected)
    if isinstance(expected, np.ndarray):
        assert found.flags.c_contiguous == expected.flags.c_contiguous


def test_apply_along_axis_is_not_unrolled():
    def size(rows):
        graph = refimpl.trace(lambda x: np.apply_along_axis(np.sum, 1, x), np.ones((rows, 3)))
        return len(graph.nodes)

    assert size(2) == size(2000)


def appends(m):
    seen = []
    return np.apply_along_axis(lambda row: seen.append(1) or row * len(seen), 1, m)


def counts(m):
    count = 0

    def scaled(row):
        nonlocal count
        count += 1
        return row * count

    return np.apply_along_axis(scaled, 1, m)


def iterates(m):
    numbers = itertools.count()
    return np.apply_along_axis(lambda row: row * next(numbers), 1, m)


def accumulates(m):
    total = np.zeros(1)
    return np.apply_along_axis(lambda row: row * np.add(total, 1, out=total), 1, m)


def writes_its_row(m):
    return np.apply_along_axis(lambda row: row.fill(1) or 0, 1, m) + m


@pytest.mark.parametrize("function", [appends, counts, iterates, accumulates, writes_its_row])
def test_a_callback_with_an_effect_is_refused(function):
    with pytest.raises(refimpl.TruefoldError):
        refimpl.trace(function, operands()[0])
    assert_agree(fastpath.jit(function)(operands()[0]), function(operands()[0]))


def test_ascontiguousarray_copies_only_when_numpy_does():
    def function(m):
        np.ascontiguousarray(m[1:])[0] = 7
        np.ascontiguousarray(m[:, 1:])[0] = 9
        return m + 0

    m = operands()[0]
    assert_agree(refimpl.run(refimpl.trace(function, m), m.copy()), function(m))


@pytest.mark.parametrize(
    "function", [lambda v, k: np.delete(v, k), lambda v, k: np.insert(v, k, 0)]
)
def test_a_position_out_of_range_raises(function):
    v, k = operands()[1], np.int64(7)
    with pytest.raises(IndexError):
        refimpl.run(refimpl.trace(function, v, k), v, k)

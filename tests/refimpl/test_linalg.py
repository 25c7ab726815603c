"""The small solvers of `np.linalg`, against LAPACK."""

import numpy as np
import pytest

import fastpath
import refimpl
from refimpl.frontends.numpy.linalg import MAX_ORDER

EPSILON = np.finfo(np.float64).eps


def interpreted(function, *args):
    return refimpl.run(refimpl.trace(lambda *given: function(*given), *args), *args)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def everything(a, b):
    return (
        np.linalg.solve(a, b),
        np.linalg.inv(a),
        np.linalg.det(a),
        *np.linalg.slogdet(a),
    )


def assert_same(found, expected, tolerance=1e-11):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, strict=True)


@pytest.mark.parametrize("order", [1, 2, 3, MAX_ORDER])
@pytest.mark.parametrize(
    ("batch", "other_batch", "columns"),
    [((), (), ()), ((5,), (), ()), ((), (2,), (3,)), ((2, 1), (3,), (2,)), ((0,), (), (0,))],
)
def test_shapes(order, batch, other_batch, columns):
    a, b = normal(*batch, order, order), normal(*other_batch, order, *columns, seed=1)
    assert_same(interpreted(everything, a, b), everything(a, b))


@pytest.mark.parametrize("dtypes", ["ff", "fd", "bf", "ll"])
def test_dtypes(dtypes):
    a, b = np.array([[1, 4], [3, 2]], dtypes[0]), np.array([1, 2], dtypes[1])
    assert_same(interpreted(everything, a, b), everything(a, b), 8 * np.finfo(np.float32).eps)


def test_a_negative_power_is_one_of_the_inverse():
    a = np.array([[1, 4], [3, 2]])
    assert_same(
        [interpreted(lambda a: np.linalg.matrix_power(a, -3), a)], [np.linalg.matrix_power(a, -3)]
    )


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("order", [1, 2, 5])
def test_cholesky_reads_one_triangle(order, upper):
    a = normal(4, order, order)
    a = np.where(np.tri(order, dtype=bool), a @ a.mT + np.eye(order), np.nan)
    a = a.mT if upper else a
    found = interpreted(lambda a: np.linalg.cholesky(a, upper=upper), a)
    assert_same([found], [np.linalg.cholesky(a, upper=upper)])


@pytest.mark.parametrize("order", [2, 4, MAX_ORDER])
def test_solve_is_backward_stable(order):
    left, _, right = np.linalg.svd(normal(300, order, order))
    a = left * np.logspace(0, -11, order) @ right
    b = a @ normal(300, order, 1, seed=1)
    x = interpreted(np.linalg.solve, a, b)
    residual = np.linalg.norm(a.astype(np.longdouble) @ x - b, axis=(1, 2))
    assert (residual <= 2 * EPSILON * np.linalg.norm(x, axis=(1, 2))).all()


@pytest.mark.parametrize(
    "a", [[[1e-20, 1], [1, 1]], [[0, 1], [1, 0]], np.diag([1e200, 1e200, 1e-200])], ids=str
)
def test_pivots_of_any_scale(a):
    def function(a):
        return np.linalg.inv(a), np.linalg.det(a)

    assert_same(interpreted(function, np.array(a)), function(np.array(a)))


def test_the_determinant_of_a_singular_matrix():
    def function(a):
        return np.linalg.det(a), np.linalg.slogdet(a).sign, np.linalg.slogdet(a).logabsdet

    a = np.array([[[1.0, 2], [2, 4]], [[0, 1], [0, 1]], [[0, 0], [0, 0]]])
    assert_same(interpreted(function, a), function(a))
    assert not np.signbit(interpreted(np.linalg.det, a)).any()


@pytest.mark.parametrize("order", [2, 3, 5])
def test_a_singular_matrix_stops_the_run_however_it_rounds(order):
    graph = refimpl.trace(lambda a: np.linalg.inv(a), np.eye(order))
    for a in np.random.default_rng(0).integers(-9, 10, (50, 2, order, order - 1)):
        with pytest.raises(ValueError, match="singular"):
            refimpl.run(graph, 1.0 * a[0] @ a[1].T)


@pytest.mark.parametrize("name", ["inv", "cholesky"])
def test_jit_leaves_bad_matrices_to_lapack(name):
    def function(a):
        return getattr(np.linalg, name)(a)

    jitted = fastpath.jit(function)
    assert_same([jitted(np.eye(2) + 1)], [function(np.eye(2) + 1)])
    with pytest.raises(np.linalg.LinAlgError):
        jitted(np.ones((2, 2)))
    for a in np.diag([1, np.inf]), np.array([[1, 1], [1, 1 + 1e-15]]):
        assert_same([jitted(a)], [function(a)], 0)


@pytest.mark.parametrize("transposed", [False, True])
def test_compiled_batches_of_changing_size(transposed):
    def function(a, b):
        return np.linalg.solve(a.mT if transposed else a, b), np.linalg.slogdet(a).sign

    jitted = fastpath.jit(function, strict=True)
    for count in 3, 21:
        a, b = normal(count, 3, 3), normal(count, 3, 2)
        assert_same(jitted(a, b), function(a, b))
        assert jitted(a, b)[0].strides == function(a, b)[0].strides


@pytest.mark.parametrize(
    ("function", "order", "cause"),
    [
        (np.linalg.inv, MAX_ORDER + 1, "LAPACK"),
        (lambda a: np.linalg.norm(a, 2), 2, "LAPACK"),
        (np.linalg.eigvalsh, 2, "eigvalsh"),
    ],
)
def test_what_is_left_to_lapack(function, order, cause):
    with pytest.raises(refimpl.UnsupportedError, match=cause):
        interpreted(function, np.eye(order))


def test_multi_dot_takes_the_cheapest_order():
    operands = normal(30, 30), normal(30, 30, seed=1), normal(30)
    graph = refimpl.trace(lambda *chain: np.linalg.multi_dot(chain), *operands)
    products = [node for node in graph.nodes if node.op.name == "matmul"]
    assert [node.outputs[0].type.size for node in products] == [30, 30]
    assert_same([refimpl.run(graph, *operands)], [np.linalg.multi_dot(operands)])

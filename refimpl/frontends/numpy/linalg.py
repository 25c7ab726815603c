"""The solvers of `np.linalg`, for small matrices. As in NumPy, they work in float64."""

import operator
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.promotion import new_array, require_shape
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.numpy.views import in_numpy
from refimpl.frontends.shared import factorisations
from refimpl.ir.op import require
from refimpl.ir.types import FLOAT64, DType
from refimpl.ops.transcendental import Exp
from refimpl.tensor import Tensor, broadcast_shapes

#: Past this order, a factorisation is slow to compile, and LAPACK's call costs little beside it.
MAX_ORDER = 8
_SlogdetResult = type(np.linalg.slogdet(np.empty((0, 0))))


def _require_square(a: Any) -> None:
    require(a.ndim > 1 and a.shape[-1] == a.shape[-2], f"{a.type} is not square")


def _small_matrices(a: Any) -> Tensor:
    _require_square(a)
    if not 0 < a.shape[-1] <= MAX_ORDER:
        raise UnsupportedError(
            f"only matrices of 1 to {MAX_ORDER} rows can be traced, so {a.type} needs LAPACK"
        )
    order = operator.index(a.shape[-1])
    return a.tensor.astype(FLOAT64).reshape((*a.type.shape[:-2], order, order))


def _result_dtype(*operands: Tracer) -> DType:
    dtypes = [FLOAT64 if x.dtype.kind in "biu" else x.dtype for x in operands]
    for dtype in dtypes:
        require(dtype in (np.float32, np.float64), f"linalg does not take {dtype}")
    return np.result_type(*dtypes)


def _result(contents: Tensor, *operands: Tracer) -> Tracer:
    """NumPy lays out each matrix by rows, and the axes of a batch in the operands' order."""
    batches = (operand for operand in operands if operand.ndim > 3)
    return new_array(operands[0].recording, contents.astype(_result_dtype(*operands)), *batches)


@in_numpy(np.linalg.solve, arrays=2)
def solve(a: Any, b: Any) -> Tracer:
    require(b.ndim, "the right-hand side is neither a vector nor a matrix")
    left, right = _small_matrices(a), (b[:, None] if b.ndim == 1 else b).tensor.astype(FLOAT64)
    require_shape(a.recording, right.shape[-2:-1], left.shape[-1:], "a right-hand side")
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    x = factorisations.solve(
        left.broadcast_to(batch + left.shape[-2:]),
        right.broadcast_to((*batch, left.shape[-1], right.shape[-1])),
    )
    return _result(x.reshape(x.shape[:-1]) if b.ndim == 1 else x, a, b)


@in_numpy(np.linalg.inv)
def inv(a: Any) -> Tracer:
    matrices = _small_matrices(a)
    identity = a.recording.constant(np.eye(operator.index(a.shape[-1])))
    return _result(factorisations.solve(matrices, identity.broadcast_to(matrices.shape)), a)


@in_numpy(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Tracer:
    matrices = _small_matrices(a)
    order = [*range(a.ndim - 2), *([a.ndim - 1, a.ndim - 2] if upper else [a.ndim - 2, a.ndim - 1])]
    return _result(factorisations.cholesky(matrices.transpose(order)).transpose(order), a)


@in_numpy(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    sign, logarithm = factorisations.signed_log_determinant(_small_matrices(a))
    return _SlogdetResult(_result(sign, a), _result(logarithm, a))


@in_numpy(np.linalg.det)
def det(a: Any) -> Tracer:
    """By way of logarithms, as in NumPy, so that no partial product overflows."""
    sign, logarithm = factorisations.signed_log_determinant(_small_matrices(a))
    return _result(sign * logarithm.then(Exp()), a)


@in_numpy(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Any:
    _require_square(a)
    if (n := operator.index(n)) < 0:
        return matrix_power(inv(a), -n)
    if n == 0:
        return np.zeros_like(a) + a.__array_namespace__().eye(a.shape[-1], dtype=a.dtype)
    if n == 1:
        return a
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half

"""LU and Cholesky factorisations of small matrices, unrolled over their columns.

Each step works on the whole trailing submatrix, so a graph grows only linearly with the order.
Matrices are held as `[rows, columns, *batch]`, so that a batch fills the SIMD lanes.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from refimpl.frontends.shared.assertions import assert_all
from refimpl.frontends.shared.shapes import concatenate, positions_along, slice_op
from refimpl.ops.along_axes import ArgReduce
from refimpl.ops.movement import Pad
from refimpl.ops.pointwise import Sqrt
from refimpl.ops.transcendental import Log
from refimpl.tensor import Tensor, where

#: A pivot that has cancelled to this fraction of its column may be nothing but rounding error.
#: Whether LAPACK finds a zero there depends on its order of work, so the run stops.
_NEGLIGIBLE = 2.0**-44
_FIRST, _REST, _ALL = slice(1), slice(1, None), slice(None)


@dataclass(frozen=True)
class _Elimination:
    #: The rows of U, each from the diagonal on.
    rows: list[Tensor]
    #: The sign of the permutation.
    parity: Tensor

    @property
    def pivots(self) -> Tensor:
        return concatenate([_part(row, _ALL, _FIRST) for row in self.rows], 1)


def solve(a: Tensor, b: Tensor) -> Tensor:
    """The x of `a @ x == b`, for float64 matrices with the same batch."""
    a, b = _batch_last(a), _batch_last(b)
    elimination = _eliminate(concatenate([a, b], 1))
    _require_pivots(
        abs(elimination.pivots),
        abs(a).reduce("max", [0]),
        "a matrix is singular to working precision, or is not finite",
    )
    return _batch_first(_substitute_back(elimination.rows))


def signed_log_determinant(a: Tensor) -> tuple[Tensor, Tensor]:
    """The sign of the determinant and the logarithm of its magnitude. 0 and -inf if it is zero."""
    elimination = _eliminate(_batch_last(a))
    pivots = elimination.pivots
    # Which NaNs reach the result depends on LAPACK's order of work.
    assert_all(abs(pivots) < np.inf, "a matrix is not finite", "ValueError")
    signs = (pivots > 0).astype(a.dtype) - (pivots < 0).astype(a.dtype)
    sign = elimination.parity * signs.reduce("mul", [1]) + 0.0  # the sum turns -0.0 into 0.0
    logarithm = abs(pivots).then(Log()).reduce("add", [1])
    return sign.without_axes([0, 1]), logarithm.without_axes([0, 1])


def cholesky(a: Tensor) -> Tensor:
    """The lower triangular L of `a == L @ L.T`. Only the lower triangle of `a` matters."""
    whole = trailing = _batch_last(a)
    columns, pivots, diagonal = [], [], []
    for step in range(_order(whole)):
        pivots.append(_part(trailing, _FIRST, _FIRST))
        diagonal.append(_part(whole, slice(step, step + 1), slice(step, step + 1)))
        root, column = pivots[-1].then(Sqrt()), _part(trailing, _ALL, _FIRST)
        column = where(positions_along(column, 0).equals(0), root, column / root)
        above = Pad((step, *[0] * (a.rank - 1)), (0,) * a.rank)
        columns.append(column.then(above, a.scalar(0)))
        below = _part(column, _REST, _ALL)
        trailing = _part(trailing, _REST, _REST) - below * _transposed(below)
    _require_pivots(
        concatenate(pivots, 1),
        concatenate(diagonal, 1),
        "a matrix is not positive definite to working precision, or is not finite",
    )
    return _batch_first(concatenate(columns, 1))


def _eliminate(trailing: Tensor) -> _Elimination:
    """Gaussian elimination with partial pivoting. Columns past the square are right-hand sides."""
    rows, parity = [], trailing.scalar(1)
    for _ in range(_order(trailing) - 1):
        largest = abs(_part(trailing, _ALL, _FIRST)).then(ArgReduce("max", 0))
        is_chosen = positions_along(trailing, 0).equals(largest)
        # Rows are exchanged by selects, which vectorise over a batch as a gather would not.
        row = where(is_chosen, trailing, -np.inf).reduce("max", [0])
        others = _part(where(is_chosen, _part(trailing, _FIRST, _ALL), trailing), _REST, _ALL)
        pivot = _part(row, _ALL, _FIRST)
        multipliers = _part(others, _ALL, _FIRST) / where(pivot.equals(0), 1, pivot)
        trailing = _part(others, _ALL, _REST) - multipliers * _part(row, _ALL, _REST)
        parity = where(largest.equals(0), parity, -parity)
        rows.append(row)
    return _Elimination([*rows, trailing], parity)


def _substitute_back(rows: list[Tensor]) -> Tensor:
    """Solves a triangular system, from its last row up. Each row ends in its right-hand sides."""
    solved: list[Tensor] = []
    for row in reversed(rows):
        remainder = _part(row, _ALL, slice(len(solved) + 1, None))
        for column, known in enumerate(solved, 1):
            remainder -= _part(row, _ALL, slice(column, column + 1)) * known
        solved.insert(0, remainder / _part(row, _ALL, _FIRST))
    return concatenate(solved, 0)


def _require_pivots(pivots: Tensor, scales: Tensor, message: str) -> None:
    assert_all((pivots > abs(scales) * _NEGLIGIBLE) & (pivots < np.inf), message, "ValueError")


def _order(x: Tensor) -> int:
    return cast(int, x.shape[0])


def _part(x: Tensor, rows: slice, columns: slice) -> Tensor:
    return x.then(slice_op(x.shape, {0: rows, 1: columns}))


def _transposed(x: Tensor) -> Tensor:
    return x.transpose([1, 0, *range(2, x.rank)])


def _batch_last(x: Tensor) -> Tensor:
    return x.transpose([x.rank - 2, x.rank - 1, *range(x.rank - 2)])


def _batch_first(x: Tensor) -> Tensor:
    return x.transpose([*range(2, x.rank), 0, 1])

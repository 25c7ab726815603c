"""Determinants, by Gaussian elimination with partial pivoting, in float64."""

from refimpl.frontends.shared.shapes import positions_along, take_along_axis
from refimpl.ir.op import Check, require, require_kind
from refimpl.ir.types import BOOL, FLOAT64, FLOATS, INT64
from refimpl.ops.along_axes import ArgReduce
from refimpl.ops.indexed import Gather
from refimpl.ops.sources import Iota
from refimpl.passes.regions import scan
from refimpl.tensor import Tensor, source, where


def determinant(x: Tensor) -> Tensor:
    require_kind(x.type, FLOATS)
    require(x.rank >= 2, f"{x.type} is not a matrix")
    *batch, size, width = x.shape
    x.builder.emit_many(Check(size, "==", width, f"{x.type} is not square"))
    one = x.scalar(1).astype(FLOAT64).broadcast_to((*batch, 1, 1))
    if size != 0:
        unused = one.astype(BOOL).broadcast_to((*batch, size, 1))
        one, *_ = scan(
            _eliminate, [one, x.astype(FLOAT64), unused], [source(x.builder, Iota(size))]
        )
    return one.reshape(batch).astype(x.dtype)


def _eliminate(total: Tensor, matrix: Tensor, unused: Tensor, step: Tensor) -> list[Tensor]:
    """Clear one column. Rows are never swapped: each is marked once it has been the pivot."""
    down = matrix.rank - 2
    column, rows = matrix.then(Gather(down + 1), step.reshape([1])), positions_along(matrix, down)
    chosen = where(unused, abs(column), -1).then(ArgReduce("max", down))
    pivot = take_along_axis(column, chosen, down)
    # Bringing the row to the top would take one swap for each unused row above it.
    swaps = (unused & (rows < chosen)).astype(INT64).reduce("add", [down])
    factors = where(pivot.equals(0), 0, column / pivot)
    return [
        total * where((swaps & 1).equals(1), -pivot, pivot),
        matrix - factors * take_along_axis(matrix, chosen, down),
        unused & ~rows.equals(chosen),
    ]

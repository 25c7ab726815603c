"""Unroll and jam, for a matrix times a vector: several rows share each load of the vector.

Before: `for i in range(m): y[i] = dot(a[i, j], x[j])`.
After: `for i in range(m / 4)`, with four dot products in one loop over `j`.
"""

from collections.abc import Collection
from typing import Any

from fastpath.loopir.values import ceil_divide
from fastpath.plan.costs import size_hint
from refimpl.ir.dims import Dim, Expr, minimum, substitute
from refimpl.loops.indices import Variable
from refimpl.loops.instructions import Dot, IndirectIndexing
from refimpl.loops.kernel import Kernel
from refimpl.loops.protocol import WrapperHandler
from refimpl.loops.recorder import Recorder

_ROWS_AT_ONCE = 4
#: A smaller matrix, or a longer kernel, would not repay the time to compile the copies.
_SHORTEST_SIDE, _MOST_INSTRUCTIONS = 32, 24


def unroll_and_jam(kernel: Kernel, vectorised: Collection[Variable]) -> Kernel | None:
    """The jammed kernel, if its only inner loop is a dot product's, and that is vectorised."""
    match [instruction for instruction in kernel.instructions if instruction.loops]:
        case [Dot(variables=[depth], left=left, right=right)] if depth in vectorised:
            rows = depth.parent
        case _:
            return None
    if rows is None or (rows,) != kernel.variables[-1:] or rows in left.variables & right.variables:
        return None
    is_small = min(size_hint(rows.extent), size_hint(depth.extent)) < _SHORTEST_SIDE
    if is_small or len(kernel.instructions) > _MOST_INSTRUCTIONS or kernel.all(IndirectIndexing):
        return None
    groups = Variable(rows.parent, ceil_divide(rows.extent, _ROWS_AT_ONCE))
    recorder, steps = Recorder(), Variable(groups, depth.extent)
    for member in range(_ROWS_AT_ONCE):
        if rows.extent % _ROWS_AT_ONCE == 0:  # each member reads one long stretch of memory
            row = groups.expr + member * groups.extent
        else:  # the last group does the last row again
            row = minimum(groups.expr * _ROWS_AT_ONCE + member, rows.extent - 1)
        kernel.replay(_Copier(recorder, {rows: row, depth: steps.expr}, steps))
    return recorder.finish((*kernel.variables[:-1], groups), kernel.buffers)


class _Copier(WrapperHandler):
    """Records each call for one row of a group. The recorder merges those that rows share."""

    def __init__(self, inner: Recorder, indices: dict[Variable, Dim], depth: Variable) -> None:
        super().__init__(inner)
        self.indices, self.depth = indices, depth

    def default(self, name: str, *arguments: Any) -> Any:
        renamed = (substitute(x, self.indices) if isinstance(x, Expr) else x for x in arguments)
        return super().default(name, *renamed)

    def dot(self, variables: tuple[Variable, ...], left: Any, right: Any) -> Any:
        return self.inner.dot((self.depth,), left, right)

"""Constant right operands, which are laid out once as the panels that tiles read.

A kernel asks for a layout with `as_panels`, and the linker provides it with `source.pack`.
"""

from typing import Any

from fastpath.cpu.gemm.operands import Axis
from fastpath.cpu.source import Packing
from fastpath.loopir.values import Local, ceil_divide
from fastpath.plan.indices import stride
from refimpl.ir.dims import Dim, substitute
from refimpl.loops.indices import Variable

#: The number of the panel that a kernel is at.
PANEL = Local("panel")


def as_panels(
    index: Dim, batch: Axis, depth: Axis, columns: Variable, width: int, group: int
) -> tuple[Packing, Dim] | None:
    """How to pack the constant read at `index`, and the index after that, if sizes are fixed."""
    loops = (*batch.loops, *depth.loops, columns)
    offset: Any = substitute(index, dict.fromkeys(loops, 0))
    shape: Any = tuple(loop.extent for loop in loops)
    strides: Any = tuple(stride(index, loop) for loop in loops)
    if not all(isinstance(size, int) for size in (offset, *shape, *strides)):
        return None
    panel = batch.position * ceil_divide(columns.extent, width) + PANEL.expr
    column_in_panel = columns.expr - PANEL.expr * width
    place = (panel * depth.extent + depth.position) * width + column_in_panel
    return Packing(offset, shape, strides, width, len(depth.loops), group), place

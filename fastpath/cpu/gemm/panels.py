"""Constant right operands, which are laid out once as the panels that tiles read.

A kernel asks for a layout with `as_panels`, and the linker provides it with `pack`.
"""

from typing import Any

import numpy as np

from fastpath.cpu.gemm.operands import Axis
from fastpath.cpu.source import Packing
from fastpath.loopir.values import Local, ceil_divide
from fastpath.plan.indices import stride
from fastpath.plan.memory import aligned_bytes
from refimpl.ir.dims import Dim, substitute
from refimpl.ir.interning import intern
from refimpl.ir.types import Array
from refimpl.loops.indices import Variable

#: The number of the panel that a kernel is at.
PANEL = Local("panel")


def as_panels(
    index: Dim, batch: Axis, depth: Axis, columns: Variable, width: int, group: int
) -> tuple[Packing, Dim] | None:
    """How to pack the constant read at `index`, and the index after that, if sizes are fixed."""
    loops = (*batch.loops, *depth.loops, columns)
    offset: Any = substitute(index, dict.fromkeys(loops, 0))
    shape: Any = tuple(it.extent for it in loops)
    strides: Any = tuple(stride(index, it) for it in loops)
    if not all(isinstance(it, int) for it in (offset, *shape, *strides)):
        return None
    panel = batch.position * ceil_divide(columns.extent, width) + PANEL.expr
    # A panel starts at a multiple of `width` columns, so the last two terms cancel but for a lane.
    place = (panel * depth.extent + depth.position) * width
    place += columns.expr - PANEL.expr * width
    return Packing(offset, shape, strides, width, len(depth.loops), group), place


def pack(array: Array, packing: Packing) -> Array:
    """Panels of `width` columns, each with its rows one after the other.

    Programs that pack equal weights in the same way share the result.
    """
    strides = [step * array.itemsize for step in packing.strides]
    view = np.lib.stride_tricks.as_strided(
        array.reshape(-1)[packing.offset :], packing.shape, strides
    )
    batch, columns = view.shape[: -1 - packing.depth_axes], view.shape[-1]
    groups = int(np.prod(view.shape[len(batch) : -1])) // packing.group
    view = view.reshape(*batch, groups, packing.group, columns).swapaxes(-1, -2)
    shape = (*batch, -(-columns // packing.width), groups, packing.width, packing.group)
    panels = aligned_bytes(int(np.prod(shape)) * array.itemsize).view(array.dtype).reshape(shape)
    for number, first in enumerate(range(0, columns, packing.width)):
        panels[..., number, :, : columns - first, :] = view[..., first : first + packing.width, :]
    return intern(panels)

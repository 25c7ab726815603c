"""`ufunc.at`, which applies every update, even those of an index that is repeated."""

from typing import Any

import numpy as np

from refimpl.frontends.numpy.control import scan
from refimpl.frontends.numpy.indexing import select
from refimpl.frontends.numpy.promotion import (
    dtype_of,
    require_array,
    store,
)
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import Tracer, implements
from refimpl.frontends.numpy.views import traced
from refimpl.ir.op import require
from refimpl.ir.types import BOOL, DType, is_float, kind_of
from refimpl.ops.indexed import Gather, Scatter
from refimpl.ops.sources import Iota
from refimpl.tensor import source

_SCATTERS = {np.add: "add", np.subtract: "add", np.multiply: "mul"}
_SCATTERS |= {np.maximum: "max", np.minimum: "min"}


@implements((np.ufunc, "at"))
def combine_at(recording: Recording, ufunc: np.ufunc, a: Any, key: Any, *values: Any) -> None:
    require_array(a)
    require(ufunc.nout == 1 and not ufunc.signature, "it needs an elementwise ufunc of one result")
    selection = select(recording, a, key)
    view, indices = selection.view, selection.indices
    operands = [traced(recording, value) for value in values]
    if not indices:
        store(view, ufunc(view, *operands).tensor, "unsafe")
        return
    updates = [operand.tensor.broadcast_to(selection.shape) for operand in operands]
    if ufunc in _SCATTERS and _can_cast_first(ufunc, values[0], view.dtype):
        update = updates[0].astype(view.dtype)
        scatter = Scatter(selection.axis, _SCATTERS[ufunc])
        update = -update if ufunc is np.subtract else update
        store(view, view.tensor.then(scatter, update, *indices))
        return
    positions = source(recording.builder, Iota(view.type.size)).reshape(view.type.shape)
    chosen = positions.then(Gather(selection.axis), *indices)
    rows = [Tracer.of(recording, row.reshape([row.type.size])) for row in (chosen, *updates)]
    view[...] = _combined_in_turn(ufunc, view.flatten(), *rows).reshape(view.shape)


def _combined_in_turn(ufunc: np.ufunc, flat: Any, positions: Any, *updates: Any) -> Any:
    """`ufunc.at` where no scatter does it: each result is cast before the next update reads it.

    A stable sort puts the updates of an element side by side, so the loop carries only one number.
    """
    order = np.argsort(positions, stable=True)
    positions = positions[order]
    is_first = np.diff(positions, prepend=-1) != 0

    def step(previous: Any, row: Any) -> tuple[Any, Any]:
        starts, old, *operands = row
        new = ufunc(np.where(starts, old, previous), *operands).astype(flat.dtype)
        return new, new

    rows = [is_first, flat[positions], *(update[order] for update in updates)]
    flat[positions] = scan(step, flat.dtype.type(0), rows)[1]  # the last write to each one wins
    return flat


def _can_cast_first(ufunc: np.ufunc, values: Any, dtype: DType) -> bool:
    """NumPy computes each update in a dtype that holds both operands, and then casts the result.

    This says whether it comes to the same to cast the values, and compute in `dtype`.
    """
    wide = np.result_type(dtype, dtype_of(values))
    if wide == dtype or kind_of(wide) != kind_of(dtype):
        return wide == dtype != BOOL
    if (ufunc in (np.maximum, np.minimum)) == is_float(dtype):
        return True  # rounding keeps order, and wrapping keeps sums and products
    # A wider float has over twice the digits, so rounding its sum or product again does no harm.
    if isinstance(values, Tracer | list | tuple):
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(np.asarray(values).astype(dtype), np.asarray(values))

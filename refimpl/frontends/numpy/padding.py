"""`np.pad`, one axis at a time."""

from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.promotion import to_tensor
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sizes import as_size, present
from refimpl.frontends.numpy.tracer import Tracer, implements
from refimpl.frontends.numpy.views import moveaxis, traced
from refimpl.frontends.shared.padding import extended
from refimpl.ir.dims import Dim
from refimpl.ir.op import Check, require
from refimpl.ops.movement import Pad

_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min}
_STATISTICS |= {"mean": np.mean, "median": np.median}


@implements(np.pad)
def pad(
    recording: Recording,
    array: Any,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = 0,
    end_values: Any = 0,
    stat_length: Any = None,
    reflect_type: str = "even",
) -> Tracer:
    x = to_tensor(recording, array)
    widths = [(as_size(before), as_size(after)) for before, after in _pairs(pad_width, x.rank)]
    if mode in ("constant", "empty") and not np.iterable(constant_values):
        before, after = (tuple(pair[side] for pair in widths) for side in (0, 1))
        fill = to_tensor(recording, constant_values, x.dtype)
        return Tracer.of(recording, x.then(Pad(before, after), fill), array)
    option = {"constant": constant_values, "linear_ramp": end_values}.get(mode, stat_length)
    for axis, (width, options) in enumerate(zip(widths, _pairs(option, x.rank), strict=True)):
        for it in width:
            x.builder.emit_many(Check(0, "<=", it, "a width is negative"))
        if width == (0, 0):
            continue
        if mode in ("edge", "reflect", "symmetric", "wrap") and reflect_type == "even":
            x = extended(x, mode, axis, *width)
        elif mode in ("constant", "linear_ramp", *_STATISTICS):
            rows = moveaxis(recording, Tracer.of(recording, x), axis, 0)
            first = _border(recording, mode, rows, width[0], options[0])
            last = _border(recording, mode, rows[::-1], width[1], options[1])[::-1]
            x = to_tensor(recording, np.moveaxis(np.concatenate([first, rows, last]), 0, axis))
        else:
            raise UnsupportedError(
                f"mode {mode!r}, with {reflect_type} reflection, cannot be traced"
            )
    return Tracer.of(recording, x, array)


def _pairs(option: Any, rank: int) -> list[list[Any]]:
    """`option` as a (before, after) for each axis."""
    if isinstance(option, dict):
        raise UnsupportedError("widths in a dict cannot be traced")
    rows = list(option) if np.iterable(option) and any(map(np.iterable, option)) else [option]
    rows = [list(row) if np.iterable(row) else [row] for row in rows]
    fits = len(rows) in (1, rank) and all(len(row) in (1, 2) for row in rows)
    require(fits, f"{option!r} is not a pair for each of {rank} axes")
    return [[row[0], row[-1]] for row in (rows * rank)[:rank]]


def _border(recording: Recording, mode: str, rows: Any, width: Dim, option: Any) -> Any:
    """What goes before the first of `rows`."""
    count = present(recording, width)
    if mode == "linear_ramp":
        return np.linspace(option, rows[0], count, endpoint=False, dtype=rows.dtype)
    value = option if mode == "constant" else _STATISTICS[mode](rows[:option], 0)
    if mode in _STATISTICS and rows.dtype.kind in "iu":
        value = np.round(value)
    return np.broadcast_to(traced(recording, value).astype(rows.dtype), (count, *rows.shape[1:]))

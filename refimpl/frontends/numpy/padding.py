"""`np.pad`, one axis at a time."""

from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.promotion import to_tensor
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sizes import as_size, present
from refimpl.frontends.numpy.tracer import Tracer, implements
from refimpl.frontends.numpy.views import moveaxis, traced
from refimpl.ir import dims
from refimpl.ir.dims import Dim
from refimpl.ir.op import Check, require
from refimpl.ops.indexed import Gather
from refimpl.ops.movement import Pad
from refimpl.ops.pointwise import Rem
from refimpl.ops.sources import Iota
from refimpl.tensor import Tensor, apply, maximum, minimum, source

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
            x = x.then(Gather(axis), _sources(x, mode, axis, *width))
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


def _sources(x: Tensor, mode: str, axis: int, before: Dim, after: Dim) -> Tensor:
    """For each position along the padded axis, the position that it is a copy of."""
    size = x.shape[axis]
    x.builder.emit_many(Check(1, "<=", size, "an empty axis cannot be extended"))
    positions = source(x.builder, Iota(before + size + after))
    if mode == "edge":
        return minimum(maximum(positions - before, 0), size - 1)
    period = {"wrap": size, "symmetric": 2 * size, "reflect": dims.maximum(2 * size - 2, 1)}[mode]
    phase = apply(Rem(), positions + -before % period, period)
    return phase if mode == "wrap" else minimum(phase, -phase + (period - int(mode == "symmetric")))


def _border(recording: Recording, mode: str, rows: Any, width: Dim, option: Any) -> Any:
    """What goes before the first of `rows`."""
    count = present(recording, width)
    if mode == "linear_ramp":
        return np.linspace(option, rows[0], count, endpoint=False, dtype=rows.dtype)
    value = option if mode == "constant" else _STATISTICS[mode](rows[:option], 0)
    if mode in _STATISTICS and rows.dtype.kind in "iu":
        value = np.round(value)
    return np.broadcast_to(traced(recording, value).astype(rows.dtype), (count, *rows.shape[1:]))

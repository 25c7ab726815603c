"""`np.pad`, one axis at a time."""

from typing import Any

import numpy as np

from refimpl.errors import GraphError, UnsupportedError
from refimpl.frontends.numpy.promotion import new_array, to_element, to_tensor
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sizes import as_size, present
from refimpl.frontends.numpy.tracer import Tracer, implements
from refimpl.frontends.numpy.views import moveaxis, traced
from refimpl.frontends.shared.shapes import extended
from refimpl.ir.dims import Dim
from refimpl.ir.op import Check, require
from refimpl.ir.types import DType
from refimpl.ops.movement import Pad
from refimpl.tensor import Tensor

_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min}
_STATISTICS |= {"mean": np.mean, "median": np.median}
#: The one option that each mode takes.
_OPTIONS = {"constant": "constant_values", "linear_ramp": "end_values"}
_OPTIONS |= dict.fromkeys(_STATISTICS, "stat_length")
_OPTIONS |= dict.fromkeys(["reflect", "symmetric"], "reflect_type")
_DEFAULTS = {"stat_length": None, "reflect_type": "even"}


@implements(np.pad)
def pad(
    recording: Recording,
    array: Any,
    pad_width: Any,
    mode: str = "constant",
    **options: Any,
) -> Tracer:
    name = _OPTIONS.get(mode, "")
    for given in options.keys() - {name}:
        raise UnsupportedError(f"mode {mode!r} takes no {given}")
    option = options.get(name, _DEFAULTS.get(name, 0))
    x = to_tensor(recording, array)
    require(x.rank, f"{x.type} has no axis to pad")
    widths = [(as_size(before), as_size(after)) for before, after in _pairs(pad_width, x.rank)]
    if mode in ("constant", "empty") and not np.iterable(option):
        before, after = (tuple(pair[side] for pair in widths) for side in (0, 1))
        fill = _constant(recording, option, x.dtype)
        return new_array(recording, x.then(Pad(before, after), fill), array)
    pairs = _pairs(0 if name == "reflect_type" else option, x.rank)
    for axis, (width, sides) in enumerate(zip(widths, pairs, strict=True)):
        for size in width:
            x.builder.emit_many(Check(0, "<=", size, "a width is negative"))
        if width == (0, 0):
            continue
        if mode != "constant":
            x.builder.emit_many(Check(1, "<=", x.shape[axis], "an empty axis cannot be extended"))
        if mode in ("edge", "wrap") or (name == "reflect_type" and option == "even"):
            x = extended(x, mode, axis, *width)
        elif mode in ("constant", "linear_ramp", *_STATISTICS):
            rows = moveaxis(recording, Tracer.of(recording, x), axis, 0)
            first = _border(recording, mode, rows, width[0], sides[0])
            inward = rows if mode in _STATISTICS and sides[1] is None else rows[::-1]
            last = _border(recording, mode, inward, width[1], sides[1])[::-1]
            pieces = [np.moveaxis(piece, 0, axis) for piece in (first, rows, last)]
            x = to_tensor(recording, np.concatenate(pieces, axis))
        else:
            raise UnsupportedError(f"mode {mode!r} cannot be traced, with these options")
    return new_array(recording, x, array)


def _constant(recording: Recording, value: Any, dtype: DType) -> Tensor:
    """NumPy makes a scalar of it, and assigns that."""
    scalar = traced(recording, value)[()] if isinstance(value, Tracer) else np.asarray(value)[()]
    return to_element(recording, scalar, dtype)


def _pairs(option: Any, rank: int) -> list[list[Any]]:
    """`option` as a (before, after) for each axis."""
    if isinstance(option, dict):
        raise UnsupportedError("widths in a dict cannot be traced")
    rows = list(option) if np.iterable(option) and any(map(np.iterable, option)) else [option]
    rows = [list(row) if np.iterable(row) else [row] for row in rows]
    fits = len(rows) in (1, rank) and all(len(row) in (1, 2) for row in rows)
    if not fits:  # to describe a size would need its value
        raise GraphError(f"{option!r} is not a pair for each of {rank} axes")
    return [[row[0], row[-1]] for row in (rows * rank)[:rank]]


def _border(recording: Recording, mode: str, rows: Any, width: Dim, option: Any) -> Any:
    """What goes before the first of `rows`."""
    count = present(recording, width)
    if mode == "linear_ramp":
        return np.linspace(option, rows[0], count, endpoint=False, dtype=rows.dtype)
    if mode == "constant":
        value: Any = Tracer.of(recording, _constant(recording, option, rows.dtype))
    else:
        require(option is None or option >= 0, "stat_length is negative")
        value = _STATISTICS[mode](rows[:option], 0)
    if mode in _STATISTICS and rows.dtype.kind in "iu":
        value = np.round(value)
    return np.broadcast_to(traced(recording, value).astype(rows.dtype), (count, *rows.shape[1:]))

"""NumPy's functions that call one of the user's.

The callback is traced once, into a region, however often NumPy would call it. That is the same
only if it has no effects. A region already refuses a write to a traced array from outside it, and
a trace refuses a change to anything of its caller's. That leaves the objects that the trace made.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.control import cond, scan
from refimpl.frontends.numpy.promotion import new_array, require_shape
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.numpy.views import in_numpy, traced
from refimpl.frontends.shared.shapes import normal_axis
from refimpl.ir.dims import product
from refimpl.ir.op import Check, require

_DATA = int, float, str, slice, range, type(None), type(...), np.generic, np.dtype
_CODE = type, ModuleType, FunctionType, np.ufunc, type(np.sum)


def _parts(thing: Any) -> list[Any]:
    """What can be reached from `thing`. A stand-in for a function or a module holds nothing."""
    kind = type(thing)
    if kind is FunctionType:
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        return [*cells, thing.__defaults__, thing.__kwdefaults__, vars(thing)]
    if kind is partial:
        return [thing.func, thing.args, thing.keywords]
    if kind is BuiltinFunctionType:
        return [thing.__self__]
    if issubclass(kind, dict):
        return [*thing, *thing.values()]
    if issubclass(kind, list | tuple | set):
        return list(thing)
    if issubclass(kind, (Tracer, np.ndarray, *_DATA)) or isinstance(thing, _CODE):
        return []
    raise UnsupportedError(f"its function could change a {thing.__class__.__name__} at each call")


def _reachable(*roots: Any) -> Iterator[Any]:
    pending, seen = list(roots), set()
    while pending:
        yield (thing := pending.pop())
        if id(thing) not in seen:
            seen.add(id(thing))
            pending += _parts(thing)


def _call_without_effects(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = list(_reachable(function, args, kwargs))
    arrays = [(thing, thing.tobytes()) for thing in before if type(thing) is np.ndarray]
    result = function(*args, **kwargs)
    after = list(_reachable(function, args, kwargs))
    is_same = len(before) == len(after) and all(map(operator.is_, before, after))
    if not is_same or any(array.tobytes() != contents for array, contents in arrays):
        raise UnsupportedError("its function changes something at each call")
    return result


@in_numpy(np.apply_along_axis, arrays=0)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    require(isinstance(arr, Tracer), "only the array can be traced, not the other arguments alone")
    recording, axis = arr.recording, normal_axis(axis, arr.ndim)
    lines: Any = np.moveaxis(arr, axis, -1)
    count = product(batch := lines.type.shape[:-1])
    recording.builder.emit_many(Check(1, "<=", count, "there is no row to apply it to"))

    def step(carried: tuple[()], line: Tracer) -> tuple[Any, Tracer]:
        return carried, traced(recording, _call_without_effects(func1d, line, *args, **kwargs))

    rows = Tracer.of(recording, lines.tensor.reshape([count, lines.type.shape[-1]]))
    stacked = scan(step, (), rows)[1].tensor
    result: Any = traced(
        recording, Tracer.of(recording, stacked.reshape(batch + stacked.shape[1:]))
    )
    made = range(len(batch), result.ndim)
    return np.moveaxis(result, made, range(axis, axis + len(made)))


@in_numpy(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    """As in NumPy, a function sees only its own elements, and is not called if it has none."""
    if not x.ndim:
        raise UnsupportedError("it needs an array with an axis to be traced")
    xp = x.__array_namespace__()
    masks = list(condlist) if isinstance(condlist[0], list | np.ndarray) else [condlist]
    masks = [xp.asarray(mask, bool) for mask in masks]
    for mask in masks:
        require_shape(x.recording, mask.type.shape, x.type.shape, "a condition")
    if len(funclist) == len(masks) + 1:
        masks.append(~np.any(np.stack(masks), 0))
    require(len(funclist) == len(masks), "it needs a function for each condition, or one more")

    def evaluated(y: Any, mask: Any, function: Any) -> Any:
        y = y.copy()
        y[mask] = _call_without_effects(function, x[mask], *args, **kw)
        return y

    y: Any = np.zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        if callable(piece):
            y = cond(mask.any(), evaluated, lambda y, *_: y, y, mask, piece)
        else:
            y[mask] = piece
    return new_array(x.recording, y.tensor, x)

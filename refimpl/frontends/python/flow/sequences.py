"""What a `for` can count through: a range, an array's rows, and `zip` and its kin over those."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from refimpl.frontends.numpy.numbers import ANY_INT, Number
from refimpl.frontends.numpy.recording import FROM_DATA, Recording
from refimpl.frontends.numpy.sizes import (
    as_int64,
    bind,
    is_traced_int,
    polynomial_of,
    present,
    require_at_most,
)
from refimpl.frontends.numpy.tracer import Tracer, has_layout
from refimpl.frontends.python.containers import READ_ONLY
from refimpl.frontends.python.flow.stacks import Stack
from refimpl.frontends.shared.assertions import assert_all
from refimpl.ir import dims
from refimpl.ir.dims import Dim
from refimpl.loops.indices import unflatten_index
from refimpl.ops.pointwise import Quot
from refimpl.tensor import Tensor, apply, maximum, where

#: Bounds past this stay in Python, so that their differences fit an int64.
_FAR = 2**61


@dataclass(frozen=True)
class Sequence:
    length: Dim
    item: Callable[[Dim], Any]
    #: Whether an item can be chosen by a counter. That of a list of objects cannot.
    is_countable: bool = True
    #: The Python objects that its items come from.
    sources: tuple[Any, ...] = ()
    #: Makes the object that Python would have had in its place.
    original: Callable[[], Any] = tuple
    #: Whether that object is an iterator, which `reversed` refuses.
    is_iterator: bool = False


def in_python(value: Any) -> Any:
    return value.original() if type(value) is Sequence else value


def sequence_of(recording: Recording, value: Any) -> Sequence | None:
    kind = type(value)
    if kind is Sequence:
        return value
    if kind is range:
        return _range(recording, value.start, value.stop, value.step)
    if kind is Stack:
        length = _as_count(value.length)
        return Sequence(length, lambda at: value[present(recording, at)], sources=(value,))
    if issubclass(kind, Tracer | np.ndarray) and np.ndim(value):
        length = _as_count(value.shape[0])
        return Sequence(length, lambda at: value[present(recording, at)], sources=(value,))
    if kind in (tuple, READ_ONLY[list]):  # any other list may change as it is read
        return Sequence(len(value), value.__getitem__, is_countable=False)
    return None


def _as_count(length: Any) -> Dim:
    dim = polynomial_of(length)
    return bind(length, "size", lambda x: x) if dim is None else dim


def _range(recording: Recording, *bounds: Any) -> Sequence | None:
    are_ints = (
        is_traced_int(x) or (isinstance(x, int | np.integer) and abs(int(x)) < _FAR) for x in bounds
    )
    if not 0 < len(bounds) <= 3 or not all(are_ints):
        return None
    given = [x if is_traced_int(x) else int(x) for x in bounds]
    start, stop, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
    if type(step) is int and step == 0:
        return None
    first, end, stride = map(polynomial_of, (start, stop, step))
    if stride is not None and first is not None and end is not None:
        sign = -1 if dims.never_negative(-stride) else 1
        require_at_most(recording, 1, sign * stride, "the step of a range is 0, or changes sign")
        count = dims.maximum((sign * (end - first + stride) - 1) // (sign * stride), 0)
        return Sequence(
            recording.ranges.simplify(count), lambda at: present(recording, first + stride * at)
        )
    return _range_from_data(recording, first, start, stop, step)


def _range_from_data(recording: Recording, first: Dim | None, *bounds: Any) -> Sequence:
    """Its length is a new size. Its items are sizes too if its start and its step are."""
    start, stop, step = (
        as_int64(x) if is_traced_int(x) else recording.constant(np.int64(x)) for x in bounds
    )
    stride = bounds[2] if type(bounds[2]) is int else None
    distance = stop - start
    if stride is None:
        assert_all(~step.equals(0), "the step of a range is 0", "ValueError")
    if stride == 1:
        length = where(start < stop, distance, 0)
    else:
        ahead = where(step < 0, -distance, distance)
        length = _ceil_quotient(maximum(ahead, 0), abs(step))
    count = bind(Tracer.of(recording, length), "size", lambda x: x)

    def item(at: Dim) -> Any:
        if first is not None and stride is not None:
            return present(recording, first + stride * at)
        return Number(recording, start + step * start.scalar(at), FROM_DATA, ANY_INT - 1)

    return Sequence(count, item)


def _ceil_quotient(x: Tensor, y: Tensor) -> Tensor:
    return apply(Quot(), x + y - 1, y)


def _enumerate(recording: Recording, iterable: Any, start: Any = 0) -> Sequence | None:
    if (inner := sequence_of(recording, iterable)) is None or polynomial_of(start) is None:
        return None
    return replace(inner, item=lambda at: (present(recording, at) + start, inner.item(at)))


def _reversed(recording: Recording, iterable: Any, /) -> Sequence | None:
    if (inner := sequence_of(recording, iterable)) is None or inner.is_iterator:
        return None
    return replace(
        inner, item=lambda at: inner.item(recording.ranges.simplify(inner.length - 1 - at))
    )


def _all_of(recording: Recording, iterables: Iterable[Any]) -> list[Sequence]:
    found = [sequence_of(recording, iterable) for iterable in iterables]
    return [] if any(own is None for own in found) else [own for own in found if own is not None]


def _joined(parts: list[Sequence], length: Dim, item: Callable[[Dim], Any]) -> Sequence:
    is_countable = all(part.is_countable for part in parts)
    return Sequence(length, item, is_countable, tuple(part.sources for part in parts))


def _zip(recording: Recording, *iterables: Any, strict: bool = False) -> Sequence | None:
    if not (parts := _all_of(recording, iterables)):
        return None
    length = reduce(dims.minimum, (part.length for part in parts))
    for part in parts if strict else ():
        require_at_most(recording, part.length, length, "zip's arguments differ in length")
    return _joined(parts, length, lambda at: tuple(part.item(at) for part in parts))


def _product(recording: Recording, *iterables: Any) -> Sequence | None:
    """Only of ranges, since `itertools` reads all of an array before the first step."""
    parts = _all_of(recording, iterables)
    if not parts or any(part.sources for part in parts):
        return None
    lengths = tuple(part.length for part in parts)

    def item(at: Dim) -> Any:
        index = unflatten_index(at, lengths)
        return tuple(part.item(own) for part, own in zip(parts, index, strict=True))

    return _joined(parts, dims.product(lengths), item)


def _ndindex(recording: Recording, *shape: Any) -> Sequence | None:
    sizes = shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape
    return _product(recording, *(_range(recording, size) for size in sizes))


def _ndenumerate(recording: Recording, array: Any) -> Sequence | None:
    if not issubclass(type(array), Tracer) or not (indices := _ndindex(recording, array.shape)):
        return None
    item = indices.item
    return replace(indices, item=lambda at: (item(at), array[item(at)]), sources=(array,))


def elements(recording: Recording, array: Any) -> Sequence | None:
    """Those of `array.flat`."""
    if not has_layout(array) or (pairs := _ndenumerate(recording, array)) is None:
        return None
    return replace(
        pairs, item=lambda at: pairs.item(at)[1], original=lambda: array.flat, is_iterator=True
    )


#: For each of these callables, what gives its result as a sequence, or None.
MAKERS: dict[int, Callable[..., Sequence | None]] = {
    id(range): _range,
    id(enumerate): _enumerate,
    id(reversed): _reversed,
    id(zip): _zip,
    id(itertools.product): _product,
    id(np.ndindex): _ndindex,
    id(np.ndenumerate): _ndenumerate,
}

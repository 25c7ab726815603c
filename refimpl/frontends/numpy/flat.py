"""The helpers that NumPy spells as indexing: `x.flat`, `np.r_` and `np.c_`."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.complex_tracer import common_dtype
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import LONG_LOOP, MAX_UNROLLED, Namespace, Tracer


class FlatIterator:
    """`x.flat`: the elements in row-major order, whatever the array's layout."""

    def __init__(self, array: Any) -> None:
        self._array, self._position = array, 0

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return np.flatiter

    def _flattened(self, key: Any) -> Any:
        """What else is a key differs between NumPy's releases."""
        is_array = isinstance(key, np.ndarray) and key.ndim and (key.dtype != bool or key.ndim == 1)
        is_list = isinstance(key, list) and all(item.__class__ is int for item in key)
        if not (
            is_array or is_list or key.__class__ in (int, slice) or isinstance(key, np.integer)
        ):
            self._refuse()
        self._position = 0  # as in NumPy
        return self._array.flatten()

    def __getitem__(self, key: Any) -> Any:
        chosen = self._flattened(key)[key]
        return chosen if chosen.is_scalar else chosen.copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        """NumPy repeats the values in turn. Where one axis broadcasts, that comes to the same."""
        elements = self._flattened(key)
        if np.ndim(value) > 1 and np.shape(value) != np.shape(elements[key]):
            value = np.ravel(value)
        elements[key] = value
        self._array[...] = elements.reshape(self._array.shape)

    def __len__(self) -> int:
        return int(self._array.size)

    def __iter__(self) -> FlatIterator:
        return self

    def __next__(self) -> Any:
        if self._position >= len(self):
            raise StopIteration
        if self._array.recording.has_python and self._position >= MAX_UNROLLED:
            self._array.recording.refuse(LONG_LOOP)
        self._position += 1
        return self._array.flatten()[self._position - 1]

    def copy(self) -> Any:
        return self._array.flatten()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        recording: Recording = self._array.recording
        recording.refuse("this use of .flat cannot be traced", "Use .ravel()")

    __array__ = __eq__ = __ne__ = __repr__ = __getattr__ = _refuse
    __reversed__ = None  # as in NumPy. Otherwise Python would go by its length and its items


def _assign_flat(array: Tracer, value: Any) -> None:
    FlatIterator(array)[:] = value


Tracer.flat = property(FlatIterator, _assign_flat)  # type: ignore[attr-defined]


class Concatenator:
    """The stand-in for `np.r_` or `np.c_`."""

    def __init__(self, recording: Recording, original: Any) -> None:
        self._recording, self._original = recording, original

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if not any(map(_is_traced, items)):
            return self._original[key]
        xp, is_columns = Namespace(self._recording), self._original is np.c_
        if any(isinstance(item, str) for item in items):
            self._recording.refuse("a directive of np.r_ or np.c_ cannot be traced")
        items = tuple(self._range(item) if type(item) is slice else item for item in items)
        dtype = common_dtype(*items)
        pieces = [np.atleast_1d(xp.asarray(item, dtype)) for item in items]
        if is_columns:
            pieces = [piece[:, None] if piece.ndim == 1 else piece for piece in pieces]
        return np.concatenate(pieces, -1 if is_columns else 0)

    def _range(self, item: slice) -> Any:
        if not _is_traced(item):
            return np.r_[item]
        if isinstance(item.step, complex):
            raise UnsupportedError("a complex step between traced bounds cannot be traced")
        start, step = 0 if item.start is None else item.start, 1 if item.step is None else item.step
        return Namespace(self._recording).arange(start, item.stop, step)


def _is_traced(item: Any) -> bool:
    if type(item) is slice:
        item = [item.start, item.stop, item.step]
    return (
        any(map(_is_traced, item)) if isinstance(item, list | tuple) else isinstance(item, Tracer)
    )

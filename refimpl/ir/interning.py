"""One copy of each large array that never changes, however many graphs and programs hold it."""

import zlib
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

#: A smaller array takes less memory than its entries here would.
_LEAST_BYTES = 1024

_by_contents: WeakValueDictionary[tuple[Any, ...], NDArray[Any]] = WeakValueDictionary()
_by_identity: WeakValueDictionary[int, NDArray[Any]] = WeakValueDictionary()


def intern(array: NDArray[Any]) -> NDArray[Any]:
    """A live array with the same bits, or else `array`, which becomes read-only.

    It must be contiguous, and nobody else may hold its memory.
    """
    array.flags.writeable = False
    if array.nbytes < _LEAST_BYTES:
        return array
    key = array.dtype, array.shape, zlib.crc32(_bytes(array).data)
    earlier = _by_contents.get(key)
    if earlier is not None and np.array_equal(_bytes(earlier), _bytes(array)):
        return earlier
    _by_contents[key] = _by_identity[id(array)] = array
    return array


def is_interned(array: NDArray[Any]) -> bool:
    """Whether `array` is a contiguous view of the whole of an array that `intern` gave."""
    owner = _by_identity.get(id(array.base))
    is_whole = owner is not None and (owner.dtype, owner.size) == (array.dtype, array.size)
    return is_whole and array.flags.c_contiguous


def _bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)

"""The calls that `jit` leaves to NumPy by choice, though a graph could do them.

It has that choice only outside compiled loops and branches, and without `strict=True`.
"""

from refimpl.composites.fourier import is_awkward
from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sizes import present
from refimpl.ir.dims import Dim, symbols_in
from refimpl.ir.types import TensorType

#: From these sizes, NumPy's SIMD quicksort gains more than the break in a program costs.
_LARGE_ARRAY, _LONG_ROW = 1 << 14, 16
#: From this length, a copy of each run beats a gather of its elements.
_LONG_RUN = 16
_LARGE_BLOCK = 1 << 18
_LARGE_BATCH, _MANY_ROWS = 1 << 15, 16


def prefer_numpy(recording: Recording, cause: str) -> None:
    if _has_choice(recording):
        raise UnsupportedError(cause)


def prefer_numpy_for_sort(recording: Recording, x: TensorType, axis: int) -> None:
    """For a sort that moves only values, and need not be stable."""
    if (
        _has_choice(recording)
        and x.dtype.itemsize >= 4
        and _reaches(recording, x.size, _LARGE_ARRAY)
        and _reaches(recording, x.shape[axis], _LONG_ROW)
    ):
        prefer_numpy(recording, "NumPy sorts so many values faster")


def prefer_numpy_for_edit(recording: Recording, x: TensorType, positions: TensorType) -> None:
    """For a deletion or an insertion at several positions along the last axis."""
    if (
        _has_choice(recording)
        and _reaches(recording, x.size, _LARGE_ARRAY)
        and _reaches(recording, x.shape[-1] - _LONG_RUN * positions.size, 0)
    ):
        prefer_numpy(recording, "NumPy copies the long runs between so few positions faster")


def prefer_numpy_for_block(recording: Recording, size: Dim) -> None:
    """For nested concatenations, each level of which would copy all `size` elements."""
    if _has_choice(recording) and _reaches(recording, size, _LARGE_BLOCK):
        prefer_numpy(recording, "NumPy copies each of so many elements only once")


def prefer_numpy_for_fft(recording: Recording, x: TensorType, axis: int, length: int) -> None:
    """For complex transforms of this length. NumPy does a few at a time, in lanes and in cache."""
    if (
        _has_choice(recording)
        and is_awkward(length, is_last_axis=axis == x.rank - 1)
        and _reaches(recording, x.size, _LARGE_BATCH)
        and _reaches(recording, x.size - _MANY_ROWS * x.shape[axis], 0)
    ):
        prefer_numpy(recording, "NumPy does many transforms of this length faster")


def _has_choice(recording: Recording) -> bool:
    return recording.has_python and not recording.is_strict and not recording.builder.depth


def _reaches(recording: Recording, size: Dim, least: int) -> bool:
    """Whether it does in this call, which a check then guards. A size from data is not known."""
    is_known = recording.sizes.keys() >= set(symbols_in(size))
    return is_known and bool(present(recording, size) >= least)

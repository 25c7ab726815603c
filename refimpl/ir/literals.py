"""Arrays as the text form and the saved format hold them: as words, or as raw bits."""

from collections.abc import Sequence

import numpy as np

from refimpl.errors import GraphError
from refimpl.float_mode import default_float_mode
from refimpl.ir.op import require
from refimpl.ir.types import Array, DType, TensorType, is_bfloat16, is_narrow

_MAX_LISTED_ELEMENTS = 64


def to_words(array: Array) -> list[str] | None:
    """The elements in decimal, if they are few and reading them back gives the same bits.

    It does not for a NaN with a sign or a payload, or for the rare float32 whose shortest decimal
    rounds the wrong way when it passes through a float64.
    """
    if array.size > _MAX_LISTED_ELEMENTS:
        return None
    with default_float_mode():
        words = [str(element).lower() for element in array.flat]
        if array.dtype.kind in "biu":
            return words
        read_back = from_numbers(list(map(float, words)), array.dtype)
    return words if read_back.tobytes() == array.tobytes() else None


def from_numbers(numbers: Sequence[float], dtype: DType) -> Array:
    try:
        with np.errstate(all="ignore"), default_float_mode():
            return np.array(numbers).astype(dtype) if is_narrow(dtype) else np.array(numbers, dtype)
    except OverflowError as error:
        raise GraphError(f"bad array: {error}") from None


def portable_dtype(dtype: DType) -> DType:
    """How files hold `dtype`: little-endian, and as unsigned bits if NumPy alone lacks it."""
    kind = "u" if is_bfloat16(dtype) or is_narrow(dtype) else dtype.kind
    return np.dtype(f"<{kind}{dtype.itemsize}")


def to_portable(array: Array) -> Array:
    portable = portable_dtype(array.dtype)
    return array.view(portable.newbyteorder("=")).astype(portable, order="C", copy=False)


def from_portable(array: Array, dtype: DType) -> Array:
    if dtype.kind == "b":  # any byte but 0 and 1 would be a bool that is neither true nor false
        return array.view(np.uint8).astype(dtype)
    return array.astype(array.dtype.newbyteorder("="), copy=False).view(dtype)


def from_bytes(data: bytes, dtype: DType) -> Array:
    require(len(data) % dtype.itemsize == 0, f"{len(data)} bytes are not whole {dtype} elements")
    return from_portable(np.frombuffer(data, portable_dtype(dtype)), dtype)


def shaped(elements: Array, tensor_type: TensorType) -> Array:
    """A read-only view of `elements` with the shape of `tensor_type`."""
    if elements.size != tensor_type.size:
        raise GraphError(f"{tensor_type} has {tensor_type.size} elements, not {elements.size}")
    try:
        array = elements.reshape(tensor_type.shape_at({}))
    except ValueError:  # it is empty, and NumPy cannot count the strides of its other axes
        raise GraphError(f"{tensor_type} is too large") from None
    array.flags.writeable = False
    return array

"""Element types and tensor types."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from refimpl.errors import GraphError, UnsupportedError
from refimpl.ir.dims import Dim, Expr, Symbol, product, substitute, symbol

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[Dim, ...]
Sizes: TypeAlias = Mapping[Symbol, int]

MAX_RANK = 32

BOOL, INT64 = np.dtype("bool"), np.dtype("int64")
FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")

DTYPES: Mapping[str, DType] = {
    "bool": BOOL,
    **{f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
}
DTYPE_NAMES: Mapping[DType, str] = {dtype: name for name, dtype in DTYPES.items()}

# Families of dtypes, as strings of NumPy's kind codes.
FLOATS, INTEGERS, NUMBERS, BITS, EVERY_KIND = "f", "iu", "iuf", "biu", "biuf"


def as_dtype(dtype: DTypeLike | None) -> DType:
    """The supported dtype that `dtype` names, in the machine's byte order."""
    try:
        native = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise GraphError(f"{dtype!r} is not a dtype") from None
    if native not in DTYPE_NAMES:
        raise UnsupportedError(
            f"dtype {native} is not supported (bool, integers and float16/32/64 are)"
        )
    return DTYPES[DTYPE_NAMES[native]]


def accumulator_dtype(dtype: DType) -> DType:
    """The narrowest dtype in which the numeric contract lets a sum of `dtype` accumulate."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def as_dim(size: Any) -> Dim:
    if isinstance(size, Expr):
        return size
    if isinstance(size, str):
        return symbol(size)
    if not hasattr(size, "__index__") or not 0 <= operator.index(size) < 2**63:
        raise GraphError(f"a size must be a name or an integer from 0 to 2**63, not {size!r}")
    return operator.index(size)


@dataclass(frozen=True, init=False)
class TensorType:
    """A dtype and a shape. A string in the shape names a size that may differ between calls."""

    dtype: DType
    shape: Shape

    def __init__(self, dtype: DTypeLike, shape: Iterable[Dim | str]) -> None:
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise GraphError(f"a shape is a tuple of sizes, such as ({shape!r},), not {shape!r}")
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "shape", tuple(map(as_dim, shape)))
        if self.rank > MAX_RANK:
            raise GraphError(f"rank {self.rank} is past the limit of {MAX_RANK}")

    def __repr__(self) -> str:
        return f"{DTYPE_NAMES[self.dtype]}[{', '.join(map(str, self.shape))}]"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        """The shape once every symbol has a value."""
        return tuple(substitute(dim, sizes) for dim in self.shape)


def type_of(array: Array) -> TensorType:
    return TensorType(array.dtype, array.shape)


def read_only_copy(array: Any) -> Array:
    """A private, contiguous copy of `array` that nobody can change."""
    array = np.asarray(array)
    copy = np.array(array, dtype=as_dtype(array.dtype), order="C")
    copy.flags.writeable = False
    return copy

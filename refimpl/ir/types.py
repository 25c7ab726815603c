"""Element types and tensor types."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from refimpl.errors import GraphError, UnsupportedError, needs_extra
from refimpl.ir.dims import Dim, Expr, Symbol, product, substitute, symbol
from refimpl.ir.interning import intern, is_interned
from refimpl.locks import cached_property

# Not `NDArray`, which from NumPy 2.5 on hides its class from the parser of ops' attributes.
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[Dim, ...]
Sizes: TypeAlias = Mapping[Symbol, int]

MAX_RANK = 32

BOOL, INT64, UINT8 = np.dtype("bool"), np.dtype("int64"), np.dtype("uint8")
FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")

#: The dtypes that NumPy has itself, by their names in the text form.
DTYPES: Mapping[str, DType] = {
    "bool": BOOL,
    **{f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
}
DTYPE_NAMES: Mapping[DType, str] = {dtype: name for name, dtype in DTYPES.items()}
#: The names of the dtypes that can be computed with.
TEXT_NAMES = (*DTYPES, "bf16")
#: Narrow dtypes, which have the same names in `ml_dtypes` and in the text form. An element takes a
#: byte. They can be moved, bitcast and converted, but not computed with.
NARROW_FLOATS = (
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    "float4_e2m1fn",
)
NARROW_INTEGERS = ("int4", "uint4", "int2", "uint2")
NARROW_NAMES = (*NARROW_FLOATS, *NARROW_INTEGERS)

# Families of dtypes, as strings of NumPy's kind codes.
FLOATS, INTEGERS, NUMBERS, BITS, EVERY_KIND = "f", "iu", "iuf", "biu", "biuf"
NARROW = "n"


def _ml_dtypes(wanted: str) -> Any:
    """The package of the dtypes that NumPy lacks, which is imported when one is asked for."""
    with needs_extra("bfloat16", wanted):
        import ml_dtypes
    return ml_dtypes


def _extra_dtype(name: str) -> DType:
    dtype: DType = np.dtype(getattr(_ml_dtypes(name), name))
    return dtype


def bfloat16() -> DType:
    return _extra_dtype("bfloat16")


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_narrow(dtype: DType) -> bool:
    return dtype.type.__name__ in NARROW_NAMES


def is_narrow_float(dtype: DType) -> bool:
    return dtype.type.__name__ in NARROW_FLOATS


def kind_of(dtype: DType) -> str:
    """NumPy's kind code, or NARROW. `dtype.kind` is unreliable for dtypes that NumPy lacks."""
    return "f" if is_bfloat16(dtype) else NARROW if is_narrow(dtype) else dtype.kind


def is_float(dtype: DType) -> bool:
    return kind_of(dtype) == "f"


def float_info(dtype: DType) -> Any:
    """`np.finfo`, for bfloat16 and the narrow floats too."""
    return (np if dtype in DTYPE_NAMES else _ml_dtypes(dtype.name)).finfo(dtype)


def integer_info(dtype: DType) -> Any:
    """`np.iinfo`, for the narrow integers too."""
    return (np if dtype in DTYPE_NAMES else _ml_dtypes(dtype.name)).iinfo(dtype)


def dtype_named(name: str) -> DType | None:
    """The dtype that has this name in the text form, if one has."""
    if name in NARROW_NAMES:
        return _extra_dtype(name)
    return bfloat16() if name == "bf16" else DTYPES.get(name)


def name_of(dtype: DType) -> str:
    """The name of a supported dtype in the text form."""
    return "bf16" if is_bfloat16(dtype) else dtype.name if is_narrow(dtype) else DTYPE_NAMES[dtype]


def as_dtype(dtype: DTypeLike | None) -> DType:
    """The supported dtype that `dtype` names, in the machine's byte order."""
    if isinstance(dtype, np.dtype) and dtype in DTYPE_NAMES:  # by far the commonest case
        return DTYPES[DTYPE_NAMES[dtype]]
    if isinstance(dtype, str) and dtype in ("bfloat16", *NARROW_NAMES):
        return _extra_dtype(dtype)
    try:
        native = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise GraphError(f"{dtype!r} is not a dtype as NumPy names them, like 'float32'") from None
    if native in DTYPE_NAMES:
        return DTYPES[DTYPE_NAMES[native]]
    if is_bfloat16(native) or is_narrow(native):
        return _extra_dtype(native.type.__name__)
    raise UnsupportedError(
        f"dtype {native} is not supported (bool, integers, bfloat16 and float16/32/64 are, "
        "and for storage, float8, float4 and integers of 4 and 2 bits)"
    )


def is_half(dtype: DType) -> bool:
    """Whether `dtype` is one of the two 16-bit floats, whose every value a float32 holds."""
    return dtype.itemsize == 2 and is_float(dtype)


def accumulator_dtype(dtype: DType) -> DType:
    """The narrowest dtype in which the numeric contract lets a sum of `dtype` accumulate."""
    return FLOAT32 if is_half(dtype) else dtype


def as_dim(size: Any) -> Dim:
    if (type(size) is int and 0 <= size < 2**63) or isinstance(size, Expr):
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
        return f"{name_of(self.dtype)}[{', '.join(map(str, self.shape))}]"

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorType, (self.dtype, self.shape)  # an unpickled dtype is not NumPy's own object

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Dim:
        return product(self.shape)

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        """The shape once every symbol has a value."""
        return tuple(substitute(dim, sizes) for dim in self.shape)


def type_of(array: Array) -> TensorType:
    return TensorType(array.dtype, array.shape)


def read_only_copy(array: Any) -> Array:
    """A contiguous copy of `array` that nobody can change. Equal copies share their memory."""
    array = np.asarray(array)
    if is_interned(array):
        return array
    copy = np.array(array, dtype=as_dtype(array.dtype), order="C")
    return intern(copy).view()  # the debug printer tells constants apart by identity


def read_only_view(array: Array) -> Array:
    """`array`, for code that must not change it."""
    view = array.view()
    view.flags.writeable = False
    return view

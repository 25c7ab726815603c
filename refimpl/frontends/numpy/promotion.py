"""From the user's operands to tensors, by NumPy 2's rules for dtypes. NumPy itself picks them."""

from typing import Any

import numpy as np

from refimpl.composites.narrow import convert
from refimpl.errors import TraceError
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.recording import NeedsValueError, Recording
from refimpl.frontends.numpy.sizes import Size
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.shared.shapes import concatenate
from refimpl.ir.op import Check
from refimpl.ir.types import FLOAT64, INT64, DType, as_dtype, is_float
from refimpl.tensor import Tensor

#: What Python puts in a class that overrides nothing.
_CLASS_BOOKKEEPING = {
    *vars(type("Empty", (), {})),
    *("__annotations__", "__firstlineno__", "__slots__", "__slotnames__", "__static_attributes__"),
}


def has_own_meaning(array: Any) -> bool:
    """Whether NumPy's functions, or its own methods, may do to `array` what they do not do to
    `np.asarray(array)`: a masked array, a matrix, a DataFrame, a quantity with units."""
    kind = type(array)
    if issubclass(kind, np.ndarray):
        subclasses = (base for base in kind.__mro__ if base not in np.memmap.__mro__)
        names = {name for base in subclasses for name in vars(base)} - _CLASS_BOOKKEEPING
        return any(name.startswith("__") or hasattr(np.ndarray, name) for name in names)
    if issubclass(kind, Tracer | np.generic) or kind.__module__.split(".")[0] == "cupy":
        return False
    return hasattr(kind, "__array_ufunc__") or hasattr(kind, "__array_function__")


def require_plain(operand: Any) -> None:
    if has_own_meaning(operand):
        raise TraceError(
            f"a {type(operand).__name__} cannot be traced, as it gives operations its own "
            "meaning. Use np.asarray(...) for its elements alone"
        )


def is_weak(operand: Any) -> bool:
    """Whether `operand` is a Python int or float, which has no dtype of its own."""
    is_python = isinstance(operand, Number) or type(operand) in (int, float)
    return is_python and not isinstance(operand, bool)


def dtype_of(operand: Any) -> DType:
    if isinstance(operand, Tracer):
        return operand.type.dtype
    if _holds_tracers(operand):
        return np.result_type(*map(dtype_of, operand))
    require_plain(operand)
    return as_dtype(np.asarray(operand).dtype)


def result_dtype(*operands: Any) -> DType:
    stand_ins = (it.__class__(0) if is_weak(it) else dtype_of(it) for it in operands)
    return as_dtype(np.result_type(*stand_ins))


def to_tensor(recording: Recording, operand: Any, dtype: DType | None = None) -> Tensor:
    """A tracer, an array, a number or nested lists of them, cast to `dtype` if that is given."""
    dtype = dtype or dtype_of(operand)
    if isinstance(operand, Tracer):
        if operand.recording is not recording:
            raise TraceError("this traced array belongs to another trace")
        if isinstance(operand, Number) and operand.type.dtype == INT64:
            if dtype.kind in "iu" and dtype != INT64:
                _require_in_range(operand, dtype)
            if is_float(dtype):  # Python's ints reach any float by way of a double
                return operand.tensor.astype(FLOAT64).astype(dtype)
        return convert(operand.tensor, dtype)
    if _holds_tracers(operand):
        items = [to_tensor(recording, item, dtype) for item in operand]
        return concatenate([item.reshape((1, *item.shape)) for item in items], 0)
    require_plain(operand)
    if is_weak(operand):
        with np.errstate(over="ignore"):
            return recording.constant(np.array(operand, dtype))
    return convert(recording.constant(operand), dtype)


def _require_in_range(number: Number, dtype: DType) -> None:
    """NumPy raises for a Python int that does not fit, where a cast would wrap."""
    recording, limits = number.recording, np.iinfo(dtype)
    if isinstance(number, Size):
        for low, high in (limits.min, number.dim), (number.dim, min(limits.max, 2**62)):
            recording.builder.emit_many(Check(low, "<=", high, f"a size does not fit in {dtype}"))
    elif recording.sizes or any(isinstance(it, str) for it in number.unknowns):
        message = f"the range of {number!r} is needed to use it as {dtype}"
        raise NeedsValueError(f"{message}. Pass a NumPy scalar", number.unknowns)


def promoted(recording: Recording, *operands: Any) -> list[Tensor]:
    dtype = result_dtype(*operands)
    return [to_tensor(recording, operand, dtype) for operand in operands]


def store(destination: Any, value: Tensor, casting: Any = "same_kind") -> Any:
    """Write `value` over all of `destination`, as `out=` does."""
    if not isinstance(destination, Tracer):
        raise TraceError(
            "a traced value cannot be written into a real array. Pass that array as an argument, "
            "or make it with xp.zeros, where xp = t.__array_namespace__()"
        )
    if destination.is_scalar:
        raise TraceError("a scalar cannot be written to")
    require_cast(value.dtype, destination.dtype, casting)
    cast = value.astype(destination.dtype)
    destination.view_of_memory.write(cast.broadcast_to(destination.type.shape))
    return destination


def require_cast(source: DType, destination: DType, casting: Any) -> None:
    if not np.can_cast(source, destination, casting):
        raise TraceError(f"{source} cannot be written into {destination} ({casting})")


def deliver(recording: Recording, result: Tensor, out: Any, *made_from: Any) -> Any:
    """`result` as a new array, or written to `out`."""
    out = out[0] if isinstance(out, tuple) else out
    return Tracer.of(recording, result, *made_from) if out is None else store(out, result)


def _holds_tracers(operand: Any) -> bool:
    is_list = isinstance(operand, list | tuple)
    return is_list and any(isinstance(item, Tracer) or _holds_tracers(item) for item in operand)

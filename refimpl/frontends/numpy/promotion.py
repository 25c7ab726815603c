"""From the user's operands to tensors, by NumPy 2's rules for dtypes. NumPy itself picks them."""

from typing import Any

import numpy as np

from refimpl.composites.narrow import convert
from refimpl.errors import TraceError, UnsupportedError
from refimpl.frontends.numpy.memory import Storage, View, has_one_order
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sizes import Size
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.shared.assertions import assert_all
from refimpl.frontends.shared.shapes import concatenate
from refimpl.ir.op import Check, require
from refimpl.ir.types import FLOAT64, DType, Shape, as_dtype, is_float
from refimpl.ops.pointwise import Trunc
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


def native_dtype(dtype: Any) -> DType:
    """The dtype that an argument names. A graph has only the machine's byte order."""
    native = as_dtype(dtype)
    if not np.dtype(dtype).isnative:
        raise UnsupportedError(f"{np.dtype(dtype)} cannot be traced: its byte order is not native")
    return native


def result_dtype(*operands: Any) -> DType:
    stand_ins = (
        operand.__class__(0) if is_weak(operand) else dtype_of(operand) for operand in operands
    )
    return as_dtype(np.result_type(*stand_ins))


def to_tensor(recording: Recording, operand: Any, dtype: DType | None = None) -> Tensor:
    """A tracer, an array, a number or nested lists of them, cast to `dtype` if that is given."""
    dtype = dtype or dtype_of(operand)
    if isinstance(operand, Tracer):
        if operand.recording is not recording:
            raise TraceError("this traced array belongs to another trace")
        if isinstance(operand, Number) and dtype.kind in "iu":
            _require_in_range(operand, dtype)
        elif isinstance(operand, Number) and is_float(dtype):  # an int too goes by way of a double
            return convert(operand.tensor.astype(FLOAT64), dtype)
        return convert(operand.tensor, dtype)
    if _holds_tracers(operand):
        items = [to_element(recording, item, dtype) for item in operand]
        return concatenate([item.reshape((1, *item.shape)) for item in items], 0)
    require_plain(operand)
    if is_weak(operand) or (isinstance(operand, list | tuple) and dtype.kind in "iu"):
        with np.errstate(over="ignore"):
            return recording.constant(np.array(operand, dtype))
    return convert(recording.constant(operand), dtype)


def to_element(recording: Recording, operand: Any, dtype: DType) -> Tensor:
    """As `to_tensor`, for what is assigned. There, a NumPy scalar must fit a signed integer."""
    if isinstance(operand, np.generic) and dtype.kind == "i":
        if not isinstance(operand, Tracer):
            return to_tensor(recording, [operand], dtype).reshape(())
        _assert_fits(to_tensor(recording, operand), dtype)
    elif isinstance(operand, np.floating) and dtype.kind == "u" and recording.has_python:
        _assert_fits(to_tensor(recording, operand), dtype)  # or only NumPy knows what it gives
    return to_tensor(recording, operand, dtype)


def _require_in_range(number: Number, dtype: DType) -> None:
    """NumPy raises for a Python number that does not fit, where a cast would wrap."""
    recording, limits = number.recording, np.iinfo(dtype)
    if np.can_cast(number.type.dtype, dtype):
        return
    if isinstance(number, Size):
        for low, high in (limits.min, number.dim), (number.dim, min(limits.max, 2**62)):
            recording.builder.emit_many(Check(low, "<=", high, f"a size does not fit in {dtype}"))
    else:
        _assert_fits(number.tensor, dtype)


def _assert_fits(x: Tensor, dtype: DType) -> None:
    """Stops the run unless the integer `dtype` holds the whole part of `x`."""
    if np.can_cast(x.dtype, dtype):
        return
    limits = np.iinfo(dtype)
    if x.dtype.kind in "iu":
        own = np.iinfo(x.dtype)
        fits = (x >= max(limits.min, own.min)) & (x <= min(limits.max, own.max))
    else:
        whole = convert(x, FLOAT64).then(Trunc())
        fits = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
    assert_all(fits, f"a number does not fit in {dtype}", "ValueError")


def require_all(truths: Any, message: str, error: str = "ValueError") -> None:
    """Where NumPy raises for some data: now if it is known, and otherwise in the run."""
    if isinstance(truths, Tracer):
        assert_all(truths.tensor, message, error)
    else:
        require(np.all(truths), message)


def promoted(recording: Recording, *operands: Any) -> list[Tensor]:
    dtype = result_dtype(*operands)
    return [to_tensor(recording, operand, dtype) for operand in operands]


def store(destination: Any, value: Tensor, casting: Any = "same_kind") -> Any:
    """Write `value` over all of `destination`, as `out=` does."""
    require_array(destination)
    require_cast(value.dtype, destination.dtype, casting)
    cast = value.astype(destination.dtype)
    destination.view_of_memory.write(cast.broadcast_to(destination.type.shape))
    return destination


def require_array(destination: Any) -> None:
    if isinstance(destination, np.generic | Number | complex):
        raise TraceError("a scalar cannot be written to")
    if not isinstance(destination, Tracer):
        raise TraceError(
            "a traced value cannot be written into a real array. Pass that array as an argument, "
            "or make it with xp.zeros, where xp = t.__array_namespace__()"
        )


def require_shape(recording: Recording, shape: Shape, wanted: Shape, what: str) -> None:
    """For where NumPy does not broadcast."""
    message = f"{what} must have the shape {list(wanted)}, not {list(shape)}"
    require(len(shape) == len(wanted), message)
    for size, wanted_size in zip(shape, wanted, strict=True):
        recording.builder.emit_many(Check(size, "==", wanted_size, message))


def require_cast(source: DType, destination: DType, casting: Any) -> None:
    if not np.can_cast(source, destination, casting):
        raise TraceError(f"{source} cannot be written into {destination} ({casting})")


def deliver(recording: Recording, result: Tensor, out: Any, *made_from: Any) -> Any:
    """`result` as a new array, or written to `out`."""
    out = out[0] if isinstance(out, tuple) else out
    if out is None:
        return new_array(recording, result, *made_from)
    require_array(out)
    require_shape(recording, out.type.shape, result.shape, "`out`")
    return store(out, result)


def new_array(recording: Recording, contents: Tensor, *made_from: Any) -> Tracer:
    """A new array, or a scalar if its rank is 0. NumPy lays it out like its operands."""
    row_major = has_one_order(contents.shape) or all(map(in_row_major_order, made_from))
    return Tracer(recording, View(Storage(contents, row_major)), is_scalar=not contents.rank)


def in_any_order(recording: Recording, contents: Tensor) -> Tracer:
    """As `new_array`, where NumPy's layout follows from its order of work."""
    storage = Storage(contents, row_major=has_one_order(contents.shape))
    return Tracer(recording, View(storage), is_scalar=not contents.rank)


def in_row_major_order(operand: Any) -> bool:
    if isinstance(operand, Tracer):
        return operand.parts[0].view_of_memory.in_row_major_order
    if isinstance(operand, np.ndarray):
        return operand.flags.c_contiguous or has_one_order(operand.shape)
    return True


def _holds_tracers(operand: Any) -> bool:
    is_list = isinstance(operand, list | tuple)
    return is_list and any(isinstance(item, Tracer) or _holds_tracers(item) for item in operand)

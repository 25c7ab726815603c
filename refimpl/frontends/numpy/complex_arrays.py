"""Moving, adding up and making complex arrays, by the same functions on their parts."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy.complex_numbers import python_number
from refimpl.frontends.numpy.complex_tracer import (
    Complex,
    PartView,
    as_complex,
    common_dtype,
    copied,
    part_dtype,
    strong_dtype,
    to_pair,
)
from refimpl.frontends.numpy.complex_ufuncs import write
from refimpl.frontends.numpy.promotion import require_array
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import (
    COMPLEX_FUNCTIONS,
    FUNCTIONS,
    Namespace,
    Tracer,
    checked_call,
    is_complex,
)
from refimpl.frontends.numpy.views import in_numpy, traced
from refimpl.ir.op import require

Rule = Callable[..., Any]

#: Options that bring numbers of their own, which would be applied to both parts.
_NOT_LINEAR = {"out", "initial", "prepend", "append", "constant_values", "end_values", "x"}


def implements_complex(*functions: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        COMPLEX_FUNCTIONS.update(dict.fromkeys(functions, rule))
        return rule

    return register


def named(names: str) -> list[Any]:
    return [operator.attrgetter(name)(np) for name in names.split()]


def real_rule(function: Any, recording: Recording, /, *args: Any, **kwargs: Any) -> Any:
    return checked_call(FUNCTIONS[function], recording, *args, **kwargs)


def _zipped(real: Any, imag: Any, *operands: Complex) -> Any:
    """The complex results with these parts. A function may give back its very operand."""
    if isinstance(real, list | tuple):
        return type(real)(_zipped(*pair, *operands) for pair in zip(real, imag, strict=True))
    same = [z for z in operands if z.parts[0] is real]
    return same[0] if same else Complex(real, imag)


def require_linear(args: tuple[Any, ...], kwargs: dict[str, Any], most: int) -> None:
    given = {name for name, option in kwargs.items() if option is not None}
    if len(args) > most or given & _NOT_LINEAR or is_complex((args, list(kwargs.values()))):
        raise UnsupportedError("these options cannot be traced for complex numbers")


# ---- Functions that treat both parts alike


def _partwise(
    function: Any, most: int, recording: Recording, a: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`most` is how many options may go by position, before one that is not linear."""
    z = as_complex(recording, a, kwargs.pop("dtype", None))
    require_linear(args, kwargs, most)
    return _zipped(*(real_rule(function, recording, x, *args, **kwargs) for x in z.parts), z)


_MOVEMENTS = """
    reshape ravel ndarray.flatten ndarray.copy copy expand_dims squeeze atleast_1d atleast_2d
    atleast_3d transpose swapaxes matrix_transpose linalg.matrix_transpose moveaxis broadcast_to
    flip flipud fliplr array_split split vsplit hsplit dsplit unstack rot90 diagonal diag diagflat
    linalg.diagonal lib.stride_tricks.sliding_window_view tile repeat roll tril triu
    take_along_axis fft.fftshift fft.ifftshift
"""
for _most, _names in [
    (4, _MOVEMENTS),
    (3, "trace linalg.trace"),
    (2, "take diff"),
    (1, "sum mean cumsum cumulative_sum round around"),
    (0, "trapezoid"),
]:
    COMPLEX_FUNCTIONS |= {it: partial(_partwise, it, _most) for it in named(_names)}
COMPLEX_FUNCTIONS[operator.getitem] = partial(_partwise, operator.getitem, 1)


@implements_complex(np.pad)
def pad(recording: Recording, array: Any, pad_width: Any, mode: Any = "constant") -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise UnsupportedError("this mode cannot be traced for complex numbers")
    return _partwise(np.pad, 2, recording, array, pad_width, mode)


def _joined(function: Any, recording: Recording, arrays: Any, /, *args: Any, **kwargs: Any) -> Any:
    require_linear(args, kwargs, 1)
    arrays = list(arrays)
    dtype = np.result_type(*map(strong_dtype, arrays))
    parts = zip(*(as_complex(recording, array, dtype).parts for array in arrays), strict=True)
    return Complex(*(real_rule(function, recording, it, *args, **kwargs) for it in parts))


for _function in named("concatenate stack vstack hstack dstack column_stack"):
    COMPLEX_FUNCTIONS[_function] = partial(_joined, _function)
COMPLEX_FUNCTIONS[np.append] = lambda recording, arr, values, axis=None: _joined(
    np.concatenate, recording, [arr, values], axis
)


@implements_complex(np.where)
def where(recording: Recording, condition: Any, *arms: Any) -> Any:
    condition = np.not_equal(condition, 0) if is_complex(condition) else condition
    if not is_complex(arms):
        return real_rule(np.where, recording, condition, *arms)
    parts = zip(
        *(as_complex(recording, arm, common_dtype(*arms)).parts for arm in arms), strict=True
    )
    return Complex(*(real_rule(np.where, recording, condition, *it) for it in parts))


@implements_complex(operator.setitem)
def set_item(recording: Recording, a: Any, key: Any, value: Any) -> None:
    require_array(a)
    new = copied(recording, value, a.dtype)  # or writing one part might change the other's value
    if isinstance(value, list | tuple) and new.ndim > np.ndim(a[key]):
        raise UnsupportedError("the lists are nested too deep")
    for part, contents in zip(a.parts, new.parts, strict=True):
        real_rule(operator.setitem, recording, part, key, contents)


@implements_complex(np.copyto)
def copyto(
    recording: Recording, dst: Any, src: Any, casting: str = "same_kind", where: Any = True
) -> None:
    write(recording, dst, src, casting, where)


@implements_complex(np.ndarray.fill)
def fill(recording: Recording, a: Any, value: Any) -> None:
    require(not np.ndim(value), "it needs one value")
    set_item(recording, a, ..., value)


@implements_complex((np.ufunc, "at"))
def add_at(recording: Recording, ufunc: np.ufunc, a: Any, key: Any, values: Any) -> None:
    if ufunc not in (np.add, np.subtract) or not isinstance(a, Complex):
        raise UnsupportedError("this cannot be traced for complex numbers")
    new = copied(recording, values, np.result_type(a.dtype, strong_dtype(values)))
    for part, updates in zip(a.parts, new.parts, strict=True):
        ufunc.at(part, key, updates)


# ---- Making and converting


@implements_complex(np.asarray, np.asanyarray)
def asarray(recording: Recording, a: Any, dtype: Any = None, *, copy: Any = None) -> Any:
    if dtype is not None and np.dtype(dtype) == bool and copy is not False:
        return traced(recording, np.not_equal(as_complex(recording, a), 0))
    z = as_complex(recording, a, dtype)  # which refuses to drop the imaginary part, as NumPy warns
    is_same = isinstance(a, np.ndarray) and a.dtype == z.dtype
    require(is_same or copy is None or copy, "it has to copy here, which copy=False forbids")
    return _zipped(*(real_rule(np.asarray, recording, x, copy=copy) for x in z.parts), z)


COMPLEX_FUNCTIONS[np.array] = partial(asarray, copy=True)
COMPLEX_FUNCTIONS[np.astype] = lambda recording, x, dtype, *, copy=True: asarray(
    recording, x, np.dtype(dtype), copy=copy or None
)


@implements_complex(np.full)
def full(recording: Recording, shape: Any, fill_value: Any, dtype: Any = None) -> Complex:
    value = as_complex(recording, fill_value, dtype)
    return Complex(*(real_rule(np.full, recording, shape, part) for part in value.parts))


@implements_complex(np.full_like)
def full_like(
    recording: Recording, a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None
) -> Any:
    dtype = strong_dtype(a) if dtype is None else np.dtype(dtype)
    like = as_complex(recording, a).parts[0] if is_complex(a) else a
    if dtype.kind != "c":
        return real_rule(np.full_like, recording, like, fill_value, dtype, shape=shape)
    parts = as_complex(recording, fill_value, dtype).parts
    return Complex(*(full_like(recording, like, x, x.dtype, shape=shape) for x in parts))


def _filled(
    rule: Rule, number: int, recording: Recording, a: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return checked_call(rule, recording, a, number, *args, **kwargs)


for _name, _number in {"zeros": 0, "ones": 1, "empty": 0}.items():
    COMPLEX_FUNCTIONS[getattr(np, _name)] = partial(_filled, full, _number)
    COMPLEX_FUNCTIONS[getattr(np, f"{_name}_like")] = partial(_filled, full_like, _number)


def _made_real(
    function: Any, recording: Recording, /, *args: Any, dtype: Any = None, **kwargs: Any
) -> Any:
    if dtype is None and args:
        *given, dtype = args
        args = tuple(given)
    real = real_rule(function, recording, *args, dtype=part_dtype(dtype), **kwargs)
    return copied(recording, real, dtype)


COMPLEX_FUNCTIONS |= {it: partial(_made_real, it) for it in (np.eye, np.identity, np.tri)}


def _part(position: int, recording: Recording, val: Any) -> Tracer:
    is_python = isinstance(val, Complex) and val.is_python_number
    part = (val if is_python else as_complex(recording, val)).parts[position]
    if part.is_scalar:
        return part
    view = part.view_of_memory
    return Tracer(recording, PartView(view.storage, view, None, view.is_read_only))


COMPLEX_FUNCTIONS |= {np.real: partial(_part, 0), np.imag: partial(_part, 1)}


@implements_complex(np.ndarray.conj)
def conjugate(recording: Recording, z: Complex) -> Any:
    if z.is_python_number:
        return python_number(recording, to_pair(recording, z, complex).conjugate(), z)
    return np.conjugate(z)


# ---- Questions


def _of_real_part(function: Any, recording: Recording, a: Any, /, *args: Any, **kwargs: Any) -> Any:
    return real_rule(function, recording, as_complex(recording, a).parts[0], *args, **kwargs)


def _of_truth(function: Any, recording: Recording, a: Any, /, *args: Any, **kwargs: Any) -> Any:
    return real_rule(function, recording, np.not_equal(a, 0), *args, **kwargs)


COMPLEX_FUNCTIONS |= {it: partial(_of_real_part, it) for it in (np.shape, np.size, np.ndim)}
for _function in named("any all count_nonzero nonzero flatnonzero argwhere"):
    COMPLEX_FUNCTIONS[_function] = partial(_of_truth, _function)
COMPLEX_FUNCTIONS[np.iscomplexobj] = lambda recording, x: True
COMPLEX_FUNCTIONS[np.can_cast] = FUNCTIONS[np.can_cast]
COMPLEX_FUNCTIONS[np.result_type] = lambda recording, *operands: np.result_type(
    *(_stand_in(operand) if isinstance(operand, Tracer) else operand for operand in operands)
)


def _stand_in(operand: Tracer) -> Any:
    return operand.__class__(0) if operand.is_python_number else operand.dtype


def in_complex_numpy(*functions: Any, arrays: int = 1) -> Callable[[Rule], Rule]:
    """As `in_numpy`, where some of the first arguments are complex."""

    def register(implementation: Rule) -> Rule:
        def rule(recording: Recording, /, *args: Any, **kwargs: Any) -> Any:
            first = map(Namespace(recording).asarray, args[:arrays])
            return checked_call(implementation, *first, *args[arrays:], **kwargs)

        COMPLEX_FUNCTIONS.update(dict.fromkeys(functions, rule))
        return implementation

    return register


@in_numpy(np.angle)
@in_complex_numpy(np.angle)
def angle(z: Any, deg: Any = False) -> Any:
    radians = np.arctan2(z.imag if is_complex(z) else 0, z.real)
    return radians * (180 / np.pi) if deg else radians


@implements_complex(np.isclose)
def isclose(
    recording: Recording, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False
) -> Any:
    x, y = (as_complex(recording, operand, common_dtype(a, b)) for operand in (a, b))
    close = (np.less_equal(abs(x - y), atol + rtol * abs(y)) & np.isfinite(y)) | np.equal(x, y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


@implements_complex(np.allclose)
def allclose(recording: Recording, /, *args: Any, **kwargs: Any) -> Any:
    close = checked_call(isclose, recording, *args, **kwargs)
    return python_number(recording, close.all().tensor)

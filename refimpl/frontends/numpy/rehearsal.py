"""NumPy's own verdict on a traced call, from the same call on arrays of one element.

Whether the arguments are of the right kinds, which dtype the result has, and whether it is a scalar
depend on neither sizes nor values, but do depend on NumPy's release. So NumPy is asked.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refimpl.errors import TraceError, UnsupportedError
from refimpl.frontends.numpy.complex_tracer import Complex
from refimpl.frontends.numpy.memory import Storage, View
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import COMPLEX_FUNCTIONS, FUNCTIONS, Tracer, checked_call
from refimpl.ir.types import is_bfloat16

_NOT_REHEARSED = {
    # These are the commonest calls, and check for themselves.
    *(operator.getitem, operator.setitem, operator.pow, np.shape, np.ndim, (np.ufunc, "__call__")),
    # It stands for the operators of Python's own complex numbers.
    complex,
    # As a method, it takes one bound alone.
    np.clip,
    # Their results are large, however small their operands.
    *(np.zeros, np.ones, np.empty, np.full, np.eye, np.identity, np.tri, np.arange, np.indices),
    # They would warn that one element is too few.
    *(np.var, np.std, np.nanvar, np.nanstd, np.cov, np.corrcoef),
    # They would call the user's function again.
    *(np.apply_along_axis, np.piecewise),
    # Operands that do not fit each other can crash it.
    (np.ufunc, "at"),
}
#: NumPy takes bfloat16 for no float, so these give it another dtype, or overlook its NaNs.
_FOR_FLOATS = (
    np.clip,
    np.gradient,
    np.linspace,
    np.logspace,
    np.linalg.norm,
    np.linalg.vector_norm,
)


def rehearse_every_call() -> None:
    for rules in FUNCTIONS, COMPLEX_FUNCTIONS:
        for function in rules.keys() - _NOT_REHEARSED:
            rules[function] = partial(_rehearsed, function, rules[function])
    for function in FUNCTIONS:
        if function in _FOR_FLOATS or getattr(function, "__name__", "").startswith("nan"):
            FUNCTIONS[function] = partial(_without_bfloat16, FUNCTIONS[function])


def _without_bfloat16(implementation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(
        isinstance(tracer, Tracer) and is_bfloat16(tracer.parts[0].type.dtype)
        for tracer in (*args, *kwargs.values())
    ):
        raise UnsupportedError(
            "NumPy does not treat bfloat16 as a float here. Convert with astype(np.float32)"
        )
    return checked_call(implementation, *args, **kwargs)


def _rehearsed(
    function: Any,
    implementation: Callable[..., Any],
    recording: Recording,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    result = checked_call(implementation, recording, *args, **kwargs)
    if isinstance(function, tuple):  # a method of a ufunc
        function, args = getattr(args[0], function[1]), args[1:]
    elif getattr(function, "__objclass__", None) is np.ndarray:  # scalars have their own methods
        function = partial(_call_method, function.__name__)
    return _conformed(result, rehearse(function, *args, **kwargs))


def _call_method(name: str, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = "conjugate" if name == "conj" else name  # which a Python complex has too
    return getattr(array, name)(*args, **kwargs)


def rehearse(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What NumPy gives for miniatures of the arrays. None if that takes their sizes."""
    options = {name: _miniature(option) for name, option in kwargs.items()}
    try:
        with np.errstate(all="ignore"):
            return function(*_miniature(args), **options)
    except (TypeError, AttributeError, np.exceptions.AxisError) as error:
        raise TraceError(str(error).rstrip(".")) from None
    except (ValueError, IndexError, ArithmeticError):
        return None


def _miniature(argument: Any) -> Any:
    if isinstance(argument, Tracer):
        if argument.is_scalar:
            return argument.__class__(1)
        return np.ones((1,) * argument.ndim, argument.dtype)
    if isinstance(argument, np.ndarray):
        corner: Any = (*[slice(1)] * argument.ndim, ...)
        return argument[corner]
    if isinstance(argument, list | tuple):
        return (list if isinstance(argument, list) else tuple)(map(_miniature, argument))
    return argument


def _conformed(result: Any, expected: Any) -> Any:
    """`result`, with each value of rank 0 a scalar or an array, as in `expected`."""
    if isinstance(result, list | tuple) and isinstance(expected, list | tuple):
        return (
            getattr(result, "_make", type(result))(map(_conformed, result, expected))
            if len(result) == len(expected)
            else result
        )
    if not isinstance(result, Tracer) or expected is None:
        return result
    if isinstance(result, Complex):
        if expected.__class__ is not complex and getattr(expected, "dtype", None) != result.dtype:
            raise UnsupportedError(f"NumPy does not give {result.dtype} here")
        real, imag = (_conformed(part, expected.real) for part in result.parts)
        return result if real is result.parts[0] else Complex(real, imag)
    if not isinstance(expected, np.ndarray | np.generic):
        if not isinstance(result, Number):
            raise UnsupportedError(f"NumPy gives a Python {type(expected).__name__} here")
        return result
    if result.type.dtype != expected.dtype:
        raise UnsupportedError(f"NumPy gives {expected.dtype} here, which cannot be traced")
    is_scalar = isinstance(expected, np.generic)
    if (
        result.type.rank
        or expected.ndim
        or (result.is_scalar == is_scalar and not isinstance(result, Number))
    ):
        return result
    return Tracer(result.recording, View(Storage(result.tensor)), is_scalar)

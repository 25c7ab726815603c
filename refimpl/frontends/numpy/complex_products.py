"""Products, norms and moments of complex arrays."""

import itertools
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from refimpl.errors import UnsupportedError
from refimpl.frontends.numpy import linalg, products
from refimpl.frontends.numpy.complex_arrays import (
    implements_complex,
    in_complex_numpy,
    named,
    real_rule,
    require_linear,
)
from refimpl.frontends.numpy.complex_tracer import (
    Complex,
    as_complex,
    strong_dtype,
    to_pair,
)
from refimpl.frontends.numpy.control import scan
from refimpl.frontends.numpy.promotion import require_shape
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sizes import as_size
from refimpl.frontends.numpy.tracer import (
    COMPLEX_FUNCTIONS,
    checked_call,
)
from refimpl.frontends.shared.shapes import normal_axes
from refimpl.ir.op import require

#: A product of k complex operands is 2**k real ones.
_MAX_FACTORS = 4


def _multilinear(function: Callable[..., Any], recording: Recording, *operands: Any) -> Complex:
    """A real product for each choice of parts. One that takes k imaginary parts is times i**k."""
    if len(operands) > _MAX_FACTORS:
        raise UnsupportedError(f"at most {_MAX_FACTORS} complex factors can be traced")
    dtype = np.result_type(*map(strong_dtype, operands))
    factors = [as_complex(recording, operand, dtype) for operand in operands]
    terms: tuple[list[Any], list[Any]] = [], []
    for choice in itertools.product((0, 1), repeat=len(factors)):
        term = function(*(z.parts[k] for z, k in zip(factors, choice, strict=True)))
        terms[sum(choice) % 2].append(-term if sum(choice) % 4 > 1 else term)
    return Complex(*(reduce(operator.add, it) for it in terms))


def _bilinear(
    function: Any, most: int, recording: Recording, a: Any, b: Any, /, *args: Any, **kwargs: Any
) -> Complex:
    require_linear(args, kwargs, most)
    return _multilinear(
        lambda x, y: real_rule(function, recording, x, y, *args, **kwargs), recording, a, b
    )


for _most, _names in [
    (0, "dot inner outer kron cross linalg.outer linalg.matmul linalg.cross"),
    (1, "tensordot linalg.tensordot convolve"),
]:
    COMPLEX_FUNCTIONS |= {it: partial(_bilinear, it, _most) for it in named(_names)}
in_complex_numpy(np.correlate, arrays=2)(
    lambda a, v, mode="valid": _multilinear(
        lambda x, y: np.correlate(x, y, mode), a.recording, a, v.conj()
    )
)
in_complex_numpy(np.linalg.vecdot, arrays=2)(products.vecdot)


@in_complex_numpy(np.vdot, arrays=2)
def vdot(a: Any, b: Any) -> Any:
    """One pass over memory, where four real products would each take their own."""
    require_shape(a.recording, (as_size(b.size),), (as_size(a.size),), "the second vector")
    return (a.conj().ravel() * b.ravel()).sum()


@in_complex_numpy(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Any:
    if (n := operator.index(n)) < 2:
        unchanged_or_identity = np.linalg.matrix_power(a.real, n)
        return a if n else unchanged_or_identity.astype(a.dtype)
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@in_complex_numpy(np.linalg.solve, arrays=2)
def solve(a: Any, b: Any) -> Any:
    """As a real system of twice the order, whose unknowns are the real and imaginary parts."""
    require(a.ndim > 1 and b.ndim, "it needs a matrix, and a vector or a matrix")
    if a.shape[-1] > (most := linalg.MAX_ORDER // 2):
        raise UnsupportedError(f"only complex matrices of up to {most} rows can be traced")
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    dtype = np.result_type(*(np.float64 if x.dtype.kind in "biu" else x.dtype for x in (a, b)))
    (p, q), right = a.astype(dtype).parts, b.astype(dtype).parts
    rows = [np.concatenate(pair, axis=-1) for pair in ([p, -q], [q, p])]
    x = np.linalg.solve(np.concatenate(rows, axis=-2), np.concatenate(right, axis=-2))
    return Complex(*(half.copy() for half in np.split(x, 2, axis=-2)))


@in_complex_numpy(np.linalg.inv)
def inv(a: Any) -> Any:
    require(a.ndim > 1, "it needs a matrix")
    return solve(a, a.real.__array_namespace__().eye(a.shape[-1], dtype=a.real.dtype))


@in_complex_numpy(np.polyval, arrays=2)
def polyval(p: Any, x: Any) -> Any:
    require(p.ndim and len(p), "there are no coefficients")
    return reduce(lambda y, coefficient: y * x + coefficient, p, np.zeros_like(x))


@implements_complex(np.einsum)
def einsum(recording: Recording, subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    return _multilinear(
        partial(real_rule, np.einsum, recording, subscripts, optimize=optimize),
        recording,
        *operands,
    )


def _of_magnitudes(
    function: Any, recording: Recording, x: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Every norm that traces depends only on the magnitudes of the elements."""
    return real_rule(function, recording, abs(as_complex(recording, x)), *args, **kwargs)


for _function in named("linalg.norm linalg.vector_norm linalg.matrix_norm"):
    COMPLEX_FUNCTIONS[_function] = partial(_of_magnitudes, _function)


@in_complex_numpy(np.var)
def variance(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    real, imag = (np.var(part, axis, ddof=ddof, keepdims=keepdims) for part in a.parts)
    return real + imag


in_complex_numpy(np.std)(lambda *args, **kwargs: np.sqrt(checked_call(variance, *args, **kwargs)))


def _running_products(rows: Any) -> tuple[Any, Any]:
    """The product of all the rows, and of each with those before it."""

    def step(total: Any, row: Any) -> tuple[Any, Any]:
        return ((Complex(*total) * Complex(*row)).parts,) * 2

    one = np.ones_like(rows, shape=rows.shape[1:])[()]
    last, each = scan(step, one.parts, rows.parts)
    return Complex(*last), Complex(*each)


@in_complex_numpy(np.prod)
def prod(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    axes = sorted(normal_axes(axis, a.ndim))
    a = np.moveaxis(a, axes, range(len(axes)))
    count = reduce(operator.mul, a.shape[: len(axes)], 1)
    total = _running_products(a.reshape(count, *a.shape[len(axes) :]))[0]
    result = np.expand_dims(total, axes) if keepdims else total
    return Complex.of_pair(a.recording, to_pair(a.recording, result, a.dtype), a)


@in_complex_numpy(np.cumprod)
def cumprod(a: Any, axis: Any = None) -> Any:
    a, axis = (a.flatten(), 0) if axis is None else (a, axis)
    result = np.moveaxis(_running_products(np.moveaxis(a, axis, 0))[1], 0, axis)
    return Complex.of_pair(a.recording, to_pair(a.recording, result, a.dtype), a)


def _along(
    functions: dict[np.ufunc, Any],
    _: Recording,
    ufunc: np.ufunc,
    a: Any,
    axis: Any = 0,
    **kwargs: Any,
) -> Any:
    if ufunc not in functions:
        raise UnsupportedError("this cannot be traced for complex numbers")
    return functions[ufunc](a, axis, **{name: it for name, it in kwargs.items() if it is not None})


COMPLEX_FUNCTIONS[np.ufunc, "reduce"] = partial(_along, {np.add: np.sum, np.multiply: np.prod})
COMPLEX_FUNCTIONS[np.ufunc, "accumulate"] = partial(
    _along, {np.add: np.cumsum, np.multiply: np.cumprod}
)

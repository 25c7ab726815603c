"""Calls of ufuncs on complex numbers."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refimpl.composites.pairs import Pair, select
from refimpl.errors import TraceError, UnsupportedError
from refimpl.frontends.numpy import ufuncs
from refimpl.frontends.numpy.complex_tracer import Complex, strong_dtype, to_pair
from refimpl.frontends.numpy.promotion import (
    new_array,
    require_array,
    require_cast,
    require_shape,
    store,
    to_tensor,
)
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import COMPLEX_FUNCTIONS, Namespace, Tracer, is_complex
from refimpl.frontends.shared import complex_functions as functions
from refimpl.frontends.shared import shapes
from refimpl.frontends.shared.arithmetic import is_nan
from refimpl.ir.types import BOOL, FLOAT64
from refimpl.ops.pointwise import Rint
from refimpl.tensor import Tensor, where

Rule = Callable[..., Any]
_ELEMENTARY = "absolute sign sqrt power exp expm1 log log1p sin cos tan sinh cosh tanh"


def _in_float64(rule: Rule) -> Rule:
    """A function of several steps, rounded once."""

    def widened(*operands: Pair) -> Pair | Tensor:
        result = rule(*(z.map(Tensor.astype, FLOAT64) for z in operands))
        dtype = operands[0].real.dtype
        return result.map(Tensor.astype, dtype) if type(result) is Pair else result.astype(dtype)

    return widened


#: Each rule gets pairs of the precision of NumPy's own loop, and gives a pair or a tensor.
RULES: dict[np.ufunc, Rule] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: functions.divide,
    np.negative: operator.neg,
    np.positive: lambda z: z,
    np.conjugate: Pair.conjugate,
    np.square: lambda z: z * z,
    np.reciprocal: functions.reciprocal,
    np.rint: lambda z: z.map(Tensor.then, Rint()),
    np.equal: Pair.equals,
    np.not_equal: lambda x, y: ~x.equals(y),
    np.isnan: lambda z: is_nan(z.real) | is_nan(z.imag),
    np.isinf: functions.has_infinity,
    np.isfinite: functions.is_finite_number,
    np.matmul: lambda x, y: x.product(y, shapes.matmul),
    np.vecdot: lambda x, y: x.conjugate().product(y, ufuncs.RULES[np.vecdot]),
    np.exp2: _in_float64(lambda z: functions.exp(z.scaled(math.log(2)))),
    np.log2: _in_float64(lambda z: functions.log(z).scaled(1 / math.log(2))),
    np.log10: _in_float64(lambda z: functions.log(z).scaled(1 / math.log(10))),
    **{getattr(np, name): _in_float64(getattr(functions, name)) for name in _ELEMENTARY.split()},
}


def rule_for(ufunc: np.ufunc, inputs: tuple[Any, ...]) -> Rule:
    """A power whose exponent is known is spared the choice of a method in the run."""
    if ufunc not in RULES:
        raise UnsupportedError("this ufunc cannot be traced for complex numbers")
    exponent = inputs[-1]
    if ufunc is not np.power or isinstance(exponent, Tracer | list | tuple) or np.ndim(exponent):
        return RULES[ufunc]
    if exponent == 0.5:
        return lambda z, _: RULES[np.sqrt](z)
    if abs(exponent) < functions.MAX_MULTIPLIED and exponent == int(exponent.real):
        return lambda z, _: functions.whole_power(z, int(exponent.real))
    return _in_float64(functions.general_power)


def call(
    recording: Recording,
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    dtype: Any = None,
    casting: Any = "same_kind",
    where: Any = True,
) -> Any:
    if not is_complex((inputs, dtype)) and ufunc.nout == 1:  # only `out` is complex
        result = ufuncs.call(recording, ufunc, *inputs, dtype=dtype, casting=casting)
    else:
        result = _compute(recording, ufunc, inputs, dtype, casting)
    if ufunc.signature and out is not None:
        require_shape(recording, out[0].parts[0].type.shape, result.parts[0].type.shape, "`out`")
    if where is not True and (out is None or ufunc.signature):
        raise UnsupportedError("`where` cannot be traced here")
    return result if out is None else write(recording, out[0], result, casting, where)


def _compute(
    recording: Recording, ufunc: np.ufunc, inputs: tuple[Any, ...], dtype: Any, casting: Any
) -> Tracer:
    rule = rule_for(ufunc, inputs)
    given = (
        x.__class__ if x.__class__ in (int, float, complex) else strong_dtype(x) for x in inputs
    )
    signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),)
    try:
        loop = ufunc.resolve_dtypes((*given, None), signature=signature, casting=casting)
    except TypeError as error:
        raise TraceError(str(error).rstrip(".")) from None
    result = rule(*map(partial(to_pair, recording), inputs, loop))
    like = tuple(x.parts[0] if isinstance(x, Tracer) else x for x in inputs)
    if type(result) is Tensor:
        return new_array(recording, result, *ufuncs.deciding_layout(ufunc, result, like))
    return Complex.of_pair(recording, result, *ufuncs.deciding_layout(ufunc, result.real, like))


def write(
    recording: Recording, dst: Any, src: Any, casting: Any = "same_kind", mask: Any = True
) -> Any:
    """Writes `src` over `dst` where `mask` holds, and gives `dst`. Either may be real."""
    require_array(dst)
    if src.__class__ not in (int, float) or not isinstance(dst, Complex):
        require_cast(strong_dtype(src), dst.dtype, casting)
    if mask is not True and isinstance(mask, np.ndarray):
        require_cast(mask.dtype, BOOL, "safe")
    chosen = None if mask is True else to_tensor(recording, mask, BOOL)
    if not isinstance(dst, Complex):
        real = to_tensor(recording, src, dst.dtype)
        return store(dst, real if chosen is None else where(chosen, real, dst.tensor))
    new = to_pair(recording, src, dst.dtype)
    new = new if chosen is None else select(chosen, new, to_pair(recording, dst, dst.dtype))
    for part, contents in zip(dst.parts, new.parts, strict=True):
        store(part, contents)
    return dst


def outer(recording: Recording, ufunc: np.ufunc, a: Any, b: Any) -> Any:
    x, y = (Namespace(recording).asarray(operand) for operand in (a, b))
    return ufunc(x[(..., *[None] * y.ndim)], y)


COMPLEX_FUNCTIONS[np.ufunc, "__call__"] = call
COMPLEX_FUNCTIONS[np.ufunc, "outer"] = outer

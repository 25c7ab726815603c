"""Python's own complex numbers: their operators, `complex` and `cmath`.

Where NumPy gives an infinity or a NaN, Python may raise. The run then stops, so that Python can.
"""

import cmath
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from refimpl.composites.pairs import Pair
from refimpl.errors import TraceError
from refimpl.frontends.numpy.complex_tracer import Complex, copied, to_pair, unknowns_of
from refimpl.frontends.numpy.complex_ufuncs import RULES, rule_for
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import COMPLEX_FUNCTIONS, Tracer, is_complex
from refimpl.frontends.shared import complex_functions as functions
from refimpl.frontends.shared.assertions import assert_all
from refimpl.ops.transcendental import Cos, Sin
from refimpl.tensor import Tensor

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_UFUNCS |= {"pow": np.power, "neg": np.negative, "pos": np.positive, "abs": np.absolute}
_UFUNCS |= {"truediv": np.divide, "eq": np.equal, "ne": np.not_equal}


def python_operator(recording: Recording, name: str, *operands: Any) -> Any:
    """`operator.<name>` of Python numbers, of which one is complex."""
    if name not in _UFUNCS:
        raise TraceError("a complex number has no such operator")
    pairs = [to_pair(recording, operand, complex) for operand in operands]
    if name == "truediv":
        assert_all(~functions.is_zero(pairs[1]), "division by zero", "ZeroDivisionError")
        result: Any = functions.divide(pairs[0], pairs[1], Tensor.__truediv__)
    else:
        result = rule_for(_UFUNCS[name], operands)(*pairs)
    if name == "abs":
        fits = (result < np.inf) | ~functions.is_finite_number(pairs[0])
        assert_all(fits, "the magnitude of a Python complex is too large", "ValueError")
    elif name == "pow":
        is_defined = ~functions.is_zero(pairs[0]) | pairs[1].imag.equals(0)
        fits = functions.is_finite_number(result) & is_defined
        assert_all(fits, "a power of Python complex numbers is not finite", "ValueError")
    return python_number(recording, result, *operands)


COMPLEX_FUNCTIONS[complex] = python_operator


def python_number(recording: Recording, result: Any, *operands: Any) -> Any:
    """A pair as a Python complex, a tensor as a float or a bool, or a tuple of those."""
    if type(result) is Tensor:
        return Number(recording, result, unknowns_of(*operands))
    if type(result) is Pair:
        return Complex(*python_number(recording, result.parts, *operands))
    return tuple(python_number(recording, item, *operands) for item in result)


def _replacement(function: Any, rule: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        traced = [operand for operand in args if isinstance(operand, Tracer)]
        if not traced or kwargs:
            return function(*args, **kwargs)
        recording = traced[0].recording
        with recording.step(function.__name__):
            if any(np.ndim(operand) for operand in args):
                raise TraceError("it takes numbers, and not arrays")
            # This raises for arguments of the wrong number or kind.
            function(*(2j if is_complex(x) else 2.0 if isinstance(x, Tracer) else x for x in args))
            if function in (np.complex64, np.complex128):
                return rule(recording, *args)
            return python_number(recording, rule(recording, *args), *args)

    return call


def _complex(recording: Recording, real: Any, imag: Any = None) -> Pair:
    """real + i imag. A part that an operand lacks is not added, which keeps a zero's sign."""
    x = to_pair(recording, real, complex)
    if imag is None:
        return x
    y = to_pair(recording, imag, complex)
    return Pair(
        x.real - y.imag if is_complex(imag) else x.real,
        y.real + x.imag if is_complex(real) else y.real,
    )


def _scalar(dtype: Any, recording: Recording, *parts: Any) -> Complex:
    return copied(recording, Complex.of_pair(recording, _complex(recording, *parts)), dtype)


def _of_cmath(rule: Callable[..., Any], recording: Recording, *operands: Any) -> Any:
    result = rule(*(to_pair(recording, operand, complex) for operand in operands))
    if type(result) is not Tensor:
        parts = result.parts if type(result) is Pair else result
        is_finite = reduce(operator.and_, (abs(part) < np.inf for part in parts))
        assert_all(is_finite, "the result of a function of cmath is not finite", "ValueError")
    return result


def _log(z: Pair, base: Pair | None = None) -> Pair:
    if base is None:
        return functions.log(z)
    assert_all(~functions.is_zero(base), "the base of a logarithm is zero", "ValueError")
    return functions.divide(functions.log(z), functions.log(base), Tensor.__truediv__)


def _rect(radius: Pair, angle: Pair) -> Pair:
    return Pair(angle.real.then(Cos()), angle.real.then(Sin())).scaled(radius.real)


_AS_IN_NUMPY = "exp log10 sqrt sin cos tan sinh cosh tanh isnan isinf isfinite"
_CMATH: dict[str, Callable[..., Any]] = {
    **{name: RULES[getattr(np, name)] for name in _AS_IN_NUMPY.split()},
    "log": _log,
    "phase": functions.angle,
    "polar": lambda z: (functions.absolute(z), functions.angle(z)),
    "rect": _rect,
}
_RULES: dict[Any, Callable[..., Any]] = {
    complex: _complex,
    np.complex64: partial(_scalar, np.complex64),
    np.complex128: partial(_scalar, np.complex128),
    **{getattr(cmath, name): partial(_of_cmath, rule) for name, rule in _CMATH.items()},
}

#: What traced code calls in place of each of these. With nothing traced, it calls the original.
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    function: _replacement(function, rule) for function, rule in _RULES.items()
}

"""Python's own functions of numbers, for traced ones: `int`, `min`, `math.sqrt` and the like.

They give Python numbers, and stop the run where Python would raise.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from types import GeneratorType
from typing import Any

import numpy as np

from refimpl.frontends.numpy.complex_numbers import REPLACEMENTS
from refimpl.frontends.numpy.mixed import CLASSES, PYTHON_CLASSES, choose, distribute, is_scalar
from refimpl.frontends.numpy.numbers import ANY_INT, Number
from refimpl.frontends.numpy.promotion import to_tensor
from refimpl.frontends.numpy.recording import FROM_DATA, Recording
from refimpl.frontends.numpy.sizes import Size, is_traced_int, polynomial_of, present
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.shared.assertions import assert_all
from refimpl.ir import dims
from refimpl.ir.types import BOOL, FLOAT64, INT64
from refimpl.ops.transcendental import Erf
from refimpl.tensor import Tensor

Function = Callable[..., Any]


def is_traced(value: Any) -> bool:
    return issubclass(type(value), Tracer)


def _number(result: Any, *operands: Any, limit: int = ANY_INT) -> Number:
    """A traced scalar, as a Python number that follows from these operands."""
    traced = [x for x in operands if is_traced(x)]
    unknowns = (x.unknowns if isinstance(x, Number) else FROM_DATA for x in traced)
    tensor = result if isinstance(result, Tensor) else result.tensor
    return Number(traced[0].recording, tensor, frozenset[Any]().union(*unknowns), limit)


def truth_of(value: Any) -> Tensor:
    """`bool(value)`, of a traced scalar or an array of one element."""
    if value.type.size != 1:
        value.needs_value("the truth of a whole array", "Use any or all")
    as_bool = distribute(lambda x: Tracer.of(x.recording, x.tensor.reshape(()).astype(BOOL)), value)
    truth: Tensor = as_bool.tensor
    return truth


def _bool(value: Any) -> Any:
    return (
        bool(value)
        if isinstance(value, Size) and type(value != 0) is bool
        else _number(truth_of(value), value, limit=1)
    )


def _float(value: Any) -> Any:
    return _number(value.tensor.astype(FLOAT64), value)


def _whole(rounding: np.ufunc, value: Any) -> Any:
    if value.__class__ is int:
        return value
    x = value.tensor
    if x.dtype.kind == "f":
        x = rounding(value).tensor
        assert_all(
            abs(x.astype(FLOAT64)) < float(ANY_INT), "a float is no int of 64 bits", "ValueError"
        )
    elif x.dtype == np.uint64:
        assert_all(x < ANY_INT, "a Python int needs over 64 bits")
    is_narrow = value.type.dtype.kind != "f" and x.dtype.itemsize < 8
    return _number(x.astype(INT64), value, limit=256**x.dtype.itemsize if is_narrow else ANY_INT)


def _math(ufunc: Function, *operands: Any, may_fail: bool = True) -> Any:
    """Python raises where a NaN or an infinity comes from nowhere."""
    recording = next(filter(is_traced, operands)).recording
    floats = [Tracer.of(recording, to_tensor(recording, x, FLOAT64)) for x in operands]
    result = ufunc(*floats)
    if ufunc is np.sqrt:
        assert_all(~(floats[0] < 0).tensor, "math domain error", "ValueError")
    elif may_fail:
        had_nan, had_infinity = (
            reduce(np.logical_or, map(test, floats)) for test in (np.isnan, np.isinf)
        )
        is_fine = np.isfinite(result) | had_nan | (had_infinity & np.isinf(result))
        assert_all(is_fine.tensor, "math domain or range error", "ValueError")
    return _number(result, *operands)


def _log(x: Any, *base: Any) -> Any:
    logarithms = [_math(np.log, own) if is_traced(own) else math.log(own) for own in (x, *base)]
    return reduce(lambda a, b: a / b, logarithms)


def _erf(x: Any) -> Any:
    return Tracer.of(x.recording, x.tensor.then(Erf()))


def extreme(recording: Recording, kind: str, best: Any, other: Any) -> Any:
    """Python's `min` or `max` of two scalars, which keeps the first unless the second beats it."""
    if isinstance(best, Size) or isinstance(other, Size):
        pair = polynomial_of(best), polynomial_of(other)
        if None not in pair:
            return present(recording, recording.ranges.simplify(dims.FUNCTIONS[kind](*pair)))
    wins = other < best if kind == "min" else other > best
    if not is_traced(wins):
        return other if wins else best
    return choose(recording, truth_of(wins), other, best)


def _extreme_of(kind: str, *items: Any) -> Any:
    recording = next(filter(is_traced, items)).recording
    return reduce(partial(extreme, recording, kind), items)


def _table_item(recording: Recording, table: Any, index: Any) -> Any:
    """An item of a list or a tuple of like numbers."""
    item = np.take(Tracer.of(recording, to_tensor(recording, list(table))), index)
    if table[0].__class__ not in PYTHON_CLASSES:
        return item
    limits = (x.limit if isinstance(x, Number) else abs(x) for x in table if isinstance(x, int))
    return Number(recording, item.tensor, FROM_DATA, max(limits, default=0))


def item_of(container: Any, key: Any) -> Any:
    """`container[key]`, where a traced int may choose among Python's numbers."""
    if is_traced(key) and issubclass(type(container), list | tuple) and not isinstance(key, Size):
        is_data = not isinstance(key, Number) or key.unknowns >= FROM_DATA
        are_alike = all(map(is_scalar, container)) and len({x.__class__ for x in container}) == 1
        if is_data and are_alike and is_traced_int(key):
            return _table_item(key.recording, container, key)
    return container[key]


_TOTAL = "fabs copysign tanh isnan isinf isfinite radians degrees".split()  # noqa: SIM905
_PARTIAL = "sqrt exp expm1 log1p log2 log10 sin cos tan sinh cosh hypot fmod cbrt exp2".split()  # noqa: SIM905
_RULES: dict[Any, Function] = {
    **{getattr(math, name): partial(_math, getattr(np, name), may_fail=False) for name in _TOTAL},
    **{getattr(math, name): partial(_math, getattr(np, name)) for name in _PARTIAL},
    **{
        getattr(math, f"a{name}"): partial(_math, getattr(np, f"arc{name}"))
        for name in ("sin", "cos", "sinh", "cosh", "tanh")
    },
    **{
        getattr(math, f"a{name}"): partial(_math, getattr(np, f"arc{name}"), may_fail=False)
        for name in ("tan", "tan2")
    },
    **{
        getattr(math, name): partial(_whole, getattr(np, name))
        for name in ("floor", "ceil", "trunc")
    },
    math.pow: partial(_math, np.float_power),
    math.erf: partial(_math, _erf, may_fail=False),
    math.log: _log,
    int: partial(_whole, np.trunc),
    round: partial(_whole, np.rint),
    float: _float,
    bool: _bool,
}
_COUNTS = dict.fromkeys([math.copysign, math.hypot, math.fmod, math.atan2, math.pow], (2,)) | {
    math.log: (1, 2)
}


def for_traced_numbers(function: Any) -> Function | None:
    """What does the work of `function` on traced scalars too, if it is one of Python's own."""
    if function is min or function is max:
        return partial(_call_extreme, function)
    if type(function) is type and function in CLASSES[len(PYTHON_CLASSES) :]:
        return partial(_call_scalar_class, function)
    if type(function) in (type, type(len)) and function in REPLACEMENTS:
        return lambda *args, **kwargs: distribute(partial(REPLACEMENTS[function], **kwargs), *args)
    is_known = type(function) in (type, type(len)) and function in _RULES
    return partial(_call, function) if is_known else None


def _applies(args: tuple[Any, ...], kwargs: Any) -> bool:
    are_scalars = (is_scalar(x) or (type(x) is Tracer and not x.type.rank) for x in args)
    return not kwargs and any(map(is_traced, args)) and all(are_scalars)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _applies(args, kwargs) or len(args) not in _COUNTS.get(function, (1,)):
        return function(*args, **kwargs)
    with next(filter(is_traced, args)).recording.step(function.__name__):
        return distribute(_RULES[function], *args)


def _call_scalar_class(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`np.float32(x)` converts as `np.array(x, np.float32)` does."""
    if kwargs or len(args) != 1 or not is_traced(args[0]):
        return kind(*args, **kwargs)
    recording = args[0].recording
    with recording.step(kind.__name__):
        return (
            distribute(
                lambda x: Tracer.of(recording, to_tensor(recording, x, np.dtype(kind)), x), *args
            )
            if args[0].is_scalar
            else kind(*args)
        )


def _call_extreme(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    items = args[0] if len(args) == 1 and type(args[0]) in (list, tuple) else args
    if len(args) == 1 and type(args[0]) is GeneratorType:
        args = (items := list(args[0]),)
    if kwargs or len(items) < 2 or not any(map(is_traced, items)) or not all(map(is_scalar, items)):
        return function(*args, **kwargs)
    return _extreme_of(function.__name__, *items)

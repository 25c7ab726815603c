"""A scalar whose class depends on data, as a sum's does after `s = 0` and a loop that may not run.

It is a tagged union. The *payload* has a dtype that holds each alternative exactly, and the *tag*
says which class it has. An operation is done for each alternative, and the tag selects a result.
Usually they come to the same nodes, and then simplification leaves neither selects nor tags.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NoReturn

import numpy as np

from refimpl.errors import TraceError
from refimpl.frontends.numpy.complex_tracer import Complex
from refimpl.frontends.numpy.memory import Storage, View
from refimpl.frontends.numpy.numbers import ANY_INT, EXACT_LIMIT, Number, require_exact
from refimpl.frontends.numpy.promotion import to_element
from refimpl.frontends.numpy.recording import FROM_DATA, NeedsValueError, Recording, Unknowns
from refimpl.frontends.numpy.tracer import COMPLEX_FUNCTIONS, FUNCTIONS, Tracer, checked_call
from refimpl.frontends.shared.assertions import assert_all, only_if
from refimpl.ir.trees import flatten, map_leaves
from refimpl.ir.types import BOOL, FLOAT32, FLOAT64, INT64, DType, TensorType
from refimpl.tensor import Tensor, where

PYTHON_CLASSES = bool, int, float
#: A tag is a position here. The last class of a union is the one that a loop most likely leaves.
CLASSES = (*PYTHON_CLASSES, *(np.dtype(code).type for code in "?bBhHiIlLefd"))
_MAX_ALTERNATIVES = 16


def is_scalar(value: Any) -> bool:
    if issubclass(type(value), Tracer):
        return bool(value.is_scalar) and value.__class__ in CLASSES
    return type(value) in CLASSES and (type(value) is not int or abs(value) < ANY_INT)


@dataclass(frozen=True, eq=False)
class ScalarForm:
    """What is known of a scalar that comes by one of several paths."""

    classes: tuple[type, ...]
    #: Whether float32 holds it exactly, so that a float32 sum from `s = 0` stays that narrow.
    fits_float32: bool
    unknowns: Unknowns

    def __eq__(self, other: object) -> bool:
        """Whether the same tensors stand for both."""
        return isinstance(other, ScalarForm) and (self.classes, self.dtype) == (
            other.classes,
            other.dtype,
        )

    @classmethod
    def of(cls, value: Any) -> ScalarForm:
        if type(value) is Mixed:
            return value.form
        kind = value.__class__
        if not issubclass(type(value), Tracer):
            with np.errstate(over="ignore"):
                return cls((kind,), float(np.float32(value)) == value, frozenset())
        unknowns = value.unknowns if issubclass(type(value), Number) else FROM_DATA
        return cls((kind,), np.can_cast(kind, FLOAT32), unknowns)

    def join(self, other: ScalarForm) -> ScalarForm:
        classes = tuple(sorted({*self.classes, *other.classes}, key=CLASSES.index))
        fits = self.fits_float32 and other.fits_float32
        return ScalarForm(classes, fits, self.unknowns | other.unknowns)

    @property
    def dtype(self) -> DType:
        dtypes = set(map(np.dtype, self.classes))
        if len(dtypes) == 1:
            return dtypes.pop()
        if FLOAT32 in dtypes and self.fits_float32:
            return FLOAT32
        return FLOAT64 if any(dtype.kind == "f" for dtype in dtypes) else INT64

    @property
    def types(self) -> list[TensorType]:
        return [TensorType(self.dtype, ()), *[TensorType(INT64, ())] * (len(self.classes) > 1)]

    def pack(self, recording: Recording, value: Any) -> list[Tensor]:
        """The payload, and the tag if there is one."""
        if type(value) is Mixed:
            own, tag = value.payload, value.tag
        else:
            own = value.tensor if issubclass(type(value), Tracer) else recording.constant(value)
            tag = recording.constant(np.int64(CLASSES.index(value.__class__)))
        is_small = not issubclass(type(value), Tracer) and abs(value) <= EXACT_LIMIT
        if self.dtype.kind == "f" and own.dtype.kind in "iu" and not is_small:
            require_exact(own)
        return [own.astype(self.dtype), tag][: len(self.types)]

    def unpack(self, recording: Recording, payload: Tensor, tag: Tensor | None = None) -> Any:
        if tag is not None:
            return Mixed(recording, replace(self, fits_float32=self.dtype == FLOAT32), payload, tag)
        return self.as_class(recording, payload, self.classes[0])

    def as_class(self, recording: Recording, payload: Tensor, kind: type) -> Any:
        if (dtype := np.dtype(kind)) != payload.dtype:
            payload = _Converted.of(payload, dtype)
        if kind in PYTHON_CLASSES:
            return Number(recording, payload, self.unknowns | FROM_DATA, ANY_INT)
        return Tracer.of(recording, payload)


@dataclass(frozen=True, eq=False)
class _Converted(Tensor):
    """An exact conversion. Converting it back gives the original, and no pair of casts."""

    original: Tensor

    @classmethod
    def of(cls, original: Tensor, dtype: DType) -> Tensor:
        return cls(original.builder, original.astype(dtype).value, original)

    def astype(self, dtype: DType) -> Tensor:
        if dtype == self.original.dtype:
            return self.original
        is_exact = dtype == FLOAT64 and self.original.dtype == FLOAT32
        return _Converted.of(self.original, dtype) if is_exact else super().astype(dtype)


def choose(recording: Recording, truth: Tensor, first: Any, second: Any) -> Any:
    """`first if truth else second`, for two scalars."""
    form = ScalarForm.of(first).join(ScalarForm.of(second))
    with only_if(truth):
        chosen = form.pack(recording, first)
    with only_if(~truth):
        other = form.pack(recording, second)
    return form.unpack(recording, *map(partial(where, truth), chosen, other))


class Mixed(Tracer):
    is_union = True

    def __init__(self, recording: Recording, form: ScalarForm, payload: Tensor, tag: Tensor):
        super().__init__(recording, View(Storage(payload)), is_scalar=True)
        self.form, self.payload, self.tag = form, payload, tag
        recording.has_unions = True

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.form.classes[-1]

    @property
    def tensor(self) -> NoReturn:
        self.needs_value("its class")

    @property
    def dtype(self) -> NoReturn:
        self.needs_value("its dtype")

    def has_class(self, kind: type) -> Tensor:
        return self.tag.equals(CLASSES.index(kind))

    def as_class(self, kind: type) -> Any:
        return self.form.as_class(self.recording, self.payload, kind)

    def settled(self) -> Any:
        """It, as its likeliest class. The run stops if it has another."""
        kind = self.__class__
        assert_all(self.has_class(kind), f"a variable that was to be a {kind.__name__} is not")
        return self.as_class(kind)

    def _error(self, message: str) -> TraceError:
        return NeedsValueError(message, self.form.unknowns)


def distribute(function: Callable[..., Any], *operands: Any) -> Any:
    """A pure `function` of each combination of alternatives, and the result that the tags pick."""
    unions = list({id(union): union for union in operands if type(union) is Mixed}.values())
    combinations = list(itertools.product(*(union.form.classes for union in unions)))
    if not unions or len(combinations) > _MAX_ALTERNATIVES:
        return function(*map(settled, operands))
    recording, result = unions[0].recording, None
    for classes in reversed(combinations):
        applies = reduce(operator.and_, map(Mixed.has_class, unions, classes))
        given = dict(zip(map(id, unions), map(Mixed.as_class, unions, classes), strict=True))
        with only_if(applies):
            own = function(*(given.get(id(operand), operand) for operand in operands))
        if own is NotImplemented:
            return own
        result = own if result is None else _select(recording, applies, own, result)
    return result


def _select(recording: Recording, truth: Tensor, first: Any, second: Any) -> Any:
    if is_scalar(first) and is_scalar(second):
        return choose(recording, truth, first, second)
    if type(first) is type(second) is Tracer and first.type == second.type:
        return Tracer.of(recording, where(truth, first.tensor, second.tensor), first, second)
    if (
        type(first) is type(second) is Complex
        and first.__class__ is second.__class__
        and first.dtype == second.dtype
    ):
        return Complex(*map(partial(_select, recording, truth), first.parts, second.parts))
    assert_all(~truth, "a variable has a class that gives a result of another type")
    return second


def settled(value: Any) -> Any:
    return value.settled() if type(value) is Mixed else value


def _distributed(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    operation = getattr(operator, f"__{name}__")
    return lambda *operands: distribute(operation, *operands[:: -1 if is_reflected else 1])


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    setattr(Mixed, f"__{_name}__", _distributed(_name))
    setattr(Mixed, f"__i{_name}__", _distributed(_name))
    setattr(Mixed, f"__r{_name}__", _distributed(_name, is_reflected=True))
for _name in ["neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"]:
    setattr(Mixed, f"__{_name}__", _distributed(_name))


def accept_unions() -> None:
    """Lets every traced function take them, so that no rule need know of them."""
    for table in FUNCTIONS, COMPLEX_FUNCTIONS:
        for function, implementation in table.items():
            table[function] = partial(_without_unions, function, implementation)


def _without_unions(
    function: Any,
    implementation: Callable[..., Any],
    recording: Recording,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    call = partial(checked_call, implementation, recording)
    if not recording.has_unions or not any(type(leaf) is Mixed for leaf in _leaves(args, kwargs)):
        return call(*args, **kwargs)
    if function in ((np.ufunc, "__call__"), complex) and not kwargs:
        return distribute(call, *args)
    if function == (np.ufunc, "__call__") and kwargs.keys() == {"out"} and len(kwargs["out"]) == 1:
        (out,) = kwargs["out"]  # as in `x *= s`, which must write only once
        np.copyto(out, distribute(call, *args))
        return out
    if function is operator.setitem and type(args[2]) is Mixed:
        element = partial(_as_element, recording, args[0].parts[0].dtype)
        args = *args[:2], distribute(element, args[2])
    is_indexing = function in (operator.getitem, operator.setitem)
    dtypes = {leaf.dtype for leaf in _leaves(args, kwargs) if type(leaf) in _TYPED}
    has_narrow = not is_indexing and not dtypes <= {BOOL, INT64, FLOAT64}
    given, named = map_leaves(partial(_plain, has_narrow), (args, kwargs))
    return call(*given, **named)


_TYPED = {Tracer, Complex, np.ndarray, *CLASSES} - {*PYTHON_CLASSES}


def _leaves(args: Any, kwargs: Any) -> Iterable[Any]:
    return flatten((args, kwargs))[0]


def _as_element(recording: Recording, dtype: DType, value: Any) -> Any:
    return Tracer.of(recording, to_element(recording, value, dtype))


def _plain(has_narrow: bool, leaf: Any) -> Any:
    """A Python number acts as the NumPy scalar of its dtype, unless it meets a narrower one."""
    if type(leaf) is Mixed and not has_narrow and len(set(map(np.dtype, leaf.form.classes))) == 1:
        return leaf.as_class(leaf.__class__)
    return settled(leaf)

"""The stand-in for an array. It only dispatches: the other modules here fill its tables."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from refimpl.errors import TraceError, UnsupportedError
from refimpl.frontends.numpy.dialects import require_same_meaning
from refimpl.frontends.numpy.memory import Storage, View
from refimpl.frontends.numpy.recording import Recording
from refimpl.ir.trees import map_leaves
from refimpl.ir.types import DType
from refimpl.tensor import Tensor

#: For each NumPy function, what does its work on tracers. It gets the recording first.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
#: The same, for a call with a complex operand or dtype.
COMPLEX_FUNCTIONS: dict[Any, Callable[..., Any]] = {}

#: Under `jit`, a loop of more steps stays in Python, and its body is compiled.
MAX_UNROLLED = 64
LONG_LOOP = f"a loop of more than {MAX_UNROLLED} steps is not unrolled"

_PYTHON_NUMBERS = {bool, int, float, complex}
_NUMERIC = np.ndarray | np.generic | int | float | complex
_signature = cache(inspect.signature)
_NAMESPACE_ADVICE = "use xp = t.__array_namespace__() with xp.asarray and xp.zeros"


def implements(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(implementation: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


class Call(NamedTuple):
    """The call that made a traced array. On real arrays, it makes the real one."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Which of the results the array is, if the call gives several.
    position: int | None
    #: The operand that it is a view of, if any.
    base: Tracer | None


def dispatch(recording: Recording, function: Any, args: Any, kwargs: Any) -> Any:
    with recording.step(function.__name__):
        if function not in FUNCTIONS:
            raise UnsupportedError("this NumPy function cannot be traced")
        if recording.has_python and any(map(_holds_many, args)):
            raise UnsupportedError(f"more than {MAX_UNROLLED} arrays are not joined in one graph")
        result = checked_call(_rule(function, args, kwargs), recording, *args, **kwargs)
    _note_call(recording, function, args, kwargs, result)
    return result


def _rule(function: Any, args: Any, kwargs: Any) -> Callable[..., Any]:
    if not is_complex((*args, *kwargs.values())):
        return FUNCTIONS[function]
    if function not in COMPLEX_FUNCTIONS:
        raise UnsupportedError("this NumPy function cannot be traced for complex numbers")
    return COMPLEX_FUNCTIONS[function]


def is_complex(operand: Any) -> bool:
    """Whether it is a complex number, array or dtype, or a list that holds one."""
    kind = type(operand)
    if issubclass(kind, Tracer):
        return len(operand.parts) == 2
    if issubclass(kind, list | tuple):
        return any(map(is_complex, operand))
    if issubclass(kind, np.ndarray | np.dtype):
        return bool(getattr(operand, "dtype", operand).kind == "c")
    if kind is str:
        return bool(operand.startswith(("complex", "c8", "c16")))
    return issubclass(operand if kind is type else kind, complex | np.complexfloating)


def _holds_many(operand: Any) -> bool:
    items = operand if issubclass(type(operand), list | tuple) else ()
    return sum(issubclass(type(item), Tracer) for item in items) > MAX_UNROLLED


def _note_call(recording: Recording, function: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Remembers a call of the user's that gave a view, or an array that may not be row-major."""
    if recording.is_in_step:
        return
    operands = [*args, *kwargs.values()]
    operands += kwargs["out"] if type(kwargs.get("out")) is tuple else ()
    results = enumerate(result) if isinstance(result, list | tuple) else [(None, result)]
    for position, array in results:
        if not has_layout(array) or any(array is operand for operand in operands):
            continue
        if array.alias_root.is_captured:
            recording.viewed += [
                (operand, operand.tobytes()) for operand in operands if type(operand) is np.ndarray
            ]
        owners = {part.alias_root: x for x in operands[::-1] if has_layout(x) for part in x.parts}
        base, memory = owners.get(array.alias_root), array.parts[0].view_of_memory
        if recording.has_python and not (base is None and memory.in_row_major_order):
            # A list of axes is copied, since it may be changed later.
            given, named = map_leaves(lambda leaf: leaf, (tuple(args), kwargs))
            array.made_by = Call(function, given, named, position, base)


def has_layout(value: Any) -> bool:
    """Whether it stands for an array or a scalar of NumPy's, and not for a Python number."""
    return issubclass(type(value), Tracer) and not value.is_python_number


def checked_call(implementation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Refuses, by name, an option that `implementation` does not have."""
    try:
        _signature(implementation).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(f"this call cannot be traced: {error}") from None
    return implementation(*args, **kwargs)


def _method(function: Any, gathers: bool = False) -> Any:
    """A method that calls a NumPy function. One that `gathers` takes `(2, 3)` as `2, 3` too."""

    def method(self: Tracer, *args: Any, **kwargs: Any) -> Any:
        args = (args,) if gathers and len(args) > 1 else args
        result = dispatch(self.recording, function, (self, *args), kwargs)
        return require_same_meaning(function.__name__, (self, *args), kwargs, result)

    return method


def _operator(name: str) -> Any:
    def method(self: Tracer, *others: Any) -> Any:
        if (
            self.is_scalar
            and name in ("__mul__", "__rmul__")
            and isinstance(others[0], list | tuple)
        ):
            self.needs_value("repeating a list")
        if self.is_python_number and not all(isinstance(other, _NUMERIC) for other in others):
            self.needs_value("Python's own arithmetic")
        is_reflected = name.startswith("__r") and name != "__rshift__"
        if _is_pythons_own(operands := (*others, self) if is_reflected else (self, *others)):
            with self.recording.step(plain := name.strip("_")[is_reflected:]):
                return COMPLEX_FUNCTIONS[complex](self.recording, plain, *operands)
        result = getattr(NDArrayOperatorsMixin, name)(self, *others)
        return require_same_meaning(name, (self, *others), {}, result)

    return method


def _is_pythons_own(operands: tuple[Any, ...]) -> bool:
    """Whether `complex` computes this operator. To it, a float64 on the right is a float."""
    kinds = [operand.__class__ for operand in operands]
    return complex in kinds and (set(kinds) <= _PYTHON_NUMBERS or kinds == [complex, np.float64])


def _in_place(ufunc: np.ufunc, name: str) -> Any:
    def method(self: Tracer, other: Any) -> Any:
        if _is_pythons_own((self, other)):
            return getattr(self, f"__{name}__")(other)
        result = ufunc(self, other) if self.is_scalar else ufunc(self, other, out=(self,))
        return require_same_meaning("in place", (self, other), {}, result)

    return method


class Tracer(NDArrayOperatorsMixin):
    """An array whose elements are not known yet. What is done to it is recorded."""

    #: Whether it is a scalar whose class only a run can tell.
    is_union = False

    def __init__(self, recording: Recording, view: View, is_scalar: bool = False) -> None:
        self.recording, self.view_of_memory = recording, view
        #: NumPy's scalars, unlike its arrays of rank 0, never change.
        self.is_scalar = is_scalar
        self.type = view.read().type
        self.made_by: Call | None = None
        if not is_scalar and view.storage.birth == len(recording.scopes):
            view.storage.is_mutable = True

    @classmethod
    def of(cls, recording: Recording, tensor: Tensor, *made_from: Any) -> Tracer:
        """A new array, or a scalar if its rank is 0. NumPy lays it out like its operands."""
        tracers = (operand for operand in made_from if isinstance(operand, Tracer))
        row_major = all(tracer.view_of_memory.in_row_major_order for tracer in tracers)
        return cls(recording, View(Storage(tensor, row_major)), is_scalar=not tensor.rank)

    @property
    def tensor(self) -> Tensor:
        return self.view_of_memory.read()

    @property
    def parts(self) -> tuple[Tracer, ...]:
        """The real stand-ins that hold its elements. A complex one has two."""
        return (self,)

    @property
    def is_python_number(self) -> bool:
        return self.__class__ in _PYTHON_NUMBERS

    @property
    def alias_root(self) -> Storage:
        """The one storage that stands for all that this array may alias."""
        storage = self.view_of_memory.storage
        return storage.may_alias[0] if storage.may_alias else storage

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """What `isinstance` sees, so that the user's code takes the branch it takes untraced."""
        return self.dtype.type if self.is_scalar else np.ndarray

    def __repr__(self) -> str:
        if self.recording.is_speculative and not self.recording.finished:
            self.needs_value("a string")
        return self.description

    @property
    def description(self) -> str:
        return f"<traced {self.type}>"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        with self.recording.step(ufunc.__name__):
            if (np.ufunc, method) not in FUNCTIONS:
                raise UnsupportedError(f"the method {method} of a ufunc cannot be traced")
            rule = _rule((np.ufunc, method), inputs, kwargs)
            result = checked_call(rule, self.recording, ufunc, *inputs, **kwargs)
        _note_call(self.recording, getattr(ufunc, method), inputs, kwargs, result)
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch(self.recording, function, args, kwargs)

    def __array_namespace__(self, api_version: str | None = None) -> Namespace:
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
        return Namespace(self.recording)

    def to_device(self, device: str, /) -> Tracer:
        np.empty(0).to_device(device)  # type: ignore[arg-type]
        return self

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return self.type.rank

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    nbytes = property(lambda self: self.size * self.itemsize)
    shape, size = property(_method(np.shape)), property(_method(np.size))
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))
    imag, device = property(_method(np.imag)), "cpu"
    real = property(lambda self: self)
    reshape, transpose = _method(np.reshape, gathers=True), _method(np.transpose, gathers=True)
    flatten, view = _method(np.ndarray.flatten), _method(np.ndarray.view)
    astype, fill = _method(np.astype), _method(np.copyto)
    copy, sort = _method(np.ndarray.copy), _method(np.ndarray.sort)
    partition, __copy__ = _method(np.ndarray.partition), _method(np.copy)
    conj = conjugate = _method(np.ndarray.conj)
    __getitem__, __setitem__ = _method(operator.getitem), _method(operator.setitem)
    __iadd__, __isub__ = _in_place(np.add, "add"), _in_place(np.subtract, "sub")
    __imul__, __itruediv__ = _in_place(np.multiply, "mul"), _in_place(np.divide, "truediv")
    __ifloordiv__, __imod__ = _in_place(np.floor_divide, "floordiv"), _in_place(np.remainder, "mod")
    __ipow__, __ixor__ = _in_place(np.power, "pow"), _in_place(np.bitwise_xor, "xor")
    __iand__, __ior__ = _in_place(np.bitwise_and, "and"), _in_place(np.bitwise_or, "or")
    __ilshift__, __irshift__ = (
        _in_place(np.left_shift, "lshift"),
        _in_place(np.right_shift, "rshift"),
    )

    def __pow__(self, exponent: Any) -> Any:
        if self.parts[0].type.dtype != bool or not isinstance(exponent, int):
            return _operator("__pow__")(self, exponent)
        result = dispatch(self.recording, operator.pow, (self, exponent), {})
        return require_same_meaning("__pow__", (self, exponent), {}, result)

    def __getattr__(self, name: str) -> Any:
        """Most methods of an array are the function of the same name."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        if name in ("item", "tolist"):
            self.needs_value(f".{name}()")
        if getattr(np, name, None) not in FUNCTIONS:
            with self.recording.step(name):
                raise _NoSuchMethodError("this attribute of an array cannot be traced")
        return _method(getattr(np, name)).__get__(self)

    def __len__(self) -> int:
        if not self.type.rank:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        length = len(self)
        if self.recording.has_python and length > MAX_UNROLLED:
            self.recording.refuse(LONG_LOOP)
        return map(self.__getitem__, range(length))  # lazily, since the loop may write ahead

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        self.needs_value(
            "an index into a real array, a write into one, or a conversion to one",
            f"Pass that array as an argument, join with np.stack, or {_NAMESPACE_ADVICE}",
        )

    def __bool__(self) -> NoReturn:
        self.needs_value(
            "`if`, `while`, `and`, `or`, `not`, or Python's max or min",
            "Use np.where to choose, or refimpl.cond or refimpl.while_loop",
        )

    def __hash__(self) -> NoReturn:
        if not self.is_scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        self.needs_value("a key of a dict or a set", "Use an array as the table")

    def __format__(self, spec: str, /) -> str:
        if spec:
            self.needs_value("a formatted string")
        return str(self)

    def __round__(self, digits: int | None = None, /) -> Any:
        if not self.is_scalar:
            raise TypeError("round() takes a scalar. For an array, use np.round")
        if digits is None:
            self.needs_value("a Python int", "Use np.round")
        return dispatch(self.recording, np.round, (self, digits), {})

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(
            f"PyTorch's {function.__name__} cannot be traced as NumPy code. Use "
            'refimpl.from_torch(torch.export.export(...)), or torch.compile(backend="truefold")'
        )

    def __index__(self) -> NoReturn:
        self.needs_value(
            "a Python number, a size or an index into a real array",
            "Use NumPy's functions, not math's; pass the array as an argument; "
            f"or {_NAMESPACE_ADVICE}",
        )

    __int__ = __float__ = __complex__ = __index__

    def needs_value(self, use: str, advice: str = "Return it instead") -> NoReturn:
        cause = f"the value of {self.description} is needed for {use}, but is not known yet"
        self.recording.refuse(self._error(cause), advice)

    def _error(self, message: str) -> TraceError:
        return TraceError(message)


for _name in vars(NDArrayOperatorsMixin).keys() - vars(Tracer).keys():
    if inspect.isfunction(getattr(Tracer, _name)):
        setattr(Tracer, _name, _operator(_name))


class _NoSuchMethodError(UnsupportedError, AttributeError):
    """So that `hasattr` says no."""


class Namespace:
    """NumPy, except that the functions that make arrays make traced ones."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __getattr__(self, name: str) -> Any:
        function = getattr(np, name)
        if not callable(function) or function not in FUNCTIONS:
            return function
        return lambda *args, **kwargs: dispatch(self._recording, function, args, kwargs)

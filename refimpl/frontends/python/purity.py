"""What is known of objects that are not the user's: which cannot change, and which calls are pure.

Whatever is not known to be pure is taken to have an effect, so a gap here costs only speed.
"""

import builtins
import collections
import enum
import functools
import os
import site
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

_ATOMS = {bool, int, float, complex, str, bytes, range, type(None), type(...), type(NotImplemented)}
_NUMERIC = ("numpy", "ml_dtypes")
_IMMUTABLE_TYPE = 1 << 8
_PURE_MODULES = {"math", "cmath", "_operator", "itertools"}
_PURE_BUILTINS = """
    __build_class__ abs all any ascii bin chr delattr divmod eval format iter locals max min next
    oct ord hex pow repr round setattr sorted sum vars
""".split()  # noqa: SIM905
_PURE: list[Any] = [getattr(builtins, name) for name in _PURE_BUILTINS]
_PURE += [functools.reduce, functools.partial, SimpleNamespace]
_PURE += [collections.OrderedDict, collections.defaultdict, collections.deque]
_PURE_IDS = frozenset(map(id, _PURE))

_IMPURE_NUMPY_MODULES = tuple(
    f"numpy.{name}"
    for name in """
    random matlib testing ctypeslib f2py lib.format lib._format_impl lib.npyio lib._npyio_impl
    lib._datasource
    """.split()  # noqa: SIM905
)
_IMPURE_NUMPY = frozenset(
    """
    load loadtxt genfromtxt fromfile fromregex save savez savez_compressed savetxt memmap
    open_memmap seterr seterrcall geterr geterrcall setbufsize getbufsize printoptions
    set_printoptions get_printoptions array2string array_repr array_str info show_config
    show_runtime datetime64 set_default_printstyle
    """.split()  # noqa: SIM905
)
#: Modules of ours whose functions record nodes, or choose how they are recorded.
_TRACING_MODULES = ("refimpl.frontends.numpy.", "refimpl.ops.precision", "refimpl.custom.operator")
_LIBRARY_FOLDERS = (os.path.dirname(os.__file__), *site.getsitepackages(), "<frozen")
_LIBRARY_FOLDERS += (site.getusersitepackages(),)


def module_of(thing: Any) -> str:
    """Where a function or a class is defined, even if `functools.wraps` says otherwise."""
    if type(thing) is FunctionType:
        thing = vars(thing)["__wrapped__"] if _is_context_manager(thing) else thing
        return str(thing.__globals__.get("__name__"))
    return str(getattr(thing, "__module__", ""))


def _is_context_manager(function: FunctionType) -> bool:
    return function.__globals__.get("__name__") == "contextlib" and "__wrapped__" in vars(function)


def is_library_file(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS)


def is_immutable(value: Any) -> bool:
    """Whether `value` is data that can never change, and can be compared at little cost."""
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(is_immutable, value))
    if kind is slice:
        return is_immutable((value.start, value.stop, value.step))
    if issubclass(kind, enum.Enum):
        return is_record_class(kind) and is_immutable(value._value_)
    is_numpy = issubclass(kind, np.generic | np.dtype) and kind.__module__.startswith(_NUMERIC)
    return kind in _ATOMS or (is_numpy and not issubclass(kind, np.void))


def is_frozen(array: Any) -> bool:
    """Whether an array, and whatever owns its memory, is read-only."""
    while type(array) is np.ndarray and not array.flags.writeable:
        array = array.base
    return array is None or type(array) is bytes


def is_pure(value: Any) -> bool:
    """Whether traced code may hold `value` itself: it reads and changes nothing of its own."""
    kind = type(value)
    if id(value) in _PURE_IDS:
        return True
    if kind is np.ufunc:
        return not value.__name__.endswith("(vectorized)")  # np.frompyfunc's call user code
    if kind is BuiltinFunctionType:
        return value.__module__ in _PURE_MODULES
    if issubclass(kind, type):
        if value.__module__ == "builtins" and not is_mutable_class(value):
            return value not in (type, super)
        if issubclass(value, BaseException):
            own = (vars(base).items() for base in value.__mro__ if is_mutable_class(base))
            return not any(
                _is_code(attribute) or not name.startswith("__")
                for items in own
                for name, attribute in items
            )
        is_scalar = issubclass(value, np.generic) and value.__module__ == "ml_dtypes"
        return (
            value.__module__ in _PURE_MODULES
            or is_scalar
            or is_numpys(value)
            or is_record_class(value)
        )
    return module_of(value if kind is FunctionType else kind).startswith(_TRACING_MODULES)


def is_mutable_class(kind: type) -> bool:
    """One that is written in C is not."""
    return not kind.__flags__ & _IMMUTABLE_TYPE


def is_numpys(value: Any) -> bool:
    """Whether `value` is a function or a class of NumPy's that only computes."""
    if not issubclass(type(value), (FunctionType, BuiltinFunctionType, type(np.sum), type)):
        return False
    if getattr(value, "__closure__", None):  # as a decorator, np.errstate holds the user's function
        return False
    module = module_of(value)
    return (
        module.partition(".")[0] == "numpy"
        and not module.startswith(_IMPURE_NUMPY_MODULES)
        and value.__name__ not in _IMPURE_NUMPY
    )


def is_singleton(value: Any) -> bool:
    """Whether a program has one such object for good, so that a guard can ask for that one."""
    if type(value) is BuiltinFunctionType and type(value.__self__) is ModuleType:
        return True
    return issubclass(type(value), type | ModuleType) or is_numpys(value)


def is_record_class(kind: type) -> bool:
    """Whether `kind` is an enum or a named tuple with no code or attributes of the user's."""
    if issubclass(kind, enum.Enum):
        if any(name[0] != "_" for member in kind for name in vars(member)):
            return False
        own = (
            it
            for base in kind.__mro__[:-1]
            if base.__module__ not in _MIXINS
            for it in vars(base).values()
        )
        return not any(_is_code(it) and module_of(_unwrapped(it)) != "enum" for it in own)
    if kind.__bases__ != (tuple,) or "_fields" not in vars(kind):
        return False
    return vars(kind).keys() - set(vars(kind)["_fields"]) <= _NAMED_TUPLE_NAMES and not any(
        module_of(_unwrapped(it)).partition("_")[0] not in ("collections", "namedtuple")
        for it in vars(kind).values()
        if _is_code(it)
    )


_MIXINS = ("enum", "builtins")
_NAMED_TUPLE_NAMES = {
    *vars(collections.namedtuple("Empty", "")),
    "__annotations__",
    "__orig_bases__",
}
_NAMED_TUPLE_NAMES |= {"__firstlineno__", "__static_attributes__"}


def _is_code(attribute: Any) -> bool:
    return type(_unwrapped(attribute)) in (FunctionType, property, functools.cached_property)


def _unwrapped(attribute: Any) -> Any:
    return attribute.__func__ if type(attribute) in (staticmethod, classmethod) else attribute

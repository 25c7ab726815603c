"""Calls behind the membrane.

A Python function runs as it is, or with hooks, but its globals, cells and defaults are lifted.
Of other callables, only those that are known to be pure run at all.
"""

from __future__ import annotations

import builtins
import functools
import sys
from abc import ABCMeta
from collections import Counter
from collections.abc import Callable, Hashable
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar

import numpy as np

from refimpl.errors import TraceError, locate
from refimpl.frontends.numpy.mixed import Mixed, settled
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import (
    FUNCTIONS,
    LONG_LOOP,
    MAX_UNROLLED,
    Tracer,
    dispatch,
    has_layout,
)
from refimpl.frontends.python import hooks, purity
from refimpl.frontends.python.flow.attempts import Attempt
from refimpl.frontends.python.flow.branches import RaisedInRegion
from refimpl.frontends.python.flow.expressions import FLOW
from refimpl.frontends.python.flow.hooks import Flow
from refimpl.frontends.python.flow.stacks import Stack
from refimpl.frontends.python.from_numba import is_compiled_by_numba, plain_callable
from refimpl.frontends.python.guards import Source
from refimpl.frontends.python.membrane import Membrane
from refimpl.frontends.python.proxies import Handle, Proxy, find, handle_of, unwrapped
from refimpl.ir.trees import flatten

Answer = TypeVar("Answer")

#: The steps of all loops in a trace, even those that touch no array. One may never end.
_MAX_LOOP_STEPS = 100_000


class Wrapper:
    """A callable that means the same as its `function`, such as what `jit` returns."""

    function: Any


class Reader(Membrane):
    """One trace of Python code."""

    def __init__(self, recording: Recording, attempt: Attempt) -> None:
        super().__init__(recording)
        self.attempt, attempt.failed_at, attempt.unwatched = attempt, (), ""
        self._flow = Flow(recording, attempt, self.origins)
        #: That of the first function. Its code is the user's, even if it is installed.
        self._package: str | None = None
        #: Which statement the trace is at, if it is of a stretch of statements.
        self.position = 0
        #: Whether NumPy has been called for real, and so the code may hold real arrays.
        self.has_called_numpy = False
        self._functions: dict[Handle, FunctionType] = {}
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._loop_steps, self._unrolled = 0, Counter[Hashable]()
        self._steps_before: dict[Hashable, int] = {}
        self._outer_exception = sys.exception()

    def proxy(self, value: Any, source: Source) -> Any:
        return Proxy(Handle(self, value, source))

    def keeps_changing(self, source: Source) -> bool:
        return False

    def unguarded(self, cause: str, function: Callable[..., Any], /, *args: Any) -> Any:
        """`function(*args)` would run code or read state that no guard can check."""
        self.recording.refuse(cause)

    # ---- Calls

    def call(self, callee: Handle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value, kind, source = callee.value, callee.kind, callee.source
        if source is None:
            return callee.bound("__call__")(*args, **kwargs)
        if (plain := plain_callable(value)) is not value:
            return plain(*args, **kwargs)
        if replacement := _BUILT_INS.get(id(value)):
            return replacement(self, *args, **kwargs)
        if purity.is_numpys(value):
            value, args = _without_stacks(value, args, kwargs)
            is_traced = any(issubclass(type(it), Tracer) for it in flatten((args, kwargs))[0])
            if value in FUNCTIONS and (is_traced or self.traces_creation(value)):
                return dispatch(self.recording, value, args, kwargs)
            return self.call_numpy(value, args, kwargs)
        if issubclass(kind, Wrapper):
            return self.lift_attribute(value, source, "function")(*args, **kwargs)
        if kind is functools.partial:
            parts = (self.lift_attribute(value, source, it) for it in ("func", "args", "keywords"))
            function, first, named = parts
            return function(*first, *args, **{**named, **kwargs})
        return self.call_other(callee, source, args, kwargs)

    def traces_creation(self, function: Any) -> bool:
        """Whether the array that `function` makes is traced, so that it can take traced values."""
        return function.__name__ in ("zeros", "ones", "empty", "full")

    def call_numpy(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(type(leaf) is str and leaf in ("now", "today") for leaf in flatten(args)[0]):
            self.recording.refuse("as a date, this text reads the clock")
        self.has_called_numpy = True
        return function(*args, **kwargs)

    def call_other(
        self, callee: Handle, source: Source, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        value, cause = callee.value, f"the call of {callee.name} cannot be compiled"
        if is_compiled_by_numba(value):
            self.recording.refuse(f"{cause} while it has Numba's decorator")
        if callee.kind is FunctionType:
            # One of NumPy's that gets here has an effect, but its helpers would pass for pure.
            if purity.module_of(value).partition(".")[0] == "numpy":
                self.recording.refuse(cause)
            if not purity.is_library_file(value.__code__.co_filename):
                return self._behind_membrane(callee, source)(*args, **kwargs)
            return self._call_library(callee, source, args, kwargs, cause)
        if type(find(callee.kind, "__call__")[0]) is FunctionType:
            return callee.bound("__call__")(*args, **kwargs)
        if issubclass(callee.kind, type) and _is_plain_class(value):
            instance = Handle(self, object.__new__(value), None)
            proxy = Proxy(instance)
            if instance.bound("__init__")(*args, **kwargs) is not None:
                raise TypeError("__init__() should return None")
            return proxy
        return self.recording.refuse(cause)

    def _call_library(
        self, callee: Handle, source: Source, args: Any, kwargs: Any, cause: str
    ) -> Any:
        """The user wants to hear of the call, and not of what was refused deep inside it."""
        try:
            return self._behind_membrane(callee, source)(*args, **kwargs)
        except Exception:
            if not hasattr(self.recording.refusal, "unknowns") and self.recording.refusal:
                self.recording.refusal = None
                self.recording.refuse(cause)
            raise

    def _behind_membrane(self, callee: Handle, source: Source) -> FunctionType:
        if callee not in self._functions:
            function, guards = callee.value, self.guards
            guards.require(f"{source.variable}.__code__ is {guards.constant(function.__code__)}")
            if source.variable not in guards.constants:
                module = guards.constant(function.__globals__)
                guards.require(f"{source.variable}.__globals__ is {module}")
            self.note(source, function.__code__, f"the function {function.__qualname__}")
            code = self._with_hooks(function)
            cells = tuple(self._cell(function, source, name) for name in code.co_freevars)
            copy = FunctionType(code, self.namespace(function.__globals__), None, None, cells)
            # If it had no defaults, new ones cannot change a call that did without.
            copy.__defaults__ = function.__defaults__ and self._defaults(function, source)
            if function.__kwdefaults__:
                copy.__kwdefaults__ = self.lift_attribute(function, source, "__kwdefaults__")
            self._functions[callee] = copy
        return self._functions[callee]

    def _defaults(self, function: FunctionType, source: Source) -> tuple[Any, ...]:
        values, code = function.__defaults__ or (), function.__code__
        whole = self.guards.attribute(source, "__defaults__")
        self.guards.require(f"len({whole.variable}) == {len(values)}")
        names = code.co_varnames[code.co_argcount - len(values) : code.co_argcount]
        return tuple(
            self.lift(values[position], self.guards.item(whole, position).named(name))
            for position, name in enumerate(names)
        )

    def _with_hooks(self, function: FunctionType) -> CodeType:
        code = function.__code__
        hazard = hooks.hazard_in(code, code.co_filename, not self.recording.is_speculative)
        package = purity.module_of(function).partition(".")[0]
        self._package = package if self._package is None else self._package
        is_users = package == self._package or not purity.is_library_file(code.co_filename)
        is_users &= package not in ("refimpl", "fastpath")
        if not (is_users or hazard or (self.recording.has_python and hooks.has_loop(code))):
            return code
        if rewritten := hooks.with_hooks(code, code.co_filename, is_users):
            return rewritten
        if hazard:
            error = TraceError(hazard[0])
            locate(error, "", hazard[1])
            self.recording.refuse(error)
        return code

    def _cell(self, function: FunctionType, source: Source, name: str) -> CellType:
        position = function.__code__.co_freevars.index(name)
        try:
            contents = (function.__closure__ or ())[position].cell_contents
        except ValueError:  # to read it raises, as it should
            return CellType()
        inner = self.guards.part(source, f"{{}}.__closure__[{position}].cell_contents", f".{name}")
        return CellType(self.lift(contents, inner.named(name)))

    def namespace(self, module: dict[str, Any]) -> dict[str, Any]:
        """Globals for traced code of this module. Every name falls through to the built-ins."""
        if id(module) not in self._namespaces:
            names = _Names(self, module)
            names["__import__"] = self._import
            names |= {hooks.STEP: self._at_loop_step, hooks.HANDLER: self.at_handler}
            names |= {hooks.SUBJECT: self._at_match, hooks.REFUSE: self.recording.refuse}
            names[hooks.TRUTH], names[FLOW] = self._at_truth, self._flow
            names[hooks.POSITION] = functools.partial(setattr, self, "position")
            own: dict[str, Any] = {
                name: module[name] for name in ("__name__", "__package__") if name in module
            }
            self._namespaces[id(module)] = {"__name__": "", **own, "__builtins__": names}
        return self._namespaces[id(module)]

    def _import(self, *args: Any) -> Any:
        """An import has its effects only once, however often it runs."""
        module = __import__(*args)
        return self.lift(module, self.guards.fixed(module, module.__name__))

    # ---- Hooks

    def _at_loop_step(self, loop: Hashable) -> bool:
        recording = self.recording
        if recording.refusal:  # or a loop that retries after any error would never end
            raise recording.refusal
        self._loop_steps += 1
        self._unrolled[loop] += self._steps_before.get(loop) != recording.steps
        self._steps_before[loop] = recording.steps
        is_long = self._unrolled[loop] > MAX_UNROLLED or self._loop_steps > _MAX_LOOP_STEPS
        if is_long and recording.has_python:
            recording.refuse(LONG_LOOP)
        return True

    def at_handler(self) -> None:
        """A stand-in can cause an error that the real thing would not, such as a TypeError."""
        error = sys.exception()
        if isinstance(error, RaisedInRegion):
            self.recording.refuse("the function handles an error that it raises for some data")
        is_new = isinstance(error, Exception) and error is not self._outer_exception
        if self.recording.refusal and is_new:
            raise self.recording.refusal
        if self.recording.is_speculative and is_new and not _is_genuine(error):
            self.recording.refuse(f"the function handles a {type(error).__name__}")

    def _at_truth(self, value: Any) -> Any:
        """No stand-in is the very object True."""
        value = settled(value)
        return bool(value) if issubclass(type(value), Number) and value.__class__ is bool else value

    def _at_match(self, subject: Any) -> Any:
        leaves = flatten(subject := self._at_truth(subject))[0]
        if any(type(leaf) is Proxy or leaf is not self._at_truth(leaf) for leaf in leaves):
            return self.unguarded("a `match` on an object cannot be traced", unwrapped, subject)
        return subject

    # ---- Built-ins that would tell a stand-in from what it stands for

    def is_instance(self, value: Any, classes: Any, /) -> bool:
        if type(classes) is tuple:
            return any(self.is_instance(value, kind) for kind in classes)
        check, owner = find(type(unwrapped(classes)), "__instancecheck__")
        if type(check) is FunctionType and owner is not ABCMeta and not _is_alias(classes):
            cause = "this class looks at the object itself in isinstance, which cannot be traced"
            return bool(self.unguarded(cause, isinstance, value, classes))
        return self.ask_class(value, lambda kind: self._is_subclass(kind, classes))

    def ask_class(self, value: Any, question: Callable[[Any], Answer]) -> Answer:
        """The answer for the class of what `value` stands for."""
        if type(value) is Proxy:
            return question(handle_of(value).kind)
        answer, others = question(value.__class__), self.recording.array_classes
        if type(value) is Mixed and any(question(kind) != answer for kind in value.form.classes):
            value.needs_value("its class")
        if type(value) is Tracer and any(question(kind) != answer for kind in others):
            self.recording.refuse("the function asks for the class of an array that is not NumPy's")
        return answer

    def _is_subclass(self, kind: Any, classes: Any, /) -> bool:
        if type(classes) is tuple:
            return any(self._is_subclass(kind, it) for it in classes)
        kind, classes, constant = unwrapped(kind), unwrapped(classes), self.guards.constant
        answer = issubclass(kind, classes)
        if not answer and isinstance(classes, ABCMeta):  # it may be registered later
            self.guards.require(f"not issubclass({constant(kind)}, {constant(classes)})")
        return answer

    def _type(self, value: Any, /, *parts: Any) -> Any:
        if parts:
            return self.unguarded("a new class cannot be traced", type, value, *parts)
        return self.lift_class(self.ask_class(value, lambda kind: kind))

    def _super(self, *args: Any) -> Any:
        if not args:
            frame = sys._getframe(3)  # past `call` and the proxy
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        owner, instance = unwrapped(args[0]), args[1]
        if type(instance) is Proxy and owner in handle_of(instance).kind.__mro__:
            return _Super(handle_of(instance), owner)
        return (
            super(owner, instance)
            if type(instance) is not Proxy
            else self.unguarded("super() of a class cannot be traced", super, owner, instance)
        )


class _Super:
    def __init__(self, instance: Handle, after: type) -> None:
        object.__setattr__(self, "find", functools.partial(instance.bound, after=after))

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "find")(name)


class _Names(dict[str, Any]):
    """The globals of a module and then the built-ins, each lifted when it is first read."""

    def __init__(self, reader: Reader, module: dict[str, Any]) -> None:
        self._reader, self._module = reader, module

    def __missing__(self, name: str) -> Any:
        guards, scope = self._reader.guards, self._module
        if name not in scope:
            guards.require(f"{guards.constant(name)} not in {guards.constant(scope)}")
            scope = vars(builtins)
        value, source = scope[name], guards.item(guards.fixed(scope, ""), name)
        self[name] = self._reader.lift(value, source.named(name))
        return self[name]


def _without_stacks(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, tuple[Any, ...]]:
    """To NumPy, a list of rows is an array."""
    if len(args) == 1 and type(args[0]) is Stack and function is np.stack:
        return np.moveaxis, (args[0].as_array(needs_items=True), 0, kwargs.pop("axis", 0))
    return function, tuple(it.as_array() if type(it) is Stack else it for it in args)


def _is_genuine(error: Any) -> bool:
    is_common = isinstance(error, LookupError | StopIteration | ArithmeticError | AssertionError)
    return is_common or (type(error).__base__ is Exception and purity.is_mutable_class(type(error)))


def _is_alias(classes: Any) -> bool:
    """Whether it is one of `typing`'s names for classes, such as `Sequence` or a `Union`."""
    return not issubclass(type(unwrapped(classes)), type)


def _is_plain_class(kind: Any) -> bool:
    """Whether an instance is no more than its attributes."""
    return kind.__new__ is object.__new__ and not (
        hasattr(kind, "__del__") or getattr(kind, "__abstractmethods__", None)
    )


def _has_attribute(reader: Reader, value: Any, name: str, /) -> bool:
    if issubclass(type(value), Tracer):
        return reader.ask_class(value, lambda kind: hasattr(kind, name))
    return hasattr(value, name)


def _attribute(reader: Reader, value: Any, name: str, /, *default: Any) -> Any:
    return getattr(value if _has_attribute(reader, value, name) else _NOTHING, name, *default)


def _length(_: Reader, value: Any, /) -> Any:
    """A size that varies stays a symbol."""
    if type(value) is Stack:
        return value.length
    return value.shape[0] if has_layout(value) and value.ndim else len(value)


def _is_callable(_: Reader, value: Any, /) -> bool:
    return callable(unwrapped(value))


_NOTHING = object()
_BUILT_INS: dict[int, Callable[..., Any]] = {
    id(isinstance): Reader.is_instance,
    id(issubclass): Reader._is_subclass,
    id(type): Reader._type,
    id(super): Reader._super,
    id(hasattr): _has_attribute,
    id(getattr): _attribute,
    id(len): _length,
    id(callable): _is_callable,
}

"""A function that is compiled as it is called, as far as it can be."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any

from refimpl.errors import InputError, ProgramRaisedError, TraceError
from refimpl.frontends.numpy.arguments import positional_names
from refimpl.frontends.numpy.recording import Recording, line_name
from refimpl.frontends.python import purity
from refimpl.frontends.python.calls import Wrapper
from refimpl.frontends.python.entries import MISS, Refusal
from refimpl.frontends.python.explaining import Explanation
from refimpl.frontends.python.guards import Source
from refimpl.frontends.python.inputs import Guarded
from refimpl.frontends.python.outlining import Outliner
from refimpl.frontends.python.proxies import find
from refimpl.frontends.python.specialising import Policy, Session, Site
from refimpl.frontends.python.splitting import SplitFunction, policy_for_part, run_refused
from refimpl.frontends.python.target import Target

Function = Callable[..., Any]

#: The packages whose functions never count as the user's.
_NEVER_SPLIT = ("refimpl", "fastpath", "numpy")

#: The split functions that are running. A recursion runs as it is, or it would need a deeper stack.
_running: ContextVar[tuple[SplitFunction, ...]] = ContextVar("split functions", default=())


class Jitted(Wrapper):
    def __init__(
        self, function: Function, target: Target, static: Iterable[str] = (), strict: bool = False
    ) -> None:
        if not callable(function):
            raise InputError(f"expected a function to compile, not {type(function).__name__}")
        if not isinstance(function, Jitted):
            functools.update_wrapper(
                self, function, updated=("__dict__",) * inspect.isfunction(function)
            )
        self.function, self._static = function, frozenset(static)
        self._session = Session(target, strict)
        self._sites: dict[Hashable, Site] = {}
        self._splits: dict[Hashable, SplitFunction | str] = {}
        #: The fast path: the guarded entries of the site that was last called with no keywords.
        self._entries: tuple[Any, ...] = ()
        self._package = _package(_resolved(function, (), {})[0])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for entry in () if kwargs else self._entries:
            if type(result := entry(args)) is not Refusal:
                return result
            if result is not MISS:
                break
        if Recording.active():  # a library that is being traced has called it
            return self.function(*args, **kwargs)
        site = self._own_site(len(args), tuple(kwargs))
        outcome = site((*args, *kwargs.values()))
        self._entries = self._entries if kwargs else site.entries
        return self._finish(site, outcome, False, self.function, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<jit of {self.function!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """The function and the options travel. What was compiled is found again in the cache."""
        session, function = self._session, self.function
        if _named(function) is self:
            # Its name now leads to this object, so a copy of it goes by a longer one.
            function = vars(self).setdefault("undecorated", _renamed(function, "undecorated"))
        return type(self), (function, session.target, self._static, session.is_strict)

    def explain(self) -> Explanation:
        return self._session.journal.explanation(_name(self.function))

    def _own_site(self, count: int, keywords: tuple[str, ...]) -> Site:
        if (key := (count, keywords)) not in self._sites:
            function, limit = self.function, math.inf if self._static else 64
            policy = Policy(patience=8, limit=limit, least_work=None)
            if self._session.is_strict:
                policy = Policy(patience=math.inf, limit=math.inf, least_work=None)

            def code(reader: Guarded, *values: Any) -> Any:
                callee = reader.lift(function, reader.guards.fixed(function, _name(function)))
                return _trace_call(count, keywords, reader, *values, callee)

            sources = _arguments(function, count, keywords, self._static)
            self._sites[key] = Site(self._session, _where(function), code, sources, policy)
        return self._sites[key]

    def _inner_site(
        self, is_in_loop: bool, function: FunctionType, count: int, keywords: tuple[str, ...]
    ) -> Site:
        """Closures of one function share a site, so the function is the last of its values."""
        if (key := (function.__code__, is_in_loop, count, keywords)) not in self._sites:
            sources = _arguments(function, count, keywords, frozenset())
            sources.append(Source(f"a{len(sources)}", "", function.__name__))
            code = functools.partial(_trace_call, count, keywords)
            policy = policy_for_part(self._session, is_in_loop)
            self._sites[key] = Site(self._session, _where(function), code, sources, policy)
        return self._sites[key]

    def _finish(
        self, site: Site, result: Any, is_in_loop: bool, function: Any, args: Any, kwargs: Any
    ) -> Any:
        """What a call gives, after its site has given `result`."""
        if type(result) is not Refusal:
            self._session.compiled_runs += 1
            return result
        if self._session.is_strict:
            if isinstance(result.error, ProgramRaisedError):
                function(*args, **kwargs)  # which raises the function's own error
            raise result.error or TraceError(result.cause)
        plain = functools.partial(function, *args, **kwargs)
        split = functools.partial(self._split, result, is_in_loop, function, args, kwargs)
        return run_refused(site, result, plain, split)

    def _split(
        self, refusal: Refusal, is_in_loop: bool, callable: Any, args: Any, kwargs: Any
    ) -> Any:
        function, args, kwargs = _resolved(callable, args, kwargs)
        if not self._is_users(function):
            self._session.journal.in_python(refusal.cause)
            return function(*args, **kwargs)
        key = function.__code__, function.__code__.co_filename, id(function.__globals__), is_in_loop
        if key not in self._splits:
            outliner = Outliner.of(function.__code__)
            self._splits[key] = (
                outliner
                if isinstance(outliner, str)
                else SplitFunction(
                    self._session, outliner, function.__globals__, self._callee, is_in_loop
                )
            )
        if isinstance(split := self._splits[key], str):
            whole = f"So does all of {function.__name__}, since {split}"
            self._session.journal.in_python(f"{refusal.cause}. {whole}")
        if isinstance(split, str) or split in _running.get():
            return function(*args, **kwargs)
        token = _running.set((*_running.get(), split))
        try:
            return split(function, args, kwargs)
        finally:
            _running.reset(token)

    def _callee(self, is_in_loop: bool, callable: Any) -> Any:
        """What a statement in Python calls: a function of the user's is compiled in its turn."""
        if not self._is_users(_resolved(callable, (), {})[0]):
            return callable

        def call(*given: Any, **named: Any) -> Any:
            function, args, kwargs = _resolved(callable, given, named)
            site = self._inner_site(is_in_loop, function, len(args), tuple(kwargs))
            outcome = site((*args, *kwargs.values(), function))
            return self._finish(site, outcome, is_in_loop, function, args, kwargs)

        return call

    def _is_users(self, function: Any) -> bool:
        if type(function) is not FunctionType or _package(function) in _NEVER_SPLIT:
            return False
        is_installed = purity.is_library_file(function.__code__.co_filename)
        return not is_installed or _package(function) == self._package


def _trace_call(count: int, keywords: tuple[str, ...], _: Guarded, /, *values: Any) -> Any:
    *arguments, function = values
    return function(*arguments[:count], **dict(zip(keywords, arguments[count:], strict=True)))


def _arguments(
    function: Any, count: int, keywords: tuple[str, ...], static: frozenset[str]
) -> list[Source]:
    return [
        Source(f"a{number}", name, name, is_argument=True, is_static=name in static)
        for number, name in enumerate([*positional_names(function, count), *keywords])
    ]


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _resolved(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The plain function behind a method, a partial or a callable object, and what it is given."""
    while (kind := type(function)) is not FunctionType and not issubclass(kind, Wrapper):
        if kind is MethodType:
            function, args = function.__func__, (function.__self__, *args)
        elif kind is functools.partial:
            function, args, kwargs = function.func, function.args + args, function.keywords | kwargs
        elif type(method := find(kind, "__call__")[0]) is FunctionType:
            function, args = method, (function, *args)
        else:
            break
    return function, args, kwargs


def _package(function: Any) -> str:
    return purity.module_of(function).partition(".")[0] if type(function) is FunctionType else ""


def _where(callable: Any) -> str:
    function = _resolved(callable, (), {})[0]
    if type(function) is not FunctionType:
        return _name(function)
    code = function.__code__
    return f"{code.co_name} ({line_name(code.co_filename, code.co_firstlineno)})"


def _named(function: Any) -> Any:
    """What pickle would find under the function's name."""
    found = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found


def _renamed(function: Any, suffix: str) -> FunctionType:
    parts = (
        function.__code__,
        function.__globals__,
        None,
        function.__defaults__,
        function.__closure__,
    )
    copy: Any = functools.update_wrapper(FunctionType(*parts), function)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__qualname__ = f"{function.__qualname__}.{suffix}"
    del copy.__wrapped__
    result: FunctionType = copy
    return result

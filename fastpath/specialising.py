"""Programs of ONNX models, which read their model again for a call that one graph cannot serve."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, cast

from fastpath.compile_scope import compile_scope
from fastpath.cpu.target import host
from fastpath.program_cache import Compile, absolute, compile_file, entry_name, read_unchanged
from fastpath.progress import shown_if_slow
from fastpath.runtime.program import Program, set_fallback
from refimpl.errors import GraphError, InputError, LoadError, TruefoldError, UnsupportedError
from refimpl.interpreter.executor import merge_named
from refimpl.ir.graph import Graph
from refimpl.loading import from_onnx, read_file
from refimpl.locks import cached_property
from refimpl.ops.precision import settings

if TYPE_CHECKING:  # a program from the cache does without onnx
    import onnx

    from refimpl.frontends.onnx.specialising import Specialiser

#: Each graph holds its own copy of the weights.
_MAX_GRAPHS = 16


@compile_scope()
def compile_path(
    path: str, threads: int, compile: Compile, dims: Mapping[str, int], *, may_defer: bool = True
) -> Program:
    """`compile(load(path, dims))` or the cache's copy of it, for every call that the model runs."""
    name = entry_name(path)
    try:
        program = compile_file(path, name, threads, compile, dims)
    except (GraphError, UnsupportedError) as error:
        if not (may_defer and name and _depends_on_the_call(model := read_file(path), error)):
            raise
        return _deferred(cast("onnx.ModelProto", model), threads, dims, error)
    if name:
        read = partial(read_unchanged, absolute(path), name)
        set_fallback(program, _Fallback(read, threads, dims))
    return program


@compile_scope()
def compile_model(
    model: onnx.ModelProto, threads: int, compile: Compile, dims: Mapping[str, int]
) -> Program:
    """The same for a model in memory, of which the program keeps a copy."""
    try:
        program = compile(from_onnx(model, dims))
    except (GraphError, UnsupportedError) as error:
        if not _depends_on_the_call(model, error):
            raise
        return _deferred(model, threads, dims, error)
    set_fallback(program, _Fallback(_copier(model), threads, dims))
    return program


def _depends_on_the_call(contents: Graph | onnx.ModelProto, error: TruefoldError) -> bool:
    if isinstance(contents, Graph):
        return False
    from refimpl.frontends.onnx.specialising import depends_on_the_call

    return depends_on_the_call(contents, error)


def _copier(model: onnx.ModelProto) -> Callable[[], onnx.ModelProto]:
    """It pickles, and gives the model as it is now, whatever its owner does to it."""
    return partial(_itself, deepcopy(model))


def _itself(model: onnx.ModelProto) -> onnx.ModelProto:
    return model


def _deferred(
    model: onnx.ModelProto, threads: int, dims: Mapping[str, int], error: TruefoldError
) -> Program:
    fallback = _Fallback(_copier(model), threads, dims, has_general=False)
    return cast(Program, DeferredProgram(fallback, threads, str(error)))


class _Fallback:
    """It reads nothing until a call needs it, and keeps the precision scope it was made in."""

    def __init__(
        self,
        read: Callable[[], Graph | onnx.ModelProto],
        threads: int,
        dims: Mapping[str, int],
        has_general: bool = True,
    ) -> None:
        self._read, self._threads, self._dims = read, threads, dims
        self._has_general, self._precision = has_general, dict(settings.get())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "specialiser"}

    def __call__(self, arguments: Sequence[Any], failure: InputError | None = None) -> Any:
        try:
            specialiser = self.specialiser
        except LoadError as error:
            if failure is None:
                raise
            failure.add_note(f"The model could not be read again for this call: {error}")
            raise failure from None
        if specialiser is None:
            assert failure is not None
            raise failure
        return specialiser.run(list(arguments), failure)

    @cached_property
    def specialiser(self) -> Specialiser | None:
        """None for a saved graph, and for a model whose state another graph would not share."""
        model = _in_scope(self._precision, self._read)
        if isinstance(model, Graph):
            return None
        with compile_scope():
            from refimpl.frontends.onnx.interface import noted_updates
            from refimpl.frontends.onnx.specialising import FALLBACKS, GENERAL, Specialiser

        if any(noted_updates(model)):
            return None
        forms = FALLBACKS if self._has_general else (GENERAL, *FALLBACKS)
        compile = partial(_in_scope, self._precision, _compile, self._threads)
        return Specialiser(model, compile, forms, _MAX_GRAPHS, self._dims)


@compile_scope()
def _in_scope(precision: Mapping[str, str], function: Callable[..., Any], *arguments: Any) -> Any:
    context = contextvars.Context()
    context.run(settings.set, precision)
    return context.run(function, *arguments)


def _compile(threads: int, graph: Graph) -> Program:
    from fastpath.compiler import build
    from fastpath.plan.planning import Plan

    with shown_if_slow() as progress:
        return build(Plan(graph), host(), threads, progress)


class DeferredProgram:
    """It is called as a `Program` is, and compiles then, since no one graph serves its model."""

    def __init__(self, fallback: _Fallback, threads: int, cause: str) -> None:
        self._fallback, self.threads, self._cause = fallback, threads, cause

    def __repr__(self) -> str:
        return f"<Program on {self.threads} thread(s), compiled when it is called: {self._cause}>"

    def __call__(self, /, *arrays: Any, inputs: Any = None, **named: Any) -> Any:
        specialiser, named = self._fallback.specialiser, merge_named(inputs, named)
        assert specialiser is not None
        given = dict(zip(specialiser.inputs, arrays, strict=False))
        if len(arrays) > len(given):
            raise InputError(f"the model takes the inputs {list(given)}, but got {len(arrays)}")
        return specialiser.run(merge_named(given, named))

    @property
    def graph(self) -> NoReturn:
        raise UnsupportedError(f"this program has a graph for each kind of call: {self._cause}")

    kernels = code = graph

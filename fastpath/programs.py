"""`compile`: a program from the cache, or else from the compiler, which is only then imported."""

import copyreg
import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, cast

from fastpath.compile_scope import compile_again, compile_scope
from fastpath.cpu.target import host
from fastpath.pickling import reduce_program
from fastpath.progress import shown_if_slow
from fastpath.runtime.program import Program, keep_source, linkage_of
from fastpath.specialising import compile_model, compile_path
from refimpl.composites.overridable import overridable_names
from refimpl.cpus import available_cpus
from refimpl.errors import InputError, UnsupportedError
from refimpl.interpreter.backend import Progress
from refimpl.interpreter.executor import (
    Executor,
    another_like,
    plan_of,
    require_graph,
    with_plain_regions,
)
from refimpl.ir.graph import Graph
from refimpl.loading import Source, checked_dims, graph_of, is_in_memory, load, read_file
from refimpl.ops.precision import stamp

if TYPE_CHECKING:
    import onnx

MAX_THREADS = 1024

copyreg.pickle(Program, reduce_program)  # a method could not reach the compiler


@with_plain_regions.register
@compile_scope()
def _(program: Program) -> Executor | None:
    from fastpath.compiler import build
    from fastpath.plan.planning import REGION_PASSES, Plan

    if not (plan := linkage_of(program).plan).has_regions:
        return None
    plain = compile_again(Plan, plan.folded, bytewise=False, without=REGION_PASSES)
    return build(plain, host(), program.threads)


@another_like.register
def _(program: Program, graph: Graph) -> Executor | None:
    return compile_again(compile, graph, threads=program.threads)


@compile_scope()
def compile(
    graph: "Graph | Source",
    /,
    device: str = "cpu",
    threads: int | None = None,
    *,
    check: bool = False,
    dims: Mapping[str, int] | None = None,
) -> Program:
    """A program that computes `graph`, or the graph in a file, for any values of its sizes.

    `device` is "cpu" or "cuda". On the CPU, `threads` defaults to the number that this process may
    use. With `check`, the first call goes through `refimpl.check` kernel by kernel, and raises
    `CheckError` if that fails. `dims` fixes sizes by name, before a model is read. An ONNX model
    may also be given as bytes or as a `ModelProto`.
    """
    dims = checked_dims(dims)
    if isinstance(graph, Graph):
        graph, dims = graph_of(graph, dims), {}
    if check:
        from refimpl.oracle.first_call import CheckedOnFirstCall

        program = compile(graph, device, threads, dims=dims)
        source = graph if isinstance(graph, Graph) else load(graph, dims)
        by_kernel = plan_of(program) is not None
        return cast(Program, CheckedOnFirstCall(stamp(source), program, by_kernel))
    threads = checked_threads(device, threads)
    with shown_if_slow() as progress:
        if device == "cuda":
            return _compile_for_gpu(graph, dims, progress)
        compile_graph = partial(_compile_graph, threads=threads, progress=progress)
        if isinstance(graph, str | os.PathLike):
            return compile_path(os.fspath(graph), threads, compile_graph, dims)
        if is_in_memory(graph) and not isinstance(graph, Graph):
            return compile_model(
                cast("onnx.ModelProto", read_file(graph)), threads, compile_graph, dims
            )
        return compile_graph(require_graph(graph))


def _compile_graph(graph: Graph, threads: int, progress: Progress) -> Program:
    from fastpath.compiler import build
    from fastpath.plan.planning import Plan

    program = build(Plan(graph), host(), threads, progress)
    if overridable_names(graph):  # other programs let go of the weights as they were given
        source = stamp(graph)
        keep_source(program, lambda: source)
    return program


def _compile_for_gpu(
    graph: "Graph | Source", dims: Mapping[str, int], progress: Progress
) -> Program:
    """It is called as a `Program` is."""
    from fastpath.cuda.discovery import find_device
    from fastpath.cuda.program import compile_for

    device = find_device()
    is_source = isinstance(graph, str | os.PathLike) or is_in_memory(graph)
    graph = load(cast(Source, graph), dims) if is_source else require_graph(graph)
    return cast(Program, compile_for(device, graph, progress))


def checked_threads(device: str, threads: int | None) -> int:
    if not isinstance(device, str):
        raise InputError(
            f"the second argument is the device, not {type(device).__name__}. "
            "Give the inputs when you call the result"
        )
    if device not in ("cpu", "cuda"):
        raise UnsupportedError(f"device {device!r} is not supported ('cpu' and 'cuda' are)")
    if threads is None:
        return available_cpus()
    if not hasattr(threads, "__index__") or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)

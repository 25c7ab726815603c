"""What programs share while they live, and that all of it is freed when they are dropped."""

import gc
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath.cpu import code
from fastpath.runtime.program import image_of
from refimpl.ir import interning
from refimpl.ir.builder import Builder
from refimpl.ir.types import read_only_copy, type_of
from refimpl.ops.along_axes import Matmul
from refimpl.ops.movement import Transpose
from refimpl.ops.sources import Constant
from tests.contract import assert_same_bits
from tests.cuda.devices import needs_the_extra
from tests.executors import EXECUTORS, on_cuda, tiny_gpu

__all__ = ["tiny_gpu"]

WEIGHT = np.random.default_rng(0).integers(-3, 4, (1024, 1024)).astype(np.float32)
WEIGHT.flags.writeable = False


@contextmanager
def arrays_held():
    """Gives a function that measures live arrays, in weights. The collector is off."""

    def held():
        domain = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        traces = tracemalloc.take_snapshot().filter_traces([domain]).traces
        return round(sum(trace.size for trace in traces) / WEIGHT.nbytes)

    gc.disable()
    tracemalloc.start()
    try:
        yield held
    finally:
        tracemalloc.stop()
        gc.enable()


def product(x, weight=WEIGHT, is_transposed=False):
    """A graph that holds `weight` itself, and no copy."""
    builder = Builder()
    right = builder.emit(Constant(weight))
    right = builder.emit(Transpose((1, 0)), right) if is_transposed else right
    return builder.finish(builder.emit(Matmul(), builder.input("x", type_of(x)), right))


@pytest.mark.parametrize(("is_transposed", "copies"), [(False, 1), (True, 2)])
def test_programs_share_a_weight_what_is_folded_from_it_and_its_packed_copy(is_transposed, copies):
    rows = [np.ones((count, 1024), np.float32) for count in (8, 16)]
    graphs = [product(x, is_transposed=is_transposed) for x in rows]
    for graph in graphs:  # the compiler is slow while its memory is traced
        fastpath.compile(graph, threads=1)
    with arrays_held() as held:
        programs = [fastpath.compile(graph, threads=1) for graph in graphs]
        assert held() == copies
        del programs[0]
        assert_same_bits(programs[0](rows[1]), rows[1] @ (WEIGHT.T if is_transposed else WEIGHT))
        programs.clear()
        assert held() == 0


@needs_the_extra
def test_programs_share_a_weight_on_the_device():
    graphs = [product(np.ones((count, 1024), np.float32)) for count in (8, 16)]
    with arrays_held() as held:
        programs = list(map(on_cuda, graphs))
        assert held() == 1
        programs.clear()
        assert held() == 0


@pytest.mark.parametrize("make", EXECUTORS[1:])
def test_a_weight_that_was_rewritten_is_not_taken_for_the_old_one(make):
    x, weight = np.ones((8, 16), np.float32), WEIGHT[:16, :32].copy()
    programs = []
    for _ in range(2):
        weight.flags.writeable = True
        weight += 1
        weight.flags.writeable = False
        programs.append(make(product(x, weight)))
        assert_same_bits(programs[-1](x), x @ weight)


def test_copies_are_shared_only_if_their_bits_are_equal(monkeypatch):
    monkeypatch.setattr(interning.zlib, "crc32", lambda data: 0)
    zeros = np.zeros(1000)
    first, second, negative = map(read_only_copy, [zeros, zeros, -zeros])
    assert np.shares_memory(first, second) and not np.shares_memory(first, zeros)
    assert_same_bits([first, negative], [zeros, -zeros])
    assert not np.shares_memory(first, read_only_copy(first[:500]))  # a part keeps no whole alive


@pytest.mark.parametrize("make", EXECUTORS[:2])
def test_a_dropped_program_frees_its_weights_its_state_and_its_arena(make):
    def function(state, x):
        state += (x * WEIGHT).T + state.T

    x = np.ones((1024, 1024), np.float32)
    graph = refimpl.trace(function, x, x + 1)
    make(refimpl.freeze(graph, state=x))
    with arrays_held() as held:
        program = make(refimpl.freeze(graph, state=x + 1))
        program(x)
        assert held() >= 2
        del program
        assert held() == 0


def executable_bytes():
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    ranges = (fields[0].split("-") for fields in lines if "x" in fields[1] and len(fields) == 5)
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_dropped_program_frees_its_machine_code_and_another_keeps_its_own():
    x = np.ones(7723, np.int16)
    graph = refimpl.trace(lambda x: x * 79, x)
    first, second = fastpath.compile(graph), fastpath.compile(graph)
    (symbol,) = (kernel.symbol for kernel in image_of(first).code.values())
    before = executable_bytes()
    del first
    assert executable_bytes() < before
    assert_same_bits(second(x), x * 79)
    del second
    assert symbol not in code._known

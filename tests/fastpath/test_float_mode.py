"""The caller's floating-point mode changes no result, and is as it was after a call."""

import ctypes
import ctypes.util
import platform
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath.runtime import thread_pool
from refimpl.interpreter.executor import Interpreter
from tests.contract import assert_same_bits, evaluate_fused
from tests.embedding import c_program, imported, needs
from tests.executors import EXECUTORS, tiny_gpu

__all__ = ["tiny_gpu"]

TINY = np.float32([1e-40, 3e-42, -1e-45, 2e-38])
VECTOR = refimpl.TensorType("float32", ("n",))


@contextmanager
def flushing():
    torch = pytest.importorskip("torch")
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush")
    try:
        yield
        assert not (TINY / 4).any(), "the caller's mode was not restored"
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def rounding_up():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the number of the mode depends on the platform")
    library = ctypes.CDLL(ctypes.util.find_library("m"))
    library.fesetround(0x800)
    try:
        yield
        assert np.float32(1) + TINY[0] > 1, "the caller's mode was not restored"
    finally:
        library.fesetround(0)


def function(x, number):
    return x / np.float32(3) + TINY[:1], x.astype("f8") + number * 3, x > 0


GRAPH = refimpl.trace(function, VECTOR, np.float32(1))
EXPECTED = function(TINY, np.float32(1e-41))


@pytest.mark.parametrize("mode", [flushing, rounding_up])
@pytest.mark.parametrize("make", [*EXECUTORS, evaluate_fused])
def test_a_compile_and_a_call(make, mode):
    with mode():
        program = make(GRAPH)
        found = [program(TINY, 1e-41) for _ in range(2)]
    for results in found:
        assert_same_bits(results, EXPECTED)


def test_threads_that_a_flushing_caller_starts(monkeypatch):
    monkeypatch.setattr(thread_pool, "allowed_cpus", lambda: frozenset(range(3)))
    thread_pool._pool.cache_clear()
    x, program = np.tile(TINY, 1 << 17), fastpath.compile(GRAPH, threads=3)
    with flushing():
        found = [program(x, 1e-41) for _ in range(3)]
    for results in found:
        assert_same_bits(results, function(x, np.float32(1e-41)))


def test_a_call_that_fails_restores_the_mode():
    program = fastpath.compile(refimpl.trace(lambda x, place: x[place], VECTOR, np.array(0)))
    for call in program, Interpreter(program.graph):
        with flushing(), pytest.raises(refimpl.BadIndexError):
            call(TINY, 4)


def test_folding_and_the_text_form():
    def function(narrow, wide):
        return narrow / np.float32(3), wide / 3

    wide = np.array([1e-310, 5e-324])
    graph = refimpl.freeze(refimpl.trace(function, TINY, wide), narrow=TINY, wide=wide)
    with flushing():
        folded = refimpl.parse(str(refimpl.constant_fold(graph)))
    assert {node.op.name for node in folded.nodes} == {"constant"}
    assert_same_bits(refimpl.run(folded), function(TINY, wide))


@needs("cc")
@pytest.mark.skipif(sys.platform != "linux", reason="an export is for Linux")
def test_an_export(tmp_path):
    x = np.tile(TINY, 1 << 16)
    with flushing():
        model = imported(fastpath.export(GRAPH, tmp_path / "model", threads=2)).Model(threads=2)
        found = model.run(x, 1e-41)
    assert_same_bits(found, function(x, np.float32(1e-41)))


FLUSHING_CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include "model.h"
int main(int count, char **words) {
    unsigned x = 1, y = 0; /* the bits of the least float */
    truefold_tensor input = {&x, 4, 1, {1}}, output = {&y, 4};
    truefold_model *model;
    __builtin_aarch64_set_fpcr(1 << 24);
    if (model_open(words[1], 1, &model) || model_run(model, &input, &output, malloc(9999), 9999))
        return 1;
    printf("%u %d", y, __builtin_aarch64_get_fpcr() == 1 << 24);
}
"""


@pytest.mark.slow
@needs("qemu-aarch64", "aarch64-linux-gnu-gcc")
def test_an_export_for_arm(tmp_path):
    graph = refimpl.trace(lambda x: x + x, VECTOR)
    folder = fastpath.export(graph, tmp_path / "arm", cpu="aarch64", threads=1)
    (source := tmp_path / "caller.c").write_text(FLUSHING_CALLER)
    run = c_program(folder, "aarch64-linux-gnu-gcc", source)
    assert run(under=["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]).stdout == "2 1"

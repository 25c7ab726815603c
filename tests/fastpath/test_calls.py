"""The dispatch cache, the native arithmetic on sizes, and the manners of the thread pool."""

import os
import signal
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath.runtime import cpython, native, thread_pool
from refimpl.cli.timing import on_cpus
from refimpl.cpus import available_cpus
from tests.contract import assert_same_bits

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
X = np.arange(12.0).reshape(3, 4)
LARGE = np.arange(1 << 20, dtype=np.float64).reshape(1024, -1)


def scaled(x, y, scale=2.0):
    return x * scale + (y if x is not y else 100)


def test_a_repeated_call_skips_python_and_any_other_is_told_apart(monkeypatch):
    function = fastpath.jit(scaled)
    misaligned = np.zeros(X.nbytes + 1, np.uint8)[1:].view(X.dtype).reshape(X.shape)
    misaligned[...] = X
    others = [X, X[::-1], np.asfortranarray(X), misaligned, X.astype(">f8"), X.view("i8"), X[:1]]
    for _ in range(3):
        for y in -X, *others:
            assert_same_bits(function(X, y, 0.5), scaled(X, y, 0.5))
        assert_same_bits(function(X, -X, scale=3), scaled(X, -X, 3))
    monkeypatch.setattr(fastpath.Program, "__call__", None)
    assert_same_bits(function(X + 1, X * 2, -7.0), scaled(X + 1, X * 2, -7.0))


def test_an_unknown_layout_of_objects_costs_only_speed(monkeypatch, request):
    def accumulate(total, x):
        total += x[x > 3].sum()
        return x[x > 3]

    assert cpython.has_known_layout()
    monkeypatch.setattr(cpython, "DTYPE", cpython.DTYPE - 1)
    monkeypatch.setattr(native, "builtin", None)  # nothing may read an object's fields
    native.entry.cache_clear()
    request.addfinalizer(native.entry.cache_clear)
    function, in_place = fastpath.jit(scaled, strict=True), fastpath.jit(accumulate, strict=True)
    found, expected = np.zeros((2, 5))
    for x in X, X, X[::-1], LARGE:
        assert_same_bits(function(x, -x, 0.5), scaled(x, -x, 0.5))
        assert_same_bits((in_place(found, x), found), (accumulate(expected, x), expected))


def test_scopes_are_seen_after_a_call_has_become_short(capsys, monkeypatch):
    function, x = fastpath.jit(lambda x: x @ x), np.full((2, 2), 1 + 2**-10, np.float32)
    assert function(x)[0, 0] == function(x)[0, 0] > 2
    with refimpl.precision("bf16"):
        assert function(x)[0, 0] == 2
    with refimpl.debug("names"):
        assert function(x)[0, 0] > 2
    monkeypatch.setenv("TRUEFOLD_DEBUG", "names")
    function(x)
    assert capsys.readouterr().out.count("before_launch") == 2


def test_a_call_may_have_more_arguments_than_a_description_holds():
    function = fastpath.jit(lambda *arrays: arrays[0] + arrays[-1])
    for last in X[:1], X[:1], X:
        arrays = [*(X[:1] + it for it in range(300)), last]
        assert_same_bits(function(*arrays), arrays[0] + last)


def test_results_are_the_callers_own_and_a_failure_leaves_no_trace():
    function = fastpath.jit(lambda x, at: (x.copy(), x[at], x[at]))
    for at in 0, 1, 3, 2, 3, 1:
        if at == 3:
            with pytest.raises(IndexError, match="index 3"):
                function(X, np.array(at))
        else:
            results = function(X, np.array(at))
            assert_same_bits(results, (X, X[at], X[at]))
            assert all(it.flags.owndata and it.flags.writeable for it in results)


def test_sizes_that_overflow_are_refused():
    graph = refimpl.trace(
        lambda x: x[:, None] * x[:, :, None], refimpl.TensorType("f8", ["m", "n"])
    )
    with pytest.raises(MemoryError, match="more memory than there can be"):
        fastpath.compile(graph).arena_bytes(m=2**30, n=2**30)


def test_many_calls_leak_nothing():
    function, y, scale = fastpath.jit(scaled), -X, 0.5
    function(X, y, scale)
    counts = [sys.getrefcount(it) for it in (X, y, scale, X.dtype)]
    tracemalloc.start()
    for _ in range(100_000):
        function(X, y, scale)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 50_000 and counts == [sys.getrefcount(it) for it in (X, y, scale, X.dtype)]


@pytest.mark.parametrize("size", [1, 200_000])
def test_an_endless_loop_can_be_interrupted(size):
    function = fastpath.jit(
        lambda x: refimpl.while_loop(lambda x: x[0] > 0, lambda x: x + 1, x), threads=2
    )
    stopped = np.zeros(size)
    assert_same_bits(function(stopped), stopped)
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        function(stopped + 1)
    assert_same_bits(function(stopped - 1), stopped - 1)


def test_eight_callers_share_a_large_pool(monkeypatch):
    monkeypatch.setattr(thread_pool, "allowed_cpus", lambda: frozenset(range(5)))
    function = fastpath.jit(lambda x, shift: (x + shift).sum(1), threads=5)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda shift: function(LARGE, float(shift)), range(200)))
    assert_same_bits(found, [LARGE.sum(1) + 1024 * shift for shift in range(200)])


def tasks():
    return set(Path("/proc/self/task").iterdir())


@on_linux
def test_the_pool_follows_affinity_skips_small_work_and_sleeps():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("one CPU has no pool")
    function = fastpath.jit(lambda x: x * 3, threads=64)
    thread_pool._pool.cache_clear()
    before = tasks()
    function(X)
    with on_cpus(1):
        assert available_cpus() == 1
        assert_same_bits(function(LARGE), LARGE * 3)
    assert not tasks() - before
    with on_cpus(2):
        assert_same_bits(function(LARGE), LARGE * 3)
        (worker,) = tasks() - before
        assert os.sched_getaffinity(int(worker.name)) == os.sched_getaffinity(0)
    deadline = time.monotonic() + 60
    while (worker / "stat").read_text().rpartition(")")[2].split()[0] != "S":
        assert time.monotonic() < deadline
        time.sleep(0.01)

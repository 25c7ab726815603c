"""Ctrl-C, and forks from another thread, in the middle of a call or a compile."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath.runtime import machine
from tests.contract import assert_same_bits
from tests.cuda.devices import needs_the_extra
from tests.embedding import imported, needs
from tests.executors import EXECUTORS, on_cuda, tiny_gpu
from tests.forking import in_forked_child, needs_fork

__all__ = ["tiny_gpu"]


def count(state, first, second):
    """Three updates, by several kernels. After whole calls, all elements are equal."""
    state += 1
    first += 1
    second[...] = second.T + 1
    return state[0]


def counter(make, size):
    arrays = np.zeros(size), np.zeros(2 * size + 2)[::2], np.zeros((2, 2))
    return make(refimpl.freeze(refimpl.trace(count, *arrays), state=arrays[0])), arrays[1:]


def counts(program, arguments):
    return set(np.concatenate([program.state["state"], *map(np.ravel, arguments)]).tolist())


def interrupted(function, moment):
    """Whether `function` got as far as the `moment`th place where Python may handle a signal."""
    places = itertools.count()

    def hook(frame, event, argument):
        if event in ("call", "c_return") and next(places) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(hook)
        function()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return next(places) > moment


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("make", "size"), [(refimpl.Interpreter, 2), (fastpath.compile, 50_000)])
def test_ctrl_c_at_any_moment_leaves_all_updates_made_or_none(make, size, monkeypatch):
    monkeypatch.setattr(machine, "_WORK_BETWEEN_SIGNALS", 1)
    program, arguments = counter(make, size)
    program(*arguments)
    for moment in itertools.count():
        if not interrupted(lambda: program(*arguments), moment):
            break
        assert len(counts(program, arguments)) == 1, moment
    (calls,) = counts(program, arguments)
    (other := threading.Thread(target=program, args=arguments, daemon=True)).start()
    other.join(60)
    assert counts(program, arguments) == {calls + 1}, "a lock was left held"
    assert 2 < calls < moment  # some calls were stopped before their updates, and some after


@needs_the_extra
def test_ctrl_c_between_the_copies_of_a_gpus_updates(monkeypatch):
    program, arguments = counter(on_cuda, 2)
    copy, copies = program.device.copy, itertools.count()

    def copy_and_press(*places):
        copy(*places)
        if next(copies) in (moment, moment + 1):  # twice, as an impatient user does
            signal.raise_signal(signal.SIGINT)

    for moment in range(7):  # noqa: B007
        copies = itertools.count()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(program.device, "copy", copy_and_press)
            program(*arguments)
        assert len(counts(program, arguments)) == 1
    assert 0 < min(counts(program, arguments)) < moment


@needs("cc")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="an export is for Linux")
def test_ctrl_c_in_an_exported_model(tmp_path):
    model, arguments = counter(lambda graph: imported(fastpath.export(graph, tmp_path / "m")), 2)
    model.run(*arguments)
    for moment in itertools.count():
        if not interrupted(lambda: model.run(*arguments), moment):
            break
        (state,) = model.run(*arguments)
        assert {*arguments[0], *arguments[1].flat} == {state.item()}, moment


@contextmanager
def repeating(function):
    """Another thread calls `function` again and again."""
    has_run, is_over = threading.Event(), threading.Event()

    def repeat():
        while not is_over.is_set():
            function()
            has_run.set()

    (thread := threading.Thread(target=repeat)).start()
    try:
        assert has_run.wait(60)
        yield
    finally:
        is_over.set()
        thread.join()


@needs_fork
@pytest.mark.parametrize("make", EXECUTORS)
def test_a_child_forked_during_a_call_finds_whole_updates_and_can_call(make):
    program, arguments = counter(make, 2 if make is on_cuda else 50_000)

    def child():
        (before,) = counts(program, arguments)
        program(*arguments)
        return counts(program, arguments) == {before + 1}

    with repeating(lambda: program(*arguments)):
        assert [in_forked_child(child) for _ in range(3)] == [True] * 3


@needs_fork
def test_a_fork_does_not_wait_for_the_end_of_a_loop():
    def function(state, flag):
        state += refimpl.while_loop(lambda total: flag[0] > 0, lambda total: total + 1, state[0])

    flag = np.zeros(1)
    program = fastpath.compile(refimpl.freeze(refimpl.trace(function, flag, flag + 1), state=[1.0]))
    flag[0] = 1
    (thread := threading.Thread(target=program, args=[flag])).start()
    try:
        thread.join(0.05)
        assert in_forked_child(lambda: (program(np.zeros(1)), program.state["state"][0]))[1] == 2
    finally:
        flag[0] = 0
        thread.join()


@needs_fork
@pytest.mark.parametrize("library", ["numba", "llvmlite"])
def test_a_child_can_compile_though_a_users_thread_was_inside_the_compiler(library):
    from llvmlite.binding.ffi import lib
    from numba.core.compiler_lock import global_compiler_lock

    lock, is_held = global_compiler_lock if library == "numba" else lib._lock, threading.Event()

    def hold():
        with lock:
            is_held.set()
            threading.Event().wait(0.2)

    x = np.ones(7717 + len(library), np.int16)
    graph = refimpl.trace(lambda x: x * 77, x)
    threading.Thread(target=hold).start()
    is_held.wait()
    assert_same_bits(in_forked_child(lambda: fastpath.compile(graph)(x), 30), x * 77)


FIRST_COMPILE = """
import sys, threading, time, numpy as np, fastpath, refimpl
from tests.forking import in_forked_child
x = np.ones(5, np.int16)
graph = refimpl.trace(lambda x: x * 77, x)
threading.Thread(target=fastpath.compile, args=[graph]).start()
while "fastpath.compiler" not in sys.modules:
    time.sleep(0.001)
print(in_forked_child(lambda: fastpath.compile(graph)(x).sum(), 30))
"""


@needs_fork
def test_a_child_forked_during_the_imports_of_the_first_compile():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", FIRST_COMPILE]
    assert subprocess.check_output(command, env=environment, text=True).strip() == "385"

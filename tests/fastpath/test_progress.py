"""What a compile shows on a terminal."""

import io
import sys
import threading

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath import progress
from fastpath.backend import FastBackend

GRAPH = refimpl.trace(lambda x: x + 1, np.zeros(3))
CLEAR = "\r\x1b[K"


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.written = lambda: is_terminal, threading.Event()

    def flush(self):
        self.written.set()


def shown(monkeypatch, action, is_terminal=True, quiet_seconds=0):
    with monkeypatch.context() as patch:
        patch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
        patch.setattr(sys, "stderr", stream := Stream(is_terminal))
        action()
    return stream.getvalue()


@pytest.mark.parametrize("compile", [fastpath.compile, FastBackend().compile])
def test_a_slow_compile_counts_its_kernels_and_then_clears_the_line(monkeypatch, compile):
    text = shown(monkeypatch, lambda: compile(GRAPH))
    assert f"{CLEAR}truefold: compiling kernel 1/1..." in text and text.endswith(CLEAR)


def test_the_line_appears_while_nothing_is_being_counted(monkeypatch):
    def stall():
        with progress.shown_if_slow():
            sys.stderr.written.wait(120)

    assert shown(monkeypatch, stall) == f"{CLEAR}truefold: compiling...{CLEAR}"


def test_nothing_is_shown_of_a_quick_compile_or_in_a_file(monkeypatch):
    assert not shown(monkeypatch, lambda: fastpath.compile(GRAPH), quiet_seconds=3600)
    assert not shown(monkeypatch, lambda: fastpath.compile(GRAPH), is_terminal=False)


def test_a_caller_with_its_own_display_gets_no_second_one(monkeypatch):
    assert not shown(monkeypatch, lambda: FastBackend().compile(GRAPH, 1, list))

"""The ways of making a graph callable, for tests of what all of them must do."""

import pytest

import fastpath
import refimpl
from fastpath.cuda import discovery
from fastpath.cuda.simulator import Simulator
from tests.cuda.devices import TINY, needs_the_extra

_SIMULATOR = Simulator(TINY)


@pytest.fixture(autouse=True)
def tiny_gpu(monkeypatch):
    """`device="cuda"` is the quickest simulator."""
    monkeypatch.setattr(discovery, "_device", lambda is_simulated: _SIMULATOR)


def on_cuda(graph):
    return fastpath.compile(graph, device="cuda")


EXECUTORS = [
    pytest.param(refimpl.Interpreter, id="interpreter"),
    pytest.param(fastpath.compile, id="cpu"),
    pytest.param(on_cuda, id="cuda", marks=needs_the_extra),
]

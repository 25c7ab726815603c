import pytest

import refimpl


@pytest.fixture
def compiled(monkeypatch):
    """Puts `jit` on the interpreter, and gives the graphs that it has compiled."""
    graphs = []

    def compile(graph, **_):
        graphs.append(graph)
        return refimpl.Interpreter(graph)

    monkeypatch.setattr("fastpath.tracing.compile", compile)
    return graphs

"""A standalone test must fail while its fault is there, and pass once it is mended."""

import dataclasses
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import refimpl
from refimpl.backends.foreign import array_source, imports_for
from refimpl.interpreter.backend import find_backend
from refimpl.ir.types import NARROW_NAMES, as_dtype, bfloat16
from refimpl.oracle.reproducing import is_alike
from refimpl.oracle.standalone import write_test
from tests import faulty_backends
from tests.contract import EVERY_DTYPE, special_values
from tests.refimpl.test_shrinking import case_that_shows, names

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

X, Y = np.random.default_rng(0).standard_normal((2, 9, 11), np.float32)
GRAPH = refimpl.trace(lambda x, y: np.tanh(np.maximum(x * 2, y) - y).sum(0), X, Y)


@pytest.fixture
def execute(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])  # where `tests.faulty_backends` is found

    def as_script(text):
        (tmp_path / "test_found.py").write_text(text)
        runpy.run_path(str(tmp_path / "test_found.py"), run_name="__main__")

    return as_script


@pytest.mark.parametrize("dtype", [*EVERY_DTYPE.values(), *map(as_dtype, NARROW_NAMES)], ids=str)
def test_arrays_are_held_exactly(dtype):
    bits = np.random.default_rng(0).bytes(100 * dtype.itemsize)
    noise = np.frombuffer(bits, "u1") > 99 if dtype.kind == "b" else np.frombuffer(bits, dtype)
    special = (
        special_values(dtype) if dtype in EVERY_DTYPE.values() else np.arange(-4, 4).astype(dtype)
    )
    for array in (
        noise.reshape(10, 10).T,
        special,
        special[None, 1:],
        special[0, ...],
        noise[:0, None],
    ):
        scope = {}
        exec(f"{imports_for([dtype])}\ncopy = {array_source(array)}", scope)
        copy = scope["copy"]
        assert (copy.dtype, copy.shape, copy.tobytes()) == (dtype, array.shape, array.tobytes())


@pytest.mark.parametrize(
    ("fault", "x", "kind", "error"),
    [
        ("swaps_a_subtraction", X, "value", AssertionError),
        ("loses_nan", np.where(X > 1, np.nan, X), "special", AssertionError),
        ("forgets_an_axis", X, "shape", AssertionError),
        ("raises", X, None, KeyError),
    ],
)
def test_from_a_failure_to_a_file(fault, x, kind, error, execute, tmp_path):
    name = f"tests.faulty_backends:{fault}"
    small = refimpl.shrink(GRAPH, name, x, y=Y)
    assert len(small.graph.nodes) == 1 and {it.size for it in small.inputs} == {1}
    assert small.report.kind == kind if kind else isinstance(small.error, error)
    assert str(small.graph).strip() in str(small)
    small.save(tmp_path / "saved.py")
    text = (tmp_path / "saved.py").read_text()
    assert f"numpy {np.__version__}" in text
    with pytest.raises(error):
        execute(text)
    execute(text.replace(name, "reference"))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(it, marks=pytest.mark.slow) for it in range(1, 30))]
)
def test_the_oracle_as_the_judge_among_200_nodes(seed):
    graph, arrays = case_that_shows(faulty_backends.misfuses_mul_into_add, seed)
    backend = find_backend("tests.faulty_backends:misfuses_mul_into_add")
    assert refimpl.check(graph, backend, *arrays, blame=False).verdict == "wrong"
    small = refimpl.shrink(graph, backend, *arrays)
    assert len(small.graph.nodes) <= 3 and {"mul", "add"} <= set(names(small.graph))


@pytest.mark.parametrize(
    ("fault", "error"),
    [("crashes", subprocess.CalledProcessError), ("hangs", subprocess.TimeoutExpired)],
)
def test_a_crash_or_a_hang_fails_in_a_child(fault, error, execute):
    name = f"tests.faulty_backends:{fault}"
    with pytest.raises(error):
        execute(write_test(GRAPH, [X, Y], name, fault, timeout=1 if fault == "hangs" else 100))
    execute(write_test(GRAPH, [X, Y], name, fault).replace(name, "reference"))


@pytest.mark.parametrize(
    "name",
    [
        "onnxruntime",
        "onnx.reference",
        "torch",
        pytest.param("torch.compile", marks=pytest.mark.slow),
    ],
)
def test_a_peers_file_needs_only_the_peer(name, execute, monkeypatch):
    def function(x, narrow, total):
        total += np.maximum(x, Y).sum(0)
        return narrow.T, x[::-1] * total

    arrays = [X, Y.astype(bfloat16()), X[0]]
    graph = refimpl.trace(function, *arrays)
    graph = dataclasses.replace(graph, metadata={"note": "\nraise SystemExit\r\x00'''"})
    right = refimpl.run(graph, *map(np.array, arrays))
    report = refimpl.check(graph, (right[0], right[1] + 1), *arrays)
    mended = write_test(graph, arrays, name, report)
    wrong = dataclasses.replace(report.worst, low=1e6, high=2e6)
    failing = write_test(graph, arrays, name, dataclasses.replace(report, worst=wrong))
    for module in [it for it in sys.modules if it.partition(".")[0] == "refimpl"]:
        monkeypatch.setitem(sys.modules, module, None)
    execute(mended)
    with pytest.raises(AssertionError):
        execute(failing)


def test_exceptions_are_alike_but_for_sizes_and_names():
    old = ValueError("node 'a' of f32[3, 4] has no layout (7 tried)")
    assert is_alike(ValueError("node 'other' of f64[] has no layout (1 tried)"), old)
    assert not is_alike(ValueError("node 'a' of f32[3, 4] is unreachable"), old)
    assert not is_alike(KeyError(str(old)), old)


def test_a_clear_failure_does_not_fade():
    def report(factor):
        return refimpl.check(graph, np.exp(X.astype(float)).astype(X.dtype) * factor, X)

    graph = refimpl.trace(np.exp, X)
    faint, clear, gross = (report(np.float32(it)) for it in (1 + 20 * 2**-23, 1.001, 2))
    assert faint.failed and is_alike(clear, gross) and is_alike(clear, faint)
    assert not is_alike(faint, clear)


def test_what_cannot_be_shrunk_or_saved(tmp_path):
    with pytest.raises(refimpl.InputError, match="no failure to shrink: the verdict is 'pass'"):
        refimpl.shrink(GRAPH, "reference", X, Y)
    with pytest.raises(refimpl.InputError, match="input 'y' must be"):
        refimpl.shrink(GRAPH, "reference", X, Y[0])
    with pytest.raises(refimpl.InputError, match="is not a backend"):
        refimpl.shrink(GRAPH, lambda x, y: x, X, Y)
    small = refimpl.shrink(GRAPH, faulty_backends.swaps_a_subtraction, X, Y)
    with pytest.raises(refimpl.InputError, match="module:name"):
        small.save(tmp_path / "test.py")

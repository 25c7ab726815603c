"""A program of an ONNX file runs the calls that ONNX Runtime runs."""

import pickle
import sys

import numpy as np
import onnx
import pytest

import fastpath
import refimpl
from fastpath import specialising
from refimpl.cli.main import main
from tests.embedding import imported, needs
from tests.onnx_runtimes import assert_equal, in_onnx_runtime
from tests.refimpl.test_onnx_sizes import ONE_GRAPH, PAIR, SEVERAL_GRAPHS, model, ramp


@pytest.fixture
def saved(tmp_path):
    def save(signature, body, *_):
        onnx.save(proto := model(signature, body), path := tmp_path / "m.onnx")
        return proto, path

    return save


@pytest.mark.parametrize(
    "name",
    [
        "last row",
        "a size from data in a branch",
        "rows of a loop that stops early",
        "one name for two sizes",
        "a size from data of 1",
        "unknown rank",
    ],
)
def test_compiled_calls_agree(saved, name):
    signature, body, calls, *_ = (ONE_GRAPH | SEVERAL_GRAPHS)[name]
    proto, path = saved(signature, body)
    program = fastpath.compile(path, threads=1)
    for arrays in calls * 2:
        assert_equal(program(*arrays), in_onnx_runtime(proto, *arrays))


def test_a_program_from_the_cache_and_its_pickle_stretch_a_size_of_one(saved):
    _, path = saved(PAIR, "y = Sub(x, w)")
    x, w = ramp(3, 2), ramp(1, 2)
    programs = [fastpath.compile(path, threads=1) for _ in range(2)]
    for program in programs:
        assert_equal(program(w=w, x=x), [x - w])
        assert_equal(program(x, x * 2), [-x])
        with pytest.raises(refimpl.InputError, match=r"\[\d, 2\] does not broadcast to \[\d, 2\]"):
            program(x, ramp(2, 2))
    assert_equal(pickle.loads(pickle.dumps(programs[0]))(w, x), [w - x])


def test_a_file_that_has_changed_is_not_read_again(saved):
    program = fastpath.compile(saved(PAIR, "y = Sub(x, w)")[1], threads=1)
    saved(PAIR, "y = Add(x, w)")
    with pytest.raises(refimpl.InputError, match="has changed since"):
        program(ramp(3, 2), ramp(1, 2))


def test_later_graphs_keep_the_precision_of_the_first(saved):
    _, path = saved("(float[] x) => (float[] y)", "y = MatMul(x, x)")
    x = np.float32([[1 + 2**-10]])
    with refimpl.precision(matmul="bf16"):
        rounding = fastpath.compile(path, threads=1)
    exact = fastpath.compile(path, threads=1)
    assert rounding(x)[0] == 1
    with refimpl.precision(matmul="bf16"):
        assert exact(x)[0] == x * x


def test_a_model_with_no_general_graph(saved, monkeypatch):
    monkeypatch.setattr(specialising, "_MAX_GRAPHS", 2)
    compiled = []
    monkeypatch.setattr(
        specialising, "_compile", lambda _, it: compiled.append(it) or refimpl.Interpreter(it)
    )
    proto, path = saved(*SEVERAL_GRAPHS["a sequence that is listed"])
    program = fastpath.compile(path)
    path.unlink()
    for n in 2, 2, 3, 4, 5, 2:  # by the last, its graph has been dropped
        assert_equal(program(x=ramp(n, 2)), in_onnx_runtime(proto, ramp(n, 2)))
    assert len(compiled) == 5
    with pytest.raises(refimpl.UnsupportedError, match="a graph for each kind of call"):
        _ = program.graph
    with pytest.raises(refimpl.InputError, match="must be f32"):
        program(ramp(2, 3))


def test_dims_are_part_of_the_key_of_the_cache(saved, capsys):
    proto, path = saved(*SEVERAL_GRAPHS["a sequence that is listed"])
    for n in 2, 3, 2:
        program = fastpath.compile(path, threads=1, dims={"n": n})
        assert_equal(program(ramp(n, 2)), in_onnx_runtime(proto, ramp(n, 2)))
    assert program.graph.inputs[0].type.shape == (2, 2)
    with pytest.raises(refimpl.InputError, match=r"must be f32\[2, 2\]"):
        program(ramp(3, 2))
    assert main(["run", str(path), "--dim", "n=3"]) == 0
    assert "f32[1, 4]" in capsys.readouterr().out


@needs("cc")
@pytest.mark.skipif(sys.platform != "linux", reason="it is for Linux")
def test_an_export_takes_dims(saved, tmp_path):
    proto, path = saved(*SEVERAL_GRAPHS["a sequence that is listed"])
    assert main(["export", str(path), "-o", str(tmp_path / "out"), "--dim", "n=3"]) == 0
    assert_equal(imported(tmp_path / "out").run(ramp(3, 2)), in_onnx_runtime(proto, ramp(3, 2)))


def test_a_model_in_memory_is_kept_as_it_was():
    proto, x, w = model(PAIR, "y = Sub(x, w)"), ramp(3, 2), ramp(1, 2)
    program = fastpath.compile(proto, threads=1)
    proto.graph.node[0].op_type = "Add"
    assert_equal(program(x, w), [x - w])

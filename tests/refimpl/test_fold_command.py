import re
from functools import partial

import numpy as np
import onnx
import pytest

import refimpl
from refimpl.backends.onnx import model as writing
from refimpl.cli import fold
from refimpl.cli.main import main
from tests.contract import assert_same_bits
from tests.onnx_runtimes import assert_equal, in_onnx_runtime

MODEL = """<ir_version: 8, opset_import: ["" : 13]> m (float[n, 2] x) => (float[n, 2] y)
    <float[2] w = {1, 4}> { r = Sqrt(w) y = Mul(x, r) }"""
X = np.float32([[1, 2], [3, 4], [5, 6]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "m.onnx")
    np.save("x.npy", X)


@pytest.mark.parametrize("name", ["out.onnx", "out.npz", "out.graph"])
def test_every_format(name, capsys):
    assert main(["fold", "m.onnx", "-o", name]) == 0
    assert re.search("the file, read back.*, gives the same bits", capsys.readouterr().out)
    graph = refimpl.load(name)
    assert "sqrt" not in [node.op.name for node in graph.nodes]
    assert_same_bits(refimpl.run(graph, X), (X * np.float32([1, 2]),))


def test_dim_fixes_a_size():
    assert (
        main(
            ["fold", "m.onnx", "-o", "out.onnx", "--dim", "n=3", "-i", "x.npy", "--max-work", "100"]
        )
        == 0
    )
    graph = onnx.load("out.onnx").graph
    for info in graph.input[0], graph.output[0]:
        assert [it.dim_value for it in info.type.tensor_type.shape.dim] == [3, 2]


def refuse(path):
    raise refimpl.UnsupportedError(f"{path} has an op that is written but not read")


@pytest.mark.parametrize(("load", "how"), [(refimpl.load, "read back"), (refuse, "onnx.reference")])
def test_a_model_with_a_loop_and_a_written_input(load, how, monkeypatch, capsys):
    monkeypatch.setattr(fold, "load", load)

    def function(x):
        x += 1
        return refimpl.scan(lambda total, row: (total + row, total), x[0], x)

    refimpl.save(refimpl.trace(function, X.copy()), "loop.npz")
    assert main(["fold", "loop.npz", "-o", "out.onnx"]) == 0
    assert how in capsys.readouterr().out
    assert_equal(in_onnx_runtime(onnx.load("out.onnx"), X), [*function(X.copy()), X + 1])


def test_external_data_comes_along(monkeypatch):
    weight = np.arange(2000, dtype=np.float32).reshape(2, -1)
    refimpl.save(refimpl.trace(lambda x: x @ weight, X), "large.npz")
    monkeypatch.setattr(fold, "save", partial(writing.write_file, external_above=0))
    assert main(["fold", "large.npz", "-o", "out.onnx"]) == 0
    assert_equal(in_onnx_runtime(onnx.load("out.onnx"), X), [X @ weight])


@pytest.mark.parametrize("culprit", ["the folded graph", "the file"])
def test_a_wrong_result_leaves_the_old_file_alone(culprit, monkeypatch, tmp_path, capsys):
    wrong = refimpl.from_onnx(onnx.parser.parse_model(MODEL.replace("Mul", "Div")))
    if culprit == "the file":
        monkeypatch.setattr(fold, "save", lambda _, path: refimpl.save(wrong, path))
    else:
        monkeypatch.setattr(refimpl.ConstantFolder, "run", lambda _: wrong)
    (tmp_path / "out.onnx").write_text("old")
    assert main(["fold", "m.onnx", "-o", "out.onnx", "--force", "--absorb-scales"]) == 1
    assert re.search(f"truefold: {culprit}.* 'y' is off by", capsys.readouterr().err)
    assert {it.name for it in tmp_path.iterdir()} == {"m.onnx", "x.npy", "out.onnx"}
    assert (tmp_path / "out.onnx").read_text() == "old"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-o out.onnx --dim k=3", "no size named 'k'"),
        ("-o out.npz --dim n=2 -i x.npy", "must be f32[2, 2]"),
        ("-o out.onnx --dim n=2 -i x.npy", "Got: 3 Expected: 2"),
        ("-o missing/out.onnx", "missing/out.onnx: No such file"),
    ],
)
def test_bad_arguments(options, cause, tmp_path, capsys):
    assert main(f"fold m.onnx {options}".split()) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out.onnx").exists()

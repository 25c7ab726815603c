"""No command writes over its input, or over a file that it did not write."""

import os
import shutil
import subprocess
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import refimpl
from refimpl.backends.onnx.model import write_file
from refimpl.cli.main import main
from refimpl.outputs import Outputs
from tests.contract import assert_same_bits
from tests.embedding import needs

X = np.float32([[1, 2], [3, 4]])
WEIGHT = np.arange(2000, dtype=np.float32).reshape(2, -1)
RUN = "run m.npz --backend reference"
SHRINK = "check m.npz --against tests.faulty_backends:swaps_a_subtraction --shrink"
#: Each command, and a file that it writes.
WRITERS = [
    (f"{RUN} -o out.npz", "out.npz"),
    *((f"fold m.npz -o {name}", name) for name in ("out.onnx", "out.npz", "out.graph")),
    ("show m.npz -o out.dot", "out.dot"),
    (f"{SHRINK} test_out.py", "test_out.py"),
    ("codegen ops.yaml --stubs -o .", "CustomOps.h"),
    ("codegen ops.yaml --stubs -o .", "CustomOpsStubs.cpp"),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refimpl.save(refimpl.trace(lambda x: x - 1, X), "m.npz")
    Path("ops.yaml").write_text("- func: a::f(Tensor x) -> Tensor")


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def succeeds(capsys):
    def run(line):
        status = main(line.split())
        assert status == (1 if line.startswith("check") else 0), capsys.readouterr().err

    return run


@pytest.fixture
def is_refused(capsys):
    def run(line, cause):
        before = files()
        capsys.readouterr()
        assert main(line.split()) == (2 if line.startswith("check") else 1)
        error = capsys.readouterr().err
        assert cause in error and "--force" in error and error.count("\n") == 1
        assert files() == before

    return run


@pytest.mark.parametrize(("line", "name"), WRITERS)
def test_a_command_replaces_only_its_own_untouched_file(line, name, succeeds, is_refused):
    file = Path(name)
    file.write_text("mine")
    is_refused(line, f"{name}: `truefold {line.split()[0]}` did not write this file")
    succeeds(f"{line} --force")
    succeeds(line)
    written = file.read_bytes()
    for edited in written + b"\n", bytes([written[0] ^ 1]) + written[1:]:
        file.write_bytes(edited)
        is_refused(line, "it has changed since")
    file.write_bytes(b"")
    succeeds(line)
    assert file.read_bytes() == written


def test_one_command_keeps_the_file_of_another(succeeds, is_refused):
    succeeds("fold m.npz -o folded.npz")
    is_refused(f"{RUN} -o folded.npz", "did not write this file")


@pytest.mark.parametrize("name", ["a.npz", "inner/../a.npz", "soft.npz", "hard.npz", "here/a.npz"])
@pytest.mark.parametrize(
    ("first", "second"), [("fold m.npz", "fold a.npz"), (RUN, f"{RUN} -i a.npz")]
)
def test_an_input_is_kept_by_any_name(first, second, name, succeeds, is_refused):
    succeeds(f"{first} -o a.npz")
    os.mkdir("inner")
    os.symlink("a.npz", "soft.npz")
    os.link("a.npz", "hard.npz")
    os.symlink(".", "here")
    is_refused(f"{second} -o {name}", "this is the input a.npz")


def test_force_folds_in_place(succeeds):
    succeeds("fold m.npz -o m.npz --force")
    assert_same_bits(refimpl.run(refimpl.load("m.npz"), X), X - 1)


def test_a_file_that_appears_during_the_work_is_kept():
    with pytest.raises(FileExistsError), Outputs("fold").writing("late.graph") as draft:
        draft.write_text("ours")
        Path("late.graph").write_text("theirs")
    assert Path("late.graph").read_text() == "theirs"


def test_marked_files_are_read_by_other_programs(succeeds):
    np.save("x.npy", X)
    succeeds(f"{RUN} -i x.npy -o out.npz")
    (result,) = np.load("out.npz").values()
    assert_same_bits(result, X - 1)
    succeeds("fold m.npz -o out.onnx")
    onnx.checker.check_model("out.onnx", full_check=True)


@needs("dot")
def test_marked_pictures_are_well_formed(succeeds):
    for suffix in ("svg", "png", "pdf", "dot") * 2:
        succeeds(f"show m.npz -o out.{suffix}")
    assert ElementTree.parse("out.svg").getroot().tag.endswith("svg")
    subprocess.run(["dot", "out.dot"], check=True, capture_output=True)
    data, at, chunks = Path("out.png").read_bytes(), 8, []
    while at < len(data):
        chunks.append(data[at + 4 : at + 8])
        at += 12 + int.from_bytes(data[at : at + 4])
    assert at == len(data) and chunks[-2:] == [b"tEXt", b"IEND"] and chunks.count(b"IEND") == 1


def test_codegen_removes_only_the_stubs_that_nobody_edited(succeeds):
    stubs = Path("CustomOpsStubs.cpp")
    for addition in "", "// my kernel\n":
        succeeds("codegen ops.yaml --stubs -o .")
        stubs.write_text(stubs.read_text() + addition)
        succeeds("codegen ops.yaml -o .")
        assert stubs.exists() == bool(addition)


def save_with_data(path, weight=WEIGHT):
    write_file(refimpl.trace(lambda x: x @ weight, X), path, external_above=0)


def test_saving_keeps_weights_that_are_not_the_replaced_models_alone():
    save_with_data("a.onnx")
    save_with_data("a.onnx", -WEIGHT)
    for keep in shutil.copy, os.rename:
        keep("a.onnx", "backup.onnx")
        with pytest.raises(FileExistsError, match=r"backup\.onnx keeps its weights"):
            save_with_data("a.onnx")
        assert_same_bits(refimpl.run(refimpl.load("backup.onnx"), X), (X @ -WEIGHT,))
    Path("b.onnx.data").write_text("mine")
    with pytest.raises(FileExistsError, match="no part of it"):
        save_with_data("b.onnx")
    assert Path("b.onnx.data").read_text() == "mine" and not Path("b.onnx").exists()


def test_fold_keeps_the_weights_of_its_input(monkeypatch, succeeds, is_refused):
    monkeypatch.setattr("refimpl.backends.onnx.model.MAX_MODEL_BYTES", 0)
    save_with_data("a.onnx")
    os.rename("a.onnx", "original.model")
    is_refused("fold original.model -o a.onnx", "this is the input a.onnx.data")
    is_refused("fold original.model -o a.onnx.data", "this is the input a.onnx.data")
    for _ in range(2):
        succeeds("fold original.model -o b.onnx")
    assert_same_bits(refimpl.run(refimpl.load("b.onnx"), X), (X @ WEIGHT,))


def test_a_campaign_keeps_a_journal_that_is_not_its_own():
    Path("journal.jsonl").write_text('{"mine": 1}')
    with pytest.raises(refimpl.LoadError, match="not a campaign's journal"):
        refimpl.fuzz("reference", 1, folder=".", jobs=1)
    assert Path("journal.jsonl").read_text() == '{"mine": 1}'


def test_a_campaign_keeps_an_earlier_ones_test():
    options = {"jobs": 1, "nodes": (2, 4), "dtypes": ["float32"], "shrink": False}
    campaign = partial(refimpl.fuzz, "tests.planted_backends:min_for_max", 15, folder=".")
    first = campaign(**options).findings[0].test
    first.write_text("edited")
    os.remove("journal.jsonl")
    second = campaign(**options).findings[0].test
    assert first.read_text() == "edited" and "def test" in second.read_text()

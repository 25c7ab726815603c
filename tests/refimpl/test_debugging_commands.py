"""`truefold run --debug`, `diff` and `bench --profile`."""

import re

import numpy as np
import onnx
import pytest

from refimpl.cli.main import main
from tests.two_kernels import changed, model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def truefold(capsys):
    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("backend", ["fastpath", "reference"])
def test_stopping_at_the_first_nan(truefold, backend):
    onnx.save(model(changed(np.nan)), "m.onnx")
    error = truefold(f"run m.onnx --dim rows=3 --backend {backend} --stop-at-nan", status=1).err
    assert error == (
        "truefold: launch 0, matmul@Project, gave NaN in out0 (3 of 120); "
        "it read NaN in w (1 of 320); at Project\n"
    )


@pytest.fixture
def two_runs(truefold):
    np.save("x.npy", np.eye(8, dtype=np.float32)[1:4])
    for name, weight in ("a", changed(0.5)), ("b", changed(0.75)):
        onnx.save(model(weight), "m.onnx")
        truefold(f"run m.onnx -i x.npy --debug save --debug-folder {name}")


def test_diff_finds_the_first_launch_that_differs(truefold, two_runs):
    assert truefold("diff a b", status=1).out.splitlines() == [
        "the runs part at launch 0 of call 0: matmul@Project",
        "  from Project",
        "  output out0: 1 of 120 elements differ, first at [1, 5] (0.5 against 0.75), "
        "most by 0.25 at [1, 5] (0.5 against 0.75)",
        "  input w: 1 of 320 elements differ, first at [2, 5] (0.5 against 0.75), "
        "most by 0.25 at [2, 5] (0.5 against 0.75)",
    ]
    assert "same bits" in truefold("diff b b/call-0000").out


def test_diff_of_runs_with_other_launches(truefold, two_runs):
    def against_b(options, folder):
        truefold(f"run m.onnx {options} --debug save --debug-folder {folder}")
        return truefold(f"diff b/call-0000 {folder}", status=1).out

    assert "the second run has ended" in against_b("-i x.npy --debug-kernels mat*", "c")
    assert "another in its place" in against_b("-i x.npy --debug-kernels soft*", "d")
    assert "f32[3, 40] against f32[2, 40]" in against_b("--dim rows=2", "e")
    assert "1 call(s) and the other 2" in against_b("-i x.npy", "b")


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("manifest.json", lambda data: data[:50], "not the manifest"),
        ("manifest.json", lambda data: data.replace(b"000000-", b"../"), "not a file of its own"),
        ("manifest.json", lambda data: data.replace(b"float32", b"int32"), "not the array"),
        ("000000-out0.npy", lambda data: data[:-4], "not a whole .npy"),
    ],
)
def test_a_damaged_run_gets_one_line(truefold, two_runs, folder, file, damage, message):
    path = folder / "b/call-0000" / file
    path.write_bytes(damage(path.read_bytes()))
    (error,) = truefold("diff a b", status=1).err.splitlines()
    assert message in error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("diff none none", "none: No such file"),
        ("diff . .", "no run was saved here"),
        ("run m.onnx --debug loud", "'loud' is not a debug level"),
        ("run m.onnx --debug-kernels a", "need --debug"),
        ("run m.onnx --dim rows=1 --debug save --debug-folder m.onnx", "m.onnx: File exists"),
    ],
)
def test_bad_input_gets_one_line(truefold, line, message):
    onnx.save(model(), "m.onnx")
    (error,) = truefold(line, status=1).err.splitlines()
    assert message in error


def test_every_command_uses_the_same_names(truefold):
    onnx.save(model(), "m.onnx")
    for line in "run m.onnx --debug", "show m.onnx kernels", "show m.onnx code":
        assert set(re.findall(r"\S+@\w+", truefold(line).out)) == {
            "matmul@Project",
            "softmax@Attend",
        }
    header, *rows, _ = truefold("bench m.onnx --profile --rounds 1").out.splitlines()
    assert header.split() == ["time", "share", "GFLOP/s", "GB/s", "launches", "kernel"]
    assert {row.split()[-1] for row in rows} == {"matmul@Project", "softmax@Attend"}

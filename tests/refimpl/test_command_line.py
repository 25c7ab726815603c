import runpy
import subprocess
import sys

import numpy as np
import onnx
import pytest

import refimpl
from refimpl.cli.main import main
from tests.contract import assert_same_bits
from tests.custom_ops import own_registry

__all__ = ["own_registry"]

TABLE = np.float32([[1, 2], [3, 4], [5, 6]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """<ir_version: 8, opset_import: ["" : 13]>
        m (int64[batch, length] ids, float[2] scale) => (float[batch, length, 2] y)
        <float[3, 2] table = {1, 2, 3, 4, 5, 6}>
        { [lookup] e = Gather(table, ids) y = Mul(e, scale) }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    onnx.save(onnx.parser.parse_model(text.replace("Mul", "my.Scale")), "odd.onnx")
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "m.onnx").read_bytes()[:60])
    np.save("ids.npy", [[0, 2]])
    np.save("far.npy", [[0, 3]])
    np.savez("rest.npz", scale=np.float32([1, -1]))


@pytest.fixture
def truefold(capsys):
    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return run


def test_the_list_of_commands_imports_none_of_them():
    script = """
import atexit, sys
from refimpl.cli.main import main
atexit.register(lambda: print("imported:", *{"numpy", "fastpath"} & sys.modules.keys()))
main([])"""
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "write a model as a library" in out and out.endswith("imported:\n")


def test_demo(truefold):
    steps = [line.split()[0] for line in truefold("demo").out.splitlines()]
    assert steps == ["trace", "fold", "compile", "compare", "time"]


@pytest.mark.parametrize(
    "command", ["run", "run --backend reference", "check --against onnxruntime"]
)
def test_a_model_that_no_one_graph_serves_is_read_for_the_sizes_at_hand(command, truefold):
    text = """<ir_version: 8, opset_import: ["" : 13]> m (float[n] x) => (float[?] y)
        <int64 two = {2}> { q = SplitToSequence(x, two) y = SequenceAt(q, two) }"""
    onnx.save(onnx.parser.parse_model(text), "pairs.onnx")
    with pytest.raises(refimpl.UnsupportedError):
        refimpl.load("pairs.onnx")
    np.save("x.npy", np.float32([1, 2, 3, 4, 5]))
    printed = truefold(f"{command} pairs.onnx -i x.npy")
    assert printed.err == "using --dim n=5\n"
    assert printed.out.startswith("pass") if "check" in command else "f32[1]  5.0" in printed.out
    assert truefold(f"{command} pairs.onnx").err == "using --dim n=16\n"


@pytest.mark.parametrize(
    "command",
    [
        "run --backend reference",
        "check --against onnxruntime",
        pytest.param("run", marks=pytest.mark.slow),
        pytest.param("bench --threads 1 --rounds 1", marks=pytest.mark.slow),
    ],
)
def test_a_size_of_one_broadcasts_as_in_onnx(command, truefold):
    text = """<ir_version: 8, opset_import: ["" : 13]>
        m (float[m] a, float[n] b) => (float[?] y) { y = Add(a, b) }"""
    onnx.save(onnx.parser.parse_model(text), "add.onnx")
    np.savez("fits.npz", a=np.float32([1, 2, 3]), b=np.float32([10]))
    np.savez("unfit.npz", a=np.float32([1, 2, 3]), b=np.float32([10, 20]))
    expected = {"run": "11.0 12.0 13.0", "check": "pass", "bench": "0.0e+00"}[command.split()[0]]
    assert expected in truefold(f"{command} add.onnx -i fits.npz").out
    failed = truefold(f"{command} add.onnx -i unfit.npz", 2 if "check" in command else 1)
    assert "does not broadcast" in failed.err


def test_info(truefold):
    out = truefold("info m.onnx").out
    assert "ids    i64[batch, length]" in out and "y  f32[batch, length, 2]" in out
    assert "dimensions:\n  batch\n  length\nunsupported ops: none" in out
    assert "unsupported ops:\n  my.Scale  1 node(s)" in truefold("info odd.onnx").out


@pytest.mark.parametrize("backend", ["fastpath", "reference"])
def test_run_from_files(truefold, backend):
    truefold(f"run m.onnx -i ids.npy -i rest.npz -o out.npz --backend {backend}")
    assert_same_bits(dict(np.load("out.npz")), {"y": TABLE[[[0, 2]],] * np.float32([1, -1])})


def test_run_on_generated_inputs(truefold):
    first = truefold("run m.onnx --dim length=5")
    assert "f32[1, 5, 2]" in first.out and first.err == "using --dim batch=1\n"
    assert truefold("run m.onnx --dim length=5").out == first.out
    assert truefold("run m.onnx --dim length=5 --seed 1").out != first.out


def test_show(truefold):
    assert truefold("show m.onnx").out == str(refimpl.load("m.onnx"))
    assert "ops.indirect_indexing" in truefold("show m.onnx kernels").out
    assert "def kernel(" in truefold("show m.onnx code").out


def test_export_runs_a_module_of_ops(truefold, tmp_path, monkeypatch, own_registry):
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is put back
    (tmp_path / "mine.py").write_text("""
import refimpl
op = refimpl.custom_op("my::Scale(Tensor x, Tensor k) -> Tensor", type_rule=lambda x, k: x)
op.lowering(lambda index, x, k: x[index] * k[index[-1:]])""")
    model = onnx.load("odd.onnx")
    model.opset_import.add(domain="my", version=1)
    onnx.save(model, "odd.onnx")
    truefold("export odd.onnx --ops mine.py -o odd")
    (y,) = runpy.run_path("odd/__init__.py")["run"]([[0, 2]], [1, -1])
    assert_same_bits(y, TABLE[[[0, 2]],] * np.float32([1, -1]))


def test_bench(truefold):
    *_, header, row, _ = truefold("bench m.onnx --threads 1 --rounds 1").out.splitlines()
    assert "ONNX Runtime" in header and row.startswith("1 ") and row.endswith("0.0e+00")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("info none.onnx", "none.onnx: No such file"),
        ("info cut.onnx", "cut.onnx: this is not an ONNX model"),
        ("info ids.npy", "ids.npy: this is not an ONNX model"),
        ("info hf://owner", "hf://owner/repo/file"),
        ("run odd.onnx", "unsupported ops: my.Scale"),
        ("run m.onnx -i ids.npy", "input 'scale' is missing"),
        (
            "run m.onnx -i ids=far.npy -i rest.npz",
            "index 3 is out of range for an axis of size 3, at lookup",
        ),
        ("run m.onnx -i ids.npy -i scale=ids.npy", "'scale' must be f32[2], not f32[1, 2]"),
        ("run m.onnx -i ids=m.onnx", "m.onnx: this is not a whole .npy"),
        ("run m.onnx --dim size=3", "sizes are batch, length"),
        ("run m.onnx --dim batch=99999999 --dim length=99999999", "past the limit"),
        ("run m.onnx -i ids.npy -i rest.npz -o none/out.npz", "none/out.npz: No such file"),
        ("run m.onnx -i ids.npy -i rest.npz --backend gpu", "no backend named 'gpu'"),
    ],
)
def test_bad_input_gets_one_line(truefold, line, message):
    (error,) = truefold(line, status=1).err.splitlines()
    assert message in error


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float8_e4m3fn", "int4"])
def test_a_dtype_that_numpy_lacks_goes_from_one_run_to_the_next(truefold, dtype):
    np.save("x.npy", TABLE)
    refimpl.save(refimpl.trace(lambda x: x.astype(dtype), TABLE), "narrow.npz")
    refimpl.save(refimpl.trace(lambda x: x.astype("f4"), TABLE.astype(dtype)), "widen.npz")
    truefold("run narrow.npz --backend reference -i x.npy -o a.npz")
    assert_same_bits(np.load("a.npz")["output0"].view(dtype), TABLE.astype(dtype))
    truefold("run widen.npz --backend reference -i x=a.npz -o b.npz")
    assert_same_bits(np.load("b.npz")["output0"], TABLE)
    truefold("check narrow.npz -i x.npy --outputs a.npz")


def test_files_of_other_dtypes_and_names_serve_where_nothing_is_lost(truefold):
    np.savez("ids.npz", np.int32([[0, 2]]))
    np.save("scale.npy", np.float64([0.5, np.nan]))
    truefold("run m.onnx --backend reference -i ids.npz -i scale.npy -o OUT.NPZ")
    np.testing.assert_array_equal(np.load("OUT.NPZ")["y"], TABLE[[[0, 2]]] * [0.5, np.nan])
    np.savez("two.npz", np.int64([[0, 2]]), np.float32([1, 2]))
    assert "no input named 'arr_0'" in truefold("run m.onnx -i two.npz", status=1).err


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        (0.1, "f4"),
        (1e300, "f4"),
        (2**31, "i4"),
        (-1, "u8"),
        (0.5, "i8"),
        (2**53 + 1, "f8"),
        (2, "?"),
    ],
)
def test_a_file_that_converting_would_change_is_refused(truefold, element, dtype):
    refimpl.save(refimpl.trace(lambda x: x.copy(), np.ones(2, dtype)), "copy.npz")
    np.save("x.npy", [1, element])
    assert f"would change {element}." in truefold("run copy.npz -i x.npy", status=1).err


@pytest.mark.parametrize(
    "place",
    ["o/r", "o/r@v1.0", "o/r@refs/pr/3", "o/r@refs/convert/onnx", "o/r@a%2Fb", "models/o/r@main"],
)
def test_a_hub_path_is_read_as_the_hubs_client_reads_it(truefold, monkeypatch, place):
    import huggingface_hub

    parse = getattr(huggingface_hub, "parse_hf_uri", None) or pytest.skip("an old client")
    asked, path = set(), f"hf://{place}/onnx/m@2.onnx"

    def download(repo, file, revision):
        asked.add((repo, file, revision))
        return "m.onnx"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    truefold(f"info {path}")
    assert asked == {(parse(path).id, parse(path).path_in_repo, parse(path).revision)}


def test_the_name_before_a_file_wins_over_the_name_inside_it(truefold):
    refimpl.save(refimpl.trace(lambda a, b: a - b, TABLE, TABLE), "sub.npz")
    np.savez("a.npz", a=TABLE)
    np.savez("b.npz", b=TABLE * 3)
    np.savez("both.npz", a=TABLE, b=TABLE)
    truefold("run sub.npz --backend reference -i a=b.npz -i b=a.npz -o out.npz")
    assert_same_bits(np.load("out.npz")["output0"], TABLE * 2)
    assert "a file of one array" in truefold("run sub.npz -i a=both.npz", status=1).err

"""Exported models, from Python and from C."""

import ctypes
import os
import platform
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import fastpath
import refimpl
from refimpl import TensorType
from refimpl.cli.main import main
from refimpl.debugging.storage import saved_launches
from refimpl.ir.types import bfloat16
from tests.contract import assert_same_bits
from tests.custom_ops import own_registry, scale_op
from tests.embedding import c_program, imported, needs, run_in_numpy_alone

__all__ = ["own_registry"]
pytestmark = [needs("cc"), pytest.mark.skipif(sys.platform != "linux", reason="it is for Linux")]
IS_X86 = platform.machine() == "x86_64"

random = np.random.default_rng(0)
WEIGHT = random.integers(-3, 4, (13, 21)).astype(np.float32)
X = random.integers(-3, 4, (5, 13)).astype(np.float32)
ROWS, PLACES = TensorType("float32", ("n", 13)), TensorType("int64", ("k",))


def network(x, places):
    hidden = np.maximum(x @ WEIGHT, 0)
    grown = refimpl.while_loop(lambda it: it[0] < 50, lambda it: it * 2 + 1, hidden[0])
    return hidden[places], refimpl.cond(x[0, 0] > 0, lambda it: it, lambda it: -it, grown), x


NETWORK = refimpl.trace(network, ROWS, PLACES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """For a CPU that valgrind can play, in a place whose name is awkward."""
    place = tmp_path_factory.mktemp("export") / "a b,c" / "network"
    return fastpath.export(NETWORK, place, cpu="x86-64-v3" if IS_X86 else "native", threads=2)


@pytest.fixture(scope="module")
def model(folder):
    return imported(folder)


@pytest.fixture(scope="module")
def embed(folder):
    return c_program(folder)


def sums(rows, places):
    results = network(np.ones((rows, 13), np.float32), np.ones(places, np.int64))
    return [float(it.sum(dtype=float)) for it in results]


def printed_sums(ended):
    assert ended.returncode == 0, ended.stderr
    return [float(line.split()[-1]) for line in ended.stdout.splitlines()]


def test_every_size_branch_and_thread_count(model):
    assert model.INPUTS == (("x", "f32[n, 13]"), ("places", "i64[k]"))
    arrays = [np.resize(X, (rows, 13)) * sign for rows in (1, 7, 9000) for sign in (1, -1)]
    for run in model.run, model.Model(threads=1).run:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda x, run=run: run(x=x, places=[0, -1]), arrays * 5))
        assert_same_bits(found, [network(x, [0, -1]) for x in arrays * 5])
    assert_same_bits(model.run(X[::-2].astype(">f4"), []), network(X[::-2], []))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"x": X.T}, ValueError, r"input 'x' must be f32\[n, 13\], not \[13, 5\]"),
        ({"x": X[0]}, ValueError, "not of rank 1"),
        ({"x": np.zeros([1] * 40, "f4")}, ValueError, "not of rank 40"),
        ({"x": X[:0]}, ValueError, "does not hold with n = 0.*test_export.py"),
        ({"x": X.astype("f8")}, ValueError, "must have dtype float32"),
        ({"places": [0, 5]}, IndexError, "index 5 is out of range .* size 5, at .*test_export.py"),
        ({"places": [-(2**63)]}, IndexError, "out of range"),
        ({"places": [2**63]}, ValueError, "input 'places' cannot be read as int64"),
        ({"places": [[1], []]}, ValueError, "input 'places' cannot be read"),
        ({"x": np.ma.masked_less(X, 0)}, ValueError, "input 'x' is masked"),
        ({"y": X}, ValueError, "no input named 'y'"),
    ],
)
def test_bad_inputs_give_errors(model, inputs, error, message):
    with pytest.raises(error, match=message):
        model.run(**{"x": X, "places": [1]} | inputs)
    assert_same_bits(model.run(X, [1]), network(X, [1]))


def test_the_c_interface_checks_its_buffers(model):
    opened, places, needed = model.Model(), np.array([1]), ctypes.c_size_t()
    results, workspace = network(X.copy(), places), np.empty(1 << 20, np.uint8)

    def tensors(*arrays):
        fields = [(it.ctypes.data, it.nbytes, it.ndim, it.shape) for it in arrays]
        return (model._Tensor * len(arrays))(*fields)

    run = model._function("run", ctypes.c_int, *[ctypes.c_void_p] * 4, ctypes.c_size_t)

    def failure(inputs=(X, places), outputs=results, space=workspace):
        buffers = tensors(*inputs), tensors(*outputs), space.ctypes.data, space.size
        return run(opened._handle, *buffers) and model._error().decode()

    assert not model._measure(
        opened._handle, tensors(X, places), tensors(*results), ctypes.byref(needed)
    )
    assert not any(failure(space=workspace[skip:][: needed.value]) for skip in range(64))
    assert "too small" in failure(space=workspace[: needed.value - 64])
    assert "too small" in failure(space=workspace[:8])
    assert "needs 8 bytes, not 4" in failure(inputs=(X, places.astype("i4")))
    assert "needs 260 bytes" in failure(outputs=(*results[:2], X[1:].copy()))
    assert "overlaps" in failure(outputs=(*results[:2], X))
    assert "misaligned" in failure(inputs=(X, np.zeros(9, "u1")[1:].view("i8")))
    huge = tensors(X, places)
    huge[0].shape[0] = 2**62
    assert model._measure(opened._handle, huge, tensors(*results), ctypes.byref(needed))
    assert b"more memory than there can be" in model._error()
    assert run(opened._handle, None, None, None, 0) and b"null" in model._error()


def test_it_runs_with_numpy_alone(folder):
    script = "print(model.run(x=np.ones((2, 13), 'f4'), places=[1, 1, 1])[0].sum())"
    assert float(run_in_numpy_alone(folder, script)) == sums(2, 3)[0]


@needs("valgrind")
def test_a_c_program_touches_nothing_outside_its_buffers(embed):
    valgrind = [
        "valgrind",
        "-q",
        "--error-exitcode=9",
        "--leak-check=full",
        "--partial-loads-ok=no",
    ]
    assert printed_sums(embed("1001x13", "3", under=valgrind)) == sums(1001, 3)
    ended = embed("1x13", "1", under=valgrind)
    assert ended.returncode == 1 and "error 3: gather: index 1" in ended.stderr


COUNTING = """
#include "model.h"
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t);
static _Atomic int count;
void *malloc(size_t bytes) { count++; return __libc_malloc(bytes); }
void *calloc(size_t items, size_t bytes) { count++; return __libc_calloc(items, bytes); }
static int64_t memory[6][1 << 17];
int main(int argc, char **argv) {
    truefold_tensor inputs[] = {{memory[0], 1 << 20, 2, {4000, 13}}, {memory[1], 8, 1, {1}}};
    truefold_tensor outputs[] = {{memory[2]}, {memory[3]}, {memory[4]}};
    truefold_model *model;
    size_t bytes;
    if (model_open(argv[1], 0, &model) || !count) return 1;
    count = 0;
    if (model_measure(model, inputs, outputs, &bytes)) return 2;
    return model_run(model, inputs, outputs, memory[5], sizeof *memory) ? 3 : count ? 4 : 0;
}
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it wraps glibc's malloc")
@pytest.mark.parametrize("level", [None, "", "0", " Off"])
def test_a_call_allocates_nothing(folder, tmp_path, monkeypatch, level):
    if level is not None:
        monkeypatch.setenv("TRUEFOLD_DEBUG", level)
    (tmp_path / "counting.c").write_text(COUNTING)
    assert c_program(folder, source=tmp_path / "counting.c")().returncode == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "bytes, but this model's weights have"),
        (lambda data: b"", "it has 0 bytes"),
        (lambda data: data[:99] + bytes([data[99] ^ 128]) + data[100:], "not this model's weights"),
        (None, "No such file"),
    ],
)
def test_other_weights_are_refused(folder, embed, tmp_path, damage, message):
    if damage:
        (tmp_path / "other").write_bytes(damage((folder / "model.weights").read_bytes()))
    ended = embed("2x13", "1", weights=tmp_path / "other")
    assert ended.returncode == 1 and message in ended.stderr


@needs("qemu-x86_64")
@pytest.mark.skipif(not IS_X86, reason="the export is not for x86")
def test_a_cpu_without_the_instructions_is_refused(embed):
    ended = embed("2x13", "1", under=["qemu-x86_64", "-cpu", "Nehalem"])
    assert ended.returncode == 1 and "error 5: this CPU lacks fma" in ended.stderr


@needs("qemu-aarch64", "aarch64-linux-gnu-gcc")
def test_aarch64_under_emulation(tmp_path):
    folder = fastpath.export(NETWORK, tmp_path / "arm", cpu="aarch64", threads=2)
    embed = c_program(folder, "aarch64-linux-gnu-gcc")
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    assert printed_sums(embed("1001x13", "3", under=qemu)) == sums(1001, 3)


@needs("musl-gcc")
def test_against_musl(tmp_path):
    folder = fastpath.export(NETWORK, tmp_path / "musl", cc="musl-gcc", threads=1)
    assert printed_sums(c_program(folder, "musl-gcc")("1001x13", "3")) == sums(1001, 3)


def test_random_ops_draw_what_the_interpreter_draws(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]> m (float[n, 13] x) => (float[n, 13] y)
        { y = RandomUniformLike(x) }"""
    graph = refimpl.from_onnx(onnx.parser.parse_model(text))
    model = imported(fastpath.export(graph, tmp_path / "noise", threads=1))
    interpreter = refimpl.Interpreter(graph)
    for _ in range(2):
        assert_same_bits(model.run(X), interpreter(X))


def facts(text):
    """The printer's lines, but for elements, weights, and digits that depend on an order."""
    blocks = [
        it for it in text.split("truefold: ") if " 21]\nDtype" not in it and "(packed)" not in it
    ]
    lines = (
        line for block in blocks for line in block.splitlines() if line.strip("[ ")[:1].isalpha()
    )
    return [it[:13] if it.startswith(("Mean", "Std")) else it for it in lines]


def test_the_debug_levels_act_as_on_the_jit(model, tmp_path, monkeypatch, capfd):
    runs, shown = {"jit": fastpath.compile(NETWORK, threads=2), "export": model.run}, {}
    monkeypatch.setenv("TRUEFOLD_DEBUG", "Save, print,3")
    for name, run in runs.items():
        monkeypatch.setenv("TRUEFOLD_DEBUG_FOLDER", str(tmp_path / name / "saved"))
        assert_same_bits(run(X, [4, 0]), network(X, [4, 0]))
        shown[name] = capfd.readouterr().out
    assert facts(shown["export"]) == facts(shown["jit"]) and "\n[4 0]\n" in shown["export"]
    assert main(["diff", *(str(tmp_path / name / "saved") for name in runs)]) == 0
    with pytest.raises(IndexError):
        model.run(X, [9])
    assert saved_launches(tmp_path / "export/saved/call-0001")[-1].outputs == []

    capfd.readouterr()
    monkeypatch.setenv("TRUEFOLD_DEBUG", "names,nan")
    monkeypatch.setenv("TRUEFOLD_DEBUG_KERNELS", "nothing, MAT?UL*")
    with pytest.raises(FloatingPointError, match=r"launch 0, matmul.* gave NaN in out0"):
        model.run(X * np.nan, [0])
    assert capfd.readouterr().out.split()[1::4] == ["before_launch:", "after_launch:"]
    monkeypatch.setenv("TRUEFOLD_DEBUG", "7")
    with pytest.raises(ValueError, match="'7' is not a debug level"):
        model.run(X, [0])


def test_state_writes_odd_names_and_dtypes_through_the_command(tmp_path, capsys):
    odd = '*/ "\\%s??/\n\0é'

    def step(total, history, out, **others):
        total += others[odd].astype("f4").sum()
        picked = total[others["inputs"]]
        history[:] = np.roll(history, 1) + picked
        out[::-1] += out
        return history * 1, others[odd] * 2

    def arguments(number):
        return {odd: np.full(number, 3, bfloat16()), "inputs": np.array(number % 2)}

    start = {"total": np.zeros(2, "f4"), "history": np.arange(3.0)}
    graph = refimpl.trace(
        lambda total, history, out, others: step(total, history, out, **others),
        *start.values(),
        TensorType("int16", ("m",)),
        arguments(2) | {odd: TensorType(bfloat16(), (odd,))},
    )
    refimpl.save(graph := refimpl.freeze(graph, **start), tmp_path / "m.npz")
    assert (
        main(["export", str(tmp_path / "m.npz"), "-o", str(tmp_path / "m"), "--name", "Step"]) == 0
    )
    assert "libStep.so" in capsys.readouterr().out
    subprocess.run(["cc", "-fsyntax-only", "-Wall", "-Werror", tmp_path / "m/Step.h"], check=True)
    package = imported(tmp_path / "m")
    assert [name for name, _ in package.INPUTS] == [value.name for value in graph.parameters]
    model = package.Model()
    for _ in range(2):
        state = {name: array.copy() for name, array in start.items()}
        for number in 1, 2, 3:
            ours, theirs = np.arange(2 * number, dtype="i2"), np.arange(2 * number, dtype="i2")
            with pytest.raises(IndexError):
                model.run(ours, *(arguments(number) | {"inputs": 2}).values())
            found = model.run(ours[::2], *arguments(number).values())
            assert_same_bits(found, step(**state, out=theirs[::2], **arguments(number)))
            assert_same_bits(ours, theirs)
        model.reset()
    doubled = model.run(ours, *(arguments(2) | {odd: [1.5, 2]}).values())[1]
    assert_same_bits(doubled, np.array([3, 4], bfloat16()))
    with pytest.raises(ValueError, match="threads must be a count"):
        package.Model(2**32 + 1)


def test_custom_kernels_are_linked_in(tmp_path):
    by_numba, by_c = scale_op("demo::by_numba"), scale_op("demo::by_c")

    @by_numba.numba
    def _(x, k, result):
        for at in range(len(x)):
            result[at] = x[at] * k

    body = "*(float *)result0->data = *(float *)x->data * k; return x->shape[0] == 1 ? 0 : 42;"
    (tmp_path / "k.c").write_text(f"{by_c.c_declaration('scale').rstrip()[:-1]} {{ {body} }}")
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libk.so.7", "k.c", "-o", "k.so"]
    subprocess.run(build, cwd=tmp_path, check=True)
    by_c.c_function(tmp_path / "k.so", "scale")
    graph = refimpl.trace(lambda x: by_c(by_numba(x, 3), 5), TensorType("float32", ("n",)))
    fastpath.export(graph, tmp_path / "made").rename(tmp_path / "moved")
    (tmp_path / "k.so").unlink()
    embed = c_program(tmp_path / "moved")
    assert printed_sums(embed("1")) == [15]
    assert "demo::by_c: its kernel failed with status 42" in embed("2").stderr


def constant_op(folder, symbol, number):
    """An op whose C kernel gives `number`. All their libraries have one name."""
    op, library = scale_op(f"demo::gives_{number}"), folder / f"{number}.so"
    body = f"*(float *)result0->data = {number}; return 0;"
    source = f"{op.c_declaration(symbol).rstrip()[:-1]} {{ {body} }}"
    build = ["cc", "-w", "-shared", "-fPIC", "-Wl,-soname,libk.so", "-xc", "-", "-o", library]
    subprocess.run(build, input=source, text=True, check=True)
    op.c_function(library, symbol)
    return op


def test_a_c_kernel_is_not_mistaken_for_another_of_its_name(tmp_path):
    symbols = ["scale", "scale", "has_nan", "gamma"]  # the runtime and libm have the last two
    first, *others = (constant_op(tmp_path, it, at) for at, it in enumerate(symbols))
    for name, ops, wanted in ("one", [first], [0]), ("two", [*others, first], [1, 2, 3, 0]):
        graph = refimpl.trace(lambda x, ops=ops: [op(x) for op in ops], X[0, :1])
        package = imported(fastpath.export(graph, tmp_path / name))
        assert np.concatenate(package.run(X[0, :1])).tolist() == wanted
    both = '#include "one/model.h"\n' + first.c_declaration("scale")
    subprocess.run(
        ["cc", "-fsyntax-only", "-xc", "-"], input=both.encode(), cwd=tmp_path, check=True
    )

    shutil.rmtree(shutil.copytree(tmp_path / "two", tmp_path / "three") / "kernels")
    with pytest.raises(OSError, match=r"the C kernel \w+ cannot be loaded"):
        imported(tmp_path / "three").Model()
    (absent := scale_op("demo::absent")).c_function(tmp_path / "0.so", "absent")
    with pytest.raises(refimpl.UnsupportedError, match=r"cannot link absent from .*0\.so"):
        fastpath.export(refimpl.trace(lambda x: absent(x), X), tmp_path / "four")


def test_a_process_can_load_a_second_export_from_its_working_directory(tmp_path, monkeypatch):
    (tmp_path / "my-cc").symlink_to(shutil.which("cc"))
    (folder := tmp_path / "m").mkdir()
    monkeypatch.chdir(folder)
    for function in np.negative, np.abs:
        fastpath.export(refimpl.trace(lambda x, f=function: f(x), X), ".", cc="../my-cc")
        assert sorted(os.listdir()) == ["__init__.py", "libmodel.so", "model.h", "model.weights"]
        assert_same_bits(imported(folder).run(X), (function(X),))
    (folder / "kernels").mkdir()
    (folder / "kernels/mine.c").touch()
    with pytest.raises(OSError, match=r"kernels/mine\.c"):
        fastpath.export(NETWORK, folder)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_during_a_run_leaves_the_child_whole_state(tmp_path):
    def count(total):
        total += 1
        return total.max() - total.min()

    zeros = np.zeros(1 << 20, np.int32)
    graph = refimpl.freeze(refimpl.trace(count, zeros), total=zeros)
    run, done = imported(fastpath.export(graph, tmp_path / "m", threads=2)).run, threading.Event()

    def keep_running():
        while not done.wait(1e-4):
            run()

    def child_status():
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                os._exit(int(run()[0]))
            finally:
                os._exit(9)
        return os.waitpid(child, 0)[1]

    run()
    with ThreadPoolExecutor(2) as pool:
        runners = [pool.submit(keep_running) for _ in range(2)]
        try:
            assert not any(child_status() for _ in range(10))
        finally:
            done.set()
    assert [it.result() for it in runners] == [None, None]


def test_an_earlier_export_is_replaced_whole_or_not_at_all(folder, tmp_path):
    target = shutil.copytree(folder, tmp_path / "m")
    graph, before = refimpl.trace(lambda: np.arange(3)), sorted(os.listdir(target))
    with pytest.raises(refimpl.UnsupportedError, match="cannot build the library"):
        fastpath.export(graph, target, cc="cc --no-such-option")
    assert os.listdir(tmp_path) == ["m"] and sorted(os.listdir(target)) == before
    with pytest.raises(FileExistsError, match="the export of another model"):
        fastpath.export(graph, target, name="other")
    fastpath.export(graph, target, name="other", force=True)
    assert_same_bits(imported(target).run(), (np.arange(3),))
    assert not (target / "model.h").exists()
    (target / "notes.txt").touch()
    with pytest.raises(OSError, match=r"notes\.txt"):
        fastpath.export(graph, target)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (abs, ["--cc", "no-such-compiler"], "needs a C compiler"),
        (abs, ["--cpu", "z80"], "there is no CPU 'z80'"),
        (abs, ["--name", "../x"], "must be a C identifier"),
    ],
)
def test_refusals_are_one_line(tmp_path, capsys, function, options, message):
    refimpl.save(refimpl.trace(lambda x: function(x), X), tmp_path / "m.npz")
    assert main(["export", str(tmp_path / "m.npz"), "-o", str(tmp_path / "m"), *options]) == 1
    assert message in capsys.readouterr().err and os.listdir(tmp_path) == ["m.npz"]


def test_the_command_replaces_only_the_export_of_its_own_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lib = tmp_path / "lib"

    def export(model, *options):
        return main(["export", model, "-o", "lib", *options])

    def assert_refused(model, cause):
        before = {path: path.read_bytes() for path in lib.iterdir()}
        assert export(model) == 1 and cause in capsys.readouterr().err
        assert {path: path.read_bytes() for path in lib.iterdir()} == before

    for name, count in ("b.npz", 1), ("a.npz", 2), ("a.npz", 3):
        refimpl.save(refimpl.trace(lambda count=count: np.arange(count)), name)
        assert name == "b.npz" or export(name) == 0
    assert_refused("b.npz", "the export of another file")
    for name in "__init__.py", "model.h":
        written = (lib / name).read_bytes()
        (lib / name).write_bytes(b"\n" + written)
        assert_refused("a.npz", "it has changed since")
        (lib / name).write_bytes(written)
    assert_same_bits(imported(lib).run(), (np.arange(3),))
    (lib / "notes.txt").write_text("mine")
    assert export("b.npz", "--force") == 0
    assert_same_bits(imported(lib).run(), (np.arange(1),))
    assert (lib / "notes.txt").read_text() == "mine"


def test_files_that_are_only_named_like_an_export_are_kept(tmp_path):
    for name in "libmodel.so", "model.weights", "model.h", "__init__.py":
        (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match="no part of an export"):
        fastpath.export(NETWORK, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"] * 4

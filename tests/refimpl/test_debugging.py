"""The debug printer and the stepping hook, on the interpreter and on compiled programs alike."""

import asyncio
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import fastpath
import refimpl
from refimpl import IntermediateValueDebuggingLevel as Level
from refimpl.debugging.comparison import first_difference
from refimpl.debugging.profiling import profile
from refimpl.debugging.storage import saved_calls, saved_launches
from refimpl.ir.types import bfloat16
from refimpl.loops.handlers import V
from tests.contract import assert_same_bits
from tests.two_kernels import ROWS, WEIGHT, changed, model

X = np.float32([1, 2, 4])
NEGATE = refimpl.trace(lambda x: -x, refimpl.TensorType("float32", ("n",)))


class Keeper(refimpl.Watcher):
    def __init__(self):
        self.launches = []

    def after_launch(self, launch):
        copies = (
            [(name, it.copy()) for name, it in side] for side in (launch.inputs, launch.outputs)
        )
        self.launches.append((launch.name, *map(dict, copies)))


def watch(program, *arrays):
    with V.set_debug_handler(keeper := Keeper()):
        result = program(*arrays)
    assert_same_bits(result, program(*arrays))
    return keeper.launches


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    return work


@pytest.fixture(params=["interpreted", "compiled"])
def prepare(request):
    is_compiled = request.param == "compiled"
    return partial(fastpath.compile, threads=2) if is_compiled else refimpl.Interpreter


@pytest.fixture
def printed(capsys):
    def call(program, *arrays, **options):
        with refimpl.debug(**options):
            program(*arrays)
        return capsys.readouterr().out

    return call


def test_printing_shows_inputs_and_sizes_and_then_each_launch(prepare, printed):
    first, size, before, after = printed(prepare(NEGATE), X).split("truefold: ")[1:]
    assert first.splitlines() == [
        "model_inputs - x",
        "[1.0 2.0 4.0]",
        "Number of elements:  3",
        "Size:  [3]",
        "Dtype:  float32",
        "Mean:  2.333333333",
        "Min:  1.0",
        "Max:  4.0",
        "Std:  1.527525232",
        "NaN:  0",
        "+Inf:  0",
        "-Inf:  0",
    ]
    assert size == "model_inputs - n\nValue:  3\n"
    assert re.match(r"before_launch - neg@test_debugging.py:\d+ - x\n\[1.0 2.0 4.0\]", before)
    assert re.match(r"after_launch - neg@\S+ - out0\n\[-1.0 -2.0 -4.0\]", after)


def test_values_are_listed_up_to_64(printed):
    program = refimpl.Interpreter(NEGATE)
    assert "[0.0 1.0 " in printed(program, np.arange(64, dtype=np.float32))
    assert "[0.0 1.0 " not in printed(program, np.arange(65, dtype=np.float32))


@pytest.mark.parametrize(
    ("array", "lines"),
    [
        (np.int64([16777217]), ["Mean:  16777217", "Max:  16777217", "Std:  0"]),
        (np.uint64([2**64 - 1, 0]), ["Max:  18446744073709551615"]),
        (np.float64([1e300, 3e300]), ["Mean:  2e+300", "Std:  1.414213562e+300"]),
        (np.float64([1.5e308, 1.5e308]), ["Mean:  1.5e+308", "Std:  0"]),
        (np.float16([6e4, 6e4]), ["Mean:  60000"]),
        (np.float32([1, 3, np.nan, np.inf, np.inf]), ["Mean:  2", "NaN:  1", "+Inf:  2"]),
        (np.array([2, -np.inf, np.nan], bfloat16()), ["Min:  2", "NaN:  1", "-Inf:  1"]),
        (np.float32(np.nan), ["Size:  []", "NaN:  1"]),
        (np.array([True, False]), ["Mean:  0.5"]),
    ],
)
def test_statistics_are_wide_and_of_finite_values(printed, array, lines):
    identity = refimpl.Interpreter(refimpl.trace(lambda x: x, np.asarray(array)))
    assert set(lines) <= set(printed(identity, array).splitlines())


def test_an_empty_tensor_is_printed_saved_and_compared(prepare, printed, folder):
    out = printed(prepare(NEGATE), X[:0], level="print,save", folder="a")
    assert out.count("Number of elements:  0") == 3 and "Mean" not in out
    assert first_difference(folder / "a", folder / "a") == []


@pytest.mark.parametrize(
    ("spellings", "prints", "names", "saves"),
    [
        (["off", 0, "0", Level.OFF], False, False, False),
        (["save", 1, Level.SAVE_ONLY], False, False, True),
        (["print", 2, Level.PRINT_ONLY], True, False, False),
        (["names", 3, Level.PRINT_KERNEL_NAMES_ONLY], False, True, False),
        ([" Save, PRINT", "1,2"], True, False, True),
    ],
)
def test_levels(prepare, printed, folder, spellings, prints, names, saves):
    program = prepare(NEGATE)
    for number, level in enumerate(spellings):
        out = printed(program, X, level=level, folder=str(number))
        found = "Mean:" in out, "[ before_launch: neg@" in out, (folder / str(number)).exists()
        assert found == (prints, names, saves) and bool(out) == (prints or names)


@pytest.mark.parametrize(
    "options", [{"level": it} for it in (4, "loud", None, 2.0)] + [{"kernels": 3}, {"folder": 3}]
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(refimpl.InputError):
        refimpl.debug(**options)


@pytest.mark.parametrize(
    ("kernels", "expected"),
    [
        ("", ["matmul@Project", "softmax@Attend"]),
        ("softmax*", ["softmax@Attend"]),
        (" none , MATMUL@pro?ect ,", ["matmul@Project"]),
        ("softmax, [m]*", []),
    ],
)
def test_the_filter_works_at_every_level(prepare, printed, folder, kernels, expected):
    call = partial(printed, prepare(refimpl.from_onnx(model())), ROWS, kernels=kernels)
    phases = [f"[ {it}_launch: {name} ]" for name in expected for it in ("before", "after")]
    assert call(level="names").splitlines() == phases
    assert re.findall(r"after_launch - (\S+)", call(level="print")) == expected
    call(level="save", folder="a")
    assert [it.kernel for it in saved_launches(folder / "a/call-0000")] == expected


def test_a_filter_that_matches_nothing_in_its_scope_says_what_there_was(prepare, capsys):
    program, negate = prepare(refimpl.from_onnx(model())), prepare(NEGATE)
    with refimpl.debug("off", kernels="softmax", stop_at_nan=True):
        program(ROWS)
    assert "no launch's whole name: matmul@Project, softmax@Attend\n" in capsys.readouterr().err
    with refimpl.debug("off", kernels="softmax*", stop_at_nan=True):
        negate(X), program(ROWS), negate(X)
    assert not capsys.readouterr().err


def test_the_environment_is_read_at_each_call_and_a_scope_overrides_it(
    prepare, printed, monkeypatch, capsys, folder
):
    program = prepare(refimpl.from_onnx(model()))
    monkeypatch.setenv("TRUEFOLD_DEBUG", "1,3")
    monkeypatch.setenv("TRUEFOLD_DEBUG_KERNELS", "soft*")
    monkeypatch.setenv("TRUEFOLD_DEBUG_FOLDER", "a")
    program(ROWS)
    assert capsys.readouterr().out.split()[2::4] == ["softmax@Attend"] * 2
    assert printed(program, ROWS, level="off") == "" and len(saved_calls(folder / "a")) == 1
    monkeypatch.setenv("TRUEFOLD_DEBUG", "nan")
    with pytest.raises(refimpl.NaNError, match="softmax@Attend"):
        program(ROWS * np.nan)
    monkeypatch.setenv("TRUEFOLD_DEBUG", "7")
    with pytest.raises(ValueError, match="TRUEFOLD_DEBUG: '7' is not a debug level"):
        program(ROWS)


def test_a_call_that_nobody_watches_is_not_stepped(prepare, monkeypatch):
    program = prepare(NEGATE)
    monkeypatch.setattr(program, "_execute_stepwise", None)
    with refimpl.debug("off"):
        assert_same_bits(program(X), -X)
    assert_same_bits(program(X), -X)


def test_weights_are_shown_unpacked_and_under_their_names(prepare):
    (_, inputs, outputs), (_, later, _) = watch(prepare(refimpl.from_onnx(model())), ROWS)
    assert_same_bits(inputs, {"x": ROWS, "w": WEIGHT})
    np.testing.assert_allclose(outputs["out0"], ROWS @ WEIGHT, atol=1e-6)
    assert_same_bits(later["in0"], outputs["out0"])


def test_a_watcher_may_run_graphs_but_may_not_write(prepare):
    program, seen = prepare(NEGATE), []

    class Checker(refimpl.Watcher):
        def before_launch(self, launch):
            ((_, x),) = launch.inputs
            assert V.interpreter is program and not launch.outputs and not x.flags.writeable
            seen.append(refimpl.run(V.interpreter.graph, x))

    with V.set_debug_handler(Checker()):
        assert_same_bits([program(X)], seen)
    assert not V.interpreter


def test_loops_and_the_branch_that_is_taken_are_stepped(prepare):
    def function(x):
        x = refimpl.while_loop(lambda x: x.sum() < 50, lambda x: x * 2, x)
        return refimpl.cond(x[0] > 10, np.negative, np.abs, x)

    program = prepare(refimpl.trace(function, X))
    launches = watch(program, X)
    doubled = [outputs["out0"][0] for name, _, outputs in launches if name.startswith("mul@")]
    assert doubled == [2, 4, 8]
    for x, taken in (X, "abs"), (X * 20, "neg"):
        assert [it[0][:3] for it in watch(program, x) if it[0][:3] in ("abs", "neg")] == [taken]


def test_stale_memory_is_never_shown(prepare):
    def function(x):
        joined = np.concatenate([np.cumsum(x), np.cumsum(-x)])
        return refimpl.scan(lambda total, row: (total + row, total), np.float32(0), joined)[1].sum()

    program = prepare(refimpl.trace(function, X))
    program(X * np.nan)
    with refimpl.debug("off", stop_at_nan=True):
        assert program(X) == function(X)


def test_a_launch_that_raises_is_the_last_one_named_and_saved(prepare, capsys, folder):
    program = prepare(refimpl.trace(lambda x, at: x[at], X, np.int64([0])))
    with pytest.raises(refimpl.BadIndexError), refimpl.debug("names,save", folder="a"):
        program(X, np.int64([3]))
    assert capsys.readouterr().out.splitlines()[-1].startswith("[ before_launch: gather@")
    assert saved_launches(folder / "a/call-0000")[-1].outputs == []
    assert not V.debug and not V.interpreter
    assert program(X, np.int64([2])) == 4 and capsys.readouterr().out == ""


def test_scopes_do_not_leak_between_threads_or_tasks(prepare, capsys):
    program = prepare(NEGATE)
    with ThreadPoolExecutor(1) as other:
        other.submit(program, X).result()
        with refimpl.debug("names"):
            other.submit(program, X).result()
    assert capsys.readouterr().out == ""

    async def task(level, barrier):
        with refimpl.debug(level):
            await barrier.wait()
            program(X)
            out = capsys.readouterr().out
            await barrier.wait()
        return len(out.splitlines())

    async def both():
        barrier = asyncio.Barrier(2)
        return await asyncio.gather(task("names", barrier), task("off", barrier))

    assert asyncio.run(both()) == [2, 0]


def test_no_call_overwrites_another(prepare, folder):
    program = prepare(NEGATE)

    def save(number):
        with refimpl.debug("save", folder="deep/a"):
            program(X[:1] * number)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(save, range(8)))
    script = f"import refimpl; refimpl.run(refimpl.parse({str(NEGATE)!r}), [8.0])"
    settings = {"TRUEFOLD_DEBUG": "save", "TRUEFOLD_DEBUG_FOLDER": "deep/a"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
    saved = [np.load(call / "000000-out0.npy")[0] for call in saved_calls(folder / "deep/a")]
    assert sorted(saved) == list(range(-8, 1))


def test_bfloat16_is_saved_as_bits(folder):
    x = X.astype(bfloat16())
    with refimpl.debug("save", folder="a"):
        refimpl.run(refimpl.trace(lambda x: -x, x), x)
    (output,) = saved_launches(call := folder / "a/call-0000")[0].outputs
    assert np.load(call / output.file, allow_pickle=False).dtype == np.uint16
    assert_same_bits(output.load(call), -x)


@pytest.mark.parametrize("name", ['../x"<b>', "a\n\x1b[2J"])
def test_names_stay_text(prepare, printed, folder, name):
    proto = model()
    proto.graph.input[0].name = proto.graph.node[0].input[0] = proto.graph.node[0].name = name
    out = printed(prepare(refimpl.from_onnx(proto)), ROWS, level="save,print,names", folder="a")
    assert (name in out) == name.isprintable()
    manifest = json.loads((folder / "a/call-0000/manifest.json").read_text())
    assert manifest["inputs"][0]["name"] == manifest["launches"][0]["sources"][0] == name
    files = [it.relative_to(folder.parent) for it in folder.parent.rglob("*") if it.is_file()]
    assert all(re.fullmatch(r"work/a/call-0000/[\w-]+\.\w+", it.as_posix()) for it in files)


def test_an_infinity_does_not_stop_a_run_but_the_nan_it_leads_to_does(prepare):
    program = prepare(refimpl.from_onnx(model(changed(np.inf))))
    match = "softmax@Attend, gave NaN .* its inputs hold none"
    with pytest.raises(refimpl.NaNError, match=match), refimpl.debug(0, stop_at_nan=True):
        program(np.abs(ROWS))


def test_the_profile_counts_work_and_only_the_memory_that_is_visited():
    costs = profile(partial(fastpath.compile(refimpl.from_onnx(model())), ROWS), rounds=1)
    matmul = costs["matmul@Project"]
    assert (matmul.flops, matmul.bytes) == (2 * 3 * 8 * 40, 4 * (3 * 8 + 8 * 40 + 3 * 40))
    at = np.int64([1, 3])
    lookup = fastpath.compile(refimpl.trace(lambda table, at: table[at], WEIGHT, at))
    (gather,) = profile(partial(lookup, WEIGHT, at), rounds=1).values()
    assert (gather.flops, gather.bytes) == (0, at.nbytes + 2 * WEIGHT[at].nbytes)

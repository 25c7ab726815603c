"""`stress` finds the bugs that an example hides, spares correct kernels, and writes true tests."""

import json
import os
import subprocess
import sys
import weakref
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

import refimpl
from refimpl.stressing.campaign import FAMILIES
from refimpl.stressing.sizes import resized
from tests import stressed_kernels as kernels
from tests.stressed_kernels import RIGHT, WRONG, X, normal

ROOT = Path(__file__).parents[2]
QUICK = {
    kernels.sums_that_check_for_too_small_a_tile,
    kernels.sums_through_stale_scratch,
    kernels.matmul_that_caches_by_address,
    kernels.relu_into_one_buffer,
}
Weights = namedtuple("Weights", "gain bias")


def each(table):
    marked = (pytest.param(it, marks=[] if it in QUICK else pytest.mark.slow) for it in table)
    return pytest.mark.parametrize("kernel", list(marked), ids=lambda it: it.__name__)


def only(*families):
    return [family for family in FAMILIES if family not in families]


def run_saved(path, kernel=None):
    names = {"__name__": "saved"}
    exec(compile(path.read_text(), str(path), "exec"), names)
    names["kernel"] = kernel or names["kernel"]
    names["test_the_kernel"]()


def assert_its_test_tells_them_apart(report, path, mended, **options):
    report.save(path, **options)
    with pytest.raises(refimpl.CheckError):
        run_saved(path)
    run_saved(path, mended)


@each(WRONG)
def test_bugs_are_found_shrunk_and_saved(kernel, tmp_path):
    specification, examples, family = WRONG[kernel]
    report = refimpl.stress(specification, kernel, *examples)
    assert (report.failed, report.family, report.counts["examples"]) == (True, family, {"pass": 1})
    assert json.loads(report.to_json())["trial"] == report.trial
    assert_its_test_tells_them_apart(report, tmp_path / "test_found.py", specification)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [it for it in WRONG if WRONG[it][2] == "repeats"])
def test_a_fault_between_calls_happens_again_in_a_new_process(kernel, tmp_path):
    specification, examples, _ = WRONG[kernel]
    refimpl.stress(specification, kernel, *(it[1:, 1:] for it in examples)).save(tmp_path / "it.py")
    assert "CheckError" in python(tmp_path, "it.py").stderr


@each(RIGHT)
def test_correct_kernels_pass(kernel):
    specification, examples = RIGHT[kernel]
    report = refimpl.stress(specification, kernel, *examples)
    assert report, report
    assert all(report.counts[family]["pass"] for family in FAMILIES)


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        (kernels.sums_that_check_for_too_small_a_tile, (1, 16)),
        (lambda x: x[:, :37].sum(1), (1, 38)),
        (lambda x: (x if len(x) < 3 else x[:, :5]).sum(1), (3, 6)),
    ],
)
def test_a_failure_shrinks_to_the_least_sizes(kernel, shape):
    report = refimpl.stress(kernels.row_sums, kernel, normal(2, 64 if shape[1] == 16 else 4))
    assert report.arguments["x"].shape == shape


def sizes_of(function, *examples, **options):
    def refusing(*arguments, **named):
        if [np.shape(it) for it in arguments] != [np.shape(it) for it in examples]:
            raise ValueError("no")
        return function(*arguments, **named)

    return list(refimpl.stress(function, refusing, *examples, skip=only("sizes"), **options).sizes)


def test_the_specification_says_which_sizes_go_together():
    def gated(x, w, gain):
        first, second = np.split(x @ w, 2, axis=1)
        return first * second * gain

    square = normal(4, 4)
    assert sizes_of(np.matmul, square, square) == ["x1[0]", "x1[1] ~ x2[0]", "x2[1]"]
    assert sizes_of(gated, normal(1, 3), normal(3, 8), normal(4)) == [
        "x[1] ~ w[0]",
        "gain[0] ~ w[1]",
    ]
    assert sizes_of(lambda x, y: np.diff(x) * y, normal(5), normal(4)) == ["y[0] ~ x[0]"]
    assert sizes_of(lambda x, y: x[: len(y)] * y, normal(4), normal(4)) == ["x[0] ~ y[0]"]
    assert sizes_of(lambda x: x * X[0, : len(x)], normal(64)) == ["x[0]"]
    assert sizes_of(lambda x, n: x[:, :n], normal(3, 5), 5) == ["x[0]"]
    tied = {"a": ("n", 4), "b": (4, "n")}
    assert sizes_of(kernels.matmul, square, square, shapes=tied) == ["a[0] ~ b[1]"]


@pytest.mark.slow
def test_indices_follow_their_axis_and_multiples_stay_multiples():
    def pairs(table, at):
        return table[at].reshape(len(at), -1, 4).max(2)

    report = refimpl.stress(pairs, pairs, normal(9, 8), np.int64([8, 0, 3]), skip=only("sizes"))
    assert report.sizes["table[0]"][:3] == [1, 2, 3]
    assert report.sizes["table[1]"][:3] == [4, 12, 16]


def test_refusing_nearly_everything_is_no_pass():
    def fixed(x):
        assert x.shape == X.shape, "it is compiled for one shape"
        return kernels.relu(x)

    report = refimpl.stress(kernels.relu, fixed, X)
    assert (report.verdict, report.refusal) == (
        "undecided",
        "AssertionError: it is compiled for one shape",
    )
    assert "at no other lengths" in refimpl.stress(kernels.relu, fixed, X, skip="sizes").reason
    with pytest.raises(AssertionError, match="one shape"):
        refimpl.stress(kernels.relu, fixed, X[1:])


def test_raising_only_at_a_second_call_is_a_failure():
    last = [lambda: None]

    def kernel(x):
        """It cannot run while its last result is alive."""
        if last[0]() is not None:
            raise RuntimeError("the buffer is in use")
        last[0] = weakref.ref(result := -x)
        return result

    report = refimpl.stress(np.negative, kernel, X)
    assert (report.verdict, report.kind, report.family) == ("wrong", "error", "repeats")


def test_a_graph_varies_in_its_symbols_alone():
    graph = refimpl.trace(kernels.row_sums, refimpl.TensorType("float32", (8, "n")))
    assert list(refimpl.stress(graph, refimpl.Interpreter(graph), X, skip=only("sizes")).sizes) == [
        "x[1]"
    ]
    assert refimpl.stress(graph, lambda x: x[:, :64].sum(1), X).arguments["x"].shape == (8, 65)


def test_a_failure_of_the_examples_keeps_a_layout_that_shows_it(tmp_path):
    kernel = kernels.add_that_assumes_contiguity
    report = refimpl.stress(kernels.add, kernel, X[:, :9], X[:, 9:18])
    assert report.family == "examples"
    assert_its_test_tells_them_apart(report, tmp_path / "test_found.py", kernels.add)


def affine(x, weights, *, out, dtype, eps=float("inf")):
    out[...] = (x * weights.gain + weights.bias["b"] + 1 / eps).astype(dtype)


def affine_that_reads_its_output(x, weights, *, out, dtype, eps):
    out[...] = out * 0 + (x * weights.gain + weights.bias["b"]).astype(dtype)


def test_containers_keywords_writes_and_a_contract_reach_the_test(tmp_path):
    weights, contract = Weights(np.float32(2), {"b": normal(3)}), refimpl.Contract(ulps={"exp": 9})
    named = {"out": normal(2, 3), "dtype": np.float32, "eps": float("inf")}
    kernel = affine_that_reads_its_output
    report = refimpl.stress(
        affine, kernel, normal(2, 3), weights, contract=contract, skip="sizes", **named
    )
    assert report.trial == "out: one NaN"
    assert_its_test_tells_them_apart(report, path := tmp_path / "test_found.py", affine)
    assert "Contract(ulps={'exp': 9})" in path.read_text()


def test_saving_needs_a_name_and_spares_other_files(tmp_path):
    report = refimpl.stress(kernels.relu, lambda x: abs(x), X)
    with pytest.raises(refimpl.InputError, match="a test cannot import"):
        report.save(tmp_path / "test_found.py")
    (source := tmp_path / "kernel.py").write_text("mine")
    with pytest.raises(FileExistsError):
        report.save(source, kernel="numpy:abs")
    assert source.read_text() == "mine"
    for _ in range(2):
        report.save(tmp_path / "test_found.py", kernel="numpy:abs")


def test_a_seed_decides_the_trials():
    def seen(seed):
        calls = []
        refimpl.stress(
            np.negative,
            lambda x: calls.append(x.tobytes()) or -x,
            normal(3),
            seed=seed,
            skip=only("values"),
        )
        return calls

    assert seen(1) == seen(1) != seen(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": -1}, "whole number"),
        ({"skip": ["size"]}, "no family 'size'"),
        ({"shapes": {"y": ("n", 64)}}, "no array named 'y'"),
        ({"shapes": {"x": ("n", "n")}}, "does not fit"),
        ({"shapes": {"x": ("n",)}}, "does not fit"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(refimpl.InputError, match=message):
        refimpl.stress(kernels.relu, kernels.relu, X, **options)


def test_a_backend_is_no_kernel():
    with pytest.raises(refimpl.InputError, match=r"use refimpl\.fuzz"):
        refimpl.stress(kernels.relu, "reference", X)


def test_the_mean_of_an_infinity_keeps_its_dtype():
    assert refimpl.check(np.mean, np.mean, np.float32([-np.inf]))


def torch_rows_that_ignore_strides(x, gain):
    return x.as_strided(x.shape, (x.shape[1], 1)).softmax(-1) * gain


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_tensors(dtype, tmp_path):
    import torch

    def specification(x, gain):
        return x.softmax(-1) * gain

    examples = [torch.from_numpy(it).to(getattr(torch, dtype)) for it in (X, normal(64))]
    assert refimpl.stress(specification, specification, *examples)
    report = refimpl.stress(specification, torch_rows_that_ignore_strides, *examples)
    assert report.family == "layouts"
    assert_its_test_tells_them_apart(report, tmp_path / "test_found.py", specification)


@pytest.mark.slow
def test_a_module_fixes_the_sizes_of_its_weights_and_keeps_its_state():
    import torch

    module = torch.nn.BatchNorm1d(64)
    report = refimpl.stress(module, module, torch.from_numpy(X), skip=only("sizes", "repeats"))
    assert (report.verdict, list(report.sizes)) == ("pass", ["input[0]"])
    assert module.num_batches_tracked == 0


def scale_with(fault):
    """`x * gain`, with a backward pass that has this fault."""
    import torch

    scratch = {}

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x, gain):
            kept = scratch.setdefault(x.shape, torch.empty(x.shape)) if fault == "repeats" else None
            context.x, context.gain = x if kept is None else kept.copy_(x), gain
            return x * gain

        @staticmethod
        def backward(context, g):
            if fault == "layouts":
                g = g.as_strided(g.shape, (g.shape[1], 1))
            if fault == "refuses" and len(g) % 2:
                raise ValueError("an odd number of rows")
            by_gain = (g * context.x)[: 16 if fault == "sizes" else None].sum(0)
            return g * context.gain, by_gain + (fault == "empty" and not len(g))

    return Scale.apply


@pytest.mark.slow
@pytest.mark.parametrize("family", ["repeats", "sizes", "layouts", "empty"])
def test_faults_of_a_backward_pass(family, tmp_path):
    import torch

    examples = torch.from_numpy(normal(4, 8)), torch.from_numpy(normal(8)).requires_grad_()
    options = {"shapes": {"x": ("n", 8), "gain": (8,)}, "gradients": True}
    report = refimpl.stress(lambda x, gain: x * gain, scale_with(family), *examples, **options)
    assert (report.failed, report.family, report.worst.name) == (True, family, "d_gain")
    report.save(path := tmp_path / "test_found.py", kernel="torch:mul")
    run_saved(path)
    with pytest.raises(refimpl.CheckError, match="backward"):
        run_saved(path, scale_with(family))


@pytest.mark.slow
def test_a_backward_pass_may_refuse():
    import torch

    examples = map(torch.from_numpy, (normal(4, 8), normal(8)))
    report = refimpl.stress(torch.mul, scale_with("refuses"), *examples, gradients=True)
    assert (report.verdict, report.refusal) == ("pass", "ValueError: an odd number of rows")


@pytest.mark.slow
def test_a_specification_that_reads_its_integers_is_read_again_for_others():
    import torch

    def specification(x, rows):
        return torch.stack([x[row] for row in rows.tolist() if row >= 0])

    examples = torch.from_numpy(normal(4, 2)), torch.tensor([3, 0, 1])
    report = refimpl.stress(specification, lambda x, rows: x[rows], *examples, skip=only("values"))
    assert report, report


def test_an_index_among_nans_is_open():
    def specification(x):
        weights = kernels.softmax(x)
        return weights, weights.argmax(1)

    def kernel(x):
        return kernels.softmax(x), x.argmax(1)

    assert refimpl.stress(specification, kernel, normal(2, 5), skip=only("non-finite"))


def test_a_mark_among_indices_stays_as_they_shrink():
    arrays = {"table": normal(8), "at": np.int64([7, -100, 0])}
    shapes = {"table": (2,), "at": (3,)}
    assert resized(arrays, shapes, np.random.default_rng(0))["at"].tolist() == [1, -100, 0]


def abs_of_one_or_more(x):
    return np.resize(np.abs(x), max(len(x), 1))


def test_an_empty_axis(tmp_path):
    def from_the_first(x):
        return x.cumsum(1)[:, -1] if x.size else np.ones(len(x), x.dtype)

    report = refimpl.stress(
        kernels.row_sums, from_the_first, normal(2, 2), skip=only("sizes", "empty")
    )
    assert (report.family, report.arguments["x"].shape) == ("empty", (1, 0))
    report = refimpl.stress(np.abs, abs_of_one_or_more, normal(2), skip=only("sizes", "empty"))
    assert_its_test_tells_them_apart(report, tmp_path / "test_found.py", np.abs)


def jax_softmax_that_overflows(x):
    import jax.numpy as jnp

    return jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True)


@pytest.mark.slow
def test_jax_arrays(tmp_path):
    import jax

    x = jax.numpy.asarray(X)
    report = refimpl.stress(jax.nn.softmax, jax_softmax_that_overflows, x, shapes={"x": (8, 64)})
    assert report.family == "scales"
    assert_its_test_tells_them_apart(report, tmp_path / "test_found.py", jax.nn.softmax)


# The pytest plugin.

USERS_TESTS = """
import numpy as np
import pytest
import refimpl
from refimpl.testing import assert_correct

x = np.float32([[1, 2]])

def kernel(x):
    return x

def test_right():
    assert_correct(np.abs, kernel, x)

def test_wrong():
    assert_correct(np.negative, kernel, x)

def test_wrong_as_expected():
    with pytest.raises(AssertionError):
        assert_correct(np.negative, kernel, x)

def test_wrong_but_not_asserted():
    refimpl.stress(np.abs, kernel, x, skip=["sizes", "repeats", "layouts"])
"""


def python(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [folder, ROOT]))}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def install_the_entry_point(folder):
    import tomllib

    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (info := folder / "plugin-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 0\n")
    (info / "RECORD").write_text("refimpl/__init__.py,,\nfastpath/__init__.py,,\n")
    lines = [f"{name} = {target}" for name, target in points["pytest11"].items()]
    (info / "entry_points.txt").write_text("\n".join(["[pytest11]", *lines]))


def test_the_plugin_shows_reports_takes_a_seed_and_saves_tests(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    options = ["--truefold-seed=7", "--truefold-save=found", "-p", "refimpl.pytest_plugin"]
    output = python(tmp_path, "-m", "pytest", "--disable-plugin-autoload", *options).stdout
    assert "reports: 1 pass, 2 wrong, with --truefold-seed=7" in output
    assert "(seed 7)" in output and "::test_right" not in output
    (saved,) = (tmp_path / "found").iterdir()
    assert "resolve_name('test_mine:kernel')" in saved.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("options", [["-p", "refimpl.pytest_plugin"], ["-n", "1"]])
def test_the_plugin_shows_passing_reports_on_request(options, tmp_path):
    install_the_entry_point(tmp_path)
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    output = python(
        tmp_path, "-m", "pytest", "--truefold-reports", "--truefold-seed=3", *options
    ).stdout
    assert "test_mine.py::test_right\npass" in output and "(seed 3)" in output


@pytest.mark.slow
def test_the_plugin_is_silent_and_imports_nothing_for_those_who_do_not_use_it(tmp_path):
    install_the_entry_point(tmp_path)
    test = "import sys\ndef test_it():\n    assert 'refimpl.pytest_plugin' in sys.modules"
    (tmp_path / "test_mine.py").write_text(f"{test} and 'numpy' not in sys.modules")
    script = "import refimpl, pytest; raise SystemExit(pytest.main(['-W', 'error', '-q']))"
    done = python(tmp_path, "-c", script)
    assert (done.returncode, "truefold" in done.stdout) == (0, False), done.stdout + done.stderr


def test_a_sum_may_start_from_a_bias_that_dwarfs_it():
    def from_the_bias(x, w, bias):
        out = np.tile(bias, (len(x), 1))
        for column, row in zip(x.T, w, strict=True):
            out += np.outer(column, row)
        return out

    def affine(x, w, bias):
        return x @ w + bias

    x, w, bias = normal(64, 27) / 256, normal(27, 8), normal(8)
    assert refimpl.check(affine, from_the_bias, x, w, bias)
    assert refimpl.check(affine, lambda x, w, bias: affine(x * 1.001, w, bias), x, w, bias).failed

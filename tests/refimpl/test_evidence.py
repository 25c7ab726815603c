"""A pass is for the call that the user made, and only for what was compared."""

import runpy
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import refimpl
from refimpl import check
from refimpl.cli.main import main
from refimpl.interpreter.backend import as_backend
from refimpl.oracle.first_call import CheckedOnFirstCall
from refimpl.oracle.layouts import LAYOUTS, laid_out
from refimpl.testing import assert_correct
from tests import faulty_backends

X = np.random.default_rng(0).standard_normal((8, 24), np.float32)
T = torch.tensor(X)
VIEWS = {
    "columns": X[:, 3:11],
    "transposed": X.T,
    "reversed": X[::-1, ::-2],
    "broadcast": np.broadcast_to(X[0], (500, 24)),
    "windows": sliding_window_view(X[0], 5),
    "bfloat16": X.astype(ml_dtypes.bfloat16)[1::2, 1:],
    "tensor's columns": T[:, 8:16],
    "tensor's transpose": T.T,
    "tensor's expansion": T[:, :1].expand(8, 4),
    "tensor's windows": T[1].unfold(0, 5, 1),
}


def twice(x):
    return x * 2


def doubling(x):
    return refimpl.trace(twice, x.numpy() if torch.is_tensor(x) else x)


def chaotic(x):
    return np.sin(np.exp(x) * 1e9)


def layout_of(x):
    if torch.is_tensor(x):
        return x.stride(), x.storage_offset(), x.data_ptr() % 64
    return x.strides, x.ctypes.data % 64


def as_if_contiguous(x):
    if torch.is_tensor(x):
        return x.as_strided(x.shape, (x.shape[1], 1), 0)
    return as_strided(x, x.shape, (x.shape[1] * x.itemsize, x.itemsize))


@pytest.mark.parametrize("x", VIEWS.values(), ids=VIEWS)
def test_a_candidate_gets_the_strides_and_the_offset(x):
    seen = []
    assert check(doubling(x), lambda x: seen.append(layout_of(x)) or x * 2, x)
    assert seen == [layout_of(x)]
    report = check(doubling(x), lambda x: as_if_contiguous(x) * 2, x)
    assert report.verdict == "wrong" and "strides" in report.cause


def test_arguments_share_memory_as_they_did():
    graph, gaps = refimpl.trace(np.add, X[:, :8], X[:, 8:16]), []

    def add(a, b):
        gaps.append(np.asarray(b).ctypes.data - np.asarray(a).ctypes.data)
        return a + b

    for x in X, T:
        assert check(graph, add, x[:, :8], x[:, 8:16]) and check(graph, add, x[:, :8], x[:, :8])
    assert gaps == [32, 0, 32, 0]


@pytest.mark.parametrize("x", VIEWS.values(), ids=VIEWS)
def test_a_write_to_an_input_is_wrong_and_does_not_reach_the_caller(x):
    def scribbling(x):
        result = x * 2
        x[-1, -1] = 7
        return result

    report = check(doubling(x), scribbling, x)
    assert (report.verdict, report.kind) == ("wrong", "write") and "'x'" in report.reason
    assert x[-1, -1] != 7


@pytest.mark.parametrize("harm", [torch.Tensor.t_, torch.relu_, lambda x: x.data.neg_()])
def test_an_op_in_place_is_wrong_though_it_changes_no_element_or_goes_uncounted(harm):
    assert check(doubling(X), lambda x: (x * 2, harm(x))[0], T.abs()).kind == "write"


def test_an_argument_that_may_be_written_gives_no_right_to_its_neighbours():
    def fill(out, x):
        out[...] = x * 2

    def overrun(out, x):
        fill(out, x)
        as_strided(out, (out.size + 1,), (4,))[-1] = 0

    graph = refimpl.trace(fill, X[0], X[1])
    assert check(graph, fill, X[0], X[1])
    for out, x, harm in (X[0], X[1], "input 'x'"), (X[0], X[2], "outside"), (X[0] * 0, X[1], "out"):
        assert harm in check(graph, overrun, out, x).reason
    with pytest.raises(refimpl.InputError, match="overlap"):
        check(graph, fill, X[0], X[0])


def test_a_candidate_cannot_change_the_question():
    x = X.copy()

    def through_the_original(_):
        x[...] = 0
        return x

    def replacing(weights):
        weights["w"] = weights["w"] * 2
        return weights["w"]

    assert check(doubling(X), through_the_original, x, blame=False).failed
    with pytest.raises(AssertionError, match=r"replaces 'weights\.w'"):
        assert_correct(lambda weights: weights["w"] * 2, replacing, {"w": X})


@pytest.mark.parametrize(("x", "empty_like"), [(X[0], np.empty_like), (T, torch.empty_like)])
def test_a_result_that_was_never_written_does_not_inherit_the_answer(x, empty_like):
    graph = doubling(x)
    for _ in range(5):
        earlier = [x * 2 for _ in range(9)]
        del earlier
        assert check(graph, empty_like, x, blame=False).failed


@pytest.mark.parametrize(
    ("function", "candidate", "x"),
    [
        (lambda x: None, lambda x: None, X),
        (lambda x: (), "reference", X),
        (twice, twice, X[:0]),
        (lambda x: x[x > 99], lambda x: x[0, :0], X),
        (lambda x: x // (x * 0), lambda x: x + 7, np.arange(4)),  # the contract leaves it open
        (lambda x: x.fill(0), (), X),
    ],
)
def test_comparing_nothing_is_an_error(function, candidate, x):
    with pytest.raises(refimpl.InputError, match="nothing to compare"):
        check(refimpl.trace(function, x), candidate, x)
    with pytest.raises(refimpl.InputError, match="nothing to compare"):
        assert_correct(function, candidate, x, allow_undecided=True)


def test_the_command_does_not_pass_what_it_could_not_compare(tmp_path, capsys):
    refimpl.save(doubling(X[:0]), tmp_path / "empty.npz")
    assert main(["check", str(tmp_path / "empty.npz"), "--against", "reference"]) == 2
    assert "nothing to compare" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("function", "candidate"),
    [
        (lambda x: x[:0], lambda x: x),
        (twice, lambda x: None),
        (twice, lambda x: "done"),
        (twice, lambda x: np.ma.masked_less(x * 2, 0)),
        (lambda x: (None, x * 2), lambda x: (x * 2, None)),
        (lambda x: {"mean": x * 2}, lambda x: {"variance": x * 2}),
        (lambda x: (x[0] > 9).astype(int), lambda x: [0.5] * 24),
        (lambda x: (x[0, 0] > 9).astype(np.int8), lambda x: 256),
    ],
)
def test_results_are_not_bent_to_fit(function, candidate):
    assert check(refimpl.trace(function, X), candidate, X).verdict == "wrong"


def test_undecided_fails_an_assertion_unless_it_is_allowed():
    with pytest.raises(refimpl.CheckError, match="allow_undecided"):
        assert_correct(chaotic, np.zeros_like, X)
    assert assert_correct(chaotic, chaotic, X, allow_undecided=True).verdict == "undecided"
    with pytest.raises(AssertionError, match="wrong"):
        assert_correct(twice, np.zeros_like, X, allow_undecided=True)


def test_a_checked_program_is_checked_until_a_call_passes():
    graph = refimpl.trace(lambda x: x - 1, refimpl.TensorType("float32", ("n", 24)))
    checked = CheckedOnFirstCall(graph, faulty_backends.swaps_a_subtraction(graph), by_kernel=True)
    with pytest.warns(UserWarning, match="nothing to compare"):
        assert checked(X[:0]).shape == (0, 24)
    with pytest.raises(refimpl.CheckError):
        checked(X)


def test_steps_vouch_only_for_the_run_that_they_make_up():
    class RightOnlyWhenWatched(refimpl.Interpreter):
        def _execute(self, arrays, sizes, stepper=None):
            return [it * bool(stepper) for it in super()._execute(arrays, sizes, stepper)]

    def no_sine_alone(graph):
        if [node.op.name for node in graph.nodes] == ["sin"]:
            raise refimpl.UnsupportedError("it needs a producer")
        return partial(refimpl.run, graph)

    graph = refimpl.trace(chaotic, X)
    assert check(graph, refimpl.Interpreter(graph), X, by_kernel=True)
    for candidate in RightOnlyWhenWatched(graph), as_backend(no_sine_alone, "partial"):
        assert check(graph, candidate, X, by_kernel=True).verdict == "undecided"


def test_state_that_cannot_be_seen_is_not_vouched_for():
    def accumulate(total, x):
        total += x
        return x * 2

    graph = refimpl.freeze(refimpl.trace(accumulate, X, X), total=X)
    assert "'total' was not compared" in check(graph, twice, X).reason
    assert check(graph, as_backend(lambda graph: twice, "forgetful"), X).verdict == "undecided"


def test_a_function_of_torch_tensors_is_pytorch_code():
    def spread(x):
        return {"variance": x.var(-1), "median": x.sort().values[:, 11]}

    assert_correct(spread, lambda x: dict(reversed(spread(x).items())), T)
    with pytest.raises(AssertionError, match="wrong"):
        assert_correct(lambda x: x.var(-1), lambda x: x.var(-1, correction=0), T)
    assert_correct(lambda x: x.var(-1), lambda x: np.var(x, -1, ddof=0), X)


def test_a_fault_is_blamed_on_a_line_of_a_torch_function():
    def specification(x):
        shifted = x - 1
        return shifted.exp()

    with pytest.raises(refimpl.CheckError) as caught:
        assert_correct(specification, "tests.faulty_backends:swaps_a_subtraction", T)
    line = specification.__code__.co_firstlineno + 1
    assert caught.value.report.culprit.sources == (f"test_evidence.py:{line}",)


def test_numpy_code_specifies_a_torch_kernel_only_if_it_has_no_other_meaning():
    assert_correct(lambda x: np.var(np.tanh(x), -1), lambda x: x.tanh().var(-1, correction=0), T)
    with pytest.raises(refimpl.TraceError, match=r"refimpl\.trace"):
        assert_correct(lambda x: np.tanh(x).var(-1), lambda x: x.tanh().var(-1, correction=0), T)


@pytest.mark.parametrize("x", [X, T], ids=["numpy", "torch"])
def test_other_arguments_stay_what_they_are(x):
    others = 1, 0.5, True, None, "sum", (2, 3), np.float32(2), torch.float32

    def function(pair, *given, table):
        assert [(type(it), it) for it in given[:-2]] == [(type(it), it) for it in others[:-2]]
        assert given[-1] is torch.float32 and isinstance(table, np.ndarray)
        return getattr(pair[0] * given[1] + pair[1], given[4])(given[0])

    assert_correct(function, function, [x, x[0]], *others, table=X[0])


def test_a_modules_buffers_are_compared_and_put_back():
    norm = torch.nn.BatchNorm1d(24)
    assert_correct(norm, norm, T)
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()
    with pytest.raises(AssertionError, match="running_"):
        assert_correct(norm, torch.nn.BatchNorm1d(24, momentum=0.5), T)


@pytest.mark.parametrize("layout", ["contiguous", *LAYOUTS])
def test_a_layout_keeps_the_elements(layout):
    for array in X, X[0, 0, ...], X[:0], X[None, :1] > 0, np.tile(X[0], (3, 1)):
        view = laid_out(array, layout)
        assert (view.dtype, view.shape) == (array.dtype, array.shape)
        assert view.tobytes() == array.tobytes() and not np.shares_memory(view, array)


@pytest.mark.parametrize(
    ("fault", "x"),
    [
        ("ignores_strides", X[:, :8]),
        ("reuses_an_input", X),
        ("overruns", X),
        ("reads_past_the_end", X),
    ],
)
def test_a_fault_of_memory_survives_shrinking_and_fails_its_test(fault, x, tmp_path):
    name, path = f"tests.faulty_backends:{fault}", tmp_path / "test_found.py"
    small = refimpl.shrink(refimpl.trace(lambda x: np.tanh(x + 1).sum(0), x), name, x)
    assert small.report.failed and small.inputs[0].size <= 4
    assert bool(small.layout) == (fault == "ignores_strides")
    small.save(path)
    with pytest.raises(AssertionError):
        runpy.run_path(str(path), run_name="__main__")
    path.write_text(path.read_text().replace(name, "reference"))
    runpy.run_path(str(path), run_name="__main__")

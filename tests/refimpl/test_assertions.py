"""Checks on data raise on every executor, and after every pass."""

import numpy as np
import pytest

import refimpl
from refimpl.frontends.shared.assertions import assert_all
from refimpl.ir.builder import Builder
from refimpl.tensor import Tensor
from tests.contract import EXECUTORS

EVERYWHERE = pytest.mark.parametrize("executor", EXECUTORS.values(), ids=EXECUTORS)


def doubling(error="RuntimeError"):
    """`x *= 2`, and then a check on y that no result depends on."""
    builder = Builder()
    builder.source = "model.py:3"
    x, y = (Tensor(builder, builder.input(n, refimpl.TensorType("float32", [n]))) for n in "xy")
    doubled = x * 2
    assert_all(y > 0, "y must be positive", error)
    return builder.finish((doubled + 1).value, {x.value: doubled.value})


@EVERYWHERE
def test_a_failed_check_raises_and_commits_no_write(executor):
    program, x = executor(refimpl.constant_fold(doubling())), np.ones(2, "f4")
    with pytest.raises(RuntimeError, match=r"y must be positive, at model\.py:3"):
        program(x, np.array([1, np.nan, 2], "f4"))
    assert program(x, np.ones(3, "f4")).tolist() == [3, 3]
    assert program(x, np.ones(0, "f4")).tolist() == [5, 5]


@EVERYWHERE
def test_a_check_that_folds_to_false_raises_in_the_run(executor):
    program = executor(refimpl.constant_fold(refimpl.freeze(doubling(), y=-np.ones(2, "f4"))))
    with pytest.raises(RuntimeError, match="y must be positive"):
        program(np.ones(2, "f4"))


def test_a_check_that_folds_to_true_is_gone():
    graph = refimpl.constant_fold(refimpl.freeze(doubling(), y=np.ones(2, "f4")))
    assert not graph.has_effect


@pytest.mark.parametrize("error", [AssertionError, IndexError, RuntimeError, ValueError])
def test_the_kind_of_error_is_saved(error, tmp_path):
    refimpl.save(doubling(error.__name__), tmp_path / "model.npz")
    with pytest.raises(error, match="y must be positive") as caught:
        refimpl.run(refimpl.load(tmp_path / "model.npz"), np.ones(2, "f4"), np.zeros(1, "f4"))
    assert isinstance(caught.value, refimpl.InputError)


def test_an_unknown_kind_of_error_is_refused():
    with pytest.raises(refimpl.GraphError, match="unknown error 'SystemExit'"):
        doubling("SystemExit")

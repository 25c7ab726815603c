"""Files of version 1 of both formats, as the first release wrote them. Never write them again."""

from pathlib import Path

import numpy as np
import pytest

import refimpl
from tests.contract import assert_same_bits

FOLDER = Path(__file__).parents[1] / "data" / "released"
FORMATS = pytest.mark.parametrize("suffix", ["graph", "npz"])


@FORMATS
@pytest.mark.parametrize("name", ["traced", "imported"])
def test_nothing_in_a_file_is_lost(name, suffix):
    text = (FOLDER / f"{name}.graph").read_text(encoding="utf-8")
    assert str(refimpl.load(FOLDER / f"{name}.{suffix}")) == text


@FORMATS
def test_a_traced_function_with_state_a_loop_and_a_size_check(suffix):
    program = refimpl.Interpreter(refimpl.load(FOLDER / f"traced.{suffix}"))
    x, y = np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([[1, -1, 0], [-2, 7, 3]])
    for calls in 1, 2:
        expected = {
            "scaled": x @ (np.arange(90, dtype="f").reshape(3, 30) / 4),
            "running": np.float32([[0, 0], [1, 2]]),
            "positive": y[y > 0],
            "total": np.float16([1, 2, 3] + calls * (x + y).sum(0)),
        }
        assert_same_bits(program(x, y), expected)
    with pytest.raises(refimpl.InputError, match=r"m == n does not hold.*old\.py:4"):
        program(x, np.zeros((3, 3), "f"))


@FORMATS
def test_an_imported_model_with_composites_and_size_checks(suffix):
    graph, x = refimpl.load(FOLDER / f"imported.{suffix}"), np.float32([1, 0, 2, -1])
    filtered = np.stack([x[:-1] + 2 * x[1:], x[1:] - x[:-1]])[None]
    pooled = np.maximum(filtered[..., :-1], filtered[..., 1:])
    y, q = refimpl.run(graph, x[None, None])
    np.testing.assert_allclose(y, np.exp(pooled) / np.exp(pooled).sum(1), 1e-6)
    assert_same_bits(q, np.int8(pooled * 2))
    with pytest.raises(refimpl.InputError, match=r"does not fit.*MaxPool node 1"):
        refimpl.run(graph, x[None, None, :2])

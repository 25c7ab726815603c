"""A size that does not fit is reported with the actual shapes, and with sizes that do fit."""

import numpy as np
import pytest

import fastpath
import refimpl
from refimpl.ir.op import Check

ROWS = refimpl.TensorType("float32", ("rows [of x]", 2))


def pyramid(levels, stride=2):
    """Down by `stride` and up again, with a skip connection at each level, as in a U-Net."""

    def function(x, depth=0):
        if depth == levels:
            return x
        return x + np.repeat(function(x[::stride], depth + 1), stride, 0)

    return refimpl.trace(lambda x: function(x), ROWS)


def message_of(executor, *rows):
    with pytest.raises(refimpl.InputError) as caught:
        executor(*(np.zeros((count, 2), np.float32) for count in rows))
    return str(caught.value).partition(", at ")[0]


@pytest.mark.parametrize("executor", [refimpl.Interpreter, fastpath.compile])
def test_the_rule_comes_from_all_checks_and_not_only_the_first_to_fail(executor):
    program = executor(pyramid(3))
    assert message_of(program, 15).endswith(
        "f32[16, 2] does not broadcast to [15, 2]: "
        "axis 0 of 'x' is 15, but any multiple of 8 fits, such as 8 or 16"
    )
    assert program(np.ones((16, 2), np.float32)).tolist() == [[4, 4]] * 16


@pytest.mark.parametrize(
    ("function", "rows", "rule"),
    [
        (lambda x: x[::3].repeat(3, 0) + x[::2].repeat(2, 0) + x, 8, "of 6 fits, such as 6 or 12"),
        (lambda x: np.pad(x, [(0, 3), (0, 0)]).reshape(-1, 8), 7, "4 plus 1 fits, such as 5 or 9"),
        (lambda x: x[4:].max(0), 2, "is 2, but any size from 5 up fits"),
    ],
)
def test_other_rules(function, rows, rule):
    assert message_of(refimpl.Interpreter(refimpl.trace(function, ROWS)), rows).endswith(rule)


def test_without_a_rule_the_condition_is_given():
    types = (refimpl.TensorType("float32", (name, 2)) for name in "mn")
    message = message_of(refimpl.Interpreter(refimpl.trace(lambda x, y: x + y, *types)), 3, 4)
    assert message.endswith(
        "[4, 2] does not broadcast to [3, 2]: n == m does not hold with m = 3, n = 4"
    )


def test_a_file_with_nested_divisions_loads():
    graph = refimpl.parse("""truefold 1
        graph(%x: f32[n]) {
          %0: f32[((n + 1) // 2)] = slice(%x, starts=[0], steps=[2], sizes=[((n + 1) // 2)])
          %1: f32[((((n + 1) // 2) + 1) // 2)] = slice(
              %0, starts=[0], steps=[2], sizes=[((((n + 1) // 2) + 1) // 2)])
          return %1
        }""")
    assert str(graph.outputs[0].type) == "f32[((n + 3) // 4)]"
    x = np.arange(9, dtype=np.float32)
    np.testing.assert_array_equal(refimpl.run(graph, x), x[::4])


def test_the_search_for_a_multiple_gives_up_early(monkeypatch):
    graph = refimpl.trace(lambda x: np.pad(x, [(0, 3), (0, 0)]).reshape(-1, 8), ROWS)
    program, verdict, tried = refimpl.Interpreter(graph), Check.verdict, []
    monkeypatch.setattr(Check, "verdict", lambda check: tried.append(check) or verdict(check))
    assert "4 plus 1 fits" in message_of(program, 7)  # and no multiple of 4 does
    assert len(tried) < 500

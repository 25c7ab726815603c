"""What random programs of loops have found, reduced. Each must do what it does in Python."""

from copy import deepcopy

import numpy as np
import pytest

import fastpath
from refimpl.ops.control import While
from tests.python_programs import described

X = np.arange(20.0) * 7 % 11


def assert_as_in_python(function, *arguments):
    ours, pythons = deepcopy(arguments), deepcopy(arguments)
    jitted = fastpath.jit(function)
    assert described((ours, jitted(*ours)), []) == described((pythons, function(*pythons)), [])
    assert not jitted.explain().in_python


def has_loop(graphs):
    return any(isinstance(node.op, While) for graph in graphs for node in graph.walk())


@pytest.mark.parametrize("extreme", [min, max])
def test_pythons_extreme_of_a_long_array_is_a_loop(compiled, extreme):
    assert_as_in_python(lambda x: (extreme(x), extreme(v * 2 for v in x)), X)
    assert has_loop(compiled)


def test_a_reshaped_row_of_a_loop_is_a_view(compiled):
    def halves(m):
        for i in range(len(m)):
            m[i].reshape(2, -1)[0] = i
            m[i].ravel()[-1] = -i

    assert_as_in_python(halves, np.ones((20, 6)))
    assert has_loop(compiled)


def test_a_row_outlives_its_loop(compiled):
    def last(m):
        for row in m:  # noqa: B007
            pass
        return row + 1

    assert_as_in_python(last, X * X[:, None])
    assert has_loop(compiled)


@pytest.mark.parametrize("flatten", [np.ravel, lambda part: part.reshape(-1)])
def test_a_flattened_slice_is_a_view_in_only_some_steps(compiled, flatten):
    def corners(m):
        for i in range(1, 13):
            flatten(m[:, :i])[0] += 1

    assert_as_in_python(corners, np.ones((4, 12)))


def test_rows_are_swapped_through_a_list_of_counters(compiled):
    def reverse(m):
        for i in range(10):
            m[[i, -1 - i]] = m[[-1 - i, i]]

    assert_as_in_python(reverse, X * X[:, None] + X)
    assert has_loop(compiled)


def test_a_swapped_part_of_an_argument_is_refused_with_its_reason(compiled):
    def halve(x, m):
        a, b = x[:], m[0]
        for _ in range(int(x[1])):
            for _ in range(int(x[2])):
                b *= 0.5
            a, b = x, a

    ours, pythons = ((X.copy(), np.ones((2, 20))) for _ in range(2))
    jitted = fastpath.jit(halve)
    jitted(*ours)
    halve(*pythons)
    assert described(ours, []) == described(pythons, [])
    assert "only a run can tell" in jitted.explain().in_python[0]


def write_to_the_flattened(a, b, x):
    (a if x[0] == 0 else b)[: int(x[1])].ravel()[0] = 7
    return a.sum()


def write_to_the_chosen(a, b, x):
    flat = a[: int(x[1])].ravel()
    (a if x[0] == 0 else b)[0] = 7
    return flat.sum()


def write_to_an_arm(a, b, x):
    flat = (a if x[0] == 0 else b)[: int(x[1])].ravel()
    a[0] = 7
    return flat.sum()


@pytest.mark.parametrize("write", [write_to_the_flattened, write_to_the_chosen, write_to_an_arm])
def test_a_write_is_seen_through_both_a_branch_and_a_ravel_that_may_copy(compiled, write):
    def function(x):
        return write(x + 1, x + 2, x)

    assert fastpath.jit(function)(X) == function(X)


def test_an_array_that_shrinks_with_the_counter_is_reshaped_as_a_view(compiled):
    def total(m):
        found = 0.0
        for i in range(12):
            part = m[i:].copy()
            part.reshape(-1)[0] = i
            part.ravel()[-1] = 2 * i
            found += part.sum()
        return found

    assert_as_in_python(total, np.ones((12, 3)))
    assert has_loop(compiled)


@pytest.mark.parametrize("is_in_generator", [False, True])
def test_an_unbound_variable_raises_pythons_own_class_of_error(compiled, is_in_generator):
    def function(x):
        if x[0] > 100:
            late = 1
        return any(value > late for value in x) if is_in_generator else x + late

    with pytest.raises(NameError) as caught:
        fastpath.jit(function)(X)
    assert caught.type is (NameError if is_in_generator else UnboundLocalError)


def test_an_infinity_in_an_unsigned_element_is_numpys(compiled):
    def function(x):
        out = np.ones(3, np.uint8)
        out[1] = x[0] * np.inf
        return out.tolist()

    with np.errstate(invalid="ignore"):
        assert fastpath.jit(function)(np.ones(3)) == function(np.ones(3))

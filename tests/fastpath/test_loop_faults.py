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

"""Random programs of loops do under `jit` what they do in Python, and many are really compiled."""

from collections import Counter

import pytest

from tests import python_programs


@pytest.mark.parametrize(("is_compiled", "count"), [(False, 30), (True, 8)])
def test_random_loops(is_compiled, count):
    tally = Counter()
    for seed in range(count):
        report = python_programs.difference(seed, is_compiled, tally, only_loops=True)
        assert not report, report
    assert tally["with a loop as a region"] >= count / 2

import pytest

import refimpl
from tests.contract import EXECUTORS, assert_same_bits
from tests.traps import TRAPS


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("trap", TRAPS)
def test_results_and_arguments_have_numpys_bits(trap, executor):
    function, examples = TRAPS[trap]
    ours, numpys = ([example.copy() for example in examples] for _ in range(2))
    program = EXECUTORS[executor](refimpl.trace(function, *examples))
    assert_same_bits([program(*ours), ours], [function(*numpys), numpys])


@pytest.mark.parametrize("executor", ["folded", "compiled"])
@pytest.mark.parametrize("trap", TRAPS)
def test_frozen_arguments_give_numpys_bits_at_every_call(trap, executor):
    function, examples = TRAPS[trap]
    graph = refimpl.trace(function, *examples)
    frozen = {value.name: example for value, example in zip(graph.inputs, examples, strict=True)}
    program = EXECUTORS[executor](refimpl.freeze(graph, **frozen))
    state = [example.copy() for example in examples]
    for _ in range(2):
        assert_same_bits(program(), function(*state))

import numpy as np
import pytest

import refimpl
from refimpl import TensorType
from refimpl.ir.op import Primitive
from tests.contract import assert_same_bits, special_values

X = special_values("float32")


def ops_of(graph):
    return [node.op.name for node in graph.nodes if node.op.name not in ("broadcast", "reshape")]


def folded(function, *examples, **frozen):
    return refimpl.constant_fold(
        refimpl.freeze(refimpl.trace(function, *examples, **frozen), **frozen)
    )


@pytest.mark.parametrize(
    "function",
    [lambda x: x * 1, lambda x: x / 1, lambda x: -0.0 + x, lambda x: x - 0.0, lambda x: x[::1].T.T],
)
def test_true_identities_go(function):
    assert folded(function, X).nodes == ()


@pytest.mark.parametrize(
    "function",
    [lambda x: x + 0.0, lambda x: x - -0.0, lambda x: x * 0, lambda x: x / x, lambda x: 0 - x],
)
def test_false_identities_stay(function):
    assert_same_bits(refimpl.run(folded(function, X), X), function(X))


def test_common_and_dead_nodes_go():
    graph = refimpl.parse(
        "graph(%x: f32[2]) { %0 = exp(%x) %1 = exp(%x) %2 = log(%x) %3 = add(%0, %1) return %3 }"
    )
    assert ops_of(refimpl.constant_fold(graph)) == ["exp", "add"]
    assert len(graph.nodes) == 4


def test_freezing_copies_its_arrays_and_fixes_their_sizes():
    w = np.ones((3, 2))
    graph = refimpl.trace(
        lambda x, w: x @ w, TensorType("f8", ["b", "k"]), TensorType("f8", ["k", "n"])
    )
    frozen = refimpl.freeze(graph, w=w)
    w[:] = 0
    assert str(frozen.inputs[0].type) == "f64[b, 3]"
    assert_same_bits(refimpl.run(frozen, np.ones((1, 3))), np.full((1, 2), 3.0))
    with pytest.raises(refimpl.InputError, match="no input named 'v'"):
        refimpl.freeze(graph, v=w)


def test_a_frozen_size_that_is_an_expression_is_checked():
    graph = refimpl.parse("graph(%x: i8[n], %w: i8[2*n]) { %0 = neg(%w) return %0 }")
    frozen = refimpl.freeze(graph, w=[1, 2])
    assert refimpl.run(frozen, [0]).tolist() == [-1, -2]
    with pytest.raises(refimpl.InputError, match="another size"):
        refimpl.run(frozen, [0, 0])


def test_no_pass_recurses_over_the_length_of_a_graph():
    def chain(x):
        for _ in range(3000):
            x = (x + 1)[::-1]
        return x

    assert_same_bits(
        refimpl.run(refimpl.parse(str(folded(chain, np.zeros(2)))), np.zeros(2)), np.full(2, 3000.0)
    )


def test_an_incomplete_op_record_is_refused():
    with pytest.raises(TypeError, match="lacks infer, accuracy"):

        class Incomplete(Primitive):
            """No rules."""

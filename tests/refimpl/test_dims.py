"""Symbolic sizes and indices against Python's own integers."""

import itertools
import operator
import random

import hypothesis.strategies as st
from hypothesis import given, settings

from fastpath.plan.indices import is_affine, simplify
from refimpl.ir import dims
from refimpl.ir.dims import Symbol, substitute
from refimpl.loops.indices import flatten_index, loops_over, unflatten_index

M, N = Symbol("m"), Symbol("n")
ON_INTEGERS = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    dims.floor_divide: lambda a, b: a // b if b else 0,
    dims.modulo: lambda a, b: a % b if b else 0,
    dims.minimum: min,
    dims.maximum: max,
}


def expressions(leaves):
    functions = st.sampled_from(list(ON_INTEGERS))
    return st.recursive(
        st.sampled_from(leaves), lambda it: st.tuples(functions, it, it), max_leaves=7
    )


def evaluate(tree, values, functions):
    if not isinstance(tree, tuple):
        return values.get(tree, tree)
    function, left, right = tree
    return functions.get(function, function)(
        *(evaluate(it, values, functions) for it in (left, right))
    )


@settings(max_examples=500)
@given(expressions([M, N, -2, -1, 1, 2, 3, 4]))
def test_canonical_forms_and_proofs_hold_for_all_sizes(tree):
    dim = evaluate(tree, {M: M.expr, N: N.expr}, {})
    for m, n in itertools.product(range(1, 7), repeat=2):
        value = evaluate(tree, {M: m, N: n}, ON_INTEGERS)
        assert substitute(dim, {M: m, N: n}) == value
        assert value >= 0 or not dims.never_negative(dim)


def test_chains_of_strides_become_one_division():
    for seed in range(300):
        draw = random.Random(seed).randint
        layers = [(draw(-5, 5), draw(1, 6)) for _ in range(draw(1, 6))]
        scale = draw(1, 4)

        def through_layers(size, layers=layers):
            for offset, stride in layers:
                size = (size + offset) // stride
            return size

        dim = through_layers(scale * N.expr)
        assert sum(isinstance(atom, dims.Apply) for atom in dims.atoms(dim)) <= 1
        for n in [*range(40), *(draw(0, 10**6) for _ in range(40))]:
            assert substitute(dim, {N: n}) == through_layers(scale * n)


def test_nested_divisions_by_sizes_that_may_be_zero():
    divisors = [1, 2, 4, 6, -2, M.expr, 2 * M.expr, 2 * M.expr + 2, M.expr - 2]
    for first, offset, second in itertools.product(divisors, [-3, 0, 1, 4], divisors):
        dim = ((2 * N.expr + 1) // first + offset) // second
        for m, n in itertools.product(range(4), range(1, 9)):
            a, b = (substitute(divisor, {M: m}) for divisor in (first, second))
            inner = (2 * n + 1) // a if a else 0
            assert substitute(dim, {M: m, N: n}) == ((inner + offset) // b if b else 0)


def test_equal_quotients_have_one_form():
    n = N.expr
    assert (((n + 1) // 2 + 1) // 2 + 1) // 2 == (n + 7) // 8
    assert (2 * n + 1) // 4 == (3 * n) // 6 == n // 2


SHAPES = st.permutations([2, 3, 4, N.expr, N.expr + 1]).flatmap(
    lambda it: st.integers(0, 5).map(lambda cut: (dims.product(it[:cut]), *it[cut:]))
)


@given(SHAPES, SHAPES, st.randoms(use_true_random=False))
def test_simplified_indices_reach_the_same_elements(outer, inner, rng):
    index, variables = loops_over(outer)
    order = rng.sample(range(len(inner)), len(inner))
    reshaped = unflatten_index(flatten_index(index, outer), inner)
    position = flatten_index(tuple(reshaped[it] for it in order), tuple(inner[it] for it in order))
    assert is_affine(simplify(flatten_index(reshaped, inner))) or not all(
        isinstance(it, int) for it in inner
    )
    for n in 1, 3:
        for _ in range(20):
            steps = {it: rng.randrange(substitute(it.extent, {N: n})) for it in variables}
            assert substitute(simplify(position), {**steps, N: n}) == substitute(
                position, {**steps, N: n}
            )

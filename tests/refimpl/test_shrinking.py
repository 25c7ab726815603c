"""Planted faults in large graphs must come back as a few nodes, short axes and plain numbers."""

import numpy as np
import pytest

import refimpl
from refimpl.errors import GraphError
from refimpl.ir.dims import product
from refimpl.ir.trees import flatten
from refimpl.ir.types import FLOAT32
from refimpl.ops.sources import Constant
from refimpl.oracle.shrinking import shrink
from tests import faulty_backends
from tests.random_graphs import _Generator, at_least_one

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def large_case(seed, nodes=200):
    generator = _Generator(seed)
    pool, choice = generator.pool, generator.random.choice
    pool += [generator.new_input(FLOAT32, shape) for shape in ([7, 12], generator.shape())]
    steps = [getattr(generator, name) for name in dir(generator) if name.startswith("step_")]
    steps += [generator.step_pointwise] * 4 + [lambda x: x * generator.partner(x) + x] * 2
    while len(generator.builder.nodes) < nodes:
        try:
            result = choice(steps)(choice(pool[-3:] * 4 + pool))
        except GraphError:
            continue
        if generator.at(product(map(at_least_one, result.shape))) <= 2000:
            pool.append(result)
    read = {value for node in generator.builder.nodes for value in node.inputs}
    outputs = [it.value for it in pool if it.value not in read]
    return generator.builder.finish(outputs), generator.arrays


def case_that_shows(backend, seed):
    """A large case whose results `backend` changes. The oracle has no say in the choice."""
    cases = map(large_case, range(seed, seed + 20_000, 1000))
    return next(case for case in cases if Differs(backend)(*case))


class Differs:
    def __init__(self, backend):
        self.backend, self.calls = backend, 0

    def __call__(self, graph, arrays):
        self.calls += 1
        found, expected = (
            flatten(run(graph)(*map(np.array, arrays)))[0]
            for run in (self.backend, refimpl.Interpreter)
        )
        return not all(
            ((a == b) | (a != a) & (b != b)).all() for a, b in zip(found, expected, strict=True)
        )


def names(graph):
    return [node.op.name for node in graph.walk()]


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 100), marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("fault", "culprits", "elements"),
    [
        ("swaps_a_subtraction", ["sub"], 1),
        ("misfuses_mul_into_add", ["mul", "add"], 1),
        ("drops_an_odd_tail", ["reduce"], 3),
    ],
)
def test_a_fault_among_200_nodes(fault, culprits, elements, seeds):
    backend, counts = getattr(faulty_backends, fault), []
    for seed in seeds:
        graph, arrays = case_that_shows(backend, seed)
        fails = Differs(backend)
        small, inputs = shrink(graph, arrays, fails)
        counts.append(fails.calls)
        assert fails(small, inputs)
        assert names(small) == culprits, seed
        assert max(x.size for x in inputs) == elements, seed
    assert np.median(counts) <= 50


def shrunk(function, *arrays, fails):
    graph = refimpl.trace(function, *arrays)
    assert fails(graph, arrays)
    return shrink(graph, arrays, fails)


X = np.random.default_rng(0).standard_normal((6, 10), np.float32)


def test_sizes_in_attributes_shrink_too():
    def function(x, y):
        joined = np.concatenate([x[:, ::-1], x[:, 2:] * 2], axis=1).reshape(12, 9).T
        return np.pad(joined + y, 1)[3:8].sum(0)

    def keeps_every_op(graph, arrays):
        return names(graph) == wanted

    y = np.ones(12, np.float32)
    wanted = names(refimpl.trace(function, X, y))
    _, arrays = shrunk(function, X, y, fails=keeps_every_op)
    assert [it.size for it in arrays] == [1, 1]


def test_a_size_that_must_be_large_stops_at_its_threshold():
    def fails(graph, arrays):
        return "matmul" in names(graph) and arrays[0].shape[1] >= 37

    square = np.ones((100, 100), np.float32)
    _, arrays = shrunk(lambda a, b: a @ b, square, square, fails=fails)
    assert [it.shape for it in arrays] == [(1, 37), (37, 1)]


def test_only_the_value_that_matters_stays():
    x = X.copy()
    x[4, 7] = np.nan
    fails = Differs(faulty_backends.loses_nan)
    graph, arrays = shrunk(lambda x, y: np.tanh(np.maximum(x * 3, y)), x, X, fails=fails)
    assert names(graph) == ["max"]
    np.testing.assert_array_equal(arrays, [[[np.nan]], [[0]]])


def three_times(step, x):
    start = np.int64(0), x
    return refimpl.while_loop(lambda it: it[0] < 3, lambda it: (it[0] + 1, step(it[1])), start)


def test_composites_and_regions_open():
    def function(x):
        return three_times(lambda x: x * 2 + x.mean(0), x)

    graph, _ = shrunk(function, X[:5], fails=Differs(faulty_backends.drops_an_odd_tail))
    assert names(graph) == ["reduce"]


def test_a_loop_that_matters_stays_and_ends():
    def function(x):
        return three_times(lambda x: np.sin(np.exp(x)) - x, np.cos(x))

    def fails(graph, arrays):
        refimpl.run(graph, *arrays)
        return {"while", "sin"} <= set(names(graph))

    graph, _ = shrunk(function, X, fails=fails)
    assert not {"exp", "cos", "sub"} & set(names(graph))


def test_a_fault_that_needs_a_constant_gets_one():
    def fails(graph, arrays):
        stored = {node.outputs[0] for node in graph.nodes if isinstance(node.op, Constant)}
        depends = set(graph.inputs)
        for node in graph.nodes:
            depends |= set(node.outputs) if depends & set(node.inputs) else set()
        return stored and any(
            it.op.name == "exp" and it.inputs[0] not in depends for it in graph.nodes
        )

    def function(x):
        return np.exp(np.tanh(x.__array_namespace__().asarray(X) * 2).T[1:]).sum() + x

    graph, arrays = shrunk(function, X, fails=fails)
    assert (names(graph), arrays) == (["constant", "exp"], [])


def test_a_symbolic_size_and_a_write_stay_if_they_matter():
    def function(x, y):
        x += np.exp(y).sum(0)
        return x * 2

    def fails(graph, arrays):
        return bool(graph.updates and graph.symbols and "reduce" in names(graph))

    graph = refimpl.trace(function, X[0], refimpl.TensorType("float32", ("rows", 10)))
    small, arrays = shrink(graph, [X[0], X], fails)
    assert fails(small, arrays) and "exp" not in names(small)
    assert max(it.size for it in arrays) == 1


def test_the_attempts_are_a_limit_and_the_arrays_are_untouched():
    graph, arrays = large_case(0)
    before, fails = [it.tobytes() for it in arrays], Differs(faulty_backends.swaps_a_subtraction)
    small, _ = shrink(graph, arrays, fails, attempts=4)
    assert fails.calls == 4 and len(small.nodes) < len(graph.nodes)
    assert before == [it.tobytes() for it in arrays]
    assert shrink(graph, arrays, lambda *_: False, attempts=20)[0] is graph

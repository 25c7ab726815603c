"""What is fused, counted in launches. That the results are right is tested elsewhere."""

from functools import partial

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath.compiler import generate_all
from fastpath.cpu.target import host
from fastpath.plan.planning import Plan
from refimpl import TensorType
from tests.benchmarks.workloads import WORKLOADS
from tests.contract import assert_same_bits

ROWS = TensorType("float32", ("batch", "length", 64))


@pytest.mark.parametrize(
    ("name", "launches"),
    [
        ("adam_step", 1),
        ("softmax", 1),
        ("layer_norm", 1),
        ("distances", 1),
        ("stencil", 1),
        ("mlp", 2),
        ("attention", 1),
    ],
)
def test_launch_counts(name, launches):
    function, arrays = WORKLOADS[name]
    assert len(Plan(refimpl.trace(partial(function, np), *arrays)).launches) == launches


def test_an_expensive_value_is_not_recomputed_for_each_repeat():
    plan = Plan(refimpl.trace(lambda x, y: x * np.exp(y), ROWS, np.ones(64, "f4")))
    assert [str(launch.kernel).count("ops.exp(") for launch in plan.launches] == [1, 0]


def test_views_leave_no_division_and_no_needless_loop():
    def function(x):
        heads = x.reshape(*x.shape[:2], 4, 16).swapaxes(1, 2) + 1
        return heads.swapaxes(1, 2).reshape(-1) * 2

    (launch,) = Plan(refimpl.trace(function, ROWS)).launches
    assert len(launch.kernel.variables) == 1
    assert "//" not in str(launch.kernel) and "%" not in str(launch.kernel)


def test_equal_layers_share_their_code_and_their_memory():
    def layers(x):
        for seed in range(6):
            x = np.tanh(x @ np.random.default_rng(seed).random((64, 64), np.float32))
        return x

    graph = refimpl.trace(layers, ROWS)
    plan = Plan(graph)
    assert len({source.text for source in generate_all(plan, host())}) == 1
    assert (
        fastpath.compile(graph, threads=1).arena_bytes(batch=10, length=100) < 2.1 * 1000 * 64 * 4
    )


def test_a_long_chain_is_cut_into_kernels():
    def chain(x):
        for _ in range(1500):
            x = x * 3 + 1
        return x

    assert_same_bits(fastpath.jit(chain)(np.arange(5)), chain(np.arange(5)))


def test_a_constant_of_one_element_is_a_literal_and_not_a_buffer():
    (launch,) = Plan(refimpl.trace(lambda x: x * np.float32([2.5]), ROWS)).launches
    assert len(launch.kernel.buffers) == 2 and "2.5" in str(launch.kernel)


def test_a_long_chain_of_reshaped_transposes_is_cut_before_its_index_explodes():
    def shuffled(x):
        for _ in range(20):
            x = x.T.reshape(64, 40)[::-1]
        return x

    x = np.arange(64 * 40.0).reshape(64, 40)
    program = fastpath.compile(refimpl.trace(shuffled, x))
    np.testing.assert_array_equal(program(x), shuffled(x))


def test_a_selection_has_no_check_of_the_indices_that_it_made():
    graph = refimpl.trace(lambda x: x[x > 0], np.ones(9))
    assert [node.op.name for node in graph.nodes if node.regions] == []

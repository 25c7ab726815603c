"""What `jit` makes of Python's loops: its answers, its errors, its kernels and its compiles."""

import copy
import math

import numpy as np
import pytest

import fastpath
import refimpl
from fastpath.plan.planning import Plan
from refimpl.loops.steps import Guard, RegionLaunch, Swap
from tests.benchmarks.programs import catalogue
from tests.contract import assert_same_bits
from tests.python_loops import LOOPS, X

LONG = np.resize(X, 3000)
#: These call a library for a part of their work.
PARTLY_IN_PYTHON = {"explained_variance", "option_price", "sharpen", "monte_carlo"}
#: Plain Python takes long over most of the scientific programs.
SAMPLE = {"solve_with_pivoting", "knapsack", "radix2_fft", "frame_checksums", "adi_heat"}


@pytest.mark.parametrize("function", LOOPS.values(), ids=LOOPS)
def test_a_loop_is_compiled_whole_for_any_length(function):
    jitted = fastpath.jit(function, strict=True, threads=2)
    for size in 21, 300, 77, 9:
        found, expected = jitted(LONG[:size]), function(LONG[:size])
        assert type(found) is type(expected)
        assert_same_bits(found, expected)
    assert len(fastpath.explain(jitted).compiled) == 2


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (group != "everyday" and name not in SAMPLE))
        for group, names in catalogue.GROUPS.items()
        for name in names
    ],
)
def test_the_benchmark_programs(name):
    function, arguments = catalogue.example(name)
    jitted = fastpath.jit(function, strict=name not in PARTLY_IN_PYTHON, threads=2)
    found = catalogue.outcome(jitted, arguments)
    assert catalogue.agree(found, catalogue.outcome(function, arguments))


def plan_of(name, x=LONG):
    return Plan(refimpl.trace(LOOPS[name], x))


def code_of(function, *arrays):
    return fastpath.compile(refimpl.trace(function, *arrays)).code


def test_a_scalar_nest_is_one_kernel_with_no_checks_inside():
    (nest,) = (step for step in plan_of("triangle").steps if isinstance(step, RegionLaunch))
    assert not any(isinstance(step, Guard) for step in nest.steps)


def test_only_independent_steps_are_shared_and_vectorised():
    def kernel(name):
        return code_of(LOOPS[name], LONG).split("do not overlap")[1].split("# launch")[0]

    assert "parallel_range" in kernel("triangle") and "vector_range" in kernel("triangle")
    for name in "recurrence", "counts_by_data":
        assert "parallel_range" not in kernel(name) and "vector_range" not in kernel(name)


def test_large_buffers_are_swapped():
    steps = plan_of("buffers_that_swap", np.zeros(100_000)).steps
    assert any(isinstance(step, Swap) for step in steps)


def heat(u, steps):
    for _ in range(steps):
        u = u + 0.25 * (np.roll(u, 1) - 2 * u + np.roll(u, -1))
    return u


def test_more_steps_take_no_more_code_and_no_more_memory():
    few, many = (refimpl.trace(lambda u, n=n: heat(u, n), LONG) for n in (100, 1000))
    assert len(list(few.walk())) == len(list(many.walk()))
    assert fastpath.compile(few).arena_bytes() == fastpath.compile(many).arena_bytes()


def scatter_down(x, places):
    for i in range(len(places)):
        x[places[i]] += 1


def past_the_end(x, places):
    for i in range(len(places)):
        x[i + 1] = x[i] + 1


def raises_its_own(x, places):
    for i in range(len(x)):
        x[i] = 0
        if places[i] > 50:
            raise KeyError(f"place {i}")


def divides(x, places):
    for i in range(len(x)):
        x[i] = 7 // int(places[i])


def takes_a_root(x, places):
    for i in range(len(x)):
        x[i] = math.sqrt(x[i])


@pytest.mark.parametrize(
    "function", [scatter_down, past_the_end, raises_its_own, divides, takes_a_root]
)
def test_an_error_is_pythons_and_so_is_what_was_written_before_it(function):
    arguments = X.copy(), np.array([*range(1, 15), 0, 99, *range(5)])
    ours = copy.deepcopy(arguments)
    with pytest.raises(Exception) as expected:
        function(*arguments)
    with pytest.raises(expected.type) as found:
        fastpath.jit(function)(*ours)
    assert str(found.value) == str(expected.value)
    assert_same_bits(ours, arguments)


def test_an_assert_compiles_though_pytest_has_rewritten_it():
    def total(x):
        result = 0.0
        for value in x:
            assert value < 10, "too large"
            result += value
        return result

    jitted = fastpath.jit(total, strict=True)
    assert jitted(LONG) == total(LONG)
    with pytest.raises(AssertionError, match="too large"):
        jitted(LONG + 1)


@pytest.mark.parametrize("step", [lambda u: u * 0.5, lambda u: u.T + 1, np.ascontiguousarray])
def test_a_result_has_numpys_layout_after_a_loop(step):
    def iterate(u, steps):
        for _ in range(steps):
            u = step(u) + 1
        return u

    jitted = fastpath.jit(iterate)
    for steps in 11, 12, 0:
        u = np.asfortranarray(LONG[:16].reshape(4, 4))
        assert jitted(u, steps).strides == iterate(u, steps).strides


def test_a_graph_raises_for_a_bad_index():
    places = np.full(21, 30)
    with pytest.raises(IndexError):
        fastpath.compile(refimpl.trace(scatter_down, X, places))(X.copy(), places)


def test_a_python_int_that_outgrows_64_bits():
    def product(x):
        total = 1
        for value in x:
            total *= int(value) ^ 16
        return total

    assert fastpath.jit(product)(X) == product(X) and abs(product(X)) > 2**64


def test_a_list_gets_more_room_when_it_needs_it():
    def countdown(x):
        found, n = [], int(x[0])
        while n:
            found.append(n := n - 1)
        return found

    jitted = fastpath.jit(countdown, strict=True)
    for start in 5, 200_000, 0:
        assert jitted(np.array([start])) == countdown([start])


def test_generating_with_a_key_value_cache_compiles_at_most_twice():
    random = np.random.default_rng(0)
    embedding, layers = random.normal(size=(50, 16)), random.normal(size=(2, 4, 16, 16)) / 4

    def step(token, position, cache):
        x = embedding[token]
        for (query, key, value, out), (keys, values) in zip(layers, cache, strict=True):
            keys[position], values[position] = x @ key, x @ value
            scores = keys[: position + 1] @ (x @ query) / math.sqrt(len(x))
            weights = np.exp(scores - scores.max())
            x = x + np.tanh(weights / weights.sum() @ values[: position + 1] @ out)
        return embedding @ x

    def generate(step):
        cache, tokens = [np.zeros((2, 200, 16)) for _ in layers], [1]
        for position in range(200):
            tokens.append(int(step(tokens[-1], position, cache).argmin()))
        return tokens

    jitted = fastpath.jit(step, strict=True)
    assert generate(jitted) == generate(step)
    assert len(fastpath.explain(jitted).compiled) <= 2


def test_a_cache_is_written_in_place_though_its_slice_has_a_bound_size(compiled):
    def attend(cache, row, position):
        cache[position] = row
        return cache[: position + 1] @ row

    fastpath.jit(attend)(np.zeros((64, 21)), X, 3)
    assert Plan(compiled[-1]).in_place


def test_a_slices_step_may_be_a_counter():
    def sieve(flags):
        for i in range(2, len(flags)):
            if flags[i]:
                flags[i * i :: i] = 0
                flags[1 : -i : i + 40] += 2
        return np.flatnonzero(flags)

    jitted = fastpath.jit(sieve, strict=True)
    for size in 30, 101, 500:
        assert_same_bits(jitted(np.ones(size, int)), sieve(np.ones(size, int)))
    assert len(fastpath.explain(jitted).compiled) == 2


def test_an_array_of_a_list_of_both_kinds_of_floats():
    def times(x):
        now, seen = 0.0, [0.0]
        for value in x:
            now += value if value > 0 else 0.5
            seen.append(now)
        return np.array(seen)

    assert_same_bits(fastpath.jit(times, strict=True)(X), times(X))


def windows(x):
    kept = []
    for i in range(20):
        kept.append(x[i : i + 2])
    return kept, x


def one_array_again_and_again(x):
    kept, y = [], x + 1
    for value in x:
        y = y + 1 if value > 0 else y
        kept.append(y)
    return kept, x


def with_its_last(x):
    kept, y = [], x + 1
    for _ in x:
        kept.append(y := y + 1)
    return kept, y


def with_its_first(x):
    kept, y = [x], x
    for _ in x:
        kept.append(y := y + 1)
    return kept, x


@pytest.mark.parametrize(
    "function", [windows, one_array_again_and_again, with_its_last, with_its_first]
)
def test_the_arrays_of_a_returned_list_share_what_pythons_do(function):
    def sharing(run):
        kept, other = run(X.copy())
        arrays = [*kept, other]
        return [[np.shares_memory(a, b) for a in arrays] for b in arrays], np.array(kept).tolist()

    assert sharing(fastpath.jit(function, strict=function is with_its_first)) == sharing(function)


def test_a_rolling_median():
    def smooth(x):
        out = np.zeros(len(x))
        for i in range(len(x)):
            out[i] = np.median(x[max(0, i - 2) : i + 1])
        return out

    assert_same_bits(fastpath.jit(smooth, strict=True)(X), smooth(X))

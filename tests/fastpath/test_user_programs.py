"""Idioms of everyday numerical code. Each must give under `jit` what it gives in plain Python."""

import numba
import numpy as np
import pytest

import fastpath
import refimpl
from tests.contract import assert_same_bits

X = np.random.default_rng(0).random(40)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert_same_bits(np.asarray(found), np.asarray(expected))


def agrees(function, strict=True):
    """At several sizes. If it is strict, one compile after the first serves them all."""
    jitted = fastpath.jit(function, strict=strict)
    for size in 12, 40, 23:
        ours, theirs = X[:size].copy(), X[:size].copy()
        assert_same((jitted(ours), ours), (function(theirs), theirs))
    assert not strict or len(fastpath.explain(jitted).compiled) <= 2


@pytest.mark.parametrize("flag", [False, True])
def test_an_append_that_a_flag_skips_adds_no_item(flag):
    def either(x):
        items = []
        for value in x:
            if flag:
                items.append(value * value)
            else:
                items.append(value)
        return np.array(items)

    def optional(x):
        history = [x[0]]
        for value in x:
            if flag:
                history.append(value)
        return history

    agrees(either)
    agrees(optional)


def test_a_for_sees_its_list_change_length():
    def growing(x):
        queue, total = [2 * value for value in x], 0.0
        for position, value in enumerate(queue):
            total += position * value
            if value > 0.5:
                queue.append(value / 2)
        return total

    def shrinking(x):
        stack, total = [2 * value for value in x], 0.0
        for value in stack:
            total += value * stack.pop()
        return total

    def steady(x):
        doubled, total = [2 * value for value in x], 0.0
        for value, other in zip(doubled, x, strict=True):
            total += value * other
        return total

    agrees(steady)
    agrees(growing, strict=False)
    agrees(shrinking, strict=False)


def test_a_list_sees_later_writes_to_an_array_that_it_holds():
    def without_a_copy(x):
        history, state = [], x[:3].copy()
        for value in x:
            state += value
            history.append(state)
        return np.array(history)

    def with_a_copy(x):
        history, state = [], x[:3].copy()
        for value in x:
            state += value
            history.append(state.copy())
        return np.array(history)

    agrees(without_a_copy, strict=False)
    agrees(with_a_copy)


def test_a_list_of_traced_indices_swaps_rows():
    def pivot(x):
        a = np.outer(x, x[:3])
        for k in range(len(a)):
            p = k + np.argmax(a[k:, 0])
            if p != k:
                a[[k, p]] = a[[p, k]]
            a[k, [0, k % 3]] += 1
        return a

    agrees(pivot)


def test_any_and_all_of_a_generator_stop_at_the_first_answer():
    def search(x):
        is_sorted = all(x[i] <= x[i + 1] for i in range(len(x)))  # the last step would raise
        return is_sorted, any(v > 0.95 for v in x), all(v < 0.9 for v in x if v < 0.5)

    agrees(search)


def test_a_comprehension_filters_by_data():
    def filters(x):
        large = [v * i for i, v in enumerate(x) if v > 0.5 if i % 2]
        return large, sum(1 for v in x if v > 0.5), max(v for v in x if v < 0.5)

    agrees(filters)


class DisjointSets:
    def __init__(self, n):
        self.parent, self.count = np.arange(n), n

    def find(self, x):
        while self.parent[x] != x:
            x = self.parent[x]
        return x

    def union(self, a, b):
        a, b = self.find(a), self.find(b)
        if a != b:
            self.parent[a] = b
            self.count -= 1


def test_an_array_that_an_object_makes_can_be_indexed_by_data():
    def components(n, edges):
        sets = DisjointSets(n)
        for a, b in edges:
            sets.union(a, b)
        return sets.count, sets.parent

    edges = (X * 20).astype(int).reshape(-1, 2)[:12]
    assert_same(fastpath.jit(components, strict=True)(20, edges), components(20, edges))


def test_a_list_holds_tuples_of_numbers():
    def quicksort(x):
        pending = [(0, len(x) - 1)]
        while pending:
            low, high = pending.pop()
            if low >= high:
                continue
            i = low
            for j in range(low, high):
                if x[j] < x[high]:
                    x[i], x[j] = x[j], x[i]
                    i += 1
            x[i], x[high] = x[high], x[i]
            pending.append((low, i - 1))
            pending.append((i + 1, high))

    def close_pairs(x):
        pairs = []
        for i in range(len(x)):
            for j in range(i):
                if abs(x[i] - x[j]) < 0.2:
                    pairs.append((i, np.int64(j)))
        return pairs, pairs[1:], pairs[-1], np.array(pairs)

    def mixed(x):
        return [(i, 2 * value) for i, value in enumerate(x)]

    agrees(lambda x: quicksort(x) or 0)
    agrees(close_pairs)
    agrees(mixed, strict=False)


def test_a_step_may_read_a_list_before_it_appends():
    def monotonic_stack(x):
        kept = []
        for i in range(len(x)):
            while kept and x[kept[-1]] < x[i]:
                kept.pop()
            kept.append(i)
        return kept

    agrees(monotonic_stack)


def test_a_list_serves_as_a_queue():
    def breadth_first(x):
        depth, queue = np.full(len(x), -1), [0]
        depth[0] = 0
        while queue:
            u = queue.pop(0)
            for v in range(len(x)):
                if depth[v] < 0 and abs(x[u] - x[v]) < 0.3:
                    depth[v] = depth[u] + 1
                    queue.append(v)
        return depth

    agrees(breadth_first)


def test_ndenumerate_is_a_loop():
    def moments(x):
        table, total = np.outer(x, x[:3]).T, 0.0
        for (i, j), value in np.ndenumerate(table):
            total += value * (i - j)
            table[i, j - 1] = total
        return total, table

    agrees(moments)


def test_a_refusal_gives_the_first_cause():
    def mixed_items(x):
        items = []
        for i, value in enumerate(x):
            if value > 0.5:
                items.append(i)
                items.append(value)
        return items

    with pytest.raises(refimpl.TraceError, match="not all of one type"):
        fastpath.jit(mixed_items, strict=True)(X)


@pytest.mark.lengthy
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_small_complex_systems_are_solved_in_a_loop(dtype):
    def resolvents(points, matrix, right):
        total = np.zeros_like(matrix)
        for z in points:
            shifted = z * np.eye(3, dtype=dtype) - matrix
            total += np.linalg.inv(shifted) + np.linalg.solve(shifted, right)
        return total

    matrix = (X[:9] + 1j * X[9:18]).reshape(3, 3).astype(dtype)
    arguments = (X[:12] + 4j).astype(dtype), matrix, matrix.real[0].copy()
    found, expected = fastpath.jit(resolvents, strict=True)(*arguments), resolvents(*arguments)
    assert found.dtype == expected.dtype
    # The matrices are well conditioned, and each of the 24 terms rounds a few times.
    assert abs(found - expected).max() < 50 * np.finfo(dtype).eps * abs(expected).max()


def test_an_item_of_a_list_sees_a_write_to_its_array():
    def after_the_loop(x):
        state = x[:3].copy()
        history = [state]
        for value in x:
            history.append(state * value)
        state += 1
        return history[0]

    def in_a_later_loop(x):
        state, total = x[:3].copy(), 0.0
        history = [state]
        for value in x:
            history.append(state * value)
        for value in x:
            total += history[0][0]
            state += value
        return total

    agrees(after_the_loop, strict=False)
    agrees(in_a_later_loop, strict=False)


@pytest.mark.parametrize("size", [1, 5])
def test_a_short_loop_appends_in_a_branch(size):
    def large(x):
        found = []
        for value in x:
            if value > 0.5:
                found.append(value)
        return found

    assert_same(fastpath.jit(large, strict=True)(X[:size]), large(X[:size]))


def test_numbas_ranges_are_pythons():
    def sums(x):
        table = np.zeros((len(x), 3))
        for i in numba.prange(1, len(x)):
            table[i] = table[i - 1] + x[i]
        for i, j in numba.pndindex(table.shape):
            table[i, j] *= j
        return table, list(numba.prange(2))

    agrees(sums)
    assert_same_bits(refimpl.run(refimpl.trace(sums, X), X)[0], sums(X)[0])


def test_a_loop_stays_whole_when_its_function_is_split(compiled):
    def noted(x, log):
        log.append(0)
        for i in numba.prange(len(x)):
            x[i] += i
        for (i,) in np.ndindex(x.shape):
            x[i] *= i
        for i, value in enumerate(x.flat):
            x[i - 1] = value
        return x

    assert_same_bits(fastpath.jit(noted)(X.copy(), []), noted(X.copy(), []))
    assert [node.op.name for graph in compiled for node in graph.nodes].count("while") == 3


def test_a_helper_that_numba_compiles_keeps_numbas_meaning():
    wraps = numba.njit(lambda n: n * 2**62)

    def function(x):
        return x + wraps(4)

    assert_same_bits(fastpath.jit(function)(X), X)
    for helper in wraps, numba.vectorize(lambda x: x):
        with pytest.raises(refimpl.TraceError, match="while it has Numba's decorator"):
            fastpath.jit(lambda x, helper: helper(x), strict=True)(X, helper)


def test_a_loop_over_flat_goes_by_rows_and_sees_writes_ahead():
    def running(x):
        table, total = np.outer(x, x[:3]).T, 0.0
        for position, value in enumerate(table.flat):
            total = total / 2 + value
            table[2, position % len(x)] += 1
        return total

    agrees(running)


@pytest.mark.parametrize("is_flat", [False, True])
def test_an_iterator_cannot_be_reversed(is_flat):
    def backwards(x):
        if is_flat:
            for value in reversed(x.flat):
                x[0] += value
        else:
            for position, value in reversed(enumerate(x)):
                x[position] += value

    with pytest.raises(TypeError, match="not reversible"):
        fastpath.jit(backwards)(X.copy())


def _written_in_a_loop(x):
    while x.max() > 1.1:
        x = np.sqrt(x)
    for i in range(len(x)):
        x[i] += i
    return x


def _written_once(x):
    if x.max() > 1.1:
        x = np.sqrt(x)
    x[0] = 0
    return x


@pytest.mark.parametrize("function", [_written_in_a_loop, _written_once])
def test_a_write_that_may_reach_an_argument_names_the_cure(function):
    with pytest.raises(refimpl.TraceError, match=r"`x = x\.copy\(\)`"):
        fastpath.jit(function, strict=True)(X + 1)
    agrees(function, strict=False)
    agrees(lambda x: function((x + 1).copy()))


def test_a_refusal_names_the_variable_or_the_use():
    def shrinks(x):
        prices = x
        while prices[0] > 0:
            prices = prices[1:] - 1
        return prices

    def gives_none(x):
        for value in x:
            if value > 0.9:
                return value
        return None

    for function, cause in [
        (shrinks, r"prices is f64\[39\] on one path, and f64\[\d+\]"),
        (gives_none, "what is returned is None"),
        (lambda x: {x[0]: 1}, "a key of a dict"),
    ]:
        with pytest.raises(refimpl.TraceError, match=cause):
            fastpath.jit(function, strict=True)(X)

"""Functions whose algorithm depends on sizes or on data, against NumPy, on each of their paths."""

import warnings

import numpy as np
import pytest

import fastpath
import refimpl
from refimpl import TensorType
from refimpl.ir.trees import flatten
from refimpl.ops.along_axes import NO_POSITION, Nonzero
from tests.contract import build
from tests.executors import EXECUTORS, tiny_gpu  # noqa: F401 (a fixture)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compiled(function, *dtypes):
    """A program for vectors of any lengths."""
    types = (TensorType(dtype, [f"n{at}"]) for at, dtype in enumerate(dtypes))
    return fastpath.compile(refimpl.trace(function, *types))


def assert_equal(found, expected):
    for one, other in zip(flatten(found)[0], flatten(expected)[0], strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def hard_keys(rng, dtype, length):
    """Keys that are uniform, clustered, repeated, in order, or at the ends of the dtype's range."""
    anything = rng.integers(0, 256, length * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    if np.dtype(dtype).kind == "f":
        ends = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1], dtype)
    else:
        ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    clusters = (2.0 ** rng.integers(0, 7, length) + rng.random(length)).astype(dtype)
    ordered = np.sort(anything)
    few = rng.choice(anything[:9], length) if length else anything
    return anything, rng.choice(ends, length), clusters, ordered, ordered[::-1], few


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "u8", "i1"])
def test_a_sort_is_stable(dtype, rng):
    program = compiled(np.argsort, dtype)
    for length in 0, 1, 7, 8, 9, 64, 65, 200, 3001, 40_000:
        for keys in hard_keys(rng, dtype, length):
            assert_equal(program(keys), np.argsort(keys, stable=True))


def test_a_sort_of_keys_that_each_pass_barely_separates(rng):
    keys = rng.permutation(np.repeat(2 ** np.arange(63), 30) + rng.integers(0, 30, 63 * 30))
    assert_equal(compiled(np.argsort, "i8")(keys), np.argsort(keys, stable=True))


@pytest.mark.parametrize("side", ["left", "right"])
def test_searches(side, rng):
    def search(table, values):
        return np.searchsorted(table, values, side)

    program, choices = compiled(search, "f8", "f8"), [*range(40), np.inf, -np.inf, np.nan]
    for length in 0, 1, 2, 3, 8, 100:
        table, values = np.sort(rng.choice(choices, length)), rng.choice(choices, 1 << 14)
        assert_equal(program(table, values), search(table, values))
    jitted = fastpath.jit(search, strict=True)
    for given in values, np.sort(values), np.sort(np.nan_to_num(values, nan=3)):
        assert_equal(jitted(table, given), search(table, given))


@pytest.mark.parametrize("dtype", ["i8", "i1", "u8", "f8"])
def test_isin(dtype, rng):
    program = compiled(np.isin, dtype, dtype)
    for length in 0, 1, 300:
        for keys in hard_keys(rng, dtype, length):
            elements = np.concatenate([keys[::2], *hard_keys(rng, dtype, 20)])
            assert_equal(program(elements, keys), (elements[:, None] == keys).any(1))


@pytest.mark.parametrize("dtype", ["i8", "i1", "f8"])
def test_unique(dtype, rng):
    def groups(x):
        return np.unique(x, return_index=True, return_inverse=True, return_counts=True)

    program = compiled(groups, dtype)
    for length in 0, 1, 2, 1500:
        for keys in hard_keys(rng, dtype, length):
            with np.errstate(invalid="ignore"):
                assert_equal(program(keys), groups(keys))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_group_sums(executor, rng):
    def sums(keys, values):
        groups, which = np.unique(keys, return_inverse=True)
        return groups, np.bincount(which, values), np.bincount(which)

    program = executor(refimpl.trace(sums, TensorType("i8", ["n"]), TensorType("f8", ["n"])))
    for scale in 1, 10**12:
        keys, values = rng.integers(-3, 4, 20) * scale, rng.random(20)
        assert_equal(program(keys, values), sums(keys, values))


def test_positions_in_a_mask(rng):
    program = compiled(lambda x: (np.flatnonzero(x > 0), x[x > 0]), "f4")
    for length in 0, 1, 7, 1024, 1025, 5003:
        for share in 0, 0.02, 0.5, 1:
            x = (share - rng.random(length)).astype("f4")
            assert_equal(program(x), (np.flatnonzero(x > 0), x[x > 0]))


@pytest.mark.parametrize("count", [0, 1, 700, 2500])
def test_nonzero_keeps_to_its_count(count, rng):
    mask = rng.random(3000) < 0.5
    expected = np.append(np.flatnonzero(mask), [NO_POSITION] * count)[:count].astype("i8")
    graph = build(lambda x: x.then(Nonzero(count)), mask)
    program = fastpath.compile(graph)
    assert ("set_bits" in program.code) == (count > 0)
    assert_equal([program(mask), refimpl.run(graph, mask)], [expected] * 2)


def test_a_long_count_of_a_mask_does_not_wrap():
    for length in 32 * 2**16 - 32, 32 * 2**16:
        assert fastpath.jit(np.count_nonzero, strict=True)(np.ones(length, bool)) == length


def test_integer_powers(rng):
    program, bases = compiled(np.power, "i8", "i8"), rng.integers(-3, 4, 100)
    for highest in 63, 64, 2**62:
        exponents = np.append(rng.integers(0, highest, 99), highest)
        assert_equal(program(bases, exponents), bases**exponents)


@pytest.mark.parametrize("ufunc", [np.bitwise_xor, np.fmax])
def test_a_reduction_as_a_tree(ufunc, rng):
    graph = refimpl.trace(ufunc.reduce, TensorType("i8", ["n", 2]))
    program = fastpath.compile(graph)
    for length in 1, 7, 8, 9, 64, 40_001:
        x = rng.integers(-1000, 1000, (length, 2))
        assert_equal([refimpl.run(graph, x), program(x)], [ufunc.reduce(x)] * 2)


@pytest.mark.parametrize("shape", [(64, 19), (600, 70), (70, 401)])
def test_a_matrix_times_its_transpose(shape, rng):
    def gram(x, bias):
        return np.triu(x.T @ x, -3) * bias + 1

    x, bias = rng.integers(-9, 9, shape).astype("f8"), np.arange(shape[1], dtype="f8")
    assert_equal(fastpath.jit(gram, threads=2, strict=True)(x, bias), gram(x, bias))
    product = fastpath.jit(lambda x: x.T @ x, threads=2, strict=True)(rng.random(shape))
    assert_equal(product, product.T)


def test_a_matrix_times_a_vector(rng):
    jitted = fastpath.jit(lambda a, x, y: a @ x + y, strict=True)
    for rows in 64, 33, 34, 2:
        a, x, y = (rng.integers(-9, 9, shape).astype("f8") for shape in [(rows, 75), 75, rows])
        assert_equal(jitted(a, x, y), a @ x + y)


@pytest.mark.parametrize("function", [np.sort, np.unique, lambda x: np.partition(x, 5)[5]])
def test_what_is_left_to_numpy_still_compiles_where_it_must(function, rng):
    x = rng.random(1 << 14)

    def in_a_loop(x):
        return refimpl.while_loop(lambda top: top < 0, lambda _: function(x).max(), -1.0)

    relaxed, looping = fastpath.jit(function), fastpath.jit(in_a_loop)
    assert_equal([relaxed(x), fastpath.jit(function, strict=True)(x)], [function(x)] * 2)
    assert looping(x) == function(x).max() and not fastpath.explain(looping).in_python
    assert "NumPy" in fastpath.explain(relaxed).in_python[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, places: np.delete(x, places),
        lambda x, places: np.insert(x, places, 7),
        lambda x, places: np.block([[x, x[:5]], [x[:5], x]]),
    ],
)
def test_large_edits_are_left_to_numpy_unless_strict(function, rng):
    x, places = rng.random(1 << 17), rng.integers(0, 1 << 17, 9)
    relaxed, strict = fastpath.jit(function), fastpath.jit(function, strict=True)
    assert_equal([relaxed(x, places), strict(x, places)], [function(x, places)] * 2)
    assert "NumPy" in fastpath.explain(relaxed).in_python[0]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_insertion_at_a_traced_position(executor, rng):
    def inserted(x, at):
        return np.insert(x, at, [[7], [8]], axis=0) * 2

    program = executor(refimpl.trace(inserted, TensorType("f8", ["n", 3]), TensorType("i8", [])))
    for rows, at in (0, 0), (4, 0), (4, 1), (4, 4), (4, -1), (4, -4):
        x = rng.random((rows, 3))
        assert_equal(program(x, np.array(at)), inserted(x, at))


def test_insertions_in_a_compiled_loop(rng):
    def insertion_sort(x):
        def step(ordered, new):
            return np.insert(ordered, (ordered < new).sum(), new)[:-1], new

        return refimpl.scan(step, np.full_like(x, np.inf), x)[0]

    x = rng.random(50)
    assert_equal(fastpath.jit(insertion_sort, strict=True)(x), np.sort(x))


@pytest.mark.parametrize("function", [np.argmax, np.argmin])
@pytest.mark.parametrize("length", [1 << 17, 131_101])
def test_the_first_extreme_of_a_long_array(function, length, rng):
    jitted = fastpath.jit(function, strict=True)
    for ties in [0], [5000, 5001, 90_000], [length - 1], [70_000, length - 1]:
        for value in np.nan, np.inf, -np.inf, -0.0:
            x = rng.choice([0.0, -0.0], length)
            x[ties] = value
            assert jitted(x) == function(x)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i2", "?"])
@pytest.mark.parametrize("width", [2, 3, 4])
def test_interleaved_loads_and_stores(dtype, width, rng):
    def mixed(x):
        return np.stack([x[:, at - 1] * x[:, at] for at in range(width)], 1)

    def with_positions(x):  # which tell the lanes apart
        return np.stack([x[:, 0] * np.arange(x.shape[0]), *(x[:, 1:].T * np.int64(1))], 1)

    for function in mixed, with_positions:
        program = fastpath.compile(refimpl.trace(function, TensorType(dtype, ["n", width])))
        for length in 0, 1, 3, 8, 33, 1001:
            x = rng.integers(-9, 9, (length, width)).astype(dtype)
            assert_equal(program(x), function(x))
        assert function is with_positions or "scatter(" not in program.code


@pytest.mark.parametrize("length", [1024, 1027])
def test_reductions_of_interleaved_loads(length, rng):
    def reduced(x):
        products = x[:, 0] * x[:, 1]
        return products.sum(), (x[:, 0] - x[:, 1]).argmax(), np.cumsum(x[:, 0] + x[:, 1])

    x = rng.integers(-99, 99, (length, 2))
    assert_equal(fastpath.jit(reduced, strict=True)(x), reduced(x))


def test_one_argument_is_copied_into_another(rng):
    def shift(a, b, c, d):
        a[:], b[:], d[:] = b, c, c
        return c.copy()

    ours = [rng.random(1000) for _ in range(4)]
    theirs = [array.copy() for array in ours]
    assert_equal([fastpath.jit(shift, strict=True)(*ours), ours], [shift(*theirs), theirs])


@pytest.mark.parametrize(("length", "is_left"), [(256, False), (375, True), (352, True)])
def test_many_transforms_of_an_awkward_length(length, is_left, rng):
    x = rng.random((200, length))
    relaxed, strict = fastpath.jit(np.fft.rfft), fastpath.jit(np.fft.rfft, strict=True)
    np.testing.assert_allclose([relaxed(x), strict(x)], [np.fft.rfft(x)] * 2, rtol=0, atol=1e-12)
    assert bool(fastpath.explain(relaxed).in_python) == is_left


@pytest.mark.parametrize("dtype", ["f8", "i2"])
def test_selection_by_a_sample(dtype, rng):
    def ranked(x, q):
        options = {"method": "lower"}
        return np.quantile(x, q, **options), np.nanquantile(x, q, **options), np.median(x)

    program = compiled(ranked, dtype, "f8")
    for length in 1, 2, 40, 20_000:
        misleading = (np.arange(length) % 37).astype(dtype)
        for keys in *hard_keys(rng, dtype, length), misleading, 36 - misleading:
            for q in [0.0], [0.5], [0.3, 0.4], [0.99], [1.0]:
                with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                    expected = ranked(keys, np.array(q))
                assert_equal(program(keys, np.array(q)), expected)


def test_a_few_quantiles_of_a_long_vector(rng):
    def quantiles(x):
        return np.percentile(x, [75, 1, 99], method="midpoint")

    x = rng.integers(0, 10**6, 30_000)
    assert_equal(fastpath.jit(quantiles, strict=True)(x), quantiles(x))

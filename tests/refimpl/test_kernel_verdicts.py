"""The oracle on kernels: many elements at once, 16-bit steps, tiles, and what a pass is worth."""

import json
import math
import re
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import refimpl
from refimpl import Contract, check
from refimpl.composites.convolution import Conv
from refimpl.composites.dense import Attention, Linear
from refimpl.composites.normalisation import LayerNorm
from refimpl.composites.pooling import MaxPool
from refimpl.fuzzing.generation import random_case
from refimpl.interpreter.arguments import bind_sizes
from refimpl.interpreter.evaluation import evaluate_graph
from refimpl.oracle import tiles
from refimpl.oracle.boxes import slices_of
from tests.benchmarks.oracle import kernels
from tests.benchmarks.oracle.workloads import graph_of, matmul, softmax
from tests.plain_numpy import PlainNumpy

BF16 = ml_dtypes.bfloat16
ROUNDS_ONCE = Contract(stepwise_rounding=False)


def normal(*shape, dtype=BF16, scale=1.0):
    return (np.random.default_rng(sum(shape)).standard_normal(shape) * scale).astype(dtype)


def wide(*arrays):
    return [array.astype(np.float32) for array in arrays]


def run(kernel, arrays, style, bug=""):
    dtype = arrays[0].dtype.type
    return kernel(kernels.Store(dtype), *wide(*arrays), style, bug).astype(dtype)


def attention(q, k, v):
    return q.then(Attention(), k, v, q.widened().scalar(q.shape[-1] ** -0.5))


def layer_norm(x, w, b):
    return x.then(LayerNorm(1), x.widened().scalar(kernels.EPSILON), w, b)


def linear(x, w, b):
    return x.then(Linear(), w, b)


def test_an_unmasked_tail_shows_only_in_the_whole_tensor():
    graph, arrays = graph_of(attention, normal(1, 64, 64), *normal(2, 1, 1000, 64))
    assert check(graph, run(kernels.attention, arrays, "flash"), *arrays)
    report = check(graph, run(kernels.attention, arrays, "flash", "tail unmasked"), *arrays)
    assert report.verdict == "suspect"
    assert report.reason.startswith("output0 is too small by 0.01")


@pytest.mark.parametrize(
    ("key", "place"),
    [
        (np.s_[5], "[5, 0:240]"),
        (np.s_[:, 7], "[0:256, 7]"),
        (np.s_[16:32, 48:64], "[16:32, 48:64]"),
    ],
)
def test_a_row_a_column_or_a_tile_that_is_off_is_named(key, place):
    graph, arrays = graph_of(linear, normal(256, 16), normal(240, 16), normal(240, scale=0.1))
    product = kernels.linear(None, *wide(*arrays), "tiled", "")
    product[key] *= 1.005
    report = check(graph, product.astype(BF16), *arrays, blame=False)
    assert report.failed and f"{place} is too large" in report.reason


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_errors_that_equal_values_share_are_no_pattern(dtype):
    def function(x, bias):
        return np.tanh(x * x) / 7 + bias

    few = np.random.default_rng(0).choice([0.3, 0.7, 1.1], (2000, 8))
    for x in few, few * 0 + 0.77, 3 + normal(2000, 8, dtype=float) / 99, normal(2000, 8):
        arrays = x.astype(dtype), normal(8, dtype=dtype, scale=1e-3)
        assert check(refimpl.trace(function, *arrays), function, *arrays, blame=False)


def test_one_wide_bound_does_not_hide_a_fault_in_the_rest():
    def function(x, y):
        return x / (y * 3 - 1)

    x, y = np.abs(normal(4000)), np.ones(4000, BF16)
    y[0] = 1 / 3  # so the first divisor may be zero
    graph, right = refimpl.trace(function, x, y), function(*wide(x, y))
    assert check(graph, right.astype(BF16), x, y).verdict == "undecided"
    assert check(graph, (right * 1.02).astype(BF16), x, y, blame=False).failed


@pytest.mark.parametrize("narrow", [np.float32, np.int8, ml_dtypes.float8_e4m3fn])
def test_a_quantised_product_is_decided(narrow):
    def product(x, w):
        step = np.abs(x).max(-1, keepdims=True) / x.dtype.type(127)
        q = x / step if narrow is ml_dtypes.float8_e4m3fn else np.rint(x / step)
        q = np.minimum(np.maximum(q, x.dtype.type(-127)), x.dtype.type(127)).astype(narrow)
        return (q.astype(np.float32) @ w * step.astype(np.float32)).astype(BF16)

    x, w = normal(16, 1024), normal(1024, 32, dtype=np.float32)
    graph, right = refimpl.trace(product, x, w), product(*wide(x, w))
    assert check(graph, right, x, w) and check(graph, product, x, w)
    assert check(graph, right * BF16(1.25), x, w, blame=False).failed


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float32, np.float64])
def test_a_pass_would_have_caught_what_it_says(dtype):
    graph, (x,) = graph_of(softmax, normal(32, 200, dtype=dtype))
    exact = np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(1, keepdims=True)
    report = check(graph, exact.astype(dtype), x)
    assert f"a relative fault of {report.power:.2g}" in str(report) and not report.weak_inputs
    for factor, fails in (2, True), (-2, True), (0.25, False):
        faulty = (exact * (1 + factor * report.power)).astype(dtype)
        assert check(graph, faulty, x, blame=False).failed == fails


def test_the_power_of_exact_results_and_of_zeros():
    x = np.arange(-9, 0)
    assert check(refimpl.trace(np.abs, x), np.abs, x).power == 0
    report = check(refimpl.trace(lambda x: np.maximum(x, 0), x / 7), x * 0.0, x / 7)
    assert (report.power, report.weak_inputs) == (math.inf, ("x",))
    assert json.loads(report.to_json())["power"] == "inf"
    assert check(refimpl.trace(np.abs, x), x, x).power is None


def test_inputs_that_are_too_weak_to_matter_are_named():
    random = np.random.default_rng(0)
    for draw, weak in (random.random, ("x0",)), (random.standard_normal, ()):
        graph, arrays = graph_of(
            attention, *(draw((1, it, 64)).astype(BF16) for it in (8, 999, 999))
        )
        report = check(graph, run(kernels.attention, arrays, "flash"), *arrays)
        assert report and report.weak_inputs[:1] == weak and "x2" not in report.weak_inputs
    graph, arrays = graph_of(layer_norm, normal(4, 64), np.ones(64, BF16), normal(64))
    assert "too weak to test  x1:" in str(check(graph, "reference", *arrays))


def test_nan_everywhere_is_no_evidence():
    x, nan = np.ones(4), np.full(4, np.nan)
    assert check(refimpl.trace(np.add, x, nan), np.subtract, x, nan).verdict == "undecided"
    assert check(refimpl.trace(np.add, x, nan), x, x, nan).verdict == "wrong"
    assert "every element of" in check(refimpl.trace(np.isnan, nan), np.isnan, nan).reason


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_steps_may_be_rounded_unless_the_contract_says_not(dtype):
    x, w, b = normal(16, 1000, dtype=dtype), *normal(2, 1000, dtype=dtype)
    graph, arrays = graph_of(layer_norm, x, w, b)
    unfused, fused = (run(kernels.layer_norm, arrays, it) for it in ("unfused", "Welford"))
    assert check(graph, unfused, *arrays) and check(graph, fused, *arrays, contract=ROUNDS_ONCE)
    assert "stepwise_rounding=True" in check(graph, unfused, *arrays, contract=ROUNDS_ONCE).cause
    for bug, contract in ("16-bit accumulator", None), ("divides by n - 1", ROUNDS_ONCE):
        faulty = run(kernels.layer_norm, arrays, "Welford", bug)
        assert check(graph, faulty, *arrays, contract=contract, blame=False).failed


def norm_that_rounds(step, x, epsilon=kernels.EPSILON):
    def kept(name, value):
        return (
            np.asarray(value)
            .astype(x.dtype if name in step.split() else np.float32)
            .astype(np.float32)
        )

    (y,) = wide(x)
    y = kept("centred", y - kept("mean", y.mean(1, keepdims=True)))
    variance = kept(
        "variance", kept("squares", y * y).sum(1, keepdims=True) * kept("share", 1 / y.shape[1])
    )
    return (y * kept("factor", 1 / np.sqrt(kept("sum", variance + epsilon)))).astype(x.dtype)


def plain_norm(x):
    return x.then(LayerNorm(1), x.widened().scalar(kernels.EPSILON))


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize("scale", [0.1, 1])
def test_a_kernel_that_rounds_once_gives_a_wrong_constant_away(dtype, scale):
    x = normal(64, 500, dtype=dtype, scale=scale)
    graph, _ = graph_of(plain_norm, x)
    assert check(graph, norm_that_rounds("", x), x)
    report = check(graph, norm_that_rounds("", x, 3e-5), x, blame=False)
    assert report.verdict == "suspect"
    if dtype == BF16 or scale == 1:  # or else a bound shows it
        assert float(re.search(r"1e-05 were ([^,]+)", report.reason)[1]) == pytest.approx(
            3e-5, 0.05
        )


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize("width", [1000, 20_000])
def test_the_bias_of_rounded_squares_is_no_wrong_constant(dtype, width):
    """The graph has no such step, since it squares only what it has centred."""
    x = (normal(16, width, dtype=np.float32) * np.geomspace(1, 9, 16)[:, None]).astype(dtype)
    (y,), (squares,) = wide(x), wide(x * x)
    mean = y.mean(1, keepdims=True)
    variance = squares.mean(1, keepdims=True) - mean * mean
    result = ((y - mean) / np.sqrt(variance + kernels.EPSILON)).astype(dtype)
    assert check(graph_of(plain_norm, x)[0], result, x, blame=False)


def over_squares(x, factor):
    return x / (x * x).sum(1, keepdims=True) * factor


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize(
    ("reference", "constant", "kernel"),
    [
        (lambda x: np.exp(x * 0.3), 0.3 / math.log(2), lambda x, c: np.exp2(x * c)),
        (lambda x: x * 0.3 / 1.7, 1.7 / 0.3, np.divide),
        (lambda x: x / (x * x).mean(1, keepdims=True) * 0.3003, 0.3003 * 200, over_squares),
        (lambda x: x * 127 / 255, 127 / 255, np.multiply),
        (lambda x: x * (math.pi / 180), math.pi / 180, np.multiply),
    ],
)
def test_a_constant_that_is_folded_and_then_rounded_is_not_wrong(
    dtype, reference, constant, kernel
):
    x = normal(32, 200, dtype=dtype)
    graph = refimpl.trace(lambda x: reference(x.astype(np.float32)).astype(dtype), x)
    assert check(graph, kernel(*wide(x, dtype(constant))).astype(dtype), x, blame=False)


@pytest.mark.parametrize("mean", [lambda x, n: x / n, lambda x, n: x * (1 / n)])
def test_a_count_that_is_off_by_one_is_wrong_though_rounding_would_move_it_more(mean):
    def normalised(x, count=900):
        y = x.astype(np.float32)
        return (y / np.sqrt(mean((y * y).sum(1, keepdims=True), count))).astype(BF16)

    x = normal(32, 900)
    report = check(refimpl.trace(normalised, x), normalised(x, 899), x, blame=False)
    assert report.verdict == "suspect" and "if the constant" in report.reason


def test_equal_elements_that_round_alike_show_no_wrong_constant():
    x = np.sign(normal(20, 200, dtype=np.float16)) * np.float16(0.7)

    def factor(y):
        return np.sqrt((y * y).mean(1, keepdims=True) + 1e-6)

    def reference(x):
        y = x.astype(np.float32)
        return (y / factor(y)).astype(np.float16)

    result = x * (1 / factor(*wide(x))).astype(np.float16)
    assert check(refimpl.trace(reference, x), result, x, blame=False)


def test_a_term_that_a_rounded_step_absorbs_is_no_wrong_constant():
    def function(x, w):
        return (w.astype(np.float32) / (np.abs(x.astype(np.float32)) + 1e-4)).astype(BF16)

    x, w = normal(2, 64, 200)
    x = np.abs(x) + BF16(0.5)
    graph = refimpl.trace(function, x, w)
    assert check(graph, w / (np.abs(x) + BF16(1e-4)), x, w, blame=False)


def test_branches_that_meet_do_not_blunt_what_follows():
    def times(x, w, count):
        for _ in range(count):
            x = (x @ w).astype(BF16)
        return x

    def function(x, w):
        x = times(x, w, 2)
        return times(np.where(x > 0, x, np.expm1(x)), w, 5)

    x, w = normal(8, 256), normal(256, 256, scale=1 / 16)
    right = function(x, w)
    assert check(function, right, x, w)
    right[3, 0] += BF16(0.5)
    assert check(function, right, x, w, blame=False).failed


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 3e-5), (BF16, 0.2)])
def test_the_noise_of_branches_that_meet_does_not_cancel(dtype, scale):
    """Where a run takes the other branch, its error is not that of `h`."""

    def negative_part(x, w, b):
        h = (x @ w).astype(dtype) - b
        return np.where(h > 0, h, dtype(0)) - h

    x, w = normal(64, 32, dtype=dtype), normal(32, 200, dtype=dtype)
    b = (np.matmul(*wide(x, w)) + normal(64, 200, dtype=float, scale=scale)).astype(dtype)
    graph = refimpl.trace(negative_part, x, w, b)
    assert check(graph, negative_part(x, w, b), x, w, b, blame=False)


def test_a_pole_that_only_a_wide_bound_reaches_leaves_a_right_run_decided():
    def function(x):
        return 1 / (1 + np.exp(x * x - x))

    x = np.linspace(-4, 4, 500).astype(BF16)
    graph, right = refimpl.trace(function, x), function(*wide(x))
    assert check(graph, right.astype(BF16), x)
    right[0] *= 9
    assert not check(graph, right.astype(BF16), x, blame=False)


def test_an_equal_formula_passes_unless_the_contract_forbids_reassociation():
    m, g = normal(2, 500, dtype=np.float32)
    graph, other = refimpl.trace(lambda m, g: m + 0.1 * (g - m), m, g), 0.9 * m + 0.1 * g
    assert check(graph, other, m, g)
    assert (
        "reassociation" in check(graph, other, m, g, contract=Contract(reassociation=False)).cause
    )
    assert check(graph, 0.900002 * m + 0.1 * g, m, g, blame=False).failed


def test_a_recurrence_may_be_scanned_by_doubling():
    def in_turn(a, b):
        states = [b[0]]
        for x, y in zip(list(a)[1:], list(b)[1:], strict=True):
            states.append(x * states[-1] + y)
        return np.stack(states)

    def by_doubling(a, b):
        for step in 1, 2, 4:
            b = np.concatenate([b[:step], a[step:] * b[:-step] + b[step:]])
            a = np.concatenate([a[:step], a[step:] * a[:-step]])
        return b

    a, b = np.tanh(normal(8, 500, dtype=np.float32)), normal(8, 500, dtype=np.float32, scale=2)
    assert check(in_turn, by_doubling, a, b)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize("spread", [0, 0.002, 0.01, 0.05])
def test_a_common_scale_that_one_rounded_step_explains_is_no_fault(dtype, spread):
    x = normal(16, 300, dtype=np.float32)
    x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    x = (0.11 * x * (1 + spread * normal(16, 1, dtype=np.float32))).astype(dtype)
    graph, _ = graph_of(plain_norm, x)
    for step in "mean", "centred", "squares", "share", "variance sum", "sum", "factor":
        assert check(graph, norm_that_rounds(step, x), x, blame=False), step


def test_what_ends_in_float32_may_not_be_rounded_on_the_way():
    def function(x):
        return np.exp(x.astype(np.float32)) * 3

    x = normal(99)
    coarse = np.exp(x).astype(np.float32) * 3
    assert check(refimpl.trace(function, x), coarse, x, blame=False).verdict == "wrong"


def test_partial_sums_in_16_bits_must_be_declared_and_a_16_bit_accumulator_is_still_caught():
    graph, arrays = graph_of(linear, normal(32, 2048), normal(24, 2048), normal(24))
    atomic = run(kernels.linear, arrays, "split-K, atomic")
    assert "split_k=4" in check(graph, atomic, *arrays).cause
    assert check(graph, atomic, *arrays, contract=Contract(split_k=4))
    narrow = run(kernels.linear, arrays, "tiled", "16-bit accumulator")
    assert check(graph, narrow, *arrays, contract=Contract(split_k=4), blame=False).failed


@pytest.mark.parametrize("style", ["Winograd", "FFT"])
def test_a_convolution_by_transforms_must_be_declared(style):
    x, w = normal(1, 4, 12, 12, dtype=np.float32), normal(4, 4, 3, 3, dtype=np.float32)
    x[..., 5:, :] *= 1e-3
    graph, _ = graph_of(lambda x, w: x.then(Conv((1, 1), (1, 1), (1, 1), (1, 1), 1), w), x, w)
    result = run(kernels.convolution, [x, w, np.zeros(4, np.float32)], style)
    assert "convolution=" in check(graph, result, x, w).cause
    contract = Contract(convolution=style.lower())
    assert check(graph, result, x, w, contract=contract)
    assert check(graph, result * np.float32(1.001), x, w, contract=contract, blame=False).failed


@pytest.mark.parametrize("terms", [{"split_k": 0}, {"split_k": 2.5}, {"convolution": "fast"}])
def test_a_bad_term_is_refused(terms):
    with pytest.raises(refimpl.InputError, match=next(iter(terms))):
        Contract(**terms)


def _pooled(x, w):
    pool = MaxPool((2, 2), (1, 1), (0, 0), (1, 1), (2, 2))
    return x.then(Conv((1, 1), (1, 1), (1, 1), (1, 1), 1), w).then(pool).reshape((6, 4, 5))


def _cases():
    yield graph_of(_pooled, np.rint(normal(3, 2, 4, 10, dtype=float) * 9), np.ones((4, 2, 3, 3)))
    yield graph_of(attention, normal(4, 5, 8, dtype=float), *normal(2, 2, 7, 8, dtype=float))
    for case in (random_case(seed, dtypes=["float64"]) for seed in range(60)):
        if not (case.graph.bound_symbols or case.graph.state):
            yield case.graph, case.arrays


def test_any_box_of_a_result_is_that_part_of_the_whole():
    random = np.random.default_rng(0)
    for graph, arrays in _cases():
        sizes = bind_sizes(graph.inputs, arrays)
        results = dict(enumerate(evaluate_graph(graph, arrays, sizes)))
        tiler = tiles._Tiler(tiles.Evidence(graph, arrays, sizes, results))
        for at, result in (pair for pair in 3 * list(results.items()) if pair[1].size):
            starts = [int(random.integers(size)) for size in result.shape]
            stops = map(random.integers, starts, result.shape)
            box = tuple(range(start, stop + 1) for start, stop in zip(starts, stops, strict=True))
            tile = tiler.cut(at, box)
            (part,) = evaluate_graph(tile.graph, tile.arrays, {})
            np.testing.assert_allclose(part, result[slices_of(box)], 1e-9, 1e-12, strict=True)


def test_a_large_check_goes_by_tiles_and_misses_none():
    arrays = normal(2, 750, 8, dtype=np.float32), *normal(2, 2, 720, 8, dtype=np.float32)
    graph, _ = graph_of(attention, *arrays)
    result = run(kernels.attention, arrays, "flash")
    result[1, 749, 7] += 1e-3
    tracemalloc.start()
    report = check(graph, result, *arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.failed and report.worst.index == (1, 749, 7)
    assert peak < 6 * (2 * 750 * 720 * 4)  # the samples of the scores alone would be 8 such


def test_only_some_alarms_of_a_large_product_are_replayed():
    a, b = np.full((160, 6000), 0.1, np.float32), np.full((6000, 160), 0.7, np.float32)
    graph, _ = graph_of(matmul, a, b)
    in_turn = PlainNumpy("sequential").multiply(a[:1], b[:, :1]) * np.ones((160, 160), np.float32)
    assert "only the worst" in check(graph, in_turn, a, b).reason
    in_turn[99, 5] *= 1 + 3e-4
    assert check(graph, in_turn, a, b, blame=False).worst.index == (99, 5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float32])
def test_every_style_of_kernel_and_every_layer_passes(dtype):
    from tests.benchmarks.oracle.chains import LAYERS, Chain
    from tests.benchmarks.oracle.problems import CONTRACTS, PROBLEMS, Draw

    for name, problem in PROBLEMS.items():
        arrays, graph = problem.operands(Draw(0, dtype)), problem.graph(0, dtype)
        for style in problem.styles:
            outputs = problem.run(arrays, dtype, style)
            assert check(graph, outputs, *arrays, contract=CONTRACTS.get(style)), (name, style)
    for seed, name in enumerate(LAYERS):
        chain = Chain(seed, dtype, [name])
        for library in "torch", "jax":
            assert check(chain.graph(), chain.run(library), *chain.arrays), (name, library)


@pytest.mark.slow
def test_the_steps_inside_an_activation_may_be_rounded():
    from tests.benchmarks.oracle.chains import Chain

    chain = Chain(60035, np.float16)  # JAX's sigmoid of a softmax, whose values crowd near 0.5
    assert check(chain.graph(), chain.run("jax"), *chain.arrays, blame=False)

"""Traced functions against NumPy itself: results, dtypes, and the arguments afterwards."""

import collections
import math
import subprocess
import sys

import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings

import refimpl
from refimpl import TensorType
from refimpl.frontends.numpy.ufuncs import RULES
from refimpl.ir.types import DTYPES
from tests.contract import assert_same_bits, pairs_of_outputs, special_values


def whole_numbers(*shape, dtype="float32"):
    """Distinct, and small enough that sums in any order are exact."""
    size = math.prod(shape)
    return (np.random.default_rng(size).permutation(size) - size // 3).reshape(shape).astype(dtype)


def assert_like_numpy(function, *examples, types=None):
    ours, numpys = (
        [np.copy(it) if isinstance(it, np.ndarray) else it for it in examples] for _ in range(2)
    )
    graph = refimpl.trace(function, *(types or examples))
    assert_same_bits([refimpl.run(graph, *ours), ours], [function(*numpys), numpys])


EXPRESSIONS = """
x.sum(), x.sum(0), x.sum((0, 2), keepdims=True), x.prod(1), x.max(-1), np.amin(x, (1,)), x.mean(2)
x.astype("i1").sum(1), x.astype("u2").prod(0)
(x > 0).sum(), x.astype("i4").mean(), x.sum(dtype="f8")
x.max(initial=99), x.sum(where=x > 0), (x > 0).any(0), x.all(), np.count_nonzero(x, axis=1)
x.argmax(), x.argmin(1), x.argmax(keepdims=True)
x.cumsum(), np.cumprod(x, 0), np.sort(x, 1), x.argsort()
x.var(2), np.std(x, 2, keepdims=True), np.linalg.norm(x, axis=1), np.linalg.norm(x, 1, 0)
np.add.reduce(x), np.maximum.accumulate(x, 2), np.subtract.outer(x[0], x[1, 0])
x @ x.mT, x[0, 0] @ x.mT, x @ x[0, 0], x[0, 0] @ x[0, 0], x[:1] @ x[0].T, (x > 0) @ (x[0].T > 0)
np.dot(x, x.mT), x.dot(2), np.tensordot(x, x, ((0, 1), (0, 1))), np.outer(x, x[0])
x.reshape(4, -1), x.reshape((6, 4), order="F"), x.T.ravel()
x.flatten(), x[:1].squeeze(), x.T.reshape(-1)
np.expand_dims(x, (0, -1)), x.transpose(1, 0, 2)
np.moveaxis(x, 0, -1), x.swapaxes(0, 2), np.flip(x, 1)
np.broadcast_to(x, (5, 2, 3, 4)), np.split(x, 2, 2), np.array_split(x, 3, 2), np.split(x, [1, 5], 1)
np.concatenate([x, x[:, :1]], 1), np.stack([x, x], -1)
np.vstack([x[0, 0], x[1]]), np.hstack([x, x])
np.concatenate([x, np.ones((1, 3, 4))])
np.column_stack([x[0, 0], x[0, 1]]), np.concatenate([x, x], None)
np.pad(x, ((0, 1), (2, 0), (1, 1)), constant_values=7)
np.pad(x, 2, "edge"), np.pad(x, 3, "reflect")
np.tile(x, (2, 1)), np.repeat(x, 2, 1), x.repeat([1, 3], 0)
np.roll(x, 5), np.roll(x, (1, -1), (1, 2))
np.diff(x, 2), np.tril(x), np.triu(x, 1), np.lib.stride_tricks.sliding_window_view(x, 2, 2)
np.where(x > 0, x, 0.5), np.where(x > 0, 1, 2)
np.clip(x, 0, None), x.clip(-1, x[0]), np.round(x / 7, 1)
np.clip(x.astype("u1"), -5, 300), np.nan_to_num(x / 0)
x.view("i4"), np.zeros_like(x, "i2"), np.full_like(x, 3)
x[1], x[-1, 2, 3], x[..., ::-2], x[None, :, 1:, None], x[:, 5:], x[()], x[1, 2, 3, ...]
x[[1, 0]], x[:, [0, 2], [1, 3]], x[[0], :, [1, 2]]
x[0, :, [1, 2]], x[:, np.array([True, False, True])]
x[x.argmax(0)[0] % 2], np.take(x, [[1, -1]], 2)
np.take_along_axis(x, x.argsort(1), 1), x[..., [0], ]
x**2, abs(x) ** 0.5, x**-1, x.astype("i4") ** 3, 2 ** (x.astype("i8") % 5), divmod(x, 2.5), -x, +x
x.astype("i1") + 100, x.astype("u1") * 2.5, x + np.float64(1)
x.astype("f2") / 3, (x > 0) + 1, x + [1, 2, 3, 4]
x.astype("u1") < 300, x.astype("i1") == -200
x.astype("u8") > x.astype("i8"), x.astype("i8") / x.astype("i1")
{"sum": x.sum(), "rest": [x, (1, None)]}, len(x), x.size
np.where(x > 0, x.astype("u1"), 7), x.var(2, ddof=0.5), x.max(0, where=x > 9, initial=-9)
x.mean(2, where=x != 0), x.mean(dtype=int), np.hypot(x * 5, x.astype("f8") * 12)
np.log10(10.0 ** np.arange(23) + 0 * x[0, 0, 0]), np.log2(2.0 ** np.arange(-99, 99) + 0 * x.sum())
x.ndim, [row for row in x], isinstance(x, np.ndarray)
""".strip().splitlines()


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expressions(expression):
    assert_like_numpy(lambda x: eval(expression, {"np": np, "x": x}), whole_numbers(2, 3, 4))


STATEMENTS = """
x += 1; y = x * 2
y = x[1]; x *= 2
y = x[:, ::-1]; y[0, 0] = 5; y.T[1] -= 3
y = x.reshape(6, 4); y[2:4] = 0
y = x.T.reshape(-1); y += 1
y = x[:, :, ::2].reshape(-1); y += 1
y = x[:, :, ::2].ravel(); y += 1
y = x[0, 0, 0]; x[...] = 9
y = x.sum(); z = y; z += 1
y = x.copy(); y[0] = x[1]; x[1] = 0
y = x.astype("f4", copy=False); y -= 1
x[1:] = x[:-1]; y = x
x[:, 1:] += x[:, :-1]; y = x
y = np.add(x, 1, out=x); np.negative(x, out=y, where=x > 3)
x[x > 3] = 0; x[x[:, :, 0] < 0] = [1, 2, 3, 4]; y = x
x[[0, 0, 1], [1, 1, 2]] = np.arange(12).reshape(3, 4); y = x
x[:, [0, 0]] += 1; np.add.at(x, ([0, 0], 1), 2); y = x
y = x.astype("i4"); y[0] = 2.7; y[1] = x[1] / 2; y //= 2
y = x.view("i4"); y ^= 1
y = np.split(x, 2, 2); y[1][...] = 7
x.sort(); x[0].fill(3); y = x
xp = x.__array_namespace__(); y = xp.zeros((2, 4)); y[1] = x[0, 0]; y += xp.arange(4)
y = x[np.argmax(x[:, 0, 0])]; y *= 0; x[x.argmax() % 2, :, x.argmin() % 4][0] = 9
y = x[:, x.argmax() % 3].reshape(2, 2, 2); x[...] += 1; y[0] = 5
y = x.astype("i4"); np.add.at(y, [0, 0, 1], -0.5); np.multiply.at(y, (1, [2, 2]), [[0.5], [3]])
y = x; np.subtract.at(y, [0, 0], x[1]); np.negative.at(y, [1, 1, 0]); np.maximum.at(y, 1, 2)
y = (x.T + 1).reshape(-1); y *= 2
""".strip().splitlines()


@pytest.mark.parametrize("statements", STATEMENTS)
def test_views_and_writes(statements):
    def function(x):
        exec(statements, scope := {"np": np, "x": x})
        return scope["y"]

    assert_like_numpy(function, whole_numbers(2, 3, 4))


@settings(max_examples=200)
@given(st.data())
def test_any_basic_index_reads_and_writes(data):
    x = whole_numbers(*data.draw(arrays.array_shapes(min_dims=0, min_side=0, max_side=4)))
    key = data.draw(arrays.basic_indices(x.shape, allow_newaxis=True))

    def function(x):
        before = x[key].copy()
        x[key] = before * 2
        return before

    assert_like_numpy(function, x)
    assert_like_numpy(function, x, types=[TensorType(x.dtype, list("abc"[: x.ndim]))])


@settings(max_examples=150)
@given(st.data())
def test_any_mix_of_traced_indices_reads_and_writes(data):
    x = whole_numbers(3, 3, 3, 3)
    traced = [np.int64(1), np.array(-1), np.array([2, 0]), np.array([[0], [1]], np.uint8)]
    fixed = [0, [1, 2], slice(None), slice(None, 0, -1), None, np.array([True, False, True])]
    choices = data.draw(st.lists(st.integers(0, len(traced + fixed) - 1), max_size=4))
    start = data.draw(st.sampled_from([(), (...,)]))

    def function(x, *traced):
        key = (*start, *([*traced, *fixed][at] for at in choices))
        seen = x[key]
        x[key] = seen * 2
        return seen

    assert_like_numpy(function, x, *traced)


ROUNDED = {np.power, np.float_power, np.exp2, np.log2, np.log10, np.logaddexp, np.hypot}
ROUNDED |= {np.rad2deg, np.degrees, np.deg2rad, np.radians}
ROUNDED |= {
    it for it in RULES if it.__name__.removeprefix("arc")[:3] in ("exp", "sin", "cos", "tan")
}
ROUNDED |= {np.log, np.log1p, np.cbrt}


@pytest.mark.parametrize(
    "ufunc", [it for it in RULES if not it.signature], ids=lambda it: it.__name__
)
def test_ufuncs_on_special_values(ufunc):
    for dtype in DTYPES.values():
        operands = [grid.ravel() for grid in np.meshgrid(*[special_values(dtype)] * ufunc.nin)]
        if dtype.kind in "iu" and ufunc in (np.power, np.reciprocal):  # or NumPy has no answer
            operands[-1] = operands[-1] % 70 + 1
        try:
            expected = ufunc(*operands)
        except TypeError:
            with pytest.raises(refimpl.TraceError):
                refimpl.trace(ufunc, *operands)
            continue
        found = refimpl.run(refimpl.trace(ufunc, *operands), *operands)
        for a, b in pairs_of_outputs(found, expected):
            if ufunc in ROUNDED and a.dtype.kind == "f":
                info = np.finfo(a.dtype)
                b = ufunc(*(it.astype(a.dtype).astype("f8") for it in operands)).astype(a.dtype)
                # logaddexp adds a rounded term of up to log(2), which the result may cancel.
                floor = info.eps * np.log(2) if ufunc is np.logaddexp else info.smallest_subnormal
                np.testing.assert_allclose(a, b, 4 * info.eps, 4 * floor)
            elif ufunc in (np.maximum, np.minimum, np.fmax, np.fmin):  # NumPy's zeros vary by CPU
                np.testing.assert_array_equal(a, b)
            else:
                assert_same_bits(a, b, str(dtype))


def test_every_pair_of_dtypes_promotes_as_in_numpy():
    for first in DTYPES.values():
        others = [np.ones(2, it) for it in DTYPES.values()]
        assert_like_numpy(
            lambda x, *ys: [(x * y, x < y, x / y) for y in ys], np.ones(2, first), *others
        )


def test_python_numbers_are_weak_inputs():
    def function(x, rate, steps):
        return x * (1 - rate) + steps / 3, x.astype("i8") + steps, -rate

    graph = refimpl.trace(function, whole_numbers(3), 0.5, 1)
    assert_same_bits(
        refimpl.run(graph, whole_numbers(3), 0.1, 7), function(whole_numbers(3), 0.1, 7)
    )


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_symbolic_sizes_act_as_python_ints(rows):
    def function(x):
        n, xp = x.shape[0], x.__array_namespace__()
        steps = xp.arange(n) + xp.arange(2 * n, 0, -2)
        return x.reshape(n * 2, -1)[n:], x[: n - 1] - x[1:], x / n, x[-1], np.sqrt(n), 1 / n, steps

    assert_like_numpy(function, whole_numbers(rows, 4), types=[TensorType("float32", ("n", 4))])


def test_symbolic_sizes_in_powers_and_widths():
    def function(x):
        return x / x.shape[0] ** 2, np.pad(x, (0, x.shape[0] % 2)), np.pad(x, 4, "reflect")

    assert_like_numpy(function, whole_numbers(3), types=[TensorType("float32", ("n",))])


def test_where_takes_an_int_that_does_not_fit_as_numpy_does():
    function, x = lambda x: np.where(x > 0, x, -1), np.arange(3, dtype="u1")
    try:
        function(x)
    except OverflowError:  # from NumPy 2.5 on
        with pytest.raises(OverflowError, match="-1 out of bounds for uint8"):
            refimpl.trace(function, x)
    else:
        assert_like_numpy(function, x)


def test_the_size_of_a_slice_of_slices_stays_short():
    def function(x):
        for _ in range(8):
            x = x[1:] - x[:-1]
        return x

    graph = refimpl.trace(function, TensorType("float32", ("h",)))
    assert str(graph.outputs[0].type.shape[0]) == "max(h - 8, 0)"
    for size in 0, 3, 8, 11:
        assert_same_bits(refimpl.run(graph, whole_numbers(size)), function(whole_numbers(size)))


def test_inputs_are_named_after_parameters():
    graph = refimpl.trace(lambda x, *rest, scale: x + rest[1] * scale, *[np.ones(2)] * 3, scale=2.0)
    assert [value.name for value in graph.inputs] == ["x", "rest0", "rest1", "scale"]


def test_captured_arrays_are_fixed_when_traced():
    weights = np.ones(2)
    graph = refimpl.trace(lambda x: x * weights, np.ones(2))
    weights[:] = 5
    assert_same_bits(refimpl.run(graph, np.ones(2)), np.ones(2))


REAL = np.ones((3, 3))


def write_into_a_real_array(x):
    REAL[0] = x


def write_one_element_of_a_real_array(x):
    REAL[0, 0] = x[0]


def write_through_an_uncertain_reshape(x):
    y = (x[:, None] * x).T * 2
    y.reshape(-1)[0] = 1
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.float32(x), "__array_namespace__"),
        (lambda x: x if x > 0 else -x, "any or all"),
        (lambda x: math.gamma(x[0]), "not math's"),
        (lambda x: f"{x.sum():.3f}", "formatted string"),
        (lambda x: {1: 2}[int(x.sum())], "a key"),
        (lambda x: np.add(x, 1, out=REAL[0]), "real array"),
        (write_into_a_real_array, "real array"),
        (write_one_element_of_a_real_array, "real array"),
        (write_through_an_uncertain_reshape, "copy"),
        (lambda x: x[x.sum() > 0], "mask"),
        (lambda x: np.sort(x * 1j), "sort: .* cannot be traced for complex"),
        (lambda x: x + x[:2], r"add: shapes \[3\] and \[2\]"),
        (lambda x: x[None] @ REAL[:2], r"matmul: inner sizes differ, f64\[1, 3\] and f64\[2, 3\]"),
        (lambda x: x[3], "index 3 is out of range"),
        (lambda x: x[:0].max(), "empty"),
        (lambda x: x.astype("i4").__iadd__(0.5), "cannot be written into int32"),
        (lambda x: np.broadcast_to(x, (2, 3)).fill(0), "read-only"),
        (lambda x: x.sum(dim=0), "keyword argument 'dim'"),
        (lambda x: x.fill(0, mask=x > 0), "keyword argument 'mask'"),
        (lambda x: x.max(where=x > 0), "needs `initial`"),
        (lambda x: x.__array_namespace__().asarray(REAL)[0].fill(0), "view of a real array"),
        (lambda x: x * REAL.view(np.matrix), "matrix cannot be traced"),
        (lambda x: x.__setitem__(x[:1] > 0, 0), "mask"),
        (lambda x: (x * 1j).astype(float), "cannot be traced as float64"),
    ],
)
def test_errors_name_the_cause_and_the_users_line(function, message):
    with pytest.raises(refimpl.TruefoldError, match=message) as caught:
        refimpl.trace(function, np.ones(3))
    assert function is write_through_an_uncertain_reshape or "test_numpy_tracing.py:" in str(
        caught.value
    )
    assert (REAL == 1).all()


def test_pythons_round_of_a_scalar():
    x = np.array([1.26, 2.01])
    graph = refimpl.trace(lambda x: round(x.max() + x[0], 1), x)
    assert refimpl.run(graph, x) == round(x.max() + x[0], 1)


def test_a_number_whose_value_is_needed_is_named():
    with pytest.raises(refimpl.TraceError, match=r"To fix axis .* functools\.partial"):
        refimpl.trace(lambda x, axis: x.sum(axis), np.ones((2, 2)), 1)


def test_a_tracer_cannot_outlive_its_trace():
    leaked = collections.deque()
    refimpl.trace(leaked.append, np.ones(2))
    with pytest.raises(refimpl.TraceError, match="outlived"):
        leaked[0] + 1


def test_a_line_in_a_notebook_is_named_by_its_cell():
    pytest.importorskip("IPython")
    cell = "import refimpl\ngraph = refimpl.trace(lambda x: -x, refimpl.TensorType('int8', ()))"
    script = (
        "from IPython import InteractiveShell; shell = InteractiveShell.instance()\n"
        f"shell.run_cell({cell!r}, store_history=True)\n"
        "print(shell.user_ns['graph'].nodes[0].source)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "In[1]:2\n"

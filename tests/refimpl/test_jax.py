"""A JAX function's graph gives what JAX does, and a JAX function is a specification."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import refimpl
from refimpl.testing import assert_correct
from tests.jax_functions import FUNCTIONS, arguments

RANDOM = np.random.default_rng(0)
#: A percentile takes the floor of a rounded constant, which leaves the oracle undecided.
FRAGILE = {"describe"}
QUICK = {"conv_and_pool", "discounted_returns", "update_cache"}


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def assert_as_jax(function, *args, exact=True):
    graph = refimpl.from_jax(function, *args)
    leaves = [np.asarray(leaf) for leaf in refimpl.ir.trees.flatten(args)[0]]
    ours, theirs = refimpl.run(graph, *leaves), jax.jit(function)(*args)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for at, (a, b) in enumerate(zip(*map(jax.tree.leaves, (ours, theirs)), strict=True)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        a, b = (
            np.asarray(it).astype(float if it.dtype.kind not in "iu" else None) for it in (a, b)
        )
        tolerance = 0 if exact else 1e-5
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=f"result {at}")


@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=[] if it in QUICK else pytest.mark.slow) for it in FUNCTIONS]
)
def test_everyday_functions(name):
    function, examples = FUNCTIONS[name]
    if name in FRAGILE:
        assert_as_jax(function, *arguments(examples), exact=False)
    else:
        assert_correct(function, jax.jit(function), *arguments(examples))


def test_indices_out_of_range_are_clamped_filled_or_dropped():
    def function(x, at):
        reads = [x.at[at].get(mode=mode) for mode in ("clip", "fill")]
        writes = [x.at[at].add(1, mode=mode) for mode in ("clip", "drop")]
        windows = jax.vmap(lambda i: lax.dynamic_slice(x, (i, i), (2, 2)))(at)
        moved = jax.vmap(lambda i: lax.dynamic_update_slice(x, -x[:2, :2], (i, 1)))(at)
        return reads, writes, windows, moved, x[at, 1:], x.at[1:3, at].max(0.5), x[at[0]]

    assert_as_jax(function, normal(5, 4), np.int32([7, -1, 2, -9, 4, 2]))


@pytest.mark.slow
def test_corners_where_xla_differs_from_the_graph():
    def function(x, n, m):
        casts = [x.astype(dtype) for dtype in ("int8", "uint8", "int32", "uint32", "bool")]
        shifts = lax.shift_right_logical(n, m), n >> m, n << m
        rounded = lax.round(x), jnp.round(x), jnp.sign(x), jnp.searchsorted(jnp.sort(x), x)
        return casts, shifts, rounded, lax.div(n, m), lax.rem(n, m), n // m, n % m

    x = np.float32([np.nan, np.inf, -np.inf, 3e9, -300.7, 2.5, -0.5, 0.49999997, -0.0, 0])
    assert_as_jax(function, x, np.int32([7, -7, -(2**31), -9, 0]), np.int32([0, 2, -1, 33, 0]))


def whole(*shape):
    """Sums and products of these are exact."""
    return np.rint(normal(*shape) * 3)


def conv(x, w, **options):
    options = {"window_strides": (1,) * (x.ndim - 2), "padding": "VALID", **options}
    return lax.conv_general_dilated(x, w, **options)


def gradient(function):
    return lambda *xs: jax.grad(lambda xs: (function(*xs) ** 2).sum())(xs)


def until_large(x):
    return lax.while_loop(lambda x: x.sum() < 50, lambda x: x * 2 + 1, abs(x))


# fmt: off
RARER = {
    "conv that crops": (
        lambda x, w: conv(x, w, padding=[(-1, 2)], lhs_dilation=[2]), (2, 3, 6), (4, 3, 2)),
    "conv by parts of the batch": (
        gradient(lambda x, w: conv(x, w, feature_group_count=2)), (3, 4, 5), (6, 2, 2)),
    "conv larger than its input": (conv, (1, 1, 2), (1, 1, 4)),
    "dilated windows": (lambda x: lax.reduce_window(
        x, np.inf, lax.min, (2, 1, 2), (1, 2, 1), [(1, 0), (0, 1), (-1, 2)], (1, 2, 1), (2, 1, 1)),
        (4, 3, 5)),
    "windows of products": (lambda x: lax.reduce_window(x, 1.0, lax.mul, (2,), (1,), "SAME"), (5,)),
    "gradient of a padded pool": (gradient(lambda x: lax.reduce_window(
        x, -np.inf, lax.max, (3, 1, 2), (2, 1, 1), "SAME")), (5, 2, 4)),
    "pad": (lambda x: lax.pad(x, 7.0, [(-1, 2, 1), (1, -2, 2)]), (3, 4)),
    "products": (lambda a, b: [
        lax.dot_general(a, b, (((2, 0), (0, 2)), ((1,), (1,)))), jnp.einsum("abc,dbe->ebadc", a, b),
        jnp.dot(a.astype("bfloat16"), b[:, 0].astype("bfloat16"), preferred_element_type="float32"),
        ], (2, 3, 4), (4, 3, 2)),
    "float8": (lambda a: jnp.dot(*[a.astype(jnp.float8_e4m3fn)] * 2,
        preferred_element_type="float32"), (4, 4)),
    "sorts": (lambda a, b: [
        lax.sort((a, b, a - b), 0, num_keys=2), lax.top_k(a, 2), jnp.lexsort((a, b))],
        (9, 3), (9, 3)),
    "scans along an axis": (lambda x: [
        lax.cummax(x, 1, reverse=True), lax.cumprod(x), lax.reduce(x, 2.0, lax.max, [0])], (3, 4)),
    "a loop in each lane": (jax.vmap(until_large), (4, 3)),
    "a branch in each lane": (jax.vmap(lambda x: lax.switch(
        x[0].astype(int), [jnp.abs, jnp.negative, jnp.square], x)), (6, 2)),
    "gathers in each lane": (gradient(jax.vmap(lambda x: x[jnp.argsort(x[:, 0]), 1:])), (2, 4, 3)),
    "a scalar and an empty array": (lambda x: [
        x[0].at[()].add(1), x[:0].sum(), x[:0] @ x[:0], x.at[:0].set(1), jnp.unique(x, size=3),
        lax.scan(lambda c, _: (c + 1, c), x, length=0)], (4,)),
    "a polynomial": (lambda x: jnp.polyval(x[0], x), (2, 3)),
    "a scan that passes values on": (lambda w, x: lax.scan(
        lambda c, row: ((c[0] * w + row, c[1]), (c[0], row)), (x[0], x[1]), x), (2,), (3, 2)),
    "shapes": (lambda x: [
        jnp.unstack(x, axis=1), lax.reshape(x, (6,), (1, 0)), jnp.diagonal(x), x**3,
        lax.reduce_precision(x * 1027, 8, 7), x.view("int32"), jnp.tile(x, (2, 1, 2))], (2, 3)),
}
# fmt: on


def test_formulas_that_newer_releases_make_primitives():
    def function(x):
        return jnp.log2(x), jax.grad(lambda x: jnp.tanh(x).sum())(x)

    x = np.linspace(0.1, 3, 30, dtype=np.float32)
    expected = np.log2(x.astype(float)), np.cosh(x.astype(float)) ** -2
    assert_correct(function, tuple(it.astype(np.float32) for it in expected), x)


@pytest.mark.slow
@pytest.mark.parametrize("name", RARER)
def test_rarer_forms(name):
    function, *shapes = RARER[name]
    assert_as_jax(function, *(whole(*shape) for shape in shapes))


@pytest.mark.slow
def test_functions_that_are_built_from_others():
    def function(x):
        return (
            jnp.cbrt(x),
            jnp.exp2(x),
            x**-2,
            lax.cumlogsumexp(x, 1),
            jnp.logaddexp(x, 1),
            abs(x) ** x,
        )

    assert_as_jax(function, normal(3, 4), exact=False)


def test_64_bits_are_narrowed_unless_they_are_enabled():
    x = np.float64([1 + 2**-40])
    assert refimpl.run(refimpl.from_jax(jnp.negative, x), x) == np.float32([-1])
    with jax.enable_x64(True):
        assert refimpl.run(refimpl.from_jax(jnp.negative, x), x) == -x


def test_containers_keywords_and_arguments_that_are_no_arrays():
    @dataclasses.dataclass
    class Layer:
        weight: np.ndarray
        activation: str

    def function(layer, x, *, scale):
        jax.debug.print("{}", x)
        return {"z": getattr(jnp, layer.activation)(x) * layer.weight * scale, "a": [x, None]}

    w, x = whole(3), whole(3)
    graph = refimpl.from_jax(function, Layer(w, "abs"), jax.ShapeDtypeStruct((3,), "f4"), scale=2)
    assert [value.name for value in graph.parameters] == ["layer.weight", "x"]
    found = refimpl.run(graph, w, x)
    assert list(found) == ["z", "a"]
    np.testing.assert_array_equal(found["z"], abs(x) * w * 2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.linalg.cholesky(x), r"cholesky: this JAX primitive .*, at test_jax.py:\d+"),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "random_seed: this JAX"),
        (lambda x: jnp.fft.rfft(x).real, "fft: this JAX primitive"),
        (lambda x: x.at[0].apply(jnp.sin), "scatter: it cannot apply a function"),
        (lambda x: lax.reduce(x, 0.0, lambda a, b: a + b * b, [0]), "reduce: its function must"),
        (lambda x: lax.dot(x, x, precision="TF32_TF32_F32"), "algorithm TF32_TF32_F32"),
        (lambda x: x if x.sum() > 0 else -x, "cannot be read as JAX code: TracerBool"),
        (lambda x: "x", "returns arrays, .* not str"),
    ],
)
def test_refusals(function, message):
    with pytest.raises((refimpl.UnsupportedError, refimpl.TraceError), match=message):
        refimpl.from_jax(function, normal(2, 2))


def test_a_node_has_the_line_of_its_own_call():
    def function(x):
        first = jax.nn.softplus(x)
        return jax.nn.softplus(first)

    line = inspect.getsourcelines(function)[1]
    graph = refimpl.from_jax(function, normal(2))
    sources = [node.source for node in graph.nodes if node.op.name == "log1p"]
    assert sources == [f"test_jax.py:{line + 1}", f"test_jax.py:{line + 2}"]


@pytest.mark.parametrize("wrap", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_a_specification_is_known_by_its_arrays_or_by_its_results(wrap):
    x = wrap(normal(8, 16))
    assert refimpl.check(jax.nn.gelu, jax.nn.gelu, x)
    assert refimpl.check(jax.nn.gelu, lambda x: jax.nn.gelu(x, approximate=False), x).failed
    assert refimpl.check(lambda x: np.tanh(x), jnp.tanh, x)


def test_stop_gradient_stops_the_graphs_gradient():
    def function(x):
        return x * lax.stop_gradient(x)

    x = jnp.asarray(normal(5))
    assert_correct(function, function, x, gradients=True)
    with pytest.raises(refimpl.CheckError, match="backward"):
        assert_correct(function, jnp.square, x, gradients=True)


def passing_through(function, how):
    if how == "defvjp":
        ruled = jax.custom_vjp(function)
        ruled.defvjp(lambda x: (function(x), None), lambda _, g: (g,))
        return ruled
    ruled = jax.custom_jvp(function)
    if how == "defjvp":
        ruled.defjvp(lambda x, t: (function(*x), *t))
    else:
        ruled.defjvps(lambda t, result, x: t)
    return ruled


@pytest.mark.parametrize("how", ["defvjp", "defjvp", "defjvps"])
@pytest.mark.parametrize("function", [jnp.floor, jax.nn.relu, lambda x: jnp.float32(x > 0)])
def test_a_gradient_through_a_users_rule_is_refused(function, how):
    ruled, x = passing_through(function, how), normal(5)
    graph = refimpl.from_jax(lambda x, w: ruled(x) * w, x, x)
    with pytest.raises(refimpl.UnsupportedError, match="gradient rule of its own"):
        refimpl.vjp(graph)
    y, by_w = refimpl.run(refimpl.vjp(graph, "w"), x, x, x)
    assert np.array_equal(y, function(x) * x) and np.array_equal(by_w, y)


@pytest.mark.parametrize("name", ["relu", "relu6", "softplus", "log_sigmoid"])
def test_jaxs_own_rules_are_followed_at_their_kinks(name):
    function, x = getattr(jax.nn, name), np.float32([-1, 0, 1, 6, 7])
    _, ours = refimpl.run(refimpl.vjp(refimpl.from_jax(function, x)), x, np.ones_like(x))
    np.testing.assert_allclose(ours, jax.vmap(jax.grad(function))(x), rtol=1e-5)

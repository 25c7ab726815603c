"""What `jit` makes an input, what it fixes, and when it compiles, on the interpreter."""

import collections
import dataclasses
import math

import numpy as np
import pytest

import fastpath
import refimpl
from tests.contract import assert_same_bits
from tests.refimpl.test_numpy_tracing import whole_numbers

pytestmark = pytest.mark.usefixtures("compiled")

X = np.arange(6, dtype=np.float32)
strict = fastpath.jit(strict=True)
Pair = collections.namedtuple("Pair", "weight bias")


@pytest.mark.parametrize(
    "expression",
    """
    np.stack([x] * n), x[:n] + n * [1.0], x.reshape((1,) * n + (6,))
    x * (n == "auto"), x * (n != None), x * (k == [1])
    x * len(str(k))
    x * len(f"{k:.3f}")
    x * hasattr(k, "shape"), x * hasattr(n, "dtype"), x * np.isscalar(k), x * np.iterable(k)
    divmod(n, 2), divmod(7, k), x[n], np.pad(x, n), np.roll(x, n), x.var(ddof=k)
    x * k.is_integer(), x * n.bit_length(), x * k.real
    x * ((n + 2**30) * 1000 * 1000 * 1000 * 1000), np.signbit((x * -0.0) ** (k * 0 + 0.5))
    x * math.trunc(k), x * math.floor(k), x * (k * 1j).imag
    """.strip().splitlines(),
)
def test_a_traced_number_acts_as_a_python_number(expression):
    function = eval(f"lambda x, n, k: ({expression})", {"np": np, "math": math})
    jitted = fastpath.jit(function, strict=True)
    for n, k in (2, 2.5), (3, 4.0), (2, -10.0):
        assert_same_bits(jitted(X, n, k), function(X, n, k))


def test_a_handler_cannot_swallow_the_request_for_a_value():
    def function(x, k):
        try:
            return x * len([0] * int(k))
        except Exception:
            return x

    assert_same_bits(fastpath.jit(function, strict=True)(X, 3.5), X * 3)
    assert_same_bits(fastpath.jit(function)(X, np.float32(3.5)), X * 3)
    with pytest.raises(refimpl.TraceError, match="is needed"):
        refimpl.trace(function, X, np.float32(3.5))


class Model:
    def __init__(self):
        self.scale, self.weights, self.mode = 1.0, X.copy(), "add"

    def apply(self, x):
        self.weights += 1
        return x * self.scale + self.weights if self.mode == "add" else x


def test_the_attributes_of_an_object_are_read_at_each_call(compiled):
    model, apply = Model(), fastpath.jit(Model.apply)
    assert_same_bits(apply(model, X), X + X + 1)
    model.scale, model.weights = 2.0, X * 0
    assert_same_bits([apply(model, X), model.weights], [X * 2 + 1, X * 0 + 1])
    assert len(compiled) == 1
    model.mode = "skip"
    assert_same_bits(apply(model, X), X)


@dataclasses.dataclass(frozen=True, slots=True)
class Options:
    rate: float
    shift: np.ndarray


def test_nested_containers(compiled):
    def function(tree, *, options):
        first, (second, _) = tree["layers"]
        return Pair(first.weight * options.rate + first.bias, {"y": second + options.shift})

    jitted = fastpath.jit(function)
    for k in 1.0, 2.0:
        tree, options = {"layers": [Pair(X * k, k), (X + k, None)]}, Options(k, X - k)
        assert_same_bits(jitted(tree, options=options), function(tree, options=options))
    assert len(compiled) == 1
    graph = refimpl.trace(function, tree, options=options)
    names = "tree.layers.0.weight tree.layers.0.bias tree.layers.1.0 options.rate options.shift"
    assert [it.name for it in graph.inputs] == names.split()
    assert_same_bits(refimpl.run(graph, X * k, k, X + k, k, X - k), function(tree, options=options))


@pytest.mark.parametrize("static", [{"static_argnums": 1}, {"static_argnames": ["k"]}])
def test_static_arguments_are_passed_as_they_are(static):
    jitted = fastpath.jit(**static)(lambda x, k: x * k if type(k) in (int, np.ndarray) else -x)
    found = [jitted(X, 2), jitted(X, k=3), jitted(X, 2.0), jitted(X, X), jitted(X, X + 1)]
    assert_same_bits(found, [X * 2, X * 3, -X, X * X, X * (X + 1)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fastpath.jit(lambda x: x, static_argnames="y"), r"\['y'\] are not among"),
        (lambda: strict(lambda it: it.update(x=it["x"] + 1))({"x": X}), "changes it"),
        (lambda: strict(lambda it: it.random())(np.random.default_rng()), "call of it.random"),
        (lambda: strict(lambda it: it * it)(np.eye(2).view(np.matrix)), r"matrix.*np\.asarray"),
        (lambda: refimpl.trace(len, (loop := [], loop.append(loop))), "holds itself"),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises(refimpl.TruefoldError, match=message):
        call()


def test_a_second_size_gives_a_program_for_all_sizes(compiled):
    def function(x, w):
        assert x.shape[1] == len(w)
        return x @ w / x.shape[0] ** 2 if x.shape[0] < 20 else x

    jitted, w = fastpath.jit(function), whole_numbers(4, 2)
    for rows in [*range(3, 30), 3]:
        assert_same_bits(jitted(whole_numbers(rows, 4), w), function(whole_numbers(rows, 4), w))
    assert [len(graph.symbols) for graph in compiled] == [0, 1, 1]


def test_only_the_sizes_used_as_python_ints_specialise(compiled):
    jitted = fastpath.jit(lambda x: sum(list(x)))
    for shape in (2, 4), (3, 5), (3, 6), (3, 7), (2, 8), (2, 9):
        assert_same_bits(jitted(whole_numbers(*shape)), whole_numbers(*shape).sum(0))
    assert len(compiled) == 3


def test_a_size_that_does_not_fit_a_dtype_raises_as_in_numpy():
    jitted = fastpath.jit(lambda x: x + x.size)
    for size in 2, 3, 255:
        assert_same_bits(jitted(np.zeros(size, "u1")), np.full(size, size, "u1"))
    with pytest.raises(OverflowError):
        jitted(np.zeros(256, "u1"))


def write_through_a_reshape(a, b):
    a[:, :4].reshape(-1)[...] = 0
    return a


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a + b,
        lambda a, b: a[1:] * b[:, 2:, None].sum(1),
        lambda a, b: (a[1:].squeeze(), b.max()),
        lambda a, b: a @ b if a.shape == b.shape else np.concatenate([a, b]),
        lambda a, b: (a.reshape(-1, 2), b[2], np.zeros(b.shape[0] - 1) + b.size),
        lambda a, b: np.pad(a, (0, a.shape[0] % 2), "wrap") if a.size else b,
        lambda a, b: a * str(a.shape).count("3"),
        write_through_a_reshape,
    ],
)
def test_every_size_gives_what_numpy_does(function):
    jitted = fastpath.jit(function)
    sizes = [(5, 5), (3, 3), (4, 4), (4, 3), (3, 4), (2, 5), (2, 2), (1, 4), (4, 1), (0, 1), (6, 6)]
    for first, second in [(m, n) for m in sizes for n in (m, m[::-1], (3, 3))]:
        a, b = whole_numbers(*first), whole_numbers(*second)
        try:
            expected = function(a.copy(), b)
        except (ValueError, IndexError):
            with pytest.raises((ValueError, IndexError)):
                jitted(a, b)
        else:
            assert_same_bits(jitted(a, b), expected)


class Scaler:
    def __init__(self, rate):
        self.rate = rate

    def scale(self, x):
        return x * self.rate


class HashedScaler(Scaler):
    def __hash__(self):
        return 0


@pytest.mark.parametrize("kind", [Scaler, HashedScaler])
def test_changes_to_an_object_are_seen_through_its_methods_and_despite_its_hash(kind):
    scaler, x = kind(1.0), np.ones(2)
    by_method, by_object = fastpath.jit(lambda f, x: f(x)), fastpath.jit(kind.scale)
    for scaler.rate in 1.0, 2.0:
        assert by_method(scaler.scale, x)[0] == by_object(scaler, x)[0] == scaler.rate


def test_an_array_that_is_passed_twice_is_one_array():
    def function(a, b):
        a += 1
        return b * (a is b)

    compiled, x = fastpath.jit(function), np.ones(2)
    assert compiled(x, x).tolist() == [2, 2] and compiled(x, x.copy()).tolist() == [0, 0]


def test_sets_that_compare_equal_are_told_apart():
    compiled = strict(lambda x, numbers: x * max(numbers))
    assert [compiled(np.int8([1]), frozenset([it])).dtype for it in (1, 1.0)] == ["int8", "float64"]


def test_a_container_may_hold_itself_or_have_attributes_too():
    tagged = type("Tagged", (dict,), {})(x=X)
    tagged.scale, tagged["loop"] = 2, []
    tagged["loop"].append(tagged["loop"])
    assert_same_bits(strict(lambda it: it["x"] * it.scale + len(it["loop"][0]))(tagged), X * 2 + 1)

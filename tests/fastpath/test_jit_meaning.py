"""`jit(f)` does what `f` does. Each scenario runs with `jit` and without, and must give the same.

Graphs run on the interpreter here, which is quick to start.
"""

import abc
import collections
import contextlib
import dataclasses
import enum
import functools
import gc
import importlib
import io
import json
import logging
import math
import tempfile
import threading
import time
import traceback
import typing
import warnings
from pprint import pformat

import numpy as np
import pytest

import fastpath
import refimpl
from tests import python_programs

pytestmark = pytest.mark.usefixtures("compiled")

X = np.array([1.0, 2.0, 3.0])
GAIN = 1.0
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(pytest.param(function, False, id=function.__name__))


def compiled_whole(function):
    """A scenario in which nothing may stay in Python."""
    SCENARIOS.append(pytest.param(function, True, id=function.__name__))


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__, str(error)


# ---- What the function reads


@compiled_whole
def globals_change_between_calls(jit):
    global GAIN
    scale, found = jit(lambda x: x * GAIN), []
    for value in 1.0, 10.0, 3, -0.0, 0.0, np.float32(2), X, True:
        GAIN = value
        found.append(np.copysign(1, scale(X)) * scale(X))
    return found


@compiled_whole
def a_captured_array_changes_and_is_written(jit):
    w, calls = np.ones(3), np.zeros(1)

    def step(x):
        calls[0] += 1
        return x @ w + calls

    step = jit(step)
    before = step(np.ones((2, 3)))
    w[:] = 2
    return before, step(np.ones((2, 3))), step(np.ones((5, 3))), calls


@compiled_whole
def a_read_only_array_is_thawed_or_is_a_view_of_a_writable_one(jit):
    frozen, base = np.ones(3), np.ones(3)
    view = base[:]
    frozen.flags.writeable = view.flags.writeable = False
    add = jit(lambda x: x + frozen + view)
    found = [add(X)]
    base += 1
    found.append(add(X))
    frozen.flags.writeable = True
    frozen += 5
    return [*found, add(X)]


@compiled_whole
def classes_methods_and_properties_change(jit):
    class Base:
        rate = 2.0

        def apply(self, x):
            return x * self.rate

        @classmethod
        def of(cls):
            return cls()

        @staticmethod
        def twice(x):
            return 2 * x

    class Layer(Base):
        __offset = 1

        def apply(self, x):
            return super().apply(self.twice(x)) + self.shift

        @property
        def shift(self):
            return getattr(self, "extra", 0) + self.__offset

    layer = Layer()
    run, found = jit(lambda x: layer.apply(x) + Layer.of().apply(x)), []
    for owner, name, value in [
        (Base, "rate", 2.0),
        (Base, "rate", 0.5),
        (layer, "rate", 4.0),
        (layer, "extra", X),
        (Layer, "_Layer__offset", 7),
        (Base, "apply", lambda self, x: -x),
        (layer, "apply", lambda x: x * 100),
    ]:
        setattr(owner, name, value)
        found.append(run(X))
    return found


@compiled_whole
def defaults_cells_and_partials_change(jit):
    def make(level):
        return lambda x, by=[1.0], *, sign=1: x + sign * by[0] * level

    apply, weight = jit(lambda function, x: function(x)), X.copy()
    shift, scale = make(1.0), functools.partial(np.multiply, weight)
    found = [apply(shift, X), apply(make(2.0), X), apply(scale, X)]
    shift.__defaults__[0][0], shift.__kwdefaults__["sign"] = 5.0, -1
    weight += 10
    return [*found, apply(shift, X), apply(scale, X)]


class Mode(enum.Enum):
    ADD = 1
    SKIP = 2


class Point(typing.NamedTuple):
    x: np.ndarray
    y: float

    def scaled(self):
        return self.x * self.y * GAIN


class Attributes(dict):
    def __getattr__(self, name):
        return self[name]


@compiled_whole
def containers_of_every_kind(jit):
    def total(ordered, point, named, counts, mode, tags):
        x, y = point
        result = sum(ordered.values()) + point.scaled() + x * y + named.w + counts["a"]
        return result + len(tags) if mode is Mode.ADD and "on" in tags else result

    total, found = jit(total), []
    for k, mode, tags in (1.0, Mode.ADD, {"on"}), (2.0, Mode.ADD, set()), (3.0, Mode.SKIP, {"on"}):
        ordered, counts = collections.OrderedDict(a=X, b=X * k), collections.Counter(a=2)
        found.append(total(ordered, Point(X, k), Attributes(w=X + k), counts, mode, tags))
    return found


@compiled_whole
def keys_that_print_alike(jit):
    return jit(lambda d: d[0] - d["0"])({0: X * 5, "0": X})


@compiled_whole
def which_objects_are_the_same(jit):
    w, first, second = X.copy(), [], []
    same = jit(lambda x, a, b: x * (x is w) + (a is b))
    return [same(x, first, b) for x in (w, X, w) for b in (first, second, first)]


@scenario
def state_that_no_guard_can_see(jit):
    counter, local = iter(range(9)), threading.local()
    cached = functools.cache(lambda: np.arange(3.0))
    step, found = jit(lambda x: x + next(counter) + local.value + cached() * (time.time() > 0)), []
    for local.value in 1, 2, 3:
        found.append(step(X))
        cached()[0] += 1
    return found


@scenario
def a_value_that_keeps_changing(jit):
    pick = jit(lambda x, name, n: x[: n % 4].sum() * len(name))
    return [pick(X, "a" * n, n) for n in range(30)]


# ---- What the function does


@scenario
def random_draws(jit):
    rng = np.random.default_rng(1)
    noisy = jit(lambda x: x + np.random.normal(size=x.shape) * rng.random())
    np.random.seed(0)
    return noisy(X), noisy(X), np.random.random(), rng.random()


@scenario
def effects_happen_once_and_in_order(jit):
    history, calls, log = [], [0], logging.Logger("test")
    log.addHandler(logging.StreamHandler(shown := io.StringIO()))

    def head(x, k):
        calls[0] += 1
        y = x[:k] * calls[0]
        print("total", y.sum(), file=shown)
        log.warning("largest %s", y.max())
        history.append(y)
        y += 1
        return f"{y.sum():.1f} {y!r}"

    head = jit(head)
    return [head(X + k, k) for k in (2, 1, 2)], calls, history, shown.getvalue()


@scenario
def attributes_and_outer_variables_are_assigned(jit):
    global GAIN
    GAIN, total = 1.0, 0.0

    class Model:
        w = X

        @jit
        def step(self, x):
            global GAIN
            nonlocal total
            self.w = self.w - x * GAIN
            GAIN *= 2
            total += self.w.sum()
            return self

    model = Model()
    return [model.step(X) is model for _ in range(3)], model.w, GAIN, total


@scenario
def effects_by_side_doors(jit):
    items, result, scale = [], Result(0), [1.0]

    @np.errstate(all="ignore")
    def quiet(x):
        return x * scale[0]

    calls = [
        lambda x: list.append(items, x[0]),
        lambda x: object.__setattr__(result, "total", result.total + x.sum()),
        lambda x: quiet(x),
    ]
    calls = list(map(jit, calls))
    return [call(X) for scale[0] in (2.0, 3.0) for call in calls], items, result.total


@compiled_whole
def context_managers_and_handlers_of_ordinary_errors(jit):
    @contextlib.contextmanager
    def scaled(k):
        yield k * 2

    def function(x, options, k):
        try:
            shift = options["shift"]
        except KeyError:
            shift = 100
        with scaled(k) as factor:
            return x * factor + shift + ((k > 1) is True)

    function = jit(function)
    return [function(X, options, k) for options in ({}, {"shift": 1}) for k in (0.5, 2.0)]


@scenario
def a_mapped_file_is_known_for_one(jit):
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, shape=3)
        return jit(lambda x: (isinstance(x, np.memmap), (x + 1).tolist()))(mapped)


@scenario
def a_view_is_still_a_view_after_a_call_in_python(jit):
    def function(x):
        y = x * 2
        tail, own, flipped = y[1:], x[::-1], (np.outer(x, x).T + 1)
        time.sleep(0)
        tail += 1
        own[0] = 9
        flipped.reshape(-1)[0] = -1
        return y, flipped

    return jit(function)(x := X.copy()), x


@scenario
def closures_see_later_assignments(jit):
    def function(x):
        read = lambda: y  # noqa: E731
        y = x + 1
        first = read()
        time.sleep(0)
        y = y * 2
        return first, read(), read

    *values, read = jit(function)(X)
    return values, read()


@scenario
def loops_and_branches_on_data(jit):
    def function(x):
        steps = []
        while x.sum() < 1000:
            x = x * 2
            if x[0] == 4:
                continue
            for element in x:
                if element > 100:
                    break
            else:
                steps.append(x.max())
        for i in range(100):
            x[i % 3] += x[(i + 1) % 3] > 300
        return x, steps

    return jit(function)(X)


@scenario
def generators_and_recursion(jit):
    def halves(x):
        while x.max() > 1:
            yield (x := x / 2)

    def depth(x):
        return 0 if x[0] > 400 else 1 + depth(x + 1)

    return list(jit(halves)(X)), jit(lambda x: sum(halves(x)))(X), jit(depth)(X)


@scenario
def a_library_looks_at_the_callers_variables(jit):
    pd = pytest.importorskip("pandas")

    def function(frame, x):
        least = x.mean()  # noqa: F841
        return frame.query("a > @least").to_numpy()

    return jit(function)(pd.DataFrame({"a": X}), X)


# ---- Errors


@scenario
def handlers_see_what_numpy_raises_and_nothing_else(jit):
    def solve(a, b):
        try:
            return np.linalg.solve(a, b)
        except Exception as error:
            return type(error).__name__

    def pick(x, at):
        try:
            x += 1
            x[at]
        except IndexError:
            x[0] = -1
        finally:
            x *= 2

    def retry(x):
        while True:
            with contextlib.suppress(BaseException):
                return float(x[0])

    solve, pick, x = jit(solve), jit(pick), X.copy()
    found = [solve(2 * np.eye(3), X), solve(np.zeros((3, 3)), X), jit(retry)(X)]
    return found, [pick(x, np.array([at])) for at in (1, 7, 2)], x


@scenario
def errors_are_numpys_own(jit):
    calls = [
        (lambda x: np.histogram(x, 2)[0], np.array([1, np.nan])),
        (lambda x: x + x[:2], X),
        (lambda x, k: x * (1 / k), X, 0.0),
        (lambda x, n: x * (7 // n) * (7 % n), X, 0),
        (lambda x, k: x * k**0.5, X, -4.0),
        (lambda x, k: x * k**400, X, 10.0),
        (lambda x: x.sum() / len(x) + 1 / x.size, X[:0]),
        (lambda x: x.__iadd__(1), np.broadcast_to(1.0, (3,))),
        (lambda x: x.no_such_method(), X),
        (lambda x: x, X, X),
    ]
    return [outcome(jit(function), *args) for function, *args in calls]


@scenario
def an_error_keeps_the_writes_before_it(jit):
    def function(x, at):
        x += 1
        return x[at]

    function, x = jit(function), X.copy()
    return [outcome(function, x, np.array(at)) for at in (0, 3, 1)], x


@scenario
def errstate_is_honoured(jit):
    def inside(x):
        with np.errstate(divide="raise"):
            return 1 / x

    log, inside = jit(lambda x: np.log(x - 2)), jit(inside)
    found = [log(X), inside(X), outcome(inside, X - 1)]
    with np.errstate(all="raise"):
        return found, outcome(log, X), log(X + 2)


@scenario
def an_unbound_variable(jit):
    def function(x):
        if x[0] > 1:
            y = x
        return y

    return outcome(jit(function), X)[0]


@scenario
def an_unbound_variable_that_a_handler_meets(jit):
    seen = []

    def function(x):
        seen.append("start")
        try:
            if x[0] > 100:
                y = x
            return y
        except Exception as error:
            seen.append((type(error).__name__, str(error)))
        return x

    jitted = jit(function)
    return [jitted(X) for _ in range(3)], seen


# ---- Arguments and results


@scenario
def arguments_keep_their_own_meaning(jit):
    class Modular(np.ndarray):
        def __add__(self, other):
            return (np.asarray(self) + other) % 360

    add = jit(lambda a: (a + 20, (a * a).sum()))
    masked = np.ma.array(X, mask=[0, 1, 0])
    arrays = X, np.array([350.0]).view(Modular), np.eye(2).view(np.matrix) + 1, masked, X * 1j
    return [add(array) for array in arrays]


@scenario
def arrays_of_other_libraries_keep_their_own_meaning(jit):
    pd, torch = pytest.importorskip("pandas"), pytest.importorskip("torch")
    spread = jit(lambda t: t.std())
    frame = pd.DataFrame(np.arange(6.0).reshape(3, 2))
    return spread(frame).to_dict(), spread(torch.tensor(X)).item(), spread(X)


@compiled_whole
def duck_typing(jit):
    def facts(x, s):
        tests = hasattr(s, "__len__"), hasattr(x, "type"), isinstance(s, collections.abc.Sized)
        tests += type(x) is np.ndarray, type(s) is float, callable(x), np.isscalar(s)
        return x * (s[0] if hasattr(s, "__len__") else s), tests, type(x.sum()).__name__

    facts = jit(facts)
    return [facts(X, s) for s in (2.0, 2, X, np.float64(2), (3, 4))]


@scenario
def byte_order(jit):
    swapped = jit(lambda x: (x.dtype.str, x.view("u1") + 0, x.copy(), x + 0))(X.astype(">f8"))
    return swapped, jit(lambda x: x.view(">u2") + 0)(np.arange(3, dtype="<u2"))


@scenario
def views_and_copies_are_numpys(jit):
    def centre(x):
        y = x.ravel()
        y -= y.mean()
        return y

    def double(x):
        y = x.conj()
        y *= 2
        return x.sum()

    table = np.array([[1.0, 10], [3, 30]])
    return jit(centre)(table[:, 0]), jit(centre)(table.T), jit(double)(X.copy()), table


@compiled_whole
def results_share_memory_as_numpys_do(jit):
    def function(x):
        y = x + 1
        return x, x[1:], x.reshape(3, 1).T, x.copy(), y, y[::-1], y, np.split(y, 3), np.arange(2)

    function = jit(function)
    return X, function(X), function(X)


@scenario
def arguments_that_overlap(jit):
    def shift(a, b):
        a += 1
        return b * 1

    x = np.arange(4.0)
    return jit(shift)(x[1:], x[:-1]), x


@dataclasses.dataclass(frozen=True)
class Result:
    total: float
    rest: tuple = ()


@compiled_whole
def scalars_and_containers_keep_their_types(jit):
    def function(x, k):
        parts = collections.OrderedDict(best=x.max(), first=x[0, ...], k=k * 2, text="fixed")
        return x.sum(), parts, vars(Result(x.mean(), (k > 1, x.size))), {None: [x.argmax()]}

    best = total = jit(function)(X, 2.5)[0]
    total += 1
    result = jit(lambda x: Result(x.sum()))(X)
    return best, json.dumps(round(total, 2)), jit(function)(X, 2), result == Result(6.0)


@compiled_whole
def pythons_integers_do_not_wrap(jit):
    mean = jit(lambda x: x[0] * 9e12 / x.shape[0] ** 3 + math.log(len(x) ** 3))
    big = jit(lambda x, n: x * (n * n * n * n))
    sizes = [mean(np.broadcast_to(1.0, n)) for n in (2, 3, 3_000_000)]
    cube = jit(lambda x: x.shape[0] ** 3)
    return sizes, [cube(np.empty(n, bool)) for n in (2, 3, 3_000_000)], big(X, 2**30)


@compiled_whole
def arrays_are_indexed_by_arrays(jit):
    def scatter(x, unread, places):
        x[places] += 1

    gather, x = jit(lambda x, places: x[places] * 2), X.copy()
    jit(scatter)(x, X, np.array([2]))
    return gather(X, np.array([2, 0])), gather(X, [1]), x


@compiled_whole
def results_are_laid_out_as_numpy_lays_them_out(jit):
    cube = np.arange(24.0).reshape(2, 3, 4)
    functions = [
        lambda x: x * 2 + 1,
        lambda x: (x * 2).T,
        lambda x: x.astype("f4"),
        lambda x: x.copy("F"),
        lambda x: x.sum(1),
        lambda x: np.where(x > 3, x, 0)[None],
        lambda x: np.concatenate([x, x]),
        lambda x: x[:, [0, 1]],
        lambda x: np.einsum("abc,dbc->da", x, x),
        lambda x: np.divmod(x, len(x))[1],
        lambda x: x[x[:, 0, 0] >= 0].T + 1,
    ]
    arrays = cube, cube.T, cube.transpose(1, 0, 2), cube[..., ::2], np.asfortranarray(cube)
    results = [jitted(x) for jitted in map(jit, functions) for x in arrays]
    return [(result, result.ravel("K")) for result in results]


@compiled_whole
def a_long_computation_keeps_its_layout(jit):
    def negate_often(x):
        for _ in range(20):
            for _ in range(3):
                x = -(-(-(-(-(-(-(-x)))))))  # noqa: B002
        return x

    return jit(negate_often)(np.ones((2, 3)).T).strides


@compiled_whole
def a_read_only_view_of_a_new_array_stays_read_only(jit):
    views = jit(lambda x: (np.broadcast_to(x * 2, (2, 3)), np.diagonal(np.outer(x, x))))(X)
    return [(view, view.flags.writeable) for view in views]


@compiled_whole
def a_read_only_array_is_given_another_shape(jit):
    w = np.arange(4.0)
    w.flags.writeable = False
    double = jit(lambda: w * 2)
    before, w.shape = double(), (2, 2)
    return before, double()


@scenario
def a_write_to_an_array_whose_elements_overlap(jit):
    def bump(windows):
        windows[0] += 1
        return windows * 2

    return jit(bump)(np.lib.stride_tricks.as_strided(np.arange(4.0), (3, 2), (8, 8)))


@scenario
def a_constant_is_written_after_a_view_of_it_is_traced(jit):
    def shifted(x):
        table = np.arange(12.0)
        rows = np.reshape(table, (len(x), -1))
        table += 1
        return rows.sum(1) + x

    return list(map(jit(shifted), map(np.ones, (2, 3, 4))))


@scenario
def numpy_reads_a_file_and_draws_at_each_call(jit):
    with tempfile.NamedTemporaryFile() as file:
        add, found = jit(lambda x: x + np.loadtxt(file.name)), []
        for contents in X, -X:
            np.savetxt(file.name, contents)
            found.append(add(X))
    with warnings.catch_warnings(action="ignore"):
        matlib = importlib.import_module("numpy.matlib")
        noisy = jit(lambda x: x + np.asarray(matlib.rand(3)))
        return found, np.array_equal(noisy(X), noisy(X))


@compiled_whole
def print_options_change_between_calls(jit):
    labelled = jit(lambda x: (x + 1, str(np.arange(3) / 3)))
    before = labelled(X)
    with np.printoptions(precision=2):
        return before, labelled(X)


@scenario
def a_read_only_array_is_assigned_to_itself(jit):
    def assign(x):
        x[...] = x
        return x + 1

    frozen = X.copy()
    frozen.flags.writeable = False
    given, captured = jit(assign), jit(lambda: assign(frozen))
    return given(X.copy()), outcome(given, frozen), outcome(captured)


def test_the_date_is_not_compiled_in():
    with pytest.raises(refimpl.TraceError, match="clock"):
        fastpath.jit(lambda x: x + np.array("now", "M8[s]").astype(int), strict=True)(X)


@scenario
def exceptions_and_enums_have_attributes(jit):
    class CountedError(Exception):
        count = 1

    class Unit(enum.Enum):
        METRE = 1

    def count(x):
        CountedError.count += 1
        return x + 1

    Unit.METRE.scale = 2
    counting, scaled = jit(count), jit(lambda x: x * CountedError.count * Unit.METRE.scale)
    found = [scaled(X), counting(X), counting(X), scaled(X)]
    Unit.METRE.scale = 5
    return found, scaled(X)


@scenario
def isinstance_runs_the_code_of_a_metaclass(jit):
    class ByRank(type):
        def __instancecheck__(cls, value):
            return value.ndim == 1

    class Vector(metaclass=ByRank): ...

    class Base(metaclass=abc.ABCMeta): ...  # noqa: B024

    class Layer: ...

    layer = Layer()
    is_base = jit(lambda x: x + isinstance(layer, Base))
    before = is_base(X)
    Base.register(Layer)
    return before, is_base(X), jit(lambda x: x + isinstance(x, Vector))(X)


@scenario
def an_object_is_finalised_when_it_is_dropped(jit):
    events = []

    class Resource:
        def __del__(self):
            events.append("closed")

    def use(x):
        held = Resource()
        y = x * 2
        held = None  # noqa: F841
        events.append("after")
        return y + 1

    jitted = jit(use)
    gc.disable()
    try:
        return jitted(X), jitted(X), list(events)
    finally:
        gc.enable()


@scenario
def a_variable_without_a_value(jit):
    def branch(x, is_set):
        if is_set:
            y = x * 2
        time.time()
        return y

    return outcome(jit(branch), X, False)


@pytest.mark.parametrize(("run", "strict"), SCENARIOS)
def test_jit_does_what_the_function_does(run, strict):
    expected = python_programs.described(run(lambda function: function), [])
    found = run(functools.partial(fastpath.jit, strict=strict))
    assert pformat(python_programs.described(found, [])) == pformat(expected)


def test_random_programs():
    tally = collections.Counter()
    for seed in range(40):
        assert not (report := python_programs.difference(seed, tally=tally)), report
    assert min(tally["whole"], tally["in part"]) >= 10 and tally["none"]


def test_a_traceback_has_the_users_lines():
    def inner(x):
        y = x + 1
        return np.linalg.inv(np.outer(y, y) * 0)

    with pytest.raises(np.linalg.LinAlgError) as caught:
        fastpath.jit(lambda x: inner(x * 2))(X)
    frames = [it for it in traceback.extract_tb(caught.tb) if it.filename == __file__]
    assert [it.name for it in frames[-2:]] == ["<lambda>", "inner"]
    assert frames[-1].line == "return np.linalg.inv(np.outer(y, y) * 0)"

"""Which parts of a function `jit` compiles, what it says of them, and what refuses the rest."""

import functools
import gc
import importlib
import multiprocessing
import pickle
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest

import fastpath
import refimpl
from refimpl.frontends.python.splitting import _Stretch
from tests.contract import assert_same_bits

pytestmark = pytest.mark.usefixtures("compiled")

X = np.array([1.0, 2.0, 3.0])
HISTORY = []
GAIN = 1.0


def ops_of(graphs):
    return [{node.op.name for node in graph.nodes} & {"exp", "sin", "tanh"} for graph in graphs]


def line_of(function, offset):
    return f"test_jit_parts.py:{function.__code__.co_firstlineno + offset}"


def test_the_stretches_around_a_call_are_compiled(compiled):
    def solve(a, b):
        return np.sin(np.linalg.tensorsolve(np.exp(a), b))

    def outer(a, b):
        return np.tanh(solve(a, b))

    jitted = fastpath.jit(outer)
    for k in range(1, 4):
        np.testing.assert_allclose(jitted(np.eye(3) * k, X), outer(np.eye(3) * k, X), 1e-13)
    assert ops_of(compiled) == [{"exp"}, {"sin"}, {"tanh"}]
    explained = fastpath.explain(jitted)
    (cause,) = explained.in_python
    assert "solve" in cause and line_of(solve, 1) in cause and cause in explained
    assert len(explained.compiled) == 3 and not explained.recompiles


@pytest.mark.parametrize(("size", "expected"), [(50_000, [{"exp", "sin"}]), (3, [])])
def test_the_body_of_a_long_loop_is_compiled_once_if_that_gains(compiled, size, expected):
    def iterate(x):
        for i in [*range(70)]:
            x = np.sin(np.exp(-x)) / (i + 1)
        return x

    jitted = fastpath.jit(iterate)
    np.testing.assert_allclose(jitted(np.ones(size)), iterate(np.ones(size)), 1e-13)
    assert ops_of(compiled) == expected
    assert f"is not unrolled, at {line_of(iterate, 1)}" in fastpath.explain(jitted)


def test_each_recompile_has_its_cause(monkeypatch):
    jitted = fastpath.jit(lambda x, mode: x * GAIN if mode == "scale" else x + 1)
    jitted(X, "scale")
    for gain in 2.0, 3.0, 4.0:
        monkeypatch.setitem(globals(), "GAIN", gain)
        jitted(X, "scale")
    jitted(X[:2], "scale"), jitted(X.astype("f4"), "scale"), jitted(X.astype("f4"), "shift")
    causes = [it.partition(": ")[2] for it in fastpath.explain(jitted).recompiles]
    assert causes == [
        "GAIN was 1.0, and is any float",
        "x was f64[3], and is f64[n0]",
        "x was f64[n0], and is f32[n0]",
        "mode was 'scale', and is 'shift'",
    ]
    with pytest.raises(refimpl.InputError, match="what fastpath"):
        fastpath.explain(np.exp)


def assigns_a_global(x):
    global GAIN
    GAIN = 2.0


def assigns_an_attribute(x):
    y = x + 1
    assigns_an_attribute.last = y


def writes_a_captured_array(x):
    y = x + 1
    X[0] += 1
    return y


EFFECTS = [
    (lambda x: print(x.sum()), 0, "print"),
    (lambda x: x + np.random.normal(), 0, "np.random.normal"),
    (lambda x: x + np.random.default_rng().normal(), 0, "default_rng"),
    (lambda x, rng=np.random.default_rng(0): x + rng.normal(), 0, "rng.normal"),  # noqa: B008
    (lambda x: x + random.random(), 0, "random.random"),
    (lambda x: HISTORY.append(1), 0, "changes HISTORY"),
    (lambda x: np.linalg.pinv(np.diag(x)), 0, "pinv"),
    (assigns_a_global, 2, "assignment to GAIN"),
    (assigns_an_attribute, 2, "changes assigns_an_attribute.last"),
]


@pytest.mark.parametrize(("function", "offset", "cause"), EFFECTS)
@pytest.mark.parametrize("run", [refimpl.trace, lambda f, x: fastpath.jit(f, strict=True)(x)])
def test_trace_and_strict_refuse_by_line_and_do_nothing(run, function, offset, cause, capsys):
    with pytest.raises(refimpl.TruefoldError, match=f"{cause}.* at {line_of(function, offset)}"):
        run(function, X)
    assert not (HISTORY or capsys.readouterr().out or vars(assigns_an_attribute)) and GAIN == 1


def test_trace_takes_a_snapshot_but_writes_nothing():
    linalg = pytest.importorskip("scipy.linalg")

    def function(x):
        return x @ linalg.hilbert(3) + np.random.default_rng(0).normal(size=3) * GAIN

    assert_same_bits(refimpl.run(refimpl.trace(function, X), X * 0), function(X * 0))
    with pytest.raises(refimpl.TraceError, match=line_of(writes_a_captured_array, 2)):
        refimpl.trace(writes_a_captured_array, X)
    assert X[0] == 1


def test_a_function_without_source_compiles_whole_or_not_at_all(compiled):
    exec("def f(x):\n y = np.exp(x) * K\n LOUD and print(y)\n return y", names := {"np": np})
    jitted = fastpath.jit(names["f"])
    for names["K"], names["LOUD"] in (1, False), (2, False), (2, True):
        assert_same_bits(jitted(X * 0), np.ones(3) * names["K"])
    assert len(compiled) == 2 and "source cannot be found" in fastpath.explain(jitted)


def test_a_file_that_is_edited_after_its_import_is_not_believed(tmp_path, monkeypatch):
    text = "def f(x):\n    y = x + {}\n    float(y[0])\n    return y\n"
    (path := tmp_path / "edited_module.py").write_text(text.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    function = importlib.import_module("edited_module").f
    del sys.modules["edited_module"]
    path.write_text(text.format(100))
    assert_same_bits(fastpath.jit(function)(X), X + 1)


def test_lambdas_on_one_line_are_told_apart():
    first, second = lambda x: (x + 1) * float(x[0]), lambda x: (lambda y: (y - 1) * float(y[1]))(x)
    for function in first, second:
        assert_same_bits((jitted := fastpath.jit(function))(X), function(X))
        assert fastpath.explain(jitted).compiled


def test_a_function_in_a_notebook_is_split():
    pytest.importorskip("IPython")
    cell = (
        "import numpy as np\nfrom refimpl.frontends.python.jitting import Jitted, Target\n"
        "def f(x):\n    y = np.exp(x)\n    print(y.sum())\n"
        "g = Jitted(f, Target())\ng(np.zeros(2))\nprint(len(g.explain().compiled), g.explain())"
    )
    script = f"import IPython; IPython.InteractiveShell.instance().run_cell({cell!r}, True)"
    shown = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert shown.startswith("2.0\n1 ") and "print cannot be compiled, at In[1]:5" in shown


def test_only_an_array_that_cannot_change_is_a_constant_and_it_is_not_copied(compiled):
    frozen, loose = np.ones((3, 3)), np.ones(3)
    frozen.flags.writeable = False
    jitted = fastpath.jit(lambda x: x @ frozen / len(x) + loose)
    for rows in 2, 3, 4:
        assert_same_bits(jitted(np.ones((rows, 3))), np.full((rows, 3), 3 / rows + 1))
    assert [[it.name for it in graph.inputs] for graph in compiled] == [["x", "loose"]] * 2
    assert all(graph.nodes[0].op.value is frozen for graph in compiled)


def test_arguments_are_not_kept_and_a_dropped_function_frees_what_it_held(compiled):
    def make(w):
        w.flags.writeable = False
        return fastpath.jit(lambda x: (x + w) * float(x[0]) + 1), weakref.ref(w)

    (jitted, weights), x = make(np.ones(3)), np.ones(3)
    jitted(x)
    argument = weakref.ref(x)
    del x
    gc.collect()
    assert argument() is None and weights() is not None
    del jitted, compiled[:]
    gc.collect()
    assert weights() is None


@fastpath.jit(static_argnames="k")
def decorated(x, k=2):
    return x * k


class Model:
    @fastpath.jit
    def apply(self, x):
        return x + 1


def test_jitted_functions_pickle():
    cloudpickle = pytest.importorskip("cloudpickle")
    wrapped = fastpath.jit(functools.partial(np.multiply, 2), strict=True)
    for function in decorated, Model().apply, wrapped:
        expected = function(X)
        assert_same_bits(pickle.loads(pickle.dumps(function))(X), expected)
    copy = pickle.loads(cloudpickle.dumps(fastpath.jit(lambda x: print(x), strict=True)))
    with pytest.raises(refimpl.TraceError, match="print"):
        copy(X)


@pytest.mark.slow
def test_a_pool_of_processes_calls_a_jitted_function():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same_bits(pool.map(decorated, [X, X + 1]), [X * 2, X * 2 + 2])


@pytest.mark.parametrize(
    ("library", "expression", "agrees"),
    [
        ("torch", "(x @ x.T + 1).sum(axis=0) / x.max(), np.std(x), x[1:, 0].mean()", True),
        ("torch", "x.std()", False),
        ("torch", "x.max(1)", False),
        ("torch", "x.transpose(0, 1)", False),
        ("torch", "x.flatten()", False),
        ("torch", "x.argmax() * 0.5", False),
        ("jax.numpy", "x.std(), x.max(1), x.transpose(1, 0) * 2", True),
        ("jax.numpy", "(x * 2).__iadd__(1)", False),
        ("jax.numpy", "(x > 0).sum()", False),
    ],
)
def test_a_method_of_another_librarys_array_means_the_same_or_is_refused(
    library, expression, agrees
):
    function, x = eval(f"lambda x: [{expression}]"), np.float32([[1, 2], [3, 5]])
    foreign = pytest.importorskip(library).asarray(x)
    if agrees:
        for ours, numpys in zip(
            refimpl.run(refimpl.trace(function, foreign), x), function(x), strict=True
        ):
            np.testing.assert_allclose(ours, numpys, 1e-6)
    else:
        with pytest.raises(refimpl.TraceError, match=r"may not mean .* np\.std"):
            refimpl.trace(function, foreign)


def test_a_function_that_indexes_by_data_is_compiled_whole():
    x, rows = np.arange(6.0), np.array([4, -1, 0])
    jitted = fastpath.jit(lambda x, rows: x[rows][:2], strict=True)
    assert_same_bits(jitted(x, rows), x[rows][:2])


@pytest.fixture
def runs(monkeypatch):
    """The size of the largest input of each run of a program."""
    sizes = []

    def compile(graph, **_):
        def run(*inputs):
            sizes.append(max(map(np.size, inputs)))
            return refimpl.run(graph, *inputs)

        return run

    monkeypatch.setattr("fastpath.tracing.compile", compile)
    return sizes


def test_a_body_that_was_compiled_for_large_arrays_leaves_small_ones_to_numpy(runs):
    def relax(x, progress):
        for step in range(3):
            x = x + 0.01 * x * (1 - x)
            progress["step"] = step
        return x

    jitted = fastpath.jit(relax)
    for size in 30_000, 20_000, 4, 25_000:
        x = np.linspace(0, 1, size)
        assert_same_bits(jitted(x, {}), relax(x, {}))
    assert set(runs) == {30_000, 20_000, 25_000}


class Field:
    def __init__(self, u):
        self.u = u


@pytest.mark.parametrize(
    ("hold", "read"),
    [(Field, lambda it: it.u), (lambda u: {"u": u}, lambda it: it["u"])]
    + [(hold, lambda it: it[0]) for hold in (lambda u: [u], lambda u: (u,))],
)
def test_a_trial_with_small_arrays_in_an_object_does_not_keep_large_ones_in_python(
    runs, hold, read
):
    def relax(state, log):
        for step in range(3):
            log.append(step)
            read(state)[...] = np.sqrt(read(state) * 2 + 1)

    jitted = fastpath.jit(relax)
    for size in 4, 30_000:
        ours, theirs = (hold(np.linspace(0, 1, size)) for _ in range(2))
        jitted(ours, []), relax(theirs, [])
        assert_same_bits(read(ours), read(theirs))
    assert runs == [30_000] * 3


def test_a_loop_that_gains_nothing_goes_on_as_plain_python(monkeypatch):
    def sample(x, generator, log):
        for i in range(300):
            try:
                if (draw := generator.random()) < 0.3:
                    continue
                log.append(late if i % 7 == 0 else 1 / (i % 5))  # noqa: F821
            except Exception as error:
                log.append(type(error))
            for _ in range(3):
                if generator.random() < 0.3:
                    break
            else:
                x[i % 3] += draw
            if i > 280:
                break
        while generator.random() < 2:
            if (i := i + 1) == 500:
                return i, draw
        return (late := 0), late

    attempts, attempt = [], _Stretch.attempt
    monkeypatch.setattr(_Stretch, "attempt", lambda *args: attempts.append(1) or attempt(*args))
    ours, theirs = ((X.copy(), random.Random(0), []) for _ in range(2))
    assert fastpath.jit(sample)(*ours) == sample(*theirs)
    assert_same_bits(ours[0], theirs[0])
    assert ours[2] == theirs[2] and UnboundLocalError in ours[2]
    assert len(attempts) < 500  # fewer than there are steps


def test_a_loop_whose_work_starts_late_is_compiled_from_then_on(runs):
    def warm_up(x, flags):
        for _ in range(40):
            if flags.pop():
                x = np.sqrt(x * 2 + 1)
        return x

    x, flags = np.ones(30_000), [True] * 20 + [False] * 20
    assert_same_bits(fastpath.jit(warm_up)(x, flags.copy()), warm_up(x, flags))
    assert len(runs) == 8  # from step 32


def test_a_large_nest_of_loops_that_cannot_be_compiled_is_not_unrolled(compiled):
    def matches(x, first, second):
        for i in range(len(first)):
            for j in range(len(second)):
                if first[i] == second[j]:
                    x[i] += j
        return x

    arguments = "ACGT" * 5, "GATT" * 5
    assert_same_bits(
        fastpath.jit(matches)(np.zeros(20), *arguments), matches(np.zeros(20), *arguments)
    )
    assert not compiled


def test_a_cause_is_given_once_however_deep_it_lies():
    def nested(x):
        for value in x:
            if value > 0:  # noqa: SIM102
                if value > 1:
                    print(value)

    once = r"^this \w+ cannot be compiled \(the call of print"
    with pytest.raises(refimpl.TraceError, match=once) as caught:
        fastpath.jit(nested, strict=True)(X)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)  # as a pool does

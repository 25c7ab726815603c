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

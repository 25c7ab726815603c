import numpy as np
import pytest
from numpy.testing import assert_array_equal

import refimpl
from refimpl import TensorType
from refimpl.cli.main import main
from refimpl.errors import GraphError, InputError, KernelError, MissingKernelError
from refimpl.schemas.registry import DEFINITIONS
from tests.custom_ops import X, bump_op, calls_in, extremes_op, own_registry, scale_op, shift_op

__all__ = ["own_registry"]


def eager(function, *arrays):
    return function(*arrays)


def traced(function, *arrays):
    return refimpl.run(refimpl.trace(function, *arrays), *arrays)


def through_text(function, *arrays):
    graph = refimpl.parse(str(refimpl.constant_fold(refimpl.trace(function, *arrays))))
    return refimpl.run(graph, *arrays)


ROUTES = pytest.mark.parametrize("route", [eager, traced, through_text])


@ROUTES
def test_functional_ops(route):
    scale, extremes = scale_op(), extremes_op()
    top, places = route(lambda x: extremes(scale(scale(x), k=-0.1)), X)
    assert_array_equal(top, (X * 2 * -0.1).max(1), strict=True)
    assert_array_equal(places, [2] * 4)


@ROUTES
def test_writes_reach_the_callers_arrays(route):
    bump, shift = bump_op(), shift_op()

    def function(x, out):
        before = x + 0
        assert bump(x[1], 10).base is x if route is eager else bump(x[1], 10) is not None
        assert shift(x, out=out) is out
        return before

    x, out, expected = X.copy(), np.zeros_like(X), X + np.float32([[0], [10], [0]])
    assert_array_equal(route(function, x, out), X)
    assert_array_equal(x, expected)
    assert_array_equal(out, expected + 1)


@ROUTES
def test_every_type_of_argument(route):
    seen = []

    @refimpl.custom_op(
        "demo::all(Tensor[] xs, Tensor? bias, Tensor?[] holes, Tensor(a!)[] sinks, int[2] pair=3, "
        "float[]? fs=None, str mode='a\\'b', Scalar s=1, bool flag=False, ScalarType? dtype=None, "
        "MemoryFormat format=contiguous_format, Device device='cpu') -> Tensor[]"
    )
    def op(xs, bias, holes, sinks, *rest):
        seen.append((bias, holes[0], *rest))
        sinks[1][...] = holes[1]
        return [x.astype(rest[5]) for x in xs]

    op.type_rule(lambda xs, *rest: [TensorType(rest[8], x.shape) for x in xs])
    sink = np.zeros(4, np.float32)
    first, second = route(
        lambda x, sink: op(
            [x, x[0]], None, [None, x[2]], [+x, sink], fs=[-0.0, np.inf], dtype="long"
        ),
        *(X, sink),
    )
    assert_array_equal(first, X.astype(np.int64), strict=True)
    assert second.shape == (4,) and sink.tolist() == X[2].tolist()
    plain = (3, 3), (-0.0, np.inf), "a'b", 1, False, np.dtype("int64"), "contiguous_format", "cpu"
    assert repr(seen) == repr([(None, None, *plain)])


def test_sizes_stay_symbolic_in_types_and_symint_arguments():
    op = refimpl.custom_op(
        "demo::repeat(Tensor x, SymInt count) -> Tensor",
        type_rule=lambda x, count: TensorType(x.dtype, (x.shape[0] * count,)),
        reference=np.repeat,
    )
    graph = refimpl.trace(lambda x: op(x, x.shape[0] + 1), TensorType("int64", ["n"]))
    for length in 0, 3:
        x = np.arange(length)
        assert_array_equal(refimpl.run(refimpl.parse(str(graph)), x), np.repeat(x, length + 1))


def test_an_out_tensor_of_the_wrong_type_is_refused_now_or_when_the_graph_runs():
    shift = shift_op()
    for out in np.zeros((3, 5), np.float32), np.zeros((3, 4)):
        with pytest.raises(GraphError, match=r"'out' of demo::shift.out must be f32\[3, 4\]"):
            shift(X, out=out)
    types = TensorType("float32", ["n"]), TensorType("float32", ["m"])
    graph = refimpl.trace(lambda x, out: shift(x, out=out), *types)
    with pytest.raises(InputError, match=r"'out' of demo::shift\.out must be"):
        refimpl.run(graph, X[0], X[:, 0].copy())


def test_bad_calls_and_definitions():
    scale, bump, shift = scale_op(), bump_op(), shift_op()
    for call, problem in [
        (lambda: scale(), "'x' is missing"),
        (lambda: scale(X, "2"), "'k' must be float"),
        (lambda: scale(X, 1.0, 2), "too many"),
        (lambda: scale(X, j=1), "no argument 'j'"),
        (lambda: scale(None), "'x' must be Tensor"),
        (lambda: shift(X), "'out' is missing"),
        (lambda: bump(X.copy(), 1.5), "'by' must be int"),
        (lambda: bump([1, 2]), "must be a writable array"),
        (scale_op, "already registered"),
        (lambda: scale.reference(abs), "already has a reference"),
        (lambda: refimpl.custom_op("f() -> ()"), "needs a namespace"),
        (lambda: refimpl.custom_op("a::f() -> int"), "cannot return int"),
        (lambda: refimpl.custom_op("a::f(Tensor(a) x) -> Tensor(a)"), "which is a view"),
    ]:
        with pytest.raises(refimpl.TruefoldError, match=problem):
            call()
    with pytest.raises(InputError, match=r"'k' must be float.*at test_custom_ops.py:\d+"):
        refimpl.trace(lambda x: scale(x, "2"), X)


def test_writes_drive_folding_merging_and_dead_code():
    scale, bump, log = scale_op(), bump_op(), []
    note = refimpl.custom_op("demo::note(Tensor x) -> ()", reference=lambda x: log.append(x.sum()))

    def function(x, counter):
        weight = bump(scale(X))  # constants alone, so both fold
        scale(x, 3.0), bump(x.copy(), 7)  # nothing reads these
        first, again = scale(counter), scale(counter)
        bump(counter), bump(counter)  # the same call twice, but not on the same contents
        note(X), note(X)
        return weight * x, first + again, scale(counter)

    graph = refimpl.constant_fold(refimpl.trace(function, X, X))
    assert calls_in(graph) == [f"demo::{it}" for it in "scale bump_ bump_ note note scale".split()]  # noqa: SIM905
    assert not log
    counter = X.copy()
    assert_array_equal(refimpl.run(graph, X, counter), [(X * 2 + 1) * X, 4 * X, (X + 2) * 2])
    assert_array_equal(counter, X + 2)
    assert log == [X.sum()] * 2


def test_an_op_with_only_a_type_rule_traces_and_folds_but_does_not_run():
    one, two = (
        refimpl.custom_op(
            f"demo::{name}(Tensor x) -> Tensor", type_rule=lambda x: TensorType("int8", x.shape[1:])
        )
        for name in ("one", "two")
    )
    graph = refimpl.constant_fold(refimpl.trace(lambda x: one(X) + two(x), X))
    assert graph.outputs[0].type == TensorType("int8", [4])
    with pytest.raises(MissingKernelError, match=r"demo::one has no NumPy.*demo::two has no NumPy"):
        refimpl.run(graph, X)


@pytest.mark.parametrize("name", ["model.npz", "model.graph"])
def test_a_file_loads_without_its_ops_and_a_run_lists_them_all(name, tmp_path):
    scale, extremes = scale_op(), extremes_op()
    refimpl.save(refimpl.trace(lambda x: extremes(scale(x, 0.1)), X), tmp_path / name)
    DEFINITIONS.clear()
    graph = refimpl.constant_fold(refimpl.load(tmp_path / name))
    with pytest.raises(MissingKernelError, match=r"scale is not registered.*extremes is not reg"):
        refimpl.run(graph, X)
    refimpl.custom_op("demo::scale(Tensor x, int k) -> Tensor"), extremes_op()
    with pytest.raises(MissingKernelError, match=r"is registered as demo::scale\(Tensor x, int k"):
        refimpl.run(graph, X)
    del DEFINITIONS["demo::scale"]
    scale_op()
    assert_array_equal(refimpl.run(graph, X)[0], (X * 0.1).max(1))


def test_a_damaged_node_is_refused():
    scale = scale_op()
    text = str(refimpl.trace(lambda x: scale(x), X))
    for old, new in [
        ("x=%0", "x=%1"),
        ("k=2.0", "k=%0"),
        ("%0, k=", "%0, j="),
        ("->", ""),
        ("[f32]", "[]"),
    ]:
        assert old in text
        with pytest.raises(GraphError, match="line 3"):
            refimpl.parse(text.replace(old, new))
    lying = refimpl.parse(text.replace("[[3, 4]]", "[[3, 1]]").replace("0: f32[3, 4]", "0"))
    with pytest.raises(GraphError, match=r"type rule of demo::scale gives \[f32\[3, 4\]\]"):
        refimpl.run(lying, X)


def test_pictures_and_the_debugger_use_the_ops_name(capsys, tmp_path):
    scale = scale_op()
    graph = refimpl.trace(lambda x: scale(x, 0.5), X)
    refimpl.draw(graph).save(tmp_path / "graph.dot")
    assert "demo::scale" in (picture := (tmp_path / "graph.dot").read_text()) and "k=0.5" in picture
    with refimpl.debug("print", kernels="demo::scale*"):
        refimpl.run(graph, X)
    assert "demo::scale@test_custom_ops.py" in "".join(capsys.readouterr())


def writing(x):
    x += 1
    return x * 1


@pytest.mark.parametrize(
    ("reference", "problem"),
    [
        (lambda x: x[0] * 1, r"gave [f32[4]], but its type rule says [f32[3, 4]]"),
        (lambda x: x.astype(float), "gave [f64[3, 4]]"),
        (writing, "it writes to 'x'"),
        (lambda x: x[::-1], "result 0 shares memory with 'x'"),
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_check_holds_the_reference_to_the_schema(reference, problem):
    op = refimpl.custom_op(
        "demo::f(Tensor x) -> Tensor", type_rule=lambda x: x, reference=reference
    )
    x = X.copy()
    report = op.check(x)
    assert report.verdict == "wrong" and problem in str(report)
    if "memory" not in problem:
        with pytest.raises(KernelError, match="the reference of demo::f"):
            op(x)
    assert_array_equal(x, X)


def test_check_finds_a_reference_that_depends_on_more_than_its_arguments():
    random = np.random.default_rng(0)
    noisy = refimpl.custom_op(
        "demo::noisy(Tensor x) -> Tensor",
        type_rule=lambda x: x,
        reference=lambda x: x + random.random(x.shape, np.float32),
    )
    report = noisy.check(X)
    assert report.verdict == "wrong" and "a second call gives other results" in str(report)


def test_check_passes_good_references_and_leaves_the_arguments_alone():
    x = X.copy()
    assert bump_op().check(x) and shift_op().check(X, out=x) and extremes_op().check(x)
    assert_array_equal(x, X)


def test_the_command_line_runs_a_module_of_ops(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is put back
    scale = scale_op()
    refimpl.save(refimpl.trace(lambda x: scale(x), X), "model.npz")
    np.save("x.npy", X)
    (tmp_path / "mine.py").write_text("from tests.custom_ops import scale_op\nscale_op()")
    (tmp_path / "broken.py").write_text("1 / 0")
    run = ["run", "model.npz", "--backend", "reference", "-i", "x.npy", "-o", "y.npz"]
    DEFINITIONS.clear()
    assert main(run) == 1 and "--ops MODULE" in capsys.readouterr().err
    assert main([*run, "--ops", "broken"]) == 1 and "ZeroDivision" in capsys.readouterr().err
    assert main([*run, "--ops", "mine.py"]) == 0
    assert_array_equal(np.load("y.npz")["output0"], X * 2)

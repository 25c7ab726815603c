"""A written model keeps its outputs, its overridable inputs, its state and its checks on data."""

import numpy as np
import onnx
import pytest

import fastpath
import refimpl
from fastpath.plan.planning import Plan
from refimpl import TensorType
from refimpl.cli.main import main
from refimpl.frontends.shared.assertions import assert_all
from refimpl.ops.control import If, While
from refimpl.passes.regions import close_regions, record_region, scan
from refimpl.tensor import Tensor
from tests.contract import assert_same_bits, build
from tests.onnx_runtimes import assert_equal, in_onnx_runtime, written

X = np.float32([[1, 2], [3, 4]])


def parsed(body, ir_version=8):
    return onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : 18]> m {body}')


def rewritten(model, **options):
    return written(refimpl.constant_fold(refimpl.from_onnx(model), **options))


def names(infos):
    return [info.name for info in infos]


@pytest.fixture(params=["memory", "npz", "twice", "command"])
def rewrite(request, tmp_path):
    """The ways from a model to a folded model."""

    def through_npz(model):
        refimpl.save(refimpl.from_onnx(model), tmp_path / "m.npz")
        return written(refimpl.constant_fold(refimpl.load(tmp_path / "m.npz")))

    def by_command(model):
        onnx.save(model, tmp_path / "in.onnx")
        assert main(["fold", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx")]) == 0
        onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
        return onnx.load(tmp_path / "out.onnx")

    ways = {"npz": through_npz, "twice": lambda it: rewritten(rewritten(it)), "command": by_command}
    return ways.get(request.param, rewritten)


def test_sequences_and_optionals_stay_outputs_of_their_own(rewrite):
    model = parsed("""(float[2, 2] x) => (seq(float[2]) neg, float[2, 2] y, seq(int64[?]) empty,
        optional(float[2, 2]) some, optional(float[2]) nothing, optional(seq(float[2])) rows,
        seq(float[2, 2]) twice, float[2, 2] x) {
        neg = SplitToSequence<keepdims=0>(x)  n = Neg(x)  y = Abs(n)
        empty = SequenceEmpty<dtype=7>()  some = Optional(n)  nothing = Optional<type=float[2]>()
        rows = Optional(neg)  twice = SequenceConstruct(x, x) }""")
    after = rewrite(model)
    assert after.graph.output == model.graph.output
    expected = [list(X), X, [], -X, None, list(X), [X, X], X]
    assert_same_bits(in_onnx_runtime(model, X), expected)
    assert_same_bits(in_onnx_runtime(after, X), expected)


def test_a_model_whose_only_output_is_an_empty_sequence():
    model = parsed("(float[2, 2] x) => (seq(float[2]) s) { s = SequenceEmpty() }")
    assert in_onnx_runtime(rewritten(model), X) == [[]]


def test_other_outputs_are_not_taken_for_the_models():
    model = parsed("(float[2, 2] x) => (seq(float[2]) s) { s = SplitToSequence<keepdims=0>(x) }")
    text = str(refimpl.from_onnx(model)).replace('"s[1]"', '"second"')
    assert names(written(refimpl.parse(text)).graph.output) == ["s[0]", "second"]


WEIGHTED = """(float[2, 2] x, float[2] w, float[2] ones, float[1] unread)
    => (float[2, 2] y, float[2] w)
    <float[2] w = {3, 4}, float[2] ones = {1, 1}, float[1] unread = {0}, float two = {2}>
    { k = Neg(w)  m = Neg(two)  s = Mul(k, m)  p = Mul(x, ones)  y = Add(p, s) }"""
OTHER = np.float32([10, 20])


def test_overridable_inputs_stay_overridable(rewrite):
    model = parsed(WEIGHTED)
    after = rewrite(model)
    assert after.graph.input == model.graph.input
    assert [node.op_type for node in after.graph.node].count("Neg") == 1
    for overrides in {}, {"w": OTHER}, {"ones": OTHER, "unread": OTHER[:1]}:
        assert_equal(in_onnx_runtime(after, X, **overrides), in_onnx_runtime(model, X, **overrides))


def test_a_graph_runs_with_the_defaults_unless_it_is_frozen_to_others():
    model = parsed(WEIGHTED)
    graph = refimpl.from_onnx(model)
    assert names(graph.inputs) == ["x"]
    program = fastpath.compile(graph)
    assert_equal(program(X), in_onnx_runtime(model, X))
    assert refimpl.check(graph, program, X).verdict == "pass"
    expected, frozen = in_onnx_runtime(model, X, w=OTHER), refimpl.freeze(graph, w=OTHER)
    assert_equal(refimpl.run(frozen, X), expected)
    assert names(written(frozen).graph.input) == ["x", "ones", "unread"]
    prepared = refimpl.onnx_backend.prepare(model)
    assert_equal(prepared.run({"w": OTHER, "x": X}), expected)
    assert_equal(prepared.run([X]), in_onnx_runtime(model, X))


@pytest.mark.parametrize("make", [refimpl.Interpreter, fastpath.compile])
def test_a_call_may_override_a_default(make):
    model = parsed(WEIGHTED)
    executor = make(refimpl.from_onnx(model))
    for overrides in {"w": OTHER}, {}, {"w": -OTHER}, {"ones": OTHER, "w": OTHER}:
        assert_equal(executor(X, **overrides), in_onnx_runtime(model, X, **overrides))
    with pytest.raises(refimpl.InputError, match="no input named 'two'"):
        executor(X, two=OTHER)


@pytest.mark.parametrize("make", [refimpl.Interpreter, fastpath.compile])
def test_a_call_that_overrides_a_default_shares_the_state(make):
    graph = refimpl.from_onnx(
        parsed("""(float[2] w) => (float[2] y) <float[2] w = {0, 0}>
        { r = RandomUniform<shape=[2]>()  y = Add(r, w) }""")
    )
    plain, mixed = make(graph), make(graph)
    for overrides in {}, {"w": OTHER}, {}, {"w": OTHER}:
        assert_equal(mixed(**overrides), [plain()[0] + overrides.get("w", 0)])


def test_a_program_from_the_cache_takes_overrides_too(tmp_path):
    onnx.save(model := parsed(WEIGHTED), path := tmp_path / "m.onnx")
    for _ in range(2):
        assert_equal(fastpath.compile(path)(X, w=OTHER), in_onnx_runtime(model, X, w=OTHER))


def test_defaults_fold_on_request_and_before_ir_version_4():
    for after in rewritten(parsed(WEIGHTED), freeze_defaults=True), rewritten(parsed(WEIGHTED, 3)):
        assert names(after.graph.input) == ["x"]
        assert [node.op_type for node in after.graph.node if node.op_type != "Identity"] == ["Add"]
        assert_equal(in_onnx_runtime(after, X), in_onnx_runtime(parsed(WEIGHTED), X))


def test_the_command_freezes_defaults_on_request(tmp_path):
    source, target = tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnx.save(parsed(WEIGHTED), source)
    assert main(["fold", str(source), "-o", str(target), "--freeze-defaults"]) == 0
    assert names(onnx.load(target).graph.input) == ["x"]


def test_a_default_is_a_constant_after_a_size_from_data():
    model = parsed("""(float[2, 2] x, bool[2] keep, float[2] w) => (float[?, 2] y)
        <float[2] w = {3, 4}> { rows = Compress<axis=0>(x, keep)  y = Mul(rows, w) }""")
    graph = refimpl.from_onnx(model)
    assert_equal(fastpath.compile(graph)(X, [False, True]), [X[1:] * np.float32([3, 4])])
    assert [3, 4] in [array.ravel().tolist() for array in Plan(graph).constants.values()]


@pytest.mark.parametrize(
    ("op_type", "default", "other"), [("Reshape", "4, 1", [1, 4]), ("ReduceSum", "0, 1", [1, 1])]
)
@pytest.mark.parametrize("rewrite", ["memory", "npz", "twice"], indirect=True)
def test_a_default_that_shapes_the_graph_is_guarded(op_type, default, other, rewrite):
    model = parsed(f"""(float[2, 2] x, int64[2] s) => (float[?, ?] y)
        <int64[2] s = {{{default}}}> {{ t = Abs(s)  y = {op_type}(x, t) }}""")
    after = rewrite(model)
    assert_equal(in_onnx_runtime(after, X), in_onnx_runtime(model, X))
    assert not refimpl.from_onnx(model).bound_symbols
    with pytest.raises(Exception, match="input 's' must keep its default"):
        in_onnx_runtime(after, X, s=np.int64(other))
    with pytest.raises(ValueError, match="input 's' must keep its default"):
        refimpl.run(refimpl.freeze(refimpl.from_onnx(model), s=other), X)


@pytest.mark.parametrize(("other_arm", "stays"), [("Abs(x)", True), ("ReduceSum(x)", False)])
def test_an_overridable_flag_chooses_a_branch(other_arm, stays):
    model = parsed(f"""(float[2, 2] x, bool flag) => (float[?, ?] y) <bool flag = {{1}}> {{
        y = If(flag) <then_branch = t () => (float[?, ?] a) {{ a = Neg(x) }},
                      else_branch = e () => (float[?, ?] b) {{ b = {other_arm} }}> }}""")
    after = rewritten(model)
    assert_equal(in_onnx_runtime(after, X), [-X])
    if stays:
        assert_equal(in_onnx_runtime(after, X, flag=np.array(False)), [X])
    else:
        with pytest.raises(Exception, match="must keep its default"):
            in_onnx_runtime(after, X, flag=np.array(False))


def accumulating():
    def step(total, x, log):
        total += x
        log[:] = total
        return total * 2

    return refimpl.freeze(refimpl.trace(step, X[0], X[0], X[0]), total=X[0])


@pytest.mark.parametrize("executor", [refimpl.Interpreter, fastpath.compile])
def test_state_and_written_inputs_come_back_from_a_file(executor, tmp_path):
    refimpl.save(accumulating(), tmp_path / "first.onnx")
    refimpl.save(refimpl.constant_fold(refimpl.load(tmp_path / "first.onnx")), tmp_path / "m.onnx")
    assert names(onnx.load(tmp_path / "m.onnx").graph.output) == [
        "output0",
        "total_next",
        "log_next",
    ]
    program, log = executor(refimpl.load(tmp_path / "m.onnx")), np.zeros(2, "f")
    for calls in 1, 2, 3:
        total = X[0] + calls * X[1]
        assert_equal([*program(X[1], log), log, program.state["total"]], [2 * total, total, total])


def test_the_backend_interface_has_no_state():
    prepared = refimpl.onnx_backend.prepare(written(accumulating()))
    for _ in range(2):
        assert_equal(prepared.run([X[1], X[1]]), [2 * X.sum(0), X.sum(0), X.sum(0)])


@pytest.mark.parametrize("note", [None, "[", "7", '["other"]'])
def test_a_name_alone_makes_no_state(note):
    model = written(accumulating())
    del model.metadata_props[:]
    if note:
        model.metadata_props.add(key="truefold.state", value=note)
    graph = refimpl.from_onnx(model)
    assert not graph.updates and graph.output_names == ("output0", "total_next", "log_next")


def checked(x):
    assert_all(x > 0, "x must be positive")
    return x


def control(op, functions, carried, *leading):
    builder = (*leading, *carried)[0].builder

    def region(function):
        def on_values(*values):
            return [it.value for it in function(*(Tensor(builder, value) for value in values))]

        return record_region(builder, [it.type for it in carried], on_values)

    graphs, captured = close_regions(*map(region, functions))
    builder.emit_many(op(*graphs), [*(it.value for it in (*leading, *carried)), *captured])


def in_an_arm(x):
    is_long = x.scalar(x.shape[0]) > 1
    control(If, [lambda: checked(x) and [], list], [], is_long)


def in_a_scan(x):
    scan(lambda total, row: [total + checked(row), row], [x.scalar(0)], [x])


def in_a_loop(x):
    control(While, [lambda step: [step < 2], lambda step: checked(x) and [step + 1]], [x.scalar(0)])


def in_a_condition(x):
    def goes_on(step):
        checked(x + (1 - step) * 100)
        return [step < 1]

    control(While, [goes_on, lambda step: [step + 1]], [x.scalar(0)])


@pytest.mark.parametrize("check", [checked, in_an_arm, in_a_scan, in_a_loop, in_a_condition])
def test_a_check_on_data_still_raises(check, capfd):
    """No result depends on the check, nor on the region that holds it."""
    graph = build(lambda x: [check(x), -x][1], TensorType("float32", ["n"]))
    model, good, bad = written(refimpl.constant_fold(graph)), X[0], np.float32([1, -2])
    assert_equal(in_onnx_runtime(model, good), [-good])
    assert not capfd.readouterr().err
    with pytest.raises(Exception, match="RuntimeError: x must be positive"):
        in_onnx_runtime(model, bad)
    for executor in refimpl.Interpreter, fastpath.compile:
        program = executor(refimpl.constant_fold(refimpl.from_onnx(model)))
        assert_equal(program(good), [-good])
        with pytest.raises(refimpl.InputError, match="x must be positive"):
            program(bad)


def test_a_check_that_is_not_reached_does_not_raise():
    model = written(build(lambda x: [in_an_arm(x), -x][1], TensorType("float32", ["n"])))
    assert_equal(in_onnx_runtime(model, np.float32([-1])), [np.float32([1])])


def test_a_check_that_always_fails():
    graph = refimpl.freeze(build(lambda x, y: [checked(y), -x][1], X, X), x1=-X)
    with pytest.raises(Exception, match="x must be positive"):
        in_onnx_runtime(written(refimpl.constant_fold(graph)), X)


@pytest.mark.parametrize(("row", "column"), [(0, 2), (1, -3), (2, 0), (-(2**63), 0)])
def test_an_index_out_of_range_does_not_reach_another_row(row, column):
    def assign(x, i, j):
        y = x.copy()
        y[i, j] = 0
        return y

    for function in assign, lambda x, i, j: x[i, j]:
        model, fine = (
            written(refimpl.trace(function, X, *np.int64([[0], [0]]))),
            np.int64([[-1], [-2]]),
        )
        assert_equal(in_onnx_runtime(model, X, *fine), [function(X, *fine)])
        with pytest.raises(Exception, match="out of data bounds"):
            in_onnx_runtime(model, X, np.int64([row]), np.int64([column]))

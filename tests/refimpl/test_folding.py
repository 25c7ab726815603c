import dataclasses
import tracemalloc

import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

import fastpath
import refimpl
from refimpl import ConstantFolder, TensorType, constant_fold
from refimpl.ir.dims import as_atom
from tests.contract import assert_same_bits
from tests.random_graphs import random_case

X, W = np.array([10.0, 20]), np.array([1.0, 2])
BIG = np.arange(10_000.0).reshape(100, 100)


def frozen(function, *examples, **weights):
    return refimpl.freeze(refimpl.trace(function, *examples, **weights), **weights)


def ops_of(graph):
    return [
        it.op.name for it in graph.nodes if it.op.name not in ("broadcast", "reshape", "constant")
    ]


def constants_of(graph):
    return {it.op.label: it.op.value.tolist() for it in graph.nodes if it.op.name == "constant"}


def run_folder(graph, folder=ConstantFolder, **options):
    folder = folder(graph, **options)
    return folder.run(), folder.report


def reasons(report):
    return {kept.op: kept.reason for kept in report.kept}


CHAIN = frozen(lambda x, w: x + -(w * w), X, w=W)


def test_only_the_end_of_a_chain_is_stored_and_it_keeps_its_source():
    graph, report = run_folder(CHAIN)
    assert constants_of(graph) == {"_frozen_param0": [-1, -4]} and ops_of(graph) == ["add"]
    assert graph.nodes[0].source == CHAIN.nodes[-2].source != ""
    assert (report.before, report.after) == ((3, 16), (1, 16))
    assert "nodes: 3 -> 1" in str(
        report
    ) and "_frozen_param0: f64[2] = neg at test_folding.py" in str(report)


def test_an_intermediate_is_stored_too_if_unfolded_code_reads_it():
    graph = constant_fold(
        frozen(lambda x, w: np.concatenate([x, square := w * w]) + np.tile(-square, 2), X, w=W)
    )
    assert list(constants_of(graph).values()) == [[1, 4], [-1, -4, -1, -4]]


def test_a_weight_that_is_only_reshaped_keeps_its_name():
    graph, report = run_folder(frozen(lambda x, w: x + w, BIG[:, :2], w=W))
    assert constants_of(graph) == {"w": [[1, 2]]} and report.folded == []


def test_names_that_are_taken_are_skipped():
    graph = refimpl.parse("""graph(%_frozen_param0: f64[2]) {
        %0 = constant(value=f64[2](1, 2), label="_frozen_param1") %1 = neg(%0) return (%0, %1) }""")
    assert list(constants_of(constant_fold(graph))) == ["_frozen_param1", "_frozen_param2"]


def test_replace_node_with_constant():
    negation = CHAIN.nodes[-2]
    graph = refimpl.replace_node_with_constant(CHAIN, negation, np.array([5.0, 6]), "mine")
    assert constants_of(graph) == {"mine": [5, 6]} and len(CHAIN.nodes) == 4
    with pytest.raises(refimpl.InputError, match=r"must be \[f64\[2\]\], not \[i64\[2\]\]"):
        refimpl.replace_node_with_constant(CHAIN, negation, np.array([5, 6]))


def test_a_buffer_that_is_written_keeps_counting_and_the_callers_array_does_not():
    def function(w):
        y = np.concatenate([w]) * 2
        w += 5
        return y

    graph = frozen(function, w=(w := W.copy()))
    before = str(graph)
    program = refimpl.Interpreter(constant_fold(graph))
    assert [program().tolist() for _ in range(2)] == [[2, 4], [12, 14]]
    assert str(graph) == before and w.tolist() == [1, 2]


def test_a_weight_stays_exactly_as_long_as_something_reads_it():
    twice = constant_fold(frozen(lambda x, w, same: (x * w, -same), X, w=W, same=W))
    assert list(constants_of(twice).values()) == [[1, 2], [-1, -2]]


def test_a_folded_output_belongs_to_the_caller():
    program = refimpl.Interpreter(
        constant_fold(frozen(lambda x, w, ones: (-w, x * ones), X, w=W, ones=np.ones(2)))
    )
    for result in program(X):
        result[:] = 0
    assert_same_bits(program(X), (-W, np.array([10.0, 20])))


def test_growth_is_judged_before_evaluating():
    graph = frozen(lambda w: np.tile(w * w, 10**7), w=W)
    tracemalloc.start()
    folded, report = run_folder(graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (
        peak < 10**6
        and report.after.bytes == 16
        and "past max_growth" in reasons(report)["reshape"]
    )
    assert ops_of(folded) == []


def test_a_larger_budget_stores_more():
    graph = frozen(lambda w: np.tile(w, 1000), w=W)
    assert [run_folder(graph, max_growth=it)[1].after.bytes for it in (4096, 16_000)] == [
        16,
        16_000,
    ]


def test_a_large_intermediate_folds_if_the_end_is_small_and_the_work_is_allowed():
    graph = frozen(lambda w: np.tile(w, 10**5).sum(), w=W)
    assert list(constants_of(constant_fold(graph)).values()) == [300_000]
    assert "past max_work" in str(run_folder(graph, max_work=1000)[1])


@pytest.mark.parametrize(
    ("function", "remaining"),
    [
        (lambda x, w: x @ w.T, ["matmul"]),
        (lambda x, w: x @ w[:, :25] @ w[:, 25:].T[:25], ["matmul", "matmul"]),
        (lambda x, w: x @ w @ w.T, ["matmul", "transpose", "matmul"]),
        (lambda x, w: x * np.exp(w) + np.sin(w), ["exp", "mul", "sin", "add"]),
        (lambda x, w: (x[:20] * w[:20], np.tile(w, 3)), ["slice", "slice", "mul"]),
    ],
)
def test_growth_is_net_of_the_weights_that_go(function, remaining):
    graph, report = run_folder(frozen(function, BIG, w=BIG))
    assert sorted(ops_of(graph)) == sorted(remaining) and report.after.bytes <= report.before.bytes


def test_a_node_that_raises_stays_and_its_operands_fold():
    graph, report = run_folder(frozen(lambda w, at: (-w)[at + 1] * 2, w=W, at=np.array([0, 4])))
    assert (
        ops_of(graph) == ["gather", "mul"]
        and "index 5 is out of range" in reasons(report)["gather"]
    )
    with pytest.raises(refimpl.BadIndexError):
        refimpl.run(graph)


@pytest.mark.parametrize("hook", ["constraint_fn", "skip_folding_node_fn"])
@pytest.mark.parametrize(
    ("position", "remaining", "stored"),
    [(2, ["neg", "add"], [1, 4]), (1, ["mul", "neg", "add"], [1, 2])],
)
def test_a_veto_applies_during_propagation(hook, position, remaining, stored):
    def test(node):
        return (node is CHAIN.nodes[position]) == (hook == "skip_folding_node_fn")

    graph, report = run_folder(CHAIN, **{hook: test})
    assert ops_of(graph) == remaining and list(constants_of(graph).values()) == [stored]
    assert hook in reasons(report)[remaining[0]]


class NoNegatives(ConstantFolder):
    def insertable_tensor_check(self, array):
        return (array >= 0).all()


def test_a_refused_tensor_is_not_stored_but_still_propagates():
    graph, report = run_folder(
        frozen(lambda x, w: (x + -(w * w) * w, x + abs(-w)), X, w=W), NoNegatives
    )
    assert sorted(ops_of(graph)) == ["add", "add", "mul", "neg"]
    assert "insertable_tensor_check" in reasons(report)["neg"]


def test_subclasses_can_call_nodes_impure_and_see_replacements():
    class Folder(ConstantFolder):
        def is_impure(self, node):
            return node.op.name == "neg" or super().is_impure(node)

        def add_node_replacement(self, node, array):
            super().add_node_replacement(node, array + 100)

    folder = Folder(CHAIN)
    assert list(constants_of(folder.run()).values()) == [[101, 104]]
    assert [node.op.name for node in folder.node_replacements] == ["mul"]


def test_a_skipped_constructor_is_not_stored_but_blocks_nothing():
    graph = refimpl.parse("""graph() { %0 = iota(length=3) %1 = constant(value=i64[3](5, 6, 7))
        %2 = mul(%0, %1) return (%0, %2) }""")
    assert ops_of(skipped := constant_fold(graph)) == ["iota"]
    assert list(constants_of(skipped).values()) == [[0, 6, 14]]
    assert ops_of(run_folder(graph)[0]) == []


def test_random_ops_and_loops_are_never_folded_but_their_bodies_are():
    def function(w, key):
        xp = w.__array_namespace__()
        loop = refimpl.while_loop(lambda a: a[0] < 9, lambda a: a + abs(-xp.asarray(W)), w)
        return refimpl.random_bits(key.copy(), 2), loop

    graph, report = run_folder(frozen(function, w=W, key=np.array(0, np.uint64)))
    assert reasons(report) == {"random_bits": "it is random", "while": "it holds a region"}
    assert ops_of(next(it for it in graph.nodes if it.regions).op.body) == ["add"]


def test_a_constant_branch_is_inlined_and_the_other_arm_never_raises():
    def function(x, w):
        return refimpl.cond(w.sum() > 0, lambda: x + -w, lambda: w[w.astype(int) + 7])

    graph = constant_fold(frozen(function, X, w=W))
    assert ops_of(graph) == ["add"] and list(constants_of(graph).values()) == [[-1, -2]]


def test_the_integer_weight_is_stored_and_the_dequantize_stays():
    graph, report = run_folder(
        refimpl.parse("""graph() {
        %w = constant(value=f32[2](1, -3)) %s = constant(value=f32[](0.5))
        %z = constant(value=i8[](0))
        %q = quantize(%w, %s, %z, axis=0, block=0) %d = dequantize(%q, %s, %z, axis=0, block=0)
        return %d }""")
    )
    assert ops_of(graph) == list(reasons(report)) == ["dequantize"]
    assert constants_of(graph)["_frozen_param0"] == [2, -6]


@pytest.mark.parametrize(
    "function", [lambda w: w.T.astype(ml_dtypes.bfloat16), lambda w: w.astype(ml_dtypes.bfloat16).T]
)
def test_an_int8_weight_keeps_its_cast_to_bfloat16(function):
    graph = constant_fold(frozen(function, w=np.int8([[1, 2, 3]])))
    assert "cast" in ops_of(graph) and graph.nodes[0].op.value.dtype == np.int8


@pytest.mark.parametrize("length", [10**9, "n"])
def test_uniform_values_stay_one_scalar(length):
    def function(x):
        return x + (np.full_like(x, 2) * 3 + 1).reshape(2, -1).T[::-1].reshape(x.shape) * np.ones(
            2, "u1"
        )

    graph = constant_fold(refimpl.trace(function, TensorType("uint8", [length, 2])))
    assert ops_of(graph) == ["add"] and list(constants_of(graph).values()) == [[[7]]]


def test_a_long_chain_of_large_constants_holds_only_a_few():
    def chain(w):
        for step in range(60):
            w = np.sqrt(w + step)
        return w

    graph = frozen(chain, w=(w := np.arange(2.0**18)))
    tracemalloc.start()
    constant_fold(graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * w.nbytes


@settings(max_examples=300)
@given(st.integers(0, 2**32), st.randoms(use_true_random=False))
def test_folding_keeps_every_bit_over_several_calls_and_then_has_nothing_to_do(seed, random):
    case = random_case(seed)
    graph, arrays = (
        with_state(case.graph),
        dict(zip((it.name for it in case.graph.inputs), case.arrays, strict=True)),
    )
    weights = {name: arrays.pop(name) for name in list(arrays) if random.random() < 0.7}
    graph = refimpl.freeze(graph, **weights)
    folded = constant_fold(graph)
    assert str(constant_fold(folded)) == str(folded)
    original, program = refimpl.Interpreter(graph), refimpl.Interpreter(folded)
    ours, theirs = ({name: it.copy() for name, it in arrays.items()} for _ in range(2))
    for _ in range(3):
        assert_same_bits([program(**ours), ours], [original(**theirs), theirs])


def with_state(graph):
    """`graph`, with each input that is not an index updated to the last value of its type."""
    latest = {value.type: value for node in graph.nodes for value in node.outputs}
    written = (it for it in graph.inputs if it.type in latest and it.type.dtype != np.int64)
    plain = (
        it
        for it in written
        if all(isinstance(d, int) or as_atom(d) in graph.symbols for d in it.type.shape)
    )
    return dataclasses.replace(graph, updates={it: latest[it.type] for it in plain})


def layer(x, w, scale, bias):
    return x @ (w * scale).T + bias


def test_the_split_needs_no_weights_and_leaves_untouched_ones_in_the_main_graph():
    types = [TensorType("f8", shape) for shape in (["b", "k"], ["n", "k"], [], ["n"])]
    graph = refimpl.trace(layer, *types)
    constant, main = refimpl.split_constants(graph, lifted=["w", "scale", "bias"])
    assert [it.name for it in constant.inputs] == ["w", "scale"]
    assert [it.name for it in main.inputs] == ["x", "bias", *constant.output_names]
    assert constant.output_names[0].startswith("_FOLDED_CONST_") and ops_of(main) == [
        "matmul",
        "add",
    ]
    tags = refimpl.constant_graph_tag(graph, ["w", "scale", "bias"])
    assert [it.op.name for it, tag in tags.items() if tag == "_CONST_MODULE"][-2:] == [
        "mul",
        "transpose",
    ]
    assert (
        "comes later"
        in reasons(run_folder(graph, lifted_constant_names=["w", "scale"])[1])["transpose"]
    )

    program = fastpath.compile(main)
    for w in BIG, -BIG[::-1]:
        found = program(BIG[:3], BIG[0], *refimpl.run(constant, w, 2.0))
        assert_same_bits(found, layer(BIG[:3], w, 2.0, BIG[0]))


def test_a_lifted_input_that_is_written_is_not_constant():
    constant, main = refimpl.split_constants(refimpl.trace(lambda w: -w.__iadd__(1), W), ["w"])
    assert refimpl.run(constant) == () and refimpl.run(main, w := W.copy()).tolist() == (
        -w
    ).tolist() == [-2, -3]
    with pytest.raises(refimpl.InputError, match="no input named 'v'"):
        refimpl.split_constants(main, ["v"])


@settings(max_examples=200)
@given(st.integers(0, 2**32), st.randoms(use_true_random=False))
def test_any_split_gives_the_same_bits(seed, random):
    case = random_case(seed)
    arrays = dict(zip((it.name for it in case.graph.inputs), case.arrays, strict=True))
    constant, main = refimpl.split_constants(
        case.graph, [it for it in arrays if random.random() < 0.7]
    )
    passed = refimpl.run(constant, *(arrays[it.name] for it in constant.inputs))
    found = refimpl.run(
        main, *(arrays[it.name] for it in main.inputs if it.name in arrays), *passed
    )
    assert_same_bits(found, refimpl.run(case.graph, *case.arrays))


def recurrence(x, w):
    def step(total, row):
        inner = refimpl.cond(row[0] > 10, lambda: row * abs(-w), lambda: -row)
        return total + inner * np.square(w * 2), total

    return refimpl.scan(step, x, np.stack([x, x * 2]))


def test_weights_that_a_region_reads_are_folded_and_split():
    graph = constant_fold(frozen(recurrence, X, w=W))
    assert [4, 16] in constants_of(graph).values()
    assert [it.op.name for it in graph.walk()].count("mul") == 3 and str(
        constant_fold(graph)
    ) == str(graph)
    assert_same_bits(refimpl.run(graph, X), recurrence(X, W))
    constant, main = refimpl.split_constants(refimpl.trace(recurrence, X, W), ["w"])
    assert len(constant.outputs) == 2
    assert_same_bits(refimpl.run(main, X, *refimpl.run(constant, W)), recurrence(X, W))


def test_a_chain_of_constant_branches_folds_at_once_unless_it_is_vetoed():
    def chain(w):
        for _ in [*range(20)]:
            w = refimpl.cond(w.sum() > 5, lambda w: w - 2, lambda w: w + 1, w)
        return w

    folder = ConstantFolder(graph := frozen(chain, w=W))
    assert list(constants_of(folder.run()).values()) == [chain(W).tolist()]
    assert len(folder.node_replacements) == 1
    assert ops_of(constant_fold(graph, lambda node: node.op.name != "if")).count("if") == 20


def test_a_main_graph_splits_again():
    graph = refimpl.trace(lambda w, v: (np.tanh(w), np.tanh(v)), W, W)
    main = refimpl.split_constants(refimpl.split_constants(graph, ["w"])[1], ["v"])[1]
    assert [it.name for it in main.inputs] == ["_FOLDED_CONST_0", "_FOLDED_CONST_1"]

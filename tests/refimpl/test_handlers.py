"""Slots, and the handlers that print, deduplicate, count and type."""

import asyncio
import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refimpl
from refimpl.errors import BadIndexError, GraphError, UnsupportedError
from refimpl.handlers import (
    Buffer,
    DefaultHandler,
    DtypePropagationOpsHandler,
    KernelFormatterHandler,
    MockHandler,
    OpCounterCSE,
    OpsValue,
    SimpleCSEHandler,
    V,
    ValueRangeAnalysis,
    Virtualized,
    WrapperHandler,
    kernels_of,
    ops,
)
from refimpl.ir.dims import symbol
from refimpl.ir.op import OPS, python_name
from refimpl.ir.types import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64
from refimpl.loops.evaluator import evaluate_kernel
from refimpl.loops.indices import Variable
from refimpl.loops.recorder import Recorder
from refimpl.ops.pointwise import Pointwise
from tests.contract import BOUNDED_OPS, EVERY_DTYPE, EXACT_OPS, assert_same_bits

ARITHMETIC = ["add", "sub", "mul", "truediv", "pow", "and_", "or_", "xor", "lshift", "rshift"]
A, B, C = map(OpsValue, "abc")
X, Y, STEP = Buffer(0, FLOAT32), Buffer(1, FLOAT32), Variable(None, 10)


def evaluate(body, *arrays, dtype=None):
    """`body(index, *buffers)` for each index of the first array, by the evaluating handler."""
    arrays = [*arrays, np.zeros(len(arrays[0]), dtype or arrays[0].dtype)]
    buffers = tuple(Buffer(number, it.dtype) for number, it in enumerate(arrays))
    step, recorder = Variable(None, len(arrays[0])), Recorder()
    with V.set_ops_handler(recorder):
        ops.store(buffers[-1], step.expr, body(step.expr, *buffers[:-1]))
    evaluate_kernel(recorder.finish((step,), buffers), arrays, {})
    return arrays[-1]


def deduplicated(body):
    formatter = KernelFormatterHandler()
    with V.set_ops_handler(SimpleCSEHandler(formatter)):
        body()
    return formatter.getvalue().splitlines()


@pytest.mark.parametrize("slot", ["graph", "kernel", "debug", "interpreter"])
def test_a_slot_is_set_on_entry_nests_and_is_restored_by_an_exception(slot):
    setter = getattr(V, f"set_{slot}_handler")
    scope = setter("outer")
    assert not getattr(V, slot)
    with scope:
        with pytest.raises(KeyError), setter("inner"):
            raise KeyError(getattr(V, slot))
        assert getattr(V, slot) == "outer"
    with pytest.raises(AttributeError, match=f"'{slot}' slot is not set.*'name'"):
        _ = getattr(V, slot).name


def test_a_slot_forwards_attributes_and_a_new_thread_sees_its_default():
    slot = Virtualized("words", lambda: "default")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: slot.upper()).result() == "DEFAULT"
        with slot.set_handler("mine"), V.set_ops_handler(DefaultHandler()):
            assert slot.upper() == "MINE"
            assert pool.submit(lambda: slot.upper()).result() == "DEFAULT"
            assert isinstance(pool.submit(V.get_ops_handler).result(), MockHandler)


def test_tasks_do_not_share_slots():
    async def task(name, barrier):
        with V.set_debug_handler(name):
            await barrier.wait()
            seen = V.debug
            await barrier.wait()
        return seen

    async def both():
        barrier = asyncio.Barrier(2)
        return await asyncio.gather(task("a", barrier), task("b", barrier))

    assert asyncio.run(both()) == ["a", "b"]


def test_lowering_sets_the_graph_and_replay_sets_the_kernel(monkeypatch):
    seen, lower = [], Pointwise.lower

    def spy(*arguments):
        seen.append(V.graph.current_node.op.name)
        return lower(*arguments)

    class Extents(DefaultHandler):
        def store(self, *_):
            return [loop.extent for loop in V.kernel.variables]

    graph = refimpl.trace(lambda x: np.sin(-x), np.ones((3, 5)))
    monkeypatch.setattr(Pointwise, "lower", spy)
    assert [it.replay(Extents())[-1] for it in kernels_of(graph)] == [[3, 5], [3, 5]]
    assert seen == ["neg", "sin"] and not V.graph and not V.kernel


@pytest.mark.parametrize(
    "text",
    [
        "(a + b) * c",
        "a + (b * c)",
        "a - (b - c)",
        "-(a / b)",
        "(a < b) == (~c)",
        "(2 * a) >> 1",
        "1 << (a & (b ^ c))",
        "ops.sin(a + b) <= c",
        "ops.load(a, b, mask=c)",
        "ops.round_to(a, format='bf16')",
    ],
)
def test_mock_text_is_the_expression_that_made_it(text):
    assert str(eval(text, {"a": A, "b": B, "c": C, "ops": ops})) == text


def test_mock_calls_a_masked_body_and_gives_a_symbol_for_an_index():
    assert str(ops.masked(A, lambda: B + C, 0)) == "ops.masked(a, b + c, 0)"
    index = 4 * ops.indirect_indexing(A, 7) + 1
    assert str(ops.load("x", index)) == "ops.load(x, 4*ops.indirect_indexing(a, 7) + 1)"


@pytest.mark.parametrize("name", ["sine", "matmul", "pad"])
def test_a_name_that_is_no_kernel_op_is_an_error(name):
    simple = MockHandler, KernelFormatterHandler, OpCounterCSE, ValueRangeAnalysis
    for handler in [*(it() for it in simple), WrapperHandler(MockHandler())]:
        with V.set_ops_handler(handler), pytest.raises(AttributeError, match=name):
            getattr(ops, name)(A)


@pytest.mark.parametrize("name", [*ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne"])
def test_operators_agree_with_numpy_on_either_side(name):
    function = getattr(operator, name)
    x = np.array([1, 2, 3, 4], "f4" if name in ("truediv", "pow") else "i1")
    for call in (lambda it: function(it, 2)), (lambda it: function(x.dtype.type(3), it)):
        found = evaluate(lambda i, a, call=call: call(ops.load(a, i)), x, dtype=call(x).dtype)
        assert_same_bits(found, call(x))


def test_values_refuse_what_would_be_silently_wrong():
    with pytest.raises(TypeError, match="no truth"):
        bool(A < B)
    with pytest.raises(TypeError, match=r"ops\.cast"):
        evaluate(lambda i, a: ops.load(a, i) * 0.5, np.arange(3))


def test_the_formatter_writes_a_line_for_each_call():
    formatter = KernelFormatterHandler()
    with V.set_ops_handler(formatter):
        a = ops.load("x", symbol("i"))
        text = formatter.getvalue(ops.sin(a) + ops.sin(a))
    assert text.splitlines() == [
        "tmp0 = ops.load(x, i)",
        "tmp1 = ops.sin(tmp0)",
        "tmp2 = ops.sin(tmp0)",
        "tmp3 = ops.add(tmp1, tmp2)",
        "return tmp3",
    ]


def test_a_wrapper_overrides_some_ops_and_sees_bare_values():
    class NoSine(WrapperHandler):
        def sin(self, x):
            assert type(x) is str
            return self.inner.cos(x)

    with V.set_ops_handler(NoSine(MockHandler())):
        assert str(ops.masked(A, lambda: ops.sin(B), C) + A) == "ops.masked(a, ops.cos(b), c) + a"


def test_cse_keys_on_structure():
    assert len(deduplicated(lambda: [(A + B) * C, A + (B * C), (A + B) * C])) == 4


def test_cse_keys_on_the_dtype_and_the_bits_of_a_constant():
    constants = [(0.0, FLOAT32), (-0.0, FLOAT32), (0, np.dtype("i4")), (np.nan, FLOAT32)]
    assert len(deduplicated(lambda: [ops.constant(*it) for it in constants * 2])) == 4
    assert len(deduplicated(lambda: [A + 0.0, A + -0.0, A + 0.0])) == 2


def test_a_store_invalidates_the_loads_of_its_buffer_and_is_never_dropped():
    def body():
        for _ in range(2):
            ops.store(X, 0, ops.load(X, 0) + ops.load(Y, 0))
        for _ in range(2):
            ops.store(Y, 0, A, "add")

    calls = [line.split("ops.")[1].split("(")[0] for line in deduplicated(body)]
    assert calls == ["load", "load", "add", "store", "load", "add", "store", "store", "store"]


def test_a_masked_load_is_not_reused_outside_its_mask():
    lines = deduplicated(lambda: [ops.masked(A, lambda: ops.load(X, 0), B), ops.load(X, 0)])
    assert lines[::2] == ["tmp0 = ops.load(buf0, 0, mask=a)", "tmp2 = ops.load(buf0, 0)"]
    with pytest.raises(UnsupportedError, match="masked"):
        deduplicated(lambda: ops.masked(A, lambda: ops.store(X, 0, B), C))


def test_the_counter_counts_distinct_ops():
    with V.set_ops_handler(counter := OpCounterCSE()):
        a = ops.load(X, STEP.expr)
        ops.sin(a) + ops.sin(a)
    count = counter.getvalue()
    assert (count.num_ops, list(count.used_ops)) == (3, ["load", "sin", "add"])
    assert (count.read_buffers, count.nontrivial_read_count) == ((X,), 1)


def test_the_counter_counts_bytes():
    with V.set_ops_handler(counter := OpCounterCSE()):
        scaled = ops.load(X, STEP.expr) * ops.load(Y, 0)
        ops.store(Buffer(2, FLOAT64), STEP.expr, ops.cast(scaled, FLOAT64))
    count = counter.getvalue()
    assert (count.bytes_read, count.bytes_written, count.nontrivial_read_count) == (44, 80, 1)


def test_dtypes_propagate_and_numbers_are_weak():
    with V.set_ops_handler(DtypePropagationOpsHandler()):
        x = ops.load(Buffer(0, FLOAT16), 0)
        values = [2.5 * x, x < 1, ops.select(x < 1, x, x), ops.sort(STEP, x), ops.cast(x, FLOAT64)]
        assert [it.value.dtype for it in values] == [FLOAT16, BOOL, FLOAT16, INT64, FLOAT64]
        with pytest.raises(GraphError, match="differ in type"):
            x + ops.load(X, 0)


def test_every_numpy_function_among_the_ops_has_numpys_dtype():
    records = [it for it in OPS.values() if isinstance(getattr(it, "function", 0), np.ufunc)]
    without_ufunc = {"quot", "pow", "erf", "erfc"}
    assert {record.name for record in records} >= {*EXACT_OPS, *BOUNDED_OPS} - without_ufunc
    for record in records:
        x = np.ones(1, FLOAT32 if "f" in record.kinds else INT64)
        found = getattr(DtypePropagationOpsHandler(), python_name(record.name))(*[x] * record.arity)
        with np.errstate(all="ignore"):
            assert found.dtype == record.function(*[x] * record.arity).dtype


def test_masked_reads_nothing_where_it_is_false_but_select_reads_both_sides():
    def shifted(choose):
        def body(i, a):
            return choose(ops.index_expr(i) < 2, lambda: ops.load(a, i + 1), ops.constant(9, INT64))

        return evaluate(body, np.array([1, 2, 3]))

    assert shifted(lambda *arguments: ops.masked(*arguments)).tolist() == [2, 3, 9]
    with pytest.raises(AssertionError, match="outside"):
        shifted(lambda mask, body, other: ops.select(mask, body(), other))


def test_indirect_indices_wrap_and_are_checked():
    def body(i, a):
        return ops.load(a, ops.indirect_indexing(ops.load(a, i), 3))

    assert evaluate(body, np.array([-1, 0, -2])).tolist() == [-2, -1, 0]
    with pytest.raises(BadIndexError):
        evaluate(body, np.array([0, 3, 0]))


def test_quot_and_rem_follow_c():
    def by_two(name):
        return lambda i, a: getattr(ops, name)(ops.load(a, i), ops.constant(2, INT64))

    assert [evaluate(by_two(it), np.array([-7]))[0] for it in ("quot", "rem")] == [-3, -1]


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_a_kernel_rounds_half_floats_at_every_op(name):
    x = np.array([4096], EVERY_DTYPE[name])
    assert evaluate(lambda i, a: (ops.load(a, i) + 1) - 4096, x)[0] == 0

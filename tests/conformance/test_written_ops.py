"""Every op, written and then run by ONNX Runtime or by ONNX's own reference."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
import pytest

import refimpl
from refimpl.frontends.onnx.specialising import PreparedModel
from refimpl.ir.op import OPS
from refimpl.ir.trees import map_leaves
from refimpl.ir.types import DTYPES, is_half
from refimpl.ops import along_axes, pointwise
from refimpl.ops.rounding import RoundTo
from refimpl.tensor import apply
from tests.conformance.onnx_nodes import all_cases, listed, reason_for
from tests.contract import EXACT_OPS, assert_within_ulps, build, special_values
from tests.onnx_runtimes import assert_equal, in_onnx_reference, in_onnx_runtime, written
from tests.random_graphs import EXACT, random_case


def all_pairs(dtype, arity):
    return [it.ravel() for it in np.meshgrid(*[special_values(dtype)] * arity)]


def is_written(record):
    """A new pointwise op may be refused, until it is given an emitter."""
    arrays = all_pairs(np.dtype("float32" if "f" in record.kinds else "int32"), record.arity)
    try:
        return bool(refimpl.to_onnx(build(lambda *xs: apply(record(), *xs), *arrays)))
    except refimpl.UnsupportedError:
        return False


WRITTEN = [OPS[name] for name in EXACT_OPS]
WRITTEN += [record for record in EXACT if record not in WRITTEN and is_written(record)]


@pytest.mark.parametrize("record", WRITTEN, ids=lambda record: record.name)
def test_exact_ops_on_special_values(record):
    for dtype in (it for it in DTYPES.values() if it.kind in record.kinds):
        arrays = all_pairs(dtype, record.arity)
        model = written(build(lambda *xs: apply(record(), *xs), *arrays))
        assert_equal(in_onnx_runtime(model, *arrays), [record().evaluate(*arrays)], dtype)


@pytest.mark.parametrize("source", DTYPES.values(), ids=str)
def test_casts_on_special_values(source):
    x = special_values(source)
    graph = build(lambda x: [x.astype(it) for it in DTYPES.values()], x)
    assert_equal(in_onnx_runtime(written(graph), x), refimpl.run(graph, x))


@pytest.mark.parametrize("format", ["bf16", "tf32", "tf32/away/flush", "bf16/truncate"])
def test_rounding_and_bits(format):
    x = special_values("float32")
    ops = RoundTo(format), pointwise.Bitcast(np.dtype("int32"))
    graph = build(lambda x: [x.then(op) for op in ops], x)
    assert_equal(in_onnx_runtime(written(graph), x), [ops[0].evaluate(x), x.view("int32")])


@pytest.mark.parametrize("function", [np.log1p, np.expm1, np.arctan2])
def test_functions_that_onnx_lacks(function):
    arrays = all_pairs("float32", function.nin)
    graph = refimpl.trace(lambda *xs: function(*xs), *arrays)
    (found,) = in_onnx_reference(written(graph), *arrays)
    assert_within_ulps(found, function(*(x.astype(float) for x in arrays)), 4)


def test_nan_along_axes():
    def function(x):
        running = np.maximum.accumulate(x, 1)
        return x.max(1), x.min(1), x.argmax(1), x.argmin(1), np.argsort(x, stable=True), running

    x = np.random.default_rng(0).choice(np.float32([np.nan, np.inf, -np.inf, *range(20)]), (30, 37))
    model = written(refimpl.trace(function, refimpl.TensorType("float32", ("rows", "columns"))))
    assert_equal(in_onnx_runtime(model, x), function(x))


def onnx_runtime_rounds_and_wraps(graph):
    """It computes runs of 16-bit floats in float32, and its integer sums and products saturate."""
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    return not any(is_half(it.type.dtype) for it in values) and not any(
        isinstance(node.op, along_axes.Reduce)
        and node.op.kind in ("add", "mul")
        and node.outputs[0].type.dtype.kind in "iu"
        for node in graph.nodes
    )


@pytest.mark.parametrize("first_seed", range(0, 600, 150))
def test_random_graphs(first_seed):
    for seed in range(first_seed, first_seed + 150):
        case = random_case(seed)
        if any(type(it.op) in set(EXACT) - set(WRITTEN) for it in case.graph.walk()):
            continue
        expected = refimpl.run(case.graph, *case.arrays)[0]
        graph = dataclasses.replace(
            case.graph,
            outputs=case.graph.outputs[: len(expected)],
            output_names=case.graph.output_names[: len(expected)],
            structure=list(range(len(expected))),
        )
        run = in_onnx_runtime if onnx_runtime_rounds_and_wraps(graph) else in_onnx_reference
        for variant in graph, refimpl.constant_fold(graph):
            assert_equal(run(written(variant), *case.arrays), expected, f"seed {seed}")


@dataclasses.dataclass
class WrittenFor:
    """A backend that writes the graph, in the writer's own opset, for another runtime to run."""

    run: Callable

    def compile(self, graph):
        model = written(dataclasses.replace(graph, metadata={}))
        return lambda *arrays: map_leaves(self.run(model, *arrays).__getitem__, graph.structure)


def passes_in(run, case):
    return reason_for(case, partial(PreparedModel, backend=WrittenFor(run))) is None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_node_tests_read_and_then_written(stride):
    """Each runtime has gaps of its own, so one that gives the expected values is enough."""
    left_out = {
        *listed("reference"),
        "test_logcumsumexp_bfloat16",  # one runtime misplaces a Scan's rows, one lacks the dtype
        "test_training_dropout_zero_ratio",  # a graph that draws random bits is not written
        "test_training_dropout_zero_ratio_mask",
    }
    cases = [it for it in all_cases() if it.name not in left_out and "_expanded" not in it.name]
    runtimes = in_onnx_reference, in_onnx_runtime
    failing = [it.name for it in cases[::stride] if not any(passes_in(run, it) for run in runtimes)]
    assert failing == []

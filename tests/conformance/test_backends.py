"""A translation must mean what the graph does, or a finding would be ours and not the target's."""

import itertools
import re
import sys

import numpy as np
import pytest

import refimpl
from refimpl.backends.pytorch.emitters import EMITTERS
from refimpl.backends.pytorch.layers import LAYERS
from refimpl.composites import convolution, dense, narrow, normalisation, pooling, statistics
from refimpl.composites.quantisation import Dequantize, DynamicQuantize
from refimpl.interpreter.backend import find_backend
from refimpl.ir.op import OPS, Primitive
from refimpl.ir.types import as_dtype, bfloat16, is_float
from refimpl.ops import along_axes, indexed, pointwise
from refimpl.ops.rounding import RoundTo
from refimpl.tensor import apply, constant
from tests.contract import (
    BOUNDED_OPS,
    EVERY_DTYPE,
    EXACT_OPS,
    assert_same_bits,
    build,
    pairs_of_outputs,
    special_values,
)
from tests.onnx_runtimes import assert_equal
from tests.random_graphs import BOUNDED, EXACT, random_case

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COMPILED = pytest.param("torch.compile", marks=pytest.mark.slow)
PEERS = ["onnxruntime", "onnx.reference", "torch", COMPILED]
TORCH, RANDOM = find_backend("torch"), np.random.default_rng(0)
#: PyTorch has next to no arithmetic for the wider unsigned integers.
COMMON_DTYPES = [it for it in EVERY_DTYPE.values() if it.kind != "u" or it.itemsize == 1]


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def assert_close(found, expected):
    for a, b in pairs_of_outputs(found, expected):
        np.testing.assert_allclose(a.astype(float), b.astype(float), rtol=1e-5, atol=1e-5)


def compare(name, graph, *arrays, by=assert_same_bits):
    by(find_backend(name).compile(graph, 1)(*arrays), refimpl.run(graph, *arrays))


def test_every_primitive_has_an_emitter():
    ours = (it for it in OPS.values() if it.__module__.startswith("refimpl.ops"))
    missing = {it.name for it in ours if issubclass(it, Primitive) and it not in EMITTERS}
    optional = {it.name for it in (*EXACT, *BOUNDED)}  # a new pointwise op may be refused
    assert missing - optional <= {"constant", "random_bits", "custom_call"}
    assert {*EXACT_OPS, *BOUNDED_OPS} <= optional - missing


def emitted(records):
    return pytest.mark.parametrize(
        "record", [it for it in records if it in EMITTERS], ids=lambda record: record.name
    )


@emitted(it for it in EXACT if it is not pointwise.Sqrt)
def test_exact_ops_on_special_values(record):
    for dtype in COMMON_DTYPES:
        if ("f" if is_float(dtype) else dtype.kind) not in record.kinds:
            continue
        pairs = [it.ravel() for it in np.meshgrid(*[special_values(dtype)] * record.arity)]
        if record is pointwise.Rem and is_float(dtype):
            # A fault of PyTorch's: fmod gives NaN where the quotient overflows.
            pairs = [it[~np.isinf(pairs[0] / pairs[1]) | (pairs[1] == 0)] for it in pairs]
        compare("torch", build(lambda *xs: apply(record(), *xs), *pairs), *pairs)


@emitted([*BOUNDED, pointwise.Sqrt])
def test_functions(record):
    arrays = [2 * normal(50) for _ in range(record.arity)]
    compare("torch", build(lambda *xs: apply(record(), *xs), *arrays), *arrays, by=assert_close)


@pytest.mark.parametrize("source", EVERY_DTYPE.values(), ids=str)
def test_casts_on_special_values(source):
    just_past_ties = [1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 2**30 + 2**22 + 1]
    x = np.append(special_values(source), np.array(just_past_ties).astype(source))
    if source.kind in "iu":
        x = np.append(x, np.array([2**62 + 2**54 + 1, -(2**62 + 2**54 + 1)]).astype(source))
    compare("torch", build(lambda x: [x.astype(it) for it in EVERY_DTYPE.values()], x), x)


def test_rounding_and_narrow_dtypes():
    def function(x):
        rounded = [x.then(RoundTo(it)) for it in ("bf16", "tf32/away/flush", "bf16/truncate")]
        packed = [narrow.convert(x, as_dtype(it)) for it in ("float8_e5m2", "int4")]
        return rounded, [narrow.convert(it, x.dtype) for it in packed]

    x = np.append(special_values("float32"), normal(100))
    compare("torch", build(function, x), x)


def has_only_our_roundings(graph):
    """PyTorch's square root can be an ulp out, and it scatters 16-bit floats in float32."""
    return not any(
        isinstance(node.op, pointwise.Sqrt)
        or (isinstance(node.op, indexed.Scatter) and node.inputs[0].type.dtype.itemsize == 2)
        for node in graph.nodes
    )


@pytest.mark.parametrize(
    ("name", "seeds"),
    [("torch", range(250)), pytest.param("torch.compile", range(20), marks=pytest.mark.slow)],
)
def test_random_graphs(name, seeds):
    backend = find_backend(name)
    for seed in seeds:
        case = random_case(seed)
        if has_only_our_roundings(case.graph):
            try:
                found = backend.compile(case.graph, 1)(*case.arrays)
            except refimpl.UnsupportedError as error:
                assert re.search("UInt(16|32|64)", str(error), re.IGNORECASE), f"seed {seed}"
                continue
            # The sign of a sum of products that is zero depends on their order.
            has_matmul = any(isinstance(it.op, along_axes.Matmul) for it in case.graph.nodes)
            assert_same = assert_equal if has_matmul else assert_same_bits
            assert_same(found[0], refimpl.run(case.graph, *case.arrays)[0], f"seed {seed}")


EVEN, UNEVEN = ((2, 1), (1, 1), (1, 1), (1, 1)), ((1, 2), (0, 2), (1, 0), (2, 1))
IMAGE, HEADS = (2, 4, 7, 6), [(2, 4, 5, 8), (2, 2, 6, 8), (2, 2, 6, 3)]
#: The op, its operands (a shape, or a constant), and the function of PyTorch's that it must use.
LAYER_CASES = [
    (statistics.Mean((0, 2)), [IMAGE], ".mean("),
    (statistics.Mean(()), [IMAGE], None),
    (statistics.Softmax(1), [IMAGE], "torch.softmax"),
    (normalisation.LayerNorm(2), [IMAGE, 0.1, (7, 6), (7, 6)], "F.layer_norm"),
    (normalisation.LayerNorm(2), [IMAGE, 0.1, (4, 1, 1)], None),
    (normalisation.RmsNorm(3), [IMAGE, 0.1, (6,)], "F.rms_norm"),
    (normalisation.RmsNorm(3), [IMAGE, 0.1, (6,), (6,)], None),
    (normalisation.BatchNorm(), [IMAGE, 9.0, (4,), (4,), (4,), (4,)], "F.batch_norm"),
    (normalisation.GroupNorm(2), [IMAGE, 0.1, (4,), (4,)], "torch.group_norm"),
    (dense.Linear(), [IMAGE, (3, 6), (3,)], "F.linear"),
    (dense.Linear("bf16"), [IMAGE, (3, 6), (1,)], None),
    (dense.Gelu(), [IMAGE], "F.gelu"),
    (dense.Gelu(True), [IMAGE], '"tanh"'),
    (dense.Attention(), [*HEADS, 0.3, np.tri(5, 6, -1, bool)], "scaled_dot_product_attention"),
    (dense.Attention(True), [*HEADS, 0.3], "is_causal"),
    (dense.Attention(True), [*HEADS, 0.3, (5, 6)], None),
    (convolution.Conv(*EVEN, 2), [IMAGE, (6, 2, 3, 2)], "F.conv2d"),
    (convolution.Conv(*UNEVEN, 1), [IMAGE, (3, 4, 2, 3)], "F.conv2d"),
    (pooling.MaxPool(*EVEN, (3, 2)), [IMAGE], "F.max_pool2d"),
    (pooling.MaxPool(*UNEVEN, (2, 2)), [IMAGE], "F.max_pool2d"),
    (pooling.AveragePool(*EVEN, (3, 2)), [IMAGE], "F.avg_pool2d"),
    (pooling.AveragePool(*UNEVEN, (2, 3)), [IMAGE], None),
]


def layer(op, operands, dtype=np.float32):
    arrays = [normal(*it).astype(dtype) for it in operands if isinstance(it, tuple)]

    def function(*inputs):
        given, builder = iter(inputs), inputs[0].builder
        stored = (np.float32(it) if isinstance(it, float) else it for it in operands)
        x, *rest = (
            next(given) if isinstance(it, tuple) else constant(builder, it) for it in stored
        )
        return x.then(op, *rest)

    return build(function, *arrays), arrays


@pytest.mark.parametrize("name", ["torch", COMPILED])
@pytest.mark.parametrize("mask", [[], [np.tri(5, 6, -1, bool)]], ids=["causal", "masked"])
def test_a_mask_hides_a_score_that_is_not_finite(name, mask):
    graph, (q, k, v) = layer(dense.Attention(causal=not mask), [*HEADS, 0.3, *mask])
    expected = refimpl.run(graph, q, k, v)
    for special in np.nan, np.inf:
        k[..., -1, 0] = special  # no query sees the last key
        assert_close(find_backend(name).compile(graph, 1)(q, k, v), expected)


def test_every_layer_has_a_case():
    assert {type(op) for op, _, function in LAYER_CASES if function} == set(LAYERS)


@pytest.mark.parametrize(
    ("op", "operands", "function"), LAYER_CASES, ids=lambda it: getattr(it, "name", "")
)
def test_layers(op, operands, function):
    graph, arrays = layer(op, operands)
    source = TORCH.standalone(graph)
    assert function in source if function else f"F.{op.name}" not in source
    compare("torch", graph, *arrays, by=assert_close)


def test_layers_of_every_float_and_of_empty_operands():
    for (op, operands, _), dtype in itertools.product(LAYER_CASES, [bfloat16(), np.float64]):
        if not getattr(op, "precision", ""):
            graph, arrays = layer(op, operands, dtype)
            for a, b in pairs_of_outputs(
                TORCH.compile(graph)(*arrays), refimpl.run(graph, *arrays)
            ):
                np.testing.assert_allclose(
                    a.astype(float), b.astype(float), 0.02, 0.02, err_msg=op.name
                )
    graph, arrays = layer(convolution.Conv(*EVEN, 1), [(2, 0, 5, 5), (3, 0, 2, 2)])
    compare("torch", graph, *arrays)


def controlled(x, n):
    count, y = refimpl.while_loop(
        lambda it: it[0] < n, lambda it: (it[0] + 1, it[1] * 2), (n * 0, x)
    )
    z = refimpl.cond(count > 2, lambda y: y[::-1], lambda y: y + x, y)
    return refimpl.scan(lambda total, row: (total + row, total), z[0] * 0, z)


@pytest.mark.parametrize("name", ["onnxruntime", "torch", COMPILED])
def test_control_flow(name):
    x = normal(3, 4)
    graph = refimpl.trace(controlled, x, np.int64(1))
    program = find_backend(name).compile(graph, 1)
    for n in np.int64([0, 2, 3]):
        assert_same_bits(program(x, n), controlled(x, n))


@pytest.mark.parametrize("name", PEERS)
def test_state_writes_structure_and_sizes(name):
    def function(x, log, total):
        total += x.max(0)
        log[1:] = total[:2]
        return {"x": x, "more": [x[1:] * total, None]}

    rows = refimpl.TensorType("float32", ("a size", 3))
    graph = refimpl.freeze(refimpl.trace(function, rows, normal(3), normal(3)), total=normal(3))
    ours, theirs = refimpl.Interpreter(graph), find_backend(name).compile(graph)
    for count in 4, 1, 5:
        x, logs = normal(count, 3)[::-1], np.zeros((2, 3), np.float32)
        found = theirs(log=logs[0], x=x)
        assert_same_bits([found, logs[0]], [ours(x, logs[1]), logs[1]])
        assert not np.shares_memory(found["x"], x)
    with pytest.raises(refimpl.InputError, match="input 'x' must be"):
        theirs(normal(2, 2), logs[0])


@pytest.mark.parametrize("name", PEERS)
def test_a_size_that_depends_on_data(name):
    x = normal(9)
    compare(name, refimpl.trace(lambda x: x[x > 0] * 2, x), x)


@pytest.mark.parametrize("name", PEERS)
def test_bfloat16_and_several_results(name):
    def function(x):
        wide = x.widened()
        quantised = x.builder.emit_many(DynamicQuantize(), [wide.value])
        return x.transpose([1, 0]), (wide * 3).astype(x.dtype), type(x)(x.builder, quantised[0])

    x = normal(3, 5).astype(bfloat16())
    compare(name, build(function, x), x)


@pytest.mark.parametrize(
    ("name", "op", "dtype"),
    [
        ("onnxruntime", OPS["acosh"](), "bfloat16"),
        ("onnx.reference", OPS["erfc"](), "float32"),
        ("torch", along_axes.Reduce("add", (0,)), "uint32"),
        ("torch.compile", along_axes.Reduce("add", (0,)), "uint32"),
    ],
)
def test_what_a_target_lacks_is_unsupported(name, op, dtype):
    x = np.ones(3, as_dtype(dtype))
    with pytest.raises(refimpl.UnsupportedError):
        find_backend(name).compile(build(lambda x: x.then(op), x))(x)


def test_gaps_that_only_a_message_tells_from_a_crash():
    x, at, zero = np.ones(3, np.float16), np.int64([0, 0, 1]), np.int8(0)
    graph = build(lambda x, at: x.then(indexed.Scatter(0, "add"), x, at), x, at)
    with pytest.raises(refimpl.UnsupportedError, match="data type is not supported"):
        find_backend("onnxruntime").compile(graph)(x, at)
    graph = build(lambda q, scale: q.then(Dequantize(0, 0), scale, q), zero, np.float32(1))
    with pytest.raises(refimpl.UnsupportedError, match="No implementation"):
        find_backend("onnx.reference").compile(graph)


@pytest.mark.parametrize("name", ["onnxruntime", "onnx.reference", "torch", "torch.compile"])
def test_a_bad_index_raises(name):
    graph = refimpl.trace(lambda x, at: x[at], normal(3), np.int64([0]))
    with pytest.raises(refimpl.BadIndexError):
        find_backend(name).compile(graph)(normal(3), np.int64([3]))


@pytest.mark.slow
def test_torch_compile_compiles_every_graph():
    """Past its limit of 8 recompilations of one function, PyTorch would run it eagerly."""
    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]
    for size in range(1, 11):
        compare("torch.compile", refimpl.trace(np.transpose, normal(size, 2)), normal(size, 2))
    assert counters["stats"]["unique_graphs"] == before + 10


OWN = """
import refimpl

def function(graph):
    return refimpl.Interpreter(graph)

class Short:
    contract = "mine"

    def compile(self, graph):
        return refimpl.Interpreter(graph)

class Needy(Short):
    def __init__(self, device): ...

instance, number = Short(), 3
"""


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    (tmp_path / "own_backend.py").write_text(OWN)
    (tmp_path / "broken_backend.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_backend", None)


@pytest.mark.parametrize("name", ["function", "Short", "instance"])
def test_a_backend_of_ones_own(own_module, name):
    backend, x = find_backend(f"own_backend:{name}"), normal(3)
    assert_same_bits(backend.compile(refimpl.trace(np.negative, x), 2, iter)(x), -x)
    assert getattr(backend, "contract", None) == (None if name == "function" else "mine")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own_backend:number", "is not a backend"),
        ("own_backend:Needy", "needs arguments"),
        ("own_backend:missing", "has no attribute 'missing'"),
        ("own_backend.py:function", "cannot be loaded"),
        ("broken_backend:function", "ZeroDivisionError"),
        ("torch.compiled", "no backend named .* or give module:name"),
    ],
)
def test_what_is_no_backend(own_module, name, message):
    with pytest.raises(refimpl.InputError, match=message):
        find_backend(name)


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "refimpl.backends.onnx_runtime", raising=False)
    with pytest.raises(refimpl.MissingExtraError, match="needs onnxruntime: install"):
        find_backend("onnxruntime")

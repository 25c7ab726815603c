"""Both of truefold's own formats bring back the graph that was saved."""

import os
import struct
import subprocess
import sys
from collections import namedtuple
from typing import get_args, get_origin, get_type_hints

import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given

import refimpl
from refimpl.ir import dims
from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph
from refimpl.ir.op import OPS, Op
from refimpl.ir.types import BOOL, DTYPES, TensorType, type_of
from refimpl.ops.control import If
from refimpl.ops.sources import Constant, Size
from tests.random_graphs import random_case

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
NAMES = st.lists(
    st.sampled_from(["\ud83d", "\ude00", "\n", "\0", '"', "\\", "]", "#", "0", "min", "none"])
    | st.text(max_size=3)
).map("".join)
SIZES = st.recursive(
    st.integers(-9, 9) | st.sampled_from(["a", "b", "max", "a]"]).map(dims.symbol),
    lambda sizes: st.builds(
        lambda function, left, right: function(left, right),
        st.sampled_from([*dims.FUNCTIONS.values(), lambda a, b: a - b, lambda a, b: a * b]),
        sizes,
        sizes,
    ),
    max_leaves=8,
)


@pytest.fixture(scope="module", params=["model.graph", "model.npz"])
def path(request, tmp_path_factory):
    return tmp_path_factory.mktemp("saved") / request.param


def contents(it):
    """All that a graph holds, found without the printer, in a form that `==` compares bitwise."""
    if isinstance(it, np.ndarray):
        return it.dtype, it.shape, it.tobytes()
    if not isinstance(it, Graph):
        return struct.pack("d", it) if isinstance(it, float) else it
    values = [*it.inputs, *(value for node in it.nodes for value in node.outputs)]
    number = {value: position for position, value in enumerate(values)}.get
    return (
        [(value.name, value.type) for value in values],
        [(node.op.name, node.source, *map(number, node.inputs)) for node in it.nodes],
        [list(map(contents, node.op.attributes.values())) for node in it.nodes],
        (list(map(number, it.outputs)), repr(it.structure), it.output_names),
        [(number(target), number(value)) for target, value in it.updates.items()],
        {number(value): contents(array) for value, array in it.state.items()},
        list(it.metadata.items()),
    )


def assert_survives(graph, path):
    refimpl.save(graph, path)
    assert contents(refimpl.load(path)) == contents(graph)


def holding(array):
    """A graph with `array` as a constant, as state, and inside a region."""
    region = Builder()
    region = region.finish(region.emit(Constant(array)))
    builder = Builder()
    state = builder.state_input("state", array)
    chosen = builder.emit(If(region, region), builder.input("which", TensorType(BOOL, ())))
    return builder.finish(builder.emit(Constant(array, "weight")), {state: chosen})


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed, path):
    assert_survives(random_case(seed).graph, path)


@pytest.mark.parametrize("dtype", [*DTYPES.values(), BFLOAT16], ids=str)
def test_any_bits_of_any_dtype(dtype, path):
    noise = np.random.default_rng(0).integers(0, 2 if dtype == BOOL else 256, 1600, np.uint8)
    for shape in (), (0, 3), (5,), (2, 100):
        array = noise.view(dtype)[: dims.product(shape)].reshape(shape)
        assert_survives(holding(array), path)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", BFLOAT16], ids=str)
def test_special_floats(dtype, path):
    plain = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype)
    payload = (plain.view(f"u{plain.itemsize}") + 1).view(dtype)
    for array in plain, -plain, payload:
        assert_survives(holding(array), path)


def test_a_float32_that_rounds_twice_in_decimal(path):
    assert_survives(holding(np.uint32([0x15AE43FD]).view(np.float32)), path)


def test_loops_branches_and_random_keys(path):
    def function(rows, key):
        def step(total, row):
            return refimpl.cond(row.sum() > 0, lambda it: it + row, np.negative, total), total

        start = refimpl.random_uniform(key, (100,)) + np.arange(100, dtype="f4")
        total, history = refimpl.scan(step, start, rows)
        return refimpl.while_loop(lambda it: it.max() > 1, lambda it: it / 2, total), history

    assert_survives(refimpl.trace(function, TensorType("f4", ["n", 100]), np.uint64([7])), path)


@given(name=NAMES, other=NAMES)
@example(name="", other="\ud83d" + "\ude00")
def test_any_name(name, other, path):
    builder = Builder()
    builder.source, builder.metadata = name, {name: other, other: name}
    x = builder.input(name, TensorType("uint8", [other, name]))
    weight = builder.emit(Constant(np.zeros(1), other))
    assert_survives(builder.finish({name: x, 0: weight}, output_names=[other, name]), path)


@given(size=SIZES)
def test_any_size(size, path):
    builder = Builder()
    builder.input("x", TensorType(BOOL, ["a", "b", "max", "a]"]))
    assert_survives(builder.finish(builder.emit(Size(size))), path)


@pytest.mark.parametrize("number", [0.0, -0.0, 1e-300, -np.inf, np.nan, -np.nan])
def test_float_and_bool_attributes(number, path, monkeypatch):
    monkeypatch.setitem(OPS, "tagged", None)  # so that the op is forgotten afterwards

    class Tagged(Op):
        """An op with the kinds of attribute that a user's record may have."""

        flag: bool
        number: float = 0.0

        def infer(self):
            return type_of(np.zeros(()))

    builder = Builder()
    assert_survives(builder.finish(builder.emit(Tagged(True, number))), path)


def test_the_parser_reads_every_kind_of_attribute_that_an_op_has():
    readable = [bool, int, float, str, np.dtype, np.ndarray, Graph]
    for record in OPS.values():
        for name in record.__match_args__:
            kind = get_type_hints(record)[name]
            while get_origin(kind) is tuple:
                kind = get_args(kind)[0]
            assert kind == dims.Dim or (get_origin(kind) or kind) in readable, (record, name)


@pytest.mark.parametrize(
    "function",
    [lambda x: None, lambda x: (), lambda x: (x,), lambda x: {"0": [x, None], 0: {}, -1: (x, [])}],
)
def test_returned_structures(function, path):
    assert_survives(refimpl.trace(function, np.zeros(2)), path)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: [namedtuple("Pair", "a b")(x, x)], "cannot hold the Pair"),
        (lambda x: {(1, 2): x}, r"cannot hold the key \(1, 2\)"),
        (lambda x: {True: x}, "cannot hold the key True"),
        (lambda x: {None: x}, "cannot hold the key None"),
        (lambda x: {0.5: x}, "cannot hold the key 0.5"),
    ],
)
def test_a_structure_that_no_file_holds_is_refused_and_the_old_file_stays(function, message, path):
    graph = refimpl.trace(function, np.zeros(2))
    path.write_bytes(b"old")
    with pytest.raises(refimpl.UnsupportedError, match=f"{path.name}: .*{message}"):
        refimpl.save(graph, path)
    assert [it.read_bytes() for it in path.parent.iterdir()] == [b"old"]
    with pytest.raises(refimpl.GraphError):  # rather than give back some other structure
        refimpl.parse(str(graph))


def test_a_size_that_would_not_load_is_not_saved(path):
    builder = Builder()
    x = builder.input("x", TensorType(BOOL, ["n", dims.product([dims.symbol("n")] * 65)]))
    with pytest.raises(refimpl.GraphError, match="size expression is too large"):
        refimpl.save(builder.finish(x), path)


def test_numpy_opens_a_saved_graph_and_a_shared_weight_is_there_once(tmp_path):
    weight = Constant(np.arange(200, dtype=np.float32).reshape(2, 100)).value
    refimpl.save(holding(weight), tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as arrays:
        assert list(arrays) == ["truefold_version", "text", "array0", "array1"]
        assert arrays["truefold_version"] == 1
        assert arrays["text"].tobytes().count(b"f32[2, 100](@array1)") == 3
        np.testing.assert_array_equal(arrays["array1"], weight, strict=True)


def test_a_saved_graph_is_known_by_its_content_and_loads_with_numpy_alone(tmp_path):
    refimpl.save(holding(np.ones(100, np.float32)), tmp_path / "model.npz")
    script = (
        "import sys; sys.modules.update(onnx=None, ml_dtypes=None, numba=None)\n"
        "import refimpl; print(refimpl.run(refimpl.load(sys.argv[1]), True).sum())"
    )
    renamed = (tmp_path / "model.npz").rename(tmp_path / "model.onnx")
    assert subprocess.check_output([sys.executable, "-c", script, renamed]).strip() == b"100.0"


def test_saving_keeps_a_files_permissions_and_replaces_only_regular_files(tmp_path):
    graph, path = refimpl.trace(np.exp, np.ones(2)), tmp_path / "private.npz"
    path.touch(0o600)
    refimpl.save(graph, path)
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        refimpl.save(graph, pipe)


def test_a_picture_is_not_saved_as_text(tmp_path):
    with pytest.raises(refimpl.InputError, match=r"refimpl\.draw"):
        refimpl.save(refimpl.trace(np.exp, np.ones(2)), tmp_path / "graph.svg")

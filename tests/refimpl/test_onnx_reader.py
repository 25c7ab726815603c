"""What ONNX's node tests leave out: old opsets, dynamic shapes, files, and bad input."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest

import fastpath
import refimpl
from tests.contract import assert_same_bits


def model(text, opset=13):
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}, "my" : 1]> {text}'
    )


def assert_like_onnx_runtime(proto, *arrays):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    expected = session.run(
        None, {it.name: array for it, array in zip(proto.graph.input, arrays, strict=True)}
    )
    for a, b in zip(refimpl.run(refimpl.from_onnx(proto), *arrays), expected, strict=True):
        np.testing.assert_allclose(a, b, 1e-6, strict=True)


X = np.random.default_rng(0).random((2, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "y = Softmax(x)"),
        (13, "y = Softmax(x)"),
        (12, "y = Softmax<axis = 0>(x)"),
        (11, "y = ReduceMean<axes = [-1, 0]>(x)"),
        (18, "a = Constant<value_ints = [1]>() y = ReduceMean(x, a)"),
        (9, "y = Slice<starts = [1, -3], ends = [1000, -1], axes = [0, 2]>(x)"),
        (11, "u = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [4, 0]>(u)"),
        (7, "y = Clip<min = 0.2, max = 0.6>(x)"),
        (
            13,
            "s = Constant<value_ints = [-9]>() e = Constant<value_ints = [-99]>() "
            "a = Constant<value_ints = [2]>() d = Constant<value_ints = [-1]>() "
            "y = Slice(x, s, e, a, d)",
        ),
        (15, "e = Constant<value_int = 3>() y = Pow(x, e)"),
    ],
)
def test_each_op_follows_its_opset(opset, body):
    assert_like_onnx_runtime(
        model(f"m (float[a, b, c] x) => (float[?, ?, ?] y) {{ {body} }}", opset), X
    )


def test_shape_arithmetic_leaves_no_nodes():
    proto = model("""m (float[batch, 3, n] x) => (float[?, ?] y)
        <int64 zero = {0}, int64[1] axes = {0}, int64[1] rest = {-1}> {
        s = Shape(x) b = Gather(s, zero) u = Unsqueeze(b, axes) t = Concat<axis = 0>(u, rest)
        y = Reshape(x, t) }""")
    graph = refimpl.from_onnx(proto)
    assert [node.op.name for node in graph.nodes] == ["reshape"]
    assert str(graph.outputs[0].type) == "f32[batch, 3*n]"
    assert_like_onnx_runtime(proto, X)


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("a = my.A(x) b = my.Op(a) c = my.A(b) y = Relu(c)", 13, r"my.A \(2\), my.Op \(1\)"),
        ("y = Add(x, x)", 6, "opset 6 is not supported"),
        ("y = Relu(z)", 13, "gives 'z', at Relu node 0"),
        ("y = Unsqueeze<axes = [0]>(x)", 13, "Unsqueeze: not valid in opset 13"),
        ("y = Softmax<axis = 5>(x)", 13, "Softmax: axis 5 is out of range"),
        ("s = Cast<to = 7>(x) y = ReduceSum(x, s)", 13, "not from data"),
        ("y = Cast<to = 8>(x)", 13, "element type string"),
    ],
)
def test_bad_models(body, opset, message):
    with pytest.raises(refimpl.TruefoldError, match=message):
        refimpl.from_onnx(model(f"m (float[2] x) => (float[2] y) {{ {body} }}", opset))


@pytest.fixture
def saved(tmp_path):
    proto = model("m (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Add(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    onnx.save(
        proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    return tmp_path / "m.onnx"


def test_external_data(saved):
    assert_same_bits(refimpl.run(refimpl.load(saved), X), (X + X,))
    saved.with_suffix(".data").write_bytes(b"short")
    with pytest.raises(refimpl.LoadError, match="too short to hold 'w'"):
        refimpl.load(saved)
    saved.with_suffix(".data").unlink()
    with pytest.raises(refimpl.LoadError, match=r"m\.data: No such file"):
        refimpl.load(saved)


def test_external_data_stays_inside_the_models_folder(saved):
    saved.write_bytes(saved.read_bytes().replace(b"m.data", b"../m.d"))
    with pytest.raises(refimpl.LoadError, match="outside the model's folder"):
        refimpl.load(saved)


def moved_and_linked(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))


def moved(model_file, folder):
    folder.mkdir(parents=True)
    for file in model_file, model_file.with_suffix(".data"):
        file.rename(folder / file.name)
    return folder / model_file.name


@pytest.mark.parametrize("open_model", [refimpl.load, fastpath.compile])
@pytest.mark.parametrize("folder", ["model", "hub/repo/snapshots/1"])
def test_external_data_does_not_leave_through_a_link(saved, tmp_path, folder, open_model):
    path = moved(saved, tmp_path / folder)
    open_model(path)  # which puts a program in the cache
    moved_and_linked(path.with_suffix(".data"), tmp_path / "model-secrets" / "key")
    with pytest.raises(refimpl.LoadError, match=r"m\.onnx.*'m\.data' is a link to .*key"):
        open_model(path)


def test_external_data_does_not_leave_through_a_linked_folder(saved, tmp_path):
    path = moved(saved, tmp_path / "model")
    path.write_bytes(path.read_bytes().replace(b"m.data", b"w/data"))
    path.with_suffix(".data").rename(tmp_path / "data")
    path.with_name("w").symlink_to(tmp_path)
    with pytest.raises(refimpl.LoadError, match="outside the model's folder"):
        refimpl.load(path)


def test_a_store_of_blobs_that_is_itself_a_link_is_outside(saved, tmp_path):
    path = moved(saved, tmp_path / "hub/repo/snapshots/1")
    (tmp_path / "secrets").mkdir()
    (tmp_path / "hub/repo/blobs").symlink_to(tmp_path / "secrets")
    moved_and_linked(path.with_suffix(".data"), tmp_path / "hub/repo/blobs/key")
    with pytest.raises(refimpl.LoadError, match="outside the model's folder"):
        refimpl.load(path)


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_links_of_a_hugging_face_cache_are_followed(saved, tmp_path, is_shared):
    repo = tmp_path / "hub" / "models--owner--name"
    path = moved(saved, repo / "snapshots" / "0123" / "onnx")
    moved_and_linked(path, repo / "blobs" / "aa")
    moved_and_linked(path.with_suffix(".data"), repo / "blobs" / "bb")
    if is_shared:
        moved_and_linked(repo / "blobs" / "bb", tmp_path / "hub" / "blobs" / "cc" / "ccdd")
    assert_same_bits(refimpl.run(refimpl.load(path), X), (X + X,))


def test_links_that_stay_with_the_model_are_followed(saved, tmp_path):
    path = moved(saved, tmp_path / "model")
    moved_and_linked(path.with_suffix(".data"), tmp_path / "model" / "weights" / "v2")
    (tmp_path / "latest").symlink_to("model")
    assert_same_bits(refimpl.run(refimpl.load(tmp_path / "latest" / "m.onnx"), X), (X + X,))
    moved_and_linked(tmp_path / "model" / "weights" / "v2", tmp_path / "store" / "b")
    moved_and_linked(path, tmp_path / "store" / "a")
    assert_same_bits(refimpl.run(refimpl.load(path), X), (X + X,))


@pytest.mark.parametrize(
    ("location", "message"),
    [(b"m\0data", "damaged"), (b"m\xffdata", "damaged"), (b"./././", "not a regular file")],
)
def test_a_location_that_names_no_file(saved, location, message):
    saved.write_bytes(saved.read_bytes().replace(b"m.data", location))
    with pytest.raises(refimpl.LoadError, match=message):
        refimpl.load(saved)


def test_every_truncation_is_refused_by_name(saved):
    whole = saved.read_bytes()
    for length in range(len(whole) - 12):  # the last bytes only import an unused domain
        saved.write_bytes(whole[:length])
        with pytest.raises(refimpl.LoadError, match=r"m\.onnx"):
            refimpl.load(saved)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Clip<min = 0.0>(x)"),
        (13, "y = Clip(x)"),
        (13, "zero = Constant<value_float = 0.0>() y = Clip(x, , zero)"),
    ],
)
def test_clip_has_finite_bounds_by_default(opset, body):
    proto = model(f"m (float[3] x) => (float[3] y) {{ {body} }}", opset)
    assert_like_onnx_runtime(proto, np.float32([-np.inf, 1, np.inf]))


@pytest.mark.parametrize(
    ("op_type", "x", "expected"),
    [
        ("ReduceMean", [2_000_000_000, 2_000_000_002], 2_000_000_001),
        ("ReduceL2", [300_000, 400_000], 500_000),
        ("ReduceLogSum", [2_000_000_000, 2_000_000_000], 22),
    ],
)
def test_an_integer_reduction_that_fits_does_not_wrap_on_the_way(op_type, x, expected):
    graph = refimpl.from_onnx(model(f"m (int32[2] x) => (int32[1] y) {{ y = {op_type}(x) }}"))
    assert_same_bits(refimpl.run(graph, x), (np.int32([expected]),))


@pytest.mark.parametrize("length", [-1, 3])
def test_reverse_sequence_refuses_a_length_out_of_range(length):
    text = "m (float[2, 1] x, int64[1] n) => (float[2, 1] y) { y = ReverseSequence(x, n) }"
    with pytest.raises(refimpl.BadIndexError, match="ReverseSequence"):
        refimpl.run(refimpl.from_onnx(model(text)), [[1], [2]], [length])


def test_an_output_of_another_kind_than_declared_is_refused():
    with pytest.raises(refimpl.LoadError, match="output 'y' is not the kind"):
        refimpl.from_onnx(model("m (float[2] x) => (float[2] y) { y = SequenceConstruct(x) }"))

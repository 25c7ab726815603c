"""A real model with 8-bit weights, against ONNX Runtime.

One flipped rounding changes every later layer, so whole runs are only compared by direction.
Single nodes, given the same inputs, must agree exactly.
"""

import numpy as np
import onnx
import onnxruntime
import pytest

import fastpath
import refimpl
from fastpath.plan.planning import Plan
from tests.conformance.onnx_models import downloaded, one_node_model
from tests.contract import assert_same_bits
from tests.minilm import sentences

pytestmark = pytest.mark.download

QUANTISED_MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
QUANTISED_OPS = {"DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger"}
both_executors = pytest.mark.parametrize(
    "executor", [refimpl.Interpreter, fastpath.compile], ids=["interpreted", "compiled"]
)


@pytest.fixture(scope="module")
def model():
    return onnx.load(downloaded(QUANTISED_MINILM))


def session_of(model):
    options = onnxruntime.SessionOptions()
    # Without VNNI, x86 kernels saturate their partial sums unless they are asked not to.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def cosine(a, b):
    return np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b))


def values_around(nodes, model, inputs):
    """Every operand and result of `nodes`, as ONNX Runtime has them in a run of the model."""
    values = {it.name: onnx.numpy_helper.to_array(it) for it in model.graph.initializer}
    names = sorted({name for node in nodes for name in (*node.input, *node.output)} - set(values))
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return values | dict(zip(names, session_of(exposed).run(names, inputs), strict=True))


@both_executors
def test_embeddings_point_the_same_way(model, executor):
    run, session = executor(refimpl.from_onnx(model)), session_of(model)
    for batch, length in (1, 1), (3, 37), (1, 128):
        inputs = sentences(batch, length)
        (found,), (expected,) = run(**inputs), session.run(None, inputs)
        assert found.shape == expected.shape
        assert cosine(found, expected) >= 0.98


@both_executors
def test_each_quantised_node_is_exact(model, executor):
    nodes = [node for node in model.graph.node if node.op_type in QUANTISED_OPS]
    assert {node.op_type for node in nodes} == QUANTISED_OPS
    values = values_around(nodes, model, sentences(3, 37))
    for node in nodes:
        operands = [values[name] for name in node.input]
        attributes = {it.name: onnx.helper.get_attribute_value(it) for it in node.attribute}
        alone = one_node_model(node.op_type, operands, results=len(node.output), **attributes)
        expected = tuple(values[name] for name in node.output)
        assert_same_bits(executor(refimpl.from_onnx(alone))(*operands), expected, node.name)


def test_the_plan_keeps_the_weights_in_8_bits(model):
    stored = [onnx.numpy_helper.to_array(it) for it in model.graph.initializer]
    planned = list(Plan(refimpl.from_onnx(model)).constants.values())

    def matrices(arrays):
        return sorted((it.size, it.itemsize) for it in arrays if it.size >= 384 * 384)

    assert matrices(planned) == matrices(stored)
    assert {itemsize for _, itemsize in matrices(planned)} == {1}
    assert sum(it.nbytes for it in planned) <= 1.01 * sum(it.nbytes for it in stored)

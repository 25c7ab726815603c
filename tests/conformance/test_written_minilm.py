"""Real models, folded and written, against their originals in ONNX Runtime."""

import onnx
import onnxruntime
import pytest

from refimpl.cli.main import main
from tests.conformance.onnx_models import downloaded
from tests.contract import assert_same_bits
from tests.minilm import MINILM, sentences

pytestmark = pytest.mark.download


def unoptimised(path):
    """The same kernels then run on both models, so even the quantised one must agree exactly."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


@pytest.mark.parametrize(("name", "nodes"), [("model.onnx", 350), ("model_quantized.onnx", 500)])
def test_a_folded_model_is_smaller_and_gives_the_same_bits(name, nodes, tmp_path):
    source, target = downloaded(MINILM.replace("model.onnx", name)), tmp_path / name
    assert main(["fold", str(source), "-o", str(target)]) == 0

    original, written = onnx.load(source), onnx.load(target)
    onnx.checker.check_model(written, full_check=True)
    assert len(written.graph.node) <= nodes
    assert target.stat().st_size <= 1.01 * source.stat().st_size
    assert written.opset_import[0].version == original.opset_import[0].version
    assert written.producer_name == original.producer_name
    assert written.metadata_props == original.metadata_props
    assert written.graph.input == original.graph.input
    assert written.graph.output == original.graph.output

    before, after = unoptimised(source), unoptimised(target)
    optimised = onnxruntime.InferenceSession(target)
    for batch, length in (1, 1), (3, 37), (1, 512):
        inputs = sentences(batch, length)
        assert_same_bits(after.run(None, inputs), before.run(None, inputs))
        assert optimised.run(None, inputs)[0].shape == (batch, length, 384)

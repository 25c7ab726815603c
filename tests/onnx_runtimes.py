"""Running a written model outside truefold."""

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import refimpl


def written(graph):
    model = refimpl.to_onnx(graph)
    onnx.checker.check_model(model, full_check=True)
    return model


def _feeds(model, arrays):
    stored = {it.name for it in model.graph.initializer}
    names = [it.name for it in model.graph.input if it.name not in stored]
    return dict(zip(names, map(np.asarray, arrays), strict=True))


def in_onnx_runtime(model, *arrays, **overrides):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, _feeds(model, arrays) | overrides)


def in_onnx_reference(model, *arrays):
    return list(map(np.asarray, ReferenceEvaluator(model).run(None, _feeds(model, arrays))))


def assert_equal(found, expected, note=""):
    """The sign of a zero aside, which ONNX does not specify."""
    for a, b in zip(found, map(np.asarray, expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), note
        assert ((a == b) | ((a != a) & (b != b))).all(), (note, a, b)

"""An ONNX model that compiles to a matmul and a softmax, with a weight to tamper with."""

import numpy as np
import onnx

ROWS = np.linspace(-1, 1, 3 * 8, dtype=np.float32).reshape(3, 8)
WEIGHT = np.linspace(-1, 1, 8 * 40, dtype=np.float32).reshape(8, 40)


def model(weight=WEIGHT):
    text = """<ir_version: 8, opset_import: ["" : 13]>
        m (float[rows, 8] x) => (float[rows, 40] y)
        { [Project] h = MatMul(x, w) [Attend] y = Softmax(h) }"""
    parsed = onnx.parser.parse_model(text)
    parsed.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return parsed


def changed(value):
    weight = WEIGHT.copy()
    weight[2, 5] = value
    return weight

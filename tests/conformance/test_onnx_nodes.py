"""ONNX's own test cases, for every op that the reader claims."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import fastpath
import refimpl
from refimpl.frontends.onnx.converters import CONVERTERS
from tests.contract import EVERY_DTYPE

#: The operands that decide a shape, which the reader needs as constants.
SHAPE_OPERANDS = {"Range": 0, "ConstantOfShape": 0}
SHAPE_OPERANDS |= dict.fromkeys(
    ["Reshape", "Slice", "Squeeze", "Unsqueeze", "Expand", "Tile", "Split"], 1
)
SHAPE_OPERANDS |= {name: 1 for name in CONVERTERS if name.startswith("Reduce")}


def as_array(data):
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


@pytest.fixture(scope="module")
def cases_by_op():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    found, supported = {}, set(EVERY_DTYPE.values())
    for case in (case for case in cases if len(case.model.graph.node) == 1):
        inputs, outputs = (list(map(as_array, it)) for it in case.data_sets[0])
        is_plain = {getattr(it, "dtype", None) for it in inputs + outputs} <= supported
        opset = case.model.opset_import[0]
        if is_plain and (opset.version >= 7 or case.model.graph.node[0].op_type == "Not"):
            opset.version = max(opset.version, 7)  # Not has never changed
            found.setdefault(case.model.graph.node[0].op_type, []).append((case, inputs, outputs))
    return found


def test_every_op(cases_by_op):
    assert set(CONVERTERS) - set(cases_by_op) == set()
    for op_type in CONVERTERS:
        for number, (case, inputs, expected) in enumerate(cases_by_op[op_type]):
            model, passed = onnx.ModelProto(), SHAPE_OPERANDS.get(op_type, len(inputs))
            model.CopyFrom(case.model)
            for info, array in list(zip(model.graph.input, inputs, strict=True))[passed:]:
                model.graph.initializer.append(
                    onnx.numpy_helper.from_array(np.asarray(array), info.name)
                )
            graph = refimpl.from_onnx(model)
            for executor in [refimpl.Interpreter, fastpath.compile][: 2 if number == 0 else 1]:
                for a, b in zip(executor(graph)(*inputs[:passed]), expected, strict=True):
                    np.testing.assert_allclose(
                        a, b, case.rtol, case.atol, err_msg=case.name, strict=True
                    )

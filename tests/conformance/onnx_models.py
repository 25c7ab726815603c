"""Models for comparisons with ONNX Runtime: real ones, and those of a single node."""

import os

import pytest
from onnx import ValueInfoProto, helper

import refimpl
from refimpl.loading import local_file


def downloaded(address):
    """The path of a model. The test is skipped if it cannot be fetched."""
    try:
        return local_file(address)
    except refimpl.LoadError as error:
        skip_if_allowed(address, error)


def skip_if_allowed(name, error):
    """For a model that cannot be fetched. In CI that is a failure."""
    if os.environ.get("TRUEFOLD_TESTS_MUST_DOWNLOAD"):
        raise error
    pytest.skip(f"offline: {name} {error}")


def one_node_model(op_type, operands, results=1, opset=21, **attributes):
    """Its inputs have the types of `operands`, among which None leaves one out."""
    names = ["" if it is None else f"x{number}" for number, it in enumerate(operands)]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(it.dtype), it.shape)
        for name, it in zip(names, operands, strict=True)
        if name
    ]
    outputs = [ValueInfoProto(name=f"y{number}") for number in range(results)]
    node = helper.make_node(op_type, names, [it.name for it in outputs], **attributes)
    graph = helper.make_graph([node], op_type, inputs, outputs)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])

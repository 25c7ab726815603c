"""A custom call as a node in its own domain, in the form that the ONNX reader takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from refimpl.backends.onnx.draft import Term, element_type
from refimpl.backends.onnx.views import View
from refimpl.backends.onnx.writer import Writer, emits
from refimpl.errors import UnsupportedError
from refimpl.frontends.onnx.custom import may_be_left_out, tensor_arguments
from refimpl.ir.dims import Expr
from refimpl.ops.custom import CustomCall
from refimpl.schemas.schema import Parameter


@emits(CustomCall)
def custom_call(w: Writer, node: Any, *operands: View) -> Sequence[Term]:
    schema, terms = node.op.signature, list(map(w.whole, operands))
    if not node.outputs:
        raise UnsupportedError(
            f"{schema.name} cannot be written, since an ONNX node needs an output"
        )
    values = dict(zip(schema.arguments, node.op.values(terms), strict=True))
    given = [values.pop(parameter) for parameter in tensor_arguments(schema)]
    inputs = [term for it in given for term in (it if isinstance(it, tuple) else [it])]
    attributes = {
        it.name: _attribute(it, value)
        for it, value in values.items()
        if value is not None or not may_be_left_out(it)
    }
    results = [value.type for value in node.outputs]
    return w.draft.add((node.op, *terms), schema.name, results, inputs, attributes)


def _attribute(argument: Parameter, value: Any) -> onnx.AttributeProto:
    items = list(value) if isinstance(value, tuple) else [value]
    if any(item is None or isinstance(item, Expr) for item in items):
        raise UnsupportedError(f"an ONNX attribute cannot hold {argument.name}={value}")
    items = [element_type(dtype) if isinstance(dtype, np.dtype) else dtype for dtype in items]
    attribute = onnx.AttributeProto(name=argument.name)
    if argument.type.base == "float" or any(isinstance(item, float) for item in items):
        one, field, attribute.doc_string = "FLOAT", "f", " ".join(map(repr, items))
        with np.errstate(over="ignore"):
            items = np.array(items, np.float32).tolist()
    elif argument.type.base == "str" or any(isinstance(item, str) for item in items):
        one, field, items = "STRING", "s", [item.encode(errors="replace") for item in items]
    else:
        one, field, items = "INT", "i", list(map(int, items))
    if isinstance(value, tuple):
        attribute.type = getattr(attribute, f"{one}S")
        getattr(attribute, f"{one.lower()}s").extend(items)
    else:
        attribute.type = getattr(attribute, one)
        setattr(attribute, field, items[0])
    return attribute

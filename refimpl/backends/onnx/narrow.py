"""Conversions of the narrow dtypes, as ONNX's Cast."""

from typing import Any

from refimpl.backends.onnx.draft import Term, element_type
from refimpl.backends.onnx.views import View
from refimpl.backends.onnx.writer import Writer, emits
from refimpl.composites.narrow import Convert
from refimpl.errors import UnsupportedError
from refimpl.ir.types import FLOAT32, FLOAT64, is_narrow, is_narrow_float
from refimpl.passes.legalisation import Rules
from refimpl.tensor import Tensor

_ROUND_MODES = {"away": "up", "truncate": "down", "even": "nearest"}


@emits(Convert)
def cast(w: Writer, node: Any, x: View) -> Term:
    op, attributes = node.op, dict[str, Any]()
    if is_narrow_float(op.dtype):
        attributes["saturate"] = int(op.overflow == "saturate")
        if op.dtype.name == "float8_e8m0fnu":
            attributes["round_mode"] = _ROUND_MODES[op.rounding]
        elif op.rounding != "even":
            raise UnsupportedError(f"cannot be written, since ONNX rounds {op.dtype} only to even")
        if node.inputs[0].type.dtype == FLOAT64:
            raise UnsupportedError("cannot be written, since runtimes would round a float64 twice")
        if op.dtype.name.endswith("fnuz") and attributes["saturate"]:
            w.draft.require_opset(24)  # where infinities began to saturate
    result = node.outputs[0].type
    return w.draft.emit("Cast", result, w.whole(x), to=element_type(op.dtype), **attributes)


def _through_a_wide_dtype(op: Convert, x: Tensor) -> Tensor | None:
    """ONNX leaves open how a float becomes an integer, so that step is a cast of the usual kind."""
    wide = x.then(Convert(FLOAT32)) if is_narrow_float(x.dtype) else x
    if not is_narrow(op.dtype):
        return wide.astype(op.dtype) if is_narrow_float(x.dtype) else None
    if is_narrow_float(op.dtype) or is_narrow(wide.dtype):
        return None
    return op.as_integer(wide).then(op)


RULES: Rules = {Convert: _through_a_wide_dtype}

"""One ONNX op on 16-bit floats rounds once, however many of truefold's ops it is read as.

Rounding each step would lose digits, and overflow on the way to a result that fits. So such an op
is computed in float32, as ONNX Runtime and PyTorch compute it.
"""

from collections.abc import Callable, Sequence

import onnx

from refimpl.frontends.onnx import schemas
from refimpl.frontends.onnx.converters import CONVERTERS, Item
from refimpl.ir.builder import Builder
from refimpl.ir.types import FLOAT32, DType, is_half
from refimpl.ops.precision import precision, stamp_node
from refimpl.tensor import Tensor

#: The converters that round more than once, from this many operands on. Norms, pools, reductions
#: and the like are not here, since they widen by themselves.
_SEVERAL_STEPS = {
    "Col2Im": 1,
    "Conv": 3,
    "ConvTranspose": 3,
    "DeformConv": 1,
    "Einsum": 1,
    "Gemm": 1,
    "LeakyRelu": 1,
    "Mean": 1,
    "Sigmoid": 1,
    "Softplus": 1,
    "Sum": 3,
    "com.microsoft.Attention": 1,
    "com.microsoft.BiasGelu": 1,
    "com.microsoft.FastGelu": 2,
    "com.microsoft.FusedConv": 1,
    "com.microsoft.FusedGemm": 1,
    "com.microsoft.FusedMatMul": 1,
    "com.microsoft.GroupQueryAttention": 1,
    "com.microsoft.MatMulBnb4": 1,
    "com.microsoft.MatMulNBits": 1,
    "com.microsoft.MultiHeadAttention": 1,
    "com.microsoft.RotaryEmbedding": 1,
    "com.microsoft.TransposeMatMul": 1,
}


def rounding_once(
    convert: Callable[[list[Item]], list[Item]],
    node: onnx.NodeProto,
    inputs: list[Item],
    opsets: schemas.Opsets,
) -> list[Item]:
    """`convert(inputs)`, in float32 if they are 16-bit floats and it takes several steps."""
    first = inputs[0] if inputs else None
    if not (isinstance(first, Tensor) and is_half(first.dtype) and _has_several_steps(node)):
        return convert(inputs)
    start = len(first.builder.nodes)
    results = convert(
        [operand.widened() if isinstance(operand, Tensor) else operand for operand in inputs]
    )
    _keep_products_whole(first.builder, start)
    dtypes = _declared_dtypes(schemas.schema_of(node, opsets), inputs)
    return [
        result.astype(dtypes.get(position) or first.dtype)
        if isinstance(result, Tensor) and result.dtype == FLOAT32
        else result
        for position, result in enumerate(results)
    ]


def _has_several_steps(node: onnx.NodeProto) -> bool:
    name, attributes = (
        schemas.op_name(node),
        {attribute.name: attribute for attribute in node.attribute},
    )
    if name not in CONVERTERS:  # it is read from a function body. A subgraph would have fixed types
        return not any(attribute.HasField("g") for attribute in attributes.values())
    if name in ("ScatterElements", "ScatterND"):
        return "reduction" in attributes and attributes["reduction"].s in (b"add", b"mul")
    return name in _SEVERAL_STEPS and sum(map(bool, node.input)) >= _SEVERAL_STEPS[name]


def _declared_dtypes(
    schema: onnx.defs.OpSchema | None, inputs: Sequence[Item]
) -> dict[int, DType | None]:
    """By position, the dtype of each output that shares a type variable with an input."""
    if schema is None:
        return {}
    pairs = zip(schema.inputs, inputs, strict=False)
    bound = {formal.type_str: it.dtype for formal, it in pairs if isinstance(it, Tensor)}
    return {position: bound.get(formal.type_str) for position, formal in enumerate(schema.outputs)}


def _keep_products_whole(builder: Builder, start: int) -> None:
    """A precision scope is for the model's own float32 products, and not for these."""
    with precision(matmul="ieee", conv="ieee"):
        builder.nodes[start:] = nodes = list(map(stamp_node, builder.nodes[start:]))
    builder.producers.update((value, node) for node in nodes for value in node.outputs)

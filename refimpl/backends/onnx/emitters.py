"""Primitives and composites as ONNX nodes. Those that ONNX lacks have been legalised by now."""

from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.backends.onnx.draft import Term, element_type
from refimpl.backends.onnx.views import View, joint_shape, padded
from refimpl.backends.onnx.writer import Writer, emits
from refimpl.composites.overridable import Overridable
from refimpl.composites.statistics import Mean, Softmax
from refimpl.errors import UnsupportedError
from refimpl.ir import dims
from refimpl.ir.dims import Apply, Dim, product
from refimpl.ir.graph import Node
from refimpl.ir.op import OPS, BindSize, Check
from refimpl.ir.types import BOOL, INT64, Shape, TensorType, is_float
from refimpl.ops import along_axes, indexed, movement, pointwise, sources

_SAME_NAME = """Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Floor Log Max
    Min Mul Neg Not Or Pow Sin Sinh Sqrt Sub Tan Tanh Xor"""
_POINTWISE = {name.lower(): name for name in _SAME_NAME.split()}
_POINTWISE |= {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "rint": "Round", "quot": "Div"}
_POINTWISE |= {"select": "Where", "rem": "Mod", "shl": "BitShift", "shr": "BitShift"}
_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "rem": {"fmod": 1},
    "shl": {"direction": "LEFT"},
    "shr": {"direction": "RIGHT"},
}
_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_PAST_THE_FRONT = -(2**63)


def _result(node: Any) -> TensorType:
    return node.outputs[0].type


@emits(Check)
def check(w: Writer, node: Any) -> list[View]:
    """Guards are written last, when it is known which are needed."""
    return []


@emits(BindSize)
def bind_size(w: Writer, node: Any, value: View) -> list[View]:
    w.sizes.bound[node.op.size] = w.whole(w.reshape(value, (1,)))
    return []


@emits(sources.Constant)
def constant(w: Writer, node: Any) -> Term:
    return w.draft.initializer(node.op)


@emits(Overridable)
def overridable(w: Writer, node: Any, default: View) -> Term:
    if default.base.array is None or w.reached:
        raise UnsupportedError("cannot be written, since it is not a constant of the main graph")
    compact = default.base.array.reshape(TensorType(BOOL, default.compact).shape_at({}))
    term = Term(_result(node), label=node.op.input)
    w.draft.defaults[term] = np.broadcast_to(compact, term.type.shape_at({}))
    return term


@emits(sources.Size)
def size(w: Writer, node: Any) -> View:
    return View.of(w.sizes.vector([node.op.value]), ())


@emits(sources.Iota)
def iota(w: Writer, node: Any) -> Term:
    return w.draft.emit("Range", _result(node), *map(w.sizes.scalar, [0, node.op.length, 1]))


def _elementwise(w: Writer, node: Node, op_type: str, *operands: View, **attributes: Any) -> View:
    """The op on operands that are not yet broadcast, which may leave the result to be."""
    terms, result = [w.implicit(x) for x in operands], _result(node)
    shape = joint_shape([term.type.shape for term in terms])
    if op_type in ("Max", "Min"):
        w.draft.require_opset(8)  # where they began to broadcast
    term = w.draft.emit(op_type, TensorType(result.dtype, shape), *terms, **attributes)
    return View(term, padded(shape, result.rank), result.shape)


@emits(*(OPS[name] for name in _POINTWISE))
def one_for_one(w: Writer, node: Any, *operands: View) -> View:
    name = node.op.name
    is_bitwise = name in ("and", "or", "xor", "not") and _result(node).dtype != BOOL
    op_type = f"Bitwise{_POINTWISE[name]}" if is_bitwise else _POINTWISE[name]
    return _elementwise(w, node, op_type, *operands, **_ATTRIBUTES.get(name, {}))


@emits(pointwise.Mul)
def multiply(w: Writer, node: Any, x: View, y: View) -> View:
    """Runtimes recognise a norm by the Pow under its mean."""
    if x == y and w.only_reader(node, Mean):
        two = w.draft.constant(_result(node).dtype.type(2))
        return _elementwise(w, node, "Pow", x, View.of(two))
    return one_for_one(w, node, x, y)


@emits(pointwise.Max)
def maximum(w: Writer, node: Any, x: View, y: View) -> View:
    if y.is_all(0) and is_float(_result(node).dtype):
        return _elementwise(w, node, "Relu", x)
    return one_for_one(w, node, x, y)


@emits(pointwise.Not)
def invert(w: Writer, node: Any, x: View) -> View:
    inner = w.producers.get(node.inputs[0])
    if inner and isinstance(inner.op, pointwise.Eq):
        left, right = inner.inputs
        if left is right and is_float(left.type.dtype):
            return _elementwise(w, node, "IsNaN", w.views[left])
    return one_for_one(w, node, x)


@emits(pointwise.Cast, pointwise.Bitcast)
def cast(w: Writer, node: Any, x: View) -> View:
    op_type = "Cast" if isinstance(node.op, pointwise.Cast) else "BitCast"
    return _elementwise(w, node, op_type, x, to=element_type(node.op.dtype))


@emits(movement.Reshape)
def reshape(w: Writer, node: Any, x: View) -> View:
    return w.reshape(x, node.op.shape)


@emits(movement.Broadcast)
def broadcast(w: Writer, node: Any, x: View) -> View:
    return replace(x, shape=node.op.shape)


@emits(movement.Transpose)
def transpose(w: Writer, node: Any, x: View) -> View | Term:
    if list(node.op.order) == sorted(node.op.order):
        return x
    return w.draft.emit("Transpose", _result(node), w.whole(x), perm=node.op.order)


@emits(movement.Concat)
def concat(w: Writer, node: Any, *operands: View) -> Term:
    return w.draft.emit("Concat", _result(node), *map(w.whole, operands), axis=node.op.axis)


@emits(movement.Pad)
def pad(w: Writer, node: Any, x: View, fill: View) -> View | Term:
    widths = node.op.before + node.op.after
    if set(widths) <= {0}:
        return x
    return w.draft.emit("Pad", _result(node), w.whole(x), w.sizes.vector(widths), w.whole(fill))


@emits(movement.Slice)
def slice_(w: Writer, node: Any, x: View) -> View | Term:
    cuts = zip(node.op.starts, node.op.steps, node.op.sizes, x.shape, strict=True)
    rows = [
        (*_slice_bounds(start, step, size, extent), axis, step)
        for axis, (start, step, size, extent) in enumerate(cuts)
        if (start, step, size) != (0, 1, extent)
    ]
    if not rows:
        return x
    columns = map(w.sizes.vector, zip(*rows, strict=True))
    return w.draft.emit("Slice", _result(node), w.whole(x), *columns)


def _slice_bounds(start: Dim, step: int, size: Dim, extent: Dim) -> tuple[Dim, Dim]:
    """ONNX's start and end, which count from the back when negative and are clamped to the axis."""
    if size == 0:
        return 0, 0
    if step > 0:
        first = dims.maximum(start, 0)
        end = first + size * step
        return _unclamped(first, extent), _unclamped(end, extent)
    # Both count from the back, since that is the only way to end before the first element.
    first = dims.minimum(start - extent, -1)
    end = first + size * step
    if size == extent or dims.never_negative(size - 1):
        return first, _PAST_THE_FRONT if dims.never_negative(-1 - extent - end) else end
    # ONNX moves a start that is before the front to the front, so an empty slice starts at 0.
    is_filled = dims.minimum(size, 1)
    return first * is_filled, end * is_filled


def _unclamped(bound: Dim, extent: Dim) -> Dim:
    """`bound` without what ONNX's Slice does anyway."""
    atom, from_back = dims.as_atom(bound), bound - extent
    if isinstance(bound, int):
        return bound
    if isinstance(atom, Apply) and atom.function == "min" and extent in (atom.left, atom.right):
        return _unclamped(atom.right if atom.left == extent else atom.left, extent)
    if dims.never_negative(from_back):
        return 2**63 - 1
    return bound


@emits(indexed.Gather)
def gather(w: Writer, node: Any, x: View, index: View) -> Term:
    return w.draft.emit("Gather", _result(node), w.whole(x), w.whole(index), axis=node.op.axis)


@emits(indexed.Scatter)
def scatter(w: Writer, node: Any, x: View, updates: View, index: View) -> Term:
    axis, kind = node.op.axis, node.op.kind
    along_axis = tuple(size if at == axis else 1 for at, size in enumerate(updates.shape))
    indices = View(w.whole(index), along_axis, updates.shape)
    reduction = {} if kind == "set" else {"reduction": kind}
    if kind in ("max", "min"):
        w.draft.require_opset(18)
    operands = map(w.whole, [x, indices, updates])
    return w.draft.emit("ScatterElements", _result(node), *operands, axis=axis, **reduction)


def _reduced(w: Writer, node: Any, axes: tuple[int, ...]) -> tuple[TensorType, int]:
    """The type of a reduction and its `keepdims`, which is 0 if the axes are dropped next."""
    kept, reader = _result(node), w.only_reader(node, movement.Reshape)
    dropped = tuple(size for axis, size in enumerate(kept.shape) if axis not in axes)
    return (TensorType(kept.dtype, dropped), 0) if reader and reader.shape == dropped else (kept, 1)


@emits(along_axes.Reduce, Mean)
def reduce(w: Writer, node: Any, x: View) -> View:
    if not node.op.axes:  # which ONNX would take for all of them
        return x
    op_type = "ReduceMean" if isinstance(node.op, Mean) else _REDUCTIONS[node.op.kind]
    result, keepdims = _reduced(w, node, node.op.axes)
    term = w.draft.emit_along(op_type, result, w.whole(x), node.op.axes, keepdims=keepdims)
    return View.of(term, _result(node).shape)


@emits(along_axes.ArgReduce)
def arg_reduce(w: Writer, node: Any, x: View) -> View:
    op_type, axis = f"Arg{node.op.kind.title()}", node.op.axis
    result, keepdims = _reduced(w, node, (axis,))
    term = w.draft.emit(op_type, result, w.whole(x), axis=axis, keepdims=keepdims)
    return View.of(term, _result(node).shape)


@emits(along_axes.Cumulate)
def cumulate(w: Writer, node: Any, x: View) -> Term:
    op_type = {"add": "CumSum", "mul": "CumProd"}[node.op.kind]
    return w.draft.emit(op_type, _result(node), w.whole(x), w.sizes.scalar(node.op.axis))


@emits(along_axes.Argsort)
def argsort(w: Writer, node: Any, x: View) -> Term:
    axis, results = node.op.axis, [node.inputs[0].type, TensorType(INT64, x.shape)]
    count = w.sizes.vector([x.shape[axis]])
    return w.draft.emit_many("TopK", results, w.whole(x), count, axis=axis, largest=0)[1]


@emits(Softmax)
def softmax(w: Writer, node: Any, x: View) -> Term:
    if node.op.axis != len(x.shape) - 1:
        w.draft.require_opset(13)  # before it, a row is everything from the axis on
    return w.draft.emit("Softmax", _result(node), w.whole(x), axis=node.op.axis)


@emits(along_axes.Matmul)
def matmul(w: Writer, node: Any, a: View, b: View) -> View:
    return matrix_product(w, node, "MatMul", a, b)


def matrix_product(w: Writer, node: Node, op_type: str, a: View, b: View, *others: Term) -> View:
    """A product whose batches broadcast implicitly, and are not flattened into rows."""
    result = _result(node)
    if rows := _unflattened_rows(w, node, a):
        left = w.reshaped(a.base, (*rows, a.shape[1]))
        unflattened = TensorType(result.dtype, (*rows, result.shape[1]))
        return View.of(w.draft.emit(op_type, unflattened, left, w.whole(b), *others), result.shape)
    left, right = w.implicit(a, whole_axes=2), w.implicit(b, whole_axes=2)
    shape = joint_shape([left.type.shape[:-2], right.type.shape[:-2]]) + result.shape[-2:]
    term = w.draft.emit(op_type, TensorType(result.dtype, shape), left, right, *others)
    return View(term, padded(shape, result.rank), result.shape)


def _unflattened_rows(w: Writer, node: Node, a: View) -> Shape:
    """The axes that the rows of `a` were made from, if the result is reshaped back to them."""
    reader = w.only_reader(node, movement.Reshape)
    if not reader or len(a.shape) != 2 or a.compact != a.shape or a.base.type.shape == a.shape:
        return ()
    prefixes = (reader.shape[:end] for end in reversed(range(len(reader.shape))))
    return next((prefix for prefix in prefixes if product(prefix) == a.shape[0]), ())

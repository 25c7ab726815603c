"""Checks as ONNX nodes. ONNX has no assertion, but an index that is out of range is an error.

A graph's types, and so all that is written, hold only if its checks do. Each guard gathers from a
table of one zero, at an index that is 0 just if its check holds. Every result then passes through
a Gather at that zero, so no optimiser can drop the guard. A branch or a loop hands the zeros of
its guards out as one more result.
"""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial, reduce
from itertools import combinations

from refimpl.backends.onnx.draft import Draft, Term, element_type
from refimpl.backends.onnx.matching import Producers
from refimpl.backends.onnx.sizes import SizeWriter
from refimpl.composites.convolution import Conv
from refimpl.composites.quantisation import IntegerMatmul
from refimpl.frontends.onnx.provenance import provenance_of
from refimpl.ir import dims
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Check
from refimpl.ir.types import INT64, Shape, TensorType
from refimpl.ops.along_axes import ArgReduce, Matmul
from refimpl.ops.movement import Broadcast, Concat
from refimpl.ops.pointwise import Pointwise

#: How the name of a guard starts. A runtime's error quotes the name.
ASSUMES = "assumes "

ZERO = TensorType(INT64, ())
#: Ops whose ONNX form refuses the sizes that they do.
_ENFORCING = Matmul | IntegerMatmul | Conv | ArgReduce
#: ONNX ops that are told no size and broadcast by themselves, so each finds the true sizes.
_SIZE_FREE_NAMES = """Abs Add And Cast Ceil Clip Constant Cos Div Elu Equal Erf Exp Floor Gelu
    Greater GreaterOrEqual Identity LeakyRelu Less LessOrEqual Log MatMul Max Min Mul Neg Not Or Pow
    Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Sigmoid Sin Softmax Softplus
    Sqrt Sub Sum Tanh Transpose Where Xor"""
_SIZE_FREE = frozenset(_SIZE_FREE_NAMES.split())


def guards(graph: Graph, draft: Draft, sizes: SizeWriter, reached: Term | None) -> list[Term]:
    """A zero for each check that needs one. `reached` is as for `Writer`."""
    zeros = [_guard(node, draft, sizes, reached) for node in _unenforced(graph, draft)]
    draft.source = ""
    return zeros


def joint_zero(draft: Draft, zeros: Sequence[Term]) -> Term:
    """A zero that needs all of these."""
    return reduce(partial(draft.emit, "Add", ZERO), zeros or [draft.constant(INT64.type(0))])


def after_guards(draft: Draft, zeros: Sequence[Term], results: list[Term]) -> list[Term]:
    """`results`, such that computing one fails if a guard does."""

    def after(x: Term) -> Term:
        stack = draft.emit_along("Unsqueeze", TensorType(x.type.dtype, (1, *x.type.shape)), x, [0])
        return draft.emit("Gather", x.type, stack, joint_zero(draft, zeros), axis=0)

    return list(map(after, results)) if zeros else results


def _always_fails(check: Check) -> bool:
    return bool(check.error) and any(isinstance(slack, int) and slack < 0 for slack in check.slacks)


def claim(check: Check) -> Hashable:
    """What checks that say the same thing have in common."""
    if _always_fails(check):  # it says only that it is not reached
        return check.error
    slack = check.right - check.left
    return frozenset([slack, -slack]) if check.relation == "==" else slack


def _unenforced(graph: Graph, draft: Draft) -> Sequence[Node]:
    checks = {claim(node.op): node for node in graph.nodes if isinstance(node.op, Check)}
    if not checks:
        return []
    for node in graph.nodes:
        for check in _enforced_by(node, graph.producers):
            checks.pop(claim(check), None)
    is_size_free = all(step.op_type in _SIZE_FREE for step in draft.steps)
    return [node for node in checks.values() if not (is_size_free and _is_left_to_onnx(node))]


def _enforced_by(node: Node, producers: Producers) -> Iterable[Check]:
    """What must hold for the ONNX form of `node` to be valid."""

    def own_shape(value: Value) -> Shape:
        maker = producers.get(value)
        return (maker.inputs[0] if maker and isinstance(maker.op, Broadcast) else value).type.shape

    if isinstance(node.op, _ENFORCING):
        return node.op.conditions(*(value.type for value in node.inputs))
    if isinstance(node.op, Concat | Pointwise):
        columns = enumerate(zip(*map(own_shape, node.inputs), strict=True))
        return [
            Check(a, "==", b, "")
            for axis, sizes in columns
            for a, b in combinations({*sizes} - {1}, 2)
            if (axis != node.op.axis if isinstance(node.op, Concat) else _neither_stretches(a, b))
        ]
    return getattr(node.op, "requirements", ())  # which a restored ONNX node has


def _neither_stretches(a: dims.Dim, b: dims.Dim) -> bool:
    """Whether one is 1 only if the other is, so that they broadcast only if they are equal."""
    return bool(dims.minimum(a, 2) == dims.minimum(b, 2))


def _is_left_to_onnx(node: Node) -> bool:
    """Whether the check is of two named sizes, in a model that never asked for a size.

    A fixed size may be that of a constant, whose broadcast folding can remove.
    """
    check, provenance = node.op, provenance_of(node)
    assert isinstance(check, Check)
    are_named = check.relation == "==" and all(map(dims.as_atom, (check.left, check.right)))
    return are_named and provenance is not None and provenance.setting.op_types <= _SIZE_FREE


def _guard(node: Node, draft: Draft, sizes: SizeWriter, reached: Term | None) -> Term:
    check, draft.source = node.op, ""
    assert isinstance(check, Check)
    name = f"{ASSUMES}{check.left} {check.relation} {check.right}"
    name = f"{check.error}: {check.message}" if check.error else name
    if _always_fails(check):  # a constant index would make a runtime complain as it loads the model
        truth = reached or draft.constant(True)
        excess = draft.emit("Cast", ZERO, truth, to=element_type(INT64))
    elif check.relation == "==":
        gap = draft.emit("Sub", ZERO, sizes.scalar(check.left), sizes.scalar(check.right))
        excess = draft.emit("Abs", ZERO, gap)
    else:
        excess = sizes.scalar(dims.maximum(check.left - check.right, 0))
    draft.source = f"{name}, at {node.source}" if node.source else name
    return draft.emit("Gather", ZERO, draft.integers([0]), excess, axis=0)

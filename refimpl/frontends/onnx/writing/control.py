"""Control flow as If and Loop. A subgraph reads what does not change from the graph around it."""

from collections.abc import Sequence
from typing import Any

from refimpl.frontends.onnx.writing.draft import Draft, Term
from refimpl.frontends.onnx.writing.views import View
from refimpl.frontends.onnx.writing.writer import Writer, spells
from refimpl.ir.dims import Dim
from refimpl.ir.graph import Graph, Node
from refimpl.ir.types import BOOL, INT64, TensorType
from refimpl.ops.control import If, Scan, While

#: The first inputs of a loop's body: the number of the step, and whether to take it.
_LOOP_INPUTS = TensorType(INT64, ()), TensorType(BOOL, ())
_NO_LIMIT = 2**63 - 1


@spells(If)
def branch(w: Writer, node: Any, condition: View, *operands: View) -> Sequence[Term]:
    def arm(region: Graph) -> Draft:
        draft = w.draft.subgraph()
        return draft.finish(w.write_region(region, draft, operands))

    if not node.outputs:
        return ()
    arms = {"then_branch": arm(node.op.then), "else_branch": arm(node.op.otherwise)}
    return w.draft.emit_many("If", _results(node), w.whole(condition), **arms)


@spells(While)
def while_loop(w: Writer, node: Any, *operands: View) -> Sequence[Term]:
    """Loop wants the condition once before it starts, and then at the end of every step."""
    carried, fixed = operands[: len(node.outputs)], operands[len(node.outputs) :]
    (starts,) = w.write_region(node.op.condition, w.draft, operands)
    body = w.draft.subgraph([*_LOOP_INPUTS, *_results(node)])
    updated = w.write_region(node.op.body, body, [*body.inputs[2:], *fixed])
    (goes_on,) = w.write_region(node.op.condition, body, [*updated, *fixed])
    return _loop(w, node, _NO_LIMIT, starts, carried, body.finish([goes_on, *updated]))


@spells(Scan)
def scan(w: Writer, node: Any, *operands: View) -> Sequence[Term]:
    """A counted Loop, since runtimes refuse a Scan over no rows."""
    count, end = node.op.carried, node.op.carried + node.op.scanned
    body = w.draft.subgraph([*_LOOP_INPUTS, *_results(node)[:count]])
    step, goes_on, *carried = body.inputs
    rows = [
        body.emit("Gather", value.type, w.whole(x), step, axis=0)
        for x, value in zip(operands[count:end], node.op.body.inputs[count:end], strict=True)
    ]
    results = w.write_region(node.op.body, body, [*carried, *rows, *operands[end:]])
    length, starts = operands[count].shape[0], w.draft.constant(True)
    terms = _loop(w, node, length, starts, operands[:count], body.finish([goes_on, *results]))
    return [*terms[:count], *(_with_row_shape(w, stack) for stack in terms[count:])]


def _with_row_shape(w: Writer, stack: Term) -> Term:
    """After no steps, Loop cannot know the sizes of a row unless they are fixed."""
    if all(isinstance(size, int) for size in stack.type.shape[1:]):
        return stack
    return w.draft.emit("Reshape", stack.type, stack, w.sizes.vector(stack.type.shape), allowzero=1)


def _loop(
    w: Writer, node: Node, limit: Dim, starts: Term, carried: Sequence[View], body: Draft
) -> Sequence[Term]:
    w.draft.require_opset(11)  # where a loop may carry nothing
    operands = w.sizes.scalar(limit), starts, *map(w.whole, carried)
    return w.draft.emit_many("Loop", _results(node), *operands, body=body)


def _results(node: Node) -> list[TensorType]:
    return [value.type for value in node.outputs]

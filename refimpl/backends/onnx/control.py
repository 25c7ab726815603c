"""Control flow as If and Loop. A subgraph reads what does not change from the graph around it."""

from collections.abc import Sequence
from typing import Any

from refimpl.backends.onnx.draft import Draft, Term
from refimpl.backends.onnx.guards import ZERO, joint_zero
from refimpl.backends.onnx.views import View
from refimpl.backends.onnx.writer import Writer, emits
from refimpl.ir.dims import Dim
from refimpl.ir.graph import Node
from refimpl.ir.types import BOOL, INT64, TensorType
from refimpl.ops.control import If, Scan, While

#: The first inputs of a loop's body: the number of the step, and whether to take it.
_LOOP_INPUTS = TensorType(INT64, ()), TensorType(BOOL, ())
_NO_LIMIT = 2**63 - 1


@emits(If)
def branch(w: Writer, node: Any, condition: View, *operands: View) -> Sequence[Term]:
    taken = w.whole(condition)
    truths = taken, w.draft.emit("Not", taken.type, taken)
    drafts, regions = (w.draft.subgraph(), w.draft.subgraph()), (node.op.then, node.op.otherwise)
    written = list(map(w.write_region, regions, drafts, [operands] * 2, truths))
    has_guards = any(zeros for _, zeros in written)
    then, otherwise = (
        draft.finish([*results, joint_zero(draft, zeros)] if has_guards else results)
        for draft, (results, zeros) in zip(drafts, written, strict=True)
    )
    if not then.outputs:
        return ()
    types = [*_results(node), *[ZERO] * has_guards]
    terms = w.draft.emit_many("If", types, taken, then_branch=then, else_branch=otherwise)
    w.zeros += terms[len(node.outputs) :]
    return terms[: len(node.outputs)]


@emits(While)
def while_loop(w: Writer, node: Any, *operands: View) -> Sequence[Term]:
    """Loop wants the condition once before it starts, and then at the end of every step."""
    carried, fixed = operands[: len(node.outputs)], operands[len(node.outputs) :]
    (starts,), zeros = w.write_region(node.op.condition, w.draft, operands, w.reached)
    w.zeros += zeros
    body = w.draft.subgraph([*_LOOP_INPUTS, *_results(node)])
    _, running, *current = body.inputs
    updated, zeros = w.write_region(node.op.body, body, [*current, *fixed], running)
    (goes_on,), more = w.write_region(node.op.condition, body, [*updated, *fixed], running)
    return _loop(w, node, _NO_LIMIT, starts, carried, body, [goes_on, *updated], zeros + more)


@emits(Scan)
def scan(w: Writer, node: Any, *operands: View) -> Sequence[Term]:
    """A counted Loop, since runtimes refuse a Scan over no rows."""
    count, end = node.op.carried, node.op.carried + node.op.scanned
    body = w.draft.subgraph([*_LOOP_INPUTS, *_results(node)[:count]])
    step, goes_on, *carried = body.inputs
    rows = [
        body.emit("Gather", value.type, w.whole(x), step, axis=0)
        for x, value in zip(operands[count:end], node.op.body.inputs[count:end], strict=True)
    ]
    results, zeros = w.write_region(node.op.body, body, [*carried, *rows, *operands[end:]], goes_on)
    length, starts = operands[count].shape[0], w.draft.constant(True)
    terms = _loop(w, node, length, starts, operands[:count], body, [goes_on, *results], zeros)
    return [*terms[:count], *(_with_row_shape(w, stack) for stack in terms[count:])]


def _with_row_shape(w: Writer, stack: Term) -> Term:
    """After no steps, Loop cannot know the sizes of a row unless they are fixed."""
    if all(isinstance(size, int) for size in stack.type.shape[1:]):
        return stack
    return w.draft.emit("Reshape", stack.type, stack, w.sizes.vector(stack.type.shape), allowzero=1)


def _loop(
    w: Writer,
    node: Node,
    limit: Dim,
    starts: Term,
    carried: Sequence[View],
    body: Draft,
    results: list[Term],
    zeros: Sequence[Term],
) -> Sequence[Term]:
    """`body` gives `results`. The `zeros` of its guards are summed and carried first."""
    w.draft.require_opset(11)  # where a loop may carry nothing
    initial, types = list(map(w.whole, carried)), _results(node)
    if zeros:
        body.inputs.insert(len(_LOOP_INPUTS), Term(ZERO))
        results.insert(1, joint_zero(body, zeros))
        initial, types = [joint_zero(w.draft, []), *initial], [ZERO, *types]
    limit_term = w.sizes.scalar(limit)
    terms = w.draft.emit_many(
        "Loop", types, limit_term, starts, *initial, body=body.finish(results)
    )
    w.zeros += terms[: bool(zeros)]
    return terms[bool(zeros) :]


def _results(node: Node) -> list[TensorType]:
    return [value.type for value in node.outputs]

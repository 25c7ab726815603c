"""A launch of code that was not recorded: a custom op's Numba or C function."""

from collections.abc import Sequence
from dataclasses import dataclass

from refimpl.ir.dims import Symbol, symbols_in
from refimpl.ir.graph import Node, Value
from refimpl.locks import cached_property
from refimpl.loops.kernel import Buffer, Kernel
from refimpl.loops.lowering import Launch
from refimpl.loops.recorder import Recorder


@dataclass(frozen=True)
class ExternalKernel(Kernel):
    """Its buffers are the operands of `node`, and then the results.

    Its instructions only say which buffers it reads and writes. Their indices and values mean
    nothing, so no analysis may rely on them.
    """

    node: Node

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        values = (*self.node.inputs, *self.node.outputs)
        dims = (dim for it in values for dim in it.type.shape)
        return symbols_in(*dims, *(it.expr for it in self.node.op.symbols()))


def external_launch(node: Node, operands: Sequence[Value], results: Sequence[Value]) -> Launch:
    values, ops = (*operands, *results), Recorder()
    buffers = tuple(Buffer(number, it.type.dtype) for number, it in enumerate(values))
    for buffer in buffers[: len(operands)]:
        ops.load(buffer, 0)
    for buffer in buffers[len(operands) :]:
        ops.store(buffer, 1, ops.constant(0, buffer.dtype))
    kernel = ExternalKernel((), buffers, tuple(ops.instructions), node)
    return Launch(kernel, values, (node,), (node,), (*node.inputs, *node.outputs))

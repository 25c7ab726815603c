"""The step that calls code that was not recorded: a custom op's Numba or C function."""

from collections.abc import Sequence
from dataclasses import dataclass

from refimpl.ir.dims import Symbol, symbols_in
from refimpl.ir.graph import Node, Value
from refimpl.locks import cached_property
from refimpl.loops.instructions import Buffer
from refimpl.loops.kernel import Kernel
from refimpl.loops.lowering import Launch


@dataclass(frozen=True)
class ExternalKernel(Kernel):
    """It has no instructions. Its buffers are the operands of `node`, and then the results."""

    node: Node

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.buffers[: len(self.node.inputs)]

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.buffers[len(self.node.inputs) :]

    def _describe(self) -> str:
        return f"the compiled function of {self.node.op.title}"

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        values = (*self.node.inputs, *self.node.outputs)
        dims = (dim for value in values for dim in value.type.shape)
        return symbols_in(*dims, *(symbol.expr for symbol in self.node.op.symbols()))


@dataclass(frozen=True)
class ExternalLaunch(Launch):
    """Nothing is known of the order in which it reads and writes, and it may fail at any point."""

    kernel: ExternalKernel

    @classmethod
    def of(cls, node: Node, operands: Sequence[Value], results: Sequence[Value]) -> Launch:
        values = (*operands, *results)
        buffers = tuple(Buffer(number, value.type.dtype) for number, value in enumerate(values))
        kernel = ExternalKernel((), buffers, (), node)
        return cls(kernel, values, (node,), (node,), (*node.inputs, *node.outputs))

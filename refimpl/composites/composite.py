"""What a composite's record must say."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph, Value
from refimpl.ir.op import Op
from refimpl.ir.types import TensorType
from refimpl.tensor import Tensor


class Composite(Op, abstract=True):
    required = ("infer", "decompose")
    #: Operand tensors to the result (or a tuple of them), in simpler ops. This defines the op.
    decompose: ClassVar[Callable[..., Tensor | tuple[Tensor, ...]]]

    def expand(self, builder: Builder, inputs: Sequence[Value]) -> tuple[Value, ...]:
        results = self.decompose(*(Tensor(builder, value) for value in inputs))
        return tuple(it.value for it in (results if isinstance(results, tuple) else [results]))

    def as_graph(self, types: Sequence[TensorType]) -> Graph:
        builder = Builder()
        inputs = [builder.input(f"x{position}", it) for position, it in enumerate(types)]
        return builder.finish(self.expand(builder, inputs))

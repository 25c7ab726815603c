"""What a composite's record must say."""

from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph, Value
from refimpl.ir.op import Check, Op, require
from refimpl.ir.types import Shape, TensorType
from refimpl.tensor import Tensor


class Composite(Op, abstract=True):
    required = ("infer", "decompose")
    #: Operand tensors to the result (or a tuple of them), in simpler ops. This defines the op.
    decompose: ClassVar[Callable[..., Tensor | tuple[Tensor, ...]]]

    def expand(self, builder: Builder, inputs: Sequence[Value]) -> tuple[Value, ...]:
        results = self.decompose(*(Tensor(builder, value) for value in inputs))
        return tuple(x.value for x in (results if isinstance(results, tuple) else [results]))

    def as_graph(self, types: Sequence[TensorType]) -> Graph:
        builder = Builder()
        inputs = [
            builder.input(f"x{position}", tensor_type) for position, tensor_type in enumerate(types)
        ]
        return builder.finish(self.expand(builder, inputs))


def broadcasts_to(operand: TensorType, shape: Shape) -> Iterator[Check]:
    """The conditions under which `operand` stretches to `shape`."""
    problem = f"{operand} does not broadcast to {list(shape)}"
    require(operand.rank <= len(shape), problem)
    for size, wanted in zip(reversed(operand.shape), reversed(shape), strict=False):
        if size != 1:
            yield Check(size, "==", wanted, problem)

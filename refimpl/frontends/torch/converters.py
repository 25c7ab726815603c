"""The table of PyTorch's ops, and what a converter may ask about the call it converts.

A converter is `function(call, *arguments)`, with every argument of the op's schema in order, less
those that only describe the result. PyTorch has already worked out the result's type, so the reader
casts what a converter returns, and adds or drops its axes of size one.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from refimpl.frontends.shared.shapes import normal_axes, normal_axis
from refimpl.frontends.torch.sizes import Symbols
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Expr
from refimpl.ir.types import DType, Shape, TensorType, accumulator_dtype
from refimpl.ops.sources import Size
from refimpl.tensor import Tensor, constant, source

Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}
#: What stands in for an op while PyTorch traces. See `decomposing.py`.
Wrapper = Callable[..., Any]


def converts(names: str, namespace: str = "aten") -> Callable[[Converter], Converter]:
    """`names` are overloads, such as "add.Tensor relu", where a bare name is the default one."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update({f"{namespace}.{name}": converter for name in names.split()})
        return converter

    return register


def overloads(names: str) -> list[Any]:
    """The ATen ops that `names` lists, written as for `converts`."""
    qualified = (name if "." in name else f"{name}.default" for name in names.split())
    return [operator.attrgetter(name)(torch.ops.aten) for name in qualified]


def by_name(schema: Any, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    names = (parameter.name for parameter in schema.arguments)
    return {**dict(zip(names, positional, strict=False)), **named}


def op_name(target: Any) -> str:
    """The name that `CONVERTERS` would have for a node's target."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removesuffix(".default")
    is_control = isinstance(target, torch._ops.HigherOrderOperator)
    return f"{'higher_order' if is_control else 'python'}.{target.__name__}"


@dataclass
class Call:
    builder: Builder
    symbols: Symbols
    node: torch.fx.Node

    @property
    def type(self) -> TensorType:
        """The type of the result, or of the first of several. If complex, that of each part."""
        example = self.node.meta["val"]
        return self.symbols.part_type(example[0] if isinstance(example, tuple | list) else example)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def example(self, position: int) -> Any:
        """An argument as PyTorch traced it: a number, or a tensor with no data."""
        argument = self.node.args[position]
        return argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument

    def tensor(self, operand: Any, dtype: DType) -> Tensor:
        """A tensor, a size or a number, as a tensor of `dtype`."""
        if isinstance(operand, Expr):
            operand = source(self.builder, Size(operand))
        if isinstance(operand, Tensor):
            return operand.astype(dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            return constant(self.builder, np.array(operand).astype(dtype))

    def promoted(self, operand: Any) -> Tensor:
        """`operand` as PyTorch computes with it: in the result's dtype, but float32 for a half."""
        return self.rounded(operand) if isinstance(operand, Tensor) else self.unrounded(operand)

    def rounded(self, operand: Any) -> Tensor:
        """The same, for kernels that first round even a number to the result's 16 bits."""
        return self.tensor(operand, self.dtype).widened()

    def unrounded(self, operand: Any) -> Tensor:
        """The same, for kernels that do not round even a tensor."""
        return self.tensor(operand, accumulator_dtype(self.dtype))


def along(x: Tensor, dim: int) -> tuple[Tensor, int]:
    """`x` and one of its axes. PyTorch lets a scalar pass for a vector of one element."""
    x = x.reshape(x.shape or (1,))
    return x, normal_axis(dim, x.rank)


def axes_of(x: Tensor, dims: Any) -> tuple[int, ...]:
    """The axes that a reduction names. Naming none means all."""
    return tuple(sorted(normal_axes(None if dims == [] or not x.rank else dims, x.rank)))

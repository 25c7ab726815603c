"""PyTorch's symbolic sizes, which are SymPy expressions, as ours."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch

from refimpl.errors import UnsupportedError
from refimpl.frontends.torch.arrays import dtype_from_torch
from refimpl.ir import dims
from refimpl.ir.dims import Dim
from refimpl.ir.types import Shape, TensorType

_FUNCTIONS: Mapping[str, Callable[[Any, Any], Dim]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": dims.floor_divide,
    "CleanDiv": dims.floor_divide,
    "Mod": dims.modulo,
    "PythonMod": dims.modulo,
    "Min": dims.minimum,
    "Max": dims.maximum,
}


class Symbols(dict[Any, Dim]):
    """The size that each of PyTorch's symbols stands for."""

    def declare(self, tensor: torch.Tensor) -> None:
        """Name the symbols that are whole axes of an input."""
        self.learn(tensor, tuple(dims.symbol(str(size)) for size in tensor.shape))

    def learn(self, tensor: torch.Tensor, shape: Shape) -> None:
        """Take `shape` for those axes of `tensor` that are new symbols."""
        for size, ours in zip(tensor.shape, shape, strict=False):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                self.setdefault(size.node.expr, ours)

    def size_of(self, size: Any) -> Dim:
        """`size` is an integer, a `SymInt` or a SymPy expression."""
        expr = size.node.expr if isinstance(size, torch.SymInt) else size
        if isinstance(expr, int) or expr.is_Integer:
            return int(expr)
        if expr in self:
            return self[expr]
        if expr.is_Symbol:
            raise UnsupportedError(f"size {expr} depends on data, or is no whole axis of an input")
        name, operands = type(expr).__name__, expr.args
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            name, operands = "Mul", [expr.base] * int(expr.exp)
        if name not in _FUNCTIONS:
            raise UnsupportedError(f"the size expression {expr} is not supported")
        return reduce(_FUNCTIONS[name], map(self.size_of, operands))

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        return TensorType(dtype_from_torch(tensor.dtype), map(self.size_of, tensor.shape))

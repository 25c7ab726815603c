"""PyTorch's symbolic sizes, which are SymPy expressions, as ours."""

import math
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

#: From a numerator and a positive denominator to their quotient, rounded.
ROUNDINGS: Mapping[str, Callable[[Dim, int], Dim]] = {
    "FloorToInt": dims.floor_divide,
    "CeilToInt": lambda top, bottom: -dims.floor_divide(-top, bottom),
    "TruncToInt": lambda top, bottom: (
        dims.floor_divide(dims.maximum(top, 0), bottom)
        - dims.floor_divide(dims.maximum(-top, 0), bottom)
    ),
}
#: A float of few bits, such as 1.5, multiplies any size that fits in memory without rounding.
_EXACT_FACTOR = 2**12


def exact_ratio(factor: float) -> tuple[int, int] | None:
    """`factor` as a fraction, if its product with a size never rounds."""
    if not math.isfinite(factor):
        return None
    top, bottom = float(factor).as_integer_ratio()
    return (top, bottom) if max(abs(top), bottom) <= _EXACT_FACTOR else None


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

    def adopt(self, size: Any, ours: Dim) -> Dim:
        """`size_of`, but a size that cannot be worked out is from now on `ours`."""
        try:
            return self.size_of(size)
        except UnsupportedError:
            return self.setdefault(size.node.expr, ours)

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
        if name in ROUNDINGS:
            return ROUNDINGS[name](*self._quotient(*operands))
        if name not in _FUNCTIONS:
            raise UnsupportedError(f"the size expression {expr} is not supported")
        return reduce(_FUNCTIONS[name], map(self.size_of, operands))

    def _quotient(self, expr: Any) -> tuple[Dim, int]:
        """A numerator and a denominator whose quotient rounds to a whole as the float does."""
        name, operands = type(expr).__name__, expr.args
        if name == "IntTrueDiv" and operands[1].is_Integer and operands[1] > 0:
            return self.size_of(operands[0]), int(operands[1])
        factor, rest = expr.as_coeff_Mul()
        if type(rest).__name__ == "ToFloat" and (ratio := exact_ratio(factor)):
            return ratio[0] * self.size_of(rest.args[0]), ratio[1]
        raise UnsupportedError(f"the size expression {expr} depends on how floats round")

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        return TensorType(dtype_from_torch(tensor.dtype), map(self.size_of, tensor.shape))

    def part_type(self, tensor: torch.Tensor) -> TensorType:
        """`type_of`, but for a complex tensor that of its real part."""
        return TensorType(dtype_from_torch(tensor.dtype.to_real()), map(self.size_of, tensor.shape))

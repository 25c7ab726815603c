"""The conditions on sizes that exporting assumed, as checks.

A saved program keeps them only as Python text, which is parsed here and never run. Each becomes a
size that is zero if it holds, and positive if not.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from torch.export import ExportedProgram
from torch.utils._pytree import keystr, tree_leaves_with_path

from refimpl.errors import UnsupportedError
from refimpl.frontends.torch.sizes import ROUNDINGS, exact_ratio
from refimpl.ir import dims
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Dim
from refimpl.ir.op import Check
from refimpl.ir.size_parser import require_small
from refimpl.tensor import Tensor

_ARITHMETIC: Mapping[type, Callable[[Any, Any], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: dims.floor_divide,
    ast.Mod: dims.modulo,
}
#: By how much a comparison fails, given its left side less its right. It holds at zero or below.
_EXCESS: Mapping[type, Callable[[Dim], Dim]] = {
    ast.LtE: lambda gap: gap,
    ast.Lt: lambda gap: gap + 1,
    ast.GtE: lambda gap: -gap,
    ast.Gt: lambda gap: 1 - gap,
    ast.Eq: lambda gap: dims.maximum(gap, -gap),
    ast.NotEq: lambda gap: 1 - dims.maximum(gap, -gap),
}


def check_guards(builder: Builder, program: ExportedProgram, arguments: Sequence[Any]) -> None:
    """`arguments` stand for the program's flattened user inputs."""
    sizes = _sizes_by_expression(program, arguments) if program._guards_code else {}
    for guard in program._guards_code:
        try:
            violation = _violation(ast.parse(guard, mode="eval").body, sizes)
        except (SyntaxError, UnsupportedError) as error:
            raise UnsupportedError(f"the guard {guard} cannot be checked: {error}") from None
        builder.emit_many(Check(violation, "<=", 0, f"the program was exported for {guard}"))


def _sizes_by_expression(program: ExportedProgram, arguments: Sequence[Any]) -> dict[str, Dim]:
    """The inputs' sizes and strides, under each expression that PyTorch's tracers have for them."""
    signature: Any = program.module_call_graph[0].signature
    positional, named = signature.in_spec.unflatten(arguments)
    tree = dict(zip(signature.forward_arg_names or (), positional, strict=False)) | named
    # The second of `*rest` is named "rest_1", but a guard calls it `rest[1]`.
    starred = {
        re.sub(r"^\['(\w+)_(\d+)'\]", r"['\1'][\2]", keystr(path)): it
        for path, it in tree_leaves_with_path(tree)
    }
    leaves = tree_leaves_with_path({"flat_args": list(arguments)} | tree)
    return {
        f"L{path}.{method}()[{axis}]": size
        for path, x in (starred | {keystr(path): it for path, it in leaves}).items()
        if isinstance(x, Tensor)
        for axis in range(x.rank)
        # A graph's inputs have no layout, so they behave as dense ones.
        for method, size in (("size", x.shape[axis]), ("stride", dims.product(x.shape[axis + 1 :])))
    }


def _violation(node: ast.expr, sizes: Mapping[str, Dim]) -> Dim:
    match node:
        case ast.Compare(left, [relation], [right]) if type(relation) in _EXCESS:
            gap = _size(left, sizes) - _size(right, sizes)
            violation = dims.maximum(_EXCESS[type(relation)](gap), 0)
        case ast.BoolOp(connective, operands):
            join = dims.maximum if isinstance(connective, ast.And) else dims.minimum
            violation = reduce(join, (_violation(operand, sizes) for operand in operands))
        case ast.UnaryOp(ast.Not(), operand):
            violation = dims.maximum(1 - _violation(operand, sizes), 0)
        case _:
            raise UnsupportedError(f"{ast.unparse(node)} is no comparison of sizes")
    return require_small(violation)


def _size(node: ast.expr, sizes: Mapping[str, Dim]) -> Dim:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_size(operand, sizes)
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return require_small(_ARITHMETIC[type(op)](_size(left, sizes), _size(right, sizes)))
        case ast.Call(ast.Name("min" | "max" as name), [_, *_] as operands, []):
            return reduce(dims.FUNCTIONS[name], (_size(operand, sizes) for operand in operands))
        case ast.Call(ast.Attribute(ast.Name("math"), "floor" | "ceil" | "trunc" as name), [x], []):
            return require_small(ROUNDINGS[f"{name.title()}ToInt"](*_quotient(x, sizes)))
    if ast.unparse(node) not in sizes:
        raise UnsupportedError(f"{ast.unparse(node)} is not integer arithmetic on sizes")
    return sizes[ast.unparse(node)]


def _quotient(node: ast.expr, sizes: Mapping[str, Dim]) -> tuple[Dim, int]:
    """A numerator and a denominator whose quotient rounds to a whole as the float does."""
    match node:
        case ast.BinOp(top, ast.Div(), ast.Constant(int(bottom))) if bottom > 0:
            return _size(top, sizes), bottom
        case ast.BinOp(
            ast.Constant(float(factor)),
            ast.Mult(),
            ast.Call(ast.Attribute(ast.Name("torch"), "sym_float"), [size], []),
        ) if ratio := exact_ratio(factor):
            return ratio[0] * _size(size, sizes), ratio[1]
    raise UnsupportedError(f"{ast.unparse(node)} depends on how floats round")

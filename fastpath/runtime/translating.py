"""Compiling the runtime's own Python, in which every value is a 64-bit integer, to LLVM's IR.

Numba can do this too, but importing it and inferring these types takes seconds, before the first
answer of every new installation. A name is a local variable, a constant, an intrinsic or another
such function. Only the syntax that `runner.py` and `entry.py` use is known.
"""

import ast
import inspect
from collections.abc import Callable
from functools import cache, reduce
from types import ModuleType
from typing import Any

from llvmlite import ir

from fastpath.cpu.simd.lanes import I64, choose, index_op
from fastpath.runtime.intrinsics import Intrinsic
from refimpl.errors import UnsupportedError

_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.LShift: "shl"}
_ARITHMETIC |= {ast.RShift: "ashr", ast.BitAnd: "and_", ast.BitOr: "or_"}
_DIVISIONS = {ast.FloorDiv: "//", ast.Mod: "%"}
_RELATIONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}


def translate(function: Callable[..., int], symbol: str) -> Any:
    """An LLVM module whose `symbol` is this function, as C would call it."""
    _Function(module := ir.Module(), function, symbol)
    return module


@cache
def _definitions(module: ModuleType | None) -> dict[str, ast.FunctionDef]:
    assert module is not None
    try:
        statements = ast.parse(inspect.getsource(module)).body
    except OSError:
        raise UnsupportedError(
            f"the fast path compiles {module.__name__} from its source, which this installation "
            "lacks. Ship that file too, or ship an export of the model"
        ) from None
    return {node.name: node for node in statements if isinstance(node, ast.FunctionDef)}


class _Function:
    def __init__(self, module: Any, function: Any, symbol: str) -> None:
        self.module, self.globals = module, function.__globals__
        tree, code = _definitions(inspect.getmodule(function))[function.__name__], function.__code__
        self.native = ir.Function(module, ir.FunctionType(I64, [I64] * code.co_argcount), symbol)
        self.builder = builder = ir.IRBuilder(self.native.append_basic_block())
        #: LLVM moves these from the stack to registers.
        self.variables = {name: builder.alloca(I64) for name in code.co_varnames}
        for name, argument in zip(code.co_varnames, self.native.args, strict=False):
            builder.store(argument, self.variables[name])
        #: Where `break` goes.
        self.exits: list[Any] = []
        self.block(tree.body[bool(ast.get_docstring(tree)) :])
        builder.ret(I64(0))

    def block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, statement: ast.stmt) -> None:
        builder = self.builder
        match statement:
            case ast.Assign([ast.Name(name)], value):
                builder.store(self.value(value), self.variables[name])
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, result in zip(targets, list(map(self.value, values)), strict=True):
                    builder.store(result, self.variables[ast.unparse(target)])
            case ast.AugAssign(target, operator, value):
                self.statement(ast.Assign([target], ast.BinOp(target, operator, value)))
            case ast.Expr(value):
                self.value(value)
            case ast.If(test, body, otherwise):
                with builder.if_else(self.truth(test)) as arms:
                    for arm, block in zip(arms, (body, otherwise), strict=True):
                        with arm:
                            self.block(block)
            case ast.While(test, body, []):
                self.loop(lambda: self.truth(test), body, [])
            case ast.For(ast.Name(name) as counter, ast.Call(ast.Name("range"), limits), body, []):
                start, stop = [I64(0), *map(self.value, limits)][-2:]
                builder.store(start, self.variables[name])
                step = ast.AugAssign(counter, ast.Add(), ast.Constant(1))
                self.loop(lambda: builder.icmp_signed("<", self.value(counter), stop), body, [step])
            case ast.Break():
                builder.branch(self.exits[-1])
                builder.position_at_end(builder.append_basic_block("unreachable"))
            case ast.Return(ast.expr() as value):
                builder.ret(self.value(value))
                builder.position_at_end(builder.append_basic_block("unreachable"))
            case _:
                raise SyntaxError(f"native code cannot say `{ast.unparse(statement)}`")

    def loop(self, goes_on: Callable[[], Any], body: list[ast.stmt], step: list[ast.stmt]) -> None:
        builder = self.builder
        test, inside, after = map(builder.append_basic_block, ("test", "body", "after"))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(goes_on(), inside, after)
        builder.position_at_end(inside)
        self.exits.append(after)
        self.block(body + step)
        self.exits.pop()
        builder.branch(test)
        builder.position_at_end(after)

    def truth(self, expression: ast.expr) -> Any:
        return self.builder.icmp_signed("!=", self.value(expression), I64(0))

    def value(self, expression: ast.expr) -> Any:
        builder, value = self.builder, self.value
        match expression:
            case ast.Name(name) if name in self.variables:
                return builder.load(self.variables[name])
            case ast.Constant() | ast.Name() | ast.Attribute():
                return I64(int(eval(ast.unparse(expression), self.globals)))
            case ast.BinOp(left, operator, right) if type(operator) in _DIVISIONS:
                return index_op(builder, _DIVISIONS[type(operator)], value(left), value(right))
            case ast.BinOp(left, operator, right):
                return getattr(builder, _ARITHMETIC[type(operator)])(value(left), value(right))
            case ast.Compare(left, [relation], [right]):
                holds = builder.icmp_signed(_RELATIONS[type(relation)], value(left), value(right))
                return builder.zext(holds, I64)
            case ast.UnaryOp(ast.Not(), operand):
                return builder.zext(builder.not_(self.truth(operand)), I64)
            case ast.UnaryOp(ast.Invert(), operand):
                return builder.not_(value(operand))
            case ast.IfExp(test, body, otherwise):
                return choose(
                    builder, self.truth(test), lambda: value(body), lambda: value(otherwise)
                )
            case ast.BoolOp(ast.And(), operands):  # like `or`, it gives only a truth
                return value(reduce(lambda a, b: ast.IfExp(a, b, ast.Constant(0)), operands))
            case ast.BoolOp(ast.Or(), operands):
                return value(reduce(lambda a, b: ast.IfExp(a, ast.Constant(1), b), operands))
            case ast.Call(ast.Name("min"), [left, right], []):
                return index_op(builder, "min", value(left), value(right))
            case ast.Call(ast.Name(name), arguments, []):
                return self.call(self.globals[name], list(map(value, arguments)))
        raise SyntaxError(f"native code cannot say `{ast.unparse(expression)}`")

    def call(self, function: Any, arguments: list[Any]) -> Any:
        if isinstance(function, Intrinsic):
            return function.emit(self.builder, *arguments)
        if function.__name__ not in self.module.globals:
            callee = _Function(self.module, function, function.__name__).native
            callee.linkage = "internal"
            callee.attributes.add("alwaysinline")
        return self.builder.call(self.module.globals[function.__name__], arguments)

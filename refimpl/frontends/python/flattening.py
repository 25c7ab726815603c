"""Three-address form: one operation in each statement, in Python's own order of evaluation.

    return np.clip(x - blur(x), 0, 1)

becomes `t0 = np`, `t1 = t0.clip`, ..., `t5 = t3(t4)`, `t6 = t2 - t5`, and so on. The call of `blur`
can then stay in Python while what comes before it and after it is compiled.
"""

import ast
import copy
from collections.abc import Iterator
from typing import Any

from refimpl.frontends.python.source import at

TEMPORARY = "__truefold_{}__"
#: The names of the calls that a compiled loop can count through.
_COUNTED = {"range", "prange", "enumerate", "reversed", "zip"}
_COUNTED |= {"product", "ndindex", "pndindex", "ndenumerate"}


class Flattener:
    """Flattens the statements of one block. The blocks inside them stay as they are."""

    def __init__(self, numbers: Iterator[int], names: dict[str, str]) -> None:
        self._numbers = numbers
        #: For each temporary, the text of what it holds.
        self._names = names
        self.statements: list[ast.stmt] = []

    def add(self, statement: ast.stmt) -> None:
        statement = copy.copy(statement)
        match statement:
            case ast.Assign(targets, value):
                operand = self._operand(value)
                for target in targets:
                    self._assign(self._operation(target), operand)
                return
            case ast.AugAssign(target, operator, value):
                self._augment(target, operator, value)
                return
            case ast.Expr(value):
                statement.value = self._operation(value)
            case ast.Return(ast.expr() as value):
                statement.value = self._operand(value)
            case ast.If(test):
                statement.test = self._operand(test)
            case ast.For(iter=iterable):
                statement.iter = self._header(iterable)
        self.statements.append(statement)

    def _header(self, iterable: ast.expr) -> ast.expr:
        """A call of `range` or its kin stays with its loop, which may then be compiled."""
        match iterable:
            case ast.Attribute(attr="flat"):
                return self._operation(iterable)
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name(), name), args) if (
                name in _COUNTED and not _unpacks(args)
            ):
                node = copy.copy(iterable)
                node.args = list(map(self._header, args))
                return node
        return self._operand(iterable)

    def _augment(self, target: ast.expr, operator: ast.operator, value: ast.expr) -> None:
        place: Any = self._operation(target)
        current = copy.copy(place)
        current.ctx = ast.Load()
        result = self._temporary(current, target)
        operand = self._operand(value)
        self.statements.append(at(target, ast.AugAssign(_stored(result), operator, operand)))
        self._assign(place, result)

    def _operand(self, node: ast.expr) -> ast.expr:
        """A constant or a temporary that holds the value of `node`."""
        if isinstance(node, ast.Constant):
            return node
        return self._temporary(self._operation(node), node)

    def _operation(self, original: ast.expr) -> ast.expr:
        """`original`, with its operands computed first. One that may skip any is kept whole."""
        node: Any = copy.copy(original)
        match node:
            case ast.BinOp(left, _, right):
                node.left, node.right = self._operand(left), self._operand(right)
            case ast.UnaryOp(_, operand):
                node.operand = self._operand(operand)
            case ast.Compare(left, _, [right]):
                node.left, node.comparators = self._operand(left), [self._operand(right)]
            case ast.Attribute(value):
                node.value = self._operand(value)
            case ast.Subscript(value, key):
                node.value, node.slice = self._operand(value), self._key(key)
            case ast.Tuple(items, ast.Load()) | ast.List(items, ast.Load()) if not _unpacks(items):
                node.elts = list(map(self._operand, items))
            case ast.Call(function, args, keywords) if not _unpacks([*args, *keywords]):
                node.func, node.args = self._operand(function), list(map(self._operand, args))
                node.keywords = [
                    at(keyword, ast.keyword(keyword.arg, self._operand(keyword.value)))
                    for keyword in keywords
                ]
        return node

    def _key(self, key: ast.expr) -> ast.expr:
        match key:
            case ast.Slice(lower, upper, step):
                return at(
                    key,
                    ast.Slice(
                        *(
                            expression and self._operand(expression)
                            for expression in (lower, upper, step)
                        )
                    ),
                )
            case ast.Tuple(items) if not _unpacks(items):
                return at(key, ast.Tuple(list(map(self._key, items)), ast.Load()))
        return self._operand(key)

    def _temporary(self, value: ast.expr, original: ast.expr) -> ast.Name:
        name = at(original, ast.Name(TEMPORARY.format(next(self._numbers)), ast.Load()))
        text = ast.unparse(original)
        self._names[name.id] = text if len(text) <= 40 else f"{text[:37]}..."
        self._assign(_stored(name), value)
        return name

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        self.statements.append(at(target, ast.Assign([target], value)))


def _stored(name: ast.Name) -> ast.Name:
    return at(name, ast.Name(name.id, ast.Store()))


def _unpacks(items: list[Any]) -> bool:
    return any(isinstance(item, ast.Starred) or getattr(item, "arg", "") is None for item in items)

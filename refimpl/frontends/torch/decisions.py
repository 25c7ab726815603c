"""Finding where a program's Python decides something by a size, in a way that 0 or 1 could change.

Exporting takes a dynamic size to be at least 2. It settles `x.shape[0] > 1` from that, and keeps no
record of having done so. The source is the only evidence left, so this is a taint analysis of it.
"""

import ast
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import pairwise

from refimpl.frontends.torch.sources import Function, name_of

#: The axes that a number was computed from. It is empty for anything that is no size.
Axes = frozenset[int | str]
#: Stands for every axis: in a whole shape, or in a number computed from unknown axes.
SHAPE, ANY = "shape", "any"
_NONE: Axes = frozenset()
_ARITHMETIC = {"abs", "ceil", "float", "floor", "int", "max", "min", "prod", "round", "sum"}


def _literal(node: ast.expr) -> int | None:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return -number
    return None


class SizeFlow:
    """Which variables of some functions may hold sizes. The order of statements is ignored."""

    def __init__(self, functions: Iterable[Function], in_models: Container[Function]) -> None:
        """Outside the functions `in_models`, a `len` is taken to be that of a list or a string."""
        self._in_models = in_models
        self._variables: dict[tuple[Function, str], Axes] = defaultdict(frozenset)
        self._named: dict[str, list[Function]] = defaultdict(list)
        nodes = []
        for function in functions:
            self._named[getattr(function, "name", "<lambda>")].append(function)
            nodes += [(function, node) for node in ast.walk(function)]
        self._changed = True
        while self._changed:
            self._changed = False
            for function, node in nodes:
                self._propagate(function, node)

    def decisions(self, scope: Function) -> Iterator[tuple[int, Axes]]:
        """The line of each decision in a function, and the axes that it depends on."""
        for node in ast.walk(scope):
            tested: Sequence[ast.expr] = []
            match node:
                case ast.If(test) | ast.IfExp(test) | ast.While(test) | ast.Assert(test):
                    tested = [test]
                case ast.UnaryOp(ast.Not(), test) | ast.Call(ast.Name("bool"), [test]):
                    tested = [test]
                case ast.BoolOp(_, tests) | ast.comprehension(ifs=tests):
                    tested = tests
                case ast.Match(subject):
                    tested = [subject]
                case ast.Compare(left, [relation, *_], others):
                    if not isinstance(relation, ast.Is | ast.IsNot):
                        tested = self._compared(scope, [left, *others])
                case ast.Call(called, operands) if name_of(called).endswith(("min", "max")):
                    tested = self._compared(scope, operands)
            for test in tested:
                if axes := self._axes(scope, test):
                    yield test.lineno, axes

    def _compared(self, scope: Function, operands: Sequence[ast.expr]) -> list[ast.expr]:
        """Exporting does record how a size compares with another, or an axis with 3 or more."""

        def is_recorded(size: ast.expr, other: ast.expr) -> bool:
            is_axis = not isinstance(size, ast.BinOp) and ANY not in self._axes(scope, size)
            return bool(self._axes(scope, other)) or (is_axis and (_literal(other) or 0) > 2)

        pairs = [*pairwise(operands), *pairwise(reversed(operands))]
        return [size for size, other in pairs if not is_recorded(size, other)]

    def _axes(self, scope: Function, node: ast.expr) -> Axes:
        match node:
            case ast.Attribute(_, "shape") | ast.Call(ast.Attribute(_, "size"), [], []):
                return frozenset([SHAPE])
            case ast.Call(ast.Attribute(_, "size"), [axis]):
                return _axis(axis)
            case ast.Call(ast.Attribute(_, "size" | "numel" | "nelement")):
                return frozenset([ANY])
            case ast.Call(ast.Name("len"), [ast.Name() as sized]) if scope in self._in_models:
                return _NONE if self._axes(scope, sized) else frozenset([0])
            case ast.Subscript(ast.Call(called), ast.Constant(int(position))) if self._returned(
                called, "return tuple"
            ):
                return self._returned(called, f"return {position}")
            case ast.Subscript(ast.Tuple(parts), ast.Constant(int(position))):
                parts = parts[position:][:1]
            case ast.Subscript(whole, index):
                axes = self._axes(scope, whole)
                return (axes - {SHAPE}) | _axis(index) if SHAPE in axes else axes
            case ast.Name() | ast.Attribute(ast.Name("self")):
                return self._variables[scope, ast.unparse(node)]
            case ast.Call(called, parts) if name_of(called) in _ARITHMETIC:
                pass
            case ast.Call(called):
                return self._returned(called, "return")
            case ast.BinOp(_, ast.Mod()):  # no range settles a remainder, so its tests are recorded
                parts = []
            case ast.BinOp(left, ast.Sub(), right):  # nor the gap between two sizes
                sides = self._axes(scope, left), self._axes(scope, right)
                return _NONE if all(sides) else sides[0] | sides[1]
            case ast.BinOp(left, _, right) | ast.IfExp(_, left, right):
                parts = [left, right]
            case ast.UnaryOp(ast.USub(), part) | ast.NamedExpr(_, part):
                parts = [part]
            case ast.Tuple(parts) | ast.List(parts):
                pass
            case _:
                parts = []
        return _NONE.union(*(self._axes(scope, part) for part in parts))

    def _returned(self, called: ast.expr, part: str) -> Axes:
        return _NONE.union(*(self._variables[it, part] for it in self._named[name_of(called)]))

    def _propagate(self, scope: Function, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(scope, target, value)
            case ast.AugAssign(target, _, value) | ast.NamedExpr(target, value):
                self._assign(scope, target, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(scope, target, value)
            case ast.For(target, value) | ast.comprehension(target, value):
                self._assign(scope, target, ast.Subscript(value, ast.Slice()))
            case ast.Return(ast.expr() as value):
                self._add(scope, "return", self._axes(scope, value))
                parts = value.elts if isinstance(value, ast.Tuple) else []
                for position, part in enumerate(parts):
                    for name in "tuple", position, position - len(parts):
                        self._add(scope, f"return {name}", self._axes(scope, part))
            case ast.Call(called, arguments, keywords):
                for callee in self._named[name_of(called)]:
                    names = [
                        argument.arg
                        for argument in callee.args.args
                        if argument.arg not in ("self", "cls")
                    ]
                    named = [(keyword.arg or "", keyword.value) for keyword in keywords]
                    for name, value in [*zip(names, arguments, strict=False), *named]:
                        self._add(callee, name, self._axes(scope, value))

    def _assign(self, scope: Function, target: ast.expr, value: ast.expr) -> None:
        if not isinstance(target, ast.Tuple | ast.List):
            self._add(scope, ast.unparse(target).lstrip("*"), self._axes(scope, value))
            return
        count, first = len(target.elts), 0
        for position, part in enumerate(target.elts):
            is_starred = isinstance(part, ast.Starred)
            first = -count if is_starred else first  # later names count from the end
            index = ast.Slice() if is_starred else ast.Constant(first + position)
            self._assign(scope, part, ast.Subscript(value, index))

    def _add(self, scope: Function, name: str, axes: Axes) -> None:
        if not axes <= self._variables[scope, name]:
            self._variables[scope, name] |= axes
            self._changed = True


def _axis(index: ast.expr) -> Axes:
    number = _literal(index)
    return frozenset([ANY if number is None else number])

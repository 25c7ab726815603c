"""Rewriting the expressions that would ask a traced value for its truth, or for a Python number."""

import ast
from collections.abc import Sequence
from typing import Any

from refimpl.frontends.python import scopes
from refimpl.frontends.python.source import Tree, at, clone, parsed

#: The name by which converted code finds its `Flow`.
FLOW = "__truefold_flow__"
#: A call through another function would show these the wrong frame.
_SEE_THEIR_CALLER = {"super", *scopes.INTROSPECTION}
_FOLDS = "sum", "min", "max", "any", "all"


def call(place: ast.AST, hook: str, *arguments: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(FLOW, ast.Load()), hook, ast.Load())
    made = at(place, ast.Call(function, list(arguments), []))
    # Python blames a method's call on the line where its name ends, and a loop has several.
    function.end_lineno, function.end_col_offset = function.lineno, function.col_offset
    return made


def location(filename: str, node: Any) -> ast.expr:
    place: Any = filename, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
    return ast.Constant(place)


def _lambda(body: ast.expr, *parameters: str) -> ast.expr:
    arguments = ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, [])
    return at(body, ast.Lambda(arguments, body))


def _may_be_deferred(*nodes: ast.AST) -> bool:
    """Whether they mean the same inside a lambda."""
    special = ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await
    inner = [own for node in nodes for own in ast.walk(node)]
    return not any(
        isinstance(node, special) or getattr(node, "id", "") in _SEE_THEIR_CALLER - {"super"}
        for node in inner
    )


class Expressions(ast.NodeTransformer):
    def __init__(self, filename: str, maybe_unbound: set[str]) -> None:
        self._filename, self.maybe_unbound = filename, maybe_unbound

    def converted(self, node: Tree) -> Tree:
        return self.visit(clone(node))

    def checks_before(self, statement: ast.stmt) -> list[ast.stmt]:
        """`x += 1` and `del x` read `x` with no expression that does."""
        targets = statement.targets if isinstance(statement, ast.Delete) else []
        if isinstance(statement, ast.AugAssign):
            targets = [statement.target]
        names = (
            node.id
            for node in targets
            if isinstance(node, ast.Name) and node.id in self.maybe_unbound
        )
        return parsed(statement, "".join(f"{name} = {FLOW}.bound({name})\n" for name in names))

    def test(self, node: ast.expr) -> ast.expr:
        """For where only its truth matters, so that `a and b` is a bool whatever they are."""
        if isinstance(node, ast.BoolOp) and _may_be_deferred(node):
            return self._chain(
                node, node.op, [call(own, "truth", self.test(own)) for own in node.values]
            )
        return self.converted(node)

    def iterable(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Attribute) and node.attr == "flat":
            return call(node, "flat", self.converted(node.value))
        if not isinstance(node, ast.Call) or getattr(node.func, "id", "") in _SEE_THEIR_CALLER:
            return self.converted(node)
        is_adapter = getattr(node.func, "id", getattr(node.func, "attr", "")) in (
            "enumerate",
            "reversed",
            "zip",
            "product",
        )
        made = call(
            node,
            "iterable",
            self.converted(node.func),
            *map(self.iterable if is_adapter else self.converted, node.args),
        )
        made.keywords = list(map(self.converted, node.keywords))
        return made

    def _chain(
        self, node: ast.expr, operator: ast.boolop, operands: Sequence[ast.expr]
    ) -> ast.expr:
        first, *rest = operands
        if not rest:
            return first
        hook = "both" if isinstance(operator, ast.And) else "either"
        return call(
            node,
            hook,
            location(self._filename, first),
            first,
            _lambda(self._chain(node, operator, rest)),
        )

    def visit_Name(self, node: ast.Name) -> ast.AST:
        is_checked = isinstance(node.ctx, ast.Load) and node.id in self.maybe_unbound
        return call(node, "bound", node) if is_checked else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not _may_be_deferred(node):
            return self.generic_visit(node)
        return self._chain(node, node.op, list(map(self.visit, node.values)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return call(node, "negation", self.test(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _may_be_deferred(node):
            return self.generic_visit(node)
        arms = (_lambda(self.visit(arm)) for arm in (node.body, node.orelse))
        return call(node, "choice", location(self._filename, node), self.test(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """`a < b < c` is `a < b and b < c`, with `b` computed once."""
        if len(node.ops) == 1 or not _may_be_deferred(node):
            return self.generic_visit(node)
        left, middle = (
            at(node, ast.Name(f"__truefold_{name}{len(node.ops)}__", ast.Load()))
            for name in ("left", "middle")
        )
        first = at(node.left, ast.Compare(left, node.ops[:1], [middle]))
        rest = at(node, ast.Compare(middle, node.ops[1:], node.comparators[1:]))
        both = _lambda(self._chain(node, ast.And(), [first, self.visit(rest)]), left.id, middle.id)
        return at(
            node, ast.Call(both, [self.visit(node.left), self.visit(node.comparators[0])], [])
        )

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        is_lookup = isinstance(node.ctx, ast.Load) and not isinstance(
            node.slice, ast.Constant | ast.Slice | ast.Tuple
        )
        self.generic_visit(node)
        return call(node, "item", node.value, node.slice) if is_lookup else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name(name), [ast.GeneratorExp() as generator], []) if name in _FOLDS:
                if parts := self._as_loop(generator):
                    return call(
                        node, "fold", location(self._filename, node), self.visit(node.func), *parts
                    )
        is_direct = getattr(node.func, "id", "") in _SEE_THEIR_CALLER
        self.generic_visit(node)
        node.func = node.func if is_direct else call(node.func, "callee", node.func)
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        if parts := self._as_loop(node):
            return call(node, "collect", location(self._filename, node), *parts)
        return self.generic_visit(node)

    def _as_loop(self, node: ast.ListComp | ast.GeneratorExp) -> list[ast.expr]:
        """The iterable of a simple comprehension, and functions of an item: its element, and
        whether it is kept, if there is an `if`."""
        (first, *others), item = node.generators, "__truefold_element__"
        makes_closure = any(
            isinstance(own, ast.Lambda | ast.GeneratorExp)
            for part in (node.elt, *first.ifs)
            for own in ast.walk(part)
        )
        if others or first.is_async or makes_closure or not _may_be_deferred(node):
            return []

        def of_item(value: ast.expr) -> ast.expr:
            # A comprehension of one item unpacks the target, and keeps it in a scope of its own.
            items = ast.Tuple([ast.Name(item, ast.Load())], ast.Load())
            once = ast.ListComp(value, [ast.comprehension(clone(first.target), items, [], 0)])
            return _lambda(at(node, ast.Subscript(once, ast.Constant(0), ast.Load())), item)

        parts = [self.iterable(first.iter), of_item(self.visit(node.elt))]
        if first.ifs:
            parts.append(of_item(self.test(at(node, ast.BoolOp(ast.And(), first.ifs)))))
        return parts

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node

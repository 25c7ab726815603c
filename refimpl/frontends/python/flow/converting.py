"""Rewriting control flow into calls, as AutoGraph does. Each block becomes a nested function.

    for i in range(n):            def body(item):
        if x[i] < 0:                  nonlocal i, s
            break                     i = item
        s += x[i]                     def then(): return BREAK
                                      def otherwise(): nonlocal s; s += x[i]
                                      return flow.branch(at, x[i] < 0, then, otherwise)
                                  flow.each(at, flow.iterable(range, n), body)

The variables are then cells, which those calls can read and set. They are told which are dead.
"""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from refimpl.frontends.python import scopes
from refimpl.frontends.python.flow.exits import BREAK, CONTINUE, FINISHED
from refimpl.frontends.python.flow.expressions import FLOW, Expressions, call, location
from refimpl.frontends.python.source import at, clone, parsed

_LOOPS = ast.For | ast.While
_ITEM = "__truefold_item__"


@dataclass(frozen=True)
class Live:
    """The variables that may be read after a block, by the way in which it ends."""

    onward: frozenset[str]
    at_break: frozenset[str]
    at_continue: frozenset[str]
    #: Whether to fall off the end of the block is the same as to `continue`.
    is_tail: bool = False

    @classmethod
    def everywhere(cls, names: set[str]) -> Live:
        return cls(frozenset(names), frozenset(names), frozenset(names))

    def after(self, *statements: ast.stmt) -> frozenset[str]:
        """Those that are live where these statements, which end the block, may lead."""
        kinds = scopes.exits_of(*statements)
        extra = [self.at_break] * (ast.Break in kinds) + [self.at_continue] * (
            ast.Continue in kinds
        )
        return self.onward.union(*extra)

    def before(self, statements: Sequence[ast.stmt]) -> frozenset[str]:
        at_exits = replace(self, onward=frozenset()).after(*statements)
        return (
            self.onward - scopes.always_assigned(statements) | at_exits | scopes.exposed(statements)
        )


class Converter:
    """For one function. Closures, or code elsewhere, may read its `shared` variables."""

    def __init__(self, filename: str, function: ast.FunctionDef, shared: set[str]) -> None:
        nodes = list(scopes.own_nodes(*function.body))
        self._filename, self._globals = filename, scopes.declared(ast.Global, nodes)
        self._shared = (
            shared | scopes.captured(*function.body) | scopes.declared(ast.Nonlocal, nodes)
        )
        self._names = (f"__truefold_block{number}__" for number in itertools.count())
        compound = (node for node in ast.walk(function) if isinstance(node, ast.If | _LOOPS))
        self._expressions = Expressions(filename, scopes.assigned(*compound))

    def whole(self, function: ast.FunctionDef, maybe_unbound: set[str] | None = None) -> None:
        """Converts a function in place."""
        ExplicitSuper.apply(function)
        self._expressions.maybe_unbound |= maybe_unbound or set()
        nodes = list(scopes.own_nodes(*function.body))
        declarations = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        own = (
            scopes.assigned(*function.body)
            - parameters
            - {name for node in declarations for name in node.names}
        )
        body = [*function.body, *parsed(function.body[-1], "return")]
        main = self._function(function, self.block(body, Live.everywhere(set())), body)
        # An annotation alone makes a variable local, for the blocks to share.
        text = "".join(f"{name}: 0\n" for name in sorted(own))
        ending = parsed(function, f"return {main.name}()[0]")
        function.body = [*declarations, *parsed(function, text), main, *ending]

    def block(self, statements: Sequence[ast.stmt], live: Live) -> list[ast.stmt]:
        """Statements for a function that gives the block's exit."""
        result: list[ast.stmt] = []
        for position, statement in enumerate(statements):
            rest = list(statements[position + 1 :])
            if not rest:
                return result + self.statement(statement, live)
            if isinstance(statement, ast.If) and scopes.always_exits(statement.body):
                joined = ast.If(statement.test, statement.body, statement.orelse + rest)
                return result + self.statement(at(statement, joined), live)
            is_simple = not isinstance(
                statement,
                ast.If | _LOOPS | ast.With | ast.Try | ast.Match | ast.FunctionDef | ast.Assert,
            )
            after = live if is_simple else replace(live, onward=live.before(rest), is_tail=False)
            converted = self.statement(statement, replace(after, is_tail=False))
            if scopes.exits_of(statement):
                return result + self.followed_by(
                    statement, converted, rest, self.block(rest, live), live.after(statement, *rest)
                )
            result += converted
        return result

    def followed_by(
        self,
        statement: ast.stmt,
        first: list[ast.stmt],
        rest: Sequence[ast.stmt],
        second: list[ast.stmt],
        live: frozenset[str],
    ) -> list[ast.stmt]:
        """Joins the converted forms of a statement that may exit, and of what follows it."""
        parts = self._function(statement, first, [statement]), self._function(rest[0], second, rest)
        arguments = f"{parts[0].name}, {parts[1].name}, {self._dead(rest, live)}"
        return [*parts, *parsed(statement, f"return {FLOW}.then({arguments})")]

    def statement(self, node: ast.stmt, live: Live) -> list[ast.stmt]:
        """If it may exit, its converted form returns."""
        expression = self._expressions.converted
        match node:
            case ast.If(test, body, orelse):
                arms = [self._function(node, self.block(own, live), own) for own in (body, orelse)]
                dead = self._dead([*body, *orelse], live.after(node))
                return self._call(node, "branch", self._expressions.test(test), arms, dead)
            case ast.For() | ast.While():
                return self._loop(node, live)
            case ast.Assert(test, message) if __debug__:
                error = ast.Call(
                    ast.Name("AssertionError", ast.Load()), [message] if message else [], []
                )
                failing = self.statement(at(node, ast.Raise(error)), live)
                failing[0] = self._raising(node, "AssertionError")
                arms = [self._function(node, own, []) for own in ([], failing)]
                return self._call(node, "branch", self._expressions.test(test), arms, "()")
            case ast.Raise(error):
                kind = getattr(getattr(error, "func", error), "id", "")
                return [self._raising(node, kind), expression(node)]
            case ast.Return(value):
                returned = expression(value) if value else ast.Constant(None)
                return [at(node, ast.Return(ast.Tuple([returned], ast.Load())))]
            case ast.Break() | ast.Continue():
                code = BREAK if isinstance(node, ast.Break) else None if live.is_tail else CONTINUE
                return parsed(node, f"return {code}")
            case ast.Global() | ast.Nonlocal():
                return []
            case ast.AnnAssign(target, _, value):
                return self.statement(at(node, ast.Assign([target], value)), live) if value else []
            case ast.With(items, body):
                inner = self.block(body, live)
                return [at(node, ast.With(list(map(expression, items)), inner or [ast.Pass()]))]
            case ast.FunctionDef() if is_convertible(node):
                copy = clone(node)
                Converter(self._filename, copy, set()).whole(copy, self._expressions.maybe_unbound)
                return [copy]
            case ast.Try() | ast.Match():
                return [self._natively(node, live)]
        return [*self._expressions.checks_before(node), expression(node)]

    def _natively(self, node: Any, live: Live) -> ast.stmt:
        """A statement whose blocks may run in any order. Those without exits are converted."""
        node = clone(node)
        everything = Live.everywhere({*live.after(node), *scopes.read(node)})
        owners = node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())
        blocks = {
            (owner, field): getattr(owner, field)
            for owner in owners
            for field in ("body", "orelse", "finalbody")
            if getattr(owner, field, None)
        }
        for owner, field in blocks:
            setattr(owner, field, [])
        self._expressions.visit(node)
        for (owner, field), statements in blocks.items():
            converted = [
                new
                for own in statements
                for new in (
                    [ExitsAsReturns().visit(self._expressions.converted(own))]
                    if scopes.exits_of(own)
                    else self.statement(own, everything)
                )
            ]
            setattr(owner, field, converted or [at(node, ast.Pass())])
        return node

    def _loop(self, node: ast.For | ast.While, live: Live) -> list[ast.stmt]:
        after = replace(live, is_tail=False).after(*node.orelse) if node.orelse else live.onward
        if isinstance(node, ast.For):
            steps = [at(node, ast.Assign([node.target], ast.Name(_ITEM, ast.Load()))), *node.body]
            header = self._expressions.iterable(node.iter)
        else:
            ending = at(node, ast.Return())
            steps, header = [at(node, ast.If(node.test, node.body, [ending]))], None
        at_head = live.before(node.orelse) | live.onward | scopes.exposed(steps)
        inner = Live(at_head, live.onward, at_head, is_tail=True)
        if isinstance(node, ast.While):
            arms = [self._function(node, self.block(node.body, inner), node.body)]
            arms.append(self._function(node, parsed(node, f"return {FINISHED}"), []))
            converted = self._call(
                steps[0],
                "branch",
                self._expressions.test(node.test),
                arms,
                self._dead(node.body, at_head),
            )
        else:
            converted = self.block(steps, inner)
        body = self._function(node, converted, steps, _ITEM if header else "")
        has_loops = any(isinstance(own, _LOOPS) for own in scopes.own_nodes(*node.body))
        found = {
            "dead": self._dead(steps, at_head),
            "dead_after": self._dead(node.orelse, after),
            "assigned": sorted(scopes.assigned(*steps) - self._globals),
            "appends": _appends(node),
            "is_simple": not has_loops and scopes.exits_of(*node.body) <= {ast.Continue},
        }
        facts = f"{FLOW}.facts(**{found})"
        result = self._call(node, "each" if header else "repeat", header, [body], facts)
        if node.orelse:
            orelse = self._function(
                node, self.block(node.orelse, replace(live, is_tail=False)), node.orelse
            )
            last: Any = result[-1]
            last.value.args.append(at(node, ast.Name(orelse.name, ast.Load())))
            result.insert(0, orelse)
        return result

    def _call(
        self,
        node: ast.stmt,
        hook: str,
        first: ast.expr | None,
        blocks: list[ast.FunctionDef],
        last: object,
    ) -> list[ast.stmt]:
        names = [ast.Name(block.name, ast.Load()) for block in blocks]
        literal: Any = parsed(node, str(last))[0]
        made = call(
            node,
            hook,
            location(self._filename, node),
            *filter(None, [first]),
            *names,
            literal.value,
        )
        return [*blocks, at(node, ast.Return(made) if scopes.exits_of(node) else ast.Expr(made))]

    def _raising(self, node: ast.stmt, kind: str) -> ast.stmt:
        return parsed(node, f"{FLOW}.raising({kind!r}, {ast.unparse(node)[:200]!r})")[0]

    def _dead(self, statements: Sequence[ast.stmt], live: frozenset[str]) -> tuple[str, ...]:
        return tuple(sorted(scopes.assigned(*statements) - live - self._shared - self._globals))

    def _function(
        self,
        place: ast.AST,
        body: list[ast.stmt],
        original: Sequence[ast.stmt],
        parameter: str = "",
    ) -> ast.FunctionDef:
        assigned = scopes.assigned(*original)
        kinds = {"nonlocal": assigned - self._globals, "global": self._globals}
        text = "".join(
            f" {kind} {', '.join(sorted(names))}\n" for kind, names in kinds.items() if names
        )
        (function,) = parsed(place, f"def {next(self._names)}({parameter}):\n{text} pass")
        assert isinstance(function, ast.FunctionDef)
        function.body += body
        return function


def is_convertible(function: ast.FunctionDef) -> bool:
    """A generator is not, nor is a function that could tell that it had been taken apart."""
    suspends = ast.Yield | ast.YieldFrom | ast.Await | ast.TryStar | ast.ClassDef
    is_plain = not any(isinstance(node, suspends) for node in scopes.own_nodes(*function.body))
    return is_plain and not scopes.looks_at_its_frame(function)


def _appends(loop: ast.For | ast.While) -> dict[str, int | None]:
    """How often a step may run `name.append(...)`, by name. None if an inner loop does."""

    def names(*statements: ast.AST) -> Iterator[str]:
        for node in scopes.own_nodes(*statements):
            match node:
                case ast.Call(ast.Attribute(ast.Name(name), "append")):
                    yield name

    inner = (node for node in scopes.own_nodes(*loop.body) if isinstance(node, _LOOPS))
    return {**Counter(names(*loop.body)), **dict.fromkeys(names(*inner))}


class ExplicitSuper(scopes.InOneScope):
    """`super()` finds its arguments in the function's own frame, which a block does not have."""

    def __init__(self, first_parameter: str) -> None:
        self._first_parameter = first_parameter

    @classmethod
    def apply(cls, function: ast.FunctionDef) -> None:
        for first in [*function.args.posonlyargs, *function.args.args][:1]:
            cls(first.arg).generic_visit(function)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match self.generic_visit(node):
            case ast.Call(ast.Name("super"), []):
                names = "__class__", self._first_parameter
                node.args = [at(node, ast.Name(name, ast.Load())) for name in names]
        return node


class ExitsAsReturns(scopes.InOneScope):
    def __init__(self) -> None:
        self._is_in_loop = False

    def visit_Return(self, node: ast.Return) -> ast.AST:
        return at(node, ast.Return(ast.Tuple([node.value or ast.Constant(None)], ast.Load())))

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.AST:
        exit = BREAK if isinstance(node, ast.Break) else CONTINUE
        return node if self._is_in_loop else at(node, ast.Return(ast.Constant(exit)))

    visit_Continue = visit_Break

    def visit_For(self, node: ast.For | ast.While) -> ast.AST:
        node.orelse = list(map(self.visit, node.orelse))
        was_in_loop, self._is_in_loop = self._is_in_loop, True
        node.body = list(map(self.visit, node.body))
        self._is_in_loop = was_in_loop
        return node

    visit_While = visit_For

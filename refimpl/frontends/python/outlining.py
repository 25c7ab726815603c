"""Outlining: any run of a function's statements, as a function of its own.

The variables become cells that all such functions share. Each returns an *exit*, which says how it
ended: see `flow/exits.py`.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import re
from collections.abc import Sequence
from functools import cached_property
from types import CodeType
from typing import Any

from refimpl.frontends.python import hooks, scopes
from refimpl.frontends.python.flattening import Flattener
from refimpl.frontends.python.flow.converting import Converter, ExitsAsReturns, ExplicitSuper, Live
from refimpl.frontends.python.flow.exits import BREAK, CONTINUE
from refimpl.frontends.python.source import (
    at,
    clone,
    compile_like,
    definition_of,
    function_of,
    parsed,
)

#: Parameters of outlined code: `BLOCK(n)` runs an inner block, and `CALLEE(f)` is called for `f`.
BLOCK, CALLEE = "__truefold_block__", "__truefold_callee__"
#: Called before each step of a loop in Python. It says whether the step is to go through `BLOCK`.
_OPENS = "__truefold_opens__"
_EXIT, _AS_LOCALS = "__truefold_exit__", "__truefold_as_locals__"

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Statement:
    """One statement of a flattened block. It may be part of many stretches."""

    def __init__(self, node: ast.stmt, position: int) -> None:
        self.node, self.position = node, position
        self.assigned, self.killed = scopes.assigned(node), scopes.killed(node)
        self.exposed, self.mentioned = scopes.exposed([node]), scopes.read(node) | self.assigned
        #: The variables that may be read after it, and its form for tracing once that is known.
        self.live: set[str] = set()
        self.converted: list[ast.stmt] = []

    @cached_property
    def with_exits(self) -> ast.stmt:
        node: ast.stmt = ExitsAsReturns().visit(clone(self.node))
        return node


class Outliner:
    def __init__(self, code: CodeType, function: ast.FunctionDef) -> None:
        self.code, self.function = code, function
        nodes = list(scopes.own_nodes(*function.body))
        self._globals = scopes.declared(ast.Global, nodes)
        self.parameters = [
            node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)
        ]
        own = {*self.parameters, *scopes.assigned(*function.body), *code.co_freevars}
        self.variables = own - self._globals
        #: For each temporary, the text of what it holds.
        self.temporaries: dict[str, str] = {}
        self._numbers = itertools.count()
        texts = (
            node.value
            for node in nodes
            if isinstance(node, ast.Constant) and type(node.value) is str
        )
        #: A library may look up the variables that a string names, as in `frame.query("a < @b")`.
        self.quoted = self.variables & {word for text in texts for word in re.findall(r"\w+", text)}
        #: Code elsewhere may read these at any time, so only Python assigns them.
        self._outer = scopes.captured(*function.body) & self.variables
        self._outer |= {*code.co_freevars, *scopes.declared(ast.Global, ast.walk(function))}
        self._outer |= {
            node.id
            for node in nodes
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del)
        }
        ExplicitSuper.apply(function)
        self._converter = Converter(code.co_filename, function, self._outer | self.quoted)
        self._add_hooks = hooks.AddHooks(code.co_filename, self._outer)
        _Simplify().generic_visit(function)

    @classmethod
    def of(cls, code: CodeType) -> Outliner | str:
        """An outliner, or else why the function cannot be taken apart."""
        if code.co_flags & _SUSPENDS:
            return "it is a generator or a coroutine"
        if (function := definition_of(code)) is None:
            return "its source cannot be found, or has changed"
        if names := scopes.looks_at_its_frame(function):
            return f"it uses {min(names)}"
        return cls(code, function)

    def is_variable(self, name: str) -> bool:
        return name in self.variables or name in self.temporaries

    def flattened(self, statements: Sequence[ast.stmt]) -> list[Statement]:
        flattener = Flattener(self._numbers, self.temporaries)
        for statement in statements:
            flattener.add(statement)
        return [Statement(node, position) for position, node in enumerate(flattener.statements)]

    def binder(self) -> CodeType:
        """Code that takes the function's arguments, and gives them by name."""
        items = ", ".join(f"{name!r}: {name}" for name in self.parameters)
        body = parsed(self.function, f"return {{{items}}}")
        return compile_like(self.code, function_of(self.function, body, self.function.args), ())

    def plain(self, statements: Sequence[Statement]) -> CodeType:
        """Its parameter is a context manager, which each of its handlers' errors goes through."""
        body = [clone(statement.with_exits) for statement in statements]
        return self._outline(_as_locals(body), statements, _AS_LOCALS)

    def traced(self, statements: Sequence[Statement]) -> CodeType:
        body: list[ast.stmt] = []
        for position in reversed(range(len(statements))):
            first, rest = self._converted(statements[position]), statements[position + 1 :]
            if body and scopes.exits_of(node := statements[position].node):
                live = frozenset(statements[-1].live)
                body = self._converter.followed_by(
                    node, first, [own.node for own in rest], body, live
                )
            else:
                body = first + body
        return self._outline(body, statements)

    def _converted(self, statement: Statement) -> list[ast.stmt]:
        if not statement.converted:
            converted = self._converter.statement(statement.node, Live.everywhere(statement.live))
            statement.converted = parsed(statement.node, f"{hooks.POSITION}({statement.position})")
            statement.converted += [
                new for node in converted for new in self._add_hooks.visit(node)
            ]
        return statement.converted

    def opened(self, whole: Statement) -> tuple[CodeType, list[list[ast.stmt]]]:
        """Code that does only the statement's own work, and the blocks that it leaves to `BLOCK`.

        The first block of a loop is its body, which the code also holds as it was written. What the
        statement calls goes through `CALLEE`.
        """
        statement = clone(whole.node)
        if isinstance(statement, ast.While) and not statement.orelse:  # so that the test compiles
            test = at(statement.test, ast.If(statement.test, [ast.Pass()], [ast.Break()]))
            statement.test, statement.body = at(test, ast.Constant(True)), [test, *statement.body]
        blocks: list[list[ast.stmt]] = []
        places = _blocks_of(statement)
        for owner, field in places:
            blocks.append(getattr(owner, field))
            setattr(owner, field, [])
        statement = _ThroughCallee().visit(statement)
        if is_loop := isinstance(statement, ast.For | ast.While):
            plain: Any = parsed(blocks[0][0], f"if not {_OPENS}(): continue")[0]
            plain.body[:0] = _as_locals(list(map(clone, blocks[0])))
            setattr(*places[0], [plain])
        statement = ExitsAsReturns().visit(statement)
        for number, (owner, field) in enumerate(places):
            text = f"if ({_EXIT} := {BLOCK}({number})) is not None:\n"
            if number == 0 and is_loop:
                text += f" if {_EXIT} == {BREAK}: break\n if {_EXIT} == {CONTINUE}: continue\n"
            getattr(owner, field).extend(parsed(blocks[number][0], f"{text} return {_EXIT}"))
        parameters = f"{BLOCK}, {CALLEE}, {_OPENS}, {_AS_LOCALS}"
        return self._outline([statement], [whole], parameters), blocks

    def _outline(
        self, body: list[ast.stmt], statements: Sequence[Statement], parameters: str = ""
    ) -> CodeType:
        mentioned = self.quoted.union(*(statement.mentioned for statement in statements))
        free = sorted(filter(self.is_variable, mentioned))
        (function,) = parsed(body[0], f"def __truefold_function__({parameters}): pass")
        assert isinstance(function, ast.FunctionDef)
        declarations: list[Any] = [ast.Nonlocal(free), ast.Global(sorted(self._globals))]
        function.body = [
            at(body[0], declaration) for declaration in declarations if declaration.names
        ] + body
        return compile_like(self.code, function, free)


def _as_locals(body: list[ast.stmt]) -> list[ast.stmt]:
    """Makes each error that a handler in `body` may see go through `_AS_LOCALS` first."""
    for node in list(scopes.own_nodes(*body)):
        if isinstance(node, ast.Try | ast.With):
            (guarded,) = parsed(node, f"with {_AS_LOCALS}: pass")
            assert isinstance(guarded, ast.With)
            guarded.body, node.body = node.body, [guarded]
    return body


def _blocks_of(statement: ast.stmt) -> list[tuple[ast.AST, str]]:
    if isinstance(statement, scopes.SCOPES | ast.TryStar):  # nothing may return from an `except*`
        return []
    owners = statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())
    fields = "body", "orelse", "finalbody"
    return [(owner, field) for owner in owners for field in fields if getattr(owner, field, None)]


class _Simplify(scopes.InOneScope):
    """Removes what only makes sense in the function as a whole."""

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.AST:
        return at(node, ast.Pass())

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        return at(node, ast.Assign([node.target], node.value) if node.value else ast.Pass())


class _ThroughCallee(scopes.InOneScope):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = at(node.func, ast.Call(ast.Name(CALLEE, ast.Load()), [node.func], []))
        return node

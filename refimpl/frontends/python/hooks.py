"""Rewriting the statements that no proxy can see: loops, handlers, and stores to outer variables.

Each gets a call of a hook, which the rewritten code finds among its built-ins.
"""

import ast
import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

from refimpl.frontends.numpy.recording import line_name
from refimpl.frontends.python import scopes
from refimpl.frontends.python.flow.converting import Converter, is_convertible
from refimpl.frontends.python.source import all_code, at, compile_like, definition_of, parsed

#: Called at each step of a loop, with a key for that loop. It gives True.
STEP = "__truefold_step__"
#: Called where an exception may be about to be handled.
HANDLER = "__truefold_handler__"
#: Called with the subject of a `match`, which it gives back.
SUBJECT = "__truefold_subject__"
#: Called with what is compared with True or False by `is`, which it gives back.
TRUTH = "__truefold_truth__"
#: Called with the reason why the next statement cannot be traced.
REFUSE = "__truefold_refuse__"
#: Called with the number of each statement in a stretch.
POSITION = "__truefold_position__"

#: Methods by which a real array, made during the trace, would write a file.
_WRITERS = {"tofile", "dump"}


class AddHooks(ast.NodeTransformer):
    """`outer` are the variables whose assignment would be seen from outside the trace."""

    def __init__(self, filename: str, outer: set[str]) -> None:
        self._filename, self._outer = filename, outer

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.stmt):
            return super().visit(node)
        cause = next(self._effects(node), None)
        refusal = parsed(node, f"{REFUSE}({cause!r})") if cause else []
        return [*refusal, super().visit(node)]

    def _effects(self, statement: ast.stmt) -> Iterator[str]:
        """Those of the statement itself, and not of the blocks in it."""
        parts = [
            child for child in ast.iter_child_nodes(statement) if not isinstance(child, _BLOCKS)
        ]
        for node in (statement, *scopes.own_nodes(*parts)):
            if (name := scopes.bound_by(node)) in self._outer:
                yield _assigns(str(name))
            elif isinstance(node, ast.Attribute) and node.attr in _WRITERS:
                yield f"{node.attr} writes a file"

    def _step(self, node: Any) -> list[ast.stmt]:
        return parsed(node, f"{STEP}({(self._filename, node.lineno, node.col_offset)!r})")

    def visit_For(self, node: ast.For | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.body[:0] = self._step(node)
        return node

    visit_While = visit_For

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.ifs[:0] = [it.value for it in self._step(node.target) if isinstance(it, ast.Expr)]
        return node

    def visit_Try(self, node: ast.Try | ast.TryStar) -> ast.AST:
        self.generic_visit(node)
        for block in filter(None, [*(handler.body for handler in node.handlers), node.finalbody]):
            block[:0] = parsed(block[0], f"{HANDLER}()")
        return node

    visit_TryStar = visit_Try

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        match self.generic_visit(node):
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant(bool())]):
                node.left = at(left, ast.Call(ast.Name(TRUTH, ast.Load()), [left], []))
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        self.generic_visit(node)
        node.subject = at(node, ast.Call(ast.Name(SUBJECT, ast.Load()), [node.subject], []))
        return node


_BLOCKS = ast.stmt | ast.ExceptHandler


def _assigns(name: str) -> str:
    return f"the assignment to {name} is seen outside the function"


@lru_cache(maxsize=512)
def with_hooks(code: CodeType, filename: str, converts: bool) -> CodeType | None:
    """None if there is no source. Code objects of two files may be equal, hence `filename`."""
    if (function := definition_of(code)) is None:
        return None
    outer = {*code.co_freevars, *scopes.declared(ast.Global, ast.walk(function))}
    if converts and is_convertible(function):
        Converter(filename, function, set()).whole(function)
    AddHooks(filename, outer).generic_visit(function)
    return compile_like(code, function, code.co_freevars)


@lru_cache(maxsize=4096)
def has_loop(code: CodeType) -> bool:
    instructions = (it for inner in all_code(code) for it in dis.get_instructions(inner))
    return any("BACKWARD" in instruction.opname for instruction in instructions)


@lru_cache(maxsize=4096)
def hazard_in(code: CodeType, filename: str, stores_only: bool) -> tuple[str, str] | None:
    """Why a trace of `code` could be wrong without hooks, and the line where."""
    for inner in all_code(code):
        for this, following in pairwise(dis.get_instructions(inner)):
            cause = _store(this, code) or ("" if stores_only else _other_hazard(this, following))
            if cause:
                line = following.positions and following.positions.lineno
                return cause, line_name(filename, line or inner.co_firstlineno)
    return None


def _store(instruction: dis.Instruction, code: CodeType) -> str:
    action, _, place = instruction.opname.partition("_")
    is_outer = place == "GLOBAL" or (place == "DEREF" and instruction.argval in code.co_freevars)
    return _assigns(instruction.argval) if action in ("STORE", "DELETE") and is_outer else ""


def _other_hazard(this: dis.Instruction, following: dis.Instruction) -> str:
    if this.opname in ("LOAD_ATTR", "LOAD_METHOD") and this.argval in _WRITERS:
        return f"{this.argval} writes a file"
    is_handler = this.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START"
    is_truth = following.opname == "IS_OP" and type(this.argval) is bool
    if is_handler or is_truth or this.opname.startswith("MATCH_"):
        return "`try`, `match` and `is True` are traced only from source"
    return ""

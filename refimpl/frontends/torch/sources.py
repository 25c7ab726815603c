"""The Python functions behind an exported program, as syntax trees.

Its stack traces may hold only the `forward` methods, so what those call is found by name.
"""

import ast
import inspect
import linecache
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

Function = ast.FunctionDef | ast.Lambda


def name_of(node: ast.AST) -> str:
    """The last part of a dotted name, or "" for any other node."""
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


def body_of(function: Function) -> Iterator[ast.AST]:
    """All its nodes but those of its decorators and its signature."""
    statements = function.body if isinstance(function.body, list) else [function.body]
    return (node for statement in statements for node in ast.walk(statement))


def _parameters(function: Function) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}


class SourceFile:
    """One that cannot be read is empty."""

    def __init__(self, path: str) -> None:
        self.name, self._lines = os.path.basename(path), linecache.getlines(path)
        try:
            nodes = list(ast.walk(ast.parse("".join(self._lines))))
        except SyntaxError:
            nodes = []
        self._functions = [node for node in nodes if isinstance(node, Function)]
        self._defined: dict[str, list[Function]] = defaultdict(list)
        for node in nodes:
            match node:
                case ast.FunctionDef(name):
                    self._defined[name].append(node)
                case ast.Assign([target], ast.Lambda() as function):
                    self._defined[name_of(target)].append(function)
        loaded = (
            vars(module) for module in list(sys.modules.values()) if isinstance(module, ModuleType)
        )
        self._globals = next((it for it in loaded if it.get("__file__") == path), {})

    def around(self, line: int, text: str = "") -> list[Function]:
        """The functions that hold a line, from the outermost, if it still reads as `text`."""
        if text and [it.strip() for it in self._lines[line - 1 : line]] != [text]:
            return []
        return [
            function
            for function in self._functions
            if function.lineno <= line <= (function.end_lineno or line)
        ]

    def helpers(self, function: Function) -> Iterator[Function]:
        """The functions of this file whose names `function` mentions."""
        return (it for node in body_of(function) for it in self._defined.get(name_of(node), ()))

    def imports(self, function: Function) -> Iterator[tuple[str, str]]:
        """The file and the name of each global function that it mentions, except PyTorch's."""
        for found in filter(inspect.isfunction, map(self._global, body_of(function))):
            package = (found.__module__ or "").partition(".")[0]
            code = getattr(inspect.unwrap(found), "__code__", None)
            if code and package != "torch" and package not in sys.stdlib_module_names:
                yield code.co_filename, code.co_name

    def named(self, name: str) -> list[Function]:
        return self._defined.get(name, [])

    def _global(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute):
            owner = self._global(node.value)
            return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
        return self._globals.get(node.id) if isinstance(node, ast.Name) else None

    def unknown_calls(self, function: Function, submodules: Collection[str]) -> Iterator[int]:
        """The lines at which it calls what its class or an outer function was given."""
        given = set().union(*map(_parameters, self.around(function.lineno))) - _parameters(function)
        for method in self.named("__init__"):
            for node in (it for it in ast.walk(method) if isinstance(it, ast.Assign)):
                sides = (
                    getattr(expression, "elts", [expression])
                    for expression in (node.targets[0], node.value)
                )
                for target, value in zip(*sides, strict=False):
                    if ast.unparse(value) in _parameters(method):
                        given.add(ast.unparse(target))
        for call in (it for it in body_of(function) if isinstance(it, ast.Call)):
            # What a decorator passes its arguments on to is found by its name, like any helper.
            is_decorating = isinstance(call.func, ast.Name) and any(
                not keyword.arg for keyword in call.keywords
            )
            if (
                ast.unparse(call.func) in given
                and name_of(call.func) not in submodules
                and not is_decorating
            ):
                yield call.lineno

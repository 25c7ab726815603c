"""From a function's code to its syntax tree, and from a changed tree back to code."""

import __future__

import ast
import dis
import linecache
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, TypeVar

Definition = ast.FunctionDef | ast.Lambda
Tree = TypeVar("Tree", bound=ast.AST)

_FUTURE_FLAGS = __future__.annotations.compiler_flag


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """The tree that `code` was compiled from, or None if its source is gone or has changed."""
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename))
    function: ast.FunctionDef | None = clone(_definition(code, text)) if text else None
    return function


@lru_cache(maxsize=512)
def _definition(code: CodeType, text: str) -> ast.FunctionDef | None:
    try:
        module = _parse(text)
    except SyntaxError:
        return None
    for statement in module.body:
        if _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            found = [it for it in _definitions(statement, "") if _defines(it[0], code)]
            if found and _compiles_to(code, module, statement):
                # Of lambdas in one another, the innermost that holds all of the code is the one.
                return _as_function(*found[-1])
    return None


@lru_cache(maxsize=4)
def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # they were given when it was imported
        return ast.parse(text)


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(it.lineno for it in (node, *getattr(node, "decorator_list", ())))


def _definitions(node: ast.AST, owner: str) -> Iterator[tuple[Definition, str]]:
    """Each function in `node`, outermost first, with the name of the class that it is in."""
    if isinstance(node, Definition):
        yield node, owner
    for child in ast.iter_child_nodes(node):
        yield from _definitions(child, node.name if isinstance(node, ast.ClassDef) else owner)


def _defines(node: Definition, code: CodeType) -> bool:
    if (getattr(node, "name", "<lambda>"), _first_line(node)) != (
        code.co_name,
        code.co_firstlineno,
    ):
        return False
    if isinstance(node, ast.FunctionDef):
        return True
    body, whole = _span(node.body), _span(node)
    positions: set[Any] = set(code.co_positions())
    spans = [((a, c), (b, d)) for a, b, c, d in positions if d]
    inner = [span for span in spans if span != whole]
    return bool(inner) and all(body[0] <= start and end <= body[1] for start, end in inner)


def _span(node: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)


def _compiles_to(code: CodeType, module: ast.Module, statement: ast.stmt) -> bool:
    """A file is compiled whole and a notebook by statements, and imports change the bytecode."""
    imports = [it for it in module.body if not isinstance(it, ast.FunctionDef | ast.ClassDef)]
    for body in [statement], [it for it in module.body if it is statement or it in imports]:
        try:
            compiled = list(all_code(_compile(ast.Module(body, []), code)))
        except SyntaxError:
            continue
        if code in compiled or any(_differ_in_asserts(code, own, statement) for own in compiled):
            return True
    return False


def _differ_in_asserts(code: CodeType, compiled: CodeType, statement: ast.stmt) -> bool:
    """An import hook, such as pytest's, may have given each `assert` a better message."""
    names = (name for own in all_code(code) for name in own.co_names)
    if all(name.replace(".", "").isidentifier() for name in names if name):
        return False  # only such a hook makes names that could not be typed
    asserts = (node for node in ast.walk(statement) if isinstance(node, ast.Assert))
    lines = {line for node in asserts for line in range(node.lineno, (node.end_lineno or 0) + 1)}

    def elsewhere(outer: CodeType) -> set[object]:
        return {
            (step.positions, step.opname, step.argrepr)
            for own in all_code(outer)
            for step in dis.get_instructions(own)
            if step.positions and step.positions.lineno not in {None, *lines}
            if step.argrepr and step.opcode not in dis.hasjrel and type(step.argval) is not CodeType
        }

    return code.co_qualname == compiled.co_qualname and elsewhere(code) == elsewhere(compiled)


def _as_function(node: Definition, owner: str) -> ast.FunctionDef:
    node = clone(node)
    body: Any = node.body if isinstance(node.body, list) else [at(node.body, ast.Return(node.body))]
    function = function_of(node, body, node.args)
    if prefix := owner.lstrip("_"):
        _mangle(function, f"_{prefix}")
    return function


def _mangle(node: ast.AST, prefix: str) -> None:
    """Mangle private names as the class would, since the function is to leave its class."""
    for field in {ast.Name: ["id"], ast.Attribute: ["attr"], ast.arg: ["arg"]}.get(type(node), []):
        if (name := getattr(node, field)).startswith("__") and not name.endswith("__"):
            setattr(node, field, prefix + name)
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.ClassDef):
            _mangle(child, prefix)


def clone(tree: Any) -> Any:
    """A deep copy of a syntax tree, in a fraction of the time that `copy.deepcopy` takes."""
    if type(tree) is list:
        return list(map(clone, tree))
    if not isinstance(tree, ast.AST):
        return tree
    copy = type(tree).__new__(type(tree))
    vars(copy).update({name: clone(part) for name, part in vars(tree).items()})
    return copy


def at(place: ast.AST, node: Tree) -> Tree:
    """`node`, whose new parts are given the position of `place`, for tracebacks."""
    return ast.fix_missing_locations(ast.copy_location(node, place))


def parsed(place: ast.AST, text: str) -> list[ast.stmt]:
    """The statements in `text`, all at the position of `place`."""
    statements = ast.parse(text).body
    for node in (node for statement in statements for node in ast.walk(statement)):
        ast.copy_location(node, place)
    return statements


def function_of(place: ast.AST, body: list[ast.stmt], parameters: ast.arguments) -> ast.FunctionDef:
    """Defaults and annotations are left out: a function object has its own."""
    (function,) = parsed(place, "def __truefold_function__(): pass")
    assert isinstance(function, ast.FunctionDef)
    function.body, function.args = body, clone(parameters)
    function.args.defaults, function.args.kw_defaults = [], [None] * len(parameters.kwonlyargs)
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return function


def compile_like(original: CodeType, function: ast.FunctionDef, free: Iterable[str]) -> CodeType:
    """The code of `function`, with the name and the file of `original` and these free variables."""
    (outer,) = parsed(function, "def outer(): pass")
    assert isinstance(outer, ast.FunctionDef)
    outer.args.args, outer.body = [at(function, ast.arg(name)) for name in free], [function]
    _, _, code, *_ = all_code(_compile(ast.Module([outer], []), original))
    return _renamed(code, code.co_qualname, original.co_qualname).replace(co_name=original.co_name)


def _renamed(code: CodeType, old: str, new: str) -> CodeType:
    inner = (
        _renamed(const, old, new) if type(const) is CodeType else const for const in code.co_consts
    )
    return code.replace(co_qualname=code.co_qualname.replace(old, new), co_consts=tuple(inner))


def _compile(module: ast.Module, original: CodeType) -> CodeType:
    flags = original.co_flags & _FUTURE_FLAGS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(module, original.co_filename, "exec", flags, dont_inherit=True)
    return code


def all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from all_code(constant)

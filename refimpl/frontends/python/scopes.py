"""Which variables a piece of syntax reads and assigns: the facts behind liveness."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

#: Scopes whose code may run long after they are made, and so may see later assignments.
_LAZY = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef | ast.GeneratorExp
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
#: A function that names one of these could tell that it had been taken apart.
INTROSPECTION = {"locals", "vars", "dir", "eval", "exec", "UnboundLocalError"}
SCOPES = _DEFINITIONS | ast.Lambda


class InOneScope(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, SCOPES) else super().visit(node)


def looks_at_its_frame(function: ast.FunctionDef) -> set[str]:
    """The names by which it may."""
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    return read(function) & INTROSPECTION - parameters - assigned(*function.body)


def own_nodes(*roots: ast.AST) -> Iterator[ast.AST]:
    """Every node that belongs to the scope that the roots are in."""
    pending = list(roots)
    while pending:
        yield (node := pending.pop())
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, _DEFINITIONS | ast.Lambda):
            body = node.body if isinstance(node.body, list) else [node.body]
            children = [child for child in children if child not in body]
        elif isinstance(node, ast.comprehension):
            children.remove(node.target)
        pending += children


def assigned(*roots: ast.AST) -> set[str]:
    """The variables of this scope that the roots may bind or delete."""
    return {name for node in own_nodes(*roots) if (name := bound_by(node))}


def bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()):
            return name
        case ast.alias(name, alias):
            return alias or name.partition(".")[0]
        case ast.MatchMapping():
            return node.rest
    if isinstance(node, _DEFINITIONS | ast.ExceptHandler | ast.MatchAs | ast.MatchStar):
        return node.name
    return None


def declared(kind: type[ast.Global | ast.Nonlocal], nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes if isinstance(node, kind) for name in node.names}


def read(*roots: ast.AST) -> set[str]:
    """The names that the roots may read, in inner scopes too."""
    names = set()
    for node in (node for root in roots for node in ast.walk(root)):
        match node:
            case ast.Name(name, ast.Load() | ast.Del()) | ast.AugAssign(ast.Name(name)):
                names.add(name)
            case ast.Nonlocal():
                names.update(node.names)
    return names


def captured(*roots: ast.AST) -> set[str]:
    """The names that closures made here may read."""
    nodes = list(own_nodes(*roots))
    # A generator that is summed at once is gone before the next assignment.
    spent = [node.args[0] for node in nodes if _is_reduction(node)]
    lazy = [node for node in nodes if isinstance(node, _LAZY) and node not in spent]
    return set[str]().union(
        *map(_free_in, lazy), *(captured(*ast.iter_child_nodes(node)) for node in spent)
    )


def _is_reduction(node: Any) -> TypeGuard[ast.Call]:
    match node:
        case ast.Call(ast.Name("sum" | "min" | "max" | "any" | "all"), [ast.GeneratorExp()]):
            return True
    return False


def _free_in(scope: Any) -> set[str]:
    if not isinstance(scope, ast.FunctionDef | ast.Lambda):
        return read(scope)
    body = scope.body if isinstance(scope.body, list) else [scope.body]
    own = assigned(*body) | {node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg)}
    return read(*body) - (own - declared(ast.Nonlocal, own_nodes(*body)))


def killed(statement: ast.stmt) -> set[str]:
    """The variables that the statement is sure to assign."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    if isinstance(statement, ast.AnnAssign) and statement.value:
        targets = [statement.target]
    return assigned(*(target for target in targets if isinstance(target, ast.Name | ast.Tuple)))


def always_assigned(statements: Sequence[ast.stmt]) -> set[str]:
    """Those that have been assigned on every path that falls off the end of the statements."""
    names: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.If):
            arms = [arm for arm in (statement.body, statement.orelse) if not always_exits(arm)]
            names |= set.intersection(*map(always_assigned, arms)) if arms else set()
        names |= killed(statement)
    return names


def always_exits(statements: Sequence[ast.stmt]) -> bool:
    match statements:
        case [*_, ast.If(_, body, orelse)]:
            return always_exits(body) and always_exits(orelse)
        case [*_, ast.Return() | ast.Break() | ast.Continue()]:
            return True
    return False


def exits_of(*statements: ast.AST) -> set[type]:
    """Which of `return`, `break` and `continue` may leave these statements."""
    found: set[type] = set()
    for node in statements:
        if isinstance(node, ast.Return | ast.Break | ast.Continue):
            found.add(type(node))
        elif isinstance(node, ast.For | ast.While):
            found |= exits_of(*node.body) & {ast.Return} | exits_of(*node.orelse)
        elif not isinstance(node, SCOPES | ast.expr):
            found |= exits_of(*ast.iter_child_nodes(node))
    return found


def exposed(statements: Sequence[ast.stmt]) -> set[str]:
    """The names that may be read before they are assigned: the upward-exposed uses."""
    names: set[str] = set()
    for statement in reversed(statements):
        match statement:
            case ast.If(test, body, orelse):
                names -= always_assigned([statement])
                names |= read(test) | exposed(body) | exposed(orelse)
            case ast.While(test, body, orelse):
                names |= read(test) | exposed(body) | exposed(orelse)
            case ast.For(target, iterable, body, orelse):
                names |= read(target, iterable) | exposed(body) - assigned(target) | exposed(orelse)
            case ast.With(items, body):
                names |= read(*items) | exposed(body)
            case _:
                names = names - killed(statement) | read(statement)
    return names

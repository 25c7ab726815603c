"""Which variables a piece of syntax reads and assigns: the facts behind liveness."""

import ast
from collections.abc import Iterable, Iterator, Sequence

#: Scopes whose code may run long after they are made, and so may see later assignments.
_LAZY = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef | ast.GeneratorExp
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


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
    return read(*(node for node in own_nodes(*roots) if isinstance(node, _LAZY)))


def killed(statement: ast.stmt) -> set[str]:
    """The variables that the statement is sure to assign."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return assigned(*(target for target in targets if isinstance(target, ast.Name | ast.Tuple)))


def exposed(statements: Sequence[ast.stmt]) -> set[str]:
    """The names that may be read before they are assigned: the upward-exposed uses."""
    names: set[str] = set()
    for statement in reversed(statements):
        match statement:
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                names |= read(test) | exposed(body) | exposed(orelse)
            case ast.For(target, iterable, body, orelse):
                names |= read(target, iterable) | exposed(body) - assigned(target) | exposed(orelse)
            case _:
                names = names - killed(statement) | read(statement)
    return names

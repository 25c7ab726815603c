"""Keeping tiny arrays in registers: full unrolling, and then scalar replacement of aggregates."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from fastpath.loopir.statements import (
    Assign,
    Block,
    For,
    Function,
    Statement,
    Store,
    map_parts,
    parts_of,
)
from fastpath.loopir.values import Access, Buffer, Load, Var, constant
from refimpl.ir.dims import Atom, Expr, substitute

#: How the name of a promoted variable starts.
_PREFIX = "r_"


def is_promoted(name: str) -> bool:
    """Whether a variable stands for a buffer's element, and so may be set in several places."""
    return name.startswith(_PREFIX)


def unrolled(block: Block) -> Block:
    """With each loop, whose bounds must be numbers, written out step by step."""
    result: list[Statement] = []
    for statement in block:
        if not isinstance(statement, For):
            result.append(statement.with_blocks(*map(unrolled, statement.blocks)))
            continue
        assert isinstance(statement.start, int) and isinstance(statement.stop, int)
        for step in range(statement.start, statement.stop, statement.step):
            result += unrolled(map_parts(statement.body, partial(_at, {statement.counter: step})))
    return tuple(result)


def _at(steps: dict[Atom, int], part: Any) -> Any:
    return substitute(part, steps) if type(part) is Expr else None


def promote(function: Function) -> Function:
    """A buffer of its own that is only accessed one fixed element at a time becomes variables."""
    mentions, simple = defaultdict[str, int](int), defaultdict[str, int](int)
    for part in parts_of(function.body):
        match part:
            case Buffer(name):
                mentions[name] += 1
            case Load(Access(buffer, int(), 1, None), None) | Store(Access(buffer, int(), 1, None)):
                simple[buffer.name] += buffer in function.locals
    promoted = {own.name for own in function.locals if mentions[own.name] == simple[own.name]}
    made: set[Var] = set()

    def variable(access: Access) -> Var:
        made.add(own := Var(f"{_PREFIX}{access.buffer.name}_{access.index}", access.buffer.dtype))
        return own

    def change(part: Any) -> Any:
        match part:
            case Load(access) if access.buffer.name in promoted:
                return variable(access)
            case Store(access, value) if access.buffer.name in promoted:
                return Assign(variable(access), map_parts(value, change))
        return None

    body = _declared(map_parts(function.body, change), made)
    kept = tuple(own for own in function.locals if own.name not in promoted)
    return replace(function, locals=kept, body=body)


def _declared(block: Block, variables: set[Var]) -> Block:
    """Each variable is first set in the innermost block that has all of its uses."""
    uses = [
        variables.intersection(x for x in parts_of(statement) if type(x) is Var)
        for statement in block
    ]
    result: list[Statement] = []
    seen: set[Var] = set()
    for position, (statement, own) in enumerate(zip(block, uses, strict=True)):
        new = own - seen
        seen |= own
        private = new.difference(*uses[position + 1 :]) if statement.blocks else set()
        header = {
            x
            for x in parts_of(statement.with_blocks(*[()] * len(statement.blocks)))
            if type(x) is Var
        }
        inside = [
            {x for x in parts_of(inner) if type(x) is Var} & private - header
            for inner in statement.blocks
        ]
        inside = [
            own.difference(*(other for other in inside if other is not own)) for own in inside
        ]
        is_set = {statement.target} if isinstance(statement, Assign) else set()
        result += _zeroed(new.difference(is_set, *inside))
        result.append(statement.with_blocks(*map(_declared, statement.blocks, inside)))
    return tuple(result)


def _zeroed(variables: set[Var]) -> Iterator[Statement]:
    return (Assign(own, constant(0, own.dtype)) for own in sorted(variables, key=lambda x: x.name))

"""Vectorising a loop that has branches and loops inside it, as ISPC and a GPU do.

Each lane takes one step. A branch on what differs among the lanes runs both arms, each under a
*mask* of the lanes that take it, and a `while` goes on until no lane is left in it. Each lane does
its own step's arithmetic in the same order, so the bits are those of the serial loop.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fastpath.loopir.builder import Builder
from fastpath.loopir.promoting import is_promoted
from fastpath.loopir.statements import (
    Assign,
    Block,
    BoundsCheck,
    For,
    If,
    Kind,
    Let,
    Require,
    Scatter,
    Statement,
    Store,
    While,
    parts_of,
)
from fastpath.loopir.values import Access, AnyLane, Compare, Op, Value, Var, all_of
from fastpath.loopir.vectorising import Widener, is_multiple
from refimpl.ir import dims
from refimpl.ir.dims import Atom, Expr, atoms
from refimpl.ir.types import BOOL


def varying_in(loop: For) -> set[Any] | None:
    """The variables (by name) and the indices that differ from lane to lane.

    It is None if the lanes could not keep together. A kernel's temporary is set just before its
    uses, so only the other variables need to be known before the walk that widens.
    """
    varying: set[Any] = {loop.counter}
    masks_at_birth: dict[str, int] = {}

    def varies(*parts: Any) -> bool:
        for part in parts_of(parts):
            if (type(part) is Var and part.name in varying) or (
                type(part) is Expr and not varying.isdisjoint(atoms(part))
            ):
                return True
        return False

    def visit(block: Block, masks: int) -> bool:
        for statement in block:
            match statement:
                case Assign(Var(name), value) if is_promoted(name):
                    if varies(value) or masks > masks_at_birth.setdefault(name, masks):
                        varying.add(name)
                    masks_at_birth.setdefault(name, masks)
                case Assign(Var(name), value):
                    (varying.add if varies(value) else varying.discard)(name)
                case Let(target, value):
                    (varying.add if varies(value) else varying.discard)(target)
                case If(condition) | While(condition):
                    inner = masks + varies(condition)
                    if not all(visit(own, inner) for own in statement.blocks):
                        return False
                case For(_, start, stop):
                    if varies(start, stop) or not visit(statement.body, masks):
                        return False
                case Store(access, value):
                    if not varies(access.index):  # every lane would store to one place
                        return False
                case Require() | BoundsCheck():
                    pass
                case _:
                    return False
        return True

    def lasting() -> set[Any]:
        return {name for name in varying if isinstance(name, str) and is_promoted(name)}

    while True:
        before = lasting()
        masks_at_birth.clear()
        if not visit(loop.body, 0):
            return None
        if lasting() == before:
            return varying


def vectorise_with_masks(loop: For, lanes: int, varying: set[Any]) -> For:
    out, live = Builder(), None
    if not (is_multiple(loop.start, lanes) and is_multiple(loop.stop, lanes)):
        live = out.let("live", dims.minimum(loop.stop - loop.counter.expr, lanes))
    out.add(*MaskedWidener(loop.counter, lanes, live, varying).block(loop.body))
    return replace(loop, step=lanes, kind=Kind.VECTOR, body=tuple(out.statements))


class MaskedWidener(Widener):
    def __init__(self, counter: Atom, lanes: int, live: Any, varying: set[Any]) -> None:
        super().__init__(counter, lanes, live, has_masked_stores=False)
        self._varying, self._count = varying, 0
        #: The lanes that have come this way, under each open branch.
        self._masks: list[Var] = []
        self._masks_at_birth: dict[str, int] = {}

    @property
    def _mask(self) -> Var | None:
        return self._masks[-1] if self._masks else None

    def statement(self, statement: Statement) -> Iterator[Statement]:
        match statement:
            case Assign(Var(name), value) if is_promoted(name):
                value = self.value(value)
                value = value.splat(self.lanes) if name in self._varying else value
                target = self.define(name, value)
                if self._mask and len(self._masks) > self._masks_at_birth.setdefault(
                    name, len(self._masks)
                ):
                    value = Op("select", (self._mask, value, target))
                self._masks_at_birth.setdefault(name, len(self._masks))
                yield Assign(target, value)
            case If(condition) if (truth := self.value(condition)).lanes > 1:
                yield Assign(taken := self._new_mask(), self.masked(truth))
                yield Assign(others := self._new_mask(), self.masked(~truth))
                for mask, block in zip((taken, others), statement.blocks, strict=True):
                    if block:
                        yield If(AnyLane(mask), body=self._under(mask, block))
            case While(condition) if (truth := self.value(condition)).lanes > 1:
                yield Assign(mask := self._new_mask(), self.masked(truth))
                body = self._under(mask, statement.body)
                yield While(AnyLane(mask), body=(*body, Assign(mask, mask & truth)))
            case If(condition) | While(condition):
                blocks = map(self.block, statement.blocks)
                yield replace(statement, condition=self.value(condition)).with_blocks(*blocks)
            case Require(number, condition):
                truth = self.value(condition)
                yield Require(number, ~AnyLane(self.masked(~truth)) if truth.lanes > 1 else truth)
            case _:
                yield from super().statement(statement)

    def _new_mask(self) -> Var:
        self._count += 1
        return Var(f"mask{self._count}", BOOL, self.lanes)

    def _under(self, mask: Var, block: Block) -> Block:
        self._masks.append(mask)
        widened = self.block(block)
        self._masks.pop()
        return widened

    def value(self, value: Value) -> Value:
        if isinstance(value, Compare) and any(map(self.varies, atoms(value.left - value.right))):
            name = {"<": "lt", "<=": "le", "==": "eq"}[value.relation]
            return Op(name, (self.index(value.left), self.index(value.right)))
        return super().value(value)

    def masked(self, mask: Value | None) -> Value:
        if self._mask is None:
            return super().masked(mask)
        return all_of(self._mask, mask) or self._mask

    def load(self, access: Access, mask: Value | None) -> Value:
        """An arm runs only if some lane takes it, so a load from one place needs no mask."""
        is_uniform = self.step_of(access.index) == 0
        return super().load(access, mask if is_uniform else all_of(self._mask, mask))

    def store(self, access: Access, value: Value) -> Statement:
        if self._mask is None:
            return super().store(access, value)
        if self.step_of(access.index) == 1:
            return Store(replace(access, lanes=self.lanes), value, self._mask)
        return Scatter(access.buffer, self.index(access.index), self._mask, value)

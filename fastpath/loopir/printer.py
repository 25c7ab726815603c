"""The text of a function. It says all that its code depends on, so the cache knows it by this.

`buf0[i0:8]` is eight lanes from `i0` on. In `buf0[i0:live/8:2]`, only `live` of them touch memory,
and they are two elements apart.
"""

import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from fastpath.loopir.reductions import Accumulate, Reduce, kind_of
from fastpath.loopir.statements import (
    Assign,
    Block,
    For,
    Function,
    If,
    Invoke,
    Kind,
    Let,
    Matrix,
    Statement,
    Store,
    While,
    walk,
)
from fastpath.loopir.values import (
    Access,
    Buffer,
    Cast,
    Compare,
    Constant,
    Intrinsic,
    Load,
    Op,
    Ramp,
    Shuffle,
    Value,
    Var,
)
from refimpl.ir.dims import Apply, Atom, Dim, Expr, format_dim
from refimpl.ir.types import is_float, name_of


def format_function(function: Function) -> str:
    """The text of the functions that it invokes, and then its own."""
    calls = (statement for statement in walk(function.body) if isinstance(statement, Invoke))
    callees = (format_function(call.function) for call in calls)
    return "".join(f"{text}\n" for text in callees) + "\n".join(_Printer(function).lines()) + "\n"


def _sums_first(index: Dim) -> Dim:
    """For printing alone: `n - i` reads better than the canonical `-i + n`."""

    def inside(atom: Atom) -> Atom:
        if not isinstance(atom, Apply):
            return atom
        return Apply(atom.function, _sums_first(atom.left), _sums_first(atom.right))

    if not isinstance(index, Expr):
        return index
    ordered = sorted(index.terms, key=lambda term: term[1] < 0)
    return Expr(tuple((tuple(map(inside, monomial)), scale) for monomial, scale in ordered))


class _Printer:
    def __init__(self, function: Function) -> None:
        self.function = function

    def lines(self) -> Iterator[str]:
        function = self.function
        parameters = [f"{buffer.name}: {name_of(buffer.dtype)}" for buffer in function.buffers]
        parameters += map(function.name_of, function.sizes)
        note = "  # its buffers do not overlap" * function.is_restricted
        yield f"def {function.name}({', '.join(parameters)}):{note}"
        for own in function.locals:
            yield f"    {own.name} = {own.space.value}({name_of(own.dtype)}, {self.text(own.size)})"
        yield from self.block(function.body)

    def block(self, block: Block) -> Iterator[str]:
        if not block:
            yield "    pass"
        for statement in block:
            yield f"    {self.statement(statement)}{':' * bool(statement.blocks)}"
            for number, inner in enumerate(statement.blocks):
                if number and not inner:
                    continue
                if number:
                    yield "    else:"
                yield from (f"    {line}" for line in self.block(inner))

    def statement(self, statement: Statement) -> str:
        text = self.text
        match statement:
            case Let(target, value):
                return f"{text(target.expr)} = {text(value)}"
            case Assign(target, value):
                lanes = f"x{target.lanes}" * (target.lanes > 1)
                return f"{target.name}: {name_of(target.dtype)}{lanes} = {text(value)}"
            case Store(access, value, mask):
                return f"{text(access)} = {text(value)}" + (f" where {text(mask)}" if mask else "")
            case For(counter, start, stop, step, kind):
                limits = (start, stop, step) if step != 1 else (start, stop)[start == 0 :]
                name = "range" if kind is Kind.SERIAL else f"{kind.value}_range"
                return f"for {text(counter.expr)} in {self.call(name, *limits)}"
            case While(condition):
                return f"while {text(condition)}"
            case If(condition):
                return f"if {text(condition)}"
            case Reduce(instructions, peers):
                results = (
                    f"tmp{reduction.result.number} = {reduction.op}({kind_of(reduction)})"
                    for reduction in instructions
                )
                return f"reduce {', '.join(results)}" + f" across {peers}" * bool(str(peers))
            case Accumulate(instruction, operands, live):
                call = self.call("accumulate", f"tmp{instruction.result.number}", *operands)
                return call if live is None else f"{call} in {text(live)} lanes"
            case Invoke(function, buffers, sizes, scratch, checks, is_inlined):
                call = "call " * (not is_inlined) + self.call(function.name, *buffers, *sizes)
                call += f" in {text(scratch)}" if scratch else ""
                return f"{call} checks {checks}" if checks else call
        return self.record(statement)

    def text(self, part: Any) -> str:
        text = self.text
        match part:
            case Expr():
                return format_dim(_sums_first(part), self.function.name_of)
            case Var(name):
                return name
            case Buffer(name, dtype):
                declared = (*self.function.buffers, *self.function.locals)
                return name if part in declared else f"{name}.view({name_of(dtype)})"
            case Constant(bits):
                number = float(bits.value) if is_float(bits.dtype) else int(bits.value)
                exact = repr(number) if number == number else f"nan 0x{bits.data[::-1].hex()}"
                return f"{name_of(bits.dtype)}({exact})"
            case Ramp(start, 1):
                return f"i64({text(start)})"
            case Compare(left, relation, right):
                return f"{text(left)} {relation} {text(right)}"
            case Access(buffer, index, lanes, live, step):
                count = f":{lanes}" * (lanes > 1) if live is None else f":{text(live)}/{lanes}"
                return f"{text(buffer)}[{text(index)}{count}{f':{step}' * (step != 1)}]"
            case Matrix(buffer, start, rows, columns):
                return f"{text(buffer)}[{text(start)} by {text(rows)}, {text(columns)}]"
            case Load(access, mask):
                return self.call("masked", access, mask) if mask else text(access)
            case Op(name, operands) | Intrinsic(name, operands):
                return self.call(name, *operands)
            case Cast(operand, dtype, keeps_bits):
                return self.call("bits_as_" * keeps_bits + name_of(dtype), operand)
            case Shuffle(first, None, picks) if not any(picks) and first.lanes == 1:
                return self.call("splat", first, len(picks))
            case Shuffle(first, None, picks) if picks == tuple(range(picks[0], picks[-1] + 1)):
                return self.call("lanes", first, picks[0], picks[-1] + 1)
            case Value():
                return self.record(part)
        return str(part)

    def call(self, name: str, *arguments: Any) -> str:
        return f"{name}({', '.join(map(self.text, arguments))})"

    def record(self, node: Any) -> str:
        """Any other node, as a call. The fields of a long one are named."""
        parts = {field.name: self.text(getattr(node, field.name)) for field in fields(node)}
        arguments = (f"{name}={part}" if len(parts) > 4 else part for name, part in parts.items())
        return self.call(re.sub(r"\B(?=[A-Z])", "_", type(node).__name__).lower(), *arguments)

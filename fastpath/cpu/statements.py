"""The lines of source for one instruction that has no loop of its own."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from fastpath.cpu.source import Writer
from fastpath.plan.indices import stride
from refimpl.ir.dims import Apply, Atom, Dim, polynomial, terms
from refimpl.ir.types import BOOL, DType, is_float, name_of
from refimpl.loops.indices import Indirect, Variable, variables_in
from refimpl.loops.instructions import Buffer, Instruction, Temp

#: Ops whose own names Python has taken.
_WORDS = {"abs": "absolute", "max": "maximum", "min": "minimum", "pow": "power"}
_INDEX_WORDS = _WORDS | {"//": "floor_divide", "%": "modulo"}
SHORT_STRIDES = (-1, 2, 3, 4)


@dataclass(frozen=True)
class Simd:
    """The loop that advances by `lanes` steps at once, of which `live` (source text) exist."""

    variable: Variable | None = None
    lanes: int = 1
    live: str = "1"
    #: Whether the CPU stores under a mask as fast as without.
    has_masked_stores: bool = False

    def of(self, variables: frozenset[Variable]) -> "Simd":
        """This, for something that changes with the loop, and otherwise a single lane."""
        return self if self.variable in variables else Simd()

    @property
    def mask(self) -> str:
        return f"live_lanes({self.live}, {self.lanes})"


def word(op: str) -> str:
    return _WORDS.get(op, op)


def converter(dtype: DType) -> str:
    return "boolean" if dtype == BOOL else name_of(dtype)


def literal(value: Any, dtype: DType) -> str:
    number = float(value) if is_float(dtype) else int(np.array(value, dtype).astype(np.int64))
    sign = "-" if number != number and np.signbit(number) else ""
    return f"{converter(dtype)}({sign}{number!r})"


def name(temp: Temp) -> str:
    return f"tmp{temp.number}"


def write_statement(out: Writer, instruction: Instruction, simd: Simd) -> None:
    result, simd = name(instruction.result), simd.of(instruction.result.variables)
    call: tuple[Any, ...] = (instruction.op, *instruction.arguments)
    match call:
        case "constant", bits, dtype:
            out.line(f"{result} = {literal(bits.value, dtype)}")
        case "index_expr", index:
            out.line(f"{result} = {_vector_index(out, index, simd)}")
        case "load", buffer, index, mask:
            out.line(f"{result} = {load(out, buffer, index, simd, mask)}")
        case "store", buffer, index, value, combine:
            _store(out, buffer, index, simd, name(value), combine)
        case "indirect_indexing", value, size, mask, check, wrap_neg:
            number = out.kernel.find("indirect_indexing").index(instruction) + 1
            arguments = f"{name(value)}, {out.dim(size)}"
            if check:
                with out.block(f"if report_bad_index(scratch, {arguments}, {_mask(simd, mask)})"):
                    out.line(f"return {number}")
            out.line(f"{result} = {f'wrap_index({arguments})' if wrap_neg else name(value)}")
            if not simd.variable:
                out.line(f"index{instruction.result.number} = as_index({result})")
        case "cast", x, dtype:
            out.line(f"{result} = {converter(dtype)}({name(x)})")
        case "bitcast", x, dtype:
            out.line(f"{result} = bits_as_{converter(dtype)}({name(x)})")
        case op, *operands:
            out.line(f"{result} = {word(op)}({', '.join(map(name, operands))})")


def load(out: Writer, buffer: Buffer, index: Dim, simd: Simd, mask: Temp | None = None) -> str:
    step = stride(index, simd.variable) if simd.variable else 1
    if step == 1 and mask:
        return f"load_where({buffer}, {out.dim(index)}, {_mask(simd, mask)})"
    if step == 1:
        return f"load({buffer}, {out.dim(index)}, {simd.lanes}, {simd.live})"
    if step in SHORT_STRIDES and not mask:
        return f"load_every({buffer}, {out.dim(index)}, {simd.lanes}, {simd.live}, {step})"
    return f"gather({buffer}, {_vector_index(out, index, simd)}, {_mask(simd, mask)})"


def _store(
    out: Writer, buffer: Buffer, index: Dim, simd: Simd, value: str, combine: str | None
) -> None:
    if combine not in (None, "set"):
        value = f"{word(combine or '')}({load(out, buffer, index, simd)}, {value})"
    step = stride(index, simd.variable) if simd.variable else 1
    place = f"{buffer}, {out.dim(index)}, {simd.lanes}, {simd.live}"
    if step == 1:
        out.line(f"store({place}, {value})")
    elif step in SHORT_STRIDES and step != -1 and simd.has_masked_stores:
        out.line(f"store_every({place}, {step}, {value})")
    else:
        out.line(f"scatter({buffer}, {_vector_index(out, index, simd)}, {simd.mask}, {value})")


def _mask(simd: Simd, mask: Temp | None) -> str:
    return f"and_({simd.mask}, {name(mask)})" if mask else simd.mask


def _vector_index(out: Writer, index: Dim, simd: Simd) -> str:
    """`index` in each lane. What is the same in all lanes is computed on scalars."""

    def varies(atom: Atom) -> bool:
        return simd.variable in variables_in(atom.expr)

    def lanes_of(atom: Atom) -> str:
        if isinstance(atom, Apply):
            left, right = _vector_index(out, atom.left, simd), _vector_index(out, atom.right, simd)
            return f"{_INDEX_WORDS[atom.function]}({left}, {right})"
        return repr(atom) if isinstance(atom, Indirect) else f"count_from({atom}, {simd.lanes})"

    uniform = polynomial(term for term in terms(index) if not any(map(varies, term[0])))
    summands = [f"i64({out.dim(uniform)})"] if uniform != 0 or uniform == index else []
    for monomial, coefficient in terms(index - uniform):
        scale = polynomial([(tuple(atom for atom in monomial if not varies(atom)), coefficient)])
        factors = [lanes_of(atom) for atom in monomial if varies(atom)]
        factors += [f"i64({out.dim(scale)})"] if scale != 1 else []
        summands.append(reduce("mul({}, {})".format, factors))
    return reduce("add({}, {})".format, summands)

"""A custom op's lowering: recorded once, checked, and then inlined at any index.

The built-in lowerings are trusted to stay inside their operands, and to nest each loop where it
belongs. A user's is not. Each of its indices is proved to be in range or else checked when the
kernel runs, and each of its loops is placed by what the loop's body depends on.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from refimpl.ir import dims
from refimpl.ir.dims import Apply, Atom, Dim, Expr, Symbol, as_atom, atoms, substitute
from refimpl.ir.op import OPS
from refimpl.ir.ranges import Ranges
from refimpl.ir.types import INT64, DType, Shape, TensorType, is_float
from refimpl.loops import indices
from refimpl.loops.handlers import OpsValue, ops
from refimpl.loops.indices import Index, Indirect, Variable, deepest, flatten_index, variables_in
from refimpl.loops.instructions import (
    REDUCTIONS,
    Bits,
    Buffer,
    Constant,
    IndexExpr,
    IndirectIndexing,
    Instruction,
    Load,
    Temp,
)
from refimpl.loops.operands import Operand, Scalar
from refimpl.loops.protocol import Variables, pointwise_record
from refimpl.loops.recorder import Recorder

_NUMBER = int | float | np.number | np.bool_
_DIM = int | np.integer | Expr


def _on_indices(function: Callable[[Any, Any], Dim], name: str) -> Callable[..., Any]:
    def method(self: Position, other: Any) -> Any:
        dim = other.value if isinstance(other, Position) else other
        if isinstance(dim, _DIM):
            pair = self.value, _as_dim(dim)
            return Position(function(*(pair[::-1] if name.startswith("__r") else pair)))
        return getattr(OpsValue, name, lambda *_: NotImplemented)(self, other)

    return method


def _is_size(dim: Dim) -> bool:
    """Whether it depends on no loop, and on no data."""
    return all(isinstance(atom, Symbol | Apply) for atom in atoms(dim))


def _divide(function: str, left: Dim, right: Dim) -> Dim:
    """Schedules take every divisor in an index to be positive, so each sign gets a term."""
    divide = dims.FUNCTIONS[function]
    if dims.never_negative(right if _is_size(right) else right - 1):
        return divide(left, right)
    if_positive, if_negative = (
        divide(sign * left, dims.maximum(sign * right, 1))
        * dims.minimum(dims.maximum(sign * right, 0), 1)
        for sign in (1, -1)
    )
    return if_positive + if_negative if function == "//" else if_positive - if_negative


class Position(OpsValue):
    """One part of an index. Whole-number arithmetic gives an index, and the rest gives a value."""

    __slots__ = ()

    __add__, __radd__ = (_on_indices(operator.add, name) for name in ("__add__", "__radd__"))
    __sub__, __rsub__ = (_on_indices(operator.sub, name) for name in ("__sub__", "__rsub__"))
    __mul__, __rmul__ = (_on_indices(operator.mul, name) for name in ("__mul__", "__rmul__"))
    __mod__, __rmod__ = (
        _on_indices(partial(_divide, "%"), name) for name in ("__mod__", "__rmod__")
    )
    __floordiv__ = _on_indices(partial(_divide, "//"), "__floordiv__")
    __rfloordiv__ = _on_indices(partial(_divide, "//"), "__rfloordiv__")

    def __neg__(self) -> Position:
        return Position(-self.value)


class _FreshVariable(Variable):
    """Unlike a `Variable`, it differs from every other of the same extent and parent."""

    _serials = itertools.count()

    def __init__(self, parent: Variable | None, extent: Dim) -> None:
        super().__init__(parent, extent)
        self.key += str(next(self._serials))


def loops_over(shape: Shape, inside: Sequence[Any] = ()) -> tuple[tuple[Any, ...], Variables]:
    """An index that runs over `shape`, and its new loops, which a reduction takes.

    They are nested in the loops that their body depends on, and in those of the index `inside`.
    """
    parent = deepest(variables_in(*map(_as_dim, inside)))
    index, variables = [], []
    for extent in map(_as_dim, shape):
        if not _is_size(extent):
            raise ValueError(
                "a loop's extent cannot depend on an index: skip steps with ops.masked"
            )
        if extent == 1:
            index.append(Position(0))
        else:
            variables.append(parent := _FreshVariable(parent, extent))
            index.append(Position(parent.expr))
    return tuple(index), tuple(variables)


def _as_dim(part: Any) -> Dim:
    part = part.value if isinstance(part, Position) else part
    return part if isinstance(part, Expr) else operator.index(part)


class CustomLowering(Recorder):
    """What `function(index, operands)` calls, for one element of a result of this type."""

    def __init__(
        self, function: Callable[..., Any], result: TensorType, operands: Sequence[TensorType]
    ) -> None:
        super().__init__()
        self._index, variables = indices.loops_over(result.shape)
        #: By its number, each load's index along each axis.
        self.read_at: dict[int, Index] = {}
        given = [
            Operand(operand.dtype, operand.shape, partial(self._read, number, operand))
            for number, operand in enumerate(operands)
        ]
        with ops.set_handler(self):
            element = function(tuple(map(Position, self._index)), given)
        #: A `Temp`, unless the function is at fault.
        self.element = self._as_value(getattr(element, "value", element), result.dtype)
        if isinstance(self.element, Temp) and self.element.variables.difference(variables):
            raise ValueError("an index from loops_over is used outside a reduction over its loops")

    # Recording.

    def default(self, name: str, *arguments: Any) -> Any:
        if record := pointwise_record(name):
            first, last = int(name == "select"), record.arity  # a condition has its own dtype
            operands = self._promoted(name, arguments[first:last])
            arguments = *arguments[:first], *operands, *arguments[last:]
        return super().default(name, *arguments)

    def _promoted(self, name: str, operands: Sequence[Any]) -> list[Any]:
        """A number or an index takes the dtype of the values beside it."""
        dtypes = [operand.dtype for operand in operands if isinstance(operand, Temp)]
        if not dtypes and not all(isinstance(operand, _DIM) for operand in operands):
            raise TypeError(f"no operand of {name} has a dtype: use ops.constant or ops.cast")
        return [self._as_value(operand, dtypes[0] if dtypes else INT64) for operand in operands]

    def _as_value(self, operand: Any, dtype: DType) -> Any:
        if isinstance(operand, Expr):
            if dtype != INT64 and not is_float(dtype):
                raise TypeError(f"an index cannot be an operand of dtype {dtype}: use ops.cast")
            value = self.index_expr(operand)
            return value if dtype == INT64 else self.cast(value, dtype)
        if isinstance(operand, float | np.floating) and not is_float(dtype):
            raise TypeError(f"{operand} cannot be an operand of dtype {dtype}: use ops.cast")
        return self.constant(operand, dtype) if isinstance(operand, _NUMBER) else operand

    def constant(self, value: Any, dtype: DType) -> Any:
        if isinstance(value, Expr):  # a size
            return self.cast(self.index_expr(value), np.dtype(dtype))
        return super().constant(value, dtype)

    def indirect_indexing(self, value: Any, *arguments: Any, **options: Any) -> Position:
        value = self._as_value(value, INT64)
        if not isinstance(value, Temp) or value.dtype.kind not in "iu":
            raise TypeError(f"an index is an integer, not {getattr(value, 'dtype', value)}")
        wide = value if value.dtype == INT64 else self.cast(value, INT64)
        return Position(super().indirect_indexing(wide, *arguments, **options))

    # An axis of size one gets no loop, which a user should not have to know.

    def reduction(self, kind: str, variables: Variables, value: Any) -> Any:
        value = self._combined("reduce", kind, (0,), value)
        return super().reduction(kind, tuple(variables), value) if variables else value

    def arg_reduction(self, kind: str, variables: Variables, value: Any) -> Any:
        value = self._combined("arg_reduce", kind, 0, value)
        if not variables:
            return self.index_expr(0)
        return super().arg_reduction(kind, tuple(variables), value)

    def dot(self, variables: Variables, left: Any, right: Any) -> Any:
        product = self.mul(left, right)  # whose type rule is that of a dot
        left, right = self.instructions[product.number].arguments
        return super().dot(tuple(variables), left, right) if variables else product

    def scan(self, kind: str, variable: Any, value: Any) -> Any:
        value = self._combined("cumulate", kind, 0, value)
        return value if variable == 0 else super().scan(kind, _loop_of(variable), value)

    def sort(self, variable: Any, value: Any) -> Any:
        return self.index_expr(0) if variable == 0 else super().sort(_loop_of(variable), value)

    def _combined(self, op: str, kind: str, axis: Any, value: Any) -> Temp:
        """`value`, if the type rule of `op` lets it be combined so."""
        value = self._as_value(value, INT64)
        record: Any = OPS[op]
        record(kind, axis).infer(TensorType(value.dtype, (1,)))
        return value

    def _read(self, number: int, operand: TensorType, index: Any) -> OpsValue:
        parts = index if isinstance(index, tuple | list) else (index,)
        if len(parts) != operand.rank:
            raise IndexError(f"{operand} takes {operand.rank} indices, not {len(parts)}")
        index = tuple(map(self._inside, parts, operand.shape))
        if operand.size == 0:
            return OpsValue(self.constant(0, operand.dtype))
        element = self.load(Buffer(number, operand.dtype), flatten_index(index, operand.shape))
        self.read_at[element.number] = index
        return OpsValue(element)

    def _inside(self, part: Any, size: Dim) -> Dim:
        """An index that is safe to read at. As in NumPy, a negative one counts from the end."""
        part = part.value if isinstance(part, OpsValue) else part
        if isinstance(part, _DIM):
            part = _as_dim(part)
            for index in part, part + size:
                if self._proves(index) and self._proves(size - 1 - index):
                    return index
        return self.indirect_indexing(part, size).value

    def _proves(self, dim: Dim) -> bool:
        """Whether `dim >= 0` wherever an element is read."""
        sizes: dict[Atom, Dim] = {loop: loop.extent for loop in variables_in(dim)}
        for atom in atoms(dim):
            if isinstance(atom, Indirect):
                sizes[atom] = cast(IndirectIndexing, self.instructions[atom.number]).size
        ranges = Ranges(tuple((cast(Symbol, atom), size - 1) for atom, size in sizes.items()))
        return any(ranges.proves(dim - fact) for fact in (0, *self._implied_by(self.mask)))

    def _implied_by(self, mask: Temp | None) -> Iterator[Dim]:
        """What is not negative where `mask` is true, if it compares indices."""
        if mask is None:
            return
        instruction = self.instructions[mask.number]
        if instruction.op == "and_":
            for operand in instruction.arguments:
                yield from self._implied_by(operand)
        elif instruction.op in ("lt", "le"):
            low, high = map(self._index_behind, instruction.arguments)
            if low is not None and high is not None:
                yield high - low - int(instruction.op == "lt")

    def _index_behind(self, value: Temp) -> Dim | None:
        match self.instructions[value.number]:
            case IndexExpr(index=index):
                return index
            case Constant(bits=bits) if value.dtype == INT64:
                return int(bits.value)
        return None

    # Inlining.

    def inline(self, index: Index, operands: Sequence[Operand]) -> Scalar:
        """Make the calls on `ops` that give the element at `index`."""
        bound = {as_atom(own): part for own, part in zip(self._index, index, strict=True)}
        return _Inliner(self, operands).value_of(self.element, cast(dict[Atom, Dim], bound))


def _loop_of(variable: Any) -> Variable:
    """A scan or a sort runs along a loop, which may be named by its part of an index."""
    loop = as_atom(variable) if isinstance(variable, Expr) else variable
    if not isinstance(loop, Variable):
        raise TypeError(f"a scan or a sort runs along one loop, not along {variable}")
    return loop


class _Inliner:
    """`bound` gives each recorded loop variable its index in the kernel that is being made."""

    def __init__(self, lowering: CustomLowering, operands: Sequence[Operand]) -> None:
        self.instructions, self.read_at = lowering.instructions, lowering.read_at
        self.operands = operands
        self.results: dict[tuple[Any, ...], Any] = {}

    def value_of(self, value: Temp, bound: dict[Atom, Dim]) -> Any:
        """Make the calls that it needs, in order. A reduction makes those of its own body."""
        needed, pending = set(), [value.number]
        while pending:
            instruction = self.instructions[number := pending.pop()]
            if number not in needed and self.key(number, bound) not in self.results:
                needed.add(number)
                pending += () if isinstance(instruction, REDUCTIONS) else instruction.uses
        for number in sorted(needed):
            self.results[self.key(number, bound)] = self.call(self.instructions[number], bound)
        return self.results[self.key(value.number, bound)]

    def key(self, number: int, bound: dict[Atom, Dim]) -> tuple[Any, ...]:
        return number, *(bound[loop] for loop in self.instructions[number].result.variables)

    def call(self, instruction: Instruction, bound: dict[Atom, Dim]) -> Any:
        around = tuple(bound[loop] for loop in instruction.result.variables)
        loops: Variables = ()
        if isinstance(instruction, REDUCTIONS):
            extents = tuple(loop.extent for loop in instruction.loops)
            inner, loops = indices.loops_over(extents, inside=around)
            bound = bound | dict(zip(instruction.loops, inner, strict=True))

        def present(argument: Any) -> Any:
            match argument:
                case Temp():
                    return self.value_of(argument, bound)
                case Expr():
                    from_data = {
                        atom: self.value_of(self.instructions[atom.number].result, bound)
                        for atom in atoms(argument)
                        if isinstance(atom, Indirect)
                    }
                    return substitute(argument, bound | from_data)
                case Variable():
                    if as_atom(bound[argument]) != deepest(variables_in(*around)):
                        raise ValueError(f"a {instruction.op} must run along the innermost loop")
                    return as_atom(bound[argument])
                case Bits():
                    return argument.value
            return loops if isinstance(argument, tuple) else argument

        if not isinstance(instruction, Load):
            return getattr(ops, instruction.op)(*map(present, instruction.arguments))
        operand = self.operands[instruction.buffer.number]
        index = tuple(map(present, self.read_at[instruction.result.number]))
        if instruction.mask is None:
            return operand[index]
        zero = ops.constant(0, operand.dtype)
        return ops.masked(present(instruction.mask), lambda: operand[index], zero)

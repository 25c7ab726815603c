"""Making functions on `Lanes` callable from Numba."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from fastpath.cpu.simd.lanes import Lanes, register_type
from refimpl.ir.types import DType, is_float

#: The globals of a generated kernel.
VOCABULARY: dict[str, Any] = {"inf": float("inf"), "nan": float("nan")}


class Vector(types.Type):
    def __init__(self, dtype: DType, lanes: int) -> None:
        self.element, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


class Pointer(types.Type):
    def __init__(self, dtype: DType) -> None:
        self.element = dtype
        super().__init__(f"{dtype}*")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(
            manager, vector, ir.VectorType(register_type(vector.element), vector.lanes)
        )


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, ir.IntType(8).as_pointer())


@dataclass(frozen=True)
class Memory:
    """What a `Pointer` argument is to the function that an intrinsic runs."""

    builder: Any
    start: Any
    dtype: DType

    @property
    def stored_type(self) -> Any:
        is_plain_float = is_float(self.dtype) and self.dtype.itemsize > 2
        return register_type(self.dtype) if is_plain_float else ir.IntType(8 * self.dtype.itemsize)

    def at(self, index: Any, lanes: int = 0) -> Any:
        """The address of an element, as a pointer to it or to a vector of `lanes`."""
        elements = self.builder.bitcast(self.start, self.stored_type.as_pointer())
        wanted = ir.VectorType(self.stored_type, lanes) if lanes else self.stored_type
        return self.builder.bitcast(self.builder.gep(elements, [index]), wanted.as_pointer())


def like_operands(*operands: Any) -> Vector:
    """The type rule of most ops: the last operand's dtype, in the most lanes that any has."""
    vectors = [operand for operand in operands if isinstance(operand, Vector)]
    return Vector(vectors[-1].element, max(vector.lanes for vector in vectors))


def word(rule: Callable[..., Any] = like_operands, name: str = "") -> Callable[[Any], Any]:
    """Add a function to the vocabulary, and leave it callable on `Lanes`.

    `rule` maps Numba's types of the arguments to that of the result. The function gets `Lanes`
    for a vector, `Memory` for a pointer, the literal itself where it is annotated `int`, and an
    LLVM value for anything else. A first parameter named `builder` gets the IR builder.
    """

    def register(function: Any) -> Any:
        parameters = dict(inspect.signature(function).parameters)
        wants_builder = parameters.pop("builder", None) is not None
        is_literal = [parameter.annotation in (int, "int") for parameter in parameters.values()]

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            typed = zip(signature.args, values, is_literal, strict=True)
            arguments = [
                it.literal_value if literal else _present(builder, it, value)
                for it, value, literal in typed
            ]
            result = function(builder, *arguments) if wants_builder else function(*arguments)
            if isinstance(result, Lanes):
                return result.spread(signature.return_type.lanes).value
            return context.get_dummy_value() if signature.return_type == types.void else result

        def define(context: Any, *given: Any) -> Any:
            pairs = list(zip(given, is_literal, strict=True))
            if any(literal and not isinstance(it, types.Literal) for it, literal in pairs):
                return None
            taken = [it if literal else types.unliteral(it) for it, literal in pairs]
            return rule(*taken)(*taken), generate

        names = [
            inspect.Parameter(it, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            for it in ("context", *parameters)
        ]
        vars(define)["__signature__"] = inspect.Signature(names)
        define.__name__ = name or function.__name__
        VOCABULARY[define.__name__] = intrinsic(prefer_literal=any(is_literal))(define)
        return function

    return register


def _present(builder: Any, numba_type: Any, value: Any) -> Any:
    if isinstance(numba_type, Vector):
        return Lanes(builder, value, numba_type.element)
    return Memory(builder, value, numba_type.element) if isinstance(numba_type, Pointer) else value


def gives(numba_type: Any) -> Callable[..., Any]:
    return lambda *_: numba_type


NOTHING = gives(types.void)

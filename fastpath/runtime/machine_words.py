"""What the runtime's native code can say beyond arithmetic. Every value is a 64-bit integer."""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastpath.cpu.simd import lanes
from fastpath.cpu.simd.lanes import I32, I64
from fastpath.cpu.target import compiling_for

_INTEGER, _TRUTH, NOTHING = types.int64, types.boolean, types.void
_BYTES = ir.IntType(8).as_pointer()
#: x86's register for floats. Its other bits only record exceptions.
_MXCSR_CONTROL, _MXCSR_DEFAULT = 0xFFC0, 0x1F80


def _intrinsic(result: Any) -> Callable[[Any], Any]:
    """The function gets LLVM's builder and values, or the literal where it is annotated `int`."""

    def register(function: Any) -> Any:
        _, *parameters = inspect.signature(function).parameters.values()
        is_literal = [parameter.annotation is int for parameter in parameters]

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            typed = zip(signature.args, values, is_literal, strict=True)
            given = (kind.literal_value if literal else value for kind, value, literal in typed)
            value = function(builder, *given)
            return context.get_dummy_value() if result == NOTHING else value

        def define(context: Any, *kinds: Any) -> Any:
            pairs = list(zip(kinds, is_literal, strict=True))
            if any(literal and not isinstance(kind, types.Literal) for kind, literal in pairs):
                return None
            taken = (kind if literal else types.unliteral(kind) for kind, literal in pairs)
            return result(*taken), generate

        vars(define)["__signature__"], define.__name__ = (
            inspect.signature(function),
            function.__name__,
        )
        return intrinsic(prefer_literal=any(is_literal))(define)

    return register


def _word_at(builder: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, I64.as_pointer()), [index])


@_intrinsic(_INTEGER)
def get(builder: Any, address: Any, index: Any) -> Any:
    return builder.load_atomic(_word_at(builder, address, index), "acquire", 8)


@_intrinsic(NOTHING)
def put(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store_atomic(value, _word_at(builder, address, index), "release", 8)


@_intrinsic(_INTEGER)
def fetch_and_add(builder: Any, address: Any, index: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", _word_at(builder, address, index), amount, "acq_rel")


@_intrinsic(_INTEGER)
def exchange(builder: Any, address: Any, index: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", _word_at(builder, address, index), value, "acq_rel")


@_intrinsic(_INTEGER)
def get_unsigned(builder: Any, address: Any, bits: int) -> Any:
    return builder.zext(builder.load(builder.inttoptr(address, ir.IntType(bits).as_pointer())), I64)


@_intrinsic(_INTEGER)
def stack_words(builder: Any, count: int) -> Any:
    return builder.ptrtoint(builder.alloca(I64, count), I64)


@_intrinsic(NOTHING)
def move_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    ends = (builder.inttoptr(address, _BYTES) for address in (target, source))
    lanes.call(builder, "memmove", _BYTES, *ends, count)


@_intrinsic(_TRUTH)
def sum_overflows(builder: Any, left: Any, right: Any) -> Any:
    return builder.extract_value(builder.sadd_with_overflow(left, right), 1)


@_intrinsic(_TRUTH)
def product_overflows(builder: Any, left: Any, right: Any) -> Any:
    return builder.extract_value(builder.smul_with_overflow(left, right), 1)


@_intrinsic(_INTEGER)
def call(builder: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address, with a tuple of integers and addresses."""
    values = [builder.extract_value(arguments, at) for at in range(len(arguments.type))]
    signature = ir.FunctionType(I64, [I64] * len(values))
    return builder.call(builder.inttoptr(function, signature.as_pointer()), values)


@_intrinsic(NOTHING)
def pause(builder: Any) -> None:
    """Tell the core that this loop only waits."""
    if compiling_for.get().is_x86:
        lanes.call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif compiling_for.get().has("neon"):
        lanes.call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@_intrinsic(_INTEGER)
def float_mode(builder: Any) -> Any:
    """How this thread's mode differs from IEEE 754's default: in flush-to-zero or rounding, say."""
    if not compiling_for.get().is_x86:
        return lanes.call(builder, "llvm.aarch64.get.fpcr", I64)
    place = builder.alloca(I32)
    lanes.call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(place, _BYTES))
    control = builder.and_(builder.load(place), I32(_MXCSR_CONTROL))
    return builder.zext(builder.xor(control, I32(_MXCSR_DEFAULT)), I64)


@_intrinsic(NOTHING)
def set_float_mode(builder: Any, mode: Any) -> None:
    """To one that `float_mode` gave, or to the default with 0."""
    if not compiling_for.get().is_x86:
        lanes.call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        return
    place = builder.alloca(I32)
    builder.store(builder.xor(builder.trunc(mode, I32), I32(_MXCSR_DEFAULT)), place)
    lanes.call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(place, _BYTES))

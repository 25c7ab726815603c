"""What the runtime's native code can say beyond arithmetic. Every value is a 64-bit integer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from fastpath.cpu.simd import lanes
from fastpath.cpu.simd.lanes import I32, I64
from fastpath.cpu.target import compiling_for

_BYTES = ir.IntType(8).as_pointer()
#: x86's register for floats. Its other bits only record exceptions.
_MXCSR_CONTROL, _MXCSR_DEFAULT = 0xFFC0, 0x1F80


@dataclass(frozen=True)
class Intrinsic:
    """`emit` takes LLVM's builder, and then the arguments of a call in the runtime's source."""

    emit: Callable[..., Any]

    def __call__(self, *arguments: int) -> int:
        raise RuntimeError(f"{self.emit.__name__} exists only in native code")


def _word_at(builder: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, I64.as_pointer()), [index])


@Intrinsic
def get(builder: Any, address: Any, index: Any) -> Any:
    return builder.load_atomic(_word_at(builder, address, index), "acquire", 8)


@Intrinsic
def put(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store_atomic(value, _word_at(builder, address, index), "release", 8)


@Intrinsic
def fetch_and_add(builder: Any, address: Any, index: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", _word_at(builder, address, index), amount, "acq_rel")


@Intrinsic
def exchange(builder: Any, address: Any, index: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", _word_at(builder, address, index), value, "acq_rel")


@Intrinsic
def get_unsigned(builder: Any, address: Any, bits: Any) -> Any:
    pointer = builder.inttoptr(address, ir.IntType(bits.constant).as_pointer())
    return builder.zext(builder.load(pointer), I64)


@Intrinsic
def stack_words(builder: Any, count: Any) -> Any:
    return builder.ptrtoint(builder.alloca(I64, count), I64)


@Intrinsic
def move_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    ends = (builder.inttoptr(address, _BYTES) for address in (target, source))
    lanes.call(builder, "memmove", _BYTES, *ends, count)


@Intrinsic
def sum_overflows(builder: Any, left: Any, right: Any) -> Any:
    return builder.zext(builder.extract_value(builder.sadd_with_overflow(left, right), 1), I64)


@Intrinsic
def product_overflows(builder: Any, left: Any, right: Any) -> Any:
    return builder.zext(builder.extract_value(builder.smul_with_overflow(left, right), 1), I64)


@Intrinsic
def call(builder: Any, function: Any, *values: Any) -> Any:
    """Call the C function at an address, with integers and addresses."""
    signature = ir.FunctionType(I64, [I64] * len(values))
    return builder.call(builder.inttoptr(function, signature.as_pointer()), values)


@Intrinsic
def pause(builder: Any) -> None:
    """Tell the core that this loop only waits."""
    if compiling_for.get().is_x86:
        lanes.call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif compiling_for.get().has("neon"):
        lanes.call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@Intrinsic
def float_mode(builder: Any) -> Any:
    """How this thread's mode differs from IEEE 754's default: in flush-to-zero or rounding, say."""
    if not compiling_for.get().is_x86:
        return lanes.call(builder, "llvm.aarch64.get.fpcr", I64)
    place = builder.alloca(I32)
    lanes.call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(place, _BYTES))
    control = builder.and_(builder.load(place), I32(_MXCSR_CONTROL))
    return builder.zext(builder.xor(control, I32(_MXCSR_DEFAULT)), I64)


@Intrinsic
def set_float_mode(builder: Any, mode: Any) -> None:
    """To one that `float_mode` gave, or to the default with 0."""
    if not compiling_for.get().is_x86:
        lanes.call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        return
    place = builder.alloca(I32)
    builder.store(builder.xor(builder.trunc(mode, I32), I32(_MXCSR_DEFAULT)), place)
    lanes.call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(place, _BYTES))

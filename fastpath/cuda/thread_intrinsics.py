"""The intrinsics for memory and for threads. Their stand-ins are in `simulator.py`."""

from functools import partial
from typing import Any

from llvmlite import ir

from fastpath.cuda.intrinsics import FLOATS, INTEGERS, LLVM_TYPES, define, external, ptx

#: Address spaces.
_GLOBAL, _SHARED = 1, 3
_I32, _I64 = LLVM_TYPES["i32"], LLVM_TYPES["i64"]


def _element(builder: Any, space: int, element: Any, address: Any, index: Any) -> Any:
    """An address in shared memory counts from the start of the block's."""
    if space == _GLOBAL:
        return builder.gep(builder.inttoptr(address, element.as_pointer(space)), [index])
    memory = builder.module.globals.get("block_memory")
    if memory is None:
        memory_type = ir.ArrayType(ir.IntType(8), 0)
        memory = ir.GlobalVariable(builder.module, memory_type, "block_memory", space)
        memory.linkage, memory.align = "external", 16
    start = builder.gep(memory, [_I64(0), address])
    return builder.gep(builder.bitcast(start, element.as_pointer(space)), [index])


def _load(space: int, builder: Any, result: Any, address: Any, index: Any) -> Any:
    return builder.load(_element(builder, space, result, address, index))


def _store(space: int, builder: Any, _: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(value, _element(builder, space, value.type, address, index))


def _shuffle(builder: Any, result: Any, value: Any, distance: Any) -> Any:
    """The value of the lane whose number differs by the bit `distance`, 32 bits at a time."""
    count = 2 if result in (_I64, ir.DoubleType()) else 1
    parts = builder.bitcast(value, ir.VectorType(_I32, count))
    move = ptx("shfl.sync.bfly.b32", ", 31, 0xffffffff", is_pure=False)
    for at in map(_I32, range(count)):
        moved = move(
            builder, _I32, builder.extract_element(parts, at), builder.trunc(distance, _I32)
        )
        parts = builder.insert_element(parts, moved, at)
    return builder.bitcast(parts, result)


def _register(name: str, builder: Any, result: Any) -> Any:
    return builder.zext(external(f"llvm.nvvm.read.ptx.sreg.{name}.x")(builder, _I32), result)


def _claim(builder: Any, _: Any, address: Any, number: Any) -> Any:
    """Put `number` in a field that is still zero, and give whether this thread did."""
    swap = ir.InlineAsm(
        ir.FunctionType(_I64, [_I64, _I64]),
        "atom.global.cas.b64 $0, [$1], 0, $2;",
        "=l,l,l,~{memory}",
        side_effect=True,
    )
    return builder.icmp_unsigned("==", builder.call(swap, [address, number]), _I64(0))


for _name in [*INTEGERS, *FLOATS]:
    for _infix, _space in ("", _GLOBAL), ("shared_", _SHARED):
        define(f"load_{_infix}{_name}", f"index index -> {_name}", partial(_load, _space))
        define(f"store_{_infix}{_name}", f"index index {_name} -> none", partial(_store, _space))
    if int(_name[1:]) >= 32:
        define(f"shuffle_{_name}", f"{_name} index -> {_name}", _shuffle)
for _name, _spelt in {
    "thread_index": "tid",
    "block_index": "ctaid",
    "block_count": "nctaid",
}.items():
    define(_name, "-> index", partial(_register, _spelt))
define("shared_array", "index index -> index", lambda builder, _, offset, count: offset)
define("barrier", "-> none", external("llvm.nvvm.barrier0"))
define("claim", "index index -> bool", _claim)

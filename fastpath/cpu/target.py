"""What the generator needs to know about a CPU."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    #: LLVM's names for the CPU and its extensions.
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int


@cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    has = llvm.get_host_cpu_features()
    vector_bytes = 64 if has.get("avx512f") else 32 if has.get("avx") else 16
    registers = 32 if has.get("avx512f") or not llvm.get_process_triple().startswith("x86") else 16
    return Target(llvm.get_host_cpu_name(), has.flatten(), vector_bytes, registers)

"""From a kernel's source to an object file. Only a miss in the cache imports this.

A generated kernel goes straight to LLVM through llvmlite, as Numba's own code does in the end. Its
types are all known, so Numba's passes would only add to the time.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from fastpath.cpu.emitter import emit_function
from fastpath.cpu.simd.lanes import I64
from fastpath.cpu.source import KernelSource
from fastpath.cpu.target import Target, compiling_for, host


def compile_kernel(source: KernelSource, symbol: str, target: Target) -> bytes:
    """An object file whose `symbol` runs the kernel."""
    if source.function is None:
        from fastpath.cpu.external_compilation import compile_external

        return compile_external(source, symbol, target)
    return compile_module(partial(emit_function, source.function), symbol, target)


def compile_module(emit: Callable[[str], Any], symbol: str, target: Target) -> bytes:
    """The object file of the LLVM module that `emit(symbol)` gives."""
    compiling_for.set(target)
    return object_file(parsed(emit(symbol), symbol), target)


def parsed(module: Any, symbol: str) -> Any:
    # llvmlite reserves no room for the addresses of library functions unless there is some data.
    ir.GlobalVariable(module, I64, f"{symbol}_data").initializer = I64(0)
    return llvm.parse_assembly(str(module))


def object_file(module: Any, target: Target) -> bytes:
    machine = _machine(target)
    module.triple, module.data_layout = target.object_triple, str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False  # the vectors are explicit
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


@cache
def _machine(target: Target) -> Any:
    """Its code is position-independent, so that a shared library can hold the same object."""
    if target.triple != host().triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.object_triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )

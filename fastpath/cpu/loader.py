"""Loading object code into this process."""

import ctypes
from collections.abc import Collection
from pathlib import Path

from fastpath.compile_scope import compile_scope
from fastpath.cpu.code import ObjectCode
from fastpath.cpu.libraries import pointer_name, pointer_to, symbol_address
from fastpath.cpu.target import host


class LoadedCode:
    """Machine code that is unmapped when this object is dropped."""

    @compile_scope()
    def __init__(self, objects: Collection[ObjectCode]) -> None:
        import llvmlite.binding as llvm

        machine = llvm.Target.from_triple(host().triple).create_target_machine()
        # llvmlite's memory manager keeps an object's code and data together, as the code assumes.
        engine = llvm.create_mcjit_compiler(empty := llvm.parse_assembly(""), machine, use_lmm=True)
        engine.remove_module(empty)  # or it would be compiled
        for code in objects:
            for symbol, library in code.imports.items():
                pointer = pointer_to(symbol_address(Path(library), symbol))
                llvm.add_symbol(pointer_name(Path(library), symbol), ctypes.addressof(pointer))
            engine.add_object_file(llvm.ObjectFileRef.from_data(code.data))
            engine.finalize_object()
        self._engine = engine
        self.addresses: list[int] = [engine.get_function_address(code.symbol) for code in objects]

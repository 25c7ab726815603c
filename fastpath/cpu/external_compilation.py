"""Compiling the launch of a custom op's function, with Numba."""

from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, registry
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import models, register_model

from fastpath.cpu.compilation import object_file, parsed
from fastpath.cpu.emitter import KERNEL_ENTRY, arguments_in
from fastpath.cpu.source import KernelSource
from fastpath.cpu.target import Target
from refimpl.ir.types import INT64, DType


class Pointer(types.Type):
    def __init__(self, dtype: DType) -> None:
        self.element = dtype
        super().__init__(f"{dtype}*")


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, ir.IntType(8).as_pointer())


class _Unoptimised(codegen.JITCodeLibrary):
    """Numba would optimise a module twice, for the host, before it is optimised for its target."""

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass


@global_compiler_lock
def compile_external(source: KernelSource, symbol: str, target: Target) -> bytes:
    """An object file whose `symbol` is called as a generated kernel is."""
    namespace = dict(source.names(), __name__=__name__)
    exec(source.text, namespace)
    function = namespace["kernel"]
    signature = [*map(Pointer, (INT64, *source.dtypes)), *[types.int64] * len(source.sizes)]

    # With no wrappers, no runtime and no exceptions, the code needs nothing but the C library.
    flags = compiler.Flags()
    flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_compile = flags.no_rewrites = True
    flags.error_model, flags.nrt = "numpy", False
    typing, context = registry.cpu_target.typing_context, registry.cpu_target.target_context
    library = _Unoptimised(context.codegen(), symbol)
    result = compiler.compile_extra(
        typing, context, function, tuple(signature), types.int64, flags, {}, library
    )

    wrapper = context.create_module("entry")
    inner = context.declare_function(wrapper, result.fndesc)
    builder = ir.IRBuilder(ir.Function(wrapper, KERNEL_ENTRY, symbol).append_basic_block())
    frame, slots, _, _, scratch = builder.function.args
    arguments = [scratch, *arguments_in(builder, frame, slots, len(signature) - 1)]
    values = [
        builder.inttoptr(value, context.get_value_type(wanted))
        if isinstance(wanted, Pointer)
        else value
        for value, wanted in zip(arguments, signature, strict=True)
    ]
    builder.ret(context.call_conv.call_function(builder, inner, types.int64, signature, values)[1])

    module = llvm.parse_assembly(library.get_llvm_str())
    for callee in dict.fromkeys(library._linking_libraries):
        module.link_in(callee._get_module_for_linking(), preserve=True)
    module.link_in(parsed(wrapper, symbol))
    for definition in (*module.functions, *module.global_variables):
        if not definition.is_declaration and not definition.name.startswith(symbol):
            definition.linkage = "internal"
    return object_file(module, target)

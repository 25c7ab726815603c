"""Compiling Python with Numba: a custom op's function, and the runtime's native code."""

from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, registry
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import models, register_model

from fastpath.cpu.compilation import object_file, parsed, without_collection
from fastpath.cpu.emitter import KERNEL_ENTRY, arguments_in
from fastpath.cpu.simd.lanes import I64
from fastpath.cpu.source import KernelSource
from fastpath.cpu.target import Target, compiling_for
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


def compile_external(source: KernelSource, symbol: str, target: Target) -> bytes:
    """An object file whose `symbol` is called as a generated kernel is."""
    namespace = dict(source.names(), __name__=__name__)
    exec(source.text, namespace)
    taken = [*map(Pointer, source.dtypes), *[types.int64] * len(source.sizes)]

    def arguments(builder: Any, frame: Any, slots: Any, *others: Any) -> list[Any]:
        return [others[-1], *arguments_in(builder, frame, slots, len(taken))]

    signature = [Pointer(INT64), *taken]
    return _compile(namespace["kernel"], signature, symbol, target, KERNEL_ENTRY, arguments)


def compile_plain(function: Callable[..., int], symbol: str, target: Target) -> bytes:
    """An object file whose `symbol` is a C function from 64-bit integers to one."""
    count = function.__code__.co_argcount
    entry = ir.FunctionType(I64, [I64] * count)
    return _compile(function, [types.int64] * count, symbol, target, entry, lambda _, *given: given)


@global_compiler_lock
@without_collection()
def _compile(
    function: Any,
    signature: Sequence[Any],
    symbol: str,
    target: Target,
    entry_type: Any,
    arguments: Any,
) -> bytes:
    # With no wrappers, no runtime and no exceptions, the code needs nothing but the C library.
    flags = compiler.Flags()
    flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_compile = flags.no_rewrites = True
    flags.error_model, flags.nrt = "numpy", False
    typing, context = registry.cpu_target.typing_context, registry.cpu_target.target_context
    compiling_for.set(target)
    library = _Unoptimised(context.codegen(), symbol)
    result = compiler.compile_extra(
        typing, context, function, tuple(signature), types.int64, flags, {}, library
    )

    wrapper = context.create_module("entry")
    inner = context.declare_function(wrapper, result.fndesc)
    builder = ir.IRBuilder(ir.Function(wrapper, entry_type, symbol).append_basic_block())
    values = [
        builder.inttoptr(value, context.get_value_type(it)) if isinstance(it, Pointer) else value
        for value, it in zip(arguments(builder, *builder.function.args), signature, strict=True)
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

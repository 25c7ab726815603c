"""From Python source to an object file, through Numba. Only a miss in the cache imports this."""

import builtins
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, registry
from numba.core.compiler_lock import global_compiler_lock

from fastpath.cpu.simd.binding import VOCABULARY, Pointer
from fastpath.cpu.simd.lanes import I64
from fastpath.cpu.source import KernelSource
from fastpath.cpu.target import Target, compiling_for
from refimpl.errors import UnsupportedError
from refimpl.ir.types import INT64
from refimpl.loops.protocol import pointwise_record

WORDS = I64.as_pointer()
#: Every kernel is called as `entry(frame, slots, start, stop, scratch)`.
KERNEL_ENTRY = ir.FunctionType(I64, [WORDS, WORDS, I64, I64, I64])


class _Unoptimised(codegen.JITCodeLibrary):
    """Numba would optimise a module twice, for the host, before it is optimised for its target."""

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass


@contextmanager
def _without_collection() -> Iterator[None]:
    """Compiling makes so many objects that searching them for garbage takes a tenth of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def compile_kernel(source: KernelSource, symbol: str, target: Target) -> bytes:
    """An object file whose `symbol` runs the kernel on the arguments `frame[slots[i]]`."""
    namespace = dict(VOCABULARY, **source.names(), __name__=__name__)
    exec(source.text, namespace)
    taken = [*map(Pointer, source.dtypes), *[types.int64] * source.size_count]

    def arguments(builder: Any, frame: Any, slots: Any, *others: Any) -> list[Any]:
        positions = (builder.load(builder.gep(slots, [I64(at)])) for at in range(len(taken)))
        return [*others, *(builder.load(builder.gep(frame, [at])) for at in positions)]

    signature = [types.int64, types.int64, Pointer(INT64), *taken]
    kernel: Any = namespace["kernel"]
    for name in kernel.__code__.co_names:
        if pointwise_record(name) and name not in namespace and not hasattr(builtins, name):
            raise UnsupportedError(f"{name}: the CPU's vocabulary has no word for this op")
    return compile_function(kernel, signature, symbol, target, KERNEL_ENTRY, arguments)


def compile_plain(function: Callable[..., int], symbol: str, target: Target) -> bytes:
    """An object file whose `symbol` is a C function from 64-bit integers to one."""
    count = function.__code__.co_argcount
    entry = ir.FunctionType(I64, [I64] * count)
    return compile_function(
        function, [types.int64] * count, symbol, target, entry, lambda _, *given: given
    )


@global_compiler_lock
@_without_collection()
def compile_function(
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

    # llvmlite reserves no room for the addresses of library functions unless there is some data.
    ir.GlobalVariable(wrapper, I64, f"{symbol}_data").initializer = I64(0)

    module = llvm.parse_assembly(library.get_llvm_str())
    for callee in dict.fromkeys(library._linking_libraries):
        module.link_in(callee._get_module_for_linking(), preserve=True)
    module.link_in(llvm.parse_assembly(str(wrapper)))
    for definition in (*module.functions, *module.global_variables):
        if not definition.is_declaration and not definition.name.startswith(symbol):
            definition.linkage = "internal"
    machine = _machine(target)
    module.triple, module.data_layout = target.object_triple, str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False  # the vectors are explicit
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _machine(target: Target) -> Any:
    """Its code is position-independent, so that a shared library can hold the same object."""
    if target.triple != llvm.get_process_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.object_triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )

"""A stand-in does what its word's code does, wherever this CPU can run that code."""

import ctypes
import itertools

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from fastpath.cuda.words import LLVM_TYPES, WORDS
from refimpl.ir.types import DTYPES, INT64
from tests.contract import special_values


def add_function(module, name, word):
    """It takes the addresses of the result and of the operands."""
    types = [LLVM_TYPES[it].as_pointer() for it in (word.result, *word.operands)]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), name)
    builder, (result, *operands) = ir.IRBuilder(function.append_basic_block()), function.args
    builder.store(word.emit(builder, LLVM_TYPES[word.result], *map(builder.load, operands)), result)
    builder.ret_void()
    return function


def examples(kind):
    if kind == "index":
        return [0, 1, 100]
    values = special_values(DTYPES[kind])
    return [*values[:: max(len(values) // 6, 1)], values[-1]]


def is_undefined(name, operands):
    if name.startswith(("shl", "shr")):
        return not 0 <= operands[1] < 8 * operands[0].itemsize
    return name.startswith(("quot", "rem")) and operands[1] in (0, -1)


def test_words_that_are_plain_llvm_agree_with_their_stand_ins():
    module, plain = ir.Module(), {}
    for name, word in WORDS.items():
        if word.stand_in and "call" not in str(add_function(ir.Module(), name, word)):
            plain[name] = word
            add_function(module, name, word)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    engine.finalize_object()
    families = {name.partition("_")[0] for name in plain}
    assert families >= {"add", "quot", "rem", "shl", "shr", "lt", "select", "i64", "f32", "bits"}
    for name, word in plain.items():
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (1 + len(word.operands)))
        function = prototype(engine.get_function_address(name))
        found = np.zeros(1, DTYPES.get(word.result, INT64))
        for operands in itertools.product(*map(examples, word.operands)):
            if not is_undefined(name, operands):
                arrays = [found, *map(np.array, operands)]
                function(*(it.ctypes.data for it in arrays))
                expected = np.array(word.stand_in(*operands))
                assert expected.dtype == found.dtype, name
                assert expected.tobytes() == found.tobytes(), (name, operands)

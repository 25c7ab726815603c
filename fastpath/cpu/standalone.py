"""Making a user's Numba function need only the C library, so that it can be cached and exported.

Numba's code calls its runtime to make arrays and lists. Here are those few calls, on `malloc`.
"""

import re
from typing import Any

import llvmlite.binding as llvm

from fastpath.cpu.libraries import is_in_c_library
from refimpl.errors import KernelError

_RUNTIME = """
; Numba counts references in the first field, and reads the data's address and size.
%block = type {i64, ptr, ptr, ptr, i64, ptr}  ; count, unused, finaliser, data, size, unused
declare ptr @malloc(i64)
declare ptr @calloc(i64, i64)
declare ptr @realloc(ptr, i64)
declare void @free(ptr)

define ptr @NRT_Allocate(i64 %size) {
  %data = call ptr @malloc(i64 %size)
  ret ptr %data
}
define void @NRT_Free(ptr %data) {
  call void @free(ptr %data)
  ret void
}
define ptr @NRT_MemInfo_varsize_realloc(ptr %block, i64 %size) {
  %field = getelementptr %block, ptr %block, i32 0, i32 3
  %old = load ptr, ptr %field
  %at_least_one = or i64 %size, 1
  %data = call ptr @realloc(ptr %old, i64 %at_least_one)
  store ptr %data, ptr %field
  %size_field = getelementptr %block, ptr %block, i32 0, i32 4
  store i64 %size, ptr %size_field
  ret ptr %data
}
define ptr @NRT_MemInfo_new_varsize_dtor(i64 %size, ptr %finaliser) {
  %block = call ptr @calloc(i64 1, i64 48)
  %no_block = icmp eq ptr %block, null
  br i1 %no_block, label %failed, label %fill
fill:
  store i64 1, ptr %block
  %field = getelementptr %block, ptr %block, i32 0, i32 2
  store ptr %finaliser, ptr %field
  %data = call ptr @NRT_MemInfo_varsize_realloc(ptr %block, i64 %size)
  %no_data = icmp eq ptr %data, null
  br i1 %no_data, label %failed, label %done
done:
  ret ptr %block
failed:
  call void @free(ptr %block)
  ret ptr null
}
define ptr @NRT_MemInfo_alloc(i64 %size) {
  %block = call ptr @NRT_MemInfo_new_varsize_dtor(i64 %size, ptr null)
  ret ptr %block
}
define ptr @NRT_MemInfo_alloc_aligned(i64 %size, i32 %alignment) {
  %block = call ptr @NRT_MemInfo_alloc(i64 %size)
  ret ptr %block
}
define void @NRT_MemInfo_call_dtor(ptr %block) {
  %fields = load %block, ptr %block
  %finaliser = extractvalue %block %fields, 2
  %data = extractvalue %block %fields, 3
  %is_plain = icmp eq ptr %finaliser, null
  br i1 %is_plain, label %release, label %finalise
finalise:
  call void %finaliser(ptr %data)
  br label %release
release:
  call void @free(ptr %data)
  call void @free(ptr %block)
  ret void
}

; Numba reshapes only dense arrays, so the new strides follow from the new shape.
define i32 @numba_attempt_nocopy_reshape(i64 %old_rank, ptr %old_shape, ptr %old_strides,
    i64 %rank, ptr %shape, ptr %strides, i64 %itemsize, i32 %is_column_major) {
start:
  %is_forward = icmp ne i32 %is_column_major, 0
  br label %test
test:
  %done = phi i64 [0, %start], [%next, %step]
  %stride = phi i64 [%itemsize, %start], [%wider, %step]
  %goes_on = icmp slt i64 %done, %rank
  br i1 %goes_on, label %step, label %end
step:
  %next = add i64 %done, 1
  %from_the_back = sub i64 %rank, %next
  %axis = select i1 %is_forward, i64 %done, i64 %from_the_back
  %stride_at = getelementptr i64, ptr %strides, i64 %axis
  store i64 %stride, ptr %stride_at
  %size_at = getelementptr i64, ptr %shape, i64 %axis
  %size = load i64, ptr %size_at
  %wider = mul i64 %stride, %size
  br label %test
end:
  ret i32 1
}
"""
#: Only the code that would hand an exception to Python uses these, and nothing here runs it.
_PYTHON_FUNCTION = re.compile(r"^declare ([^@\n]*@_?Py\w+\(.*\)).*$", re.MULTILINE)
_PYTHON_OBJECT = re.compile(r"^(@_?Py\w+) = external .*$", re.MULTILINE)


def standalone(code: str, entry: str, title: str) -> Any:
    """The LLVM module of this text, which shows only `entry` and needs nothing of Numba's."""
    code = _PYTHON_FUNCTION.sub(r"define \1 { unreachable }", code)
    module = llvm.parse_assembly(_PYTHON_OBJECT.sub(r"\1 = global i8 0", code))
    runtime = llvm.parse_assembly(_RUNTIME)
    runtime.triple, runtime.data_layout = module.triple, module.data_layout
    module.link_in(runtime)
    foreign = []
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration:
            symbol.linkage = "external" if symbol.name == entry else "internal"
        elif not symbol.name.startswith("llvm.") and not is_in_c_library(symbol.name):
            foreign.append(symbol.name)
    if foreign:
        raise KernelError(
            f"the Numba kernel of {title} needs {', '.join(foreign)}, "
            "but a kernel may need only the C library"
        )
    return module

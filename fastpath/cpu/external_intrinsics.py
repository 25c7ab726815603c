"""What the source in `external.py` calls. Only a miss in the cache imports this."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import make_array, populate_array

from fastpath.cpu.simd.lanes import I64
from fastpath.cpu.standalone import standalone
from refimpl.errors import KernelError

#: Unlike a generated kernel, it may allocate. A division by zero does not raise, as in NumPy.
_OPTIONS = {
    "_nrt": True,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


def _array_intrinsic(is_writable: bool) -> Any:
    @intrinsic
    def as_array(_: Any, pointer: Any, shape: Any) -> Any:
        kind = types.Array(numba.from_dtype(pointer.element), len(shape), "C", not is_writable)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            array, sizes = (
                make_array(kind)(context, builder),
                cgutils.unpack_tuple(builder, values[1]),
            )
            strides = [I64(pointer.element.itemsize)]
            for size in reversed(sizes):
                strides.insert(0, builder.mul(strides[0], size))
            data = builder.bitcast(values[0], array.data.type)
            populate_array(array, data, sizes, strides[1:], strides[-1], meminfo=None)
            return array._getvalue()

        return kind(
            pointer, types.UniTuple(types.int64, len(shape)) if len(shape) else shape
        ), generate

    return as_array


@intrinsic
def _address(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, values: builder.ptrtoint(values[0], I64)


@intrinsic
def _table(_: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, values[0]), I64)

    return types.int64(types.UniTuple(types.int64, len(words))), generate


@intrinsic
def _copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        cgutils.raw_memmove(builder, *values, 1)

    return types.void(target, source, types.int64), generate


@intrinsic
def _fail(_: Any, scratch: Any, status: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[1], builder.bitcast(values[0], I64.as_pointer()))
        return I64(1)

    return types.int64(scratch, types.int64), generate


NAMES = {
    "inf": math.inf,
    "nan": math.nan,
    "readable": _array_intrinsic(is_writable=False),
    "writable": _array_intrinsic(is_writable=True),
    "address": _address,
    "table": _table,
    "copy_bytes": _copy_bytes,
    "fail": _fail,
}


def c_function(pointer: str, are_floats: Sequence[bool]) -> Any:
    """An intrinsic that calls the function in the variable `pointer`, on a tuple of arguments."""
    parameters = [types.float64 if is_float else types.int64 for is_float in are_floats]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), list(map(context.get_value_type, parameters)))
        function = builder.load(ir.GlobalVariable(builder.module, I64, pointer))
        passed = cgutils.unpack_tuple(builder, values[0], len(parameters))
        return builder.call(builder.inttoptr(function, kind.as_pointer()), passed)

    return intrinsic(lambda _, arguments: (types.int32(types.Tuple(parameters)), generate))


def attempting(function: Callable[..., Any], title: str) -> Any:
    """An intrinsic that calls `function` on a tuple of arguments. It gives 1 if that raises."""

    @intrinsic
    def attempt(_: Any, arguments: Any) -> Any:
        compiled = _compile(getattr(function, "py_func", function), tuple(arguments), title)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            code, entry = compiled.library.get_llvm_str(), compiled.fndesc.mangled_name
            context.active_code_library.add_llvm_module(standalone(code, entry, title))
            passed = cgutils.unpack_tuple(builder, values[0])
            status, _ = context.call_internal_no_propagate(
                builder, compiled.fndesc, compiled.signature, passed
            )
            return builder.zext(status.is_error, I64)

        return types.int64(arguments), generate

    return attempt


def _compile(function: Callable[..., Any], arguments: tuple[Any, ...], title: str) -> Any:
    dispatcher = numba.njit(function, **_OPTIONS)
    try:
        dispatcher.compile(arguments)
    except Exception as error:  # Numba's errors, and any that typing the user's code raises
        raise KernelError(
            f"Numba cannot compile the kernel of {title}, whose arrays are read-only "
            f"unless the schema says that they are written: {error}"
        ) from None
    (compiled,) = dispatcher.overloads.values()
    if compiled.signature.return_type != types.none:
        raise KernelError(f"the Numba kernel of {title} must fill its results, and return nothing")
    return compiled

"""The source of a launch that calls a custom op's Numba or C function.

It copies each written operand to its result, and passes that. So the function may work in place,
while the graph's values stay as they were.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastpath.cpu.fingerprints import fingerprint
from fastpath.cpu.libraries import library_fingerprint, pointer_name
from fastpath.cpu.source import KernelSource
from fastpath.plan.memory import ALIGNMENT
from refimpl.errors import UnsupportedError
from refimpl.ir.dims import Dim, Expr, format_dim
from refimpl.ir.types import TensorType, is_half
from refimpl.loops.external import ExternalKernel
from refimpl.loops.instructions import Buffer
from refimpl.passes.custom_kernels import ExternalCall
from refimpl.schemas.c_interface import c_parameters, is_by_value
from refimpl.schemas.registry import CFunction, NumbaFunction
from refimpl.schemas.schema import Parameter, Type
from refimpl.schemas.values import SCALAR_TYPES

#: Nothing is known of a user's function, so it counts as slow.
_WORK = 1 << 30


@dataclass(frozen=True)
class _Tensor:
    buffer: Buffer
    type: TensorType
    is_writable: bool


class _Writer:
    """The lines of `kernel(scratch, *buffers, *sizes)`. No name from a graph reaches them."""

    def __init__(self, kernel: ExternalKernel) -> None:
        self.kernel, self.lines = kernel, list[str]()
        self.line = self.lines.append
        self.sizes = {size: f"size{number}" for number, size in enumerate(kernel.symbols)}

    def dim(self, dim: Dim) -> str:
        return format_dim(dim, self.sizes.__getitem__)  # type: ignore[arg-type]

    def finish(self, **fields: Any) -> KernelSource:
        parameters = ", ".join(["scratch", *map(str, self.kernel.buffers), *self.sizes.values()])
        text = "\n    ".join([f"def kernel({parameters}):", *self.lines]) + "\n"
        dtypes = tuple(buffer.dtype for buffer in self.kernel.buffers)
        return KernelSource(text, None, dtypes, self.kernel.symbols, 1, ALIGNMENT, _WORK, **fields)


def write_external(kernel: ExternalKernel) -> KernelSource:
    node, writer = kernel.node, _Writer(kernel)
    assert isinstance(node.op, ExternalCall)
    call, function, count = node.op.call, node.op.function, len(node.inputs)
    pairs = zip(kernel.buffers, (*node.inputs, *node.outputs), strict=True)
    tensors = [_Tensor(buffer, value.type, buffer.number >= count) for buffer, value in pairs]
    operands, fresh = tensors[:count], tensors[count : count + len(call.dtypes)]
    for at, result in zip(call.written, tensors[count + len(fresh) :], strict=True):
        size = writer.dim(result.type.size * result.type.dtype.itemsize)
        writer.line(f"copy_bytes({result.buffer}, {operands[at].buffer}, {size})")
        operands[at] = result
    is_list = any(result.type.is_list for result in call.signature.returns)
    values = [*call.values(operands), *([tuple(fresh)] if is_list else fresh)]
    arguments = list(zip(c_parameters(call.signature), values, strict=True))
    if isinstance(function, CFunction):
        return _CCaller(writer, call.title).source(function, arguments)
    return _NumbaCaller(writer, call.title).source(function, arguments)


class _Caller:
    def __init__(self, writer: _Writer, title: str) -> None:
        self.writer, self.title = writer, title

    def finish(self, call: str, identity: str, **fields: Any) -> KernelSource:
        """The cache knows a kernel by its text, so that holds a hash of the user's code."""
        self.writer.line(f"status = {call}  # {identity}")
        self.writer.line("return fail(scratch, status) if status else 0")
        return self.writer.finish(**fields)


class _NumbaCaller(_Caller):
    """Tensors become arrays, and lists tuples. Other values reach the source as globals."""

    def source(self, user: NumbaFunction, arguments: list[tuple[Parameter, Any]]) -> KernelSource:
        self.constants: dict[str, Any] = {}
        passed = self.expression(tuple(value for _, value in arguments))
        identity = fingerprint(user.function, self.constants)
        names = partial(_numba_names, user, self.title, self.constants)
        return self.finish(f"attempt({passed})", identity, names=names)

    def expression(self, value: Any) -> str:
        match value:
            case tuple():
                return f"({''.join(f'{self.expression(item)}, ' for item in value).rstrip()})"
            case Expr():
                return self.writer.dim(value)
            case _Tensor(buffer, tensor_type, is_writable):
                if is_half(tensor_type.dtype):
                    raise UnsupportedError(
                        f"{self.title}: Numba has no {tensor_type.dtype} arrays. "
                        "Register a lowering or a C function for this dtype"
                    )
                shape = "".join(f"{self.writer.dim(dim)}, " for dim in tensor_type.shape).rstrip()
                return f"{'writable' if is_writable else 'readable'}({buffer}, ({shape}))"
        name = f"constant{len(self.constants)}"
        self.constants[name] = value
        return name


class _CCaller(_Caller):
    """Every item is 64-bit integers, and `table(...)` is the address of some on the stack."""

    def source(self, user: CFunction, arguments: list[tuple[Parameter, Any]]) -> KernelSource:
        passed, are_floats = [], []
        for parameter, value in arguments:
            wanted = parameter.type
            is_float = is_by_value(wanted) and wanted.base in ("float", "Scalar")
            passed.append(repr(float(value)) if is_float else self.argument(wanted, value))
            passed += [str(len(value or ()))] if wanted.is_list else []
            are_floats += [is_float, *[False] * wanted.is_list]
        identity = f"{user.symbol} {library_fingerprint(user.library)}"
        names = partial(_c_names, pointer_name(user.library, user.symbol), are_floats)
        call = f"function(({''.join(f'{argument}, ' for argument in passed).rstrip()}))"
        return self.finish(call, identity, names=names, imports={user.symbol: user.library})

    def argument(self, wanted: Type, value: Any) -> str:
        if value is None:
            return "0"
        items = value if wanted.is_list else [value]
        words = [word for item in items for word in self.words(wanted.base, item)]
        return words[0] if is_by_value(wanted) else _table(words)

    def words(self, base: str, item: Any) -> list[str]:
        match item:
            case _Tensor(buffer, tensor_type):
                shape = _table([self.writer.dim(dim) for dim in tensor_type.shape])
                dtype = SCALAR_TYPES[tensor_type.dtype.name][1]
                return [f"address({buffer})", shape, str(tensor_type.rank), str(dtype)]
            case None if base == "Tensor":
                return ["0"] * 4
            case None:
                raise UnsupportedError(f"{self.title}: C cannot take None in a list of {base}")
            case str():
                text = item.encode(errors="surrogatepass")
                return [_table(_as_words(text + bytes(8 - len(text) % 8)))]
            case np.dtype():
                return [str(SCALAR_TYPES[item.name][1])]
            case _ if base in ("float", "Scalar"):
                return _as_words(np.float64(item).tobytes())
        return [self.writer.dim(item + 0)]


def _table(words: list[str]) -> str:
    return f"table(({', '.join(words or ['0'])},))"


def _as_words(data: bytes) -> list[str]:
    return list(map(str, np.frombuffer(data, np.int64)))


def _numba_names(user: NumbaFunction, title: str, constants: dict[str, Any]) -> dict[str, Any]:
    from fastpath.cpu import external_intrinsics

    attempt = external_intrinsics.attempting(user.function, title)
    return {**external_intrinsics.NAMES, **constants, "attempt": attempt}


def _c_names(pointer: str, are_floats: list[bool]) -> dict[str, Any]:
    from fastpath.cpu import external_intrinsics

    return {
        **external_intrinsics.NAMES,
        "function": external_intrinsics.c_function(pointer, are_floats),
    }

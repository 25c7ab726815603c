"""A model that truefold exported. `run(**inputs)` gives a tuple of arrays, and needs only NumPy."""

import ctypes
import itertools
import math
import operator
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

__all__ = ["INPUTS", "OUTPUTS", "Model", "run"]

_NAME = "model"
_FOLDER = Path(__file__).resolve().parent
#: By `truefold_status`, from 1.
_ERRORS = (
    ValueError,
    ValueError,
    IndexError,
    ValueError,
    RuntimeError,
    RuntimeError,
    FloatingPointError,
    OSError,
)
_NEEDS_ROOM = 9
#: The kinds of dtype that can stand for each kind of Python number.
_HOLDS = {"b": "bif", "i": "if", "u": "if", "f": "f"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 32),
    )


class _Port(ctypes.Structure):
    _fields_ = (
        *((field, ctypes.c_char_p) for field in ("name", "dtype", "type")),
        *((field, ctypes.c_int64) for field in ("element_bytes", "rank", "is_written")),
    )


def _load(path: Path) -> ctypes.CDLL:
    """For a path that it has seen, the system would give the old code of an earlier export.

    So the path is spelt in a way of the file's own: with "./" and "/" for the bits of its number.
    """
    detour = f"{path.stat().st_ino:b}".replace("1", "./").replace("0", "/")
    return ctypes.CDLL(f"{path.parent}/{detour}{path.name}")


_LIBC = ctypes.CDLL(None)
_library = _load(_FOLDER / f"lib{_NAME}.so")


def _function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *parameters)((f"{_NAME}_{name}", _library))


def _check(status: int) -> None:
    if status:
        raise _ERRORS[status - 1](_error().decode(errors="replace"))


_INT, _POINTER = ctypes.c_int, ctypes.c_void_p
_open = _function("open", _INT, ctypes.c_char_p, _INT, _POINTER)
_measure = _function("measure", _INT, *[_POINTER] * 4)
_run = _function("run_dynamic", _INT, *[_POINTER] * 5)
_reset, _close = _function("reset", None, _POINTER), _function("close", None, _POINTER)
_error = _function("error", ctypes.c_char_p)


def _ports(role: str) -> list[_Port]:
    found = map(_function(role, ctypes.POINTER(_Port), _INT), itertools.count())
    return [pointer.contents for pointer in itertools.takewhile(bool, found)]


def _text(data: bytes) -> str:
    return data.replace(b"\xc0\x80", b"\0").decode(errors="surrogatepass")


def _dtype(port: _Port) -> np.dtype[Any]:
    """One that NumPy lacks comes from `ml_dtypes`. Without that, its bits are unsigned integers."""
    name = _text(port.dtype)
    with suppress(TypeError):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        return np.dtype(f"u{port.element_bytes}")
    return np.dtype(getattr(ml_dtypes, name))


_inputs = {_text(port.name): (_dtype(port), port.is_written) for port in _ports("input")}
_given_as_bits = {
    _text(port.name) for port in _ports("input") if _dtype(port).name != _text(port.dtype)
}
_output_dtypes = list(map(_dtype, _ports("output")))
#: The name and the type of each, in order.
INPUTS, OUTPUTS = (
    tuple((_text(port.name), _text(port.type)) for port in _ports(role))
    for role in ("input", "output")
)


class Model:
    """The model, with a state and threads of its own. By default, one for each usable CPU."""

    def __init__(self, threads: int | None = None) -> None:
        self._handle, self._workspaces = _POINTER(), list[Any]()
        #: By position, the bytes to allocate for each output whose size depends on data.
        self._capacities: dict[int, int] = {}
        if not isinstance(threads, int | np.integer | None) or not 0 <= (threads or 0) < 2**31:
            raise ValueError(f"threads must be a count, not {threads!r}")
        weights = os.fsencode(_FOLDER / f"{_NAME}.weights")
        _check(_open(weights, threads or 0, ctypes.byref(self._handle)))
        weakref.finalize(self, _close, self._handle).atexit = False  # a thread may still be running

    def reset(self) -> None:
        """Go back to the initial state."""
        _reset(self._handle)

    def run(self, /, *arrays: Any, inputs: Any = None, **named: Any) -> tuple[Any, ...]:
        """Inputs go by position or by name. The dict `inputs` carries any name."""
        arguments = _by_name(arrays, inputs, named)
        plain = {name: _as_array(name, arguments[name]) for name in _inputs}
        given, taken = (_Tensor * len(INPUTS))(), (_Tensor * len(OUTPUTS))()
        for tensor, array in zip(given, plain.values(), strict=True):
            tensor.data, tensor.bytes, tensor.rank = array.ctypes.data, array.nbytes, array.ndim
            tensor.shape[: array.ndim] = array.shape[: len(tensor.shape)]
        needed = ctypes.c_size_t()
        _check(_measure(self._handle, given, taken, ctypes.byref(needed)))
        copies_back = [
            partial(np.asarray(arguments[name]).__setitem__, ..., plain[name])
            for name, (_, is_written) in _inputs.items()
            if is_written and plain[name] is not arguments[name]
        ]
        status = _NEEDS_ROOM
        while status == _NEEDS_ROOM:
            results = [*itertools.starmap(self._allocate, enumerate(taken))]
            workspace = self._workspace(needed.value)
            needed.value, address = workspace.size, workspace.ctypes.data
            steps = [partial(_run, self._handle, given, taken, address, ctypes.byref(needed))]
            # No bytecode runs between these, so Ctrl-C cannot part the run from its copies back.
            statuses = map(operator.methodcaller("__call__"), steps + copies_back)
            status = next(filter(None, statuses), 0)
            self._workspaces.append(workspace)
        _check(status)
        return tuple(map(_trimmed, results, taken) if self._capacities else results)

    def _allocate(self, position: int, tensor: _Tensor) -> Any:
        """An output. If its shape depends on data, it is flat and has room to spare."""
        dtype, shape = _output_dtypes[position], tensor.shape[: tensor.rank]
        if -1 in shape:
            if tensor.bytes > (capacity := self._capacities.setdefault(position, 0)):
                capacity = self._capacities[position] = 2 * tensor.bytes
            shape = [capacity // dtype.itemsize]
        array = np.empty(shape, dtype)
        tensor.data, tensor.bytes = array.ctypes.data, array.nbytes
        return array

    def _workspace(self, size: int) -> Any:
        """Each concurrent call has its own, which is kept for the next."""
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            return np.empty(size, np.uint8)
        return workspace if workspace.size >= size else np.empty(size, np.uint8)


def _trimmed(array: Any, tensor: _Tensor) -> Any:
    shape = tuple(tensor.shape[: tensor.rank])
    return array if array.shape == shape else array[: math.prod(shape)].reshape(shape).copy()


def _by_name(arrays: tuple[Any, ...], inputs: Any, named: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):  # the model may well have an input of that name
        inputs = {} if inputs is None else {"inputs": inputs}
    given = dict(zip(_inputs, arrays, strict=False)) | dict(inputs) | named
    problems = [f"there is no input named {name!r}" for name in given if name not in _inputs]
    problems += [f"input {name!r} is missing" for name in _inputs if name not in given]
    if len(given) < len(arrays) + len(inputs) + len(named):
        problems.append("an input is given twice, or there are too many")
    if problems:
        takes = ", ".join(f"{name}: {kind}" for name, kind in INPUTS)
        raise ValueError(f"{', '.join(problems)}. The model takes ({takes})")
    return given


@contextmanager
def _default_float_mode() -> Iterator[None]:
    """The caller's mode may flush a subnormal number to zero as it is converted."""
    _LIBC.fegetenv(saved := (ctypes.c_int64 * 8)())  # room for any `fenv_t`
    try:
        _LIBC.fesetenv(_POINTER(-1))  # FE_DFL_ENV
        yield
    finally:
        _LIBC.fesetenv(saved)


def _as_array(name: str, argument: Any) -> Any:
    """Contiguous and of the input's dtype. Only Python numbers and lists are converted."""
    dtype, is_written = _inputs[name]
    if is_written and not (isinstance(argument, np.ndarray) and argument.flags.writeable):
        raise ValueError(f"input {name!r} is written to, so it must be a writable array")
    if type(argument).__name__ == "MaskedArray":  # which `isinstance` would have to import
        raise ValueError(f"input {name!r} is masked, but a model has no masks")
    try:
        array = np.asarray(argument)
        is_python = type(argument) in (bool, int, float, list, tuple)
        if is_python and name in _given_as_bits:
            raise ValueError("numbers need the package ml_dtypes: install it, or pass their bits")
        kind = "f" if "float" in dtype.name else "i" if "int" in dtype.name else "b"
        if is_python and (kind in _HOLDS.get(array.dtype.kind, "") or not array.size):
            with _default_float_mode():
                return np.array(argument, dtype)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"input {name!r} cannot be read as {dtype}: {error}") from None
    if array.dtype.newbyteorder("=") != dtype:
        raise ValueError(f"input {name!r} must have dtype {dtype}, not {array.dtype}")
    return np.require(array, dtype, ["C", "A"])


_shared: list[Model] = []


def run(*arrays: Any, **named: Any) -> tuple[Any, ...]:
    """`Model.run`, of one model that all callers share and that the first call opens."""
    if not _shared:
        _shared.append(Model())
        del _shared[1:]  # of threads that race, the first wins: a lock would not survive a fork
    return _shared[0].run(*arrays, **named)

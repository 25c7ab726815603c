"""Where CPython and NumPy keep the fields that `entry.py` reads, and the functions that it calls.

The fields are part of both projects' binary interfaces, since their macros read them too. Where
they are not found, Python does the work of `entry.py`.
"""

import ctypes
import sys
from typing import Any

import numpy as np

# Words of an object. Those from DATA on are an array's, but a float's value is at DATA too.
TYPE = object.__basicsize__ // 8 - 1
DATA, RANK, SHAPE, _STRIDES, _BASE, DTYPE, FLAGS = range(TYPE + 1, TYPE + 8)
CONTIGUOUS_AND_ALIGNED = 0x101

# The words of the array that is the `self` of our builtin functions.
ARRAY_TYPE, FLOAT_TYPE, NEW_INT, NEW_BYTES, GETENV, DEBUG_VARIABLE, RUNNER = range(7)

_METH_FASTCALL = 0x80
_LIBC: Any = ctypes.cdll.ucrtbase if sys.platform == "win32" else ctypes.CDLL(None)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def api(name: str, result: Any, *arguments: Any) -> Any:
    """A function of CPython's C interface."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def forever(kept: Any) -> Any:
    """Native code may use this while the interpreter shuts down, so it is never freed."""
    api("Py_IncRef", None, ctypes.py_object)(kept)
    return kept


def builtin(name: str, address: int, runner: int) -> Any:
    """A function of `entry.py`, as Python sees a function of a C extension."""
    functions = ctypes.pythonapi.PyLong_FromLongLong, ctypes.pythonapi.PyBytes_FromStringAndSize
    addresses = map(address_of, (*functions, _LIBC.getenv))
    words = [id(np.ndarray), id(float), *addresses, _text("TRUEFOLD_DEBUG"), runner]
    definition = forever(np.array([_text(name), address, _METH_FASTCALL, 0], np.int64))
    pointer, anything = ctypes.c_void_p, ctypes.py_object
    new_function = api("PyCFunction_NewEx", anything, pointer, anything, pointer)
    return new_function(definition.ctypes.data, np.array(words, np.int64), None)


def _text(text: str) -> int:
    return ctypes.addressof(forever(ctypes.create_string_buffer(text.encode())))


def has_known_layout() -> bool:
    """Whether an array and a float have their fields where this file says. `id` is an address."""
    if sys.implementation.name != "cpython" or np.ndarray.__basicsize__ < 8 * (FLAGS + 1):
        return False
    array, number = np.zeros((2, 3)), 0.5
    words = (ctypes.c_int64 * (FLAGS + 1)).from_address(id(array))
    found = words[TYPE], words[DATA], words[DTYPE], words[RANK] % 2**32, words[FLAGS] % 2**32
    return (
        found == (id(np.ndarray), array.ctypes.data, id(array.dtype), array.ndim, array.flags.num)
        and tuple((ctypes.c_int64 * array.ndim).from_address(words[SHAPE])) == array.shape
        and ctypes.c_double.from_address(id(number) + 8 * DATA).value == number
    )

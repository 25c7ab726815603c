"""The CPU's floating-point mode, which belongs to a thread and which any library may change.

`torch.set_flush_denormal(True)` does, and so does loading some code built with `-ffast-math`.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_SMALLEST_NORMAL = sys.float_info.min
_NO_CHANGE = nullcontext()


def default_float_mode() -> AbstractContextManager[None]:
    """In this block subnormals are kept and results round to nearest, as IEEE 754 has by default.

    The caller's mode is restored after it.
    """
    keeps_subnormals = _SMALLEST_NORMAL / 2 > 0
    rounds_to_nearest = 1 + _SMALLEST_NORMAL == 1 - _SMALLEST_NORMAL
    return _NO_CHANGE if keeps_subnormals and rounds_to_nearest else _switched()


if sys.platform == "win32":
    #: `_MCW_DN | _MCW_RC`: the bits for subnormals and for rounding, which are 0 by default.
    _MODE_BITS = 0x03000300

    @contextmanager
    def _switched() -> Iterator[None]:
        control = ctypes.cdll.ucrtbase._controlfp
        saved = control(0, 0)
        try:
            control(0, _MODE_BITS)
            yield
        finally:
            control(saved, _MODE_BITS)

else:
    _LIBC = ctypes.CDLL(None)
    #: The C macro `FE_DFL_ENV`.
    _DEFAULT = _LIBC["_FE_DFL_ENV"] if sys.platform == "darwin" else ctypes.c_void_p(-1)

    @contextmanager
    def _switched() -> Iterator[None]:
        _LIBC.fegetenv(saved := (ctypes.c_int64 * 8)())  # room for any system's `fenv_t`
        try:
            _LIBC.fesetenv(_DEFAULT)
            yield
        finally:
            _LIBC.fesetenv(saved)

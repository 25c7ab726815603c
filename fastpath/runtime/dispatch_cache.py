"""The dispatch cache: from arguments like an earlier call's, straight to native code."""

from collections.abc import Callable, Sequence
from typing import Any

from fastpath.runtime.native import entry
from refimpl.loops.handlers import installed_debug_handler

_REMEMBERED_CALLS = 1024


class NativeDispatchCache:
    def __init__(self) -> None:
        self._functions: dict[bytes, Callable[..., Any]] = {}

    def find(self, arguments: Sequence[Any]) -> Callable[..., Any] | None:
        if self._functions and installed_debug_handler() is None:
            return self._functions.get(self._describe(*arguments))
        return None

    def add(self, arguments: Sequence[Any], function: Callable[..., Any] | None) -> None:
        """A description names dtypes by their addresses, so `function` must keep them alive."""
        self._describe = entry("describe")
        if len(self._functions) >= _REMEMBERED_CALLS:
            self._functions.clear()
        if function and (description := self._describe(*arguments)):
            self._functions[description] = function

"""The debug printer: what to show of which launches, and the scope that switches it on."""

from __future__ import annotations

import enum
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from refimpl.debugging.names import printable, sources_of
from refimpl.debugging.statistics import count_nans, describe
from refimpl.debugging.stepping import Argument, LaunchView, Watcher
from refimpl.debugging.storage import CallWriter
from refimpl.errors import InputError, TruefoldError
from refimpl.ir.types import Array, Sizes
from refimpl.loops.handlers import NullHandler, V

DEFAULT_FOLDER = "truefold-debug"


class NaNError(TruefoldError, FloatingPointError):
    """A launch gave a NaN while the debug printer was told to stop at one."""


class IntermediateValueDebuggingLevel(enum.IntEnum):
    OFF = 0
    SAVE_ONLY = 1
    PRINT_ONLY = 2
    PRINT_KERNEL_NAMES_ONLY = 3


_Level: TypeAlias = IntermediateValueDebuggingLevel
_WORDS = dict(zip(("off", "save", "print", "names"), _Level, strict=True))
_LEVELS = _WORDS | {str(level.value): level for level in _Level}
#: Listed among the levels, this is `stop_at_nan`, which the environment can then ask for too.
_NAN = "nan"
_MAX_NAMES = 8


class DebugPrinterManager(Watcher):
    """Prints or saves the arguments of the launches whose names match `kernels`.

    `level` is "off", "save", "print" or "names", or 0 to 3, or several as in "save,print".
    `kernels` is a comma-separated list of whole names, in any case, with * and ? as wildcards.
    """

    def __init__(
        self,
        level: str | int = "print",
        kernels: str = "",
        *,
        folder: str | os.PathLike[str] = DEFAULT_FOLDER,
        stop_at_nan: bool = False,
    ) -> None:
        if not isinstance(kernels, str):
            raise InputError(f"kernels must be a string of names and commas, not {kernels!r}")
        if not isinstance(folder, str | os.PathLike):
            raise InputError(f"folder must be a path, not {folder!r}")
        words = [word.lower() for word in _split(str(level))]
        self._levels = {_level(word) for word in words if word != _NAN} - {_Level.OFF}
        self._stop_at_nan = stop_at_nan or _NAN in words
        self._folder = Path(folder).absolute()
        self._patterns = list(map(_pattern, _split(kernels)))
        self._enters_loops = _Level.SAVE_ONLY not in self._levels  # to match an export's launches
        #: The names of the launches so far, until `kernels` matches one.
        self._passed_over: dict[str, None] | None = {}

    @property
    def is_active(self) -> bool:
        return bool(self._levels or self._stop_at_nan)

    def _selects(self, launch: LaunchView) -> bool:
        if not self._patterns or any(pattern.fullmatch(launch.name) for pattern in self._patterns):
            self._passed_over = None
            return True
        if (passed_over := self._passed_over) is not None:
            passed_over[launch.name] = None
        return False

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """A filter that matches nothing would otherwise look like a run with no NaN."""
        with V.set_debug_handler(self):
            yield
        if names := list(self._passed_over or ()):
            shown = ", ".join(map(printable, names[:_MAX_NAMES]))
            shown += ", ..." if len(names) > _MAX_NAMES else ""
            print(f"truefold: the filter matched no launch's whole name: {shown}", file=sys.stderr)

    @contextmanager
    def watching(self, arrays: Sequence[Array], sizes: Sizes) -> Iterator[Watcher]:
        names = (value.name for value in V.interpreter.graph.inputs)
        inputs = list(zip(names, arrays, strict=True))
        named = {symbol.name: size for symbol, size in sizes.items()}
        if _Level.PRINT_ONLY in self._levels:
            _print_arguments("model_inputs", inputs)
            for name, size in named.items():
                _print_block(f"model_inputs - {name}", [f"Value:  {size}"])
        is_saved = _Level.SAVE_ONLY in self._levels
        with (
            closing(CallWriter(self._folder, inputs, named))
            if is_saved
            else nullcontext() as writer
        ):
            yield _CallPrinter(self, writer)


class _CallPrinter(Watcher):
    """The printer of one call, so that threads may share a manager."""

    def __init__(self, manager: DebugPrinterManager, writer: CallWriter | None) -> None:
        self._manager, self._writer = manager, writer

    def before_launch(self, launch: LaunchView) -> None:
        if self._manager._selects(launch):
            self._print("before_launch", launch, launch.inputs)
            if self._writer:
                self._writer.save_inputs(launch)

    def after_launch(self, launch: LaunchView) -> None:
        if self._manager._selects(launch):
            self._print("after_launch", launch, launch.outputs)
            if self._writer:
                self._writer.save_outputs(launch)
            if self._manager._stop_at_nan:
                _require_no_nan(launch)

    def _print(self, phase: str, launch: LaunchView, arguments: Iterable[Argument]) -> None:
        if _Level.PRINT_KERNEL_NAMES_ONLY in self._manager._levels:
            print(f"[ {phase}: {printable(launch.name)} ]", flush=True)  # even if it then crashes
        if _Level.PRINT_ONLY in self._manager._levels:
            _print_arguments(f"{phase} - {launch.name}", arguments)


def debug(
    level: str | int = "print",
    kernels: str = "",
    *,
    folder: str | os.PathLike[str] = DEFAULT_FOLDER,
    stop_at_nan: bool = False,
) -> AbstractContextManager[Any]:
    """A scope in which a `DebugPrinterManager` watches the calls of this thread or task."""
    return DebugPrinterManager(level, kernels, folder=folder, stop_at_nan=stop_at_nan)._scope()


def active_watcher() -> Watcher | None:
    """The watcher of a call that starts now: the innermost scope's, or else the environment's."""
    watcher = V.debug
    if isinstance(watcher, NullHandler):
        if "TRUEFOLD_DEBUG" not in os.environ:
            return None
        watcher = _from_environment()
    return watcher if watcher.is_active else None


def _from_environment() -> DebugPrinterManager:
    level = os.environ.get("TRUEFOLD_DEBUG", "")
    kernels = os.environ.get("TRUEFOLD_DEBUG_KERNELS", "")
    folder = os.environ.get("TRUEFOLD_DEBUG_FOLDER") or DEFAULT_FOLDER
    try:
        return DebugPrinterManager(level, kernels, folder=folder)
    except InputError as error:
        raise InputError(f"TRUEFOLD_DEBUG: {error}") from None


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _level(word: str) -> _Level:
    if word not in _LEVELS:
        raise InputError(f"{word!r} is not a debug level ({', '.join(_WORDS)} and 0 to 3 are)")
    return _LEVELS[word]


def _pattern(text: str) -> re.Pattern[str]:
    """Only * and ? are special. ONNX names hold brackets, which `fnmatch` would take for sets."""
    wildcards = {"*": ".*", "?": "."}
    return re.compile(
        "".join(wildcards.get(character, re.escape(character)) for character in text), re.I | re.S
    )


def _print_arguments(heading: str, arguments: Iterable[Argument]) -> None:
    for name, array in arguments:
        with np.errstate(all="ignore"):
            _print_block(f"{heading} - {name}", describe(array))


def _print_block(heading: str, lines: Sequence[str]) -> None:
    """In one write, so that the blocks of two threads do not mix."""
    print("\n".join([f"truefold: {printable(heading)}", *lines, ""]), end="", flush=True)


def _require_no_nan(launch: LaunchView) -> None:
    if outputs := _holding_nans(launch.outputs):
        message = f"launch {launch.number}, {launch.name}, gave NaN in {outputs}"
        inputs, sources = _holding_nans(launch.inputs), ", ".join(sources_of(launch.nodes))
        message += f"; it read NaN in {inputs}" if inputs else "; its inputs hold none"
        raise NaNError(printable(message + (f"; at {sources}" if sources else "")))


def _holding_nans(arguments: Iterable[Argument]) -> str:
    counts = ((name, count_nans(array), array.size) for name, array in arguments)
    return ", ".join(f"{name} ({nans:,} of {size:,})" for name, nans, size in counts if nans)

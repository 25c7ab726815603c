"""The line on a terminal that tells how far a slow compile has got."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from refimpl.interpreter.backend import Progress

#: A compile that ends sooner shows nothing.
_QUIET_SECONDS = 1.0


@contextmanager
def shown_if_slow(progress: Progress = iter) -> Iterator[Progress]:
    """`progress`, if the caller has its own. The default becomes a line on the terminal."""
    if progress is not iter or not _is_terminal():
        yield progress
        return
    line = _Line(time.monotonic() + _QUIET_SECONDS)
    # One pass or one kernel may take long, and nothing else would draw the line meanwhile.
    timer = threading.Timer(_QUIET_SECONDS, line.draw)
    timer.start()
    try:
        yield line.count
    finally:
        timer.cancel()
        line.close()


def _is_terminal() -> bool:
    with suppress(AttributeError, ValueError):  # there may be no stderr, or a closed one
        return sys.stderr.isatty()
    return False


class _Line:
    def __init__(self, due: float) -> None:
        self._due, self._text = due, "compiling"
        self._is_drawn = self._is_closed = False
        self._lock = threading.Lock()

    def count(self, kernels: Sequence[Any]) -> Iterator[Any]:
        for number, kernel in enumerate(kernels, 1):
            self._say(f"compiling kernel {number}/{len(kernels)}")
            yield kernel
        self._say("linking")

    def _say(self, text: str) -> None:
        self._text = text
        if time.monotonic() >= self._due:
            self.draw()

    def draw(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_drawn = True
                _overwrite(f"truefold: {self._text}...")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._is_drawn:
                _overwrite("")


def _overwrite(text: str) -> None:
    print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

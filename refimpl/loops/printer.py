"""The handler that prints a kernel, one call to a line."""

from collections.abc import Callable
from typing import Any

from refimpl.ir.dims import Dim
from refimpl.ir.types import name_of
from refimpl.loops.indices import Indirect
from refimpl.loops.kernel import Kernel
from refimpl.loops.protocol import DefaultHandler
from refimpl.loops.text import format_call, format_loops


class KernelFormatterHandler(DefaultHandler):
    """Writes each call as `tmpN = ops.name(...)`, repeats and all."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def default(self, name: str, *arguments: Any) -> Dim:
        result = Indirect(len(self._lines)).expr  # prints as tmpN, and works in an index too
        target = "" if name == "store" else f"{result} = "
        self._lines.append(target + format_call(name, arguments))
        return result

    def masked(self, mask: Any, body: Callable[[], Any], other: Any) -> Dim:
        return self.default("masked", mask, body(), other)

    def getvalue(self, result: Any = None) -> str:
        """The lines so far, and one that returns `result` if there is one."""
        return "\n".join(self._lines if result is None else [*self._lines, f"return {result}"])


def format_kernel(kernel: Kernel, name: str = "kernel") -> str:
    formatter = KernelFormatterHandler()
    kernel.replay(formatter)
    buffers = ", ".join(f"{buffer}: {name_of(buffer.dtype)}" for buffer in kernel.buffers)
    if description := kernel._describe():
        return "\n    ".join([f"{name}({buffers}):", *description.splitlines()])
    header = f"{name}({buffers}) over {format_loops(kernel.variables)}:"
    return "\n    ".join([header, *formatter.getvalue().splitlines()])

"""The handler that prints a kernel, one call to a line."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refimpl.ir.types import name_of
from refimpl.loops.indices import Indirect, Variable
from refimpl.loops.kernel import Kernel


class KernelFormatterHandler:
    """Writes each call as `tmpN = ops.name(...)`."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            result = Indirect(len(self.lines)).expr  # prints as tmpN, and works in an index too
            text = ", ".join(_format(argument) for argument in arguments if argument is not None)
            self.lines.append(f"{'' if name == 'store' else f'{result} = '}ops.{name}({text})")
            return result

        return call


def format_kernel(kernel: Kernel, name: str = "kernel") -> str:
    formatter = KernelFormatterHandler()
    kernel.replay(formatter)
    buffers = ", ".join(f"{buffer}: {name_of(buffer.dtype)}" for buffer in kernel.buffers)
    header = f"{name}({buffers}) over {_loops(kernel.variables)}:"
    return "\n    ".join([header, *formatter.lines])


def _loops(variables: Sequence[Variable]) -> str:
    return f"[{', '.join(f'{variable} < {variable.extent}' for variable in variables)}]"


def _format(argument: Any) -> str:
    match argument:
        case np.dtype():
            return name_of(argument)
        case tuple():
            return _loops(argument)
        case str():
            return repr(argument)
    return str(argument)

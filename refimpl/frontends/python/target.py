"""What `jit` needs of whatever runs its graphs. This one is the interpreter."""

from collections.abc import Callable, Sequence
from typing import Any

from refimpl.interpreter.executor import Interpreter
from refimpl.ir.graph import Graph
from refimpl.ir.types import Array

Run = Callable[..., Any]


class DispatchCache:
    """From inputs like those of an earlier call, straight to what runs them. This one is empty."""

    def find(self, inputs: Sequence[Any]) -> Run | None:
        return None

    def remember(self, inputs: Sequence[Any], program: Run, taken: Sequence[Any]) -> None:
        """Arrays and floats with the types and shapes of `inputs` suit `program`.

        It is called with `taken`, which are some of them.
        """


class Target:
    #: In a loop that stays in Python, a stretch is compiled only if NumPy would take about this
    #: many nanoseconds over it. A call of compiled code costs some of that, and a compile far more.
    least_work = 0

    def compile(self, graph: Graph) -> Run:
        return Interpreter(graph)

    def dispatch_cache(self) -> DispatchCache:
        return DispatchCache()

    def outline(self, name: str, value: Any) -> Array | None:
        """For an array on a device, one with its dtype, shape and strides, which is never read."""
        return None

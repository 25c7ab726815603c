"""A program that proves itself before it answers."""

import warnings
from collections.abc import Callable
from typing import Any

from refimpl.interpreter.executor import merge_named
from refimpl.ir.graph import Graph
from refimpl.locks import fork_safe_lock
from refimpl.oracle.checking import call_of, examine
from refimpl.oracle.report import CheckError, Report


class CheckedOnFirstCall:
    """It is called as `program` is, and has its attributes. A call that fails the check raises."""

    def __init__(self, graph: Graph, program: Callable[..., Any], by_kernel: bool) -> None:
        self._by_kernel = by_kernel
        self._graph, self._program, self._turn = graph, program, fork_safe_lock()
        #: What the last check found. Calls are checked until one passes.
        self.report: Report | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_program"), name)

    def __repr__(self) -> str:
        return repr(self._program)

    def __call__(self, /, *arrays: Any, inputs: Any = None, **named: Any) -> Any:
        with self._turn:
            if not self.report:
                call = call_of(self._graph, arrays, merge_named(inputs, named))
                self.report = examine(self._graph, self._program, call, by_kernel=self._by_kernel)
                if self.report.failed:
                    raise CheckError(self.report)
                if not self.report:
                    message = f"the next call is checked too, since this one is {self.report}"
                    warnings.warn(message, stacklevel=2)
        return self._program(*arrays, inputs=inputs, **named)

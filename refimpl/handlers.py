"""Handlers: one kernel, many meanings. Write a class, and replay a kernel through it."""

from refimpl.interpreter.executor import require_graph
from refimpl.ir.graph import Graph
from refimpl.loops.counting import OpCounterCSE
from refimpl.loops.cse import SimpleCSEHandler
from refimpl.loops.custom import loops_over
from refimpl.loops.dtypes import DtypePropagationOpsHandler
from refimpl.loops.handlers import NullHandler, OpsValue, V, Virtualized, ops
from refimpl.loops.instructions import Buffer
from refimpl.loops.kernel import Kernel
from refimpl.loops.lowering import Launch, unfused_groups
from refimpl.loops.printer import KernelFormatterHandler
from refimpl.loops.protocol import DefaultHandler, WrapperHandler
from refimpl.loops.ranges import ValueRange, ValueRangeAnalysis
from refimpl.loops.steps import Steps
from refimpl.loops.text import MockHandler
from refimpl.passes.custom_kernels import choose_kernels
from refimpl.passes.decomposition import decompose

__all__ = [
    "Buffer",
    "DefaultHandler",
    "DtypePropagationOpsHandler",
    "Kernel",
    "KernelFormatterHandler",
    "MockHandler",
    "NullHandler",
    "OpCounterCSE",
    "OpsValue",
    "SimpleCSEHandler",
    "V",
    "ValueRange",
    "ValueRangeAnalysis",
    "Virtualized",
    "WrapperHandler",
    "kernels_of",
    "loops_over",
    "ops",
]


def kernels_of(graph: Graph) -> list[Kernel]:
    """The kernels of `graph` in order, unfused. A compiled program's `kernels` are fused."""
    primitives = choose_kernels(decompose(require_graph(graph)), "fastpath")
    steps = Steps(primitives, unfused_groups).steps
    return [step.kernel for step in steps if isinstance(step, Launch)]

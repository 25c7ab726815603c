"""The hook through which every executor shows its launches, one at a time, to a `Watcher`.

A launch is a kernel of a compiled program, or a node of an interpreted graph. Branches and loops
are not launches: those that run inside them are.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from refimpl.debugging.names import kernel_name
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Control
from refimpl.ir.types import Array, Sizes, read_only_view
from refimpl.locks import cached_property
from refimpl.loops.kernel import Kernel
from refimpl.ops.sources import Constant

#: An argument's name, which need not be unique, and its elements in the shape that the graph gives.
Argument = tuple[str, Array]


@dataclass(frozen=True)
class LaunchView:
    """One launch. Its arrays are read-only and their memory is reused, so copy what you keep."""

    #: How many launches of this call came before it.
    number: int
    nodes: tuple[Node, ...]
    #: None on the interpreter.
    kernel: Kernel | None
    inputs: tuple[Argument, ...]
    #: Empty before the launch, when their memory still holds other values.
    outputs: tuple[Argument, ...] = ()
    seconds: float = 0.0
    #: The graph's values that the inputs and the outputs hold. A loop's own copies have none.
    reads: tuple[Value, ...] = ()
    writes: tuple[Value, ...] = ()
    #: The sizes of the call, and those that data has given so far.
    sizes: Sizes = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        return kernel_name(self.nodes)


class Watcher:
    """A handler for `V.debug`. While it watches, `V.interpreter` is the executor that runs."""

    #: Whether a loop that is one kernel is to run as a loop of launches, so that each step is seen.
    _enters_loops = True

    @property
    def is_active(self) -> bool:
        """If not, calls run at full speed."""
        return True

    @contextmanager
    def watching(self, arrays: Sequence[Array], sizes: Sizes) -> Iterator[Watcher]:
        """Surround one call, with these inputs and sizes, and give the watcher of its launches."""
        yield self

    def before_launch(self, launch: LaunchView) -> None:
        pass

    def after_launch(self, launch: LaunchView) -> None:
        pass


class Stepper:
    """What an executor makes each launch of one call through."""

    def __init__(self, graph: Graph, watcher: Watcher) -> None:
        self._watcher, self._count = watcher, 0
        self._names = _names_in(graph, {value: value.name for value in graph.inputs})

    def launch(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[tuple[Value, Array]],
        compute: Callable[[], list[Array]],
        sizes: Sizes,
        kernel: Kernel | None = None,
        reads: Sequence[Value] = (),
        writes: Sequence[Value] = (),
    ) -> list[Array]:
        """Call `compute`, which gives the outputs, between the watcher's two looks."""
        originals = reads or [value for value, _ in inputs]
        shown = tuple(
            (self.name_of(value, original) or f"in{position}", read_only_view(array))
            for position, ((value, array), original) in enumerate(
                zip(inputs, originals, strict=True)
            )
        )
        view = LaunchView(
            self._count,
            tuple(nodes),
            kernel,
            shown,
            reads=tuple(reads),
            writes=tuple(writes),
            sizes=dict(sizes),
        )
        self._count += 1
        self._watcher.before_launch(view)
        started = time.perf_counter()
        outputs = compute()
        seconds = time.perf_counter() - started
        shown = tuple(
            (f"out{position}", read_only_view(array)) for position, array in enumerate(outputs)
        )
        self._watcher.after_launch(dataclasses.replace(view, outputs=shown, seconds=seconds))
        return outputs

    def name_of(self, buffer: Value, original: Value) -> str:
        """The name of an input or of a weight. In a region, `buffer` stands in for `original`."""
        return self._names.get(buffer) or self._names.get(original, "")


def _names_in(graph: Graph, names: dict[Value, str]) -> dict[Value, str]:
    """`names`, with those of the graph's weights, and of the regions' inputs that hold either."""
    for node in graph.nodes:
        # The bytes of a narrow input are a node's result, which has the input's name.
        names |= {value: value.name for value in node.outputs if value.name}
        if isinstance(node.op, Constant):
            names[node.outputs[0]] = node.op.label
        elif isinstance(node.op, Control):
            count = node.op.unchanging_operands(len(node.inputs))
            for region in node.regions.values():
                pairs = zip(reversed(region.inputs), reversed(node.inputs), strict=False)
                for inner, outer in islice(pairs, count):
                    name = names.get(outer, "")
                    # A region that several nodes share may be given another value by each.
                    names[inner] = name if names.get(inner, name) == name else ""
                _names_in(region, names)
    return names

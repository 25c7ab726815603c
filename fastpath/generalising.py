"""Which sizes a `jit` compiles in, and which it leaves as symbols.

A program with symbols is only an attempt to save compiles. Whenever it cannot be traced, or one of
its checks fails for a call (as when a size of 1 should broadcast), the call gets a program of its
own sizes.
"""

from collections.abc import Callable, Iterator, Mapping

from refimpl.errors import InputError
from refimpl.frontends.numpy.recording import NeedsValueError
from refimpl.interpreter.executor import Executor
from refimpl.ir.dims import Symbol
from refimpl.ir.graph import Graph
from refimpl.ir.op import Check
from refimpl.ir.types import Shape

#: The shape of each input, by name.
Shapes = Mapping[str, tuple[int, ...]]
Axis = tuple[str, int]
#: Traces the call with these shapes, whose symbols have these values.
Trace = Callable[[Mapping[str, Shape], Mapping[Symbol, int]], Graph]


class Family:
    """The programs for calls that differ only in sizes."""

    def __init__(self, first: Shapes, compile: Callable[[Graph], Executor]) -> None:
        self._compile = compile
        self._first = dict(_sizes(first))
        self._changed: set[Axis] = set()
        #: The axes whose sizes the function uses as Python integers.
        self._needed: set[Axis] = set()
        self._programs: dict[tuple[Shape, ...], list[Executor]] = {}

    def program(self, shapes: Shapes, trace: Trace) -> Executor:
        if exact := self._programs.get(tuple(shapes.values())):
            return exact[0]
        self._changed |= {axis for axis, size in _sizes(shapes) if size != self._first[axis]}
        while symbols := self._symbols(shapes):
            try:
                return self._with_symbols(shapes, symbols, trace)
            except NeedsValueError as error:
                needed = {axis for axis, symbol in symbols.items() if symbol in error.unknowns}
                if not needed:
                    break
                self._needed |= needed
            except Exception:  # if it is no fault of the symbols, it is raised again below
                break
        program = self._compile(trace(shapes, {}))
        self._programs[tuple(shapes.values())] = [program]
        return program

    def _symbols(self, shapes: Shapes) -> dict[Axis, Symbol]:
        """Equal sizes share a symbol. Sizes 0 and 1 have rules of their own, so they get none."""
        by_size: dict[int, Symbol] = {}
        return {
            axis: by_size.setdefault(size, Symbol(f"n{len(by_size)}"))
            for axis, size in _sizes(shapes)
            if size > 1 and axis in self._changed and axis not in self._needed
        }

    def _with_symbols(
        self, shapes: Shapes, symbols: Mapping[Axis, Symbol], trace: Trace
    ) -> Executor:
        sizes = {symbol: shapes[name][at] for (name, at), symbol in symbols.items()}
        general = {
            name: tuple(
                symbols[name, at].expr if (name, at) in symbols else size
                for at, size in enumerate(shape)
            )
            for name, shape in shapes.items()
        }
        programs = self._programs.setdefault(tuple(general.values()), [])
        if found := next((it for it in programs if _accepts(it.graph, sizes)), None):
            return found
        if not _accepts(graph := trace(general, sizes), sizes):
            raise InputError("these sizes need a program of their own")
        programs.append(self._compile(graph))
        return programs[-1]


def _accepts(graph: Graph, sizes: Mapping[Symbol, int]) -> bool:
    checks = (node.op for node in graph.walk() if isinstance(node.op, Check))
    return all(check.with_sizes(sizes).verdict() is not False for check in checks)


def _sizes(shapes: Shapes) -> Iterator[tuple[Axis, int]]:
    return (((name, at), size) for name, shape in shapes.items() for at, size in enumerate(shape))

"""The range of each size that an exported program is right for, as checks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import product
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from refimpl.frontends.torch.decisions import Axes, SizeFlow
from refimpl.frontends.torch.reader import user_frames
from refimpl.frontends.torch.sizes import Symbols
from refimpl.frontends.torch.sources import Function, SourceFile
from refimpl.ir.builder import Builder
from refimpl.ir.op import Check

Shapes = set[tuple[Any, ...]]


def check_ranges(builder: Builder, symbols: Symbols, program: ExportedProgram) -> None:
    builder.source, message = "", "a size is outside the range that was exported"
    for symbol, size in symbols.items():
        bounds = program.range_constraints.get(symbol)
        # PyTorch gives the bound 2 to sizes that the user left free. See `check_small_sizes`.
        if bounds is not None and bounds.lower > 2:
            builder.emit_many(Check(int(bounds.lower), "<=", size, message))
        if bounds is not None and bounds.upper.is_Integer:
            builder.emit_many(Check(size, "<=", int(bounds.upper), message))


def check_small_sizes(builder: Builder, symbols: Symbols, program: ExportedProgram) -> None:
    """PyTorch traces every size as at least 2. Refuse 0 and 1 where that may have mattered."""
    builder.source, doubts = "", dict(_doubts(program))
    advice = "Export for 0 and 1 separately, or pass trust_small_sizes=True to from_torch"
    for symbol, size in symbols.items():
        if symbol in doubts:
            problem = f"the program was exported for sizes of 2 or more, and {doubts[symbol]}"
            builder.emit_many(Check(2, "<=", size, f"{problem}. {advice}"))


def _doubts(program: ExportedProgram) -> Iterator[tuple[Any, str]]:
    """Each symbol for which 0 or 1 might have given another program, and why."""
    inputs = _shapes(program.graph.find_nodes(op="placeholder"))
    if not _symbols(inputs):
        return
    submodules = {entry.fqn.rpartition(".")[2] for entry in program.module_call_graph}
    read = cache(SourceFile)
    seen: dict[tuple[SourceFile, Function], Shapes] = defaultdict(set)
    for (path, line, text), nodes in _nodes_by_line(program).items():
        if functions := read(path).around(line, text):
            seen[read(path), functions[-1]] |= inputs | _shapes(nodes)
        else:
            yield from product(_symbols(inputs), [f"its source in {path} cannot be read"])
    traced = {file for file, _ in seen}
    for (file, function), shapes in list(seen.items()):
        for line in file.unknown_calls(function, submodules):
            yield from product(_symbols(shapes), [f"{file.name}:{line} calls unknown code"])
        for helper in _reachable(file, function, read):
            seen[helper] |= shapes
    flow = SizeFlow([it for _, it in seen], {it for file, it in seen if file in traced})
    for (file, function), shapes in seen.items():
        for line, axes in flow.decisions(function):
            yield from product(_symbols(shapes, axes), [f"{file.name}:{line} decides by a size"])


def _nodes_by_line(program: ExportedProgram) -> dict[tuple[str, int, str], list[Node]]:
    under = defaultdict(list)
    for part in (it for it in program.graph_module.modules() if isinstance(it, GraphModule)):
        for node in part.graph.nodes:
            for frame in user_frames(node):
                under[frame].append(node)
    return under


def _reachable(
    file: SourceFile, function: Function, read: Callable[[str], SourceFile]
) -> set[tuple[SourceFile, Function]]:
    found, pending = set(), [(file, function)]
    while pending:
        file, function = pending.pop()
        if (file, function) not in found:
            found.add((file, function))
            pending += product([file], file.helpers(function))
            for path, name in file.imports(function):
                pending += product([read(path)], read(path).named(name))
    return found


def _shapes(nodes: Iterable[Node]) -> Shapes:
    """Those of the tensors that the nodes read or make, with a SymPy expression for each size."""
    near = {other for node in nodes for other in (node, *node.all_input_nodes)}
    return {
        tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in example.shape)
        for example in tree_leaves([node.meta.get("val") for node in near])
        if isinstance(example, torch.Tensor)
    }


def _symbols(shapes: Shapes, axes: Axes | None = None) -> set[Any]:
    """The symbols in some axes of these shapes."""
    is_all = axes is None or not all(isinstance(axis, int) for axis in axes)
    return {
        symbol
        for shape in shapes
        for axis, size in enumerate(shape)
        if is_all or {axis, axis - len(shape)} & (axes or set())
        for symbol in getattr(size, "free_symbols", ())
    }

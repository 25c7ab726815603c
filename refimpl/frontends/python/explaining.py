"""What `fastpath.explain` reports."""

from collections.abc import Mapping

from refimpl.ir.graph import Graph

#: By path: the name of each thing that a trace depends on, and what it is.
Facts = Mapping[str, tuple[str, str]]

_MAX_LINES, _MAX_CHANGES = 1000, 4


class Explanation(str):
    """Text to print. Each of its three lists is an attribute too."""

    compiled: tuple[str, ...]
    in_python: tuple[str, ...]
    recompiles: tuple[str, ...]

    def __repr__(self) -> str:
        return str(self)


class Journal:
    def __init__(self) -> None:
        self._compiled: list[str] = []
        self._in_python: dict[str, None] = {}
        self._recompiles: list[str] = []

    def compiled(self, where: str, graph: Graph) -> None:
        inputs = ", ".join(f"{value.name}: {value.type}" for value in graph.inputs[:8])
        more = ", ..." * (len(graph.inputs) > 8)
        self._compiled.append(f"{where}: {len(graph.nodes)} nodes, for ({inputs}{more})")
        del self._compiled[:-_MAX_LINES]

    def in_python(self, cause: str) -> None:
        if cause and len(self._in_python) < _MAX_LINES:
            self._in_python[cause] = None

    def recompiled(self, where: str, before: Facts, now: Facts) -> None:
        changes = [
            f"{name} was {before[path][1]}, and is {text}"
            for path, (name, text) in now.items()
            if path in before and before[path][1] != text
        ]
        other = "a comparison of sizes, the precision, or which objects are the same, has changed"
        self._recompiles.append(f"{where}: {'; '.join(changes[:_MAX_CHANGES]) or other}")
        del self._recompiles[:-_MAX_LINES]

    def explanation(self, name: str) -> Explanation:
        sections = {
            "Compiled": tuple(self._compiled),
            "Stays in Python": tuple(self._in_python),
            "Compiled again": tuple(self._recompiles),
        }
        lines = [
            line
            for title, items in sections.items()
            if items
            for line in (f"{title}:", *(f"  {item}" for item in items))
        ]
        result = Explanation("\n".join(lines) or f"{name} has compiled nothing yet.")
        result.compiled, result.in_python, result.recompiles = sections.values()
        return result

"""Names for kernels that say what they compute and where it was written: `matmul+add@net.py:7`."""

from collections import defaultdict
from collections.abc import Sequence

from refimpl.ir.graph import Node
from refimpl.ir.op import Pattern
from refimpl.loops.lowering import Launch

_MAX_WORDS = 4


def launch_name(launch: Launch) -> str:
    """The name by which the debug printer, its filter and the listings know `launch`."""
    return kernel_name(launch.nodes)


def kernel_name(nodes: Sequence[Node]) -> str:
    """The ops of `nodes`, the most telling one first, and then the source of that one."""
    by_word: dict[str, list[Node]] = defaultdict(list)
    for node in _computing(nodes):
        by_word[node.origin or node.op.title].append(node)
    lead = max(by_word, key=lambda word: _prominence(by_word[word]))
    words = list(dict.fromkeys([lead, *by_word]))
    shown = words if len(words) <= _MAX_WORDS else [*words[: _MAX_WORDS - 1], "more"]
    source = by_word[lead][0].source
    return "+".join(shown) + (f"@{source}" if source else "")


def sources_of(nodes: Sequence[Node]) -> list[str]:
    """The user's lines, or the ONNX nodes, that `nodes` came from."""
    return list(dict.fromkeys(node.source for node in _computing(nodes) if node.source))


def printable(name: str) -> str:
    """A user's name, escaped if it could break a line or command a terminal."""
    return name if name.isprintable() else ascii(name)


def _computing(nodes: Sequence[Node]) -> Sequence[Node]:
    """Views and constants say little, and one that is shared would lead to another layer."""
    return [node for node in nodes if node.op.pattern is not Pattern.VIEW] or nodes


def _prominence(nodes: Sequence[Node]) -> tuple[bool, int, bool]:
    """A product leads, then the composite of most ops, then whatever is more than pointwise."""
    patterns = {node.op.pattern for node in nodes}
    ops = {node.op.name for node in nodes}
    return Pattern.CONTRACTION in patterns, len(ops), patterns != {Pattern.POINTWISE}

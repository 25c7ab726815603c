"""Ways to lay an array out in memory that suit any shape, and so survive shrinking."""

from collections.abc import Sequence

import numpy as np

from refimpl.ir.graph import Graph
from refimpl.ir.types import Array

#: Besides these there is "contiguous". No layout, the empty name, is a plain copy in C order.
LAYOUTS = ("shifted", "padded", "spaced", "transposed", "reversed", "broadcast")


def laid_out(array: np.ndarray, layout: str) -> np.ndarray:
    """The same elements, as a view of a larger array. Gaps hold 3, and beyond the ends lie NaNs."""

    def blank(*shape: int) -> np.ndarray:
        gaps, margin = np.full(shape, 3).astype(array.dtype), 4096 * (1 + array.nbytes // 4096)
        memory = np.full(gaps.nbytes + 2 * margin, 0xFF, np.uint8)
        whole = memory[margin:-margin].view(array.dtype).reshape(shape)
        whole[...] = gaps
        return whole

    if layout in ("contiguous", "broadcast"):
        view = blank(*array.shape)
    elif layout == "shifted":  # not aligned for a vector
        view = blank(array.size + 1)[1:].reshape(array.shape)
    elif layout == "transposed":
        view = blank(*array.shape[::-1]).T
    else:
        step = {"padded": 1, "spaced": 2, "reversed": -1}[layout]
        whole = blank(*(abs(step) * size + 2 for size in array.shape))
        inner = slice(-2, 0, step) if step < 0 else slice(1, -1, step)
        view = whole[(inner,) * array.ndim] if array.ndim else whole
    for axis in range(array.ndim if layout == "broadcast" else 0):
        first = (slice(None),) * axis + (slice(1),)
        if np.broadcast_to(array[first], array.shape).tobytes() == array.tobytes():
            view = np.broadcast_to(laid_out(array[first], "contiguous"), array.shape)
            view.flags.writeable = True
            return view
    view[...] = array
    return view


def layouts_of(graph: Graph, layout: str) -> list[str]:
    """The layout of each parameter. One that is written to cannot be a broadcast."""
    written = "contiguous" if layout == "broadcast" else layout
    return [written if value in graph.updates else layout for value in graph.parameters]


def arguments_in(layout: str, graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """Copies of the arguments of `graph`."""
    pairs = zip(map(np.asarray, arrays), layouts_of(graph, layout), strict=True)
    return [laid_out(array, own) if own else array.copy() for array, own in pairs]

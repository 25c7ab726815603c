"""The part of a diagram that is small enough to read, and for Graphviz to lay out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice

from refimpl.errors import InputError
from refimpl.pictures.diagram import Arrow, Diagram, Kind, Shape

#: A diagram with more shapes than this gets a window, even if none is asked for.
MAX_WHOLE = 80
#: The most shapes in a window, if its radius is not given, and if it is.
MAX_NEAR, MAX_SHAPES = 40, 300
DEFAULT_RADIUS = 3


def window(diagram: Diagram, around: str | None, radius: int | None) -> Diagram:
    """The shapes within `radius` arrows of those named `around`, or else of the inputs."""
    total = len(diagram.shapes)
    if around is None and radius is None and total <= MAX_WHOLE:
        return diagram
    centres = _starts(diagram) if around is None else _named(diagram, around)
    reach = radius if radius is not None else total if around is None else DEFAULT_RADIUS
    limit = MAX_NEAR if radius is None else MAX_SHAPES
    shown = set(islice(_nearest_first(diagram, centres, reach), limit))
    if len(shown) == total:
        return diagram
    stubs = list(_stubs(diagram, shown))
    ends = (end for arrow in stubs for end in (arrow.tail, arrow.head) if end not in shown)
    place = "the inputs" if around is None else around
    return Diagram(
        [*(shape for shape in diagram.shapes if shape in shown), *ends],
        [
            *(arrow for arrow in diagram.arrows if arrow.tail in shown and arrow.head in shown),
            *stubs,
        ],
        f"Showing {len(shown)} of {total} nodes, around {place}",
        set() if around is None else set(centres),
    )


def _starts(diagram: Diagram) -> list[Shape]:
    """The inputs, which come first. A graph with none starts at its first shape."""
    heads = {arrow.head for arrow in diagram.arrows}
    ports = (
        shape
        for shape in diagram.shapes
        if shape.kind in (Kind.PORT, Kind.STATE) and not shape.frames
    )
    return [port for port in ports if port not in heads] or diagram.shapes[:1]


def _named(diagram: Diagram, wanted: str) -> list[Shape]:
    """The best kind of match wins, so that `model.py:1` does not find `model.py:12` too."""
    tests: list[Callable[[str, str], bool]] = [str.__eq__, str.endswith, str.__contains__]
    for matches in tests:
        if found := [
            shape for shape in diagram.shapes if any(matches(n, wanted) for n in _names(shape))
        ]:
            return found
    raise InputError(f"no node has {wanted!r:.80} in its name, its source or its kernel's name")


def _names(shape: Shape) -> list[str]:
    return [shape.title, shape.source, *(title for frame in shape.frames for title in frame.titles)]


def _nearest_first(diagram: Diagram, centres: Sequence[Shape], radius: int) -> Iterator[Shape]:
    neighbours = defaultdict(list)
    for arrow in diagram.arrows:
        neighbours[arrow.tail].append(arrow.head)
        neighbours[arrow.head].append(arrow.tail)
    distances, queue = dict.fromkeys(centres, 0), list(centres)
    for shape in queue:
        yield shape
        for neighbour in neighbours[shape] if distances[shape] < radius else ():
            if neighbour not in distances:
                distances[neighbour] = distances[shape] + 1
                queue.append(neighbour)


def _stubs(diagram: Diagram, shown: Collection[Shape]) -> Iterator[Arrow]:
    """For each shape at the window's edge, one arrow for all that were cut on each side."""
    cut = [arrow for arrow in diagram.arrows if (arrow.tail in shown) != (arrow.head in shown)]
    for head, count in Counter(arrow.head for arrow in cut if arrow.head in shown).items():
        yield Arrow(Shape(Kind.HIDDEN, f"{count} more"), head)
    for tail, count in Counter(arrow.tail for arrow in cut if arrow.tail in shown).items():
        yield Arrow(tail, Shape(Kind.HIDDEN, f"{count} more"))

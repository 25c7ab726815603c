"""From a diagram to Graphviz's DOT language. All text passes through `_line`, and stays text."""

import html
from collections import defaultdict
from collections.abc import Iterator, Sequence

from refimpl.pictures.diagram import Arrow, Diagram, Frame, Kind, Shape

_INK, _GREY = "#1f2328", "#656d76"
#: The fill and the outline.
_COLOURS = {
    Kind.PORT: ("#dbeafe", "#5b8fd6"),
    Kind.STATE: ("#ede4fb", "#9470cf"),
    Kind.CONSTANT: ("#eceef0", "#a0a7af"),
    Kind.OP: ("#ffffff", "#80878f"),
    Kind.FOLDABLE: ("#fff6d6", "#d9b44a"),
    Kind.FOLDED: ("#ffd978", "#b8860b"),
    Kind.KERNEL: ("#e6f5e9", "#57a86b"),
    Kind.REGION: ("#fbf3f0", "#c9917f"),
    Kind.HIDDEN: ("#ffffff", "#ffffff"),
}
_MAX_CHARACTERS, _MAX_SOURCE_CHARACTERS, _MAX_NOTE_CHARACTERS = 64, 36, 110
_MAX_DETAILS, _MAX_TITLES = 5, 2
_HINT = "Choose what is shown with around= and radius=, or --around and --radius."


def to_dot(diagram: Diagram) -> str:
    return "\n".join([*_Writer(diagram).lines(), ""])


class _Writer:
    def __init__(self, diagram: Diagram) -> None:
        self.diagram = diagram
        #: Names in DOT are numbers, so none of the user's text is ever a name.
        self.names: dict[Shape | Frame, str] = {}
        #: What lies directly in each frame, and under None what lies in none.
        self.contents: dict[Frame | None, dict[Shape | Frame, None]] = defaultdict(dict)
        for shape in diagram.shapes:
            path: list[Shape | Frame] = [*shape.frames, shape]
            for parent, child in zip([None, *shape.frames], path, strict=True):
                prefix = "cluster" if isinstance(child, Frame) else "n"
                self.names.setdefault(child, f"{prefix}{len(self.names)}")
                self.contents[parent][child] = None

    def lines(self) -> Iterator[str]:
        yield "digraph truefold {"
        yield 'graph [fontname="Helvetica", compound=true, newrank=true, pad=0.2, nodesep=0.3,'
        yield f"  ranksep=0.3, labelloc=t, label=<{self.heading()}>]"
        yield 'node [fontname="Helvetica", shape=box, height=0.3, margin="0.14,0.06"]'
        yield f'edge [fontname="Helvetica", color="{_GREY}", arrowsize=0.6]'
        yield from self.inside(None)
        yield from map(self.arrow, self.diagram.arrows)
        yield "}"

    def inside(self, frame: Frame | None) -> Iterator[str]:
        for item in self.contents[frame]:
            if isinstance(item, Shape):
                style = _style(item.kind) + (", penwidth=3" if item in self.diagram.sought else "")
                yield f"{self.names[item]} [{style}, label=<{_label(item)}>]"
                continue
            titles = "<br/>".join(_line(it, 10, _INK) for it in _at_most(_MAX_TITLES, item.titles))
            yield f"subgraph {self.names[item]} {{"
            yield f"graph [{_style(item.kind)}, labeljust=l, label=<{titles}>]"
            yield from self.inside(item)
            yield "}"

    def arrow(self, arrow: Arrow) -> str:
        style = f"label=<{_line(f' {arrow.label} ', 10, _GREY)}>" if arrow.label else ""
        if arrow.region:
            # One arrow is seen. The others only keep the region's inputs below their op.
            is_first = arrow.head is next(iter(self.contents[arrow.region]))
            style = f"style={'dashed' if is_first else 'invis'}, minlen=2"
            style += f", lhead={self.names[arrow.region]}"
        return f"{self.names[arrow.tail]} -> {self.names[arrow.head]} [{style}]"

    def heading(self) -> str:
        """The legend, of the kinds that occur, and the note on what is left out."""
        kinds = {item.kind for item in self.names} - {Kind.HIDDEN}
        cells = "".join(
            f'<td bgcolor="{fill}" color="{outline}" border="1">{_line(kind.value, 9, _INK)}</td>'
            for kind, (fill, outline) in _COLOURS.items()
            if kind in kinds
        )
        legend = f'<table border="0" cellspacing="4" cellpadding="3"><tr>{cells}</tr></table>'
        rows = [legend] if cells else []
        if self.diagram.note:
            rows.append(_line(self.diagram.note, 12, _INK, _MAX_NOTE_CHARACTERS))
            rows.append(_line(_HINT, 9, _GREY, _MAX_NOTE_CHARACTERS))
        body = "".join(f"<tr><td>{row}</td></tr>" for row in [*rows, " "])
        return f'<table border="0" cellspacing="0">{body}</table>'


def _style(kind: Kind) -> str:
    fill, outline = _COLOURS[kind]
    is_data = kind in (Kind.PORT, Kind.STATE, Kind.CONSTANT, Kind.FOLDED)
    style = "filled" if is_data else "filled,rounded"
    return f'style="{style}", fillcolor="{fill}", color="{outline}"'


def _label(shape: Shape) -> str:
    title = _line(shape.title, 10, _GREY) if shape.kind is Kind.HIDDEN else _line(shape.title)
    lines = [title, *(_line(it, 9, _GREY) for it in _at_most(_MAX_DETAILS, shape.details))]
    if shape.source:
        lines.append(_line(_ending(shape.source), 8, _GREY))
    rows = "".join(f"<tr><td>{line}</td></tr>" for line in lines)
    return f'<table border="0" cellspacing="0" cellpadding="1">{rows}</table>'


def _at_most(count: int, lines: Sequence[str]) -> Sequence[str]:
    few = count - 1
    return lines if len(lines) <= count else [*lines[:few], f"and {len(lines) - few} more"]


def _ending(source: str) -> str:
    """The end of a path says the most. It is cut at a slash, if there is one."""
    if len(source) <= _MAX_SOURCE_CHARACTERS:
        return source
    ending = source[-_MAX_SOURCE_CHARACTERS:]
    return "…" + ending[max(ending.find("/"), 0) :]


def _line(text: str, size: int = 12, colour: str = _INK, limit: int = _MAX_CHARACTERS) -> str:
    """What cannot be printed is escaped as in Python, since XML cannot hold most of it."""
    text = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"
    # Graphviz reads \N and the like even in HTML labels, and refuses an empty element.
    escaped = html.escape(text).replace("\\", "\\\\") or " "
    return f'<font point-size="{size}" color="{colour}">{escaped}</font>'

"""What a picture shows, with no word on how it looks: shapes, arrows and the frames round them."""

import enum
from dataclasses import dataclass, field


class Kind(enum.Enum):
    """Each value is what the legend says."""

    PORT = "input or output"
    STATE = "kept or updated"
    CONSTANT = "constant"
    OP = "op"
    FOLDABLE = "would fold"
    FOLDED = "folded"
    KERNEL = "one kernel"
    REGION = "region"
    HIDDEN = "not shown"


@dataclass(frozen=True, eq=False)
class Frame:
    kind: Kind
    titles: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Shape:
    kind: Kind
    title: str
    details: tuple[str, ...] = ()
    source: str = ""
    #: The frames that it lies in, outermost first.
    frames: tuple[Frame, ...] = ()


@dataclass(frozen=True)
class Arrow:
    tail: Shape
    head: Shape
    label: str = ""
    #: Set if the arrow carries no value, but points from an op to this region of it.
    region: Frame | None = None


@dataclass
class Diagram:
    shapes: list[Shape] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    note: str = ""
    #: The shapes that the user asked for by name.
    sought: set[Shape] = field(default_factory=set)

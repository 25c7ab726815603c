"""Reduced precision for float32 products: the scope that asks for it, and the pass that records it.

A node carries its own precision, such as "ieee", "bf16" or "tf32/away/flush". The scope only
supplies one to the nodes that have none, at each entry point, so nothing beneath reads it.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType

from refimpl.errors import InputError
from refimpl.ir.graph import Graph, Node
from refimpl.ir.op import require
from refimpl.ir.types import FLOAT32, TensorType
from refimpl.ops.rounding import FORMATS, ROUNDINGS, SUBNORMALS, Format

MODES = ("ieee", *FORMATS)
_PRODUCTS = ("matmul", "conv")
_CHOICES = dict.fromkeys(("default", *_PRODUCTS), ("none", *MODES))
_CHOICES |= {"rounding": ROUNDINGS, "subnormals": SUBNORMALS}

#: Only what the open scopes have set. What is inherited is worked out when it is read.
settings: ContextVar[Mapping[str, str]] = ContextVar("precision", default=MappingProxyType({}))
#: The names that the open scopes gave, outermost first, so that a trace can tell which are its own.
names_given: ContextVar[tuple[str, ...]] = ContextVar("precision names", default=())


@contextmanager
def precision(
    default: str | None = None,
    *,
    matmul: str | None = None,
    conv: str | None = None,
    rounding: str | None = None,
    subnormals: str | None = None,
) -> Iterator[None]:
    """In this block, float32 products have this mode: "ieee", "tf32" or "bf16".

    `matmul` and `conv` follow `default` unless they are set, and "none" unsets one. `rounding` is
    "even", "away" or "truncate", and `subnormals` is "keep" or "flush".
    """
    given = {
        "default": default,
        "matmul": matmul,
        "conv": conv,
        "rounding": rounding,
        "subnormals": subnormals,
    }
    stated = {name: value for name, value in given.items() if value is not None}
    for name, value in stated.items():
        if value not in _CHOICES[name]:
            raise InputError(
                f"precision: {name} is one of {', '.join(_CHOICES[name])}, not {value!r}"
            )
    merged = {**settings.get(), **stated}
    token = settings.set({name: value for name, value in merged.items() if value != "none"})
    names_token = names_given.set((*names_given.get(), *stated))
    try:
        yield
    finally:
        settings.reset(token)
        names_given.reset(names_token)


def fp32_precision(op: str | None = None) -> str:
    """The mode that "matmul" or "conv" has here, set or inherited, or the default for both."""
    if op not in (None, *_PRODUCTS):
        raise InputError(f"precision is set for {' and '.join(_PRODUCTS)}, not for {op!r}")
    return settings.get().get(op or "default") or settings.get().get("default", "ieee")


def current_format(op: str) -> Format | None:
    mode, here = fp32_precision(op), settings.get()
    if mode == "ieee":
        return None
    return Format(mode, here.get("rounding", "even"), here.get("subnormals", "keep"))


class HasPrecision:
    """The trait of ops that multiply matrices, and whose operands may be rounded first."""

    precision: str


def stamp_node(node: Node) -> Node:
    """`node`, with the scope's precision if it is a float32 product that has none."""
    op = node.op
    if node.regions:
        changes: dict[str, object] = {name: stamp(region) for name, region in node.regions.items()}
    elif (
        isinstance(op, HasPrecision) and not op.precision and node.outputs[0].type.dtype == FLOAT32
    ):
        changes = {"precision": str(current_format(_setting(node)) or "ieee")}
    else:
        return node
    return dataclasses.replace(node, op=type(op)(**op.attributes | changes))


def is_decided_by(names: Collection[str], node: Node) -> bool:
    """Whether scopes that gave just these names have a say in the precision of `node`."""
    if node.regions or not names:
        return False
    return (
        "default" in names
        or _setting(node) in names
        or (fp32_precision(_setting(node)) != "ieee" and not set(names) <= set(_PRODUCTS))
    )


def _setting(node: Node) -> str:
    return node.op.name if node.op.name in _PRODUCTS else "matmul"  # a composite may hold one


def stamp(graph: Graph) -> Graph:
    return dataclasses.replace(graph, nodes=tuple(map(stamp_node, graph.nodes)))


def narrows(node_precision: str) -> bool:
    return node_precision not in ("", "ieee")


def require_precision(node_precision: str, operand: TensorType) -> None:
    if narrows(node_precision):
        Format.parse(node_precision)
        require(
            operand.dtype == FLOAT32, f"only float32 narrows to {node_precision}, not {operand}"
        )

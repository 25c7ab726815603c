"""A model as the folder sees it: its own nodes, joined by tensors rather than by names."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx

from refimpl.errors import UnsupportedError
from refimpl.frontends.onnx.converters import array_from_onnx
from refimpl.frontends.onnx.schemas import op_name
from refimpl.ir.types import Array

#: A number, or a symbol. Two sizes with one symbol are equal in every run that succeeds.
Size = int | str


@dataclass(eq=False)
class Fact:
    """What is known of one value of the model before any run."""

    name: str
    #: ONNX's number for the dtype. It is 0 if that is unknown, or if this is no tensor.
    element_type: int = 0
    shape: tuple[Size, ...] | None = None
    #: The constant that the file holds, or the one that was computed.
    stored: onnx.TensorProto | None = None
    computed: Array | None = None
    #: The elements as objects, if they are sizes and some of them are symbols.
    sizes: Array | None = None
    #: The bytes of the largest weight that a constant comes from.
    weight: int = 0

    @classmethod
    def of(cls, name: str, stored: onnx.TensorProto) -> Fact:
        return cls(name, stored.data_type, tuple(stored.dims), stored)

    @property
    def is_constant(self) -> bool:
        return self.stored is not None or self.computed is not None

    @cached_property
    def array(self) -> Array | None:
        """The elements of a constant, unless truefold lacks its dtype."""
        try:
            return self.computed if self.stored is None else array_from_onnx(self.stored)
        except UnsupportedError:
            return None

    def become(self, array: Array) -> None:
        self.element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        self.shape, self.computed = array.shape, array
        vars(self).pop("array", None)


@dataclass(eq=False)
class Step:
    node: onnx.NodeProto
    #: An operand or a result that the node leaves out is None.
    inputs: list[Fact | None]
    outputs: list[Fact | None]
    #: The subgraphs, in the order of `subgraphs(node)`.
    bodies: list[Body] = field(default_factory=list)
    #: Whether the specification of its op says what it does. If not, it may do anything.
    is_standard: bool = True

    @property
    def operands(self) -> list[Fact]:
        return [fact for fact in self.inputs if fact]

    @property
    def results(self) -> list[Fact]:
        return [fact for fact in self.outputs if fact]

    @property
    def is_constant(self) -> bool:
        return bool(self.results) and all(fact.is_constant for fact in self.results)

    @property
    def key(self) -> str:
        """What finds the node again in another walk over the model."""
        return " ".join([self.node.op_type, *self.node.output])

    @property
    def source(self) -> str:
        return str(self.node.name or next(iter(self.node.output), ""))


@dataclass(eq=False)
class Body:
    """A graph or a subgraph, with the arms that were inlined in it."""

    proto: onnx.GraphProto
    initializers: list[Fact] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: list[Fact] = field(default_factory=list)

    def walk(self) -> Iterator[Step]:
        """Each step comes after all that it reads, and after the steps of its own bodies."""
        for step in self.steps:
            for body in step.bodies:
                yield from body.walk()
            yield step


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [
        graph
        for attribute in node.attribute
        for graph in ([attribute.g] if attribute.HasField("g") else attribute.graphs)
    ]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def attribute_of(node: onnx.NodeProto, name: str, default: object = None) -> Any:
    values = (onnx.helper.get_attribute_value(it) for it in node.attribute if it.name == name)
    return next(values, default)


def is_op(node: onnx.NodeProto, *names: str) -> bool:
    return op_name(node) in names

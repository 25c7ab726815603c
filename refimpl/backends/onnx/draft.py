"""An ONNX graph under construction. Tensors get their names last, once dead nodes are gone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import onnx

from refimpl.errors import UnsupportedError
from refimpl.ir.types import INT64, Array, DType, TensorType, type_of
from refimpl.ops.sources import Constant


@dataclass(frozen=True, eq=False)
class Term:
    """An ONNX tensor. One that has an array is an initializer, and `label` proposes its name."""

    type: TensorType
    array: Array | None = None
    label: str = ""


@dataclass(frozen=True, eq=False)
class Step:
    """An ONNX node. An omitted input is None. An attribute that is a `Draft` is a subgraph."""

    op_type: str
    inputs: tuple[Term | None, ...]
    outputs: tuple[Term, ...]
    attributes: dict[str, Any]
    source: str


class OpsetTooOld(Exception):
    """Start again at `opset`: older ones lack an op, and newer ones define others differently."""

    def __init__(self, opset: int) -> None:
        self.opset = opset


@dataclass(eq=False)
class Draft:
    """The main graph or a subgraph. A subgraph may read the terms of the graphs around it."""

    opset: int
    source: str = ""
    inputs: list[Term] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: list[Term] = field(default_factory=list)
    #: The inputs that a caller may leave out, each under its label, with what they are then.
    defaults: dict[Term, Array] = field(default_factory=dict)
    _emitted: dict[tuple[Any, ...], Step] = field(default_factory=dict)
    _constants: dict[Constant, Term] = field(default_factory=dict)

    def subgraph(self, input_types: Sequence[TensorType] = ()) -> Draft:
        inputs = [Term(tensor_type) for tensor_type in input_types]
        return Draft(self.opset, self.source, inputs, _constants=self._constants)

    def require_opset(self, opset: int) -> None:
        if self.opset < opset:
            raise OpsetTooOld(opset)

    def constant(self, array: Any, label: str = "") -> Term:
        return self.initializer(Constant(np.asarray(array), label))

    def initializer(self, op: Constant) -> Term:
        """Equal arrays are stored once."""
        if op not in self._constants:
            self._constants[op] = Term(type_of(op.value), op.value, op.label)
        return self._constants[op]

    def integers(self, numbers: Sequence[Any]) -> Term:
        return self.constant(np.array(numbers, INT64))

    def emit(self, op_type: str, result: TensorType, *inputs: Term, **attributes: Any) -> Term:
        return self.emit_many(op_type, [result], *inputs, **attributes)[0]

    def emit_many(
        self, op_type: str, results: Sequence[TensorType], *inputs: Term, **attributes: Any
    ) -> tuple[Term, ...]:
        """Add a node, unless the same one is here already."""
        key = (op_type, tuple(results), inputs, tuple(attributes.items()))
        if key not in self._emitted:
            operands, outputs = _dtypes([operand.type for operand in inputs]), _dtypes(results)
            needed = _first_opset(self.opset, op_type, operands, outputs, tuple(attributes))
            self.require_opset(needed)
        return self.add(key, op_type, results, inputs, attributes)

    def add(
        self,
        key: tuple[Any, ...],
        op_type: str,
        results: Sequence[TensorType],
        inputs: Sequence[Term | None],
        attributes: dict[str, Any],
    ) -> tuple[Term, ...]:
        """Add a node that is known to suit the opset, unless one with this key is here already."""
        if key not in self._emitted:
            step = Step(op_type, tuple(inputs), tuple(map(Term, results)), attributes, self.source)
            self._emitted[key] = step
            self.steps.append(step)
        return self._emitted[key].outputs

    def emit_along(
        self, op_type: str, result: TensorType, x: Term, axes: Sequence[int], **attributes: Any
    ) -> Term:
        """Add a node whose axes are an attribute in older opsets, and an input in newer ones."""
        if "axes" in onnx.defs.get_schema(op_type, self.opset).attributes:
            return self.emit(op_type, result, x, axes=tuple(axes), **attributes)
        return self.emit(op_type, result, x, self.integers(axes), **attributes)

    def finish(self, outputs: Sequence[Term]) -> Draft:
        """Set the outputs. Each must be the result of a node of its own, to carry its name."""
        unclaimed = {term for step in self.steps for term in step.outputs}
        for term in outputs:
            if term in unclaimed:
                unclaimed.remove(term)
                self.outputs.append(term)
            else:
                self.outputs.append(Term(term.type))
                self.steps.append(Step("Identity", (term,), (self.outputs[-1],), {}, ""))
        return self

    def prune(self) -> dict[Term, None]:
        """Drop the nodes that no output depends on. Returns the terms that are still read."""
        needed, kept = dict.fromkeys(self.outputs), []
        for step in reversed(self.steps):
            if any(term in needed for term in step.outputs):
                kept.append(step)
                needed |= dict.fromkeys(filter(None, step.inputs))
                for attribute in step.attributes.values():
                    if isinstance(attribute, Draft):
                        needed |= attribute.prune()
        self.steps = kept[::-1]
        return needed


def element_type(dtype: DType) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)


def _dtypes(types: Sequence[TensorType]) -> tuple[DType, ...]:
    return tuple(tensor_type.dtype for tensor_type in types)


@cache
def _first_opset(
    oldest: int,
    op_type: str,
    operands: tuple[DType, ...],
    results: tuple[DType, ...],
    attributes: tuple[str, ...],
) -> int:
    """The first opset from `oldest` on whose schema allows this node."""
    for opset in range(oldest, onnx.defs.onnx_opset_version() + 1):
        if onnx.defs.has(op_type, opset):
            schema = onnx.defs.get_schema(op_type, opset)
            fits = len(operands) <= schema.max_input and schema.attributes.keys() >= {*attributes}
            if fits and _allows(schema.inputs, operands) and _allows(schema.outputs, results):
                return opset
    listed = ", ".join(dict.fromkeys(map(str, operands)))
    raise UnsupportedError(f"cannot be written, since ONNX has no {op_type} for {listed}")


def _allows(parameters: Sequence[Any], dtypes: Sequence[DType]) -> bool:
    names = (onnx.TensorProto.DataType.Name(element_type(dtype)).lower() for dtype in dtypes)
    return all(  # only the last parameter can repeat
        f"tensor({name})" in parameters[min(position, len(parameters) - 1)].types
        for position, name in enumerate(names)
    )

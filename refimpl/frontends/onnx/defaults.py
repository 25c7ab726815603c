"""Inputs that have an initializer, which is their default.

Where reading needs the elements of one, as a shape or an axis, it takes the default. The graph then
checks that the input has that value, so a written model fails rather than ignore an override.
"""

import onnx

from refimpl.composites.overridable import Overridable
from refimpl.frontends.onnx.converters import array_from_onnx
from refimpl.frontends.onnx.sparse import initializers
from refimpl.frontends.shared.arithmetic import is_nan
from refimpl.frontends.shared.assertions import assert_all
from refimpl.frontends.shared.known import KnownValues
from refimpl.ir.builder import Builder
from refimpl.ir.graph import Value
from refimpl.ir.types import Array
from refimpl.ops.sources import Constant
from refimpl.tensor import Tensor, source

#: Before this version every initializer had to be an input, so being one meant nothing.
OVERRIDABLE_SINCE = 4


def defaults_of(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """The initializers that a caller may override, by name and in the order of the inputs."""
    if model.ir_version < OVERRIDABLE_SINCE:
        return {}
    stored = {initializer.name: initializer for initializer in initializers(model.graph)}
    return {info.name: stored[info.name] for info in model.graph.input if info.name in stored}


def overridable(builder: Builder, stored: onnx.TensorProto) -> Tensor:
    builder.source = stored.name
    default = source(builder, Constant(array_from_onnx(stored), stored.name))
    return default.then(Overridable(stored.name))


class KnownByDefault(KnownValues):
    """Known values that also remember which defaults they were worked out from."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self._relied_on: set[Value] = set()
        self._behind: dict[Value, frozenset[Value]] = {}

    def __getitem__(self, value: Value) -> Array | None:
        self._relied_on |= self.defaults_behind(value)
        return super().__getitem__(value)

    def defaults_behind(self, value: Value) -> frozenset[Value]:
        """The overridable inputs that `value` follows from, if it is known."""
        if super().__getitem__(value) is None:
            return frozenset()
        pending = [value]
        while pending:
            node = self._builder.producers[pending[-1]]
            if isinstance(node.op, Overridable):
                self._behind[pending.pop()] = frozenset(node.outputs)
            elif unseen := [operand for operand in node.inputs if operand not in self._behind]:
                pending += unseen
            else:
                self._behind[pending.pop()] = frozenset().union(
                    *map(self._behind.__getitem__, node.inputs)
                )
        return self._behind[value]

    def require_defaults(self) -> None:
        """Add a check for each default that the graph so far relies on."""
        builder = self._builder
        for node in [node for node in builder.nodes if self._relied_on.intersection(node.outputs)]:
            builder.inherit(node)
            given, default = Tensor(builder, node.outputs[0]), Tensor(builder, node.inputs[0])
            assert_all(
                given.equals(default) | (is_nan(given) & is_nan(default)),
                f"input {node.source!r} must keep its default, which shapes the graph",
                "ValueError",
            )

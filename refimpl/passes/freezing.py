"""Turning inputs into constants."""

from collections.abc import Mapping, Sequence
from typing import Any

from refimpl.composites.overridable import Overridable
from refimpl.errors import InputError
from refimpl.interpreter.arguments import as_array, bind_sizes
from refimpl.interpreter.executor import merge_named, require_graph
from refimpl.ir.dims import Symbol, substitute
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Check, Op, require
from refimpl.ir.types import Array, TensorType, read_only_copy
from refimpl.ir.verify import verify
from refimpl.ops.sources import Constant
from refimpl.passes.rewriting import Rewriter, map_regions
from refimpl.tensor import Tensor


def freeze(graph: Graph, /, inputs: Any = None, **arrays: Any) -> Graph:
    """`graph` with the named inputs fixed to copies of these arrays.

    A frozen input that the graph writes to becomes state. Sizes that the arrays decide are fixed
    throughout the graph. An overridable input of an ONNX model may be named too.
    """
    parameters = {value.name: value for value in require_graph(graph).parameters}
    if not isinstance(inputs, Mapping | None) and "inputs" not in parameters:
        raise InputError(f"freeze takes its arrays by name, and the inputs are {list(parameters)}")
    defaults = {
        node.op.input: Value(node.outputs[0].type, node.op.input)
        for node in graph.nodes
        if isinstance(node.op, Overridable)
    }
    known, frozen = parameters | defaults, dict[str, Array]()
    for name, argument in merge_named(inputs, arrays).items():
        if name not in known:
            raise InputError(f"there is no input named {name!r} among {list(known)}")
        frozen[name] = read_only_copy(as_array(known[name], argument))
    sizes = bind_sizes([known[name] for name in frozen], list(frozen.values()))
    return verify(_Freezer(frozen, sizes).rewrite(graph))


def fix_sizes(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """`graph` for just these values of some of its sizes."""
    symbols = {symbol.name: symbol for symbol in graph.symbols}
    for name in sizes.keys() - symbols:
        raise InputError(f"there is no size named {name!r} among {list(symbols)}")
    return verify(
        _Freezer({}, {symbols[name]: size for name, size in sizes.items()}).rewrite(graph)
    )


def sized_op(node: Node, sizes: Mapping[Symbol, int]) -> Op:
    """The op of `node` for just these sizes, in its regions too."""
    return map_regions(node, lambda region: _Freezer({}, sizes).rewrite(region)).with_sizes(sizes)


class _Freezer(Rewriter):
    def __init__(self, frozen: Mapping[str, Array], sizes: Mapping[Symbol, int]) -> None:
        super().__init__()
        self.frozen, self.sizes = frozen, sizes

    def input(self, graph: Graph, value: Value) -> Value:
        if value in graph.state:
            return super().input(graph, value)
        shape = tuple(substitute(dim, self.sizes) for dim in value.type.shape)
        if value.name not in self.frozen:
            return self.builder.input(value.name, TensorType(value.type.dtype, shape))
        array = self.frozen[value.name]
        if value in graph.updates:
            problem = f"input {value.name!r} cannot be state while its shape is {list(shape)}"
            require(shape == array.shape, f"{problem}. Freeze what decides its sizes too")
            return self.builder.state_input(value.name, array)
        self.builder.source = value.name
        for dim, size in zip(shape, array.shape, strict=True):  # one such as 2*n decides nothing
            self.builder.emit_many(Check(dim, "==", size, "a frozen input has another size"))
        return (
            Tensor(self.builder, self.builder.emit(Constant(array, value.name)))
            .reshape(shape)
            .value
        )

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if isinstance(node.op, Overridable) and (name := node.op.input) in self.frozen:
            return [self.builder.emit(Constant(self.frozen[name], name))]
        return self.builder.emit_many(sized_op(node, self.sizes), inputs)

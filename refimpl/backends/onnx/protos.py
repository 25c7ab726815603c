"""From a draft to ONNX's messages. This is where tensors and nodes get their names."""

from collections import Counter
from collections.abc import Iterable, Mapping

import onnx

from refimpl.backends.onnx.draft import Draft, Step, Term, element_type
from refimpl.ir.dims import Symbol, as_atom


class _Namespace:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._tries = set(taken), Counter[str]()

    def fresh(self, wanted: str) -> str:
        """`wanted`, with a number after it if it is taken."""
        name = wanted
        while name in self._taken:
            self._tries[wanted] += 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name


class GraphFiller:
    """Fills graph messages. `names` are those of the model's inputs and outputs.

    No other tensor is given a name that is `reserved`.
    """

    def __init__(self, names: Mapping[Term, str], reserved: Iterable[str]) -> None:
        self._names = dict(names)
        self._tensors, self._nodes = _Namespace([*names.values(), *reserved]), _Namespace()
        #: The domains of the custom ops written so far.
        self.domains: set[str] = set()

    def fresh_name(self, wanted: str) -> str:
        return self._tensors.fresh(wanted)

    def name(self, term: Term, wanted: str = "value") -> str:
        if term not in self._names:
            self._names[term] = self.fresh_name(term.label or wanted)
        return self._names[term]

    def fill(self, graph: onnx.GraphProto, draft: Draft, name: str) -> None:
        graph.name = name
        for term in draft.inputs:
            self._describe(graph.input.add(), term)
        for step in draft.steps:
            self._fill_node(graph.node.add(), step)
        for term in draft.outputs:
            self._describe(graph.output.add(), term)

    def _fill_node(self, node: onnx.NodeProto, step: Step) -> None:
        domain, _, node.op_type = step.op_type.rpartition("::")
        if domain:
            node.domain = domain
            self.domains.add(domain)
        node.name = self._nodes.fresh(step.source or step.op_type)
        node.input.extend(self.name(term) if term else "" for term in step.inputs)
        node.output.extend(self.name(term, step.op_type.lower()) for term in step.outputs)
        for name, value in step.attributes.items():
            if isinstance(value, Draft):
                self.fill(node.attribute.add(name=name, type="GRAPH").g, value, name)
            elif isinstance(value, onnx.AttributeProto):
                node.attribute.append(value)
            else:
                node.attribute.append(onnx.helper.make_attribute(name, value))

    def _describe(self, info: onnx.ValueInfoProto, term: Term) -> None:
        info.name, tensor = self.name(term), info.type.tensor_type
        tensor.elem_type = element_type(term.type.dtype)
        tensor.shape.SetInParent()  # a scalar's shape is empty, which is not the same as unknown
        for size in term.type.shape:
            if isinstance(size, int):
                tensor.shape.dim.add(dim_value=size)
            else:
                atom = as_atom(size)
                tensor.shape.dim.add(dim_param=atom.name if isinstance(atom, Symbol) else str(size))

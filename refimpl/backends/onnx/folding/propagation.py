"""What follows for a node's results from what is known of its operands.

Shapes come from ONNX's own inference. The reader's would not do, since it may assume something of
the sizes and check that in each run, and the file has no such checks.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

import numpy as np
import onnx

from refimpl.backends.onnx.folding.disputes import disputes_elements, disputes_shape
from refimpl.backends.onnx.folding.steps import Fact, Size, Step, attribute_of, is_op
from refimpl.backends.onnx.pieces import alone
from refimpl.errors import TruefoldError, UnsupportedError
from refimpl.frontends.onnx.randomness import RANDOM_OPS
from refimpl.frontends.onnx.reader import read_model
from refimpl.frontends.onnx.schemas import opsets_of, schema_of
from refimpl.interpreter.evaluation import evaluate_graph
from refimpl.ir.types import Array
from refimpl.passes.constants import Budget
from refimpl.passes.policy import impurity

#: A larger tensor is no shape, and no list of axes.
MAX_SMALL_ELEMENTS = 64
#: These only move the elements of their first operand, and `Concat` those of all.
_MOVES = ("Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")
_SIZE_TYPES = (onnx.TensorProto.INT64, onnx.TensorProto.INT32)


def is_small(fact: Fact) -> bool:
    return fact.is_constant and math.prod(map(int, fact.shape or ())) <= MAX_SMALL_ELEMENTS


class Propagator:
    def __init__(self, model: onnx.ModelProto, budget: Budget, vetoes: Mapping[str, str]) -> None:
        self._vetoes = vetoes
        self._model, self._opsets, self._budget = model, opsets_of(model), budget
        self._symbols: Iterator[str] = (f"size{number}" for number in count())
        #: For each step that has only constant operands and was not computed, the reason.
        self.kept: dict[Step, str] = {}

    def new_symbol(self) -> str:
        return next(self._symbols)

    def propagate(self, step: Step) -> None:
        """Fill in the facts of the step's results."""
        if all(fact.is_constant for fact in step.operands) and (reason := self._compute(step)):
            self.kept[step] = reason
        if step.is_standard and not step.is_constant:
            self._infer_types(step)
            self._follow_sizes(step)

    def _compute(self, step: Step) -> str:
        """Make constants of the results, or say why not."""
        if not step.is_standard:
            return "it is not one of ONNX's standard ops"
        if step.node.op_type in RANDOM_OPS:
            return "it may draw random numbers"
        if self._vetoes and (veto := self._vetoes.get(step.key)):
            return veto
        if any(fact.array is None for fact in step.operands):
            return "truefold lacks the dtype of an operand"
        arrays = [fact.array if fact else None for fact in step.inputs]
        sizes = (
            fact.array.nbytes for fact in step.operands if fact.stored and fact.array is not None
        )
        weight = max([0, *sizes, *(fact.weight for fact in step.operands)])
        try:
            if disputes_elements(step):
                return "runtimes disagree on its result"
            results = self._evaluate(step.node, arrays, weight)
        except TruefoldError as error:
            return str(error).removesuffix(f", at {step.node.name}")
        for fact, array in zip(step.results, results, strict=True):
            fact.become(array)
            fact.weight = weight
        return ""

    def _evaluate(
        self, node: onnx.NodeProto, arrays: Sequence[Array | None], weight: int = 0
    ) -> list[Array]:
        graph = read_model(alone(node, arrays, self._model))
        if graph.structure != tuple(range(len(graph.outputs))) or is_op(node, "Optional"):
            raise UnsupportedError("only a tensor can be stored")
        for inner in graph.walk():
            if reason := impurity(inner) or self._budget.too_slow(inner, weight):
                raise UnsupportedError(reason)
        return list(map(np.asarray, evaluate_graph(graph, [], {})))

    def _infer_types(self, step: Step) -> None:
        if not all(fact.element_type for fact in step.operands):
            return
        node, types, data = step.node, {}, {}
        for name, fact in zip(node.input, step.inputs, strict=True):
            if fact:
                types[name] = onnx.helper.make_tensor_type_proto(fact.element_type, fact.shape)
                if is_small(fact) and fact.array is not None:
                    data[name] = onnx.numpy_helper.from_array(fact.array, name)
        schema, imports = schema_of(node, self._opsets), list(self._model.opset_import)
        assert schema is not None
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema, node, types, data, None, imports
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return  # it is for the runtime to refuse, if the node is ever reached
        is_trusted = not disputes_shape(step)
        for name, fact in zip(node.output, step.outputs, strict=True):
            if fact and name in found:
                tensor = found[name].tensor_type
                fact.element_type = tensor.elem_type
                if tensor.HasField("shape"):
                    dims = tensor.shape.dim
                    fact.shape = tuple(self._size(dim if is_trusted else None) for dim in dims)

    def _size(self, dim: onnx.TensorShapeProto.Dimension | None) -> Size:
        if dim is not None and dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return dim.dim_param if dim is not None and dim.dim_param else self.new_symbol()

    def _follow_sizes(self, step: Step) -> None:
        """Through the ops that take a shape apart and put another together."""
        if not step.operands or not step.results:
            return
        node, first, result = step.node, step.operands[0], step.results[0]
        if is_op(node, "Shape") and result.element_type and first.shape is not None:
            part = slice(attribute_of(node, "start"), attribute_of(node, "end"))
            _hold(result, np.array(first.shape[part], object), onnx.TensorProto.INT64)
        elif is_op(node, "Size") and first.shape is not None and str not in map(type, first.shape):
            result.become(np.array(math.prod(map(int, first.shape)), np.int64))
        elif is_op(node, "Cast") and first.sizes is not None:
            numbers = (size for size in first.sizes.flat if not isinstance(size, str))
            if result.element_type in _SIZE_TYPES and all(abs(size) < 2**31 for size in numbers):
                result.sizes = first.sizes
        elif is_op(node, *_MOVES) and any(fact.sizes is not None for fact in step.operands):
            self._move_sizes(step)

    def _move_sizes(self, step: Step) -> None:
        """Run the node on the positions of the sizes, which shows where each one goes."""
        moved = step.operands if is_op(step.node, "Concat") else step.operands[:1]
        pool: list[Size] = []
        arrays: list[Array | None] = []
        for position, fact in enumerate(step.inputs):
            array = fact.array if fact and is_small(fact) else None
            if fact and position < len(moved):
                if (sizes := fact.sizes if array is None else array) is None:
                    return
                array = np.arange(len(pool), len(pool) + sizes.size).reshape(sizes.shape)
                pool += sizes.ravel().tolist()
            elif fact and array is None:
                return
            arrays.append(array)
        if disputes_elements(step):
            return
        try:
            results = self._evaluate(step.node, arrays)
        except TruefoldError:
            return
        for result, positions in zip(step.results, results, strict=True):
            sizes = np.array(pool, object)[positions.ravel()].reshape(positions.shape)
            _hold(result, sizes, moved[0].element_type)


def _hold(fact: Fact, sizes: Array, element_type: int) -> None:
    if any(isinstance(size, str) for size in sizes.flat):
        fact.element_type, fact.shape, fact.sizes = element_type, sizes.shape, sizes
    else:
        fact.become(sizes.astype(onnx.helper.tensor_dtype_to_np_dtype(element_type)))

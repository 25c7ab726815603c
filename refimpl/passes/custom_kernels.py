"""Putting a backend's kernels in the place of custom calls. The reference is never one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from refimpl.errors import KernelError, MissingKernelError
from refimpl.ir.dims import Symbol
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Accuracy, Control, Pattern, Primitive
from refimpl.ir.types import Array, DType, Sizes, TensorType
from refimpl.locks import cached_property
from refimpl.loops.custom import CustomLowering
from refimpl.loops.external import ExternalLaunch
from refimpl.loops.indices import Index
from refimpl.loops.operands import Operand, Result, Scalar, Stage
from refimpl.loops.steps import Assembler
from refimpl.ops.custom import CustomCall, blaming_user, call_by_schema, require_for_each_call
from refimpl.passes.dead_code import remove_dead_code
from refimpl.passes.rewriting import Rewriter, map_regions
from refimpl.schemas.registry import CFunction, Lowering, NumbaFunction, definition_of
from refimpl.schemas.values import items_of


def choose_kernels(graph: Graph, backend: str) -> Graph:
    """`graph` with a kernel for each custom call, or an error that lists all that have none."""
    if not any(isinstance(node.op, CustomCall) for node in graph.walk()):
        return graph
    require_for_each_call(graph, partial(kernel_for, backend))
    return remove_dead_code(_Chooser(backend).rewrite(graph))


def kernel_for(backend: str, node: Node, call: CustomCall) -> Lowering | NumbaFunction | CFunction:
    dtypes = dtypes_of(node, call)
    chosen = definition_of(call.signature).choose(backend, dtypes)
    if chosen is None:
        given = ", ".join(f"{name}: {dtype}" for name in dtypes for dtype in dtypes[name])
        raise MissingKernelError(f"{call.title} has no kernel for {backend} ({given})")
    call.confirm(*(value.type for value in node.inputs))
    return chosen.kernel


def dtypes_of(node: Node, call: CustomCall) -> dict[str, set[DType]]:
    """Those of each tensor argument. A list may have several, and None has none."""
    pairs = zip(call.signature.arguments, call.values(node.inputs), strict=True)
    return {
        parameter.name: {x.type.dtype for x in items_of(value)}
        for parameter, value in pairs
        if parameter.is_tensor
    }


class _Chooser(Rewriter):
    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend

    def node(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if not isinstance(call := node.op, CustomCall):
            op = map_regions(node, partial(choose_kernels, backend=self.backend))
            return self.builder.emit_many(op, inputs)
        kernel = kernel_for(self.backend, node, call)
        if not isinstance(kernel, Lowering):
            return self.builder.emit_many(ExternalCall(call, kernel), inputs)
        types = tuple(value.type for value in inputs)
        parts = (LoweredCall(call, kernel, types, at) for at in range(len(node.outputs)))
        return [self.builder.emit(part, *inputs) for part in parts]


class _Chosen:
    """An op that means what its `call` does."""

    call: CustomCall
    name = "custom_call"

    @property
    def title(self) -> str:
        return self.call.title

    def symbols(self) -> Iterator[Symbol]:
        return self.call.symbols()

    def with_sizes(self, sizes: Mapping[Symbol, Any]) -> Self:
        return replace(self, call=self.call.with_sizes(sizes))  # type: ignore[type-var]


class LoweredCall(_Chosen, Primitive, abstract=True):
    """One result of a call, which fuses as a built-in primitive does."""

    call: CustomCall
    lowering: Lowering
    operands: tuple[TensorType, ...]
    result: int
    accuracy = Accuracy.BOUNDED

    def infer(self, *operands: TensorType) -> TensorType:
        return self.call.infer(*operands)[self.result]

    def evaluate(self, *operands: Array) -> Array:
        return self.call.evaluate(*operands)[self.result]

    @cached_property
    def _recorded(self) -> CustomLowering:
        call, types = self.call, self.call.infer(*self.operands)
        which = {"result": self.result} if len(types) > 1 else {}

        def element(index: Index, operands: Sequence[Operand]) -> Scalar:
            values = call.values(operands)
            return call_by_schema(self.lowering.function, call.signature, values, index, **which)

        with blaming_user(f"the lowering of {call.title}", KernelError):
            recorded = CustomLowering(element, types[self.result], self.operands)
        found = getattr(recorded.element, "dtype", type(recorded.element).__name__)
        if str(found) != str(wanted := types[self.result].dtype):
            raise KernelError(f"the lowering of {call.title} gave {found}, not {wanted}")
        return recorded

    @cached_property
    def pattern(self) -> Pattern:
        called = {
            instruction.op
            for instruction in self._recorded.instructions
            if instruction.loops or instruction.op == "indirect_indexing"
        }
        alone = {"reduction": Pattern.REDUCTION, "indirect_indexing": Pattern.GATHER}
        if len(called) == 1:
            return alone.get(called.pop(), Pattern.STAGED)
        return Pattern.STAGED if called else Pattern.POINTWISE

    def lower(self, index: Any, *operands: Operand) -> Any:
        if self.pattern is not Pattern.STAGED:
            return self._element(index, operands)
        result: Result = index
        return [Stage(result.shape, lambda at: result.store(at, self._element(at, operands), None))]

    def _element(self, index: Index, operands: Sequence[Operand]) -> Scalar:
        with blaming_user(f"the lowering of {self.title}", KernelError):
            return self._recorded.inline(index, operands)


class ExternalCall(_Chosen, Control, abstract=True):
    """A compiled function. Like a branch, it takes whole operands and adds its own step."""

    call: CustomCall
    function: NumbaFunction | CFunction

    @property
    def has_effect(self) -> bool:  # type: ignore[override]
        return self.call.has_effect

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.call.infer(*operands)

    def unchanging_operands(self, count: int) -> int:
        return 0

    def evaluate(self, run: Any, sizes: Sizes, *operands: Array) -> list[Array]:
        return list(self.call.evaluate(*operands))

    def lower(self, code: Assembler, results: list[Value], operands: list[Value]) -> None:
        code.steps.append(ExternalLaunch.of(code.node, operands, results))

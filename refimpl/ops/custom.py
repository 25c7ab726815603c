"""The primitive that calls a user's op.

A node holds the op's schema, its arguments and the types of its results, so a graph loads and
prints whether or not the op is registered. A written argument is an operand, and its contents after
the call are one more result. So passes need to know nothing of writes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np

from refimpl.errors import GraphError, KernelError, MissingKernelError, TruefoldError
from refimpl.ir.builder import Builder
from refimpl.ir.dims import Dim, Expr, Symbol, symbols_in
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import Accuracy, Check, Pattern, Primitive, require
from refimpl.ir.types import Array, DType, Shape, TensorType, is_narrow, read_only_view, type_of
from refimpl.locks import cached_property
from refimpl.schemas.parser import parse_arguments, parse_schema
from refimpl.schemas.registry import DEFINITIONS, Definition, Function, definition_of
from refimpl.schemas.schema import TENSOR, Schema, Type
from refimpl.schemas.values import Slot, format_value, items_of, map_items


class CustomCall(Primitive):
    """A custom op: its new tensors, then each written argument after the call.

    In `arguments`, %0 is the first operand or, for a SymInt, the first of `sizes`.
    """

    schema: str
    arguments: str
    #: The types of the new tensors.
    dtypes: tuple[DType, ...] = ()
    shapes: tuple[Shape, ...] = ()
    sizes: tuple[Dim, ...] = ()
    accuracy, pattern = Accuracy.BOUNDED, Pattern.STAGED

    @cached_property
    def signature(self) -> Schema:
        return require_traceable(parse_schema(self.schema))

    @property
    def title(self) -> str:
        return self.signature.name

    @property
    def has_effect(self) -> bool:  # type: ignore[override]
        """An op that gives nothing and writes nothing can only be called for its effect."""
        return not self.signature.returns and not self.signature.written

    def __eq__(self, other: object) -> bool:
        is_alike = type(other) is CustomCall and self.attributes == other.attributes
        return self is other or (is_alike and not self.has_effect)

    def __hash__(self) -> int:
        return hash((self.schema, self.arguments))

    def symbols(self) -> Iterator[Symbol]:
        dims = (dim for shape in (*self.shapes, self.sizes) for dim in shape)
        return iter(symbols_in(*dims))

    @property
    def fresh_types(self) -> tuple[TensorType, ...]:
        return tuple(map(TensorType, self.dtypes, self.shapes))

    def values(self, operands: Sequence[Any]) -> list[Any]:
        """The value of each argument of the schema, with `operands` for its tensors."""

        def filled(value: Any, pool: Sequence[Any]) -> Any:
            return map_items(
                lambda item: pool[item.number] if isinstance(item, Slot) else item, value
            )

        return [
            filled(value, operands if parameter.is_tensor else self.sizes)
            for parameter, value in self._slotted
        ]

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The positions of the operands that are written."""
        pairs = self._slotted
        return tuple(
            slot.number
            for parameter, value in pairs
            if parameter.is_written
            for slot in items_of(value)
        )

    @cached_property
    def _slotted(self) -> list[tuple[Any, Any]]:
        values = parse_arguments(self.signature, self.arguments)
        return list(zip(self.signature.arguments, values, strict=True))

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        for of_tensors, count in (True, len(operands)), (False, len(self.sizes)):
            values = (
                value for parameter, value in self._slotted if parameter.is_tensor == of_tensors
            )
            slots = [
                item.number for value in values for item in items_of(value) if type(item) is Slot
            ]
            require(slots == list(range(count)), "its arguments must name each operand, in order")
        fresh = self.signature.fresh_returns
        is_counted = len(fresh) == len(self.dtypes) or any(result.type.is_list for result in fresh)
        require(is_counted and len(self.dtypes) == len(self.shapes), "each result needs one type")
        results = (*self.fresh_types, *(operands[at] for at in self.written))
        for tensor in (*operands, *results):
            require(not is_narrow(tensor.dtype), f"a custom op cannot take or give {tensor.dtype}")
        return results

    def confirm(self, *operands: TensorType) -> None:
        """Hold the node, which may come from a file, to the op's own type rule."""
        fresh, _ = apply_user_rule(self.signature, self.values(operands))
        if fresh != self.fresh_types:
            stated = list(self.fresh_types)
            raise GraphError(f"the type rule of {self.title} gives {list(fresh)}, not {stated}")

    def evaluate(self, *operands: Array) -> tuple[Array, ...]:  # type: ignore[override]
        self.confirm(*map(type_of, operands))
        arrays = [
            np.array(array) if at in self.written else read_only_view(array)
            for at, array in enumerate(operands)
        ]
        fresh = self.fresh_arrays(self.run_reference(arrays))
        return (*fresh, *(arrays[at] for at in self.written))

    def run_reference(self, arrays: Sequence[Array]) -> Any:
        reference = reference_of(self.signature)
        with blaming_user(f"the reference of {self.title}", KernelError):
            return call_by_schema(reference, self.signature, self.values(arrays))

    def fresh_in(self, returned: Any) -> list[Any]:
        pairs = _by_result(self.signature, returned) if self.signature.fresh_returns else []
        return [array for result, array in pairs if not result.is_written]

    def fresh_arrays(self, returned: Any) -> list[Array]:
        """The new tensors in what the reference returned, which must have the node's types."""
        with blaming_user(f"the reference of {self.title}", KernelError):
            arrays = list(map(np.asarray, self.fresh_in(returned)))
            found = list(map(type_of, arrays))
        if found != list(self.fresh_types):
            raise KernelError(
                f"the reference of {self.title} gave {found}, "
                f"but its type rule says {list(self.fresh_types)}"
            )
        return arrays

    def lower(self, *_: Any) -> NoReturn:
        """`passes/custom_kernels.py` puts a backend's kernel in this node's place."""
        raise MissingKernelError(f"no kernel has been chosen for {self.title}")

    @property
    def vjp(self) -> Function | None:  # type: ignore[override]
        rule = definition_of(self.signature).vjp
        return rule and partial(rule, self)


def emit_call(builder: Builder, schema: Schema, values: Sequence[Any]) -> Node:
    """Add a call, given a plain value for each argument, with a `Value` for each tensor."""
    operands: list[Value] = []
    sizes: list[Dim] = []

    def slot(item: Any) -> Any:
        if not isinstance(item, Value | Expr):
            return item
        pool: list[Any] = operands if isinstance(item, Value) else sizes
        pool.append(item)
        return Slot(len(pool) - 1)

    pairs = zip(schema.arguments, values, strict=True)
    arguments = ", ".join(
        f"{parameter.name}={format_value(map_items(slot, value))}" for parameter, value in pairs
    )
    typed = [
        map_items(lambda item: item.type if isinstance(item, Value) else item, value)
        for value in values
    ]
    fresh, checks = apply_user_rule(schema, typed)
    for check in checks:
        builder.emit_many(check)
    dtypes, shapes = (
        tuple(result.dtype for result in fresh),
        tuple(result.shape for result in fresh),
    )
    builder.emit_many(CustomCall(str(schema), arguments, dtypes, shapes, tuple(sizes)), operands)
    return builder.nodes[-1]


def apply_user_rule(
    schema: Schema, values: Sequence[Any]
) -> tuple[tuple[TensorType, ...], list[Check]]:
    """The types of the new tensors, and the checks that each out tensor has the right shape."""
    rule = definition_of(schema).type_rule
    if rule is None:
        if schema.fresh_returns:
            raise MissingKernelError(f"{schema.name} has no type rule")
        return (), []
    fresh, checks = [], []
    with blaming_user(f"the type rule of {schema.name}", GraphError):
        pairs = _by_result(schema, call_by_schema(rule, schema, values))
    for result, wanted in pairs:
        is_type = isinstance(wanted, TensorType)
        require(is_type, f"the type rule of {schema.name} gave {wanted!r:.60}, not a TensorType")
        if not result.is_written:
            fresh.append(wanted)
            continue
        argument = schema.argument_behind(result)
        given = values[schema.arguments.index(argument)]
        problem = f"argument {argument.name!r} of {schema.name} must be {wanted}, not {given}"
        require((given.dtype, given.rank) == (wanted.dtype, wanted.rank), problem)
        for size, needed in zip(given.shape, wanted.shape, strict=True):
            checks.append(Check(size, "==", needed, problem))
            require(checks[-1].verdict() is not False, problem)
    return tuple(fresh), checks


def require_traceable(schema: Schema) -> Schema:
    """A graph's values are tensors that share no memory."""
    listed = Type("Tensor", is_list=True)
    for result in schema.returns:
        is_whole_list = result.type == listed and len(schema.returns) == 1 and not result.alias
        problem = f"{schema.name} cannot return {result}"
        require(result.type == TENSOR or is_whole_list, f"{problem}: return tensors, or one list")
        require(result.is_written or not result.alias, f"{problem}, which is a view: return a copy")
    return schema


def reference_of(schema: Schema) -> Function:
    reference = definition_of(schema).reference
    if reference is None:
        raise MissingKernelError(f"{schema.name} has no NumPy reference")
    return reference


def definitions_in(graph: Graph) -> dict[str, Definition | None]:
    """What each custom op of `graph` stands for now. `replace=True` can change that."""
    names = (node.op.title for node in graph.walk() if isinstance(node.op, CustomCall))
    return {name: DEFINITIONS.get(name) for name in names}


def require_for_each_call(graph: Graph, find: Callable[[Node, CustomCall], object]) -> None:
    """Report all that `find` misses at once, so that the user sees the whole gap."""
    missing: dict[str, str] = {}
    for node in graph.walk():
        if isinstance(node.op, CustomCall):
            try:
                find(node, node.op)
            except MissingKernelError as error:
                missing.setdefault(str(error), f" (at {node.source})" if node.source else "")
    if missing:
        listed = "; ".join(problem + place for problem, place in missing.items())
        raise MissingKernelError(
            f"custom ops cannot run: {listed}. Import the module that defines them "
            "(on the command line, --ops MODULE), or register what is missing"
        )


def call_by_schema(
    function: Function, schema: Schema, values: Sequence[Any], /, *first: Any, **more: Any
) -> Any:
    """Arguments after the schema's `*` are passed by name, and the others by position."""
    pairs = list(zip(schema.arguments, values, strict=True))
    named = {parameter.name: value for parameter, value in pairs if parameter.is_keyword}
    return function(
        *first, *(value for parameter, value in pairs if not parameter.is_keyword), **named, **more
    )


@contextmanager
def blaming_user(who: str, kind: type[TruefoldError]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's code may raise anything
        raise kind(f"{who} raised {type(error).__name__}: {error}") from error


def _by_result(schema: Schema, returned: Any) -> list[tuple[Any, Any]]:
    """Each tensor that a function returned, or each type, beside its result in the schema."""
    if len(schema.returns) == 1:
        (result,) = schema.returns
        return [(result, item) for item in (returned if result.type.is_list else [returned])]
    if schema.returns and (
        not isinstance(returned, tuple | list) or len(returned) != len(schema.returns)
    ):
        raise TypeError(f"it must return a tuple of {len(schema.returns)}")
    return [(result, returned[at]) for at, result in enumerate(schema.returns)]

"""Running a function on tracers, to get its graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.errors import InputError, TraceError, TruefoldError, locate
from refimpl.frontends.numpy.arguments import positional_names, replace_leaves, walk
from refimpl.frontends.numpy.dialects import dialect_of
from refimpl.frontends.numpy.memory import Storage, View
from refimpl.frontends.numpy.mixed import Mixed
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.promotion import has_own_meaning, to_tensor
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import Tracer, is_complex
from refimpl.frontends.python.flow.attempts import Attempt
from refimpl.frontends.python.flow.stacks import Stack
from refimpl.frontends.python.proxies import unwrapped
from refimpl.frontends.python.snapshots import Snapshot
from refimpl.frontends.shared.index_checks import keep_index_checks
from refimpl.frontends.shared.masks import convert_masked_updates
from refimpl.ir.graph import Graph, Node, Value
from refimpl.ir.op import BindSize
from refimpl.ir.trees import map_leaves
from refimpl.ir.types import TensorType, type_of
from refimpl.ir.verify import verify
from refimpl.ops.pointwise import Neg
from refimpl.passes.dead_code import remove_dead_code
from refimpl.tensor import Tensor

_PYTHON_NUMBERS = {bool: "bool", int: "int64", float: "float64"}


def trace(function: Callable[..., Any], /, *examples: Any, **named: Any) -> Graph:
    """The graph of `function`, for arguments like these.

    An example is an array, a Python number, a `TensorType`, or a container of them, whose leaves
    become inputs in order. What the function reads from outside is fixed as it is now.
    """

    def input_type(name: str, leaf: Any) -> TensorType | None:
        is_input = type(leaf) in _PYTHON_NUMBERS or isinstance(leaf, TensorType) or is_array(leaf)
        return type_of_example(name, leaf) if is_input or "." not in name else None

    return trace_call(function, examples, named, input_type)


def trace_call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    input_type: Callable[[str, Any], TensorType | None],
) -> Graph:
    """As `trace`. A leaf for which `input_type` gives None is passed as it is."""
    attempt = Attempt()
    while True:
        try:
            return _trace_once(function, args, kwargs, input_type, attempt)
        except Exception as error:
            remedies = attempt.adjust, attempt.give_up_loop, attempt.give_up_region
            if not any(remedy(error) for remedy in remedies):
                raise


def _trace_once(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    input_type: Callable[[str, Any], TensorType | None],
    attempt: Attempt,
) -> Graph:
    recording = Recording()
    storages: dict[Value, Storage] = {}

    def stand_in(name: str, example: Any) -> Any:
        if (tensor_type := input_type(name, example)) is None:
            return example
        value = recording.builder.input(name, tensor_type)
        tensor = Tensor(recording.builder, value)
        if type(example) in _PYTHON_NUMBERS:
            return Number(recording, tensor, frozenset([name]))
        recording.dialect = recording.dialect or dialect_of(example)
        storages[value] = Storage(tensor, _is_row_major(example), is_argument=True)
        return Tracer(recording, View(storages[value]), isinstance(example, np.generic))

    def output(leaf: Any) -> Value:
        if type(leaf) is Stack:
            return leaf.rows().tensor.value
        if type(leaf) is Mixed:
            return leaf.payload.value
        if is_complex(leaf):
            raise TraceError("a graph's results are real. Return .real and .imag, or use jit")
        if not isinstance(leaf, Tracer | np.ndarray | np.generic | bool | int | float):
            raise TraceError(
                f"a traced function returns arrays, not {type(unwrapped(leaf)).__name__}"
            )
        return to_tensor(recording, leaf).value

    given = [*zip(positional_names(function, len(args)), args, strict=True), *kwargs.items()]
    _contents(given)  # refuses what holds itself
    with recording:
        passed = [(name, replace_leaves(stand_in, name, it)) for name, it in given]
        before = _contents(passed)
        outputs = map_leaves(output, Snapshot(recording, attempt).run(function, passed, len(args)))
    _require_unchanged(before, _contents(passed))
    updates = {
        value: storage.contents.value
        for value, storage in storages.items()
        if storage.contents.value is not value
    }
    return verify(tidied(recording.builder.finish(outputs, updates)))


def tidied(graph: Graph) -> Graph:
    """What every trace goes through when it ends."""
    return _with_sizes_first(remove_dead_code(keep_index_checks(convert_masked_updates(graph))))


def _with_sizes_first(graph: Graph) -> Graph:
    """Binding a size may fail, and no argument is written in place before something that may."""
    scalars = {value for value in graph.inputs if not value.type.rank}
    early: list[Node] = []
    for node in graph.nodes:
        is_cheap = isinstance(node.op, BindSize | Neg)
        if is_cheap and scalars.issuperset(node.inputs):
            early.append(node)
            scalars.update(node.outputs)
    return replace(graph, nodes=tuple(dict.fromkeys([*early, *graph.nodes])))


def _is_row_major(example: Any) -> bool:
    return isinstance(example, TensorType) or np.asarray(example).flags.c_contiguous


def _contents(arguments: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    return {name: part for argument in arguments for name, part, _ in walk(*argument)}


def _require_unchanged(before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    for name in {**before, **after}:
        if name not in before or name not in after or before[name] is not after[name]:
            raise TraceError(
                f"the function sets or removes {name}, which a graph cannot do for its caller. "
                "Write into the array, with [...] =, or return a new container"
            )


def is_array(leaf: Any) -> bool:
    return hasattr(type(leaf), "__array__")


def type_of_example(name: str, example: Any) -> TensorType:
    if type(example) in _PYTHON_NUMBERS:
        return TensorType(_PYTHON_NUMBERS[type(example)], ())
    if isinstance(example, TensorType):
        return example
    try:
        if not is_array(example) or has_own_meaning(example):
            raise InputError(
                f"expected an array, a number or a TensorType, not {type(example).__name__}"
            )
        return type_of(np.asarray(example))
    except TruefoldError as error:
        locate(error, f"argument {name!r}", "")
        raise

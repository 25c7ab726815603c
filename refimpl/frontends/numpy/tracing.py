"""Running a function on tracers, to get its graph."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from refimpl.errors import InputError, TraceError, TruefoldError, locate
from refimpl.frontends.numpy.arguments import replace_leaves, walk
from refimpl.frontends.numpy.memory import Cell, View
from refimpl.frontends.numpy.numbers import Number
from refimpl.frontends.numpy.promotion import has_own_meaning, to_tensor
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.ir.graph import Graph, Value
from refimpl.ir.trees import map_leaves
from refimpl.ir.types import TensorType, type_of
from refimpl.ir.verify import verify
from refimpl.passes.dead_code import remove_dead_code
from refimpl.tensor import Tensor

_PYTHON_NUMBERS = {bool: "bool", int: "int64", float: "float64"}


def trace(function: Callable[..., Any], /, *examples: Any, **named: Any) -> Graph:
    """The graph of `function`, for arguments like these.

    An example is an array, a Python number, a `TensorType`, or a container of them, whose leaves
    become inputs in order. Arrays that the function captures are fixed as they are now.
    """

    def input_type(name: str, leaf: Any) -> TensorType | None:
        is_input = type(leaf) in _PYTHON_NUMBERS or isinstance(leaf, TensorType) or is_array(leaf)
        return type_of_example(name, leaf) if is_input or "." not in name else None

    return trace_call(Recording(), function, examples, named, input_type)


def trace_call(
    recording: Recording,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    input_type: Callable[[str, Any], TensorType | None],
    twins: Mapping[str, str] = {},
) -> Graph:
    """As `trace`. A leaf for which `input_type` gives None is passed as it is.

    `twins` names the leaves that are the very same array as an earlier one.
    """
    cells: dict[Value, Cell] = {}
    tracers: dict[str, Tracer] = {}

    def stand_in(name: str, example: Any) -> Any:
        if name in twins:
            return tracers[twins[name]]
        if (tensor_type := input_type(name, example)) is None:
            return example
        tensor = Tensor(recording.builder, recording.builder.input(name, tensor_type))
        if type(example) in _PYTHON_NUMBERS:
            return Number(recording, tensor, frozenset([name]))
        row_major = not isinstance(example, np.ndarray) or example.flags.c_contiguous
        cells[tensor.value] = Cell(tensor, row_major, is_argument=True)
        tracers[name] = Tracer(
            recording, View(cells[tensor.value]), isinstance(example, np.generic)
        )
        return tracers[name]

    def output(leaf: Any) -> Value:
        if not isinstance(leaf, Tracer | np.ndarray | np.generic | bool | int | float):
            raise TraceError(f"a traced function returns arrays, not {type(leaf).__name__}")
        return to_tensor(recording, leaf).value

    given = [*zip(positional_names(function, len(args)), args, strict=True), *kwargs.items()]
    _contents(given)  # refuses what holds itself
    try:
        with recording:
            passed = [(name, replace_leaves(stand_in, name, it)) for name, it in given]
            before = _contents(passed)
            returned = function(*(it for _, it in passed[: len(args)]), **dict(passed[len(args) :]))
            outputs = map_leaves(output, returned)
    except ValueError as error:
        if isinstance(error.__cause__, TraceError):  # NumPy rewords what it meets in an assignment
            raise error.__cause__ from None
        raise
    _require_unchanged(before, _contents(passed))
    updates = {
        value: cell.contents.value
        for value, cell in cells.items()
        if cell.contents.value is not value
    }
    return verify(remove_dead_code(recording.builder.finish(outputs, updates)))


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


def positional_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first `count` positional arguments. Those in `*args` are numbered."""
    if not callable(function):
        raise InputError(f"expected a function to trace, not {type(function).__name__}")
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a built-in
        parameters = []
    names = [
        it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)
    ]
    rest = next((it.name for it in parameters if it.kind is it.VAR_POSITIONAL), "args")
    return names[:count] + [f"{rest}{number}" for number in range(count - len(names))]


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

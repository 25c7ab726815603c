"""Running a function on tracers, to get its graph."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from refimpl.errors import InputError, TraceError, TruefoldError, locate
from refimpl.frontends.numpy.memory import Cell, View
from refimpl.frontends.numpy.promotion import to_tensor
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import Number, Tracer
from refimpl.ir.graph import Graph, Value
from refimpl.ir.trees import map_leaves
from refimpl.ir.types import TensorType, type_of
from refimpl.ir.verify import verify
from refimpl.passes.dead_code import remove_dead_code
from refimpl.tensor import Tensor

_PYTHON_NUMBERS = {bool: "bool", int: "int64", float: "float64"}


def trace(function: Callable[..., Any], /, *examples: Any, **named: Any) -> Graph:
    """The graph of `function`, for arguments like these.

    An example is an array, a Python number or a `TensorType`. Arrays that the function captures
    are fixed as they are now.
    """
    return trace_call(function, examples, named)


def trace_call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    fixed: Collection[str] = (),
) -> Graph:
    """As `trace`. The arguments named in `fixed` are passed as they are, and are not inputs."""
    recording = Recording()
    cells: dict[Value, Cell] = {}

    def stand_in(name: str, example: Any) -> Any:
        if name in fixed:
            return example
        tensor = Tensor(recording.builder, recording.builder.input(name, _type_of(name, example)))
        if type(example) in _PYTHON_NUMBERS:
            return Number(recording, tensor, frozenset([name]))
        row_major = not isinstance(example, np.ndarray) or example.flags.c_contiguous
        cells[tensor.value] = Cell(tensor, row_major, is_argument=True)
        return Tracer(recording, View(cells[tensor.value]), isinstance(example, np.generic))

    def output(leaf: Any) -> Value:
        if not isinstance(leaf, Tracer | np.ndarray | np.generic | bool | int | float):
            raise TraceError(f"a traced function returns arrays, not {type(leaf).__name__}")
        return to_tensor(recording, leaf).value

    try:
        with recording:
            positional = list(map(stand_in, positional_names(function, len(args)), args))
            named = {name: stand_in(name, example) for name, example in kwargs.items()}
            outputs = map_leaves(output, function(*positional, **named))
    except ValueError as error:
        if isinstance(error.__cause__, TraceError):  # NumPy rewords what it meets in an assignment
            raise error.__cause__ from None
        raise
    updates = {
        value: cell.contents.value
        for value, cell in cells.items()
        if cell.contents.value is not value
    }
    return verify(remove_dead_code(recording.builder.finish(outputs, updates)))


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


def _type_of(name: str, example: Any) -> TensorType:
    if type(example) in _PYTHON_NUMBERS:
        return TensorType(_PYTHON_NUMBERS[type(example)], ())
    if isinstance(example, TensorType):
        return example
    try:
        if not hasattr(example, "__array__") or isinstance(example, np.ma.MaskedArray):
            raise InputError(
                f"expected an array, a number or a TensorType, not {type(example).__name__}"
            )
        return type_of(np.asarray(example))
    except TruefoldError as error:
        locate(error, f"argument {name!r}", "")
        raise

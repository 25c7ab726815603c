"""Running a model whose graph depends on its inputs: one graph for each form that a call has."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from refimpl.errors import InputError
from refimpl.frontends.onnx.converters import NotKnownError, array_from_onnx, dtype_from_onnx
from refimpl.frontends.onnx.defaults import defaults_of
from refimpl.frontends.onnx.reader import Given, declared_type, passed_inputs, read_model
from refimpl.interpreter.arguments import as_array, bind_sizes
from refimpl.interpreter.backend import Backend
from refimpl.ir.graph import Value
from refimpl.ir.types import Array, TensorType, type_of

Argument = Array | tuple[Array, ...] | None

_MAX_PROGRAMS = 64


class PreparedModel(BackendRep):
    def __init__(self, model: onnx.ModelProto, backend: Backend) -> None:
        self._model, self._backend = model, backend
        #: The inputs whose values, and whose shapes, the reader has asked for.
        self._values: frozenset[str] = frozenset()
        self._shapes: frozenset[str] = frozenset()
        self._programs: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        with suppress(NotKnownError):
            self._program({})
        self._inputs = [info.name for info in passed_inputs(model)]
        self._defaults = defaults_of(model)
        self._declared = {info.name: info.type for info in model.graph.input}
        self._outputs = namedtupledict("Outputs", [info.name for info in model.graph.output])

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """`inputs` is a list or a dict. A sequence is a list, and an empty optional is None.

        A dict may also override the inputs that have an initializer.
        """
        arguments = self._arguments(inputs)
        while True:
            given = {name: self._given(name, array) for name, array in arguments.items()}
            try:
                program = self._program({name: given[name] for name in self._fixed(arguments)})
                break
            except NotKnownError as error:
                self._learn(error)
        passed = (array for name, array in arguments.items() if name not in self._values)
        return self._outputs(*program(*(array for part in passed for array in _parts(part))))

    def _fixed(self, arguments: Mapping[str, Argument]) -> list[str]:
        fixed = {*self._values, *self._shapes, *self._defaults}  # an override becomes an input
        return [name for name in arguments if name in fixed]

    def _given(self, name: str, argument: Argument) -> Given:
        if argument is None or name in self._values:
            return argument
        return tuple(map(type_of, argument)) if isinstance(argument, tuple) else type_of(argument)

    def _learn(self, error: NotKnownError) -> None:
        """Fix what the reader asked for. If that is fixed already, the model cannot be read."""

        def inputs_among(names: frozenset[str]) -> set[str]:
            # The tensors of a sequence are named "sequence[position]".
            owners = {name if name in self._declared else name.rpartition("[")[0] for name in names}
            return owners & set(self._declared)

        values, shapes = inputs_among(error.values), inputs_among(error.shapes)
        if values <= self._values and shapes <= self._shapes:
            raise error
        self._values, self._shapes = self._values | values, self._shapes | shapes

    def _program(self, given: Mapping[str, Given]) -> Callable[..., Any]:
        key = tuple((name, _key(array)) for name, array in given.items())
        program = self._programs.pop(key, None)
        self._programs[key] = program = program or self._backend.compile(
            read_model(self._model, given)
        )
        if len(self._programs) > _MAX_PROGRAMS:
            self._programs.popitem(last=False)
        return program

    def _arguments(self, inputs: Any) -> dict[str, Argument]:
        names = self._inputs
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(names):
                raise InputError(f"the model takes the inputs {names}, but got {len(listed)}")
            inputs = dict(zip(names, listed, strict=True))
        if inputs.keys() - self._defaults.keys() != set(names):
            raise InputError(f"the model takes the inputs {names}, not {list(inputs)}")
        declared = self._declared.items()
        return {name: _argument(name, it, inputs[name]) for name, it in declared if name in inputs}


def _argument(name: str, declared: onnx.TypeProto, passed: Any) -> Any:
    """What was passed, as arrays, once it is known to have the declared type."""
    kind = declared.WhichOneof("value")
    if kind == "optional_type":
        return None if passed is None else _argument(name, declared.optional_type.elem_type, passed)
    if kind == "sequence_type" or (kind is None and isinstance(passed, list)):
        if not isinstance(passed, list | tuple):
            raise InputError(f"input {name!r} must be a list of arrays")
        element = onnx.TypeProto()
        element.tensor_type.elem_type = declared.sequence_type.elem_type.tensor_type.elem_type
        return tuple(_argument(name, element, it) for it in passed)
    passed = array_from_onnx(passed) if isinstance(passed, onnx.TensorProto) else passed
    element_type = declared.tensor_type.elem_type
    dtype = dtype_from_onnx(element_type) if element_type else np.asarray(passed).dtype
    if not declared.tensor_type.HasField("shape"):
        return as_array(Value(TensorType(dtype, ()), name), passed)
    value = Value(declared_type(onnx.ValueInfoProto(name=name, type=declared)), name)
    array = as_array(value, passed)
    bind_sizes([value], [array])
    return array


def _parts(argument: Argument) -> tuple[Array, ...]:
    return argument if isinstance(argument, tuple) else () if argument is None else (argument,)


def _key(given: Given) -> Hashable:
    if isinstance(given, tuple):
        return tuple(map(_key, given))
    return (type_of(given), given.tobytes()) if isinstance(given, np.ndarray) else given


def model_of_node(node: onnx.NodeProto, opset: int | None) -> onnx.ModelProto:
    """A model of one node, whose inputs take any type."""
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name]
        for names in (node.input, node.output)
    )
    versions = {node.domain: 1, "": opset or onnx.defs.onnx_opset_version()}
    return onnx.helper.make_model(
        onnx.helper.make_graph([node], "node", inputs, outputs),
        opset_imports=[onnx.helper.make_opsetid(*it) for it in versions.items()],
    )

"""Running a model whose graph depends on its inputs: one graph for each form that a call has.

A graph serves the common case, behind checks. A call that fails one, or for which no graph can be
read, is tried with ever more of it fixed: its sizes of 0 and 1, all its sizes, its small values.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from refimpl.errors import GraphError, InputError, SizeError, TruefoldError, locate
from refimpl.frontends.onnx.converters import (
    NotKnownError,
    all_fixed,
    array_from_onnx,
    dtype_from_onnx,
)
from refimpl.frontends.onnx.defaults import defaults_of
from refimpl.frontends.onnx.interface import noted_updates
from refimpl.frontends.onnx.maps import Zipper
from refimpl.frontends.onnx.reader import (
    Given,
    declared_type,
    fixed_types,
    passed_inputs,
    read_model,
    require_supported,
)
from refimpl.interpreter.arguments import as_array, bind_sizes, has_fixed_sizes
from refimpl.interpreter.backend import Backend
from refimpl.interpreter.size_errors import explain
from refimpl.ir.dims import Dim, symbol
from refimpl.ir.graph import Graph, Value
from refimpl.ir.op import Check
from refimpl.ir.types import Array, TensorType, type_of

Argument = Array | tuple[Array, ...] | None
Compile = Callable[[Graph], Callable[..., Any]]

_REMEMBERED_SHAPES = 1024


@dataclass(frozen=True)
class Form:
    """How much of a call goes into its graph. The last two fields are those of `Context`."""

    #: The sizes up to this are fixed.
    fixed_up_to: float
    cautious: bool
    specialises: bool


GENERAL = Form(-1, cautious=False, specialises=False)
#: What is tried when the first graph does not serve, in order.
FALLBACKS = (
    Form(1, cautious=True, specialises=False),
    Form(math.inf, cautious=True, specialises=False),
    Form(math.inf, cautious=True, specialises=True),
)


@dataclass(frozen=True)
class _Request:
    form: Form
    key: Hashable
    given: Mapping[str, Given] = field(compare=False)


class _Version:
    """One reading of the model. It is compiled for the first call that passes its checks."""

    def __init__(self, model: onnx.ModelProto, compile: Compile, request: _Request) -> None:
        self._compile, form = compile, request.form
        self._program: Callable[..., Any] | None = None
        self._graph: Graph | TruefoldError
        try:
            self._graph = read_model(
                model, request.given, specialises=form.specialises, cautious=form.cautious
            )
        except (NotKnownError, GraphError) as error:
            self._graph = error

    def graph(self) -> Graph:
        if isinstance(self._graph, TruefoldError):
            raise self._graph.with_traceback(None)
        return self._graph

    def program(self) -> Callable[..., Any]:
        self._program = self._program or self._compile(self.graph())
        return self._program

    def __call__(self, arrays: Sequence[Array]) -> Any:
        if self._program is None:
            _enforce_checks(self.graph(), arrays)
        return self.program()(*arrays)


def _enforce_checks(graph: Graph, arrays: Sequence[Array]) -> None:
    """Those that the shapes of a call decide."""
    sizes = bind_sizes(graph.parameters, arrays)
    checks = {node.op: node for node in graph.nodes if isinstance(node.op, Check)}
    for check, node in checks.items():
        try:
            if not check.error and all(size in sizes for size in check.symbols()):
                check.enforce(sizes)
        except SizeError as error:
            locate(error, check.name, node.source)
            explain(error, graph, checks)
            raise


class Specialiser:
    """Runs a call in the first of `forms` that serves it. It keeps the last `limit` graphs."""

    def __init__(
        self,
        model: onnx.ModelProto,
        compile: Compile,
        forms: Sequence[Form],
        limit: int,
        dims: Mapping[str, int] | None = None,
    ) -> None:
        self._forms = forms
        self._version = lru_cache(limit)(partial(_Version, model, compile))
        self.inputs = [info.name for info in passed_inputs(model)]
        self._defaults = defaults_of(model)
        self._declared = {info.name: info.type for info in model.graph.input}
        self._fixed = fixed_types(model, dims or {})
        ranked = (info for info in model.graph.input if info.type.tensor_type.HasField("shape"))
        self._types = {info.name: declared_type(info) for info in ranked} | self._fixed
        #: For each form, the inputs whose values the reader has asked for.
        self._values = dict.fromkeys(forms, frozenset[str]())
        #: By the types of a call, the position of the form that served it last.
        self._served: dict[Hashable, int] = {}

    def prepare(self) -> None:
        """Compile the first form now, if it needs nothing of a call."""
        with suppress(NotKnownError):
            self._version(_request(self._forms[0], self._fixed)).program()

    def run(self, inputs: Any, failure: InputError | None = None) -> tuple[Any, ...]:
        """If no form serves, it raises `failure`, or else the first check that failed."""
        arguments = self._arguments(inputs)
        types = tuple((name, _type(argument)) for name, argument in arguments.items())
        refusals: list[TruefoldError] = []
        for position in range(self._served.get(types, 0), len(self._forms)):
            try:
                results = self._run_as(self._forms[position], arguments)
            except SizeError as error:
                failure = failure or error
            except (NotKnownError, GraphError) as error:
                refusals.append(error)
            else:
                if len(self._served) >= _REMEMBERED_SHAPES:
                    self._served.clear()
                self._served[types] = position
                return results
        raise failure or refusals[-1]

    def _run_as(self, form: Form, arguments: Mapping[str, Argument]) -> tuple[Any, ...]:
        types = self._types_in(form, arguments)
        while True:
            values = self._values[form]
            given = types | {name: arguments[name] for name in arguments if name in values}
            version = self._version(_request(form, given))
            passed = (argument for name, argument in arguments.items() if name not in values)
            try:
                return version([array for argument in passed for array in _parts(argument)])
            except NotKnownError as error:
                # The tensors of a sequence are named "sequence[position]".
                asked = {it if it in arguments else it.rpartition("[")[0] for it in error.values}
                if asked & arguments.keys() <= values:
                    raise
                self._values[form] = values | (asked & arguments.keys())

    def _types_in(self, form: Form, arguments: Mapping[str, Argument]) -> dict[str, Given]:
        """The types that the inputs have in this form, where those are not the declared ones."""
        arrays = {name: it for name, it in arguments.items() if isinstance(it, np.ndarray)}
        shapes: dict[str, Sequence[Dim]] = {}
        for name, array in arrays.items():
            if name in self._types:
                shapes[name] = self._types[name].shape
            elif not form.specialises:
                shapes[name] = [symbol(f"{name}_{axis}") for axis in range(array.ndim)]
        # ONNX does not hold two axes of one name to one size.
        met = {it for name in shapes for it in zip(shapes[name], arrays[name].shape, strict=True)}
        counts = Counter(dim for dim, _ in met)
        types: dict[str, Given] = {name: _type(argument) for name, argument in arguments.items()}
        for name, shape in shapes.items():
            pairs = zip(shape, arrays[name].shape, strict=True)
            types[name] = TensorType(
                arrays[name].dtype,
                (
                    size if size <= form.fixed_up_to or counts[dim] > 1 else dim
                    for dim, size in pairs
                ),
            )
            is_plain = name not in self._fixed and name not in self._defaults
            if is_plain and types[name] == self._types.get(name):
                del types[name]
        return types

    def _arguments(self, inputs: Any) -> dict[str, Argument]:
        names = self.inputs
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(names):
                raise InputError(f"the model takes the inputs {names}, but got {len(listed)}")
            inputs = dict(zip(names, listed, strict=True))
        if inputs.keys() - self._defaults.keys() != set(names):
            raise InputError(f"the model takes the inputs {names}, not {list(inputs)}")
        declared = self._declared.items()
        arguments = {
            name: _argument(name, it, inputs[name]) for name, it in declared if name in inputs
        }
        for name in arguments.keys() & self._types.keys():
            if not has_fixed_sizes(arguments[name], self._types[name]):
                bind_sizes([Value(self._types[name], name)], [arguments[name]])  # which raises
        return arguments


def depends_on_the_call(model: onnx.ModelProto, error: TruefoldError) -> bool:
    """Whether a model that `error` keeps from being one graph may be read for a given call."""
    if any(noted_updates(model)):  # the graphs would not share its state
        return False
    inputs = passed_inputs(model)
    if isinstance(error, NotKnownError):
        return any(info.name in error.values | error.shapes for info in inputs)
    return isinstance(error, GraphError | SizeError) and not all(
        all_fixed(declared_type(info).shape) for info in inputs
    )


class PreparedModel(BackendRep):
    def __init__(self, model: onnx.ModelProto, backend: Backend) -> None:
        first = Form(-1, cautious=False, specialises=True)
        # A form that does not specialise would make state of what is an output here.
        forms = [first, *(replace(form, specialises=True) for form in FALLBACKS[:-1])]
        require_supported(model)
        self._specialiser = Specialiser(model, backend.compile, forms, limit=64)
        self._specialiser.prepare()
        self._zipped = Zipper(model)
        self._outputs = namedtupledict("Outputs", [info.name for info in model.graph.output])

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """`inputs` is a list or a dict. A sequence is a list, and an empty optional is None.

        A dict may also override the inputs that have an initializer.
        """
        return self._outputs(*self._zipped(self._specialiser.run(inputs)))


def _request(form: Form, given: Mapping[str, Given]) -> _Request:
    return _Request(form, frozenset((name, _key(it)) for name, it in given.items()), given)


def _type(argument: Argument) -> TensorType | tuple[TensorType, ...] | None:
    if argument is None:
        return None
    return tuple(map(type_of, argument)) if isinstance(argument, tuple) else type_of(argument)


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
    return as_array(Value(TensorType(dtype, ()), name), passed)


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

"""The things that can be checked, and how to get their results."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl.errors import InputError
from refimpl.interpreter.arguments import as_array
from refimpl.interpreter.backend import Backend, as_backend, find_backend
from refimpl.interpreter.contract import Contract
from refimpl.interpreter.executor import Executor, on_trial
from refimpl.ir.dims import substitute
from refimpl.ir.graph import Graph, Value
from refimpl.ir.trees import flatten
from refimpl.ir.types import Array, DType, Sizes, is_float
from refimpl.oracle.calls import Call
from refimpl.oracle.sandbox import Sandbox, poison_free_memory
from refimpl.oracle.tensors import is_torch_module, to_numpy, to_torch

_NUMBERS = bool, int, float


class StructureError(Exception):
    """The candidate did not return an array in each place where the graph does, and no others."""


@dataclass(frozen=True)
class Candidate:
    contract: Contract
    #: What computes the graph, unless that has been done, and its `outputs` are all there is.
    function: Callable[..., Any] | None = None
    outputs: Any = None
    #: What can compile pieces of the graph too.
    backend: Backend | None = None

    @classmethod
    def of(cls, given: Any, graph: Graph, contract: Contract | None) -> "Candidate":
        if contract is not None and not isinstance(contract, Contract):
            raise InputError(f"contract must be a refimpl.Contract, not {type(contract).__name__}")
        backend = None
        if isinstance(given, str):
            backend = find_backend(given)
        elif hasattr(given, "compile") and (isinstance(given, type) or not callable(given)):
            backend = as_backend(given, type(given).__name__)
        elif isinstance(given, Graph):
            raise InputError("to check one graph against another, give refimpl.Interpreter(graph)")
        function = backend.compile(graph) if backend else given if callable(given) else None
        if backend and not callable(function):
            raise InputError(f"the backend gave {type(function).__name__} in place of a callable")
        declared = (
            contract,
            getattr(backend, "contract", None),
            getattr(function, "contract", None),
        )
        contract = next((it for it in declared if isinstance(it, Contract)), Contract())
        return cls(contract, function, given if function is None else None, backend)

    def state(self, graph: Graph) -> dict[Value, Array]:
        """Copies of what the graph's state holds now, so far as the candidate shows it."""
        if not graph.state:
            return {}
        is_module = is_torch_module(self.function)
        shown = self._buffers() if is_module else getattr(self.function, "state", None)
        names = shown if isinstance(shown, Mapping) else {}
        return {
            value: np.array(to_numpy(names[value.name]))
            for value in graph.state
            if value.name in names
        }

    def run(self, graph: Graph, call: Call, sizes: Sizes) -> tuple[dict[int, Array], str]:
        """The results that can be seen, by position, and in words any write that is forbidden."""
        if self.function is None:
            return _outputs(graph, self.outputs), ""
        is_program = self.backend or isinstance(self.function, Executor)

        def original(value: Value, given: Any) -> Any:
            is_written_number = value in graph.updates and not hasattr(given, "__dlpack__")
            return as_array(value, to_numpy(given)) if is_program or is_written_number else given

        pairs = zip(graph.parameters, call.inputs.values(), strict=True)
        sandbox = Sandbox({value.name: original(value, given) for value, given in pairs})
        copies = sandbox.copies
        if is_torch_module(self.function):
            copies = {
                name: to_torch(it) if hasattr(it, "__dlpack__") else it
                for name, it in copies.items()
            }
        call = Call(copies, len(copies)) if is_program else call.with_inputs(copies.values())
        passed = call.inputs
        with self.on_trial(graph):
            poison_free_memory(_output_bytes(graph, sizes), copies.values())
            results = _outputs(graph, call.apply(self.function))
            after = dict(zip(graph.parameters, copies.values(), strict=True)) | self.state(graph)
        for at, target in enumerate(graph.updates, len(graph.outputs)):
            if target in after:
                results[at] = _array(after[target], target.type.dtype)
        held = call.inputs
        for name in (name for name, it in passed.items() if held.get(name) is not it):
            return results, f"it replaces {name!r} in the container that it is given"
        return results, sandbox.damage([target.name for target in graph.updates])

    def _buffers(self) -> dict[str, Any]:
        module: Any = self.function
        return dict(module.named_buffers())

    @contextmanager
    def on_trial(self, graph: Graph) -> Iterator[None]:
        """The state of a program or of a module is put back after this block."""
        if isinstance(self.function, Executor):
            with on_trial(self.function):
                yield
            return
        before = self.state(graph) if is_torch_module(self.function) else {}
        try:
            yield
        finally:
            for value, array in before.items():
                self._buffers()[value.name].data.copy_(to_torch(array))


def _output_bytes(graph: Graph, sizes: Sizes) -> set[int]:
    """The sizes of the outputs, but for those that depend on data."""
    shapes = [[substitute(dim, sizes) for dim in value.type.shape] for value in graph.outputs]
    pairs = zip(graph.outputs, shapes, strict=True)
    counts = (value.type.dtype.itemsize * math.prod(shape) for value, shape in pairs)
    return {count for count in counts if isinstance(count, int)}


def _outputs(graph: Graph, returned: Any) -> dict[int, Array]:
    names = graph.output_names
    if isinstance(returned, Mapping) and returned.keys() == set(names):
        leaves = [returned[name] for name in names]
    else:
        leaves = list(leaves_in_order(graph.structure, returned))
    are_numbers = leaves and set(map(type, leaves)) <= set(_NUMBERS)
    if are_numbers and len(names) == 1 and graph.outputs[0].type.rank:
        leaves = [_from_numbers(returned, graph.outputs[0].type.dtype)]  # as `tolist` gives them
    if len(leaves) != len(names):
        raise StructureError(f"there are {len(leaves)} outputs, not {len(names)}")
    pairs = zip(leaves, graph.outputs, strict=True)
    return {at: _array(leaf, value.type.dtype) for at, (leaf, value) in enumerate(pairs)}


def leaves_in_order(structure: Any, returned: Any) -> Iterator[Any]:
    """The leaves of `returned`, with those of a dict in the order that the graph has them."""
    if isinstance(structure, dict) and isinstance(returned, Mapping):
        if returned.keys() != structure.keys():
            raise StructureError(f"the outputs are {list(returned)}, not {list(structure)}")
        pairs = [(part, returned[key]) for key, part in structure.items()]
    elif (
        isinstance(structure, tuple | list)
        and isinstance(returned, tuple | list)
        and len(structure) == len(returned)
    ):
        pairs = list(zip(structure, returned, strict=True))
    else:
        leaves = flatten(returned)[0]
        if leaves and structure is None:
            raise StructureError("there is an output where the specification has None")
        yield from leaves
        return
    for pair in pairs:
        yield from leaves_in_order(*pair)


def _array(leaf: Any, dtype: DType) -> Array:
    if type(leaf) in _NUMBERS:
        return _from_numbers(leaf, dtype)
    if np.ma.is_masked(leaf):
        raise StructureError("an output has masked elements")
    array = np.asarray(to_numpy(leaf))
    if array.dtype.kind in "OUS":
        raise StructureError(f"there is a {type(leaf).__name__} in place of an array")
    return array.astype(array.dtype.newbyteorder("="))  # a copy, which no later call changes


def _from_numbers(numbers: Any, dtype: DType) -> Array:
    """Python's numbers have no dtype to get wrong, unless they do not fit in the right one."""
    array = np.array(numbers)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    return converted if is_float(dtype) or np.array_equal(converted, array) else array

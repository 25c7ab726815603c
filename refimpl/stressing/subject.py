"""A specification and a kernel, and what becomes of them on one trial's arguments."""

import copy
import dataclasses
import hashlib
import logging
import math
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np

from refimpl.errors import InputError, TruefoldError
from refimpl.interpreter.arguments import as_array, bind_sizes
from refimpl.interpreter.contract import Contract
from refimpl.interpreter.executor import Executor, Interpreter
from refimpl.ir.dims import substitute
from refimpl.ir.graph import Graph
from refimpl.ir.op import Check
from refimpl.ir.trees import flatten
from refimpl.ir.types import Array, is_float
from refimpl.loading import load
from refimpl.oracle.calls import Call
from refimpl.oracle.checking import examine
from refimpl.oracle.differentiating import IN_BACKWARD
from refimpl.oracle.gradients import requested, with_gradients
from refimpl.oracle.report import Report
from refimpl.oracle.shrinking.case import Case
from refimpl.oracle.specifications import is_exported_program, read_specification
from refimpl.oracle.tensors import (
    is_jax_array,
    is_tensor,
    is_torch_module,
    is_torch_tensor,
    to_numpy,
    to_torch,
)
from refimpl.passes.decomposition import decompose
from refimpl.stressing import replay

logger = logging.getLogger("truefold.stress")

#: No value of a trial has more elements than this, or than a few times the examples' largest.
_MAX_ELEMENTS, _MAX_GROWTH = 2**18, 4

#: The families of trials whose numbers are like the examples'.
_ORDINARY = ("examples", "repeats", "sizes", "layouts")
#: Those that check gradients. At kinks and at extreme numbers, correct backward passes differ.
_DIFFERENTIATED = (*_ORDINARY, "empty")

#: The elements of each tensor that trials change, by name.
Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Trial:
    family: str
    #: In words, how it differs from the examples.
    label: str
    arrays: Arrays
    #: For those that are not laid out as their examples are.
    layouts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: The function of `replay` that adds a second call, if there is one, and that call's arrays.
    repeat: Callable[..., Callable[..., Any]] | None = None
    others: Arrays = dataclasses.field(default_factory=dict)
    strided_cotangents: bool = False


@dataclass(frozen=True)
class Slot:
    """What the tensors that stand in for an example keep of it."""

    #: The module that has `asarray` for it, or "torch".
    library: str
    #: Its axes, from the longest stride to the shortest.
    order: tuple[int, ...]
    device: str = "cpu"

    @classmethod
    def of(cls, example: Any) -> "Slot":
        if is_torch_tensor(example):
            return cls("torch", _axis_order(example.shape, example.stride()), str(example.device))
        if isinstance(example, np.ndarray):
            return cls("numpy", _axis_order(example.shape, example.strides))
        package = type(example).__module__.partition(".")[0]
        return cls("jax.numpy" if is_jax_array(example) else package, tuple(range(example.ndim)))

    @property
    def has_strides(self) -> bool:
        return self.library in ("numpy", "torch")

    def tensor(self, array: Array, layout: str = "") -> Any:
        view = replay.placed(array, layout, self.order)
        if self.library == "torch":
            return replay.on_torch(view, self.device)
        return import_module(self.library).asarray(view)


def _axis_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """An axis that is broadcast, or has one element, has no say and keeps its place."""
    real = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    moved = iter(sorted(real, key=lambda axis: -abs(strides[axis])))
    return tuple(next(moved) if axis in real else axis for axis in range(len(shape)))


class Subject:
    def __init__(
        self,
        specification: Any,
        kernel: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        contract: Contract | None,
        gradients: bool,
    ) -> None:
        if not callable(kernel) or isinstance(kernel, type):
            raise InputError(
                f"the kernel must be a function, a module or a program, not {kernel!r}. "
                "To test a backend, use refimpl.fuzz"
            )
        if isinstance(specification, str | os.PathLike):
            specification = load(specification)
        self.graph, self.call = read_specification(specification, kernel, args, kwargs)
        is_fixed = isinstance(specification, Graph) or is_exported_program(specification)
        #: As the user gave it. The calls go to a copy if they would change its state.
        self.kernel = kernel
        self._specification, self._gradients = specification, gradients
        self._function, self._kernel = None if is_fixed else specification, kernel
        if self.graph.state:
            self._function, self._kernel = map(copy.deepcopy, (self._function, kernel))
        declared = getattr(kernel, "contract", None)
        self.contract = (
            declared if contract is None and isinstance(declared, Contract) else contract
        )
        tensors = {name: it for name, it in self.call.inputs.items() if is_tensor(it) and it.ndim}
        if not tensors:
            raise InputError("there is nothing to vary: no example is an array with an axis")
        self.slots = {name: Slot.of(tensor) for name, tensor in tensors.items()}
        self.examples = {name: np.array(to_numpy(it), order="C") for name, it in tensors.items()}
        self._graphs = {_signature(self.examples): self.graph}
        self._limit = max(_MAX_ELEMENTS, _MAX_GROWTH * self._largest_value(self.examples))
        # Exporting takes far longer than running does, so PyTorch code is asked by running it.
        is_torch = is_torch_module(specification) or any(map(is_torch_tensor, tensors.values()))
        self._runs_eagerly = is_torch and not is_fixed
        self._runs_eagerly &= self.is_defined(Trial("", "", self.examples))

    @property
    def written(self) -> list[int]:
        """The positions, among the inputs, of those that the specification writes to."""
        return list(self.graph.written.values())

    @property
    def uses_autograd(self) -> bool:
        has_tensors = any(slot.library == "torch" for slot in self.slots.values())
        return self._gradients and (has_tensors or is_torch_module(self.kernel))

    def has_gradients(self, trial: Trial) -> bool:
        return self._gradients and trial.family in _DIFFERENTIATED

    def inputs(self, arrays: Arrays, layouts: Mapping[str, str] = {}) -> list[Any]:
        """Fresh tensors for `arrays`, among the inputs that no trial changes."""
        return [
            self.slots[name].tensor(arrays[name], layouts.get(name, ""))
            if name in arrays
            else copy.deepcopy(example.detach() if is_torch_tensor(example) else example)
            for name, example in self.call.inputs.items()
        ]

    def call_for(self, trial: Trial) -> Call:
        return self.call.with_inputs(self.inputs(trial.arrays, trial.layouts))

    def graph_for(self, trial: Trial, afresh: bool = False) -> Graph:
        if self._function is None:
            return self.graph
        if (key := _signature(trial.arrays)) in self._graphs and not afresh:
            return self._graphs[key]
        if not afresh and (general := self._general) and self._suits(general, trial.arrays):
            return general
        call = self.call_for(trial)
        graph, _ = read_specification(self._function, self._kernel, call.args, call.kwargs)
        return graph if afresh else self._graphs.setdefault(key, graph)

    @cached_property
    def _general(self) -> Graph | None:
        """PyTorch code with symbols for its sizes, since each export takes a third of a second."""
        if self._function is None or not self._runs_eagerly:
            return None
        from refimpl.oracle.torch_code import export

        try:
            return export(self._function, self.call, any_sizes=True)
        except TruefoldError:
            return None

    def _suits(self, graph: Graph, arrays: Arrays) -> bool:
        try:
            sizes = bind_sizes(graph.parameters, self._host_arrays(arrays))
            for op in (node.op for node in graph.walk() if isinstance(node.op, Check)):
                if all(symbol in sizes for symbol in op.symbols()):
                    op.enforce(sizes)
        except InputError:
            return False
        return True

    def _host_arrays(self, arrays: Arrays) -> list[Array]:
        given = map(to_numpy, {**self.call.inputs, **arrays}.values())
        return [np.array(array) for array in map(as_array, self.graph.parameters, given)]

    def is_defined(self, trial: Trial) -> bool:
        """Whether the specification takes these arguments. If not, the kernel never sees them."""
        try:
            if self._runs_eagerly:
                assert self._function is not None
                inputs = self.inputs(trial.arrays, trial.layouts)
                on_host = (it.cpu() if is_torch_tensor(it) else it for it in inputs)
                self._apply(self._function, *on_host)
            else:
                Interpreter(self.graph_for(trial))(*self._host_arrays(trial.arrays))
        except Exception:  # whatever the user's function raises
            return False
        return True

    def could_fit(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        return max(map(math.prod, shapes.values())) <= self._limit

    def fits(self, trial: Trial) -> bool:
        """Whether checking it takes little more than checking the examples does."""
        is_read = self._general is not None and self._suits(self._general, trial.arrays)
        if self._runs_eagerly and not is_read and not self.is_defined(trial):
            return False  # an export that fails is slow, and logs its traceback
        try:
            return self._largest_value(trial.arrays) <= self._limit
        except Exception:  # the specification does not take these sizes
            return False

    def _largest_value(self, arrays: Arrays) -> int:
        graph = decompose(self.graph_for(Trial("", "", arrays)))
        sizes = bind_sizes(graph.parameters, self._host_arrays(arrays))
        values = [*graph.inputs, *(value for node in graph.walk() for value in node.outputs)]
        counts = (substitute(value.type.size, sizes) for value in values)
        return max(count for count in counts if isinstance(count, int))

    def _apply(self, function: Callable[..., Any], *inputs: Any) -> Any:
        if isinstance(function, Executor):
            return function(*map(to_numpy, inputs))
        if is_torch_module(function):
            inputs = tuple(to_torch(it) if is_tensor(it) else it for it in inputs)
        return self.call.with_inputs(inputs).apply(function)

    def run(self, *inputs: Any) -> Any:
        return self._apply(self._kernel, *inputs)

    def refusal(self, trial: Trial) -> str:
        """What the kernel raises on these arguments, if anything."""
        logger.debug("calling the kernel: %s", trial.label)
        try:
            self.run(*self.inputs(trial.arrays, trial.layouts))
        except Exception as error:
            return _first_line(error)
        return ""

    def examine_examples(self) -> Report:
        """The oracle's report on the call just as the user made it."""
        return self._report(self.graph, self._kernel, self.call, self._gradients, blame=False)

    def examine(self, trial: Trial, blame: bool = False, afresh: bool = False) -> Report:
        """The oracle's report. The kernel's own errors pass through."""
        logger.debug("checking the kernel: %s", trial.label)
        graph, call, kernel = self.graph_for(trial, afresh), self.call_for(trial), self._kernel
        if trial.repeat:
            extra = [self.written] if trial.repeat is replay.on_used_storage else []
            kernel = trial.repeat(self.run, lambda: self.inputs(trial.others), *extra)
        elif trial.strided_cotangents:
            kernel = replay.with_strided_cotangents(self.run)
        if kernel is not self._kernel:
            call = Call(call.inputs, len(call.inputs))
        report = self._report(graph, kernel, call, self.has_gradients(trial), blame)
        if trial.family == "empty" and report.kind == "nothing":
            return Report("pass")  # the shapes and dtypes are right, and that is all there is
        return report

    def _report(
        self, graph: Graph, kernel: Any, call: Call, gradients: bool, blame: bool
    ) -> Report:
        report = examine(graph, kernel, call, self.contract, blame=blame)
        if not gradients:
            return report
        varying, owners = requested(self.call), (self._specification, self._kernel)
        return with_gradients(
            report, graph, kernel, call, self.contract, varying=varying, owners=owners, blame=blame
        )

    def outcome(self, trial: Trial) -> Report | str | None:
        """A report, or the kernel's refusal, or None if the specification has no answer."""
        if not self.is_defined(trial) or (
            trial.others and not self.is_defined(Trial("", "", trial.others))
        ):
            return None
        try:
            report = self.examine(trial)
            if report.failed and trial.layouts:  # what the specification means may turn on them
                report = self.examine(trial, afresh=True)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # what they hold may upset the next call
            alone = [trial, *([Trial("", "", trial.others)] if trial.others else [])]
            if refusal := next(filter(None, map(self.refusal, alone)), ""):
                return refusal
            if IN_BACKWARD in getattr(error, "__notes__", ()):
                single = dataclasses.replace(trial, repeat=None, others={})
                if not trial.repeat or isinstance(self.outcome(single), str):
                    return _first_line(error)
            elif isinstance(error, TruefoldError):
                return None
            if not trial.repeat:
                raise
            return Report("wrong", "error", f"it raises {error!r}, which no single call does")
        return None if report.failed and self._is_beyond(trial, report) else report

    def _is_beyond(self, trial: Trial, report: Report) -> bool:
        """Whether it is the specification that has broken down on the trial's extreme numbers.

        Its NaN binds the kernel only in that a NaN in the inputs must not vanish altogether.
        """
        if (worst := report.worst) is None or trial.family in _ORDINARY:
            return False
        is_given_nan = any(map(_has_nan, trial.arrays.values()))
        graph = self.graph_for(trial)
        values = Case(graph, self._host_arrays(trial.arrays)).run(math.inf).values
        gives_nan = any(_has_nan(values[value]) for value in graph.results)
        # An index that was chosen among NaNs, as by a top-k, means no more than they do.
        if not math.isfinite(worst.expected) or (gives_nan and isinstance(worst.expected, int)):
            return not (is_given_nan and self._gives_only_finite(trial))
        if not math.isfinite(worst.got):
            return not is_given_nan and gives_nan
        return any(  # a step overflows, and what comes of that is no better than the kernel's
            node.inputs
            and all(_is_finite(values[value]) for value in node.inputs)
            and not all(_is_finite(values[value]) for value in node.outputs)
            for node in graph.nodes
        )

    def _gives_only_finite(self, trial: Trial) -> bool:
        inputs = self.inputs(trial.arrays, trial.layouts)
        results = [*flatten(self.run(*inputs))[0], *(inputs[at] for at in self.written)]
        return all(_is_finite(np.asarray(to_numpy(result))) for result in results)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0].rstrip(": ")


def _has_nan(array: Array) -> bool:
    return bool((array != array).any())


def _is_finite(array: Array) -> bool:
    return not is_float(array.dtype) or bool(np.isfinite(array).all())


def _signature(arrays: Arrays) -> tuple[Any, ...]:
    """What the specification's graph may depend on: the shapes, and the values of integers."""
    exact = b"".join(array.tobytes() for array in arrays.values() if array.dtype.kind in "biu")
    return (*(array.shape for array in arrays.values()), hashlib.sha256(exact).digest())

"""A graph that is compiled for a GPU, and what it does at each call."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from fastpath.compile_scope import compile_again, compile_scope
from fastpath.cuda.arrays import DeviceArray, borrow, is_on_device, like
from fastpath.cuda.device import DEFAULT_STREAM, Device
from fastpath.cuda.discovery import find_device
from fastpath.cuda.generation import plan_for_gpu
from fastpath.cuda.running import LoadedPlan, uninterrupted
from fastpath.listing import listing
from fastpath.plan.planning import REGION_PASSES, Plan
from refimpl.debugging.printer import active_watcher
from refimpl.debugging.stepping import Stepper
from refimpl.errors import InputError
from refimpl.interpreter.arguments import as_array, bind_sizes, by_position, require_writable
from refimpl.interpreter.backend import Progress
from refimpl.interpreter.executor import Executor, merge_named, with_plain_regions
from refimpl.ir.graph import Graph, Value
from refimpl.ir.trees import map_leaves
from refimpl.ir.types import Array, Sizes
from refimpl.loops.kernel import Kernel


@compile_scope()
def compile_for(device: Device, graph: Graph, progress: Progress = iter) -> "CudaProgram":
    return CudaProgram(plan_for_gpu(graph, target=device.target), device, progress)


def _restore(graph: Graph) -> "CudaProgram":
    with compile_scope():
        return compile_again(compile_for, find_device(), graph)


class CudaProgram(Executor):
    """It takes arrays from the host or the device. Results are on the device if any input was.

    Weights, state and the arena stay on the device.
    """

    threads = 1

    def __init__(self, plan: Plan, device: Device, progress: Progress = iter) -> None:
        super().__init__(plan.typed)
        self.device, self._loaded = device, LoadedPlan(plan, device, progress)
        self._state = {value: self._upload(array) for value, array in plan.typed.state.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._plan.folded,), ({}, self.state)

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Array]]) -> None:
        super().__setstate__(saved)
        self._state = {value: self._upload(array) for value, array in self._state.items()}

    def __call__(self, /, *arrays: Any, inputs: Any = None, **named: Any) -> Any:
        """Run the graph. `inputs` is a dict for names that cannot be keywords."""
        graph = self.graph
        arguments = by_position(graph, arrays, merge_named(inputs, named))
        bound = dict(
            zip(graph.parameters, map(self._accept, graph.parameters, arguments), strict=True)
        )
        sizes = bind_sizes(graph.parameters, list(bound.values()))
        if graph.updates:
            pairs = zip(bound.values(), arguments, strict=True)
            require_writable(
                graph, [array.outline() if is_on_device(array) else given for array, given in pairs]
            )
        with self._turn:
            current = bound | self._state
            given = [current[value] for value in graph.inputs]
            commit = partial(self._commit, arguments, bound)
            results: Sequence[Any]
            if active_watcher():
                results = self._run(list(map(np.asarray, given)), sizes)
                with uninterrupted():
                    commit(results)
            elif graph.updates:
                results = self._loaded.run_and_commit(list(map(self._upload, given)), sizes, commit)
            else:
                results = self._execute(given, sizes)
        example = next(filter(is_on_device, arguments), None)
        outputs = self._hand_over(results[: len(graph.outputs)], example)
        return map_leaves(outputs.__getitem__, graph.structure)

    def _commit(
        self, arguments: Sequence[Any], bound: dict[Value, Any], results: Sequence[Any]
    ) -> None:
        graph = self.graph
        for target, result in zip(graph.updates, results[len(graph.outputs) :], strict=True):
            if target in graph.state:
                self._state[target] = self._upload(result)
            elif isinstance(written := bound[target], DeviceArray):
                if written is not result:
                    written.assign(result)
            else:
                arguments[graph.written[target]][...] = np.asarray(result)

    def _hand_over(self, results: Sequence[Any], example: Any) -> list[Any]:
        if example is None:
            return list(map(np.asarray, results))
        arrays = list(map(self._upload, results))
        # A copy to the device only joins the queue, and the caller may go on with another stream.
        self.device.wait_for(DEFAULT_STREAM)
        return [like(example, array) for array in arrays]

    @property
    def state(self) -> dict[str, Array]:
        with self._turn:  # a call may have committed only some of its updates
            return {value.name: np.asarray(array) for value, array in self._state.items()}

    def _accept(self, value: Value, argument: Any) -> Any:
        if not is_on_device(argument):
            return as_array(value, argument)
        array = borrow(self.device, value.name, argument)
        if array.dtype != value.type.dtype:
            raise InputError(
                f"input {value.name!r} must have dtype {value.type.dtype}, not {array.dtype}"
            )
        return array

    def _upload(self, array: Any) -> Any:
        """To `Executor`, a `DeviceArray` passes for an array."""
        return DeviceArray.of(self.device, array)

    @property
    def _plan(self) -> Plan:
        return self._loaded.plan

    def __repr__(self) -> str:
        where = type(self.device).__name__.lower()
        return f"<CudaProgram of {len(self.kernels)} launch(es) on a {where}: {self.graph!r}>"

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel for launch in self._plan.launches]

    @property
    def code(self) -> str:
        return listing(self._plan, [source.text for source in self._loaded.sources.values()])

    def _execute(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        return cast(list[Array], self._loaded.run(list(map(self._upload, arrays)), sizes))

    def _execute_stepwise(
        self, arrays: Sequence[Array], sizes: Sizes, stepper: Stepper
    ) -> list[Array]:
        return list(
            map(np.asarray, self._loaded.run(list(map(self._upload, arrays)), sizes, stepper))
        )


@with_plain_regions.register
@compile_scope()
def _(program: CudaProgram) -> Executor | None:
    if not (plan := program._plan).has_regions:
        return None
    target = program.device.target
    plain = compile_again(plan_for_gpu, plan.folded, without=REGION_PASSES, target=target)
    return CudaProgram(plain, program.device)

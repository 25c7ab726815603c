"""A graph that is compiled for a GPU, and what it does at each call."""

import contextvars
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from fastpath.compile_scope import compile_scope
from fastpath.cuda.arrays import DeviceArray, borrow, is_on_device, like
from fastpath.cuda.device import DEFAULT_STREAM, Device, find_device
from fastpath.cuda.generation import BACKEND, plan_for_gpu
from fastpath.cuda.running import LoadedPlan
from fastpath.listing import listing
from fastpath.plan.narrow import view_as_bytes
from fastpath.plan.planning import Plan
from fastpath.plan.stages import Stage, cut_into_stages
from refimpl.debugging.printer import active_watcher
from refimpl.debugging.stepping import Stepper
from refimpl.errors import InputError
from refimpl.interpreter.arguments import as_array, bind_sizes, by_position, require_writable
from refimpl.interpreter.backend import Progress
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.interpreter.executor import Executor, merge_named
from refimpl.ir.graph import Graph, Value
from refimpl.ir.op import BindSize
from refimpl.ir.trees import map_leaves
from refimpl.ir.types import BOOL, Array, Sizes, is_narrow
from refimpl.locks import delaying_forks
from refimpl.loops.kernel import Kernel
from refimpl.ops.precision import stamp
from refimpl.passes.custom_kernels import choose_kernels
from refimpl.passes.folding import constant_fold


@compile_scope()
def compile_for(device: Device, graph: Graph, progress: Progress = iter) -> "CudaExecutor":
    values = (*graph.inputs, *graph.results)
    if graph.bound_symbols or any(is_narrow(it.type.dtype) for it in values):
        return CudaPipeline(graph, device, progress)
    return CudaProgram(plan_for_gpu(graph), device, progress)


def _restore(graph: Graph) -> "CudaExecutor":
    """In an empty context, a precision scope has no say."""
    with compile_scope():
        return contextvars.Context().run(compile_for, find_device(), graph)


def _despite_ctrl_c(action: Callable[[], None]) -> None:
    """Ctrl-C is raised only once `action` has run to its end. It must be safe to start again."""
    try:
        action()
    except KeyboardInterrupt:
        _despite_ctrl_c(action)
        raise


class CudaExecutor(Executor):
    """It takes arrays from either side. Results are on the device if any input was.

    Weights, state and the arena stay on the device.
    """

    threads = 1

    def __init__(self, graph: Graph, source: Graph, device: Device) -> None:
        """`source` is the graph that a copy or a pickle is compiled from."""
        super().__init__(graph)
        self.device, self._source = device, source
        self._state = {it: self._upload(array) for it, array in graph.state.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._source,), ({}, self.state)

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
                graph, [it.outline() if is_on_device(it) else given for it, given in pairs]
            )
        with self._turn:
            current = bound | self._state
            given = [current[value] for value in graph.inputs]
            results = self._run(list(map(np.asarray, given)) if active_watcher() else given, sizes)
            with delaying_forks():
                _despite_ctrl_c(partial(self._commit, arguments, bound, results))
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
                written.assign(result)
            else:
                arguments[graph.written[target]][...] = np.asarray(result)

    def _hand_over(self, results: Sequence[Any], example: Any) -> list[Any]:
        if example is None:
            return list(map(np.asarray, results))
        arrays = list(map(self._upload, results))
        # A copy to the device only joins the queue, and the caller may go on with another stream.
        self.device.wait_for(DEFAULT_STREAM)
        return [like(example, it) for it in arrays]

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


class CudaProgram(CudaExecutor):
    def __init__(self, plan: Plan, device: Device, progress: Progress = iter) -> None:
        super().__init__(plan.graph, plan.folded, device)
        self._loaded = LoadedPlan(plan, device, progress)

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
        return _code(self._loaded)

    def _execute(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        return cast(list[Array], self._loaded.run(list(map(self._upload, arrays)), sizes))

    def _execute_stepwise(
        self, arrays: Sequence[Array], sizes: Sizes, stepper: Stepper
    ) -> list[Array]:
        return list(
            map(np.asarray, self._loaded.run(list(map(self._upload, arrays)), sizes, stepper))
        )


class CudaPipeline(CudaExecutor):
    """For sizes that depend on data, and for narrow dtypes. Only the sizes come to the host."""

    def __init__(self, graph: Graph, device: Device, progress: Progress = iter) -> None:
        super().__init__(graph, stamp(graph), device)
        if any(node.op.name == "custom_call" for node in graph.walk()):
            choose_kernels(constant_fold(graph), BACKEND)  # so that one error covers every stage
        self._stages: list[tuple[Stage, LoadedPlan]] = [
            (stage, LoadedPlan(plan_for_gpu(stage.graph), device, progress))
            for stage in cut_into_stages(graph)
        ]

    def __repr__(self) -> str:
        return f"<CudaPipeline of {len(self._stages)} stage(s): {self.graph!r}>"

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel for _, loaded in self._stages for launch in loaded.plan.launches]

    @property
    def code(self) -> str:
        return "\n\n".join(_code(loaded) for _, loaded in self._stages)

    def _execute(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        values = dict(zip(self.graph.inputs, map(self._upload, arrays), strict=True))
        sizes = dict(sizes)
        for stage, loaded in self._stages:
            taken = [view_as_bytes(values[value]) for value in stage.taken]
            taken += [np.empty((0, sizes[symbol]), BOOL) for symbol in stage.symbols]
            found = loaded.run(list(map(self._upload, taken)), sizes)
            results = [
                it.view(value.type.dtype) for value, it in zip(stage.given, found, strict=True)
            ]
            values.update(zip(stage.given, results, strict=True))
            for node in stage.binders:
                assert isinstance(node.op, BindSize)
                evaluate_node(node, [size := np.asarray(values[node.inputs[0]])], sizes)
                sizes[node.op.symbol] = int(size)
        return cast(list[Array], results)


def _code(loaded: LoadedPlan) -> str:
    return listing(loaded.plan, [source.text for source in loaded.sources.values()])

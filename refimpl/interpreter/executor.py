"""What all ways of running a graph share: arguments, state, updates and the returned structure."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, singledispatch
from operator import setitem
from typing import Any

import numpy as np

from refimpl.composites.overridable import overridable_names, with_overrides
from refimpl.debugging.printer import active_watcher
from refimpl.debugging.stepping import Stepper, Watcher
from refimpl.errors import InputError, SizeError, UnsupportedError
from refimpl.interpreter.arguments import as_array, bind_sizes, by_position, require_writable
from refimpl.interpreter.contract import Contract
from refimpl.interpreter.evaluation import evaluate_graph
from refimpl.interpreter.size_errors import explain
from refimpl.ir.graph import Graph
from refimpl.ir.op import Check
from refimpl.ir.trees import map_leaves
from refimpl.ir.types import Array, Sizes
from refimpl.locks import cached_property, fork_safe_lock, holding, run_atomically
from refimpl.loops.handlers import V
from refimpl.ops.custom import reference_of, require_for_each_call
from refimpl.ops.precision import settings, stamp

#: From the results of a run to the steps that commit its updates, for `run_atomically`.
Commit = Callable[[Sequence[Array]], list[Callable[[], None]]]


def require_graph(graph: Any) -> Graph:
    if not isinstance(graph, Graph):
        raise InputError(
            f"expected a graph, not {type(graph).__name__}. Make one with refimpl.trace, "
            "load, from_onnx or from_torch"
        )
    return graph


class Executor:
    """A callable graph. A subclass says how to compute the results, in `_execute`.

    Users hold executors, so what only truefold needs of one is in the functions below the class.
    """

    #: What the oracle holds it to.
    contract = Contract.strict()

    def __init__(self, graph: Graph) -> None:
        #: What a call takes, keeps and returns. Its nodes are not read.
        self._interface = require_graph(graph)
        self._state = dict(graph.state)
        self._turn = fork_safe_lock()
        self._with_overrides: dict[frozenset[str], Executor | None] = {}

    @property
    def graph(self) -> Graph:
        return self._interface

    def __call__(self, /, *arrays: Any, inputs: Any = None, **named: Any) -> Any:
        """Run the graph. `inputs` is a dict for names that cannot be keywords."""
        graph = self._interface
        arguments: Sequence[Any] = arrays
        if named or inputs is not None or len(arrays) != len(graph.parameters):
            named = merge_named(inputs, named)
            if len(arrays) + len(named) > len(graph.parameters) and (
                other := self._overriding(named)
            ):
                return self._call_through(other, arrays, named)
            arguments = by_position(graph, arrays, named)
        try:
            return self._call(arguments)
        except SizeError as error:
            explain(error, graph, self._size_checks())
            raise

    def _overriding(self, named: Mapping[str, Any]) -> "Executor | None":
        """One that also takes the named inputs that have a default, if there are such."""
        key = frozenset(named.keys() - {value.name for value in self._interface.parameters})
        if key and key not in self._with_overrides:
            graph = self._with_defaults()
            if key <= overridable_names(graph):
                self._with_overrides[key] = another_like(self, with_overrides(graph, key))
        return self._with_overrides.get(key)

    def _with_defaults(self) -> Graph:
        """Its graph before anything made constants of the inputs that have a default."""
        return self.graph

    def _call_through(
        self, other: "Executor", arrays: Sequence[Any], named: Mapping[str, Any]
    ) -> Any:
        """Call `other` in this one's stead, on this one's state."""
        if not self._state:
            return other(*arrays, inputs=named)
        with self._turn:
            before = {value.name: array.copy() for value, array in self._state.items()}
            other._state = {value: before[value.name] for value in other._state}
            result, after = other(*arrays, inputs=named), other.state
            self._state = {value: after[value.name] for value in self._state}
        return result

    def _size_checks(self) -> list[Check]:
        return [node.op for node in self.graph.walk() if isinstance(node.op, Check)]

    def _call(self, arguments: Sequence[Any]) -> Any:
        graph = self._interface
        bound, sizes = self._bind(arguments)
        if not graph.updates and not graph.state:
            return map_leaves(self._run(bound, sizes).__getitem__, graph.structure)

        if graph.written:
            require_writable(graph, arguments)
        commit = partial(self._commit_steps, arguments)
        results = holding(self._turn, self._run_with_state, bound, sizes, commit)
        return map_leaves(results.__getitem__, graph.structure)

    def _run_with_state(self, given: Sequence[Array], sizes: Sizes, commit: Commit) -> list[Array]:
        if state := self._state:
            passed, inputs = iter(given), self._interface.inputs
            given = [state[value] if value in state else next(passed) for value in inputs]
        if _watcher() is None:
            return self._execute_and_commit(given, sizes, commit)
        run_atomically(commit(results := self._run(given, sizes)))
        return results

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """A copy or a pickle goes on from the state as it is now."""
        return {name: value for name, value in vars(self).items() if name != "_state"}, self.state

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Array]]) -> None:
        attributes, state = saved
        vars(self).update(attributes)
        # An unpickled array may be read-only, or share its memory with the original.
        self._state = {value: np.array(state[value.name]) for value in self._interface.state}

    @property
    def state(self) -> dict[str, Array]:
        """A copy of what the graph's state holds now, by name."""
        return holding(  # a call may be changing it in place
            self._turn, lambda: {value.name: array.copy() for value, array in self._state.items()}
        )

    @property
    def _plan(self) -> Any:
        """The `Steps` that a call takes, if it is one list of launches."""
        return None

    def _run(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        if (watcher := _watcher()) is None:
            return self._execute(arrays, sizes)
        shown = (self._plain or self) if watcher._enters_loops else self
        with V.set_interpreter_handler(self), watcher.watching(arrays, sizes) as watcher:
            return shown._execute_stepwise(arrays, sizes, Stepper(shown.graph, watcher))

    @cached_property
    def _plain(self) -> "Executor | None":
        return with_plain_regions(self)

    def _commit_steps(
        self, arguments: Sequence[Any], results: Sequence[Array]
    ) -> list[Callable[[], None]]:
        graph = self._interface
        steps: list[Callable[[], None]] = []
        for position, target in enumerate(graph.updates, len(graph.outputs)):
            result = results[position]
            if target in self._state:
                steps.append(partial(setitem, self._state, target, result))
            elif result is not (argument := arguments[graph.written[target]]):
                steps.append(partial(np.asarray(argument).__setitem__, ..., result))
        return steps

    def _bind(self, arguments: Sequence[Any]) -> tuple[list[Array], Sizes]:
        arrays = list(map(as_array, self._interface.parameters, arguments))
        return arrays, bind_sizes(self._interface.parameters, arrays)

    def _execute(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        """The outputs and then the updates, as new arrays that share no memory with anything."""
        raise NotImplementedError

    def _execute_and_commit(
        self, arrays: Sequence[Array], sizes: Sizes, commit: Commit
    ) -> list[Array]:
        """`_execute`, with all of its updates made or, if it fails or is interrupted, none."""
        run_atomically(commit(results := self._execute(arrays, sizes)))
        return results

    def _execute_stepwise(
        self, arrays: Sequence[Array], sizes: Sizes, stepper: Stepper
    ) -> list[Array]:
        """`_execute`, with every launch made through `stepper`."""
        raise UnsupportedError(f"{type(self).__name__} cannot show its launches to a watcher")


def _watcher() -> Watcher | None:
    watcher = active_watcher()
    return None if watcher is None or V.interpreter else watcher  # a watcher's own runs are unseen


def signature_of(executor: Executor) -> Graph:
    """Its graph, perhaps without the nodes, which a program from the cache would have to read."""
    return executor._interface


def plan_of(executor: Executor) -> Any:
    return executor._plan


@contextmanager
def on_trial(executor: Executor) -> Iterator[None]:
    """What calls in this block do to the state is undone after it."""
    with executor._turn:
        before = {value: array.copy() for value, array in executor._state.items()}
    try:
        yield
    finally:
        executor._state = before


def results_of(executor: Executor, arrays: Sequence[Array]) -> list[Array]:
    """The outputs and then the updates, given an array for each input, state too."""
    return executor._execute(arrays, bind_sizes(executor._interface.inputs, arrays))


@singledispatch
def with_plain_regions(executor: Executor) -> Executor | None:
    """Its kernels again, with none that is a whole loop or branch. None if it has no such."""
    return None


@singledispatch
def another_like(executor: Executor, graph: Graph) -> Executor | None:
    """An executor of the same kind and settings for `graph`. None if this kind cannot make one."""
    return Interpreter(graph) if isinstance(executor, Interpreter) else None


def stepwise_form(executor: Executor) -> Executor:
    """The executor whose launches show every step of a loop. It is compiled only once."""
    return executor._plain or executor


def rehearse(executor: Executor, arrays: Sequence[Array], watcher: Watcher) -> list[Array]:
    """`results_of`, under watch and on copies."""
    graph, arrays = executor.graph, [np.array(array, order="C") for array in arrays]
    sizes = bind_sizes(graph.inputs, arrays)
    return executor._execute_stepwise(arrays, sizes, Stepper(graph, watcher))


def merge_named(inputs: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    if inputs is not None and not isinstance(inputs, Mapping):
        return {**named, "inputs": inputs}  # the graph may well have an input of that name
    for name in named.keys() & (inputs or {}).keys():
        raise InputError(f"input {name!r} is given twice")
    return {**(inputs or {}), **named}


class Interpreter(Executor):
    """A callable that evaluates `graph` with NumPy, and keeps its state between calls."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        require_for_each_call(graph, lambda _, call: reference_of(call.signature))

    def __repr__(self) -> str:
        return f"<Interpreter of {self.graph!r}>"

    def _execute_stepwise(
        self, arrays: Sequence[Array], sizes: Sizes, stepper: Stepper
    ) -> list[Array]:
        return self._execute(arrays, sizes, stepper)

    def _execute(
        self, arrays: Sequence[Array], sizes: Sizes, stepper: Stepper | None = None
    ) -> list[Array]:
        graph = stamp(self.graph) if settings.get() else self.graph
        return [
            np.array(array, order="C") for array in evaluate_graph(graph, arrays, sizes, stepper)
        ]


def run(graph: Graph, /, *arrays: Any, inputs: Any = None, **named: Any) -> Any:
    """Evaluate `graph` once, from its initial state."""
    return Interpreter(graph)(*arrays, inputs=inputs, **named)

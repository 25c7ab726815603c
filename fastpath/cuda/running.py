"""A plan whose kernels and weights are on a device, and its runs.

The host queues the launches and never waits between them. It reads the status at the end, and
where a branch or a loop needs a value.
"""

import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from weakref import WeakValueDictionary

import numpy as np

from fastpath.cuda.arrays import DeviceArray
from fastpath.cuda.device import Device, Memory
from fastpath.cuda.generation import generate_all
from fastpath.cuda.source import AXIS_SIZE, BAD_INDEX, FAILED_CHECK, KernelSource
from fastpath.plan.memory import aligned
from fastpath.plan.overwriting import only_copies
from fastpath.plan.planning import Plan
from refimpl.debugging.stepping import Stepper
from refimpl.errors import BadIndexError, locate
from refimpl.interpreter.backend import Progress
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.ir.dims import Dim, substitute
from refimpl.ir.graph import Value
from refimpl.ir.op import Check
from refimpl.ir.types import INT64, Array, Sizes
from refimpl.locks import fork_safe_lock
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Guard, Jump

_REMEMBERED_SIZES = 512
#: The weights on each device. Whoever holds one also holds the host's array, and so its address.
_uploaded: WeakValueDictionary[Hashable, DeviceArray] = WeakValueDictionary()


@dataclass(frozen=True)
class _Call:
    """A launch, for certain sizes. Its scratch arrays follow the slots of the arena."""

    blocks: int
    scratch: list[Memory]
    numbers: list[int]


@dataclass(frozen=True)
class _Layout:
    """All that depends on the sizes. Addresses here count from the start of the arena."""

    arena_bytes: int
    slots: list[int]
    bytes_of: dict[Value, int]
    calls: dict[int, _Call]


class LoadedPlan:
    def __init__(self, plan: Plan, device: Device, progress: Progress = iter) -> None:
        self.plan, self.device = plan, device
        positions = [at for at, step in enumerate(plan.steps) if isinstance(step, Launch)]
        #: By the position of each launch among the steps.
        self.sources = dict(zip(positions, generate_all(plan, device.target), strict=True))
        distinct = list(dict.fromkeys(self.sources.values()))
        launchers = {source: device.load(source) for source in progress(distinct)}
        self.launchers = {at: launchers[source] for at, source in self.sources.items()}
        self.copies = {
            at for at, it in zip(positions, plan.launches, strict=True) if only_copies(it.kernel)
        }
        #: The node to blame for each check of an index, through all the launches.
        self.indexers = [node for launch in plan.launches for node in launch.indexers]
        used = {*plan.holders, *(value for step in plan.steps for value in step.values)}
        self.weights = {
            value: _weight(device, array)
            for value, array in plan.constants.items()
            if value in used
        }
        self.status = DeviceArray.empty(device, INT64, (3,))
        self.layout = lru_cache(_REMEMBERED_SIZES)(partial(_lay_out, plan, self.sources, device))
        self._arena, self._turn = device.allocate(0), fork_safe_lock()

    def run(
        self, inputs: Sequence[DeviceArray], sizes: Sizes, stepper: Stepper | None = None
    ) -> list[DeviceArray]:
        layout = self.layout(tuple(sizes[symbol] for symbol in self.plan.graph.symbols))
        with self._turn:  # there is one arena
            if self._arena.size < layout.arena_bytes:
                self._arena = self.device.allocate(layout.arena_bytes)
            return _Run(self, layout, self._arena, inputs, sizes).finish(stepper)


def _weight(device: Device, array: Array) -> DeviceArray:
    """Programs that hold one array share its copy on the device."""
    checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data)  # its owner may have rewritten it
    key = device, array.ctypes.data, array.nbytes, checksum
    if (uploaded := _uploaded.get(key)) is None:
        uploaded = _uploaded[key] = DeviceArray.of(device, array)
    return uploaded


def _lay_out(
    plan: Plan, sources: dict[int, KernelSource], device: Device, values: tuple[int, ...]
) -> _Layout:
    sizes = dict(zip(plan.graph.symbols, values, strict=True))
    for node in (node for node in plan.graph.nodes if isinstance(node.op, Check)):
        evaluate_node(node, (), sizes)  # before any memory is taken

    def number(dim: Dim) -> int:
        """A size may be negative in a branch whose checks fail, and so cannot run."""
        return max(int(substitute(dim, sizes)), 0)

    rooms = (max(number(aligned(it)) for it in tenants) for tenants in plan.arena.tenants)
    *slots, end = accumulate(rooms, initial=0)
    calls, arena_bytes, checks_before = {}, end, 0
    for (at, source), launch in zip(sources.items(), plan.launches, strict=True):
        has_steps = all(number(it.extent) for it in launch.kernel.variables)
        blocks = min(number(source.blocks), device.target.blocks) * has_steps
        lengths = [blocks * number(count) * dtype.itemsize for dtype, count in source.scratch]
        *starts, stop = accumulate(map(number, map(aligned, lengths)), initial=end)
        numbers = [checks_before, *(int(sizes[symbol]) for symbol in launch.kernel.symbols)]
        calls[at] = _Call(blocks, list(map(Memory, starts, lengths)), numbers)
        arena_bytes, checks_before = (
            max(arena_bytes, stop),
            checks_before + len(launch.indexers),
        )
    used = (value for step in plan.steps for value in step.values)
    bytes_of = {it: number(it.type.size * it.type.dtype.itemsize) for it in used}
    return _Layout(arena_bytes, slots, bytes_of, calls)


class _Run:
    def __init__(
        self,
        loaded: LoadedPlan,
        layout: _Layout,
        arena: Memory,
        inputs: Sequence[DeviceArray],
        sizes: Sizes,
    ) -> None:
        self.loaded, self.layout, self.arena, self.sizes = loaded, layout, arena, sizes
        self.plan, self.device, graph = loaded.plan, loaded.device, loaded.plan.graph
        self.results = [
            DeviceArray.empty(self.device, it.type.dtype, it.type.shape_at(sizes))
            for it in graph.results
        ]
        given = zip([*graph.inputs, *self.plan.holders], [*inputs, *self.results], strict=True)
        self.elsewhere = {value: array.memory for value, array in loaded.weights.items()}
        for value, array in given:
            self.elsewhere.setdefault(value, array.memory)
        self.tenants: dict[int, Value] = {}

    def finish(self, stepper: Stepper | None) -> list[DeviceArray]:
        self.loaded.status.assign(np.zeros(3, INT64))
        steps, position = self.plan.steps, 0
        while position < len(steps):
            step, at, position = steps[position], position, position + 1
            if isinstance(step, Jump):
                if step.unless is None or not self.read(step.unless).item():
                    position = step.target
            elif isinstance(step, Guard):
                if not step.check.with_sizes(self.sizes).verdict():
                    self.wait()  # an earlier failure comes first
                    evaluate_node(step.node, (), self.sizes)
            elif stepper:
                self.show(at, step, stepper)
            else:
                self.launch(at, step)
        for holder, result in zip(self.plan.holders, self.results, strict=True):
            if self.elsewhere[holder] is not result.memory:  # an input, a weight, or another result
                self.device.copy(
                    result.memory.address, self.elsewhere[holder].address, result.memory.size
                )
        self.wait()
        return self.results

    def memory(self, value: Value) -> Memory:
        home = self.plan.arena.slot_of.get(value, value)
        if isinstance(home, Value):
            return self.elsewhere[home]
        return Memory(self.arena.address + self.layout.slots[home], self.layout.bytes_of[value])

    def launch(self, at: int, launch: Launch) -> None:
        call, buffers = self.layout.calls[at], list(map(self.memory, launch.values))
        is_in_place = at in self.loaded.copies and buffers[0].address == buffers[-1].address
        if call.blocks and not is_in_place:
            scratch = (Memory(self.arena.address + it.address, it.size) for it in call.scratch)
            arrays = [self.loaded.status.memory, *buffers, *scratch]
            self.loaded.launchers[at](call.blocks, arrays, call.numbers)

    def wait(self) -> None:
        """Wait for the launches so far, and raise if one of them met a bad index."""
        status = np.asarray(self.loaded.status)
        if status[FAILED_CHECK]:
            node = self.loaded.indexers[status[FAILED_CHECK] - 1]
            locate(
                error := BadIndexError.of(status[BAD_INDEX], status[AXIS_SIZE]),
                node.op.title,
                node.source,
            )
            raise error

    def array(self, value: Value) -> DeviceArray:
        return DeviceArray(
            self.device, self.memory(value), value.type.dtype, value.type.shape_at(self.sizes)
        )

    def read(self, value: Value) -> Array:
        self.wait()
        constant = self.plan.constants.get(value)
        return np.asarray(self.array(value)) if constant is None else constant

    def show(self, at: int, launch: Launch, stepper: Stepper) -> None:
        """Make a launch under watch, with copies of its arrays on the host."""
        inputs = [(value, self.read(value)) for value in launch.reads]
        outputs = launch.writes
        for value in set(outputs).difference(value for value, _ in inputs):
            # A result that takes several launches would otherwise show stale elements between them.
            array, tenant = self.array(value), self.plan.heirs.get(value, value)
            if self.tenants.get(array.memory.address) is not tenant:
                array.assign(np.zeros(array.shape, array.dtype))
            self.tenants[array.memory.address] = tenant

        def compute() -> list[Array]:
            self.launch(at, launch)
            return list(map(self.read, outputs))

        reads, writes = launch.in_graph
        stepper.launch(launch.nodes, inputs, compute, launch.kernel, reads, writes)

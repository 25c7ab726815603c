"""An image that is loaded into this process, and the memory of its calls."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NoReturn

import numpy as np

from fastpath.cpu.loader import LoadedCode
from fastpath.plan.memory import aligned_bytes
from fastpath.runtime import layout
from fastpath.runtime.image import Image
from fastpath.runtime.native import entry, runner
from fastpath.runtime.team import board_for
from refimpl.errors import BadIndexError, KernelError, TruefoldError, locate
from refimpl.interpreter.evaluation import evaluate_node
from refimpl.interpreter.executor import Commit
from refimpl.ir.types import Array, DType
from refimpl.locks import run_atomically

#: The values of a graph's symbols, in order.
SizeValues = tuple[int, ...]
#: The work between two looks for a signal such as Ctrl-C: some hundredths of a second.
_WORK_BETWEEN_SIGNALS = 1 << 27


class Workspace:
    """The memory of one call at a time: a frame, and the arena with each thread's scratch."""

    __slots__ = ("address", "arena", "frame", "sizes")

    def __init__(self, frame: Array) -> None:
        self.frame = frame.copy()
        self.address = self.frame.ctypes.data
        self.arena = np.empty(0, np.uint8)
        #: What the frame is laid out for.
        self.sizes: SizeValues | None = None

    @property
    def bytes_needed(self) -> int:
        return int(self.frame[layout.ARENA_END] - self.frame[layout.ARENA])


class Machine:
    def __init__(self, image: Image) -> None:
        self.image, self.threads = image, int(image.frame[layout.THREADS])
        self._frame = frame = image.frame.copy()
        frame[layout.TABLE], frame[layout.LISTS] = image.table.ctypes.data, image.lists.ctypes.data
        self._code = LoadedCode(image.code.values())
        frame[list(image.code)] = self._code.addresses
        frame[list(image.weights)] = [array.ctypes.data for array in image.weights.values()]
        self._idle: list[Workspace] = []
        self._run, self._start = runner(), entry("start")

    def function(self, sizes: SizeValues, shaped: Callable[[Any], Any]) -> Callable[..., Any]:
        """From inputs of these sizes to `shaped(results)`. It trusts them to be plain arrays."""
        result_types = self.result_types(self.measured(sizes))
        idle, start, empty = self._idle, self._start, np.empty

        def call(*inputs: Any) -> Any:
            try:
                workspace = idle.pop()
            except IndexError:
                workspace = Workspace(self._frame)
            if workspace.sizes != sizes:
                self.prepare(workspace, sizes)
            results = [*starmap(empty, result_types)]
            row = start(workspace.frame, *inputs, *results)
            while row:
                row = self.advance(workspace, row, _WORK_BETWEEN_SIGNALS)
            idle.append(workspace)
            return shaped(results)

        return call

    def function_in_place(self, sizes: SizeValues) -> Callable[..., list[Array]]:
        """`function`, for a run that writes some results `into` given arrays, by position.

        The runner pauses only before it writes to those, and the commit follows its last row with
        no gap. So Ctrl-C and forks find all of the updates made, or none.
        """
        result_types = self.result_types(self.measured(sizes))

        def call(inputs: Sequence[Array], into: Mapping[int, Array], commit: Commit) -> list[Array]:
            try:
                workspace = self._idle.pop()
            except IndexError:
                workspace = Workspace(self._frame)
            if workspace.sizes != sizes:
                self.prepare(workspace, sizes)
            results = [*starmap(np.empty, result_types)]
            for position in into:
                results[position] = into[position]
            start, steps = partial(self._start, workspace.frame, *inputs, *results), commit(results)
            row = run_atomically([start, *steps])
            while row > 0:
                board = board_for(self.threads)
                go_on = partial(self._run, workspace.address, row, _WORK_BETWEEN_SIGNALS, board)
                row = run_atomically([go_on, *steps])
            if row:
                self._fail(workspace.frame, ~row)
            self._idle.append(workspace)
            return results

        return call

    def measured(self, sizes: SizeValues) -> Workspace:
        """A frame for these sizes, with no arena yet."""
        self._measure(workspace := Workspace(self._frame), sizes)
        return workspace

    def result_types(self, workspace: Workspace) -> Sequence[tuple[tuple[int, ...], DType]]:
        pairs = zip(self.image.shape_words, self.image.interface.results, strict=True)
        return [(tuple(workspace.frame[words].tolist()), it.type.dtype) for words, it in pairs]

    def prepare(self, workspace: Workspace, sizes: SizeValues) -> None:
        self._measure(workspace, sizes)
        if workspace.arena.size < workspace.bytes_needed:
            workspace.arena = aligned_bytes(workspace.bytes_needed)
            workspace.frame[layout.ARENA] = workspace.arena.ctypes.data
            self._measure(workspace, sizes)
        workspace.sizes = sizes

    def advance(self, workspace: Workspace, row: int, budget: int) -> int:
        """`runner.run`, from a row that it gave. A failure is raised."""
        if row > 0:
            row = self._run(workspace.address, row, budget, board_for(self.threads))
        return row if row >= 0 else self._fail(workspace.frame, ~row)

    def _measure(self, workspace: Workspace, sizes: SizeValues) -> None:
        workspace.frame[self.image.size_words] = sizes
        if row := self._run(workspace.address, 0, 2**62, 0):
            self._fail(workspace.frame, ~row)

    def _fail(self, frame: Array, row: int) -> NoReturn:
        image = self.image
        sizes = dict(zip(image.interface.symbols, frame[image.size_words].tolist(), strict=True))
        if row in image.checks:
            evaluate_node(image.checks[row], (), sizes)  # which raises
        if row not in image.blame:
            raise MemoryError(f"the sizes {sizes} need more memory than there can be")
        found, size = frame[[layout.BAD_INDEX, layout.AXIS_SIZE]]
        error: TruefoldError = BadIndexError.of(found, size)
        if row in image.custom_rows:
            error = KernelError(f"its kernel failed with status {found}")
        locate(error, *image.blame[row][frame[layout.FAILED_CHECK] - 1])
        raise error

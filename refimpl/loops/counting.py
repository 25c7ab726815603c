"""How much work a kernel is: its distinct ops, and the bytes that it moves."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from refimpl.ir.dims import Dim, Expr, product
from refimpl.loops.instructions import Buffer, Instruction, Load, Store
from refimpl.loops.protocol import DefaultHandler
from refimpl.loops.recorder import Recorder


@dataclass(frozen=True)
class OpCount:
    """Ops are counted once each. Bytes are counted for each step of the loops they change with."""

    used_ops: Counter[str]
    #: Those of `used_ops` that compute on loaded data, and not on indices and constants alone.
    arithmetic: Counter[str]
    read_buffers: tuple[Buffer, ...]
    #: The loads whose index is not a constant.
    nontrivial_read_count: int
    bytes_read: Dim
    bytes_written: Dim

    @property
    def num_ops(self) -> int:
        return self.used_ops.total()


class OpCounterCSE(DefaultHandler):
    """Counts the calls that remain when repeats are dropped. `getvalue()` gives the counts."""

    def __init__(self) -> None:
        self._recorder = Recorder()

    def default(self, name: str, *arguments: Any) -> Any:
        return getattr(self._recorder, name)(*arguments)

    def masked(self, mask: Any, body: Callable[[], Any], other: Any) -> Any:
        return self._recorder.masked(mask, body, other)

    def getvalue(self) -> OpCount:
        loads = [load for load in self._recorder.instructions if isinstance(load, Load)]
        stores = [store for store in self._recorder.instructions if isinstance(store, Store)]
        return OpCount(
            used_ops=Counter(instruction.op for instruction in self._recorder.instructions),
            arithmetic=Counter(
                instruction.op
                for instruction in self._on_data()
                if instruction.op not in ("load", "store")
            ),
            read_buffers=tuple(dict.fromkeys(load.buffer for load in loads)),
            nontrivial_read_count=sum(isinstance(load.index, Expr) for load in loads),
            bytes_read=sum(map(_bytes_moved, loads)),
            bytes_written=sum(map(_bytes_moved, stores)),
        )

    def _on_data(self) -> list[Instruction]:
        found: dict[int, Instruction] = {}
        for instruction in self._recorder.instructions:
            if instruction.op == "load" or any(use in found for use in instruction.uses):
                found[instruction.result.number] = instruction
        return list(found.values())


def _bytes_moved(access: Instruction) -> Dim:
    return access.result.dtype.itemsize * product(loop.extent for loop in access.result.variables)

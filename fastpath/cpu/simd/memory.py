"""Loads and stores. Only the first `live` lanes, or those of a mask, ever touch memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from fastpath.cpu.simd.conversion import from_stored, to_stored
from fastpath.cpu.simd.lanes import (
    I32,
    I64,
    Lanes,
    call,
    choose,
    first_lanes,
    mangled,
    opaque,
    register_type,
)
from fastpath.cpu.target import compiling_for
from refimpl.ir.types import DType, is_float


@dataclass(frozen=True)
class Memory:
    """A buffer, in LLVM's IR builder."""

    builder: Any
    start: Any
    dtype: DType

    @property
    def stored_type(self) -> Any:
        is_plain_float = is_float(self.dtype) and self.dtype.itemsize > 2
        return register_type(self.dtype) if is_plain_float else ir.IntType(8 * self.dtype.itemsize)

    def at(self, index: Any, lanes: int = 0) -> Any:
        """The address of an element, as a pointer to it or to a vector of `lanes`."""
        elements = self.builder.bitcast(self.start, self.stored_type.as_pointer())
        wanted = ir.VectorType(self.stored_type, lanes) if lanes else self.stored_type
        return self.builder.bitcast(self.builder.gep(elements, [index]), wanted.as_pointer())


def _is_full(builder: Any, live: Any, lanes: int) -> Any:
    return builder.icmp_signed("==", live, I64(lanes))


def _masked_load(memory: Memory, index: Any, mask: Lanes) -> Any:
    address = memory.at(index, mask.count)
    stored = ir.VectorType(memory.stored_type, mask.count)
    name = f"llvm.masked.load.{mangled(stored)}.p0"
    return call(memory.builder, name, stored, address, I32(1), mask.value, stored(None))


def load(
    memory: Memory, index: Any, lanes: int, live: Any, step: int = 1, mask: Lanes | None = None
) -> Lanes:
    """`live` is None if all lanes are."""
    builder = memory.builder
    if step != 1:
        return _strided_load(memory, index, lanes, I64(lanes) if live is None else live, step)

    def whole() -> Any:
        return builder.load(memory.at(index, lanes), align=1)

    def in_part() -> Any:
        wanted = first_lanes(builder, I64(lanes) if live is None else live, lanes)
        return _masked_load(memory, index, wanted & mask if mask else wanted)

    if mask or isinstance(live, ir.Constant):
        value = in_part()
    elif live is None:
        value = whole()
    else:
        value = choose(builder, _is_full(builder, live, lanes), whole, in_part)
    return from_stored(builder, value, memory.dtype)


def _strided_load(memory: Memory, index: Any, lanes: int, live: Any, step: int) -> Lanes:
    """Reads the gaps too, and then shuffles."""
    builder, span = memory.builder, (lanes - 1) * abs(step) + 1
    reach = builder.add(builder.mul(builder.sub(live, I64(1)), I64(abs(step))), I64(1))
    wanted = first_lanes(builder, reach, 1 << span.bit_length())
    picks = range(0, span, abs(step))
    if step < 0:
        index, last = builder.sub(index, I64(wanted.count - 1)), wanted.count - 1
        wanted, picks = wanted.shuffle(range(last, -1, -1)), range(last, last - span, step)
    return from_stored(builder, _masked_load(memory, index, wanted), memory.dtype).shuffle(picks)


def store(memory: Memory, index: Any, lanes: int, live: Any, step: int, x: Lanes) -> None:
    builder, x = memory.builder, x.splat(lanes)
    if step != 1:
        return _strided_store(memory, index, I64(lanes) if live is None else live, step, x)
    value, address = to_stored(x), memory.at(index, lanes)
    if live is None:
        return builder.store(value, address, align=1)
    with builder.if_else(_is_full(builder, live, lanes), likely=True) as (full, partial):
        with full:
            builder.store(value, address, align=1)
        with partial:
            return _masked_store(memory, index, first_lanes(builder, live, lanes), value)


def masked_store(memory: Memory, index: Any, mask: Lanes, x: Lanes) -> None:
    _masked_store(memory, index, mask, to_stored(x))


def _masked_store(memory: Memory, index: Any, mask: Lanes, value: Any) -> None:
    name, address = f"llvm.masked.store.{mangled(value.type)}.p0", memory.at(index, mask.count)
    may_narrow = isinstance(memory.stored_type, ir.IntType) and memory.dtype.itemsize < 8
    # Given a constant mask of one lane, LLVM 22 turns AVX-512's narrowing store into a wide one.
    lanes = _hidden(mask) if may_narrow and compiling_for.get().has("avx512f") else mask.value
    call(memory.builder, name, ir.VoidType(), value, address, I32(1), lanes)


def _hidden(mask: Lanes) -> Any:
    """The same lanes, with a bit that the optimiser cannot know mixed into each."""
    builder = mask.builder
    one = opaque(builder, I32(1))
    return (mask & Lanes.of(builder, builder.trunc(one, ir.IntType(1)), mask.dtype)).value


def _strided_store(memory: Memory, index: Any, live: Any, step: int, x: Lanes) -> None:
    """Stretches the vector, and masks out the gaps."""
    builder, lanes = memory.builder, x.count
    for part in range(step):
        places = range(part * lanes, (part + 1) * lanes)
        picks = [place // step for place in places]
        is_live = first_lanes(builder, live, lanes).shuffle(picks)
        is_hit = is_live.holding(is_live.value.type([place % step == 0 for place in places]))
        start = builder.add(index, I64(places.start))
        _masked_store(memory, start, is_live & is_hit, to_stored(x.shuffle(picks)))


def _addresses(memory: Memory, indices: Lanes) -> Any:
    start = Lanes.of(memory.builder, memory.builder.ptrtoint(memory.start, I64))
    pointers = ir.VectorType(memory.stored_type.as_pointer(), indices.count)
    return memory.builder.inttoptr((indices * memory.dtype.itemsize + start).value, pointers)


def gather(memory: Memory, indices: Lanes, mask: Lanes) -> Lanes:
    """Indices often come in runs, as in a reflected margin, and a run is only a load."""
    builder, (indices, mask) = memory.builder, indices.beside(mask)
    stored = ir.VectorType(memory.stored_type, mask.count)

    def in_a_row() -> Any:
        return builder.load(memory.at(indices.lane(0), mask.count), align=1)

    def one_by_one() -> Any:  # which most CPUs do faster than their gather instruction
        value = stored(None)
        for lane in range(mask.count):
            element = builder.load(memory.at(indices.lane(lane)), align=1)
            value = builder.insert_element(value, element, I32(lane))
        return value

    def whole() -> Any:
        is_in_place = (indices - indices.steps()).equals(indices.shuffle([0]))
        return choose(builder, (~is_in_place).any(), one_by_one, in_a_row)

    def in_part() -> Any:
        name = f"llvm.masked.gather.{mangled(stored)}.v{mask.count}p0"
        places = _addresses(memory, indices)
        return call(builder, name, stored, places, I32(1), mask.value, stored(None))

    value = choose(builder, builder.not_((~mask).any()), whole, in_part)
    return from_stored(builder, value, memory.dtype)


def scatter(memory: Memory, indices: Lanes, mask: Lanes, x: Lanes) -> None:
    indices, mask, x = indices.beside(mask, x)
    value = to_stored(x)
    name = f"llvm.masked.scatter.{mangled(value.type)}.v{mask.count}p0"
    addresses = _addresses(memory, indices)
    call(memory.builder, name, ir.VoidType(), value, addresses, I32(1), mask.value)


def prefetch(memory: Memory, index: Any, step: Any, count: int) -> None:
    """Brings lines into the second-level cache."""
    builder = memory.builder
    for line in range(count):
        address = memory.at(builder.add(index, builder.mul(I64(line), step)))
        address = builder.bitcast(address, memory.start.type)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


@contextmanager
def on_bad_index(status: Memory, index: Lanes, size: Any, mask: Lanes | None) -> Iterator[None]:
    """A branch for when a lane of the mask is out of range. `status` gets it and the size."""
    builder, limit = index.builder, Lanes.of(index.builder, size)
    wrapped = (index < 0).select(index + limit, index)  # which LLVM shares with the wrap after this
    is_bad = wrapped.bits("u") >= limit.bits("u")
    is_bad = is_bad & mask if mask else is_bad
    with builder.if_then(is_bad.any(), likely=False):
        packed = builder.bitcast(is_bad.value, ir.IntType(is_bad.count))
        first = builder.cttz(packed, ir.IntType(1)(1))
        builder.store(index.splat(is_bad.count).lane(first), status.at(I64(0)))
        builder.store(size, status.at(I64(1)))
        yield

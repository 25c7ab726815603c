"""The native loop that runs a launch table, so that a whole run is one call without the GIL.

The calling thread leads. It cuts each launch into chunks and deals them out, as one range for each
thread. A thread takes its own chunks and then those that others have not reached, so the run never
waits for a thread that is asleep or that the system has paused.

Every argument is an address or a count. Numba compiles these functions; Python never runs them.
"""

from typing import Any

import numba
from llvmlite import ir

from fastpath.cpu.compilation import KERNEL_ENTRY, WORDS
from fastpath.cpu.simd.binding import NOTHING, VOCABULARY, gives, word
from fastpath.cpu.simd.lanes import I32, I64, call
from fastpath.runtime import layout

_CHUNKS_PER_SHARE = 8
_SPINS_PER_YIELD = 1024
#: How long a follower keeps looking for work after a run, since the next often comes at once.
_SPINS_BEFORE_SLEEP = 8192
_INTEGER = gives(numba.int64)


def _word_at(builder: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, WORDS), [index])


@word(_INTEGER, "get_word")
def _get(builder: Any, address: Any, index: Any) -> Any:
    return builder.load_atomic(_word_at(builder, address, index), "acquire", 8)


@word(NOTHING, "put_word")
def _put(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store_atomic(value, _word_at(builder, address, index), "release", 8)


@word(_INTEGER, "fetch_and_add")
def _add(builder: Any, address: Any, index: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", _word_at(builder, address, index), amount, "acq_rel")


@word(_INTEGER, "call_kernel")
def _call(
    builder: Any, function: Any, frame: Any, slots: Any, start: Any, stop: Any, scratch: Any
) -> Any:
    pointers = [builder.inttoptr(address, WORDS) for address in (frame, slots)]
    return builder.call(
        builder.inttoptr(function, KERNEL_ENTRY.as_pointer()), [*pointers, start, stop, scratch]
    )


@word(NOTHING, "relax")
def _relax(builder: Any, spins: Any, yield_function: Any) -> None:
    """One turn of a waiting loop. Now and then it offers the core to another thread."""
    if builder.module.triple.startswith("x86"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    with builder.if_then(
        builder.icmp_signed("==", builder.srem(spins, I64(_SPINS_PER_YIELD)), I64(0))
    ):
        builder.call(builder.inttoptr(yield_function, ir.FunctionType(I32, []).as_pointer()), [])


@word(gives(numba.boolean), "is_true")
def _is_true(builder: Any, address: Any) -> Any:
    byte = builder.load_atomic(builder.inttoptr(address, ir.IntType(8).as_pointer()), "acquire", 1)
    return builder.icmp_unsigned("!=", byte, byte.type(0))


get, put, fetch_and_add = (VOCABULARY[it] for it in ("get_word", "put_word", "fetch_and_add"))
call_kernel, relax, is_true = (VOCABULARY[it] for it in ("call_kernel", "relax", "is_true"))


@numba.njit(inline="always")
def _run_units(launch: int, frame: int, start: int, stop: int, thread: int) -> int:
    scratch = get(frame, layout.SCRATCH) + thread * get(frame, layout.SCRATCH_STRIDE)
    failed_check = call_kernel(
        get(launch, layout.FUNCTION), frame, get(launch, layout.ARGUMENTS), start, stop, scratch
    )
    if failed_check:
        put(scratch, layout.FAILED_CHECK, failed_check)
    return failed_check


@numba.njit(inline="always")
def _take_chunks(board: int, thread: int) -> None:
    """A cursor holds the end of a range above its next chunk, so that one addition claims it.

    The launch is read only after a claim, since until that chunk is done the leader cannot move on.
    """
    threads = get(board, layout.THREADS)
    for offset in range(threads):
        cursor = layout.CURSORS + (thread + offset) % threads * layout.LINE
        while _has_chunks(get(board, cursor)):
            claim = fetch_and_add(board, cursor, 1)
            if _has_chunks(claim):
                chunk, chunks = claim & 0xFFFFFFFF, get(board, layout.CHUNKS)
                launch = get(board, layout.LAUNCH)
                units = get(launch, layout.UNITS)
                start, stop = units * chunk // chunks, units * (chunk + 1) // chunks
                if _run_units(launch, get(board, layout.FRAME), start, stop, thread):
                    put(board, layout.FAILED, 1)
                fetch_and_add(board, layout.DONE, 1)


@numba.njit(inline="always")
def _has_chunks(cursor: int) -> bool:
    return cursor & 0xFFFFFFFF < cursor >> 32


def lead(table: int, count: int, frame: int, board: int) -> int:
    """Run a table of `count` rows, alone if `board` is 0. Gives the row that failed, or -1."""
    following = 0
    while following < count:
        number, following = following, following + 1
        launch = table + number * layout.ROW_WORDS * 8
        if get(launch, layout.KIND) == layout.STOP:
            return number
        if get(launch, layout.KIND) == layout.JUMP:
            unless = get(launch, layout.UNLESS)
            if not (unless and is_true(get(frame, unless))):
                following = get(launch, layout.TARGET)
            continue
        units, shares = get(launch, layout.UNITS), get(launch, layout.SHARES)
        if board == 0 or shares <= 1:
            if units and _run_units(launch, frame, 0, units, 0):
                return number
            continue
        chunks = min(units, shares * _CHUNKS_PER_SHARE)
        put(board, layout.LAUNCH, launch)
        put(board, layout.FRAME, frame)
        put(board, layout.CHUNKS, chunks)
        put(board, layout.DONE, 0)
        put(board, layout.FAILED, 0)
        for share in range(shares):
            first, end = chunks * share // shares, chunks * (share + 1) // shares
            put(board, layout.CURSORS + share * layout.LINE, end << 32 | first)
        _take_chunks(board, 0)
        spins = 0
        while get(board, layout.DONE) < chunks:
            spins += 1
            relax(spins, get(board, layout.YIELD))
        if get(board, layout.FAILED):
            return number
    return -1


def follow(board: int, thread: int) -> int:
    """Help with launches until none has come for a while."""
    spins = idle = 0
    while idle < _SPINS_BEFORE_SLEEP:
        if _has_chunks(get(board, layout.CURSORS + thread * layout.LINE)):
            _take_chunks(board, thread)
            idle = 0
        spins += 1
        idle = 0 if get(board, layout.RUNNING) else idle + 1
        relax(spins, get(board, layout.YIELD))
    return 0

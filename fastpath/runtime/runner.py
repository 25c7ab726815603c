"""The native loop that runs a table, and the threads that help it.

The calling thread leads. It cuts a launch into chunks and deals them out, as one range for each
thread. A thread takes its own chunks and then those that others have not reached, so the run never
waits for a thread that is asleep or that the system has paused.

Every argument is an address or a count. Numba compiles these functions; Python never runs them.
"""

import numba

from fastpath.runtime import layout
from fastpath.runtime.machine_words import (
    call,
    exchange,
    fetch_and_add,
    float_mode,
    get,
    get_unsigned,
    move_bytes,
    pause,
    product_overflows,
    put,
    set_float_mode,
    sum_overflows,
)

_CHUNKS_PER_SHARE = 8
_SPINS_PER_YIELD = 512
#: How long a follower keeps looking for work, since the next launch often comes at once.
_SPINS_BEFORE_SLEEP = 8192
#: What any row costs, in vector additions.
_ROW_WORK = 32

_inlined = numba.njit(inline="always")


def run(frame: int, number: int, budget: int, board: int) -> int:
    """Run rows from this one on, with the team at `board` unless that is 0.

    Gives 0 at a STOP, and `~number` of a row that fails. Once the work passes `budget`, it gives
    the row to go on from, so that the caller can attend to a signal. It does not while an input is
    half overwritten, unless the budget is 0, which asks for a single row.
    """
    callers_mode, is_single_step = float_mode(), budget == 0
    if callers_mode:
        set_float_mode(0)
    while True:
        row = get(frame, layout.BYTECODE) + 8 * layout.INSTRUCTION_WORDS * number
        kind, following = get(row, layout.OPCODE), number + 1
        if kind == layout.STOP:
            number = 0
            break
        if budget < 0 and (is_single_step or number <= get(frame, layout.FIRST_OVERWRITE)):
            break
        budget -= _ROW_WORK
        if kind == layout.RUN:
            budget -= _operand(frame, row, layout.WORK)
            _launch(frame, row, board)
            if get(frame, layout.FAILURES):
                number = ~number
                break
        elif kind == layout.JUMP:
            if not (
                get(row, layout.UNLESS) and get_unsigned(_operand(frame, row, layout.UNLESS), 8)
            ):
                following = get(row, layout.TARGET)
        elif not _apply(frame, kind, row):
            number = ~number
            break
        number = following
    if callers_mode:
        set_float_mode(callers_mode)
    return number


def follow(seat: int) -> int:
    """The life of a follower: it helps with launches, and sleeps when none has come for a while."""
    set_float_mode(0)  # a thread starts in the mode of the one that made it
    board, idle = get(seat, layout.BOARD), 0
    while not get(board, layout.CLOSING):
        idle += 1
        if _has_chunks(get(seat, layout.CURSOR)):
            _take_chunks(board, get(seat, layout.NUMBER))
            idle = 0
        elif idle < _SPINS_BEFORE_SLEEP:
            _relax(board, idle)
        else:
            exchange(seat, layout.ASLEEP, 1)
            if not _has_chunks(get(seat, layout.CURSOR)) or not exchange(seat, layout.ASLEEP, 0):
                call(get(board, layout.WAIT), (get(seat, layout.ALARM), 1))
            idle = 0
    return 0


@_inlined
def _operand(frame: int, row: int, field: int) -> int:
    return get(frame, get(row, field))


@_inlined
def _apply(frame: int, kind: int, row: int) -> bool:
    """A row of two operands. It fails if its requirement does, or if its result overflows."""
    left, right = get(frame, get(row, layout.LEFT)), get(frame, get(row, layout.RIGHT))
    target = get(row, layout.TARGET)
    if kind == layout.EQUAL:
        return left == right
    if kind == layout.AT_MOST or kind == layout.RESERVE:
        return left <= right
    if kind == layout.COPY:
        if right and left != get(frame, target):
            move_bytes(get(frame, target), left, right)
    elif kind == layout.LOAD:
        put(frame, target, get(left, 0))
    elif kind == layout.ADD:
        put(frame, target, left + right)
        return not sum_overflows(left, right)
    elif kind == layout.MULTIPLY:
        put(frame, target, left * right)
        return not product_overflows(left, right)
    elif kind == layout.DIVIDE:
        put(frame, target, left // right)
    elif kind == layout.MODULO:
        put(frame, target, left % right)
    else:
        put(frame, target, left if (left < right) == (kind == layout.MIN) else right)
    return True


@_inlined
def _launch(frame: int, row: int, board: int) -> None:
    """Small work runs on this thread alone. So does any, while another call has the team."""
    units = get(frame, get(row, layout.UNITS))
    shares = min(units, get(frame, get(row, layout.WORK)) // layout.WORK_PER_SHARE)
    if board and shares > 1 and not exchange(board, layout.BUSY, 1):
        shares = min(shares, get(board, layout.MEMBERS))
        _lead(frame, row, board, shares, min(units, shares * _CHUNKS_PER_SHARE))
        put(board, layout.BUSY, 0)
    elif units:
        _run_units(frame, row, 0, units, 0)


@_inlined
def _lead(frame: int, row: int, board: int, shares: int, chunks: int) -> None:
    put(board, layout.LAUNCH, row)
    put(board, layout.FRAME, frame)
    put(board, layout.CHUNKS, chunks)
    put(board, layout.DONE, 0)
    for share in range(shares):
        seat = board + 8 * (layout.SEATS + share * layout.LINE)
        first, end = chunks * share // shares, chunks * (share + 1) // shares
        exchange(seat, layout.CURSOR, end << 32 | first)
        if get(seat, layout.ASLEEP) and exchange(seat, layout.ASLEEP, 0):
            call(get(board, layout.WAKE), (get(seat, layout.ALARM),))
    _take_chunks(board, 0)
    spins = 0
    while get(board, layout.DONE) < chunks:
        spins += 1
        _relax(board, spins)


@_inlined
def _take_chunks(board: int, thread: int) -> None:
    """A cursor holds the end of a range above its next chunk, so that one addition claims it.

    The launch is read only after a claim, since until that chunk is done the leader cannot move on.
    """
    members = get(board, layout.MEMBERS)
    for offset in range(members):
        cursor = layout.SEATS + (thread + offset) % members * layout.LINE + layout.CURSOR
        while _has_chunks(get(board, cursor)):
            claim = fetch_and_add(board, cursor, 1)
            if _has_chunks(claim):
                chunk, chunks = claim & 0xFFFFFFFF, get(board, layout.CHUNKS)
                frame, row = get(board, layout.FRAME), get(board, layout.LAUNCH)
                units = get(frame, get(row, layout.UNITS))
                start, stop = units * chunk // chunks, units * (chunk + 1) // chunks
                _run_units(frame, row, start, stop, thread)
                fetch_and_add(board, layout.DONE, 1)


@_inlined
def _has_chunks(cursor: int) -> bool:
    return cursor & 0xFFFFFFFF < cursor >> 32


@_inlined
def _run_units(frame: int, row: int, start: int, stop: int, thread: int) -> None:
    stride = get(frame, get(row, layout.SCRATCH_STRIDE))
    scratch = get(frame, get(row, layout.SCRATCH)) + thread * stride
    slots = get(frame, layout.ARGUMENT_LISTS) + 8 * get(row, layout.ARGUMENT_LIST)
    failed = call(get(frame, get(row, layout.FUNCTION)), (frame, slots, start, stop, scratch))
    if failed and not fetch_and_add(frame, layout.FAILURES, 1):
        put(frame, layout.FAILED_CHECK, failed)
        put(frame, layout.BAD_INDEX, get(scratch, 0))
        put(frame, layout.AXIS_SIZE, get(scratch, 1))


@_inlined
def _relax(board: int, spins: int) -> None:
    """One turn of a waiting loop. Now and then it offers the core to another thread."""
    pause()
    if spins % _SPINS_PER_YIELD == 0:
        call(get(board, layout.YIELD), (0,))

"""The native interpreter of bytecode, and the workers of its thread pool.

The calling thread cuts a launch into chunks and deals them out, as one range for each thread. A
thread takes its own chunks and then steals those that others have not reached, so the run never
waits for a thread that is asleep or that the system has paused.

Every argument is an address or a count. `translating.py` compiles these functions, and Python never
runs them.
"""

from fastpath.runtime import layout
from fastpath.runtime.intrinsics import (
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
#: How long a worker keeps looking for work, since the next launch often comes at once.
_SPINS_BEFORE_SLEEP = 8192
#: What any instruction costs, in vector additions.
_INSTRUCTION_WORK = 32


def run(frame: int, at: int, budget: int, pool: int) -> int:
    """Run the instructions from number `at` on, with the thread pool unless `pool` is 0.

    Gives 0 at a STOP, and `~at` of an instruction that fails or needs memory. Once the work passes
    `budget`, it gives the instruction to go on from, so that the caller can attend to a signal. It
    does not while an input is half overwritten, unless the budget is 0, which asks for one step.
    """
    callers_mode, is_single_step = float_mode(), budget == 0
    if callers_mode:
        set_float_mode(0)
    while True:
        instruction = get(frame, layout.BYTECODE) + 8 * layout.INSTRUCTION_WORDS * at
        opcode, following = get(instruction, layout.OPCODE), at + 1
        if opcode == layout.STOP:
            at = 0
            break
        if budget < 0 and (is_single_step or at <= get(frame, layout.FIRST_OVERWRITE)):
            break
        budget -= _INSTRUCTION_WORK
        if opcode == layout.RUN:
            budget -= _operand(frame, instruction, layout.WORK)
            _launch(frame, instruction, pool)
            if get(frame, layout.FAILURES):
                at = ~at
                break
        elif opcode == layout.JUMP:
            unless = get(instruction, layout.UNLESS)
            if not (unless and get_unsigned(get(frame, unless), 8)):
                following = get(instruction, layout.TARGET)
        elif not _apply(frame, opcode, instruction):
            at = ~at
            break
        at = following
    if callers_mode:
        set_float_mode(callers_mode)
    return at


def work(worker: int) -> int:
    """A worker's whole life: it helps with launches, and sleeps when none has come for a while."""
    set_float_mode(0)  # a thread starts in the mode of the one that made it
    pool, idle = get(worker, layout.POOL), 0
    while not get(pool, layout.CLOSING):
        idle += 1
        if _has_chunks(get(worker, layout.CURSOR)):
            _take_chunks(pool, get(worker, layout.NUMBER))
            idle = 0
        elif idle < _SPINS_BEFORE_SLEEP:
            _relax(pool, idle)
        else:
            exchange(worker, layout.ASLEEP, 1)
            has_work = _has_chunks(get(worker, layout.CURSOR))
            if not has_work or not exchange(worker, layout.ASLEEP, 0):
                call(get(pool, layout.WAIT), get(worker, layout.SEMAPHORE), 1)
            idle = 0
    return 0


def _operand(frame: int, instruction: int, field: int) -> int:
    return get(frame, get(instruction, field))


def _apply(frame: int, opcode: int, instruction: int) -> bool:
    """An instruction of two operands. It fails if its requirement does, or if it overflows."""
    left = _operand(frame, instruction, layout.LEFT)
    right = _operand(frame, instruction, layout.RIGHT)
    target = get(instruction, layout.TARGET)
    if opcode == layout.EQUAL:
        return left == right
    if opcode == layout.AT_MOST or opcode == layout.RESERVE:
        return left <= right
    if opcode == layout.COPY:
        if right and left != get(frame, target):
            move_bytes(get(frame, target), left, right)
    elif opcode == layout.LOAD:
        put(frame, target, get(left, 0))
    elif opcode == layout.SWAP:
        put(frame, get(instruction, layout.LEFT), get(frame, target))
        put(frame, target, left)
    elif opcode == layout.ADD:
        put(frame, target, left + right)
        return not sum_overflows(left, right)
    elif opcode == layout.MULTIPLY:
        put(frame, target, left * right)
        return not product_overflows(left, right)
    elif opcode == layout.DIVIDE:
        put(frame, target, left // right)
    elif opcode == layout.MODULO:
        put(frame, target, left % right)
    else:
        put(frame, target, left if (left < right) == (opcode == layout.MIN) else right)
    return True


def _launch(frame: int, instruction: int, pool: int) -> None:
    """Small work runs on this thread alone. So does any, while another call has the pool."""
    units = get(frame, get(instruction, layout.UNITS))
    shares = min(units, get(frame, get(instruction, layout.WORK)) // layout.WORK_PER_SHARE)
    if pool and shares > 1 and not exchange(pool, layout.BUSY, 1):
        shares = min(shares, get(pool, layout.POOL_SIZE))
        _share_out(frame, instruction, pool, shares, min(units, shares * _CHUNKS_PER_SHARE))
        put(pool, layout.BUSY, 0)
    elif units:
        _run_units(frame, instruction, 0, units, 0)


def _share_out(frame: int, instruction: int, pool: int, shares: int, chunks: int) -> None:
    put(pool, layout.LAUNCH, instruction)
    put(pool, layout.FRAME, frame)
    put(pool, layout.CHUNKS, chunks)
    put(pool, layout.DONE, 0)
    for share in range(shares):
        worker = pool + 8 * (layout.WORKER_SLOTS + share * layout.LINE)
        first, end = chunks * share // shares, chunks * (share + 1) // shares
        exchange(worker, layout.CURSOR, end << 32 | first)
        if get(worker, layout.ASLEEP) and exchange(worker, layout.ASLEEP, 0):
            call(get(pool, layout.WAKE), get(worker, layout.SEMAPHORE))
    _take_chunks(pool, 0)
    spins = 0
    while get(pool, layout.DONE) < chunks:
        spins += 1
        _relax(pool, spins)


def _take_chunks(pool: int, thread: int) -> None:
    """Runs this thread's chunks, and then steals the others'.

    A cursor is `end << 32 | next_chunk`, so one atomic addition both claims a chunk and reads the
    end of its range.

    The launch is read only after a claim, since until that chunk is done the caller cannot move on.
    """
    threads = get(pool, layout.POOL_SIZE)
    for offset in range(threads):
        cursor = layout.WORKER_SLOTS + (thread + offset) % threads * layout.LINE + layout.CURSOR
        while _has_chunks(get(pool, cursor)):
            claim = fetch_and_add(pool, cursor, 1)
            if _has_chunks(claim):
                chunk, chunks = claim & 0xFFFFFFFF, get(pool, layout.CHUNKS)
                frame, instruction = get(pool, layout.FRAME), get(pool, layout.LAUNCH)
                units = get(frame, get(instruction, layout.UNITS))
                start, stop = units * chunk // chunks, units * (chunk + 1) // chunks
                _run_units(frame, instruction, start, stop, thread)
                fetch_and_add(pool, layout.DONE, 1)


def _has_chunks(cursor: int) -> bool:
    return cursor & 0xFFFFFFFF < cursor >> 32


def _run_units(frame: int, instruction: int, start: int, stop: int, thread: int) -> None:
    stride = get(frame, get(instruction, layout.SCRATCH_STRIDE))
    scratch = get(frame, get(instruction, layout.SCRATCH)) + thread * stride
    arguments = get(frame, layout.ARGUMENT_LISTS) + 8 * get(instruction, layout.ARGUMENT_LIST)
    kernel = get(frame, get(instruction, layout.FUNCTION))
    failed = call(kernel, frame, arguments, start, stop, scratch)
    if failed and not fetch_and_add(frame, layout.FAILURES, 1):
        put(frame, layout.FAILED_CHECK, failed)
        put(frame, layout.BAD_INDEX, get(scratch, 0))
        put(frame, layout.AXIS_SIZE, get(scratch, 1))


def _relax(pool: int, spins: int) -> None:
    """One turn of a waiting loop. Now and then it offers the core to another thread."""
    pause()
    if spins % _SPINS_PER_YIELD == 0:
        call(get(pool, layout.YIELD), 0)

"""The arrays of 64-bit words that Python, C and the native runner share.

The *bytecode* is a program for the runner, and a *frame* is the memory of one call: a *slot* for
each size and each address. Instructions name slots, so the bytecode itself never changes.
"""

# An instruction starts with its opcode.
OPCODE, INSTRUCTION_WORDS = 0, 7
RUN, JUMP, STOP, COPY, LOAD, RESERVE, EQUAL, AT_MOST = range(8)
ADD, MULTIPLY, DIVIDE, MODULO, MIN, MAX, SWAP = range(8, 15)
# RUN launches a kernel. ARGUMENT_LIST is where its list of slots starts, among ARGUMENT_LISTS.
FUNCTION, ARGUMENT_LIST, UNITS, WORK, SCRATCH, SCRATCH_STRIDE = range(1, 7)
# JUMP goes to the instruction TARGET. UNLESS points to a bool, or is 0 to jump always.
TARGET, UNLESS = range(1, 3)
# Arithmetic sets the slot TARGET from these, and EQUAL and AT_MOST fail unless they hold of them.
# COPY moves RIGHT bytes from LEFT to TARGET, and LOAD sets TARGET to the int64 at LEFT.
# SWAP exchanges the slots LEFT and TARGET.
# RESERVE needs LEFT bytes at TARGET, whose capacity is RIGHT. If that is too little the runner
# stops, and its caller finds the memory and resumes it.
LEFT, RIGHT = range(2, 4)

# The first slots of a frame: those that a caller sets, those that the prologue works out, and
# those that say why a kernel failed.
BYTECODE, ARGUMENT_LISTS, ARENA, THREADS = range(4)
ARENA_END, TOTAL_WORK = range(4, 6)
FAILURES, FAILED_CHECK, BAD_INDEX, AXIS_SIZE = range(6, 10)
#: The first instruction after the prologue.
FIRST_STEP = 10
#: The first instruction that may write over an input. A run that has begun it goes on to the end.
FIRST_OVERWRITE = 11
#: The addresses of the inputs and then of the results start here.
ARGUMENTS = 12

#: The least work, in vector additions, that is worth handing to another thread.
WORK_PER_SHARE = 6000
#: A call with less work than this keeps the GIL, since passing that on would take longer.
SMALL_WORK = 2 * WORK_PER_SHARE

# A thread pool's state. Words that different threads write are a pair of cache lines apart.
LINE = 16
POOL_SIZE, YIELD, WAIT, WAKE, CLOSING, LAUNCH, FRAME, CHUNKS = range(8)
DONE, BUSY = LINE, LINE + 1
#: Each thread has a worker slot of LINE words, from here on. The first is the caller's.
WORKER_SLOTS = 2 * LINE
CURSOR, POOL, NUMBER, ASLEEP, SEMAPHORE = range(5)

"""The arrays of 64-bit words that Python, C and the native runner share.

A *table* is a program for the runner, and a *frame* is the memory of one call: a word for each
size and each address. A row names words of the frame, so the table itself never changes.
"""

# A row of the table starts with its kind.
KIND, ROW_WORDS = 0, 5
RUN, JUMP, STOP, COPY, EQUAL, AT_MOST, ADD, MULTIPLY, DIVIDE, MODULO, MIN, MAX = range(12)
# To run a kernel. SLOTS is where its list of words starts, among the frame's LISTS.
FUNCTION, SLOTS, UNITS, WORK = range(1, 5)
# To jump to the row TARGET. UNLESS points to a bool, or is 0 to jump always.
TARGET, UNLESS = range(1, 3)
# Arithmetic sets the word TARGET from these. EQUAL and AT_MOST fail unless they hold of them,
# and COPY moves RIGHT bytes from LEFT to TARGET.
LEFT, RIGHT = range(2, 4)

# The first words of a frame: those that a caller sets, those that the table's first part works
# out, and those that say why a kernel failed.
TABLE, LISTS, ARENA, THREADS = range(4)
ARENA_END, TOTAL_WORK, SCRATCH, SCRATCH_STRIDE = range(4, 8)
FAILURES, FAILED_CHECK, BAD_INDEX, AXIS_SIZE = range(8, 12)
#: The row at which the second part of the table starts.
FIRST_STEP = 12
#: The first row that may write over an input. A run that has begun it goes on to the end.
FIRST_OVERWRITE = 13
#: The addresses of the inputs and then of the results start here.
ARGUMENTS = 14

#: The least work, in vector additions, that is worth handing to another thread.
WORK_PER_SHARE = 6000

# A team's board. Words that different threads write are a pair of cache lines apart.
LINE = 16
MEMBERS, YIELD, WAIT, WAKE, CLOSING, LAUNCH, FRAME, CHUNKS = range(8)
DONE, BUSY = LINE, LINE + 1
#: Each member has a seat of LINE words, from here on.
SEATS = 2 * LINE
CURSOR, BOARD, NUMBER, ASLEEP, ALARM = range(5)

"""The arrays of 64-bit words that Python and the native runner share."""

# A row of the launch table starts with its kind.
KIND, ROW_WORDS = 0, 5
RUN, JUMP, STOP = range(3)
# To run a kernel. ARGUMENTS is the address of a list of words in the frame.
FUNCTION, ARGUMENTS, UNITS, SHARES = range(1, 5)
# To jump. UNLESS is the word in the frame that points to a bool, or 0 to jump always.
TARGET, UNLESS = range(1, 3)

# The first words of a frame. The addresses of buffers and the values of sizes follow.
SCRATCH, SCRATCH_STRIDE = range(2)
FRAME_HEADER = 2

# A thread's scratch starts with the status of a failed index check.
BAD_INDEX, AXIS_SIZE, FAILED_CHECK = range(3)

# A team's board. Words that different threads write are a cache line pair apart.
LINE = 16
RUNNING, LAUNCH, FRAME, CHUNKS, THREADS, YIELD = range(6)
DONE, FAILED = LINE, LINE + 1
CURSORS = 2 * LINE

"""The arrays of 64-bit words that Python and the native runner share."""

# A row of the launch table. ARGUMENTS is the address of a list of positions in the frame.
FUNCTION, ARGUMENTS, UNITS, SHARES = range(4)
LAUNCH_WORDS = 4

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

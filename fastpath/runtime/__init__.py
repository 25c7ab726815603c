"""Running a compiled program: bytecode, a frame of slots, and a thread pool."""

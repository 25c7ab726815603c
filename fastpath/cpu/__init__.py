"""The CPU back end: from a kernel to Numba source, and from that to machine code."""

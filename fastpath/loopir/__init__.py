"""The loop IR, which lies between a kernel and its code, on the CPU and on CUDA alike.

A kernel says what one element is. A function of the loop IR says in which order the elements are
computed, by which thread, in which SIMD lane, and where partial results wait.
"""

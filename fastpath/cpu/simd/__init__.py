"""Each op of the loop IR in LLVM's instructions, on explicit SIMD vectors.

Whether LLVM would vectorise a loop of scalars is a matter of luck, and it may not reorder a float
sum. So every value in a kernel is a vector, with a dtype and a number of lanes.
"""

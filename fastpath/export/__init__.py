"""Models that ship without the compiler: a shared library, a C header, weights, and a package.

The library is the JIT's object code and bytecode, with the fixed runtime in `c/`.
"""

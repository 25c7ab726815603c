"""Python's loops and branches, as regions of a graph.

`converting.py` rewrites each into a call of `branches.py` or `loops.py`, which runs it as Python
would while its condition is known, and otherwise has `regions.py` trace it.
"""

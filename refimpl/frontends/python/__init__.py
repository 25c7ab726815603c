"""Reading Python: what a function reads, calls and changes besides its array arguments.

A trace has no effects. The code runs behind a *membrane*, which guards all that it reads from
outside and refuses all that would change something there. `jit` can therefore always give up on a
trace, and let Python run the statement that was refused.
"""

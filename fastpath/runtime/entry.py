"""Two builtin functions, which read the fields of their arguments far sooner than Python can.

Each takes its `self`, the address of its arguments and their count, as CPython passes them, and
gives a new object. They are compiled as `runner.py` is, and only save time:
`native.py` has what stands in for them on an interpreter whose objects are laid out otherwise.
"""

from fastpath.runtime import cpython, layout
from fastpath.runtime.intrinsics import call, get, get_unsigned, put, stack_words

_DESCRIPTION_WORDS = 1024
#: An array has at most 64 axes, and its description has three more words.
_LAST_START = _DESCRIPTION_WORDS - 67


def describe(self: int, arguments: int, count: int) -> int:
    """`describe(*arguments)`: bytes that say the type of each, and all of an array but its data.

    They are empty if a kernel cannot read some array as it is, or if TRUEFOLD_DEBUG is set.
    """
    known, words, used = get(self, cpython.DATA), stack_words(_DESCRIPTION_WORDS), 1
    put(words, 0, count)
    is_plain = not call(get(known, cpython.GETENV), get(known, cpython.DEBUG_VARIABLE))
    for position in range(count):
        argument = get(arguments, position)
        if used > _LAST_START:
            is_plain = False
            break
        put(words, used, get(argument, cpython.TYPE))
        used += 1
        if get(argument, cpython.TYPE) == get(known, cpython.ARRAY_TYPE):
            wanted = cpython.CONTIGUOUS_AND_ALIGNED
            is_plain &= get_unsigned(argument + 8 * cpython.FLAGS, 32) & wanted == wanted
            first, rank = 0, get_unsigned(argument + 8 * cpython.RANK, 32)
            while get(arguments, first) != argument:  # an array that is passed twice is special
                first += 1
            put(words, used, get(argument, cpython.DTYPE))
            put(words, used + 1, first << 32 | rank)
            for axis in range(rank):
                put(words, used + 2 + axis, get(get(argument, cpython.SHAPE), axis))
            used += 2 + rank
    return call(get(known, cpython.NEW_BYTES), words, 8 * used if is_plain else 0)


def start(self: int, arguments: int, count: int) -> int:
    """`start(frame, *inputs, *results)`: point the frame at these arrays, and run if that is quick.

    It gives what `runner.run` does. An input may be a Python float, which holds a float64.
    """
    known, frame = get(self, cpython.DATA), get(get(arguments, 0), cpython.DATA)
    for position in range(1, count):
        argument = get(arguments, position)
        is_float = get(argument, cpython.TYPE) == get(known, cpython.FLOAT_TYPE)
        data = argument + 8 * cpython.DATA if is_float else get(argument, cpython.DATA)
        put(frame, layout.ARGUMENTS + position - 1, data)
    at = get(frame, layout.FIRST_STEP)
    if get(frame, layout.TOTAL_WORK) < layout.SMALL_WORK:
        at = call(get(known, cpython.RUNNER), frame, at, layout.SMALL_WORK, 0)
    return call(get(known, cpython.NEW_INT), at)

"""Random Python programs, run plainly and under `jit` while their surroundings change.

    python -m tests.python_programs [COUNT [FIRST_SEED]] [--compiled] [--loops]

Elements are small whole numbers or halves, so the order of a sum makes no difference, and results
must be equal to the bit. Graphs run on the interpreter unless `--compiled` is given. Odd seeds
give the programs of `loop_programs.py`, as all seeds do with `--loops`.
"""

import contextlib
import io
import linecache
import random
import sys
import textwrap
import warnings
from collections import Counter
from unittest import mock

import numpy as np

import fastpath
from refimpl.frontends.python.explaining import Journal
from refimpl.frontends.python.jitting import Jitted
from refimpl.frontends.python.target import Target
from refimpl.ops.control import While
from tests.loop_programs import LoopWriter, options

PRELUDE = """\
import collections, contextlib, dataclasses, functools, math
import numpy as np

Pair = collections.namedtuple("Pair", "first second")

@dataclasses.dataclass
class Box:
    item: object
    count: int = 1
    def doubled(self):
        return self.item * GAIN

class Base:
    rate = 2.0
    def scale(self, v):
        return v * self.rate

class Layer(Base):
    def __init__(self):
        self.w, self.steps, self.mode = np.array([1.0, -2.0, 3.0]), 0, "add"
    @property
    def shifted(self):
        return self.w + self.steps
    def scale(self, v):
        return super().scale(v) + 1
    def __call__(self, v):
        return v + self.w[0] if self.mode == "add" else v - self.rate

class Refused(Exception):
    pass

GAIN, COUNT, FLAG, MODE = 2.0, 2, True, "a"
W, FROZEN, ORDER = np.array([1.0, 0.0, 2.0]), np.array([3.0, 1.0, -1.0]), np.array([2, 0, 1])
FROZEN.flags.writeable = False
LOG, TABLE, LAYER, RNG = [], {"k": 1.0, "v": np.ones(3)}, Layer(), np.random.default_rng(0)

def whole(v):  # NumPy leaves it to the platform what NaN and infinity become
    return np.where(abs(v) < 1e9, v, 99).astype(int)

def noted(v):
    LOG.append("noted")
    return v

def shift(v, by=1.0, *, sign=1):
    return v + by * sign * GAIN

def rows(v):
    for i in range(COUNT):
        yield v + i

# The program
def make():
    level, state = 1.0, np.zeros(3)
    def set_level(value):
        nonlocal level
        level = value
    def helper(x, y, m, k, n):
        global GAIN, COUNT, W
        nonlocal level
<helper>
    def f(x, y, m, k, n):
        global GAIN, COUNT, W
        nonlocal level
<f>
    return f, set_level, state

f, set_level, STATE = make()
"""

#: For each kind of value, ways to write one. A field names the kind of a part.
LEAVES = {
    "vector": "x|y|a|b|a|b|W|FROZEN|state|LAYER.w|LAYER.shifted|TABLE['v']|np.arange(3.0)",
    "matrix": "m|c|c",
    "number": "k|s|GAIN|level|LAYER.rate|TABLE['k']|2.0|-0.5|0|{int}",
    "int": "n|COUNT|LAYER.steps|1|2|0|len(x)|m.shape[0]",
    "truth": "FLAG|MODE == 'a'|x is y|x is W|LAYER.mode != 'add'|hasattr(LAYER, 'extra')",
}
FORMS = {
    "vector": """
        {vector} + {vector} | {vector} - {number} | {vector} * {number} | -{vector}
        ({vector} * {vector}).clip(-8, 8) | np.maximum({vector}, {number}) | abs({vector})
        {vector}.copy()
        {vector}[::-1] | {vector}[:] | {vector}.ravel() | {vector}.reshape(-1) | {vector}.conj()
        {matrix}[{int}] | {matrix}[:, {int}] | {matrix}.sum(0) | {matrix} @ {vector}
        {matrix}.reshape(-1)[:3] | {matrix}.ravel()[1:4] | {matrix}.diagonal() | {vector}[ORDER]
        np.where({vector} > {number}, {vector}, {number}) | np.asarray({vector}) | np.sort({vector})
        np.array([{number}, {number}, {number}], float) | np.cumsum({vector})
        np.roll({vector}, {int})
        {vector} if {truth} else {vector} | noted({vector}) | shift({vector}) | LAYER({vector})
        shift({vector}, {number}, sign=-1) | LAYER.scale({vector}) | Box({vector}).doubled()
        Pair({vector}, {number}).first | (lambda v: v + level)({vector}) | sum(rows({vector}))
        functools.partial(shift, by={number})({vector}) | [v + 1 for v in ({vector}, {vector})][1]
        np.random.randint(0, 4, 3) + {vector} | RNG.integers(0, 4, 3) * {vector}
        np.linalg.solve(np.diag({vector} != 0) * 2.0, {vector}) | np.zeros(3) + {number}
        np.unique({vector})[0] + {vector} | dict(p={vector}, q={number})['p'] | <call>
        """,
    "matrix": """
        {matrix}.T | {matrix} + {vector} | {matrix}[::-1] | {matrix}.copy() | {matrix} * {number}
        np.outer({vector}, {vector}).clip(-8, 8) | np.stack([{vector}, {vector}, {vector}])
        noted({matrix})
        {matrix}.reshape(-1).reshape({matrix}.shape) | np.zeros((3, 3)) | {matrix}[:, ::-1]
        """,
    "number": """
        {vector}.sum() | {vector}[{int}] | {vector}.max() | {matrix}[{int}, {int}]
        {number} + {number}
        {number} * {number} | {number} // {number} | float({vector}[0]) | max({number}, {number})
        math.floor({number}) | {vector}[{vector} > 0].sum() | {vector}[{vector} > 1].min()
        {vector}[:{int}].sum() | noted({number}) | getattr(LAYER, 'extra', 3.0) | TABLE.get('z', 1)
        TABLE['z'] | {vector}[{vector}.argmax()] | {vector}[whole({vector})[0]]
        """,
    "int": "{int} + 1 | {int} % 3 | -{int} | len(LOG) % 2 | int({vector}.argmin()) | {int} ** 2",
    "truth": """
        {number} > {number} | {int} == {int} | ({vector} > 0).any() | not {truth}
        {truth} and {truth} | {truth} or {truth} | isinstance({number}, float)
        type({number}) is float | hasattr({number}, 'shape') | {vector} is {vector}
        np.allclose({vector}, {vector}) | 'z' in TABLE | np.isscalar({number})
        """,
}
SIMPLE = """
    a = {vector} | b = {vector} | a = {vector} | b = {vector} | c = {matrix} | s = {number}
    a, b = {vector}, {vector} | a += {vector} | b -= {number} | x += 1 | s += {number}
    {vector}[{int}] = {number} | {vector}[1:] += {number} | {matrix}[{int}] = {vector}
    {vector}[...] = {vector} | c += 1 | np.negative({vector}, out={vector}) | W += 1
    LAYER.w -= 1 | TABLE['v'] += 1 | state[0] += 1 | LAYER.steps = {int} | LAYER.w = {vector}
    TABLE['k'] = {number} | GAIN = {number} | level = {number} | COUNT = {int} % 3
    LOG.append({any}) | print({number}, {vector}) | print(f"{{{vector}}}") | {vector}[{int}]
    assert {truth}, 'no' | kept.append({any}) | g = lambda: a + 1 | b = g() | del s
    {vector}.sort()
    """
COMPOUND = [
    "if {truth}:\n{block}",
    "if {truth}:\n{block}\nelse:\n{block}",
    "if {truth}:\n    return {any}",
    "if {truth}:\n    raise Refused({int})",
    "for i in range({int} % 4):\n{loop}",
    "for i in range(2):\n{loop}\nelse:\n{block}",
    "for s in {vector}:\n{loop}",
    "for b in {matrix}:\n{loop}",
    "for i in range(66):\n    a = a + i",
    "{counter} = 0\nwhile {counter} < 3 and {truth}:\n    {counter} += 1\n{loop}",
    "try:\n{block}\nexcept Exception as error:\n    LOG.append(type(error).__name__)\n{block}",
    "try:\n{block}\nexcept (IndexError, Refused):\n{block}\nelse:\n{block}",
    "try:\n{block}\nfinally:\n{block}",
    "with contextlib.suppress(ArithmeticError, LookupError):\n{block}",
    "with np.errstate(all='raise'):\n    b = {vector} / ({vector} != 0)",
    "match {int}:\n    case 0:\n        a = {vector}\n    case other:\n        s = other",
]
ANY = """
    {vector} | {vector} | {matrix} | {number} | {truth} | (a, b, c) | [{vector}, {number}] | kept
    {{'p': {vector}, 0: {int}}} | Pair({vector}, a) | Box({vector}, {int}) | None | LAYER | MODE
    """
CHANGES = """
    GAIN = {k} | GAIN = {n} | COUNT = {n} % 3 | FLAG = not FLAG | MODE += 'b' | W[0] = {k}
    W = W + 1
    W = np.arange(6.0)[::2] | FROZEN = np.arange(3.0) | ORDER[0] = {n} | LOG.clear() | STATE += 1
    TABLE['k'] = {k} | TABLE['z'] = {k} | TABLE.pop('z', 0) | TABLE['v'] = W | set_level({k})
    LAYER.w = W | LAYER.rate = {k} | Base.rate = {k} | LAYER.extra = {k} | LAYER.mode = 'other'
    LAYER = Layer() | Base.scale = lambda self, v: v - 1 | shift.__defaults__ = ({k},)
    shift.__kwdefaults__['sign'] = {n} | noted = lambda v: v | abs = np.negative
    Layer.shifted = property(lambda self: self.w * 2) | Box.doubled = lambda self: self.item
    """


class Writer:
    """Some programs use few forms, so that many of those compile whole."""

    watched = "ARGUMENTS", "GAIN", "COUNT", "W", "FROZEN", "LOG", "TABLE", "LAYER", "STATE"

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.share = self.random.choice([0.15, 0.4, 1])
        self.chosen, self.calls_helper = {}, False

    def pick(self, text):
        if text not in self.chosen:
            every = options(text)
            self.chosen[text] = self.random.sample(every, max(int(len(every) * self.share), 2))
        return self.random.choice(self.chosen[text])

    def fill(self, template, depth, in_loop=False):
        writer = self

        class Parts(dict):
            def __missing__(self, kind):
                if kind in ("block", "loop"):
                    return writer.block(depth - 1, in_loop or kind == "loop", "    ")
                if kind == "counter":
                    return f"turns{depth}"
                if kind == "any":
                    return writer.fill(writer.pick(ANY), 2)
                is_leaf = depth <= 0 or writer.random.random() < 0.45
                form = writer.pick(LEAVES[kind] if is_leaf else FORMS[kind])
                call = "helper({vector}, y, m, {number}, n)" if writer.calls_helper else "x"
                return f"({writer.fill(form.replace('<call>', call), depth - 1)})"

        return template.format_map(Parts())

    def block(self, depth, in_loop, indent, length=2):
        lines = []
        for _ in range(self.random.randint(1, length)):
            if in_loop and self.random.random() < 0.15:
                leave = self.random.choice(["break", "continue"])
                lines.append(self.fill(f"if {{truth}}:\n    {leave}", 1))
            elif depth > 0 and self.random.random() < 0.3 * self.share:
                lines.append(self.fill(self.random.choice(COMPOUND), depth, in_loop))
            else:
                lines.append(self.fill(self.pick(SIMPLE), 2))
        return textwrap.indent("\n".join(lines), indent)

    def function(self, result, length):
        start = "a, b, c, s, kept, g = x + 1, y, m, k, [], lambda: y\n"
        text = start + self.block(2, False, "", length) + self.fill(f"\nreturn {result}", 2)
        return textwrap.indent(text, " " * 8)

    def module(self):
        text = PRELUDE.replace("<helper>", self.function("{vector}", 2))
        self.calls_helper = True
        return text.replace("<f>", self.function("{any}, a, {vector}", 6))

    def number(self):
        return self.random.choice(["0.0", "1.0", "2.5", "-3.0", "1.0", "np.float64(2)", "2"])

    def change(self):
        return self.random.choice(options(CHANGES)).format(
            k=self.number(), n=self.random.randint(0, 3)
        )

    def arguments(self):
        choose, size = self.random.choice, self.random.choice([3, 3, 3, 3, 3, 2, 5])
        vector = f"np.array({[float(self.random.randint(-2, 4)) for _ in range(6)]})"
        x = choose([f"{vector}[:3].copy()"] * 5 + [f"{vector}[::2]", f"{vector}[:{size}]", "W"])
        y = choose([f"{vector}[3:].copy()"] * 7 + ["X", "X[::-1]", "M[0]", "FROZEN"])
        m = f"np.arange({size * 3}.0).reshape(-1, 3)" + choose(["", "", "", ".T", "[::-1]"])
        n = choose([0, 1, 1, 2, 2, 3, -1])
        return f"X = {x}; M = {m}; ARGUMENTS = X, {y}, M, {self.number()}, {n}"

    def steps(self):
        """What runs before each call."""
        steps, choose = [self.arguments()], self.random.choice
        for _ in range(5):
            changes = [self.change() for _ in range(choose([0, 1, 1, 3]))]
            steps.append("\n".join([*changes, choose([steps[0], self.arguments()])]))
        return steps


def described(value, arrays, outer=()):
    """All that a caller can tell of `value`: for an array, also which earlier ones it overlaps."""
    if isinstance(value, np.ndarray):
        overlaps = [(value is it, np.shares_memory(value, it)) for it in arrays]
        arrays.append(value)
        return type(value), value.dtype, value.shape, described(value.tolist(), []), overlaps
    if id(value) in outer:  # a container that holds itself
        return "cycle", outer.index(id(value))
    outer = (*outer, id(value))
    if isinstance(value, dict) or type(value).__name__ in ("Box", "Layer"):
        items = (value if isinstance(value, dict) else vars(value)).items()
        return type(value).__name__, [(key, described(item, arrays, outer)) for key, item in items]
    if isinstance(value, tuple | list):
        return type(value).__name__, [described(item, arrays, outer) for item in value]
    if type(value) is int:  # which may have too many digits for `repr`
        return int, hex(value) if value.bit_length() > 1000 else repr(value)
    # The sign of a zero that `maximum` or `sort` gives depends on the CPU.
    return type(value), repr(value + 0.0 if isinstance(value, float) else value)


def history(text, filename, steps, watched, wrap):
    """What each call gives or raises, prints, and leaves behind."""
    module, seen = {"__name__": "program"}, []
    exec(compile(text, filename, "exec"), module)
    function = wrap(module["f"])
    np.random.seed(0)
    for step in steps:
        exec(step, module)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                outcome = function(*module["ARGUMENTS"])
            except Exception as error:
                outcome = f"raises {type(error).__name__}"
        state = {name: module[name] for name in watched} | {"outcome": outcome}
        state["draws"] = np.random.randint(99), "RNG" in module and module["RNG"].integers(99)
        seen.append(
            dict(
                described(
                    state | {"printed": printed.getvalue().replace("-0.", " 0.").replace(" ", "")},
                    [],
                )[1]
            )
        )
    return seen, function


def compare(text, steps, watched, jit, has_source=True, tally=None):
    """None if `jit` does what Python does for this program, and otherwise a report."""
    filename, graphs = f"<program {hash(text)}>", []
    if has_source:
        linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    with (
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
        mock.patch.object(Journal, "compiled", lambda _, where, graph: graphs.append(graph)),
    ):
        expected, _ = history(text, filename, steps, watched, lambda function: function)
        found, jitted = history(text, filename, steps, watched, jit)
    linecache.cache.pop(filename, None)
    if tally is not None:
        tally["whole" if not jitted.explain().in_python else "in part" if graphs else "none"] += 1
        nodes = (node for graph in graphs for node in graph.walk())
        tally["with a loop as a region"] += any(isinstance(node.op, While) for node in nodes)
    for number, (ours, pythons) in enumerate(zip(found, expected, strict=True)):
        for name in (name for name in ours if ours[name] != pythons[name]):
            program = "\n".join([text.partition("# The program\n")[2], *steps[: number + 1]])
            return f"{program}\n{name}:\n  jit    {ours[name]}\n  Python {pythons[name]}"
    return None


def difference(seed, is_compiled=False, tally=None, only_loops=False):
    """None if `jit` does what Python does for this seed's program, and otherwise a report."""
    has_loops = only_loops or seed % 2 == 1
    writer = LoopWriter(seed, is_long=is_compiled) if has_loops else Writer(seed)

    def jit(function):
        if is_compiled:
            return fastpath.jit(function, threads=3 if has_loops else 1)
        return Jitted(function, Target())

    has_source = has_loops or seed % 10 != 0
    report = compare(writer.module(), writer.steps(), writer.watched, jit, has_source, tally)
    return report and f"seed {seed}\n{report}"


if __name__ == "__main__":
    numbers = [int(argument) for argument in sys.argv[1:] if argument.isdigit()]
    count, first = (*numbers, 0)[:2] if numbers else (1000, 0)
    compiled = Counter()
    reports = (
        difference(seed, "--compiled" in sys.argv, compiled, "--loops" in sys.argv)
        for seed in range(first, first + count)
    )
    faults = sum(print(report, flush=True) is None for report in reports if report)
    print(f"{faults} of {count} programs differ. Compiled: {dict(compiled)}")
    sys.exit(bool(faults))

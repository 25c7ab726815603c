"""Random programs of loops and branches, which `python_programs.py` runs with and without `jit`.

All vectors have the length N, and matrices are N by N. N is too large for a loop to be unrolled.
Whatever NumPy sums is a small whole number, so the order of a sum makes no difference.
"""

import random
import re
import textwrap

PRELUDE = """\
import math
import numpy as np

class Refused(Exception):
    pass

GAIN, COUNT, LOG = 2.0, 2, []

def data(seed, shape, dtype):
    return np.random.default_rng(seed).integers(-3, 7, shape).astype(dtype)

def rounded(v):
    return np.floor(v * 1.0).clip(-99, 99)

def clamp(v, low, high):
    if v < low:
        return low
    return high if v > high else v

def find(v, wanted):
    for at in range(len(v)):
        if v[at] == wanted:
            return at
    return -1

def gcd(first, second):
    while second:
        first, second = second, first % second
    return first

def bump(v, at, by):
    v[at] += by

def smooth(target, source):
    for at in range(1, len(source) - 1):
        target[at] = source[at - 1] - source[at + 1]

# The program
"""

#: A field names the kind of a part. {i} is the innermost counter, and {j} any that is in scope.
#: A form after "!" often raises or cannot be compiled, so only some programs have any.
#: ";" starts a line, and OR is the operator "|".
LEAVES = {
    "vector": "x | y | a | b | a | b | {row} | ! W",
    "matrix": "m | c | c",
    "index": "{i} | {i} | {j} | {i} - 1 | N - 1 - {i} | ! {i} + 1 | ! t",
    "small": "{i} | {j} | n | 1 | 2 | 3 | -2 | N | COUNT",
    "int": "{small} | {small} | t | u",
    "element": "{vector}[{index}] | {vector}[{i}] | {matrix}[{j}, {i}] | {item}",
    "number": "{element} | {element} | {element} | s | r | k | 0.5 | 1 | {i} | GAIN | ! late",
    "truth": "{element} > 2 | {element} == 0 | {i} % 3 == 1 | s < {element} | {i} > n",
    "bound": "N | N | N - 1 | {j} | {j} + 1 | n | p[{i}] | N // 2 | ! N + 1 | ! t % N - 2",
}
FORMS = {
    "vector": """
        {matrix}[{index}] | {matrix}[:, {index}] | {vector}[::-1] | {vector}[:] | {matrix}[{i}]
        {matrix}.reshape(-1)[1 : N + 1] | (a if {truth} else b)
        """,
    "matrix": "{matrix}.T | {matrix}[::-1] | {matrix}[:, ::-1] | m | c",
    "index": """
        {i} - 2 | {i} // 2 | -{i} | -1 - {j} | {i} - {j} | 0 | -1 | ({int}) % N | p[{index}]
        ({i} + 1) % N | min({i} + 2, N - 1) | max({j} - 3, 0) | int(p[{j}]) - 2 | 2 * {i} % N
        {vector}.argmax() | find({vector}, 2) | ! 2 * {i} | ! {i} + {j} | ! {i} - N - 1 | ! n + {i}
        """,
    "small": "int(p[{index}]) | {i} + {j} | {i} - n | -{j} | {i} * {j} | len(kept) | ({truth})",
    # Two ints that loops carry are never multiplied, or Python's would grow without end.
    "int": """
        {int} + {int} | {int} - {int} | {int} * {small} | {int} // 3 | {int} // -2 | {int} % 7
        {int} % -5 | {int} & {int} | {int} ^ {int} | {int} OR {int} | ~{int} | -{int} | abs({int})
        {int} >> {j} % 5 | {small} << {i} % 7 | {small} ** 2 | {small} ** ({int} % 4)
        t * u % 1009 | min({int}, {int}) | max({int}, {int}) | divmod({int}, 4)[1]
        {int} // ({small} OR 1) | {int} % ({small} OR 1) | gcd({small}, {small})
        {int} if {truth} else {int} | {int} or {int} | sum(h * {small} for h in range({bound}))
        ! {int} // {small} | ! {int} % {small} | ! {small} << {j} + 40 | ! {int} >> {small}
        ! int({element}) | ! math.floor({element}) | ! round({element}) | ! {small} ** ({i} - 1)
        """,
    "element": """
        {vector}[{index}] | {matrix}[{index}, {index}] | {matrix}[{index}][{index}]
        {matrix}[{i}, {j}]
        """,
    "number": """
        {number} + {number} | {number} - {number} | {number} * {element} | {number} * 0.5
        {number} + {number} | {number} / 4 | {number} // 2 | {number} % 5 | -{number}
        abs({number}) | max({number}, {number}) | min({number}, {number}) | float({number})
        {number} if {truth} else {number} | clamp({number}, -2, 3.5) | np.maximum({number}, 1)
        {int} | {int} / 3 | math.sqrt(abs({number})) | {vector}.max() | rounded({part}).sum()
        rounded({vector}[:{i}]) @ rounded({vector}[:{i}]) | sum({vector}) | max({vector})
        ! {part}.min() | ! {number} / {number} | ! kept[-1] | ! math.sqrt({number})
        """,
    "truth": """
        {number} > {number} | {number} <= {number} | {int} == {int} | {int} < {int} | {int} & 1
        not {truth} | {truth} and {truth} | {truth} or {truth} | 0 < {number} < 4 | {element} != 1
        ({vector} > 5).any() | {j} != {i} | {i} + 1 < N and {vector}[{i} + 1] > 0
        ! isinstance(s, int) | ! a is x
        """,
    "bound": "N - {j} | min({j} + 3, N) | find({vector}, 1) | n - 3 | 0 | 3 | 9",
}
#: These kinds have one table, whatever the depth.
OTHERS = {
    "part": """
        {vector}[:{index}] | {vector}[{index}:] | {vector}[{i} : {i} + 3] | {vector}[{j} : {i}]
        {vector}[{index} :: 2] | {vector}[{i} :: -1] | {matrix}[:{i}, {j}] | {matrix}[{i}:, :{j}]
        """,
    "array": """
        {vector} + {vector} | {vector} * {number} | {vector} - {element} | {vector}.copy()
        {vector} | np.maximum({vector}, {vector}) | np.where({vector} > 1, {vector}, {number})
        {vector}[p] | np.roll({vector}, 1)
        """,
    "exit": """
        break | continue | break | continue | return s, {i} | ! return a | ! return
        ! raise Refused({i}) | ! raise ValueError('no')
        """,
}
#: A program takes its statements from some of these groups.
STATEMENTS = {
    "maps": """
        z[{i}] = {number} | z[{i}] += {number} | c[{j}, {i}] = {number} | r = {number}
        c[{i}, {j}] += {number} | a[{i}] = {number}
        """,
    "stencils": """
        x[{index}] = {number} | a[{index}] += {number} | x[{i}] = x[{index}] + {number}
        m[{j}, {index}] = {number} | m[{j}, {i}] += m[{j} - 1, {index}] | b[{index}] = a[{index}]
        c[{index}, {j}] = c[{i}, {j} + 1] - {number} | m[{j} + 1, {i}] = m[{j}, {index}] * 0.5
        m[{i}, 1:] += m[{index}, :-1] | c[:{i}, {i}] = {number}
        """,
    "elements": """
        {vector}[{index}] = {number} | {vector}[{index}] += {number} | {vector}[{i}] -= {number}
        {matrix}[{index}, {index}] = {number} | {matrix}[{j}, {i}] += {number}
        a[{i}], a[{j} - 1] = a[{j} - 1], a[{i}] | x[{i} - 1] = x[{i}] + {number}
        x[{i}] = x[{i} - 1] + {number} | m[{j}, {i}] = m[{j} - 1, {i} - 1] + {number}
        m[{j} - 1, {i}] = m[{j}, {i} - 1] - {number} | bump({vector}, {index}, {number})
        p[{index}] = ({int}) % N
        """,
    "slices": """
        {part}[...] = {number} | {vector}[:{i}] += {vector}[:{i}] | {vector}[{i}:] -= {number}
        {vector}[1:] += {vector}[:-1] | a[:-1] = a[1:] | x[1 : {i} + 1] = x[:{i}]
        {vector}[:] = {array} | {matrix}[{index}] = {array} | {matrix}[:, {index}] += {array}
        {vector}[{i}:] = {vector}[{i}:][::-1] | m[{i}, {i} + 1 :] -= m[{i} + 1 :, {j}] * {element}
        m[{i} + 1 :, {i}:] += m[{i}, {i}:] | c[[{i}, {j}]] = c[[{j}, {i}]] | a[a > {number}] = 1
        np.add({vector}, {number}, out={vector}) | smooth({vector}, {vector}) | a[p] += 1
        ! {vector}[{i} : {i} + 2] = {vector}[:2]
        """,
    "scalars": """
        s += {number} | s = {number} | r = {number} | r -= {number} | s, r = r, {number}
        s = max(s, {number}) | late = {number} | s *= 0.5 | ! GAIN = {number}
        """,
    "ints": """
        t += {int} | t = {int} | u = {int} | u ^= {int} | t, u = u, {int} | t += 1 | u -= {small}
        t = (t * 31 + {small}) % 1009 | u //= 2 | ! t = t * 1000003 + 1 | ! t += p[{i}]
        """,
    "arrays": """
        a, b = b, a | a, b = b, a | x, y = y, x | a = {array} | b = {array} | a += {array}
        b *= 0.5 | a, b = {array}, a | c = c.T | c, m = m, c | b = {vector} | c = c + {vector}
        a, b, x = b, x, a | b = np.zeros_like(a)
        """,
    "lists": """
        kept.append({number}) | kept.append({element}) | kept += [{int}] | rows.append({array})
        pair[0] += {number} | pair[1] = {number} | ! LOG.append({number}) | ! print({i})
        ! s = kept.pop() | ! rows.append({vector})
        """,
    "views": """
        b = {vector};b[{index}] += 1 | e = {part};e += 1 | e = {vector};a[{i}] = 9;s += e[{i}]
        e = {vector}.copy();e[{i}] = {number};b = e | s = {element};{vector}[{i}] -= 1;r += s
        e = a;a = a + 1;e[{i}] = 0 | a, b = b, a;a[{index}] += b[{index}] | a = a[::-1];a[{i}] += 1
        e = np.zeros(3);e[{i} % 3] = {number};z[{i}] = e.sum() | a[{i}] += 1;b = a
        {part}.reshape(-1)[:2] += 1 | {part}.ravel()[:2] += 1 | {vector}.reshape(-1, 1)[{i}] = 7
        np.ascontiguousarray({part})[...] = 3 | e = {matrix}[{j}:, : {i} + 1].T;e += e[0]
        np.asarray({vector}, x.dtype)[{i}] += 1 | {matrix}.flat[{i} * 2] = {number}
        """,
    "classes": """
        s = {truth} | s += {truth} | s = {int} | s = {element} | r = s * {element} | s = -s
        s = np.float32({number}) | s, r = r, s | s = s // 2 | r = s / 3 | s = s + 0.1 | s = abs(s)
        t += isinstance(s, float) | s = s or {number} | a[{i}] = s | s = min(s, r) | r = s == r
        z[{i}] = (a * s)[{i}] | s = p[{i}] | s = round(s) | s = int(s) | r = s % 3 | r = s**2 % 7
        """,
    "python": """
        s += (lambda: {element})() | s += (r := {number}) | table['s'] += {number}
        table['t'], t = t, table['t'] + 1 | s += sum([{element} for _ in range(10)])
        z[:] = [e + {i} for e in {vector}] | t += any(e > {number} for e in {vector})
        try:;    s += x[2 * {i}];except IndexError:;    t += 1 | s, r = pair = [r, {number}]
        try:;    u += 9 // {small};except ZeroDivisionError:;    u = 0 | s = (s, r)[{i} % 2]
        try:;    if {truth}:;        {exit};finally:;    t += 1 | {i} += 1 | {i} = {j} // 2
        match {i} % 3:;    case 0:;        t += 1;    case u:;        s += u
        """,
}
RARE = "! assert {truth}, 'no' | ! del late | ! {vector}[{index}]"
#: {h} is the new counter, {v} a new element and {w} a new row. The header's other fields are filled
#: in the scope around the loop.
LOOPS = """
    for {h} in range(N): | for {h} in range(N): | for {h} in range(1, N - 1):
    for {h} in range({bound}): | for {h} in range({bound}, N): | for {h} in range(N - 1, -1, -1):
    for {h} in range({j} % 2, {bound}, 2): | for {h} in range(N - 1, {bound}, -3):
    for {h} in range(-2, N - 2): | for {h} in reversed(range({bound})):
    for {h} in range(0, N, n % 3 + 1): | for {h} in p: | for {v} in {vector}: | for {w} in {matrix}:
    for {h}, {v} in enumerate({vector}): | for {h}, {w} in enumerate({matrix}):
    for {v} in reversed({vector}): | for {v}, {w} in zip({vector}[1:], {matrix}):
    for {h}, ({v}, _) in enumerate(zip({vector}, p[:{bound}])): | for {v} in {vector}[{index}:]:
    for {h}, {v} in enumerate({vector}[1:], 1): | ! for {h} in range(0, N, n - 2):
    {h} = 0;while {h} < N - 1:;    {h} += 1 | {h} = {bound};while {h} > 0 and {truth}:;    {h} -= 1
    {h} = 0;while True:;    {h} += 2;    if {h} >= N:;        break
    {h} = N - 1;while {h} and {vector}[{h}] < 6:;    {h} //= 2
    """
#: An *affine* program has these tables in place of those above. Its indices are within bounds, so
#: dependence analysis decides whether its steps run in SIMD lanes or on threads.
AFFINE = {
    "vector": "x | y | a | b",
    "matrix": "m | c",
    "index": "{i} | {i} | {i} | {i} - 1 | {i} + 1 | {i} - 2 | {i} + 2 | N - 1 - {i} | {i} // 2 | 2",
    "element": """
        {vector}[{index}] | {vector}[{i}] | {matrix}[{j}, {index}] | {matrix}[{index}, {j} - 1]
        y[{j}] | m[{i}, {j}] | y[p[{i}]]
        """,
}
AFFINE_LOOPS = """
    for {h} in range(2, N - 2): | for {h} in range(2, N - 2): | for {h} in range(2, N - 2):
    for {h} in range(N - 3, 1, -1): | for {h} in range(2 + {j} % 2, N - 2, 2):
    for {h} in range(2, {j}): | for {h} in range(2, min({bound}, N - 2)):
    """
#: Loops with no counter, whose lanes leave at different times.
WHILES = """
    q = {i};while q > 0 and {truth}:;    q //= 2;    t += q
    q = int(p[{i}]);while q > 1:;    q -= 3;    u ^= q
    q = {element};while 1 < abs(q) < 99:;    q //= 2;    r += q
    for _ in range(p[{i}]):;    s += 1 | for _ in range(10):;    if {truth}:;        break
    """
STARTS = """
    x.copy(), y + 1 | np.zeros(N), x * 2 | x, y | x.copy(), np.ones_like(x) | x[::-1], m[0]
    x + y, y.copy() | np.arange(N) * 1.0, y
    """
FRESH = {"s": "0", "r": "k", "t": "0", "u": "i0"}
RESULTS = "a | b | z | x | np.array(kept) | ! late | ! i0"
CHANGES = "GAIN = 0.5 | GAIN = 3 | COUNT += 1 | pass | pass | pass"


def options(text):
    return [form.strip() for line in text.strip().splitlines() for form in line.split("|")]


class LoopWriter:
    """Each program uses a part of the grammar, so that some have loops with independent steps."""

    watched = "ARGUMENTS", "GAIN", "W", "LOG"

    def __init__(self, seed, is_long):
        self.random = chance = random.Random(seed)
        self.share, self.risk = chance.choice([0.2, 0.5, 1]), chance.choice([0, 0, 0.3, 1])
        self.leafiness, self.branching = chance.choice([0.6, 0.75, 0.9]), chance.choice([0, 0.3])
        self.groups = chance.sample(list(STATEMENTS), chance.choice([1, 2, 2, 3]))
        self.is_affine = chance.random() < 0.4
        if self.is_affine:
            self.groups = [chance.choice(["maps", "stencils"]) for _ in range(2)]
            self.groups += chance.choice([[], [], ["scalars"], ["ints"], ["arrays"]])
            self.risk = 0
        self.sizes = (
            [19, 24, 33, 37, 41, 70] if is_long else [13] if self.is_affine else [9, 10, 10]
        )
        # Tracing a nest of loops is most of what a program costs on the interpreter.
        self.loops_left = 2 if is_long else chance.choice([0, 1, 1, 1, 2])
        self.dtype = chance.choice(
            ["float64"] * 5 + ["float32", "float32", "int64", "int32", "uint8"]
        )
        self.chosen, self.scope = {}, {"h": [], "v": [], "w": [], "loops": []}

    def pick(self, text, share=None):
        if text not in self.chosen:
            every = [f for f in options(text) if f[0] != "!" or self.random.random() < self.risk]
            count = min(max(int(len(every) * (share or self.share)), 3), len(every))
            self.chosen[text] = self.random.sample(every, count) or ["pass"]
        form = self.random.choice(self.chosen[text]).removeprefix("! ")
        return form.replace(" OR ", " | ").replace(";", "\n")

    def fill(self, template, depth=2):
        """Within one template, {i} and {j} each stand for one counter."""
        counters = self.scope["h"] or ["2" if self.is_affine else "(n % 5)"]
        names = {"i": counters[-1], "j": self.random.choice([counters[0], *counters])}
        names["item"] = self.random.choice(self.scope["v"] or ["x[0]"])
        names["row"] = self.random.choice(self.scope["w"] or ["x"])

        def part(match):
            if (kind := match[1]) in names:
                return names[kind]
            is_leaf = depth <= 0 or self.random.random() < self.leafiness
            table = OTHERS.get(kind) or (LEAVES if is_leaf else FORMS)[kind]
            table = AFFINE.get(kind, table) if self.is_affine else table
            text = self.fill(self.pick(table, 1 if is_leaf else None), depth - (not is_leaf))
            is_atom = kind == "exit" or not re.search(r"[ ~-]", re.sub(r"\[.*?\]", "", text))
            return text if is_atom or template[match.start() - 1] == "[" else f"({text})"

        return re.sub(r"\{(\w+)\}", part, template)

    def statement(self):
        is_rare = self.risk and self.random.random() < 0.06
        form = self.pick(RARE if is_rare else STATEMENTS[self.random.choice(self.groups)])
        is_misplaced = (form.startswith("{i}") or "{exit}" in form) and not self.scope["h"]
        may_not_end = form.startswith("{i}") and any("while" in own for own in self.scope["loops"])
        return "pass" if is_misplaced or may_not_end else self.fill(form)

    def loop(self, level):
        table, outer = LOOPS, self.scope
        if self.is_affine:
            table = WHILES if level and self.random.random() < 0.3 else AFFINE_LOOPS
        header = self.pick(table, 1)
        names = {"h": f"i{level}", "v": f"v{level}", "w": f"row{level}"}
        new = {kind: [name] * (f"{{{kind}}}" in header) for kind, name in names.items()}
        header = self.fill(re.sub(r"\{([hvw])\}", lambda match: names[match[1]], header), 1)
        new["loops"] = [header]
        self.scope = {kind: outer[kind] + new[kind] for kind in outer}
        # A step that starts its scalars afresh may be independent of the others.
        is_fresh = level == 0 and self.is_affine and self.random.random() < 0.7
        body = self.block(level + 1)
        if is_fresh and (used := [name for name in "srtu" if re.search(rf"\b{name}\b", body)]):
            first = "".join(f"    {name} = {FRESH[name]}\n" for name in used)
            body = f"{first}{body}\n    z[i0] += {' + '.join(used)}"
        text = f"{header}\n{body}"
        self.scope = outer
        if self.random.random() < self.branching / 2:
            text += "\nelse:\n" + textwrap.indent(self.statement(), "    ")
        return text

    def branch(self, level):
        if level and self.random.random() < (0.25 if self.is_affine else 0.5):
            return self.fill("if {truth}:\n    {exit}")
        text = self.fill("if {truth}:\n") + self.block(level, has_branches=False)
        if self.random.random() < 0.4:
            clause = self.random.choice(["\nelse:\n", "\nelif {truth}:\n"])
            text += self.fill(clause) + self.block(level, has_branches=False)
        return text

    def block(self, level, has_branches=True):
        lines = []
        for _ in range(self.random.choice([1, 1, 1, 2, 2, 3] if has_branches else [1, 1, 1, 2])):
            if self.random.random() < self.branching * has_branches:
                lines.append(self.branch(level))
            elif self.loops_left and level < 2 and self.random.random() < 0.3:
                self.loops_left -= 1
                lines.append(self.loop(level))
            else:
                lines.append(self.statement())
        return textwrap.indent("\n".join(lines), "    ")

    def module(self):
        choose = self.random.choice
        lines = [
            "global GAIN",
            "N, z = len(x), np.zeros(len(x))\n"
            "kept, rows, pair, table = [], [], [0, 1.0], dict(s=0, t=1)",
            f"a, b = {choose(options(STARTS))}",
            f"c = {choose(['m.copy()', 'np.zeros((N, N))', 'm + 1', 'm'])}",
            f"s, r = {choose(['0', '0', '0.0', 'k', 'x[0]'])}, {choose(['1', '0.5', 'y[1]'])}",
            f"t, u = {choose(['0', '1', 'n'])}, {choose(['1', '-7', 'N'])}",
            self.loop(0),
        ]
        if self.random.random() < 0.15:
            lines.append(textwrap.dedent(self.block(0)))
        body = "\n".join(lines[6:])
        results = [name for name in "srtuabcz" if re.search(rf"\b{name}\b", body)]
        is_local = self.is_affine and self.random.random() < 0.8
        results = [name for name in results if not (is_local and name in FRESH)]
        results += [form for form in ("kept", "rows", "pair", "table") if form in body]
        lines.append(f"return {', '.join([*results, self.pick(RESULTS, 1)])}")
        if any("late" in line for line in lines):
            lines.insert(1, "if n > 1:\n    late = k")
        return PRELUDE + "def f(x, y, m, p, k, n):\n" + textwrap.indent("\n".join(lines), "    ")

    def arguments(self, size):
        choose, seed = self.random.choice, self.random.randrange(1000)
        x = choose([f"data({seed}, N, T)"] * 7 + [f"data({seed}, 2 * N, T)[::2]"])
        y = choose([f"data({seed + 1}, N, T)"] * 20 + ["X", "X[::-1]", "M[1]", "W"])
        m = f"data({seed + 2}, (N, N), T)" + choose([""] * 7 + [".T"])
        p = f"data({seed + 3}, N, int)" + choose([" * 5 % N"] * 3 + [""])
        k, n = choose(["1.0", "2.5", "-3.0", "0.0"]), choose([0, 1, 2, 5, size - 1, size - 1, -1])
        odd = choose([""] * 9 + ["; X[-2], M[1, -1] = np.nan, np.inf" * ("float" in self.dtype)])
        return (
            f"N, T = {size}, np.{self.dtype}; W = data(0, N, T); X = {x}; M = {m}{odd}\n"
            f"ARGUMENTS = X, {y}, M, {p}, {k}, {n}"
        )

    def steps(self):
        """A second size makes N a symbol, and then loops may be short or empty as well."""
        choose, size = self.random.choice, self.random.choice(self.sizes)
        sizes = [size, size][: choose([1, 1, 2])]
        if self.random.random() < 0.2:
            sizes = [size, choose(self.sizes) + 1, choose([2, 3, 5, size + 2])]
        return [f"{choose(options(CHANGES))}\n{self.arguments(size)}" for size in sizes]

"""Random calls of NumPy's functions, and how a traced call differs from NumPy's, if it does.

A trace or a run that raises does not differ: `jit` then lets NumPy do the work.
"""

import inspect
import operator
import random
import re
import warnings
from functools import partial
from unittest import mock

import numpy as np

import refimpl
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import FUNCTIONS, Tracer, dispatch
from refimpl.frontends.numpy.ufuncs import RULES
from refimpl.frontends.python.snapshots import Snapshot

DTYPES = ["f8", "f8", "f4", "f4", "f2", "i8", "i4", "i1", "u1", "u8", "?"]
SHAPES = [(), (1,), (3,), (3,), (4,), (0,), (2, 3), (2, 3), (3, 3), (3, 1), (1, 3), (0, 3), (2, 0)]
SHAPES += [(2, 3, 4), (3, 3, 3), (2, 1, 3)]
NUMBERS = [0, 1, 2, 3, -1, 300, 0.5, 2.0, -1.5, -0.0, 1e30, True, np.nan, np.inf]

#: What to try for a parameter, by its name. Any other gets an array.
OPTIONS = {
    "axis": [None, 0, 0, 1, -1, -1, 2, (0, 1), (1, 0), (0,), (), [0], True],
    "axes": [None, 0, 1, 2, -1, (0, 1), (1, 0), (-1, -2), (2, 0, 1), (0, 0), ([0], [0]), ()],
    "axis1 axis2 axisa axisb axisc source destination": [0, 1, -1, -2, 2],
    "shape dimensions dims": [
        -1,
        3,
        6,
        (),
        (3, 2),
        (2, 3),
        (-1, 1),
        (1, -1),
        (2, 2, 3),
        (-2,),
        0,
    ],
    "dtype to": [None, "f8", "f4", "f2", "i8", "i1", "u1", "?", ">f4", ">u2"],
    "order": ["C", "F", "K", "A", None, "c", "x"],
    "casting": ["no", "safe", "same_kind", "unsafe"],
    "device": [None, "cpu", "gpu"],
    "copy": [True, False, None],
    "kind": [None, "stable", "introselect", "sort", "table", "x"],
    "mode": ["raise", "clip", "wrap", "valid", "same", "full"],
    "method": ["linear", "lower", "higher", "nearest", "midpoint"],
    "side": ["left", "right"],
    "indexing": ["xy", "ij"],
    "ord": [None, 0, 1, 2, 3, -1, -2, 0.5, np.inf, -np.inf, "fro"],
    "k offset n decimals ddof correction edge_order ndmin": [0, 1, 1, 2, 3, -1, -4, 5],
    "N M num minlength start_or_stop step": [0, 1, 2, 3, 6, -1],
    "kth shift reps repeats window_shape": [0, 1, 2, -1, 5, (1, 2), [2], (2, 0, 1), ()],
    "indices_or_sections": [0, 1, 2, 3, -1, [1], [2, 1], [], 1.5],
    "trim": ["fb", "f", "b", "x"],
    "obj": [0, 1, -1, 3, -5, [0], [2, 0], [1, 1], [], [True, False, True], slice(1, None)],
    "pad_width": [0, 1, 4, (1, 2), ((0, 1), (2, 0)), ((1,), (2,)), -1],
    "stat_length": [None, 0, 1, (2, 1), -1],
    "reflect_type": ["even", "odd"],
    "range": [None, (0, 4), (1, 1), (3, 0), (0, np.inf), (-0.5, 2.5)],
    "keepdims subok stable endpoint retstep sparse equal_nan wrap writeable optimize right invert "
    "include_initial assume_unique overwrite_input returned rowvar bias density "
    "upper increasing": [True, False],
}
OPTIONS = {name: values for names, values in OPTIONS.items() for name in names.split()}
INDICES = ["indices", "ind", "sorter"]
LISTS = ["tup", "arrays", "choices", "choicelist", "keys"]
SCALARS = ["initial", "nan", "posinf", "neginf", "left", "rtol", "atol", "dx", "base", "stop"]
SCALARS += ["start", "fill_value", "constant_values", "end_values", "default", "value", "val"]
SUBSCRIPTS = ["i", "ii", "ii->i", "ij->ji", "ij->", "...->...", "...i->...", "i,i", "i,j", ","]
SUBSCRIPTS += ["ij,jk", "ij,ij->ij", "...i,...i", "ij,kj->ki", "->"]
PAD_MODES = ["constant", "edge", "wrap", "reflect", "symmetric", "linear_ramp", "mean", "median"]
PAD_MODES += ["maximum", "minimum"]
#: What the signatures of these leave to `**kwargs`.
KEYWORDS = {
    "pad": ["constant_values", "end_values", "stat_length", "reflect_type"],
    "einsum": ["dtype", "order", "casting"],
    "view": ["dtype"],
    "__call__": ["out", "out", "where", "dtype", "casting", "order"],
    "reduce": ["axis", "axis", "dtype", "out", "keepdims", "initial", "where"],
    "accumulate": ["axis", "dtype", "out"],
    "outer": ["out"],
}
WRITERS = [
    "setitem",
    "at",
    "put",
    "fill",
    "fill_diagonal",
    "full_like",
    "pad",
    "reduce",
    "accumulate",
]
QUOTIENTS = ["linspace", "logspace", "mean", "nanmean"]
OPERATORS = "add sub mul truediv floordiv mod matmul and_ or_ xor lshift rshift lt eq ne ge"
OPERATORS += " iadd isub imul itruediv ifloordiv ipow imatmul iand"


class Call:
    """One call, whose arguments are source text over named operands."""

    def __init__(self, target, seed):
        self.random = random.Random(f"{name_of(target)} {seed}")
        self.shape, self.dtype = self.random.choice(SHAPES), self.random.choice(DTYPES)
        #: For each name, a function that makes the operand anew, and whether it is traced.
        self.operands = {}
        self.target, self.args, self.kwargs = target, [], {}
        self.name = name_of(target).split(".")[-1]
        if isinstance(target, tuple):
            self.call_ufunc(target[1])
        elif target in (operator, operator.pow):
            name = self.random.choice(OPERATORS.split()) if target is operator else "pow"
            self.function = getattr(operator, name)
            self.args = [self.array(traced=True, plain=True), self.array()]
            if self.function.__name__[0] != "i" and self.chance(0.3):
                self.args.reverse()
        elif target in (operator.getitem, operator.setitem):
            self.function, self.args = target, [self.array(traced=True, plain=True), self.key()]
            self.args += [self.scalar()] if target is operator.setitem else []
        else:
            self.call_function(target)

    def __str__(self):
        arguments = [*self.args, *(f"{name}={text}" for name, text in self.kwargs.items())]
        lines = [f"{name_of(self.function)}({', '.join(arguments)})"]
        for name, (make, is_traced) in self.operands.items():
            value = make()
            strides = getattr(value, "strides", "")
            lines.append(f"{name} = {' '.join(repr(value).split())} {strides} {is_traced=}")
        return "\n  ".join(lines)

    def chance(self, probability):
        return self.random.random() < probability

    def call_ufunc(self, method):
        usual = [np.add, np.multiply, np.maximum, np.subtract, np.minimum, np.fmax]
        usual += [np.logical_and, np.negative, np.floor_divide]
        # `at` would cast the NaNs of most to integers, for which NumPy defines no result.
        is_usual = method == "at" or self.chance(0.3)
        ufunc = self.random.choice(usual if is_usual else sorted(RULES, key=str))
        self.function = getattr(ufunc, method)
        count = {"__call__": ufunc.nin, "outer": 2, "at": ufunc.nin}.get(method, 1)
        self.args = [self.array(traced=True), *(self.array() for _ in range(count - 1))]
        if method == "at":  # NumPy crashes if the values have too many axes, and the key a slice
            self.args[1:] = [self.array(shape=self.random.choice([(), (2,)]))] * (count - 1)
            key = self.key()
            self.args.insert(
                1, "[1, 0, 1]" if "s_" in key or "..." in key or "None" in key else key
            )
        self.add_keywords(KEYWORDS.get(method, []))

    def call_function(self, function):
        self.function, by_position = function, True
        for parameter in inspect.signature(function).parameters.values():
            name, kind = parameter.name, parameter.kind
            is_required = parameter.default is parameter.empty or self.name == "where"
            if kind is parameter.VAR_POSITIONAL:
                self.args += self.variadic()
            elif kind is parameter.VAR_KEYWORD:
                self.add_keywords(KEYWORDS.get(self.name, []))
            elif (
                is_required
                or name in ("a_min", "a_max")
                or self.chance(0.6 if name in ("axis", "mode", "minlength") else 0.2)
            ):
                # Some methods take a dtype before `out`, though their signatures do not say so.
                by_position = by_position and name != "out"
                if by_position and kind is not parameter.KEYWORD_ONLY:
                    self.args.append(self.argument(name))
                elif name != "like":
                    self.kwargs[name] = self.argument(name)
            else:
                by_position = False

    def add_keywords(self, names):
        self.kwargs |= {name: self.argument(name) for name in names if self.chance(0.2)}

    def variadic(self):
        if self.name == "einsum":
            subscripts = self.random.choice(SUBSCRIPTS)
            return [repr(subscripts), *(self.array() for _ in subscripts.split(","))]
        if self.name in ("gradient", "view"):
            return [self.scalar()] * (self.name == "gradient" and self.chance(0.5))
        return [self.array() for _ in range(self.random.choice([1, 1, 2, 3]))]

    def argument(self, name):
        if (self.name, name) == ("pad", "mode"):
            return repr(self.random.choice(PAD_MODES))
        if (self.name, name) == ("interp", "xp"):  # NumPy defines nothing unless it is sorted
            return self.operand(lambda: np.array([-1, 0.5, 2]), self.chance(0.5))
        if (self.name, name) == ("searchsorted", "sorter"):
            return self.random.choice(["None", "[0, 1, 2]", "[0, 1]", "[0, 1, -1]"])
        if self.name == "searchsorted" and not self.args:
            return f"np.sort({self.array()})"
        if name in OPTIONS:
            value = self.random.choice(OPTIONS[name])
            is_traced = type(value) in (int, float, bool) and self.chance(0.1)
            return self.operand(lambda: value, True) if is_traced else repr(value)
        if name == "q" and self.chance(0.9):
            return self.random.choice(["0.3", "1", "0", "[0.5, 1]", "np.float32(0.25)", "[[0.1]]"])
        if name == "bins" and self.chance(0.7):
            return self.random.choice(["1", "4", "0", "[0, 1, 3]", "[3, 1, 0]", "[0, 2, 1]", "[1]"])
        if name in (*LISTS, "condlist", "multi_index"):
            dtype = {"condlist": "?", "multi_index": "i8"}.get(name)
            return f"[{self.array(dtype)}, {self.array(dtype)}]"
        if name in SCALARS and self.args:
            return self.scalar()
        if name == "out":
            shapes = [self.shape, self.shape[1:], self.shape[:-1], (), (2, *self.shape)]
            if "cum" in self.name:  # NumPy crashes if their `out` has rank 0
                shapes = [shape or (1,) for shape in shapes]
            return self.array(shape=self.random.choice(shapes), traced=True, plain=True)
        is_index = name in INDICES or (self.name in ("choose", "bincount") and not self.args)
        dtype = "i8" if is_index else "?" if name in ("where", "mask") else None
        return self.array(dtype, traced=not self.operands or None, plain=name == "self")

    def key(self):
        def item():
            kind = self.random.randrange(10)
            if kind < 3:
                shape = self.random.choice([(), (2,), (2, 1), (0,)])
                return self.array("i8", shape)
            if kind == 3:
                return self.array("?", self.random.choice([self.shape, self.shape[:1]]))
            items = ["0", "-1", "3", "None", "...", "np.s_[:]", "np.s_[1:]", "np.s_[::-2]", "[]"]
            return self.random.choice([*items, "True", "[1, 1]"])

        items = [item() for _ in range(self.random.choice([0, 1, 1, 1, 2, 2, 3]))]
        return items[0] if len(items) == 1 else f"({', '.join(items)})"

    def scalar(self):
        return self.array(shape=() if self.chance(0.7) else None)

    def array(self, dtype=None, shape=None, traced=None, plain=False):
        """Text for an array, or unless it is `plain`, for a number or a list."""
        choice = self.random.choice
        traced = self.chance(0.75) if traced is None else traced
        if shape is None:
            others = [self.shape[-1:], self.shape[::-1], (), choice(SHAPES)]
            shape = self.shape if not self.operands or self.chance(0.6) else choice(others)
        if not shape and not plain and self.chance(0.5):
            number = choice([0, 1, -1, 5] if dtype == "i8" else [True] if dtype else NUMBERS)
            return self.operand(lambda: number, traced)
        is_index = dtype == "i8"
        if dtype is None or self.chance(0.15):
            dtype = self.dtype if self.chance(0.6) else choice(DTYPES)
        pool = [0, 1, 1, 2] if is_index else [0, 1, 2, 3, 4, 5, 7, 100]
        pool += [-1, -3] if self.chance(0.3 if is_index else 0.7) else []
        if dtype[0] == "f":
            pool += [0.5, 2.5, *([np.nan, np.inf, -np.inf, -0.0] if self.chance(0.3) else [])]
        values = np.array([choice(pool) for _ in range(int(np.prod(shape)))]).reshape(shape)
        values = values % 2 == 1 if dtype == "?" else values.astype(dtype)
        form = choice(["C"] * 6 + ["F", "strided", "T", "flipped", "temporary", "list", "repeated"])
        if not shape:
            return self.operand(values.copy if self.chance(0.5) else lambda: values[()], traced)
        if form == "list" and not plain and self.operands and values.size:
            if traced and values.ndim == 1:
                return f"list({self.operand(values.copy, True)})"
            return repr(values.tolist())
        makers = {"F": partial(values.copy, "F"), "T": values.T.copy}
        makers["strided"] = lambda: np.repeat(values, 2, -1)[..., ::2]
        name = self.operand(makers.get(form, values.copy), traced)
        texts = {"T": "{0}.T", "flipped": "{0}[::-1]", "temporary": "{0}.copy()"}
        return (
            (texts | {"repeated": "np.broadcast_to({0}[:1], {0}.shape)"})
            .get(form, "{0}")
            .format(name)
        )

    def operand(self, make, is_traced):
        name = f"x{len(self.operands)}"
        self.operands[name] = make, is_traced
        return name

    def evaluate(self, operands):
        """The arrays that were passed, and the result."""
        scope = {"np": np, "nan": np.nan, "inf": np.inf, **operands}
        args = [eval(text, scope) for text in self.args]
        kwargs = {name: eval(text, scope) for name, text in self.kwargs.items()}
        passed = [
            leaf for leaf in leaves([args, [*kwargs.values()]]) if isinstance(leaf, np.ndarray)
        ]
        function, recording = self.function, Recording.active()
        is_method = getattr(function, "__objclass__", None) is np.ndarray
        if is_method and not isinstance(args[0], np.ndarray):
            raise TypeError("a scalar has only some of the methods of an array")
        if recording and function in FUNCTIONS:
            return passed, dispatch(recording, function, args, kwargs)
        if is_method:
            return passed, getattr(args[0], function.__name__)(*args[1:], **kwargs)
        return passed, function(*args, **kwargs)


def name_of(target):
    if isinstance(target, tuple):
        return f"ufunc.{target[1]}"
    owner = getattr(target, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{owner.__name__}.{target.__name__}"
    return f"{getattr(target, '__module__', None) or 'ndarray'}.{target.__name__}"


def targets():
    """All that traces. Older releases of NumPy give no signature for some."""
    found = {*FUNCTIONS, operator}
    found |= {
        method
        for name, method in vars(np.ndarray).items()
        if callable(method) and (getattr(np, name, None) in FUNCTIONS or name == "fill")
    }
    return sorted(filter(_has_parameters, found), key=name_of)


def _has_parameters(target):
    try:
        return not callable(target) or bool(inspect.signature(target))
    except ValueError:
        return False


def leaves(tree):
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in leaves(item)]
    return [tree]


def outline(tree):
    """The types of the containers and of the leaves, as `isinstance` sees them."""
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(map(outline, tree))
    is_scalar = isinstance(tree, np.generic)
    return f"{tree.dtype} scalar" if is_scalar else tree.__class__.__name__


def _is_writable(tracer):
    try:
        tracer[...] = 0
    except refimpl.TraceError:
        return False
    return True


def _shares(first, second):
    """True, False, or None where tracing does not claim to know."""
    if not isinstance(first, Tracer):
        return None
    storage = first.view_of_memory.storage
    if not isinstance(second, Tracer):
        return None if any(alias.is_captured for alias in [storage, *storage.may_alias]) else False
    other = second.view_of_memory.storage
    return storage is other or (
        None if other in storage.may_alias or storage.is_captured else False
    )


def _root(array):
    return array if getattr(array, "base", None) is None else _root(array.base)


def _facts_of_memory(passed, result):
    """What is known of the arrays in `result`, by a name for each fact."""
    facts = {}
    arrays = [leaf for leaf in leaves(result) if isinstance(leaf, np.ndarray)]
    for position, array in enumerate(arrays):
        is_traced, name = isinstance(array, Tracer), f"result {position}"
        for number, other in enumerate(passed + arrays[:position]):
            if is_traced == isinstance(other, Tracer):
                facts[f"{name} is array {number}"] = array is other
            sharing = f"{name} shares memory with array {number}"
            if is_traced:
                facts[sharing] = _shares(array, other)
            elif _root(array) is not _root(other):
                facts[sharing] = False
            elif np.shares_memory(array, other):  # parts of one array that do not overlap are free
                facts[sharing] = True
        if is_traced:
            view = array.view_of_memory
            facts[f"{name} is row-major"] = (not view.parent and view.storage.row_major) or None
            facts[f"{name} gives row-major results"] = view.in_row_major_order or None
        else:
            facts[f"{name} is row-major"] = array.flags.c_contiguous
            facts[f"{name} gives row-major results"] = np.asarray(array == 0).flags.c_contiguous
    return facts


def _facts_of_writes(result):
    arrays = [leaf for leaf in leaves(result) if isinstance(leaf, np.ndarray)]
    return {
        f"result {position} can be written": (
            _is_writable(array) or None if isinstance(array, Tracer) else array.flags.writeable
        )
        for position, array in enumerate(arrays)
    }


def _traced(call):
    names = [name for name, (_, is_traced) in call.operands.items() if is_traced]
    operands = {name: make() for name, (make, _) in call.operands.items()}
    facts, results = {}, []

    def function(*tracers):
        passed, result = call.evaluate(operands | dict(zip(names, tracers, strict=True)))
        facts.update(_facts_of_memory(passed, result), outline=outline(result))
        results[:] = leaves(result) + passed
        return [leaf for leaf in results if isinstance(leaf, Tracer)]

    def writing(*tracers):
        facts.update(_facts_of_writes(call.evaluate(operands | dict(zip(names, tracers)))[1]))  # noqa: B905
        return ()

    arguments = [operands[name] for name in names]
    # The membrane would hide the tracers from the code above, and refuse its notes as effects.
    with mock.patch.object(Snapshot, "run", lambda _, f, named, count: f(*dict(named).values())):
        graph = refimpl.trace(function, *arguments)
        refimpl.trace(writing, *arguments)
    outputs = iter(refimpl.run(graph, *arguments))
    values = [next(outputs) if isinstance(leaf, Tracer) else leaf for leaf in results]
    return facts, values + list(operands.values())


def _untraced(call):
    operands = {name: make() for name, (make, _) in call.operands.items()}
    passed, result = call.evaluate(operands)
    facts = _facts_of_memory(passed, result) | _facts_of_writes(result)
    return facts | {"outline": outline(result)}, leaves(result) + passed + list(operands.values())


REFUSED = "refused"


def difference(call):
    """What differs, in words. Or else None, or `REFUSED` if only NumPy has an answer."""
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = _untraced(call)
        except Exception as error:
            expected = error
        try:
            facts, values = _traced(call)
        except Exception:
            return None if isinstance(expected, Exception) else REFUSED
    if isinstance(expected, Exception):
        return f"NumPy raises {expected!r}"
    for name, fact in sorted(facts.items()):
        if fact is not None and fact != expected[0].get(name, fact):
            return f"{name}: {fact}, not {expected[0][name]}"
    for found, wanted in zip(map(np.asarray, values), map(np.asarray, expected[1]), strict=True):
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return f"type: {found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}"
        if not (_is_unspecified(call) or _agree(found, wanted, call)):
            return f"values: {found.tolist()}, not {wanted.tolist()}"
    return None


def _casts_what_does_not_fit(call):
    """C, and so NumPy, defines no integer for a float that is out of range."""
    operands = [np.asarray(make()) for make, _ in call.operands.values()]
    has_integers = any(operand.dtype.kind in "iu" for operand in operands)
    casts = re.search("'>?[iu][0-9]'|unsafe", str(call)) or (call.name in WRITERS and has_integers)
    if "round" in call.name:
        return "uint64" in str(call)
    return casts and (
        call.name in QUOTIENTS or re.search(r"nan\b|inf\b|e\+30|'u8'|uint64", str(call))
    )


def _is_unspecified(call):
    """NumPy promises nothing of new memory, or of the order of what a sort need not tell apart."""
    options = [*call.args[2:3], call.kwargs.get("assume_unique")]
    return (
        "empty" in call.name
        or (call.name == "__call__" and "where" in call.kwargs and "out" not in call.kwargs)
        or "partition" in call.name
        or (call.name == "argsort" and "'stable'" not in str(call))
        or (call.name == "isin" and "True" in options)
        or _casts_what_does_not_fit(call)
        # In NumPy 2.4, the vector loops of these overwrite their own running result.
        or name_of(call.function) in ("power.reduce", "arctan2.reduce")
    )


def _agree(found, wanted, call):
    if wanted.dtype.kind != "f":
        return np.array_equal(found, wanted)
    dtypes = [np.asarray(make()).dtype for make, _ in call.operands.values()]
    dtypes += [np.dtype("f4")] * ("float32" in str(call))
    if (
        "f2" in dtypes
        and np.isinf(wanted).any()
        and re.search("sum|prod|reduce|accumulate", call.name)
    ):
        return True  # the numeric contract keeps their totals in float32, where NumPy's overflow
    rounding = max(np.finfo(dtype).eps for dtype in [wanted.dtype, *dtypes] if dtype.kind == "f")
    margin = rounding * (1024 if call.name == "logspace" else 16)  # a power magnifies an error
    return np.allclose(found, wanted, margin, margin, equal_nan=True)

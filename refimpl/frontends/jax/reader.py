"""From a JAX function to its jaxpr, and from each equation of that to nodes.

A converter is `function(call, *operands)`, and gives a tensor or a list of them. JAX has already
promoted the operands, and worked out the types of the results.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from refimpl.composites.narrow import convert
from refimpl.errors import TraceError, TruefoldError, UnsupportedError, locate, tracing_with
from refimpl.frontends.numpy.arguments import positional_names, replace_leaves, walk
from refimpl.ir.builder import Builder
from refimpl.ir.graph import Graph
from refimpl.ir.op import require
from refimpl.ir.trees import flatten, map_leaves
from refimpl.ir.types import DType, TensorType
from refimpl.passes.dead_code import remove_dead_code
from refimpl.tensor import Tensor, constant

Converter = Callable[..., Tensor | Sequence[Tensor]]
CONVERTERS: dict[str, Converter] = {}
#: These print, and change no result.
_IGNORED = {"debug_print", "debug_callback"}
_RESULTS = jax.Array | np.ndarray | np.generic | int | float
JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_LIBRARY_FOLDERS = (JAX_FOLDER, os.path.dirname(__file__) + os.sep)


def converts(names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        return converter

    return register


@dataclass(frozen=True)
class Call:
    """One equation. `call["axes"]` is a parameter of its primitive."""

    builder: Builder
    equation: JaxprEqn

    def __getitem__(self, parameter: str) -> Any:
        if parameter not in self.equation.params:
            raise UnsupportedError(f"JAX {jax.__version__} gives this primitive in an unknown form")
        return self.equation.params[parameter]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def dtype(self) -> DType:
        """That of the first result, as `shape` is."""
        return _type_of(self.equation.outvars[0]).dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return _type_of(self.equation.outvars[0]).shape_at({})

    def run(self, jaxpr: Any, *operands: Tensor) -> list[Tensor]:
        """The results of a jaxpr that is one of its parameters."""
        line = self.builder.source
        results = _read(self.builder, jaxpr, operands)
        self.builder.source = line
        return results


def read_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Graph:
    """The arrays among the arguments become inputs. Anything else is passed as it is."""
    given = [*zip(positional_names(function, len(args)), args, strict=True), *kwargs.items()]
    parts = (part for argument in given for part in walk(*argument))
    types = {name: _type_of_input(name, leaf) for name, leaf, _ in parts if _is_input(leaf)}
    structures = []

    def flat(*arrays: Any) -> list[Any]:
        traced = dict(zip(types, arrays, strict=True))
        passed = [replace_leaves(traced.get, name, argument) for name, argument in given]
        named = dict(zip(kwargs, passed[len(args) :], strict=True))
        leaves, structure = flatten(function(*passed[: len(args)], **named))
        structures.append(structure)
        for leaf in (it for it in leaves if not isinstance(it, _RESULTS)):
            kind = type(leaf).__name__
            raise TraceError(f"a function returns arrays, in tuples, lists and dicts, not {kind}")
        return leaves

    # Unless 64 bits are enabled, JAX narrows its arguments.
    dtypes = [jax.dtypes.canonicalize_dtype(it.dtype) for it in types.values()]
    shapes = (it.shape_at({}) for it in types.values())
    with tracing_with("JAX"):
        jaxpr = jax.make_jaxpr(flat)(*map(jax.ShapeDtypeStruct, shapes, dtypes))
    builder = Builder()
    inputs = [Tensor(builder, builder.input(*pair)) for pair in types.items()]
    results = _read(builder, jaxpr, list(map(convert, inputs, dtypes)))
    return remove_dead_code(
        builder.finish(map_leaves(lambda at: results[at].value, structures[-1]))
    )


def _is_input(leaf: Any) -> bool:
    is_array = hasattr(leaf, "__dlpack__") and not isinstance(leaf, type | np.generic)
    return is_array or isinstance(leaf, TensorType | jax.ShapeDtypeStruct)


def _type_of_input(name: str, leaf: Any) -> TensorType:
    try:
        if not all(isinstance(size, int) for size in leaf.shape):
            raise UnsupportedError(f"a JAX function is read at fixed sizes, not at {leaf.shape}")
        return TensorType(leaf.dtype, leaf.shape)
    except TruefoldError as error:
        locate(error, f"argument {name!r}", "")
        raise


def _type_of(variable: Any) -> TensorType:
    return TensorType(variable.aval.dtype, variable.aval.shape)


def _read(builder: Builder, jaxpr: Any, operands: Sequence[Tensor]) -> list[Tensor]:
    jaxpr, stored = (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, [])
    arrays = dict(zip(jaxpr.constvars, stored, strict=True))
    tensors = dict(zip(jaxpr.invars, operands, strict=True))

    def tensor(atom: Any) -> Tensor:
        if isinstance(atom, Literal):
            return constant(builder, np.asarray(atom.val, _type_of(atom).dtype))
        if atom not in tensors:
            tensors[atom] = constant(builder, np.asarray(arrays[atom], _type_of(atom).dtype))
        return tensors[atom]

    # JAX caches the jaxprs of its own functions, with the lines of whoever called them first.
    has_own_lines = not (jaxpr.debug_info.func_filename or "").startswith(JAX_FOLDER)
    for equation in _live_equations(jaxpr):
        builder.source = (has_own_lines and _user_line(equation)) or builder.source
        call = Call(builder, equation)
        try:
            if call.name not in CONVERTERS:
                raise UnsupportedError("this JAX primitive is not supported")
            results = _converted(call, [tensor(atom) for atom in equation.invars])
        except TruefoldError as error:
            locate(error, call.name, builder.source)
            raise
        tensors.update(zip(equation.outvars, results, strict=True))
    return [tensor(atom) for atom in jaxpr.outvars]


def _converted(call: Call, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    outputs = call.equation.outvars
    # XLA allows what our ops refuse, such as a window longer than its axis, if nothing results.
    if not call.equation.effects and all(0 in getattr(it.aval, "shape", ()) for it in outputs):
        types = map(_type_of, outputs)
        return [constant(call.builder, np.empty(it.shape_at({}), it.dtype)) for it in types]
    results = CONVERTERS[call.name](call, *operands)
    results = [results] if isinstance(results, Tensor) else results
    ours, theirs = [it.type for it in results], list(map(_type_of, outputs))
    require(ours == theirs, f"it was read as giving {ours}, but JAX gives {theirs}")
    return results


def _live_equations(jaxpr: Any) -> list[JaxprEqn]:
    """Those that a result depends on, or that have an effect. The others need no converter."""
    live, needed = [], {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    for equation in reversed(jaxpr.eqns):
        has_effect = equation.effects and equation.primitive.name not in _IGNORED
        if has_effect or not needed.isdisjoint(equation.outvars):
            live.append(equation)
            needed.update(atom for atom in equation.invars if not isinstance(atom, Literal))
    return live[::-1]


def _user_line(equation: JaxprEqn) -> str:
    """The innermost line outside JAX that led to the equation."""
    stack: Any = equation.source_info.traceback
    for frame in stack.frames if stack else ():
        if not frame.file_name.startswith(_LIBRARY_FOLDERS):
            return f"{os.path.basename(frame.file_name)}:{frame.line_num}"
    return ""

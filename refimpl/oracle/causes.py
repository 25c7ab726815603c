"""Likely causes. Each is a fault that can be planted in the reference, to see if results match."""

import dataclasses
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from refimpl.composites.convolution import Conv
from refimpl.errors import InputError
from refimpl.interpreter.contract import Contract
from refimpl.interpreter.evaluation import evaluate_node, walk
from refimpl.ir.graph import Node
from refimpl.ir.types import FLOAT32, FLOAT64, Array, Sizes, is_bfloat16, is_float, is_half
from refimpl.ops.along_axes import Matmul, Reduce
from refimpl.ops.pointwise import Div, Pointwise, Sqrt
from refimpl.ops.rounding import RoundTo
from refimpl.ops.transcendental import Erf
from refimpl.oracle.estimates import distance, widen
from refimpl.oracle.judging import judge
from refimpl.oracle.report import Element
from refimpl.oracle.tiles import Evidence
from refimpl.passes.decomposition import decompose

#: A fault explains the results if it leaves no more than this share of their error.
_UNEXPLAINED = 0.3
#: How long to spend on trying each fault at each node.
_SECONDS = 30


@dataclass(frozen=True)
class Fault:
    description: str
    applies: Callable[[Node], bool]
    #: The op and its operands to its result.
    evaluate: Callable[..., Array]
    #: Whether any multiple of its effect counts.
    has_any_size: bool = False
    #: Whether it is a mode of the machine, which no node can have alone.
    is_global: bool = False


def _is_sum(node: Node) -> bool:
    is_sum = isinstance(node.op, Matmul) or (isinstance(node.op, Reduce) and node.op.kind == "add")
    return is_sum and is_float(node.outputs[0].type.dtype)


def _operands_in(format: str, name: str) -> Fault:
    return Fault(
        f"{name} operands",
        lambda node: isinstance(node.op, Matmul) and node.outputs[0].type.dtype == FLOAT32,
        lambda op, *operands: op.evaluate(*map(RoundTo(format).evaluate, operands)),
    )


def _without_last_term(op: Matmul | Reduce, x: Array, *others: Array) -> Array:
    x = np.array(x)
    axes = op.axes if isinstance(op, Reduce) else [x.ndim - 1]
    x[tuple(slice(-1, None) if axis in axes else slice(None) for axis in range(x.ndim))] = 0
    return op.evaluate(x, *others)


def _erf_by_tanh(_: Erf, x: Array) -> Array:
    """The tanh form of GELU stands in for erf(x / sqrt(2))."""
    z = widen(x) * np.sqrt(2)
    return np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)).astype(x.dtype)


def _flushed(x: Array) -> Array:
    return x * (np.abs(x) >= np.finfo(x.dtype).tiny) if x.dtype in (FLOAT32, FLOAT64) else x


def _is_float(kind: type, node: Node) -> bool:
    return isinstance(node.op, kind) and is_float(node.outputs[0].type.dtype)


_FAULTS = (
    Fault("the tanh form of GELU", partial(_is_float, Erf), _erf_by_tanh),
    _operands_in("tf32", "tf32"),
    _operands_in("bf16", "bf16"),
    _operands_in("tf32/truncate", "truncated tf32"),
    _operands_in("bf16/truncate", "truncated bf16"),
    Fault(
        "a mean or a variance that divides by n - 1",
        lambda node: _is_float(Div, node) and node.origin.endswith(("mean", "norm")),
        lambda op, total, count: op.evaluate(total, count - count.dtype.type(1)),
    ),
    Fault(
        "another epsilon under a square root",
        partial(_is_float, Sqrt),
        lambda op, x: op.evaluate(x + x.dtype.type(1e-5)),
        has_any_size=True,
    ),
    Fault("a sum that drops its last term", _is_sum, _without_last_term),
    Fault(
        "subnormals flushed to zero",
        partial(_is_float, Pointwise),
        lambda op, *operands: _flushed(np.asarray(op.evaluate(*map(_flushed, operands)))),
        is_global=True,
    ),
)
#: Wider contracts, from the mildest. That results are within one is a weaker hint.
_LIBERTIES: tuple[dict[str, Any], ...] = (
    {"fma": True},
    {"reciprocal": True},
    {"excess_precision": True},
    {"reassociation": True},
    {"open_corners": True},
    {"flush_to_zero": True},
    {"stepwise_rounding": True},
    {"convolution": "fft"},
    {"convolution": "winograd"},
    {"ulps": 64},
    {"split_k": 4},
    {"split_k": 16},
    {"operands": "tf32"},
    {"accumulator": "float16"},
    {"operands": "bf16"},
    {"accumulator": "bfloat16"},
)


class Inquiry:
    """The search for why a candidate failed. In a large check it stays near the worst element."""

    def __init__(self, evidence: Evidence, worst: Element | None) -> None:
        self.evidence = near = evidence.around(worst.output, worst.index) if worst else evidence
        self.arrays, self.sizes, self.got = near.arrays, near.sizes, near.got
        self.graph = decompose(near.graph)

    def cause(self, contract: Contract) -> tuple[str, Collection[Node]]:
        """A description, if one fits, and the node that has the fault, if only one has."""
        with np.errstate(all="ignore"):
            deadline = time.monotonic() + _SECONDS
            # A fault of any size can mimic others, so it comes last.
            for fault, sites in sorted(self._suspicions(), key=lambda it: it[0].has_any_size):
                if time.monotonic() > deadline:
                    break
                if self._explains(fault, sites):
                    return f"consistent with {fault.description}", sites if len(sites) == 1 else ()
        if self.evidence.output is not None and not judge(self.evidence, contract, False).failed:
            return "", ()  # it takes more elements to see, so any term would seem to allow it
        for liberty in _LIBERTIES:
            ((term, value),) = liberty.items()
            if getattr(contract, term) == value or not self._has_a_use_for(term, value):
                continue
            if judge(self.evidence, dataclasses.replace(contract, **liberty), thorough=False):
                return f"unknown, but {term}={value!r} would allow an error this large", ()
        return "", ()

    def _has_a_use_for(self, term: str, value: Any) -> bool:
        dtypes = {it.type.dtype for it in self.graph.producers}
        if term == "convolution":
            return any(isinstance(node.op, Conv) for node in self.evidence.graph.walk())
        if term in ("stepwise_rounding", "split_k"):
            return any(map(is_half, dtypes))
        return value != "bfloat16" or any(map(is_bfloat16, dtypes))

    def _suspicions(self) -> Iterator[tuple[Fault, Collection[Node]]]:
        """Each fault everywhere, and then at each node."""
        sites = {fault: list(filter(fault.applies, self.graph.nodes)) for fault in _FAULTS}
        yield from ((fault, set(nodes)) for fault, nodes in sites.items() if nodes)
        for fault, nodes in sites.items():
            if len(nodes) > 1 and not fault.is_global:
                yield from ((fault, {node}) for node in nodes)

    def _explains(self, fault: Fault, sites: Collection[Node]) -> bool:
        right, got = self._right, _end_to_end(self.got.values())
        faulty = self._results(dict.fromkeys(sites, fault))
        if faulty.shape != got.shape:
            return False
        if fault.has_any_size:
            effect, error = np.nan_to_num(faulty - right), np.nan_to_num(got - right)
            faulty = right + effect * (effect @ error) / (effect @ effect)
        return bool(distance(got, faulty).sum() < _UNEXPLAINED * distance(got, right).sum())

    @cached_property
    def _right(self) -> Array:
        return self._results({})

    def _results(self, planted: Mapping[Node, Fault]) -> Array:
        """Those of the reference with these faults, as one flat array."""

        def evaluate(node: Node, operands: Sequence[Array], sizes: Sizes) -> list[Array]:
            if node in planted:
                return [np.asarray(planted[node].evaluate(node.op, *operands))]
            return evaluate_node(node, operands, sizes)

        try:
            results = walk(self.graph, self.arrays, self.sizes, evaluate)
        except InputError:  # the fault led to a bad index or size
            return np.empty(0)
        return _end_to_end(results[at] for at in self.got)


def _end_to_end(arrays: Iterable[Array]) -> Array:
    return np.concatenate([widen(array).ravel() for array in arrays])

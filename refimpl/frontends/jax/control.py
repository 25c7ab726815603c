"""Calls, which are inlined, and branches and loops, which become regions."""

from collections.abc import Callable, Sequence

import numpy as np

from refimpl.frontends.jax.reader import Call, converts
from refimpl.frontends.jax.structure import flipped, spread
from refimpl.ir.graph import Value
from refimpl.ir.op import Op
from refimpl.ops.control import If, While
from refimpl.ops.sources import Iota
from refimpl.passes import regions
from refimpl.tensor import Tensor, constant, source, where

Body = Callable[..., Sequence[Tensor]]


@converts("jit call closed_call composite remat2")
def inline(call: Call, *operands: Tensor) -> list[Tensor]:
    parameters = call.equation.params
    return call.run(parameters["jaxpr" if "jaxpr" in parameters else "call_jaxpr"], *operands)


def _control(
    record: Callable[..., Op], bodies: Sequence[Body], first: Sequence[Tensor], carries: bool
) -> list[Tensor]:
    """An op with a region for each of `bodies`, which take its `first` operands if it `carries`."""
    builder = first[0].builder

    def region(body: Body) -> regions.OpenRegion:
        def on_values(*values: Value) -> list[Value]:
            return [x.value for x in body(*(Tensor(builder, value) for value in values))]

        return regions.record_region(builder, [x.type for x in first if carries], on_values)

    graphs, captured = regions.close_regions(*map(region, bodies), producers=builder.producers)
    results = builder.emit_many(record(*graphs), [x.value for x in first] + captured)
    return [Tensor(builder, value) for value in results]


@converts("platform_index")
def platform_index(call: Call) -> Tensor:
    return constant(call.builder, np.array(_for_the_cpu(call["platforms"]), call.dtype))


def _for_the_cpu(platforms: Sequence[Sequence[str] | None]) -> int:
    """The branches for several platforms mean the same. None stands for any other platform."""
    return next((at for at, names in enumerate(platforms) if names is None or "cpu" in names), 0)


@converts("cond")
def cond(call: Call, index: Tensor, *operands: Tensor) -> list[Tensor]:
    branches = call["branches"]
    if platforms := call.equation.params.get("branches_platforms"):
        return call.run(branches[_for_the_cpu(platforms)], *operands)

    def among(start: int, stop: int) -> list[Tensor]:
        if stop - start == 1:
            return call.run(branches[start], *operands)
        middle = (start + stop) // 2
        halves = [lambda: among(start, middle), lambda: among(middle, stop)]
        return _control(If, halves, [index < middle], carries=False)

    return among(0, len(branches))


@converts("while")
def while_loop(call: Call, *operands: Tensor) -> list[Tensor]:
    """Under `vmap` the condition is an array. Then each lane stops when its own turns false."""
    first, second = call["cond_nconsts"], call["cond_nconsts"] + call["body_nconsts"]
    is_batched = bool(call["cond_jaxpr"].out_avals[0].shape)

    def truth(*carried: Tensor) -> Tensor:
        return call.run(call["cond_jaxpr"], *operands[:first], *carried)[0]

    def condition(*carried: Tensor) -> list[Tensor]:
        lanes = truth(*carried)
        return [lanes.reduce("max", range(lanes.rank)).reshape(()) if is_batched else lanes]

    def body(*carried: Tensor) -> list[Tensor]:
        results = call.run(call["body_jaxpr"], *operands[first:second], *carried)
        if not is_batched:
            return results
        lanes, pairs = truth(*carried), zip(results, carried, strict=True)
        return [where(spread(lanes, range(lanes.rank), old.rank), new, old) for new, old in pairs]

    return _control(While, [condition, body], operands[second:], carries=True)


@converts("scan")
def scan(call: Call, *operands: Tensor) -> list[Tensor]:
    if "ft_in" in call.equation.params:  # as newer releases of JAX group the operands
        start, count, _ = map(len, call["ft_in"].unpack())
    else:
        start, count = call["num_consts"], call["num_carry"]
    fixed, carried, scanned = operands[:start], operands[start:][:count], operands[start + count :]

    def in_order(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [flipped(x, 0) if call["reverse"] else x for x in tensors]

    def step(*tensors: Tensor) -> list[Tensor]:
        return call.run(call["jaxpr"], *fixed, *tensors[: len(operands) - start])

    rows = in_order(scanned) or [source(call.builder, Iota(call["length"]))]
    results = regions.scan(step, carried, rows)
    return results[:count] + in_order(results[count:])

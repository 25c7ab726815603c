"""Compiling a micro-kernel once, for all the GEMMs that have its shape of tile.

It is most of a GEMM's code, and a model has far more GEMMs than shapes of tile.
"""

import math
from dataclasses import replace

from fastpath.loopir.statements import Function, Invoke, Matrix, MultiplyTile
from fastpath.loopir.values import Buffer, Local
from refimpl.ir.dims import Dim, bounds
from refimpl.ir.types import name_of

#: Up to this many multiply-adds of vectors, the cost of a call would show.
_BRIEF_WORK = 400


def is_brief(call: MultiplyTile) -> bool:
    return bounds(call.steps)[1] * call.height * call.vectors <= _BRIEF_WORK


def outlined(call: MultiplyTile) -> Invoke:
    """A call of a function whose parameters are all that differs from one GEMM to another."""
    buffers: dict[Buffer, Buffer] = {}
    sizes: dict[Local, Dim] = {}

    def size(name: str, given: Dim, lowest: float = 0) -> Dim:
        sizes[parameter := Local(name, (lowest, math.inf))] = given
        return parameter.expr

    def buffer(name: str, given: Buffer) -> Buffer:
        buffers[parameter := Buffer(name, given.dtype)] = given
        return parameter

    def matrix(name: str, given: Matrix) -> Matrix:
        """A stride stays in the code if it is the usual one."""

        def layout(axis: str, old: Dim | Buffer, usual: Dim | Buffer) -> Dim | Buffer:
            if isinstance(old, Buffer):
                return buffer(f"{name}_{axis}", old)
            return old if old == usual else size(f"{name}_{axis}", old, -math.inf)

        return Matrix(
            buffer(name, given.buffer),
            size(f"{name}_start", given.start, -math.inf),
            layout("rows", given.rows, call.tile.rows if name in ("tile", "panel") else -1),
            layout("columns", given.columns, 1),
        )

    general = replace(
        call,
        tile=matrix("tile", call.tile),
        left=matrix("left", call.left),
        panel=matrix("panel", call.panel),
        upcoming=call.upcoming and matrix("upcoming", call.upcoming),
        first_row=size("first_row", call.first_row),
        rows=size("rows", call.rows),
        steps=size("steps", call.steps),
        steps_done=size("steps_done", call.steps_done),
    )
    name = f"multiply_{call.height}x{call.vectors * call.lanes}_{name_of(call.left.buffer.dtype)}"
    function = Function(name, tuple(buffers), tuple(sizes), (), (general,))
    return Invoke(function, tuple(buffers.values()), tuple(sizes.values()), is_inlined=False)

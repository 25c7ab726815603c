"""NumPy's functions that select elements, so that the size of the result depends on data."""

from typing import Any

import numpy as np

from refimpl.frontends.numpy.memory import Cell, View
from refimpl.frontends.numpy.promotion import to_tensor
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.tracer import Tracer, implements
from refimpl.frontends.shared import data_sizes
from refimpl.ir.op import require
from refimpl.ir.types import BOOL


@implements(np.nonzero)
def nonzero(recording: Recording, a: Any) -> tuple[Tracer, ...]:
    mask = to_tensor(recording, a, BOOL)
    require(mask.rank, "nonzero needs an array with at least one axis")
    # NumPy gives the columns of one table, which have gaps if there are several.
    cells = (Cell(positions, row_major=mask.rank == 1) for positions in data_sizes.nonzero(mask))
    return tuple(Tracer(recording, View(cell)) for cell in cells)


@implements(np.flatnonzero)
def flatnonzero(recording: Recording, a: Any) -> Tracer:
    return Tracer.of(recording, data_sizes.flat_nonzero(to_tensor(recording, a, BOOL)))


@implements(np.argwhere)
def argwhere(recording: Recording, a: Any) -> Any:
    return np.stack(nonzero(recording, a)).T

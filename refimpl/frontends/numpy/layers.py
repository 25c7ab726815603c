"""What NumPy has no function for. Each works on traced and on real arrays."""

from functools import partial
from typing import Any

import numpy as np

from refimpl.composites.convolution import Conv
from refimpl.frontends.numpy.promotion import promoted
from refimpl.frontends.numpy.recording import Recording
from refimpl.frontends.numpy.sizes import as_size
from refimpl.frontends.numpy.tracer import Tracer
from refimpl.frontends.numpy.tracing import trace
from refimpl.interpreter.executor import run
from refimpl.ir.op import require


def conv(
    x: Any, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    """x [batch, channels, *space] correlated with w [filters, channels / groups, *window].

    An option is one number, or one for each spatial axis. A padding may be a pair (before, after).
    """
    recording = Recording.active()
    if recording is None:
        x, w = np.asarray(x), np.asarray(w)
        function = partial(conv, stride=stride, padding=padding, dilation=dilation, groups=groups)
        return run(trace(function, x, w), x, w)
    with recording.step("conv"):
        image, filters = promoted(recording, x, w)
        strides, paddings, dilations = (
            _each(it, image.rank - 2) for it in (stride, padding, dilation)
        )
        pairs = [_each(it, 2) for it in paddings]
        before, after = (tuple(as_size(pair[side]) for pair in pairs) for side in (0, 1))
        op = Conv(tuple(map(int, strides)), before, after, tuple(map(int, dilations)), int(groups))
        return Tracer.of(recording, image.then(op, filters))


def _each(option: Any, count: int) -> list[Any]:
    values = list(option) if np.iterable(option) else [option] * count
    require(len(values) == max(count, 0), f"{option!r} is not one number, or {count} of them")
    for value in values:
        require(not isinstance(value, float | np.floating), f"{value} is not a whole number")
    return values

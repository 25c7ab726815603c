"""Finding the device: a GPU, or the simulator if the environment asks for it."""

import os
from functools import cache
from importlib import import_module

from fastpath.cuda.device import Device
from refimpl.errors import needs_extra


def find_device() -> Device:
    return _device(os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"))


@cache
def _device(is_simulated: bool) -> Device:
    with needs_extra("cuda", "device='cuda'"):
        import_module("numba_cuda")
    if is_simulated:
        from fastpath.cuda.simulator import Simulator

        return Simulator()
    from fastpath.cuda.gpu import Gpu

    return Gpu()

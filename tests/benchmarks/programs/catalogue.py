"""All the programs by group, their arguments, and how two runs of one are compared."""

import copy

import numpy as np

from tests.benchmarks.programs import (
    dynamics,
    everyday,
    factorisations,
    sequences,
    signals,
    stencils,
)
from tests.benchmarks.programs.registry import PROGRAMS, RNG

_MODULES = {
    "everyday": [everyday],
    "scientific": [factorisations, stencils, sequences, dynamics, signals],
}
GROUPS = {
    group: [
        name
        for module in modules
        for name, (function, _) in PROGRAMS.items()
        if function.__module__ == module.__name__
    ]
    for group, modules in _MODULES.items()
}


def example(name):
    """The function and its arguments, which do not depend on what ran before."""
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
    function, make_arguments = PROGRAMS[name]
    return function, make_arguments()


def outcome(function, arguments):
    """The results of a call on fresh arguments, and then those arguments."""
    arguments = copy.deepcopy(arguments)
    np.random.seed(0)
    result = function(*arguments)
    results = [] if result is None else result if isinstance(result, tuple) else [result]
    return [np.asarray(value) for value in (*results, *arguments)]


def agree(found, expected):
    def alike(a, b):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a, b, 1e-6, 1e-8)

    return len(found) == len(expected) and all(map(alike, found, expected))

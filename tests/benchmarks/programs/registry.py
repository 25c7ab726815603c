"""The table of programs, and what their arguments are made from."""

import numpy as np

RNG = np.random.default_rng(0)
PROGRAMS = {}


def program(make_arguments):
    def add(function):
        PROGRAMS[function.__name__] = function, make_arguments
        return function

    return add


def normal(*shape):
    return RNG.standard_normal(shape)


def positive_definite(n):
    a = normal(n, n)
    return a @ a.T / n + np.eye(n)

"""Tracing NumPy functions, through NumPy's own protocols. Nothing in NumPy is patched."""

from refimpl.frontends.numpy import (
    creation,
    functions,
    indexing,
    padding,
    reductions,
    selection,
    ufuncs,
    views,
)

__all__ = [
    "creation",
    "functions",
    "indexing",
    "padding",
    "reductions",
    "selection",
    "ufuncs",
    "views",
]

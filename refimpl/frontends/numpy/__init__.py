"""Tracing NumPy functions, through NumPy's own protocols. Nothing in NumPy is patched."""

from refimpl.frontends.numpy import (  # noqa: F401 (each registers its functions)
    calculus,
    choosing,
    complex_arrays,
    complex_products,
    convolution,
    creation,
    flat,
    fourier,
    functions,
    indexing,
    padding,
    products,
    reductions,
    searching,
    sets,
    sorting,
    statistics,
    ufunc_at,
    ufuncs,
    views,
)
from refimpl.frontends.numpy.mixed import accept_unions
from refimpl.frontends.numpy.rehearsal import rehearse_every_call

rehearse_every_call()
accept_unions()

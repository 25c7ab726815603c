"""Composites: ops that keep a name, and are defined by their decomposition into primitives."""

from refimpl.composites import convolution, narrow, quantisation, statistics

__all__ = ["convolution", "narrow", "quantisation", "statistics"]

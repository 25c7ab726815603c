"""Composites: ops that keep a name, and are defined by their decomposition into primitives."""

from refimpl.composites import statistics

__all__ = ["statistics"]

"""Passes. Each returns a new graph that gives the same bits, and leaves its argument alone."""

"""Kernels: what a lowering is recorded into, how that prints, and what it means."""

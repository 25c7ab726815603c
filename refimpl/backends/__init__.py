"""Graphs written for other systems, and the backends that run them there to be checked."""

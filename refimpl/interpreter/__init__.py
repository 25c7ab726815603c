"""The interpreter, which defines what a graph means, and the way in which graphs are called."""

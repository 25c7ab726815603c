"""The graph IR: sizes, types, op records, graphs, and their text form."""

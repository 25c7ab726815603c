"""Pictures of graphs: a diagram, a window on it, its DOT text, and what Graphviz makes of that."""

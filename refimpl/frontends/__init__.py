"""Front ends: each turns another notation into a graph, inserting casts and broadcasts."""

"""What the front ends have in common: derived arithmetic, shapes and indexing."""

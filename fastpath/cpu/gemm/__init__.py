"""Matrix products (GEMMs), as in BLIS: packed panels, cache blocks and a micro-kernel."""

"""Planning, which every device shares: what is fused, how it is indexed, and where it is kept."""

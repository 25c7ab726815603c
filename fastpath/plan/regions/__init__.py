"""Making loops and branches fast: fewer checks, no copies, and one kernel for small work."""

"""How probes are trained: feeds of rows, and solvers."""

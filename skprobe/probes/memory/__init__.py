"""Memory probes: their formula, how they are built, and the estimator."""

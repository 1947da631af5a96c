"""Memory probes, which are a kernel classifier over stored training rows.

`building` fits the parameters, `formula` computes the votes from them, and `estimator` holds `MemoryProbes`.
"""

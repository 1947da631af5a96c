"""Probes: small classifiers that predict the label from the features of a network's hidden blocks.

`base` holds what all kinds share. The kinds are in `linear`, `mlp`, `neighbors` and `memory`, and each of them gives a
calibrator its `ProbeLogits`.
"""

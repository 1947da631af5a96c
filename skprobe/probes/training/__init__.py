"""The training of probes.

A `TrainingSet` says which rows each model learns from, and a `FeatureLoader` brings their features to the device in
batches. Linear probes then minimise a `LinearObjective` with a solver from `sgd` or `lbfgs`.
"""

"""Probe scaling and its baselines. Each method has a file of its own.

`algorithm1.py` states the paper's method. `ProbeScalingCalibrator._fit` in `probe_scaling.py` lists the steps of a fit.
"""

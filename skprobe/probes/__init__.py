"""Probe estimators and their solvers."""

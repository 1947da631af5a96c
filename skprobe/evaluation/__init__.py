"""Metrics, and the comparison of calibrators."""

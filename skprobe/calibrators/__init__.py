"""Probe scaling and its baselines, one method a file."""

"""Plumbing that knows nothing of calibration."""

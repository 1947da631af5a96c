"""Calibration of public networks on public data, which anyone can rerun. See docs/public-benchmark.md."""

"""The comparison of calibrators. Start at compare.py."""

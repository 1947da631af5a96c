"""Decisions with statistical guarantees, made from calibrated probabilities. Start at policy.py."""

"""Estimate the class frequencies of new rows, with or without their labels."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import gammaln

from skprobe.decisions.reference import MIN_FREQUENCY, Reference

_MAX_EM_STEPS = 1000
_EM_TOLERANCE = 1e-6
_LOG_STRENGTH_BOUNDS = (0.0, 16.0)  # A Dirichlet prior weighs as much as one row at least, and millions at most.


def class_shares(columns: np.ndarray, n_classes: int) -> np.ndarray:
    """Return the share of each class among the rows that have one. If none has, the shares are equal."""
    counts = np.bincount(columns[columns >= 0], minlength=n_classes)
    if not counts.any():
        return np.full(n_classes, 1 / n_classes)
    return counts / counts.sum()


def estimate_frequencies(proba: np.ndarray, to_uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the most likely class frequencies of unlabelled rows, and the factors that adapt `proba` to them.

    This is the expectation-maximisation (EM) of Saerens et al. `to_uniform` holds the factors that adapt `proba` to
    equally common classes.
    """
    n_rows, n_classes = proba.shape
    prior = np.full(n_classes, 1 / n_classes)
    for _ in range(_MAX_EM_STEPS):
        previous = prior
        factors = np.maximum(prior, MIN_FREQUENCY) * to_uniform
        row_totals = proba @ factors
        prior = factors * ((1 / row_totals) @ proba) / n_rows  # The mean of the adapted probabilities.
        if np.abs(prior - previous).max() < _EM_TOLERANCE:
            break
    return prior, factors


def expected_frequencies(reference: Reference) -> np.ndarray:
    """Return the class frequencies that new rows have if nothing has changed. None of them is zero."""
    prior = reference["prior"]
    if reference["is_prior_given"]:
        return np.maximum(prior, MIN_FREQUENCY)
    return shrunk(prior, len(reference["targets"]), towards=np.full(len(prior), 1 / len(prior)))


def shrunk(frequencies: np.ndarray, n_rows: float, towards: np.ndarray) -> np.ndarray:
    """Move frequencies that were seen in `n_rows` rows towards expected ones, as far as chance explains the gap.

    This is empirical Bayes: the result is the posterior mean under a Dirichlet prior whose mean is `towards`, and
    whose strength makes the counts most likely. A clear change stays as it is, and the noise of many rare classes goes.

    >>> shrunk(np.array([0.6, 0.4]), 10, towards=np.array([0.5, 0.5])).round(2).tolist()
    [0.5, 0.5]
    >>> shrunk(np.array([0.6, 0.4]), 10_000, towards=np.array([0.5, 0.5])).round(2).tolist()
    [0.6, 0.4]
    """
    counts = n_rows * frequencies

    def negative_log_likelihood(log_strength: float) -> float:
        strength = np.exp(log_strength)
        of_classes = gammaln(counts + strength * towards) - gammaln(strength * towards)
        return float(gammaln(n_rows + strength) - gammaln(strength) - of_classes.sum())

    strength = np.exp(minimize_scalar(negative_log_likelihood, bounds=_LOG_STRENGTH_BOUNDS, method="bounded").x)
    return (counts + strength * towards) / (n_rows + strength)

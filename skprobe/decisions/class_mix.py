"""The class frequencies of unlabelled rows, by expectation-maximisation on their calibrated probabilities."""

import numpy as np

_MOST_STEPS = 1000
_TOLERANCE = 1e-6
_LEAST_SHARE = 1e-12


def class_weights(targets: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """A weight for each row, under which the classes that have rows are as common as in `prior`."""
    weights = np.maximum(prior[targets], _LEAST_SHARE) / np.bincount(targets)[targets]
    return weights / weights.sum()


def fit_correction(proba: np.ndarray, weights: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A factor for each class's probability, after which its mean is the class's frequency.

    Temperature scaling, for one, leaves a bias by class that EM would take for a changed mix. Each class leans
    to a factor of one as if by one row.
    """
    one_row = 1 / len(targets)
    wanted = np.bincount(targets, weights, proba.shape[1]) + one_row
    correction = np.ones(proba.shape[1])
    for _ in range(_MOST_STEPS // 10):
        found = correction * ((weights / (proba @ correction)) @ proba + one_row)
        correction *= wanted / found
        if np.abs(wanted - found).max() < _TOLERANCE:
            break
    return correction


def estimate_prior(proba: np.ndarray, to_uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The most likely frequencies, and the factors that adapt `proba` to them.

    `to_uniform` holds the factors under which all classes are equally common.
    """
    prior = np.full(proba.shape[1], 1 / proba.shape[1])
    for _ in range(_MOST_STEPS):
        previous = prior
        factors = np.maximum(prior, _LEAST_SHARE) * to_uniform
        prior = factors * ((1 / (proba @ factors)) @ proba) / len(proba)
        if np.abs(prior - previous).max() < _TOLERANCE:
            break
    return prior, factors

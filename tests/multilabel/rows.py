"""Seeded rows with many labels each, whose true probabilities are known."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from skprobe import Activations


class Tagged(NamedTuple):
    X: Activations
    Y: np.ndarray
    true_proba: np.ndarray


def tagged_rows(
    n_rows: int, n_labels: int = 5, *, seed: int = 0, width: int = 32, blur: float = 1.0, rarest: float = -3.0
) -> Tagged:
    """Return rows whose labels follow hidden factors, which the blocks show and the network's logits blur.

    The network is overconfident, by another amount for each label. It does not depend on `seed`, which draws the rows.
    """
    world = np.random.default_rng(n_labels)
    n_factors = 8
    directions = world.normal(size=(n_factors, n_labels)) * 2 / n_factors**0.5
    biases = np.linspace(rarest, -1, n_labels)
    slopes = world.uniform(1.2, 2.0, n_labels)
    shifts = world.normal(1, 0.5, n_labels)
    mixings = world.normal(size=(2, n_factors, width))

    random = np.random.default_rng([seed, n_rows])
    factors = random.normal(size=(n_rows, n_factors))
    log_odds = factors @ directions + biases
    Y = (random.random(log_odds.shape) < expit(log_odds)).astype(np.int64)
    blocks = {}
    for name, mixing, noise in zip(("early", "late"), mixings, (4, 1), strict=True):
        blocks[name] = (factors @ mixing + noise * random.normal(size=(n_rows, width))).astype(np.float32)
    logits = slopes * (log_odds + blur * random.normal(size=log_odds.shape)) + shifts
    return Tagged(Activations(blocks, logits.astype(np.float32)), Y, expit(log_odds))


def nll(Y: np.ndarray, proba: np.ndarray) -> float:
    """Return the mean log loss of the known labels."""
    return float(-np.log(np.where(Y == 1, proba, 1 - proba))[Y >= 0].mean())

"""Seeded draws of hold-out sets, and how each one's thresholds do on many new rows."""

import numpy as np
from scipy.stats import binom

from skprobe import DecisionPolicy
from tests.synthetic import network_activations

N_DRAWS = 500
N_CLASSES = 3
COVERAGE = 0.9
MAX_ERROR = 0.08
CONFIDENCE = 0.9


def outcome(proba, y, sets, is_accepted, by_class):
    """The coverage and the error rate of accepted rows, overall or for each class; and the share accepted."""
    predicted = proba.argmax(axis=1)
    true_parts = [y == k for k in range(N_CLASSES)] if by_class else [slice(None)]
    accepted_parts = [is_accepted & (predicted == k) for k in range(N_CLASSES)] if by_class else [is_accepted]
    is_covered = sets[np.arange(len(y)), y]
    errors = [(predicted != y)[rows].sum() / max(rows.sum(), 1) for rows in accepted_parts]
    return [is_covered[rows].mean() for rows in true_parts], max(errors), is_accepted.mean()


def policy_draws(calibrator, n_rows, by_class=False):
    for seed in range(N_DRAWS):
        policy = DecisionPolicy(calibrator, coverage=COVERAGE, max_error=MAX_ERROR, by_class=by_class)
        policy.fit(*network_activations(n_rows, N_CLASSES, seed=seed, widths=[4]))
        X, y = network_activations(4000, N_CLASSES, seed=N_DRAWS + seed, widths=[4])
        proba = policy.predict_proba(X)
        decisions = policy.decisions(X, proba)
        yield outcome(proba, y, decisions["prediction_set"], decisions["accept"], by_class)


def check_guarantees(outcomes):
    """Each rate may miss its promise by what 500 draws cannot resolve, and no more."""
    coverages, errors, shares = map(np.array, zip(*outcomes, strict=True))
    assert len(errors) == N_DRAWS
    assert (coverages.mean(axis=0) >= COVERAGE - 3 * coverages.std(axis=0) / np.sqrt(N_DRAWS)).all()
    assert (errors > MAX_ERROR).sum() <= binom.ppf(0.99, N_DRAWS, 1 - CONFIDENCE)
    return {"coverage": coverages.mean(axis=0).min(), "broken": np.mean(errors > MAX_ERROR), "accepted": shares.mean()}

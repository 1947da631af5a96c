"""Made-up traffic for the drift check, in which rows recur, are copied, or are of no class."""

import numpy as np

from skprobe import DecisionPolicy, TemperatureCalibrator
from tests.decisions.draws import random_logits

KINDS = ("independent", "recurring", "one ambiguous input", "copies", "uneven copies", "recurring and copied")
_N_COMMON = 300


def traffic(kind, n_rows, seed, population=0, n_classes=4):
    """Return logits and labels. Sets of one `population` have the same common inputs, and differ only by chance."""
    random = np.random.default_rng([seed, 1])
    X, y = random_logits(n_rows, seed, n_classes)
    if kind.startswith("recurring"):  # Half of the rows are easy inputs, whose frequencies follow Zipf's law.
        common, labels = random_logits(_N_COMMON, 1_000_000 + population, n_classes, margin=4)
        weights = 1 / np.arange(1, _N_COMMON + 1)
        rows = np.flatnonzero(random.random(n_rows) < 0.5)
        chosen = random.choice(_N_COMMON, len(rows), p=weights / weights.sum())
        X[rows], y[rows] = common[chosen], labels[chosen]
    if kind == "one ambiguous input":
        rows = np.flatnonzero(random.random(n_rows) < 0.15)
        X[rows], y[rows] = 12 * np.eye(n_classes)[0], random.integers(2, size=len(rows))
    n_copies = np.ones(n_rows, int)
    if kind in ("copies", "recurring and copied"):
        n_copies[:] = 5
    elif kind == "uneven copies":
        n_copies[random.random(n_rows) < 0.05] = 40
    rows = random.permutation(np.repeat(np.arange(n_rows), n_copies)[:n_rows])
    return X[rows], y[rows]


def checks_without_drift(kind, n_draws, n_holdout, n_new, n_classes=4):
    """Yield a check without labels and one with them. Each draw has its own population, policy and new rows."""
    for seed in range(n_draws):
        policy = DecisionPolicy(TemperatureCalibrator(), coverage=0.9, max_error=0.1, min_recall=0.9, positive=1)
        policy.fit(*traffic(kind, n_holdout, 10_000 + seed, seed, n_classes))
        X, y = traffic(kind, n_new, seed, seed, n_classes)
        yield policy.check(X), policy.check(X, y)


def with_strangers(n_rows, share, seed, n_classes=20):
    """Return logits of an accurate network, and labels. The first rows have the label -1, and favour no class."""
    X, y = random_logits(n_rows, seed, n_classes, margin=5)
    n_strangers = round(share * n_rows)
    X[:n_strangers] = random_logits(n_strangers, 500_000 + seed, n_classes, margin=0)[0]
    y[:n_strangers] = -1
    return X, y

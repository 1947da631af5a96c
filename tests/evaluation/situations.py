"""Synthetic hold-out sets on which `compare` is tried. The tests run a few seeds, and the benchmarks run many."""

import numpy as np

from skprobe import Activations, LinearProbes, ProbeScalingCalibrator, compare
from tests.synthetic import network_activations, rebuilt, with_counts


def note_kinds(result):
    return [note["kind"] for note in result.notes]


def scaled(data, factor):
    """Multiply the logits by a factor. The factor 1.8 / 4 calibrates those of `network_activations`."""
    X, y = data
    return rebuilt(X, X.logits * factor), y


def confident_network(n_rows, seed, was_trained_on=False):
    """Return rows of a network that is right about nine times in ten, but seldom wrong on its own training rows."""
    X, y = network_activations(n_rows, signal=0.0, seed=seed)
    margin = 9 if was_trained_on else 4
    return scaled((rebuilt(X, X.logits + margin * np.eye(4)[y]), y), 0.5)


def with_near_copies(seed):
    X, y = network_activations(200, seed=seed)
    rows = np.repeat(np.arange(200), 3)
    random = np.random.default_rng(seed)
    blocks = {name: random.normal(X.block(name)[rows], 0.03) for name in X.block_names}
    return Activations(blocks, X.logits[rows]), y[rows]


# For each kind of note, a function from a seed to a hold-out set that deserves it.
MISLEADING_SETS = {
    "near copies": with_near_copies,
    "class mix": lambda seed: with_counts((500, 100, 20, 5), seed),
    "class subset": lambda seed: with_counts((300, 300, 0, 0), seed),
    "seen by network": lambda seed: confident_network(1500, seed, was_trained_on=True),
}


def advice_on_a_sound_set(signal, seed):
    """Return the notes from cross-validation, and the recommended method's test NLL divided by the best method's."""
    holdout = network_activations(600, signal=signal, seed=seed)
    advice = compare(*holdout)
    scores = compare(*holdout, test=network_activations(5000, signal=signal, seed=1000)).scores["test"]
    best_nll = min(figures["nll"] for figures in scores.values())
    return advice.notes, scores[advice.recommended]["nll"] / best_nll


def verdicts_on_blocks_of_noise(n_draws, with_test):
    """Return the verdict on each of several hold-out sets whose hidden layers say nothing about the label."""
    methods = {"probe": ProbeScalingCalibrator(probes=LinearProbes(solver="lbfgs"))}
    verdicts = []
    for seed in range(n_draws):
        X, y = network_activations(3200 if with_test else 200, signal=0, seed=seed, widths=(8, 8))
        test = (X[200:], y[200:]) if with_test else None
        verdicts.append(compare(X[:200], y[:200], test=test, methods=methods).verdict)
    return verdicts

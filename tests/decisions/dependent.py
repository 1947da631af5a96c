"""Synthetic responses, positions and sets of labels, and their means over inputs, computed plainly."""

import numpy as np
from scipy.special import expit

from skprobe import Activations
from skprobe.activations import ArrayStore
from skprobe.provenance import Provenance
from skprobe.schema import Schema

TAGS = ["O", "B-PER", "I-PER", "B-LOC"]


def rows_of(task, logits, names=None, blocks=None, **columns):
    """Return Activations that record a task, with any of the columns row_ids, groups and positions."""
    blocks = blocks or {}
    sizes = {name: values.shape[1] for name, values in blocks.items()}
    schema = Schema(sizes, logits.shape[1], names, Provenance(task=task))
    return Activations.from_store(ArrayStore(schema, len(logits), {None: logits, **blocks}, columns))


def positions(n_inputs, seed, task="tokens", mean_length=20, skill=3.0, with_block=False):
    """Return positions that depend strongly on their input, in uneven numbers. Short inputs are the harder ones.

    Each input has its own share of positives, and its own skill, which shifts all its positions' logits together.
    """
    random = np.random.default_rng(seed)
    size = random.normal(size=n_inputs)
    lengths = np.ceil(mean_length * np.exp(size - 0.5)).astype(int)
    inputs = np.repeat(np.arange(n_inputs), lengths)
    is_positive = random.random(len(inputs)) < random.beta(1, 3, n_inputs)[inputs]
    y = is_positive * random.integers(1, len(TAGS), len(inputs))
    skills = skill + 0.8 * size + 0.8 * random.normal(size=n_inputs)
    logits = skills[inputs, None] * np.eye(len(TAGS))[y] + random.normal(size=(len(y), len(TAGS)))
    blocks = {"hidden": np.eye(len(TAGS), 8)[y] + random.normal(size=(len(y), 8))} if with_block else None
    return rows_of(task, logits, TAGS, blocks, row_ids=inputs, groups=inputs), y


def label_sets(n_rows, seed, shares=(0.4, 0.3, 0.2, 0.1), missing=0.0, skill=3.0, with_block=False):
    """Return rows with many labels, of which some rows are hard in all their labels at once."""
    random = np.random.default_rng(seed)
    Y = (random.random((n_rows, len(shares))) < 2 * expit(random.normal(size=(n_rows, 1))) * shares).astype(int)
    skills = skill + random.normal(size=(n_rows, 1))
    logits = skills * Y - 2 + random.normal(size=Y.shape)
    blocks = {"hidden": Y @ np.eye(len(shares), 8) + random.normal(size=(n_rows, 8))} if with_block else None
    Y[random.random(Y.shape) < missing] = -1
    return rows_of("multilabel", logits, list("dcba")[: len(shares)], blocks), Y


def responses(n_rows, seed, per_prompt=1):
    """Return responses of which 40% are right, although nearly all have a probability far below one half."""
    random = np.random.default_rng(seed)
    log_odds = random.normal(-0.7, 2.5, n_rows)
    y = (random.random(n_rows) < expit(log_odds)).astype(int)
    return rows_of("responses", np.c_[0 * log_odds, log_odds / 2 - 4], groups=np.arange(n_rows) // per_prompt), y


def mean_share(is_found, inputs):
    """Return the mean, over the inputs that occur, of the share of their items that were found."""
    counts = np.bincount(inputs)
    return np.mean(np.bincount(inputs, is_found)[counts > 0] / counts[counts > 0])

"""Made-up activations and networks that the tests share."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from skprobe import Activations
from skprobe.metrics import scorer

SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference data in ../shared")


def network_activations(n_rows, n_classes=4, signal=1.0, seed=0, widths=(12, 30), class_names=None):
    """Overconfident logits, and blocks that each see the label through their own noise."""
    random, fixed = np.random.default_rng(seed), np.random.default_rng(1234)
    y = random.integers(n_classes, size=n_rows)
    logits = 4 * (1.8 * np.eye(n_classes)[y] + random.normal(size=(n_rows, n_classes)))
    blocks = {}
    for depth, width in enumerate(widths):
        centres = fixed.normal(size=(n_classes, width)) * 1.3 / np.sqrt(width)
        blocks[f"block{depth}"] = (signal * centres[y] + random.normal(size=(n_rows, width))).astype(np.float32)
    return Activations(blocks, logits, class_names), y


def margin_rows(margin, dtype=np.float64):
    """20 rows of logits [margin, 0], a quarter of them wrong."""
    return Activations(logits=np.tile(np.array([margin, 0], dtype), (20, 1))), np.array([0] * 15 + [1] * 5)


def rebuilt(X, logits=None, blocks=None, class_names=None):
    blocks = {name: X.block(name) for name in X.block_names} if blocks is None else blocks
    return Activations(blocks, X.logits if logits is None else logits, class_names)


def nll(estimator, X, y):
    return -scorer("nll")(estimator, X, y)


def small_cnn(seed=0, dropout=0.0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        nn.Sequential(nn.Conv2d(4, 6, 3, stride=2), nn.ReLU(inplace=True)),
        nn.Dropout(dropout),
        nn.Flatten(),
        nn.Linear(54, 3),
    )


def images(n_rows, seed=0):
    """8 x 8 images of three classes, each with its own bright row."""
    random = np.random.default_rng(seed)
    y = random.integers(3, size=n_rows)
    X = random.normal(size=(n_rows, 1, 8, 8)).astype(np.float32)
    X[np.arange(n_rows), 0, 2 * y + 1] += 0.8
    return X, y


def trained_cnn(dropout=0.0):
    model, (X, y) = small_cnn(dropout=dropout), map(torch.as_tensor, images(300, seed=99))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(12):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(X), y).backward()
        optimiser.step()
    return model.eval()


def strict_about_warnings(*tolerated):
    """Marks under which any warning fails a test, unless it starts with one of these patterns."""
    return pytest.mark.filterwarnings("error", *(f"ignore:{pattern}" for pattern in tolerated))


IN_SAMPLE = "The probes were trained on rows of X"
ABSENT_CLASSES = "The hold-out set (has only|lacks)"


def with_counts(counts, seed=1):
    """Rows of `network_activations` with this many of each class."""
    X, y = network_activations(6 * max(counts) + 100, seed=seed)
    rows = np.sort(np.concatenate([np.flatnonzero(y == k)[:count] for k, count in enumerate(counts)]))
    return X[rows], y[rows]


def with_provenance(schema, **changes):
    """A copy of the schema, with these fields of its provenance changed."""
    return replace(schema, provenance=replace(schema.provenance, **changes))

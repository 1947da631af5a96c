"""An intent router on CLINC150, and caches of its activations that are kept between runs.

The router is MiniLM with a logistic head that is trained on 20 rows of each of the 150 intents. The data is
`data_full.json` of Larson et al. (2019), "An evaluation dataset for intent classification and out-of-scope prediction".
"""

import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from benchmarks.reference import WORK
from extract import extract_activations
from skprobe import load_cache

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
UNKNOWN = "oos"
TRAINING_ROWS_PER_INTENT = 20
# There are 3,000 rows of "val", 4,500 of "test" and 1,200 that are out of scope.
_PARTS = {"val": ["val"], "test": ["test"], "oos": ["oos_train", "oos_val", "oos_test"]}


def activations(*parts):
    """Return the activations and the labels, as names, of some of "val", "test" and "oos", or else of all three.

    The rows are in that order, and sorted by intent within each part, so shuffle them. Those that are out of scope
    have the label `UNKNOWN`.
    """
    path = WORK / "clinc150.h5"
    table = WORK / "clinc150-labels.npz"
    if not table.exists():
        rows = [(text, label, part) for part in _PARTS for text, label in texts_and_labels(part)]
        texts, labels, part_of_row = zip(*rows, strict=True)
        WORK.mkdir(parents=True, exist_ok=True)
        extract_activations(router(), (list(texts), None), path, progress=False)
        np.savez(table, labels=labels, parts=part_of_row)
    X, _ = load_cache(path)
    with np.load(table) as arrays:
        is_wanted = np.isin(arrays["parts"], parts or list(_PARTS))
        return X[is_wanted], arrays["labels"][is_wanted]


def training_activations():
    """Return the activations and the labels, as names, of the rows that the head was trained on."""
    path = WORK / "clinc150-train.h5"
    texts, labels = training_rows()
    if not path.exists():
        extract_activations(router(), (texts, None), path, progress=False)
    return load_cache(path)[0], labels


def embeddings(part):
    """Return the encoder's output, which the head reads, for "train", "val" or "test"."""
    path = WORK / f"clinc150-{part}-embeddings.npy"
    if not path.exists():
        texts = training_rows()[0] if part == "train" else [text for text, _ in texts_and_labels(part)]
        WORK.mkdir(parents=True, exist_ok=True)
        np.save(path, _encoder().encode(texts))
    return np.load(path)


def training_rows():
    """Return the texts and the labels that the head is trained on."""
    texts, labels = np.array(_data()["train"]).T
    rng = np.random.default_rng(0)
    by_intent = [np.flatnonzero(labels == intent) for intent in np.unique(labels)]
    rows = np.concatenate([rng.choice(each, TRAINING_ROWS_PER_INTENT, replace=False) for each in by_intent])
    return texts[rows].tolist(), labels[rows]


def texts_and_labels(part):
    """Return the (text, label) pairs of "val", "test" or "oos"."""
    return [row for key in _PARTS[part] for row in _data()[key]]


@cache
def router():
    """Return the sentence encoder and its fitted head."""
    return _encoder(), new_head().fit(embeddings("train"), training_rows()[1])


def new_head():
    """Return the router's head, unfitted."""
    return LogisticRegression(C=10, max_iter=1000)


@cache
def _encoder():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(ENCODER)


@cache
def _data():
    if "SKPROBE_CLINC" not in os.environ:
        pytest.skip("needs SKPROBE_CLINC, the path of CLINC150's data_full.json")
    return json.loads(Path(os.environ["SKPROBE_CLINC"]).read_text())

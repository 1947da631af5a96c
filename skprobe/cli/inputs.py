"""Open the rows that a command names: caches, or score files."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from skprobe.activations import Activations
from skprobe.files.scores import ScoreOptions, labels_beside, read_scores
from skprobe.storage.cache.reader import load_cache
from skprobe.terminal.progress import say

Labelled = tuple[Activations, np.ndarray]


def is_cache(path: Path) -> bool:
    return path.suffix.lower() in (".h5", ".hdf5", ".partial") or (path.is_file() and h5py.is_hdf5(path))


def check_options_apply(paths: Sequence[Path], options: ScoreOptions, labels: Sequence[Path] = ()) -> None:
    given = [name for name, value in (vars(options) | {"labels": labels}).items() if value]
    if given and all(map(is_cache, paths)):
        raise ValueError(f"--{given[0].replace('_', '-')} is for score files, and {paths[0]} is a cache. Leave it out.")


def read_labelled(paths: Sequence[Path], options: ScoreOptions, labels: Sequence[Path]) -> list[Labelled]:
    """The hold-out set, and then any others with their classes in its order."""
    check_options_apply(paths, options, labels)
    n_score_files = sum(not is_cache(path) for path in paths)
    if labels and len(labels) != n_score_files:
        raise ValueError(
            f"There are {n_score_files} score files and {len(labels)} --labels. Give one for each: the hold-out "
            "set's, then each test set's in order."
        )
    sets: list[Labelled] = []
    remaining = iter(labels)
    for path in paths:
        if is_cache(path):
            sets.append(_labelled_cache(path))
            continue
        sets.append(read_scores(path, options, next(remaining, None), sets[0][0].schema if sets else None))
        if not labels and labels_beside(path):
            say(f"The labels of {path} are read from {labels_beside(path)}.")
    return sets


def read_training(path: Path, holdout: Activations) -> Labelled:
    if not (is_cache(path) and holdout.block_names):
        raise ValueError("--train is for the probes, so it and the hold-out set must be caches with blocks.")
    X, y = _labelled_cache(path)
    try:
        holdout.schema.check(X.schema)
    except ValueError as error:
        raise ValueError(f"The training set {path} does not match the hold-out set. {error}") from None
    return X, y


def _labelled_cache(path: Path) -> Labelled:
    X, y = load_cache(path)
    if y is None:
        raise ValueError(f"The cache {path} has no labels. Extract it from labelled data; skprobe predict needs none.")
    return X, y

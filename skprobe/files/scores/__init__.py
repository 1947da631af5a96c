"""Read the logits or probabilities of a user who has no hidden layers, from arrays or a table."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from skprobe.activations import Activations, ArrayStore
from skprobe.files.options import ScoreOptions
from skprobe.files.scores.agreement import (
    check_labels,
    check_not_beside_probabilities,
    check_not_confidence,
    check_predictions,
    check_titles,
    check_unlabelled_columns,
)
from skprobe.files.scores.arrays import holds_arrays, open_arrays
from skprobe.files.scores.base import ScoreFile
from skprobe.files.scores.columns import Columns, arrange, match_labels
from skprobe.files.scores.labels import count_labels, labels_beside, read_labels
from skprobe.files.scores.tables import open_table
from skprobe.messages import warn
from skprobe.provenance import Provenance
from skprobe.schema import Schema

__all__ = ["ScoreOptions", "arrange", "labels_beside", "logit_chunks", "open_scores", "read_scores"]


def open_scores(path: Path, options: ScoreOptions, labels_path: Path | None = None) -> ScoreFile:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Give a cache, or a table or an array of scores.")
    if options.logits == options.probabilities:
        raise ValueError(f"{path} is not a cache, so say what its scores are: pass either --logits or --probabilities.")
    if holds_arrays(path):
        file = open_arrays(path, options)
    else:
        file = open_table(path, options, lambda: count_labels(labels_path, options))
    check_not_confidence(file, options)
    check_not_beside_probabilities(file, options)
    return file


def read_scores(
    path: Path, options: ScoreOptions, labels_path: Path | None = None, like: Schema | None = None
) -> tuple[Activations, np.ndarray]:
    """Labelled rows as `load_cache` gives them, with their classes in the order of `like`."""
    file = open_scores(path, options, labels_path)
    labels = read_labels(file, labels_path, options)
    distinct = np.unique(labels).tolist()
    columns = arrange(file, options.classes, distinct, like)
    check_titles(file, columns, options, [*distinct, *((like and like.class_names) or ())])
    logits = np.concatenate(list(logit_chunks(file, columns, options, distinct)))
    top = logits.argmax(axis=1)
    y = match_labels(file, columns, labels, top)
    if like is None:
        check_unlabelled_columns(file, columns, options, distinct, y)
    check_labels(file, columns, y, top)
    schema = Schema({}, logits.shape[1], columns.names, Provenance(score_columns=columns.titles or None))
    groups = file.column("group")
    store = ArrayStore(schema, len(y), {None: logits}, {} if groups is None else {"groups": groups.ravel()})
    if file.ids is not None:
        store.columns["row_ids"] = np.concatenate(list(file.ids()))
    return Activations.from_store(store), y


def logit_chunks(
    file: ScoreFile, columns: Columns, options: ScoreOptions, labels: Sequence[str] = ()
) -> Iterator[np.ndarray]:
    """Checked logits, with one column a class. `labels` are the distinct ones, if the rows have any."""
    start = 0
    like_probabilities = options.logits
    for scores in file.scores():
        fault = _fault_of_logits(scores) if options.logits else _fault_of_probabilities(scores)
        if fault:
            raise ValueError(f"{file.path}, {file.locate(start + fault[0])}: {fault[1]}")
        like_probabilities = like_probabilities and not _fault_of_probabilities(scores)
        if options.probabilities:
            scores = Activations.from_probabilities(scores).stored(None)
        elif file.width == 1:
            scores = np.hstack([np.zeros_like(scores), scores])
        yield scores[:, columns.order]
        start += len(scores)
    check_predictions(file, columns, labels, options)
    if like_probabilities:
        warn(f"The scores in {file.path} look like probabilities, but are read as logits. See --probabilities.")


def _fault_of_logits(scores: np.ndarray) -> tuple[int, str] | None:
    top = scores.max(axis=1)  # Minus infinity masks a class, so long as another is left.
    bad = np.flatnonzero(~np.isfinite(top))
    return (int(bad[0]), f"it holds the logit {top[bad[0]]}. Correct or remove that row.") if len(bad) else None


def _fault_of_probabilities(scores: np.ndarray) -> tuple[int, str] | None:
    bad = np.argwhere(~((scores >= 0) & (scores <= 1.001)))
    if len(bad):
        return int(bad[0][0]), (
            f"{scores[tuple(bad[0])]:g} is not a probability. Give values from 0 to 1, or pass --logits if they "
            "are logits. If that column is no class, leave it out with --score-columns."
        )
    totals = scores.sum(axis=1)
    off = np.flatnonzero(np.abs(totals - 1) > 0.05)
    if len(off) and scores.shape[1] > 1:
        return int(off[0]), (
            f"its probabilities sum to {totals[off[0]]:.4g}, not 1. Give one column for every class and no other; "
            "--score-columns chooses them."
        )
    return None

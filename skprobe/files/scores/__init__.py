"""Read the logits or probabilities of a user who has no hidden layers, from .npy, .npz or a table."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from skprobe.activations import Activations, ArrayStore, Schema
from skprobe.files.scores.arrays import open_npy, open_npz
from skprobe.files.scores.base import ScoreFile, ScoreOptions
from skprobe.files.scores.columns import Columns, arrange, match_labels
from skprobe.files.scores.labels import labels_beside, read_labels
from skprobe.files.scores.tables import open_table
from skprobe.messages import listing, warn

__all__ = ["ScoreOptions", "arrange", "labels_beside", "logit_chunks", "open_scores", "read_scores"]


def open_scores(path: Path, options: ScoreOptions) -> ScoreFile:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Give a cache, or an .npz, .npy or CSV file of scores.")
    if options.logits == options.probabilities:
        raise ValueError(f"{path} is not a cache, so say what its scores are: pass either --logits or --probabilities.")
    if path.suffix.lower() == ".npy":
        return open_npy(path)
    return open_npz(path, options) if path.suffix.lower() == ".npz" else open_table(path, options)


def read_scores(
    path: Path, options: ScoreOptions, labels_path: Path | None = None, like: Schema | None = None
) -> tuple[Activations, np.ndarray]:
    """Labelled rows as `load_cache` gives them, with their classes in the order of `like`."""
    file = open_scores(path, options)
    labels = read_labels(file, labels_path, options)
    columns = arrange(file, options.classes, np.unique(labels).tolist(), like)
    logits = np.concatenate(list(logit_chunks(file, columns, options)))
    y = match_labels(file, columns, labels, logits.argmax(axis=1))
    absent = [title for column, title in enumerate(columns.titles or ()) if column not in y]
    if absent and options.logits and not (file.titles_are_classes or options.score_columns or like):
        warn(f"{path}: no row is labelled {listing(absent)}. If that is no class, choose with --score-columns.")
    schema = Schema({}, logits.shape[1], columns.names, {"score_columns": columns.titles} if columns.titles else {})
    groups = file.column("group")
    store = ArrayStore(schema, len(y), {None: logits}, {} if groups is None else {"groups": groups.ravel()})
    if file.ids is not None:
        store.columns["row_ids"] = np.concatenate(list(file.ids()))
    return Activations.from_store(store), y


def logit_chunks(file: ScoreFile, columns: Columns, options: ScoreOptions) -> Iterator[np.ndarray]:
    """Checked logits, with one column a class."""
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
            "are logits."
        )
    totals = scores.sum(axis=1)
    off = np.flatnonzero(np.abs(totals - 1) > 0.05)
    if len(off) and scores.shape[1] > 1:
        return int(off[0]), (
            f"its probabilities sum to {totals[off[0]]:.4g}, not 1. Give one column for every class and no other; "
            "--score-columns chooses them."
        )
    return None

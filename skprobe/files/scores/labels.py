"""The labels of a score file: its own, or those of another file."""

import re
from pathlib import Path

import numpy as np

from skprobe.files.roles import SCORE_ROLES, names_in
from skprobe.files.scores.arrays import StoredArray
from skprobe.files.scores.base import ScoreFile, ScoreOptions, find_role
from skprobe.files.scores.tables import filled_column
from skprobe.files.tables import Table, read_table
from skprobe.messages import listing


def labels_beside(path: Path) -> Path | None:
    """NAME_labels.npy, for NAME_logits.npy or NAME_probabilities.npy."""
    name, count = re.subn(r"(logits|probabilities|probs)(?=\.npy$)", "labels", path.name)
    return path.with_name(name) if count and path.with_name(name).is_file() else None


def read_labels(file: ScoreFile, path: Path | None, options: ScoreOptions) -> np.ndarray:
    """As text, one for each row."""
    path = path or labels_beside(file.path)
    labels = file.column("label") if path is None else _read_file(path, file, options)
    if labels is None:
        raise ValueError(
            f"{file.path} has no labels by a usual name, such as 'label' or 'y'. Name their column with "
            "--label-column, or give a file of them with --labels."
        )
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.shape[1:] == (max(file.width, 2),) and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.shape != (file.n_rows,):
        raise ValueError(
            f"The labels in {path or file.path} have the shape {labels.shape}, but {file.path} has "
            f"{file.n_rows:,} rows. Give one label a row."
        )
    return np.char.strip(labels.astype(str))


def _read_file(path: Path, file: ScoreFile, options: ScoreOptions) -> np.ndarray | None:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file of labels at {path}. Check --labels.")
    if path.suffix.lower() == ".npy":
        return StoredArray(path).whole()
    expected = [options.label_column] if options.label_column else names_in(SCORE_ROLES["label"])
    table = read_table(path, expected=expected, encoding=options.encoding)
    place = find_role(table, "label", options, [])
    if place is None and len(table.header) > 1:
        raise ValueError(
            f"{path} has no label column by a usual name: its header is {listing(table.header, 20)}. "
            "Name one with --label-column."
        )
    if place is None:
        return filled_column(read_table(path, encoding=options.encoding, header=False), 0)
    if file.ids is not None:
        _check_ids(table, np.concatenate(list(file.ids())).astype(str), file, options)
    return filled_column(table, place)


def _check_ids(table: Table, ids: np.ndarray, file: ScoreFile, options: ScoreOptions) -> None:
    """Labels go by position, so the same ids in another order would pair them with the wrong rows."""
    names = [options.id_column] if options.id_column else names_in(SCORE_ROLES["id"])
    for theirs in table.columns(table.find(names))[1].values():
        if theirs != ids.tolist() and sorted(theirs) == sorted(ids.tolist()):
            raise ValueError(f"{table.path} has the ids of {file.path} in another order. Sort both files alike.")

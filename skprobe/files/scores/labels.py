"""The labels of a score file: its own, or those of another file."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from skprobe.files.options import ScoreOptions
from skprobe.files.roles import SCORE_ROLES, names_in
from skprobe.files.scores import one_hot
from skprobe.files.scores.arrays import holds_arrays, read_label_array
from skprobe.files.scores.base import ScoreFile, find_role, one_hot_columns
from skprobe.files.scores.tables import INDEX, label_column
from skprobe.files.tables import Table, folded, is_workbook, names_its_columns, read_table
from skprobe.files.tables.summary import without_summary
from skprobe.messages import listing


def labels_beside(path: Path) -> Path | None:
    """NAME_labels.npy, for NAME_logits.npy or NAME_probabilities.npy; and likewise for .pt."""
    name, count = re.subn(r"(logits|probabilities|probs)(?=\.(npy|pt|pth)$)", "labels", path.name)
    return path.with_name(name) if count and path.with_name(name).is_file() else None


def count_labels(path: Path | None, options: ScoreOptions) -> int | None:
    return None if path is None else len(_read_file(path, None, options))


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
        hint = f" If {str(labels[0])[:60]!r} is a header, name it with --label-column."
        raise ValueError(
            f"The labels in {path or file.path} have the shape {labels.shape}, but {file.path} has "
            f"{file.n_rows:,} rows. Give one label a row.{hint if labels.shape == (file.n_rows + 1,) else ''}"
        )
    return np.char.strip(labels.astype(str))


def _read_file(path: Path, file: ScoreFile | None, options: ScoreOptions) -> np.ndarray:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file of labels at {path}. Check --labels.")
    if holds_arrays(path):
        return read_label_array(path, options)
    expected = [options.label_column] if options.label_column else names_in(SCORE_ROLES["label"])
    sheet = None if file is not None and is_workbook(file.path) else options.sheet
    read = partial(read_table, path, encoding=options.encoding, sheet=sheet, numeric=True)
    table = read(expected=expected)
    titles = None if file is None else file.titles
    hot = one_hot_columns(table, options)
    place = None if hot else find_role(table, "label", options, [])
    is_lone = len(table.header) == 1
    if is_lone and not names_its_columns(path) and (place is None or _header_recurs(table)):
        return label_column(without_summary(read(header=False)), 0)
    if place is None and not names_its_columns(path) and one_hot.is_one_hot(table.header):
        numbers = one_hot.from_columns(read(header=False), list(range(len(table.header))), None)
        is_headed = table.header == ["0", "1"] and file is not None and len(numbers) == file.n_rows + 1
        return numbers[1:] if is_headed else numbers
    table = without_summary(table)
    if file is not None and file.ids is not None:
        _check_ids(table, np.concatenate(list(file.ids())).astype(str), file, options)
    if place is None and not is_lone:
        return one_hot.from_columns(table, hot or _all_one_hot(table), titles)
    return label_column(table, place or 0)


def _header_recurs(table: Table) -> bool:
    """Labels may be such as "y" and "n"."""
    return any(cells == table.header for _, cells in table.rows())


def _all_one_hot(table: Table) -> list[int]:
    ids = table.find(names_in(SCORE_ROLES["id"]))
    places = [p for p, name in enumerate(table.header) if p not in ids and not INDEX.fullmatch(folded(name))]
    first = next((cells for _, cells in table.rows()), None)
    if first is None or not one_hot.is_one_hot([first[place] for place in places]):
        raise ValueError(
            f"{table.path} has no label column by a usual name: its header is {listing(table.header, 20)}. "
            "Name one with --label-column."
        )
    return places


def _check_ids(table: Table, ids: np.ndarray, file: ScoreFile, options: ScoreOptions) -> None:
    """Labels go by position, so the same ids in another order would pair them with the wrong rows."""
    names = [options.id_column] if options.id_column else names_in(SCORE_ROLES["id"])
    for theirs in table.columns(table.find(names))[1].values():
        if theirs != ids.tolist() and sorted(theirs) == sorted(ids.tolist()):
            raise ValueError(f"{table.path} has the ids of {file.path} in another order. Sort both files alike.")

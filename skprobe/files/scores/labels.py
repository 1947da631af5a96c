"""Find the labels of a score file, which are its own or those of another file."""

import re
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from skprobe.files.options import ScoreOptions
from skprobe.files.roles import SCORE_ROLES, names_in
from skprobe.files.scores.arrays import holds_arrays, read_label_array
from skprobe.files.scores.base import ScoreFile, ScoreRows, find_role, named_one_hot_columns
from skprobe.files.scores.column_names import INDEX
from skprobe.files.scores.label_columns import LabelColumns, is_one_hot
from skprobe.files.tables import Table, always_has_header, is_workbook, read_table
from skprobe.files.tables.summary import without_summary
from skprobe.files.tables.table import NamedColumns
from skprobe.messages import listing


def labels_beside(path: Path) -> Path | None:
    """Return NAME_labels.npy if it lies beside NAME_logits.npy or NAME_probabilities.npy, and likewise for .pt."""
    name, n_replaced = re.subn(r"(logits|probabilities|probs)(?=\.(npy|pt|pth)$)", "labels", path.name)
    if n_replaced and path.with_name(name).is_file():
        return path.with_name(name)
    return None


def labels_of(file: ScoreFile, rows: ScoreRows, path: Path | None, options: ScoreOptions) -> NDArray[np.str_]:
    """Return the label of each row as a text. They come from the file at `path`, or else from the rows themselves."""
    labels = rows.labels if path is None else read_label_file(path, file.path, options, file, rows.ids)
    assert labels is not None
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif _is_one_hot_matrix(labels, max(file.width, 2)):
        labels = labels.argmax(axis=1)
    if labels.shape != (file.n_rows,):
        fix = "Give one label for each row."
        if labels.shape == (file.n_rows, file.width):
            fix += " If a row may have several labels, pass --task multilabel."
        if labels.shape == (file.n_rows + 1,):
            fix += f" If {str(labels[0])[:60]!r} is a header, name it with --label-column."
        raise ValueError(
            f"The labels in {path or file.path} have the shape {labels.shape}, but {file.path} has "
            f"{file.n_rows:,} rows. {fix}"
        )
    return np.char.strip(labels.astype(str))


def read_label_file(
    path: Path, scores_path: Path, options: ScoreOptions, file: ScoreFile | None = None, ids: np.ndarray | None = None
) -> np.ndarray:
    """Return the labels in a file of their own. The score `file` and its `ids` are None until they have been read."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file of labels at {path}. Check --labels.")
    if holds_arrays(path):
        return read_label_array(path, options)
    expected = [options.label_column] if options.label_column else names_in(SCORE_ROLES["label"])
    sheet = None if is_workbook(scores_path) else options.sheet
    read = partial(read_table, path, encoding=options.encoding, sheet=sheet, numeric=True)

    def may_be_header(cells: list[str]) -> bool:
        return len(cells) > 1 or options.label_column is not None or bool(NamedColumns(path, cells).find(expected))

    table = read(expected=expected, header=may_be_header)
    if not table.has_header:
        return _read_columns(without_summary(table), [0])
    columns = named_one_hot_columns(table, options)
    if not columns:
        label = find_role(table, "label", options)
        columns = [] if label is None else [label]
    if not always_has_header(path):
        if len(table.header) == 1 and (not columns or _header_recurs(table)):
            return _read_columns(without_summary(read(header=False)), [0])
        if not columns and is_one_hot(table.header):
            numbers = _read_columns(read(header=False), list(range(len(table.header))))
            # pandas calls two columns "0" and "1", which is also a one-hot row.
            has_header = table.header == ["0", "1"] and file is not None and len(numbers) == file.n_rows + 1
            return numbers[1:] if has_header else numbers
    table = without_summary(table)
    if ids is not None:
        check_ids(table, ids.astype(str).tolist(), scores_path, options)
    if not columns:
        columns = [0] if len(table.header) == 1 else _all_one_hot_columns(table)
    score_names = file.column_names if file is not None and len(columns) > 1 else None
    return _read_columns(table, columns, score_names)


def _is_one_hot_matrix(labels: np.ndarray, n_classes: int) -> bool:
    if labels.shape[1:] != (n_classes,):
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def _read_columns(table: Table, columns: list[int], score_names: list[str] | None = None) -> np.ndarray:
    label_columns = LabelColumns(table, columns, score_names)
    parts = [label_columns.read(chunk) for chunk in table.chunks(columns)]
    return np.concatenate(parts) if parts else np.empty(0, str)


def _header_recurs(table: Table) -> bool:
    """Tell whether the name of a table's only column is also one of its cells, as where the labels are "y" and "n"."""
    return table.header[0] in table.survey.profiles[0].distinct


def _all_one_hot_columns(table: Table) -> list[int]:
    """Return all columns but the ids, and refuse the table unless they are one-hot."""
    ids = {*table.find(names_in(SCORE_ROLES["id"])), *table.index_columns}
    names = enumerate(table.normalised_header)
    columns = [column for column, name in names if column not in ids and not INDEX.fullmatch(name)]
    first_row = table.survey.first_row
    if first_row is None or not is_one_hot([first_row[1][column] for column in columns]):
        raise ValueError(
            f"{table.path} has no label column by a usual name: its header is {listing(table.header, 20)}. "
            "Name one with --label-column."
        )
    return columns


def check_ids(table: Table, ids: list[str], scores_path: Path, options: ScoreOptions) -> None:
    """Refuse labels that have the scores' ids in another order, since labels are paired with rows by position."""
    columns = table.find([options.id_column] if options.id_column else names_in(SCORE_ROLES["id"]))
    if not columns:
        return
    _, cells = table.columns(columns)
    for label_ids in cells.values():
        if label_ids != ids and sorted(label_ids) == sorted(ids):
            raise ValueError(f"{table.path} has the ids of {scores_path} in another order. Sort both files alike.")

"""Read a score file of the task "multilabel": an independent score for each label, and any number of labels a row.

Such probabilities need not sum to 1, so the score columns are found by their names and by holding fractions.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from skprobe.files.label_sets import find_label_columns, read_label_columns
from skprobe.files.labels import listed_labels
from skprobe.files.options import ScoreOptions
from skprobe.files.roles import SCORE_ROLES, names_in
from skprobe.files.scores import column_names
from skprobe.files.scores.arrays import holds_arrays, open_arrays, read_label_array
from skprobe.files.scores.base import (
    MAX_PROBABILITY,
    NAME_THE_SCORES,
    ScoreFile,
    ScoreRows,
    find_role,
    named_score_columns,
)
from skprobe.files.scores.cells import check_thousands, list_items
from skprobe.files.scores.columns import ScoreColumns
from skprobe.files.scores.header import read_score_table
from skprobe.files.scores.labels import check_ids
from skprobe.files.scores.tables import Roles, find_list_column, index_columns, score_file
from skprobe.files.tables import Table, is_workbook, read_table
from skprobe.files.tables.summary import without_summary
from skprobe.labels.headers import class_names_in, find_families
from skprobe.labels.label_sets import LabelSets, are_entries, read_label_sets
from skprobe.labels.matching import label_key, label_text
from skprobe.labels.named_columns import columns_by_name
from skprobe.labels.order import ClassOrder, Label, OrderSource
from skprobe.messages import listing
from skprobe.schema import Schema
from skprobe.tasks import ROW_OF

_DECISION_WORD = re.compile(r"\bpred(?:s|icted|ictions?)?\d*\b")


def open_label_scores(
    path: Path, options: ScoreOptions, has_label_file: bool, like: Schema | None, keep_rows: bool
) -> ScoreFile:
    """Open a table or a file of arrays. `like` describes the hold-out set, if the rows must agree with one."""
    if like is not None and like.task != "multilabel":
        raise ValueError(f"Each row of the hold-out set is {ROW_OF[like.task]}. Leave out --task multilabel.")
    if holds_arrays(path):
        file = open_arrays(path, options, has_label_file)
    else:
        file = _open_table(path, options, has_label_file, like, keep_rows)
    if file.width == 1:
        raise ValueError(
            f"{path} has one column of scores, {file.use.scores[0]!r}. If that is all, it is a classifier of two "
            "classes: leave out --task multilabel. If not, name the score columns with --score-columns."
        )
    return replace(file, is_multilabel=True)


def _open_table(
    path: Path, options: ScoreOptions, has_label_file: bool, like: Schema | None, keep_rows: bool
) -> ScoreFile:
    """Survey a table, and choose its columns of scores and of labels."""
    table = without_summary(read_score_table(path, options, lambda: None, keep_rows))
    if table.survey.first_row is None:
        raise ValueError(f"{path} is empty: it has a header but no rows. Check the path.")
    roles = Roles(named_score_columns(table, options), has_label_sets=True)
    roles.ids = find_role(table, "id", options, roles.scores)
    roles.groups = find_role(table, "group", options, roles.scores)
    indexes = index_columns(table)
    if roles.ids is None:
        roles.ids = next(iter(indexes), None)
    if options.label_column is not None and not has_label_file:
        roles.labels = find_label_columns(table, options.label_column, None)
    free = [column for column in range(len(table.header)) if column not in (*roles.columns(), *indexes)]

    known = _known_names(options, like)
    with_decimals = [column for column in free if _has_decimals(table, column)]
    list_column = find_list_column(table, roles.scores, with_decimals, options)
    if list_column is not None:
        roles.scores = [list_column]
        roles.list_length = len(list_items(table.survey.first_row[1][list_column]) or ())
    else:
        roles.scores = roles.scores or _score_columns(table, free, options, known)
        if options.logits:
            check_thousands(table, roles.scores)
        known = [*(known or class_names_in(table.names(roles.scores)))]
    if not roles.labels and not has_label_file:
        # Columns such as "pred_joy" and "joy_predicted" hold the network's own decisions.
        decisions = [column for column in free if _DECISION_WORD.search(table.normalised_header[column])]
        roles.labels = find_label_columns(table, None, known, {*roles.columns(), *indexes, *decisions})
    return score_file(table, roles)


def _known_names(options: ScoreOptions, like: Schema | None) -> list[Label] | None:
    """Return the names of the labels, as --classes or the hold-out set gives them."""
    if options.classes:
        return listed_labels(options.classes)
    return None if like is None else like.class_names


def _has_decimals(table: Table, column: int) -> bool:
    """Tell whether a column may hold scores, alone or in lists. Lists of 0.0 and 1.0 are labels."""
    assert table.survey.first_row is not None
    items = list_items(table.survey.first_row[1][column])
    if items is None:
        return table.survey.profiles[column].has_fractions
    return not are_entries(items) and not all(map(str.isdigit, items))


def _score_columns(table: Table, free: list[int], options: ScoreOptions, known: list[Label] | None) -> list[int]:
    """Return the columns whose names share an affix such as "p_", or else those that hold fractions."""
    profiles = table.survey.profiles
    other_kind = column_names.of_other_kind(table.names(free), options.logits)
    numeric = [column for column in free if profiles[column].has_numbers and table.header[column] not in other_kind]
    # With a decimal comma, a cell of labels such as "3,17" looks like a fraction.
    named_as_labels = table.find(names_in(SCORE_ROLES["label"]))
    numeric = [column for column in numeric if column not in named_as_labels]
    fractions = [column for column in numeric if profiles[column].has_fractions]
    families = []  # Each holds the columns whose names share one affix.
    for family in find_families(table.names(numeric)):
        members = [numeric[index] for index in family.classes]
        if set(members) & set(fractions):
            families.append(members)
    if len(families) > 1:
        examples = listing(table.header[members[0]] for members in families)
        raise ValueError(f"{table.path} has several sets of scores, such as {examples}. {NAME_THE_SCORES}.")
    if families:
        return families[0]
    named = _named_scores(table, numeric, fractions, known or [])
    if known and len(named) == len(known):
        return named
    scores = [column for column in fractions if not column_names.METADATA.fullmatch(table.normalised_header[column])]
    if not scores:
        raise ValueError(
            f"{table.path} has no column of scores: its header is {listing(table.header, 20)}. {NAME_THE_SCORES}."
        )
    return scores


def _named_scores(table: Table, numeric: list[int], fractions: list[int], known: list[Label]) -> list[int]:
    """Return the columns of fractions that are named after labels, and the bare names of the other labels.

    A rare label's rounded probability may be 0 in every row, so that its column has no fractions.
    """
    found = columns_by_name(table.names(fractions), known)
    named = [fractions[index] for index in found]
    others = {label_key(label_text(name)) for column, name in enumerate(known) if column not in found.values()}
    if named and all(table.header[column] in map(label_text, known) for column in named):
        named += [column for column in numeric if label_key(table.header[column]) in others]
    return sorted(named)


def match_label_sets(
    file: ScoreFile, columns: ScoreColumns, rows: ScoreRows, labels_path: Path | None, options: ScoreOptions
) -> tuple[ScoreColumns, LabelSets]:
    """Return the labels in the order of `columns`, and those columns with any names that only the labels give."""
    labels = rows.labels if labels_path is None else _read_label_file(labels_path, file, columns, rows, options)
    # Numbers and unnamed vectors count the score columns as the file has them, even if those are then reordered.
    order = np.array(columns.order if columns.column_names else range(file.width))
    in_file = np.argsort(order).tolist()
    names = None if columns.names is None else [columns.names[column] for column in in_file]
    aliases = [[columns.column_names[column]] for column in in_file] if columns.column_names else []
    try:
        sets = read_label_sets(
            labels,
            file.width,
            names,
            aliases,
            own_names=file.label_names if labels_path is None else None,
            unknown=columns.unknown,
        )
    except ValueError as error:
        raise ValueError(f"{labels_path or file.path}: {error}") from None
    if len(sets.matrix) != file.n_rows:
        raise ValueError(
            f"{labels_path} has labels for {len(sets.matrix):,} rows, but {file.path} has {file.n_rows:,}. Empty lines "
            "are passed over, so give a row to which no label applies an id beside its empty cell, or the cell []."
        )
    if columns.names is None and sets.names is not None:
        source = OrderSource.DATASET if sets.has_named_columns else OrderSource.SORTED_LABELS
        columns = replace(columns, classes=ClassOrder(sets.names, source))
    return columns, replace(sets, matrix=sets.matrix[:, order])


def _read_label_file(
    path: Path, file: ScoreFile, columns: ScoreColumns, rows: ScoreRows, options: ScoreOptions
) -> np.ndarray:
    """Return the labels in a file of their own: an array, a table with a header, or a matrix without one."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file of labels at {path}. Check --labels.")
    if holds_arrays(path):
        return read_label_array(path, options)
    expected = [*names_in(*SCORE_ROLES.values()), *map(str, columns.names or ())]
    sheet = None if is_workbook(file.path) else options.sheet
    table = read_table(
        path, expected=expected, encoding=options.encoding, sheet=sheet, header=lambda cells: not are_entries(cells)
    )
    table = without_summary(table)
    if not table.has_header:
        return np.array([cells for _, cells in table.rows()])
    if rows.ids is not None:
        check_ids(table, rows.ids.astype(str).tolist(), file.path, options)
    found = find_label_columns(table, options.label_column, columns.names, index_columns(table))
    if not found:
        raise ValueError(
            f"{path} has no columns of labels: its header is {listing(table.header, 20)}. Name them with "
            "--label-column. If that line is data, add a header above it."
        )
    return read_label_columns(table, found)


def find_bad_label_score(scores: NDArray[np.float64], are_logits: bool) -> tuple[int, str] | None:
    """Return the first row that has an invalid score, and what is wrong with it."""
    is_valid = np.isfinite(scores) if are_logits else (scores >= 0) & (scores <= MAX_PROBABILITY)
    if is_valid.all():
        return None
    row, column = np.argwhere(~is_valid)[0].tolist()
    if are_logits:
        return row, (
            f"it holds the logit {scores[row, column]}. Correct or remove that row. If the logits were computed from "
            "probabilities, give those, with --probabilities."
        )
    return row, (
        f"{scores[row, column]:g} is not a probability. Give values from 0 to 1, or pass --logits if they are logits. "
        "If that column is no label's, leave it out with --score-columns."
    )

"""Open a table as a score file: give each column its role, and read the chosen columns in chunks."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np

from skprobe.files.labels import listed_labels
from skprobe.files.options import ScoreOptions
from skprobe.files.roles import SCORE_ROLES, names_in
from skprobe.files.scores.base import (
    MAX_ID_LENGTH,
    MIN_GROUPS,
    N_SAMPLED_ROWS,
    NAME_THE_SCORES,
    ColumnUse,
    ScoreFile,
    ScoreRows,
    find_role,
    named_one_hot_columns,
    named_score_columns,
    usual_scores,
    without_label_files_column,
)
from skprobe.files.scores.cells import ScoreParser, check_thousands, filled_array, list_items, text_array
from skprobe.files.scores.column_names import INDEX, PREDICTION
from skprobe.files.scores.columns import unknown_label
from skprobe.files.scores.header import read_score_table
from skprobe.files.scores.label_columns import LabelColumns, is_one_hot, parse_bit
from skprobe.files.scores.selection import KnownClasses, choose_score_columns
from skprobe.files.tables import Table
from skprobe.files.tables.chunks import RowChunk
from skprobe.files.tables.summary import without_summary
from skprobe.labels.matching import label_key
from skprobe.labels.named_columns import as_records
from skprobe.labels.unknown import is_same_label
from skprobe.messages import listing
from skprobe.schema import Schema

# This returns the labels of another file, or None if the score file should have its own.
OtherLabels = Callable[[], np.ndarray | None]


@dataclass
class Roles:
    """The columns that have each role."""

    scores: list[int]
    labels: list[int] = field(default_factory=list)  # There are several if the labels are one-hot.
    ids: int | None = None
    groups: int | None = None
    predictions: int | None = None
    list_length: int | None = None  # This is set if one column holds all of a row's scores, as a list.
    has_label_sets: bool = False  # Whether a row may have several labels. Its cells are then kept as they are.

    def columns(self, roles: Collection[str] = ("labels", "ids", "groups", "predictions")) -> list[int]:
        """Return the score columns, and those of some other roles."""
        single = {"ids": self.ids, "groups": self.groups, "predictions": self.predictions}
        others = [column for role, column in single.items() if role in roles and column is not None]
        return [*self.scores, *others, *(self.labels if "labels" in roles else ())]


def open_table(
    path: Path, options: ScoreOptions, other_labels: OtherLabels, like: Schema | None, keep_rows: bool
) -> ScoreFile:
    """Survey a table and choose its columns. `like` describes the hold-out set, if the rows must agree with one."""

    def count_labels() -> int | None:
        labels = other_labels()
        return None if labels is None else len(labels)

    table = read_score_table(path, options, count_labels, keep_rows)
    options = without_label_files_column(table, options, other_labels() is not None)
    roles = _roles_by_name(table, options)
    if roles.scores and roles.labels:
        table.survey_only(sorted({*roles.columns(), *index_columns(table), *_prediction_columns(table)}))
    table = without_summary(table)
    if not table.survey.n_rows:
        raise ValueError(f"{path} is empty: it has a header but no rows. Check the path.")
    _assign_other_roles(table, roles, options, other_labels, like)
    return score_file(table, roles)


def score_file(table: Table, roles: Roles) -> ScoreFile:
    """Return a surveyed table as a score file, once its columns have their roles."""
    has_names = table.has_header and roles.list_length is None
    names = table.names(roles.scores) if has_names else None
    is_named_prediction = roles.predictions is not None and _is_named_prediction(table, roles.predictions)
    return ScoreFile(
        table.path,
        n_rows=table.survey.n_rows,
        width=roles.list_length or len(roles.scores),
        column_names=names,
        use=_column_use(table, roles),
        chunks=partial(_read_chunks, table, roles, names),
        locate=partial(_locate, table),
        has_certain_predictions=is_named_prediction,
        sample_left_out=partial(_sample_left_out, table, roles),
        label_names=table.label_names.get(roles.labels[0]) if len(roles.labels) == 1 else None,
    )


def _roles_by_name(table: Table, options: ScoreOptions) -> Roles:
    """Return the roles that follow from the header and the options alone."""
    roles = Roles(named_score_columns(table, options), named_one_hot_columns(table, options))
    label = None if roles.labels else find_role(table, "label", options, roles.scores)
    if label is not None:
        roles.labels = [label]
    roles.ids = find_role(table, "id", options, roles.scores)
    roles.groups = find_role(table, "group", options, roles.scores)
    for role, column in (("label", label), ("id", roles.ids), ("group", roles.groups)):
        if column is not None and column in roles.scores:
            raise ValueError(
                f"{table.path}: {table.header[column]!r} cannot be both the {role} and one of --score-columns."
            )
    return roles


def _assign_other_roles(
    table: Table, roles: Roles, options: ScoreOptions, other_labels: OtherLabels, like: Schema | None
) -> None:
    """Fill in the roles that depend on what the columns hold."""
    profiles = table.survey.profiles
    indexes = index_columns(table)
    if not roles.scores:
        _refuse_fractions_in_roles(table, roles, options, other_labels)
    if roles.ids is None:
        roles.ids = next((column for column in indexes if column not in (*roles.labels, roles.groups)), None)
    id_names = names_in(SCORE_ROLES["id"], SCORE_ROLES["group"])
    id_like = [column for column in table.find(id_names) if not profiles[column].has_fractions]
    taken = {*roles.labels, roles.ids, roles.groups, *indexes, *id_like}
    free = [column for column in range(len(table.header)) if column not in taken]
    candidates = [column for column in free if not _is_decision(table, column)]
    if not roles.labels:
        roles.labels = _find_one_hot_columns(table, candidates, roles.scores)
        candidates = sorted(set(candidates) - set(roles.labels))

    list_column = find_list_column(table, roles.scores, free, options)
    if list_column is not None:
        roles.scores = [list_column]
        roles.list_length = len(list_items(_first_cells(table)[list_column]) or ())
    else:
        if options.logits:
            check_thousands(table, roles.scores or candidates)
        if not roles.scores:
            known = cache(partial(_known_classes, table, roles.labels, options, other_labels, like))
            roles.scores = choose_score_columns(table, candidates, options, known)

    unused = set(free) - {*roles.scores, *roles.labels}
    predictions = [column for column in _prediction_columns(table) if column in unused]
    roles.predictions = next((column for column in predictions if not profiles[column].has_fractions), None)


def _refuse_fractions_in_roles(table: Table, roles: Roles, options: ScoreOptions, other_labels: OtherLabels) -> None:
    """Refuse a column of fractions that would lose its class, because it is named like a label, an id or a group."""
    profiles = table.survey.profiles
    for column, name in enumerate(table.normalised_header):
        if INDEX.fullmatch(name) and profiles[column].has_fractions:
            raise ValueError(
                f"{table.path}: column {column + 1} has no name, and is no index. Give it a name, or name the score "
                "columns with --score-columns."
            )
    doubtful = {}
    if options.group_column is None:
        doubtful["group"] = roles.groups
    if options.id_column is None:
        doubtful["id"] = roles.ids
    if len(roles.labels) == 1 and profiles[roles.labels[0]].has_fractions and other_labels() is not None:
        doubtful["label"] = roles.labels[0]
    for role, own in doubtful.items():
        if own is not None and profiles[own].has_fractions and own not in table.index_columns:
            raise ValueError(f"{table.path}: {table.header[own]!r} may be the {role}, or a class. {NAME_THE_SCORES}.")


def index_columns(table: Table) -> list[int]:
    unnamed = [column for column, name in enumerate(table.normalised_header) if INDEX.fullmatch(name)]
    return [*unnamed, *table.index_columns]


def _prediction_columns(table: Table) -> list[int]:
    """Return the columns that are named like predictions, and then those whose name may mean either kind of label."""
    named = [column for column in range(len(table.header)) if _is_named_prediction(table, column)]
    return [*named, *table.find(["label", "class"])]


def _is_named_prediction(table: Table, column: int) -> bool:
    return PREDICTION.fullmatch(table.normalised_header[column]) is not None


def _is_decision(table: Table, column: int) -> bool:
    """Tell whether a column holds the predicted class, or whether that class was right."""
    if table.survey.profiles[column].has_fractions:
        return False
    return table.normalised_header[column] == "correct" or _is_named_prediction(table, column)


def _first_cells(table: Table) -> list[str]:
    assert table.survey.first_row is not None
    return table.survey.first_row[1]


def _find_one_hot_columns(table: Table, candidates: list[int], scores: list[int]) -> list[int]:
    """Return the columns of 0s and 1s, if there is one for each class that the other columns score."""
    profiles = table.survey.profiles
    first = _first_cells(table)
    others = sorted(set(candidates) - set(scores))
    bits = [column for column in others if profiles[column].has_only_bits and parse_bit(first[column]) in (0, 1)]
    n_scores = len(scores) or sum(profiles[column].has_fractions for column in others)
    if n_scores and len(bits) == max(n_scores, 2) and is_one_hot([first[column] for column in bits]):
        return bits
    return []


def find_list_column(table: Table, named: list[int], free: list[int], options: ScoreOptions) -> int | None:
    """Return the column that holds each row's scores as one list, or None if each score has its own column."""
    first = _first_cells(table)
    if named:
        return named[0] if len(named) == 1 and list_items(first[named[0]]) else None
    lists = {column: items for column in free if (items := list_items(first[column]))}
    n_fraction_columns = sum(table.survey.profiles[column].has_fractions for column in free)
    repeats_columns = n_fraction_columns > 1 and n_fraction_columns in map(len, lists.values())
    if not lists or repeats_columns:
        return None
    columns = usual_scores(table, options, lists)
    if not columns and n_fraction_columns:
        return None
    if not columns:  # Lists of digits alone are token ids or one-hot labels.
        columns = [column for column, items in lists.items() if not all(map(str.isdigit, items))]
    if len(columns) != 1:
        raise ValueError(f"{table.path} has lists in {listing(table.names(lists))}. {NAME_THE_SCORES}.")
    return columns[0]


def _known_classes(
    table: Table, label_columns: list[int], options: ScoreOptions, other_labels: OtherLabels, like: Schema | None
) -> KnownClasses:
    """Gather what the labels, --classes and the hold-out set say about the names and the number of the classes."""
    other = other_labels()
    labels: Collection[str] = ()
    if other is not None:
        labels = np.unique(other.astype(str)).tolist() if other.size == len(other) else ()
    elif len(label_columns) == 1:
        labels = [cell for cell in table.survey.profiles[label_columns[0]].distinct if not cell.startswith("[")]
    unknown = unknown_label(options, like)
    if unknown is not None:
        labels = [label for label in labels if not is_same_label(label, unknown)]
    keys = {label_key(label) for label in labels}
    numbers = {key for key in keys if isinstance(key, int)}
    min_count = len(keys) - sum(number < 0 for number in numbers)
    if 0 in numbers and max(numbers) < len(table.header):  # These are numbers of columns, and some may have no row.
        min_count = max(min_count, max(numbers) + 1)
    if len(label_columns) > 1:
        min_count = len(label_columns)

    names = (listed_labels(options.classes) or []) if options.classes else []
    exact_count = len(names) or None
    if like is not None:
        names = [*names, *(like.class_names or ()), *(like.provenance.score_columns or ())]
        exact_count = like.n_classes or exact_count
    keys |= {label_key(str(name)) for name in names}
    text_keys = frozenset(key for key in keys if isinstance(key, str))
    return KnownClasses(text_keys, exact_count or min_count, is_complete=exact_count is not None)


def _column_use(table: Table, roles: Roles) -> ColumnUse:
    def name(column: int | None) -> str | None:
        return None if column is None else table.header[column]

    used = set(roles.columns())
    return ColumnUse(
        scores=table.names(roles.scores),
        labels=table.names(roles.labels),
        ids=name(roles.ids),
        groups=name(roles.groups),
        predictions=name(roles.predictions),
        left_out=[each for column, each in enumerate(table.header) if column not in used],
    )


def _sample_left_out(table: Table, roles: Roles) -> dict[str, list[str]]:
    """Return the first cells of the left-out columns that may hold ids. Nothing is read if the survey shows none."""
    survey = table.survey
    left_out = set(range(len(table.header))) - {*roles.columns(), *index_columns(table)}
    cells = table.first_texts(sorted(left_out.difference(survey.columns)), N_SAMPLED_ROWS)
    candidates = []
    for column in sorted(left_out.intersection(survey.columns)):
        profile = survey.profiles[column]
        may_repeat = not (profile.has_fractions or (profile.has_numbers and profile.is_increasing))
        has_many = MIN_GROUPS <= len(profile.distinct) < survey.n_rows
        if may_repeat and has_many and max(map(len, profile.distinct)) <= MAX_ID_LENGTH:
            candidates.append(column)
    n_rows = 0
    for chunk in table.chunks(candidates) if candidates else ():
        for column in candidates:
            cells.setdefault(column, []).extend(chunk.texts(column))
        n_rows += len(chunk)
        if n_rows >= N_SAMPLED_ROWS:
            break
    return {table.header[column]: texts for column, texts in cells.items()}


def _read_chunks(
    table: Table, roles: Roles, score_names: list[str] | None, wanted: Collection[str]
) -> Iterator[ScoreRows]:
    """Make the second pass over a table, which reads the scores and the `wanted` fields of `ScoreRows`."""
    parser = ScoreParser(table, roles.scores, roles.list_length)
    read_labels: Callable[[RowChunk], np.ndarray] | None = None
    if roles.labels and "labels" in wanted:
        read_labels = partial(_label_cells, table, roles.labels)
        if not roles.has_label_sets:
            read_labels = LabelColumns(table, roles.labels, score_names).read
    for chunk in table.chunks(roles.columns(wanted)):
        # Labelled rows are joined into whole arrays, and other rows are used a chunk at a time.
        n_joined = table.survey.n_rows if "groups" in wanted else len(chunk)
        others = {}
        if read_labels is not None:
            others["labels"] = read_labels(chunk)
        if roles.groups is not None and "groups" in wanted:
            others["groups"] = filled_array(table, chunk, roles.groups, "group")
        if roles.ids is not None and "ids" in wanted:
            others["ids"] = text_array(table, chunk, roles.ids, "id", n_joined)
        if roles.predictions is not None and "predictions" in wanted:
            others["predictions"] = text_array(table, chunk, roles.predictions, "prediction", table.survey.n_rows)
        yield ScoreRows(parser.parse(chunk), **others)


def _label_cells(table: Table, columns: list[int], chunk: RowChunk) -> np.ndarray:
    """Return a chunk's cells of many labels: as records, or as a plain array if the columns have no names."""
    cells = [chunk.texts(column) for column in columns]
    if table.has_header:
        return as_records(table.names(columns), cells)
    return np.array(cells[0] if len(cells) == 1 else list(zip(*cells, strict=True)), object)


def _locate(table: Table, row: int) -> str:
    lines = (line for chunk in table.chunks([]) for line in chunk.lines)
    return f"{table.unit} {next(islice(lines, row, None))}"

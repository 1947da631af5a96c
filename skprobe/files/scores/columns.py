"""Put the score columns of a file in the order of their classes, and find the column of each label.

`skprobe.labels.order` has the rules that name the classes. This module gathers the evidence for them from the file's
header, and reorders the columns where the header shows that they are in another order. Only the commands read score
files, so the messages here name flags.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from skprobe.files.labels import read_classes
from skprobe.files.options import ScoreOptions
from skprobe.files.scores.base import ScoreFile
from skprobe.files.tables.savetxt import COMMENT
from skprobe.labels.headers import NAMES_A_CLASS, class_names_in, header_classes, indices_of
from skprobe.labels.matching import (
    ClassIndex,
    how_to_mark_unknown,
    label_key,
    label_text,
    normalised,
    note_on_several_classes,
    refuse_unlabelled,
    truth_value,
    whole_number,
)
from skprobe.labels.order import ClassOrder, Evidence, OrderSource, find_class_order
from skprobe.labels.unknown import NO_CLASS, checked_unknown, has_label, unknown_is_class_error
from skprobe.messages import listing, warn
from skprobe.schema import Schema
from skprobe.tasks import RESPONSE_CLASSES

# Everyone expects a single score to be that of the second class of these pairs.
_USUAL_PAIRS = (["no", "yes"], ["negative", "positive"], ["neg", "pos"])


@dataclass(frozen=True)
class ScoreColumns:
    """The classes of a score file. A single score column counts as two: the other class's, and then itself."""

    order: list[int]  # For each class, its column in the file.
    classes: ClassOrder
    # What the header calls each class, or None if it does not name them. Later files are put in this order.
    column_names: list[str] | None = None
    unknown: str | int | None = None  # The label of rows that are of none of the classes.

    @property
    def names(self) -> list[str] | None:
        """The name of each class, or None if the classes are only numbered."""
        return self.classes.names


def unknown_label(options: ScoreOptions, like: Schema | None) -> str | int | None:
    """Return the label of rows of no class: that of the option, or else the hold-out set's."""
    if options.unknown is None and like is not None:
        return like.provenance.unknown
    return checked_unknown(options.unknown)


def arrange(file: ScoreFile, options: ScoreOptions, labels: list[str] | None, like: Schema | None) -> ScoreColumns:
    """Return the classes of a score file, and the column that scores each.

    `labels` are the distinct labels of the rows that have a class, if there are any. `like` describes the hold-out
    set, if these rows must agree with one.
    """
    if file.has_responses:
        classes = ClassOrder(list(RESPONSE_CLASSES), OrderSource.TASK, list(RESPONSE_CLASSES.values()))
        return ScoreColumns([0, 1], classes)
    unknown = unknown_label(options, like)
    columns = replace(_arrange(file, options.classes, labels, like), unknown=unknown)
    if unknown is not None and class_index(file, columns).candidates(label_text(unknown)):
        raise unknown_is_class_error(unknown)
    return columns


def _arrange(file: ScoreFile, classes: str | None, labels: list[str] | None, like: Schema | None) -> ScoreColumns:
    evidence = _evidence(file, classes, labels, like)
    names = file.column_names
    if names is not None and not file.names_are_classes:
        names = class_names_in(names)
    if names is None:
        return ScoreColumns(list(range(evidence.n_classes)), find_class_order(evidence))
    if len(names) == 1:
        return _arrange_single_column(file, names[0], evidence)
    if len(set(names)) < evidence.n_classes:
        raise ValueError(f"{file.path} names two score columns alike: {listing(names, 20)}. Rename one.")

    order = list(range(evidence.n_classes))
    numbers = [whole_number(name) for name in names]
    if None not in numbers and len(set(numbers)) == len(numbers) and not file.names_are_classes:
        order = np.argsort(np.array(numbers)).tolist()
    is_numbered = [numbers[column] for column in order] == list(range(evidence.n_classes))
    if is_numbered and not _indices_of(_earlier_columns(like), names):
        return _arrange_numbered_columns(file, order, evidence, labels or [])
    return _arrange_named_columns(file, order, [names[column] for column in order], evidence, like)


def match_labels(
    file: ScoreFile, columns: ScoreColumns, labels: NDArray[np.str_], predicted: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Return the class of each label, as a number, or -1 for the rows of no class.

    `predicted` is the class with the highest score in each row.
    """
    index = class_index(file, columns)
    is_known = ~has_label(labels, columns.unknown)
    distinct, inverse = np.unique(labels[is_known], return_inverse=True)
    texts = distinct.tolist()
    y = np.full(len(labels), NO_CLASS, np.intp)
    y[is_known] = index.columns(index.truths_as_numbers(texts))[inverse]
    is_unmatched = is_known & (y < 0)
    if is_unmatched.any():
        refuse_unlabelled(np.unique(labels[is_unmatched]).tolist(), str(file.path))
        row = int(np.argmax(is_unmatched))
        classes = listing(columns.names) if columns.names else f"0 to {len(columns.order) - 1}"
        raise ValueError(
            f"{file.path}, {file.locate(row)}: the label {str(labels[row])[:60]!r} is none of the classes {classes}."
            f"{note_on_several_classes([str(labels[row])], columns.names or ())} "
            f"Correct it, or name the class of every column, in order, with --classes. {how_to_mark_unknown()}"
        )
    if columns.column_names and not any(index.is_name(text) for text in texts):
        # The labels are numbers, so they may count the columns as the file has them, before they were reordered.
        in_file_order = np.argsort(columns.order)[y[is_known]]
        if np.count_nonzero(in_file_order == predicted[is_known]) > np.count_nonzero(y == predicted):
            raise ValueError(
                f"{file.path} has its columns in another order than {listing(columns.names or [])}, and its labels "
                "seem to number them in its own order. Write the labels as class names."
            )
    return y


def class_index(file: ScoreFile, columns: ScoreColumns) -> ClassIndex:
    """Return an index of the classes, in which the full name of each score column is an alias of its class."""
    aliases = columns.classes.aliases
    if file.column_names is not None and len(file.column_names) > 1:
        aliases = [[file.column_names[column]] for column in columns.order]
    return ClassIndex(columns.names or [], len(columns.order), aliases)


def _evidence(file: ScoreFile, classes: str | None, labels: list[str] | None, like: Schema | None) -> Evidence:
    """Return what names the classes, apart from the file's header."""
    n_classes = max(file.width, 2)
    if like is not None and like.n_classes not in (None, n_classes):
        raise ValueError(
            f"{file.path} has scores for {n_classes:,} classes, but the hold-out set had {like.n_classes:,}. "
            "Give scores of the same network, or name the score columns with --score-columns."
        )
    earlier = None
    if like is not None and like.class_names is not None:
        earlier = [str(name) for name in like.class_names]
    return Evidence(
        n_classes,
        option=None if classes is None else read_classes(classes, n_classes),
        earlier_rows=earlier,
        labels=labels if labels is not None and _are_names(labels, n_classes) else None,
        owner=str(file.path),
    )


def _are_names(labels: list[str], n_classes: int) -> bool:
    """Tell whether labels are names of classes, and not numbers of columns or the truth values of two classes."""
    if any(whole_number(label) is not None for label in labels):
        return False
    return n_classes != 2 or any(truth_value(label) is None for label in labels)


def _arrange_single_column(file: ScoreFile, column_name: str, evidence: Evidence) -> ScoreColumns:
    """Take a single column for the score of the second class, unless the header names the first."""
    classes = find_class_order(evidence)
    names = classes.names or ["0", "1"]
    keys = [label_key(name) for name in names]
    key = label_key(column_name)
    if classes.source is OrderSource.SORTED_LABELS and key not in keys and keys not in _USUAL_PAIRS:
        warn(
            f"{file.path}: {column_name!r} is read as the score of {names[1]!r}. If it is not, pass "
            f"--classes {names[1]},{names[0]}."
        )
    scores_first_class = key == keys[0]
    if key == 0:
        assert file.column_names is not None
        scores_first_class = NAMES_A_CLASS.match(file.column_names[0]) is not None
        if scores_first_class:
            warn(f"{file.path}: the one score column is read as the first class's. If it is not, rename it 'score'.")
    return ScoreColumns([1, 0] if scores_first_class else [0, 1], classes)


def _arrange_numbered_columns(file: ScoreFile, order: list[int], evidence: Evidence, labels: list[str]) -> ScoreColumns:
    """Name the classes of columns that the header only numbers from 0, as "logit_0" and "logit_1" do.

    If the labels use the columns' full names, those name the classes. Sorting would put "LABEL_10" before "LABEL_2".
    """
    assert file.column_names is not None
    full_names = [file.column_names[column] for column in order]
    keys = {normalised(name) for name in full_names}
    if any(normalised(label) in keys and whole_number(label) is None for label in labels):
        evidence = replace(evidence, column_names=full_names)
    return ScoreColumns(order, find_class_order(evidence))


def _arrange_named_columns(
    file: ScoreFile, order: list[int], names: list[str], evidence: Evidence, like: Schema | None
) -> ScoreColumns:
    """Put named columns in the order of the hold-out set, or else in that of the option `classes`.

    `names` are the classes that the header gives to the file's columns `order`. If the option has other names than
    these, it renames the columns where they stand.
    """
    earlier_columns = _earlier_columns(like)
    indices = _indices_of(earlier_columns, names) or _indices_of(evidence.earlier_rows, names)
    if indices:
        # The columns are now in the hold-out set's order, so its classes hold whatever the option says.
        evidence = Evidence(evidence.n_classes, earlier_rows=evidence.earlier_rows)
    else:
        indices = _indices_of(evidence.option, names)
    if indices:
        order = [order[index] for index in indices]
        return ScoreColumns(order, find_class_order(evidence), [names[index] for index in indices])

    if earlier_columns or (evidence.earlier_rows and not evidence.option):
        expected = earlier_columns or evidence.earlier_rows or []
        raise ValueError(
            f"{file.path} has columns for {listing(names)}, but the hold-out set had {listing(expected)}. "
            "Name the columns alike in both."
        )
    if like is not None and not evidence.option:
        warn(f"The hold-out set did not name its classes, so they are taken to be {listing(names)}, in that order.")
    return ScoreColumns(order, find_class_order(replace(evidence, column_names=names)), names)


def _earlier_columns(like: Schema | None) -> list[str] | None:
    """Return the classes that the hold-out set's header named, whether that set was a file or a DataFrame."""
    if like is None:
        return None
    return like.provenance.score_columns or header_classes(like.provenance.logit_header)


def _indices_of(wanted: list[str] | None, names: list[str]) -> list[int] | None:
    """Return the index in `names` of each wanted name, or None unless both lists name the same classes."""
    if not wanted:
        return None
    # Older calibrators stored the names with prefixes such as ".pred_" and "# ".
    return indices_of(wanted, names) or indices_of([name.removeprefix(COMMENT) for name in wanted], names)

"""Which class each score column stands for, and which column each label names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skprobe.files.labels import NAME_THEM, ClassIndex, given_classes, label_key, refuse_unlabelled, sorted_classes
from skprobe.files.numbers import whole_number
from skprobe.files.scores.base import ScoreFile
from skprobe.files.scores.titles import class_titles
from skprobe.files.tables import folded
from skprobe.files.tables.savetxt import COMMENT
from skprobe.messages import listing, warn
from skprobe.schema import Schema

_TRUTH = {"false": "0", "true": "1"}
_PLAIN_PAIRS = (["no", "yes"], ["negative", "positive"], ["neg", "pos"])


@dataclass(frozen=True)
class Columns:
    """One score column counts as two: the rest, and then itself."""

    order: list[int]  # For each class, its column in the file.
    names: list[str] | None
    titles: list[str] | None  # What the header calls the classes, by which other files are put in this order.


def arrange(file: ScoreFile, classes: str | None, labels: list[str] | None, like: Schema | None) -> Columns:
    """`labels` are the distinct ones. `like` describes the rows that these must agree with."""
    n_classes = max(file.width, 2)
    if like is not None and like.n_classes not in (None, n_classes):
        raise ValueError(
            f"{file.path} has scores for {n_classes:,} classes, but the hold-out set had {like.n_classes:,}. "
            "Give scores of the same network, or name the score columns with --score-columns."
        )
    given = None if classes is None else given_classes(classes, n_classes)
    known = None if like is None or like.class_names is None else [str(name) for name in like.class_names]
    titles = file.titles if file.titles is None or file.titles_are_classes else class_titles(file.titles)
    if titles is not None and len(titles) == 1:
        return _binary(file, titles[0], given or known, labels)
    order = list(range(n_classes))
    if titles is not None:
        if len(set(titles)) < n_classes:
            raise ValueError(f"{file.path} names two score columns alike: {listing(titles, 20)}. Rename one.")
        numbers = [number for title in titles if (number := whole_number(title)) is not None]
        if len(set(numbers)) == n_classes and not file.titles_are_classes:
            order = np.argsort(numbers).tolist()
            titles = [titles[column] for column in order]
        if [whole_number(title) for title in titles] == list(range(n_classes)):
            titles = None
    if titles is None:
        headers = [file.titles[column] for column in order] if file.titles else []
        if any(folded(label) in map(folded, headers) and whole_number(label) is None for label in labels or ()):
            known = known or headers  # The labels are such as "LABEL_10", which does not sort by its number.
        return Columns(order, given or known or _sorted_names(file, labels, n_classes), None)
    theirs = None if like is None else like.provenance.score_columns
    for wanted, names in ((theirs, known), (known, known), (given, given)):
        if wanted and (places := _places(wanted, titles)):
            return Columns([order[place] for place in places], names, [titles[place] for place in places])
    if theirs or (known and not given):
        raise ValueError(
            f"{file.path} has columns for {listing(titles)}, but the hold-out set had "
            f"{listing(theirs or known or [])}. Name the columns alike in both."
        )
    if like is not None and not given:
        warn(f"The hold-out set did not name its classes, so they are taken to be {listing(titles)}, in that order.")
    return Columns(order, given or titles, titles)


def match_labels(file: ScoreFile, columns: Columns, labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Each label's class, as a number. `predicted` is the class that each row's scores favour."""
    n_classes = len(columns.order)
    names = columns.names or []
    index = class_index(file, columns)
    distinct, inverse = np.unique(labels, return_inverse=True)
    texts = distinct.tolist()
    numbered = not any(map(index.is_name, texts))
    y = index.columns(spelled(texts, index, n_classes))[inverse]
    if (y < 0).any():
        refuse_unlabelled(np.unique(labels[y < 0]).tolist(), str(file.path))
        row = int(np.argmax(y < 0))
        classes = listing(names) if names else f"0 to {n_classes - 1}"
        raise ValueError(
            f"{file.path}, {file.locate(row)}: the label {str(labels[row])[:60]!r} is none of the classes {classes}. "
            f"Correct it, or {NAME_THEM}."
        )
    if numbered and columns.titles and (np.argsort(columns.order)[y] == predicted).sum() > (y == predicted).sum():
        raise ValueError(
            f"{file.path} has its columns in another order than {listing(names)}, and its labels seem to number "
            "them in its own. Write the labels as class names."
        )
    return y


def class_index(file: ScoreFile, columns: Columns) -> ClassIndex:
    aliases = [[file.titles[column]] for column in columns.order] if file.titles and len(file.titles) > 1 else []
    return ClassIndex(columns.names or [], len(columns.order), aliases)


def spelled(labels: Sequence[str], index: ClassIndex, n_classes: int) -> list[str]:
    """With true and false as the numbers of two classes, unless they are their names."""
    if n_classes > 2 or not index.is_numbered:
        return list(labels)
    return [label if index.is_name(label) else _TRUTH.get(folded(label), label) for label in labels]


def _places(wanted: list[str], titles: list[str]) -> list[int] | None:
    """Where each wanted name is among the titles, if they are the same names."""
    bare = class_titles([name.removeprefix(COMMENT) for name in wanted])  # Older calibrators kept ".pred_" and "# ".
    for key, names in ((str, wanted), (label_key, wanted), (label_key, bare)):
        places = {key(title): place for place, title in enumerate(titles)}
        if len(places) == len(titles) and set(places) == set(map(key, names)):
            return [places[key(name)] for name in names]
    return None


def _binary(file: ScoreFile, title: str, names: list[str] | None, labels: list[str] | None) -> Columns:
    """One column scores the second class, unless its header names the first."""
    is_inferred = names is None
    names = names or _sorted_names(file, labels, 2)
    keys = [label_key(name) for name in names or ("0", "1")]
    if is_inferred and names and label_key(title) not in keys and keys not in _PLAIN_PAIRS:
        swapped = ",".join(reversed(names))
        warn(f"{file.path}: {title!r} is read as the score of {names[1]!r}. If it is not, pass --classes {swapped}.")
    is_first = label_key(title) == keys[0]
    if label_key(title) == 0:  # "p_0" names a class, but "0" and "logit_0" may be any first column.
        is_first = bool(file.titles and re.match(r"p(?!red)|class|\.pred", file.titles[0], re.IGNORECASE))
        if is_first:
            warn(f"{file.path}: the one score column is read as the first class's. If it is not, rename it 'score'.")
    return Columns([1, 0] if is_first else [0, 1], names, None)


def _sorted_names(file: ScoreFile, labels: list[str] | None, n_classes: int) -> list[str] | None:
    """The classes, if the labels are names."""
    if labels is None or any(whole_number(label) is not None for label in labels):
        return None
    if n_classes == 2 and all(folded(label) in _TRUTH for label in labels):
        return None
    return sorted_classes(labels, n_classes, str(file.path))

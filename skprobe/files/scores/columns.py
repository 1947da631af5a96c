"""Which class each score column stands for, and which column each label names."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from skprobe.activations import Schema
from skprobe.files.scores.base import ScoreFile
from skprobe.files.scores.numbers import whole_number
from skprobe.files.scores.titles import class_titles
from skprobe.files.tables import folded
from skprobe.files.tables.text_file import TextFile
from skprobe.messages import listing, warn

_NAME_THEM = "name the class of every score column, in order, with --classes"
_TRUTH = ["false", "true"]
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
    given = None if classes is None else _given_names(classes, n_classes)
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
    theirs = None if like is None else like.origin.get("score_columns")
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
    n_classes, names, titles = len(columns.order), columns.names or [], file.titles or []
    distinct, inverse = np.unique(labels, return_inverse=True)
    texts = distinct.tolist()
    exact = {name: column for column, name in enumerate(names)}
    index = _index([_key(name) for name in names])
    if len(titles) == n_classes:
        index = _index([folded(titles[column]) for column in columns.order]) | index
    numbered = not any(_key(text) in index for text in texts)
    # Where classes are called by numbers, as stars 1 to 5 are, a number is a name and never a column.
    if all(whole_number(name) in (None, column) for column, name in enumerate(names)):
        index = _index(list(range(n_classes))) | (_index(_TRUTH) if n_classes == 2 else {}) | index
    found = [exact.get(text, index.get(_key(text), -1)) for text in texts]
    y = np.array(found, np.intp)[inverse]
    if (y < 0).any():
        row = int(np.argmax(y < 0))
        classes = listing(names) if names else f"0 to {n_classes - 1}"
        raise ValueError(
            f"{file.path}, {file.locate(row)}: the label {str(labels[row])[:60]!r} is none of the classes {classes}. "
            f"Correct it, or {_NAME_THEM}."
        )
    if numbered and columns.titles and (np.argsort(columns.order)[y] == predicted).sum() > (y == predicted).sum():
        raise ValueError(
            f"{file.path} has its columns in another order than {listing(names)}, and its labels seem to number "
            "them in its own. Write the labels as class names."
        )
    return y


def _index(keys: Sequence[str | int]) -> dict[str | int, int]:
    """The place of each key, and -1 for a key that has two."""
    index: dict[str | int, int] = {}
    for place, key in enumerate(keys):
        index[key] = -1 if key in index else place
    return index


def _key(text: str) -> str | int:
    number = whole_number(text)
    return folded(text) if number is None else number


def _places(wanted: list[str], titles: list[str]) -> list[int] | None:
    """Where each wanted name is among the titles, if they are the same names."""
    for key in (str, _key):
        places = {key(title): place for place, title in enumerate(titles)}
        if len(places) == len(titles) and set(places) == set(map(key, wanted)):
            return [places[key(name)] for name in wanted]
    return None


def _binary(file: ScoreFile, title: str, names: list[str] | None, labels: list[str] | None) -> Columns:
    """One column scores the second class, unless its header names the first."""
    is_inferred = names is None
    names = names or _sorted_names(file, labels, 2)
    keys = [_key(name) for name in names or ("0", "1")]
    if is_inferred and names and _key(title) not in keys and keys not in _PLAIN_PAIRS:
        swapped = ",".join(reversed(names))
        warn(f"{file.path}: {title!r} is read as the score of {names[1]!r}. If it is not, pass --classes {swapped}.")
    is_first = _key(title) == keys[0]
    if _key(title) == 0:  # "p_0" names a class, but pandas calls any first column "0", and loops call it "logit_0".
        is_first = bool(file.titles and re.match(r"p(?!red)|class", file.titles[0], re.IGNORECASE))
        if is_first:
            warn(f"{file.path}: the one score column is read as the first class's. If it is not, rename it 'score'.")
    return Columns([1, 0] if is_first else [0, 1], names, None)


def _sorted_names(file: ScoreFile, labels: list[str] | None, n_classes: int) -> list[str] | None:
    """Exactly as many names as columns are taken in sorted order, as scikit-learn numbers them."""
    if labels is None or any(whole_number(label) is not None for label in labels):
        return None
    spellings = {folded(label): label for label in sorted(labels, reverse=True)}
    names = [spellings[key] for key in sorted(spellings)]
    if n_classes == 2 and set(spellings) <= set(_TRUTH):
        return None
    if len(names) != n_classes:
        raise ValueError(
            f"{file.path} has {len(names):,} different labels ({listing(names, 20)}) for {n_classes:,} classes, and "
            f"its columns do not name them. Correct the labels, or {_NAME_THEM}."
        )
    if len(labels) == n_classes and names != sorted(names):
        raise ValueError(
            f"The labels {listing(names)} of {file.path} sort in another order with their capitals and underscores "
            f"than without. To say which order the columns have, {_NAME_THEM}."
        )
    return names


def _given_names(classes: str, n_classes: int) -> list[str]:
    if os.path.isfile(classes):
        names = [line.strip() for line in TextFile(Path(classes), None).lines() if line.strip()]
    else:
        names = [name.strip() for name in classes.split(",")]
    if len(names) != n_classes or len(set(names)) != n_classes or "" in names:
        raise ValueError(
            f"--classes must name each of the {n_classes:,} classes once, as a,b,c or in a file with one name a "
            f"line; got {listing(names)}."
        )
    return names

"""Find the column of a label, however a person or a program has spelled the label."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from skprobe.common.numbers import parse_number
from skprobe.messages import advice, listing, option, warn

# `parse_number` accepts "100%", "1_0" and "1,000", but as labels these are names.
_NOT_A_PLAIN_NUMBER = re.compile(r"[%_]|^[1-9]\d*,\d{3}$")
_DIGITS = re.compile(r"[+-]?[0-9]{1,18}")
_LEADING_ZEROS = re.compile(r"^[+-]?(0+)\d")
_LIST_SEPARATOR = re.compile(r"[,;|+&/]")
_TRUTH_VALUES = {"false": 0, "true": 1}


def label_text(label: object) -> str:
    """Return a label of any type as a text, with no spaces around it."""
    text = label.decode() if isinstance(label, bytes) else str(label)
    return text.strip()


def normalised(name: str) -> str:
    """Return a name in lower case, with single spaces in place of underscores and runs of spaces."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return " ".join(words)


def whole_number(text: str) -> int | None:
    """Return the whole number that a label spells, as "2", "2.0" and "2e+00" do, or None if it spells none."""
    value = parse_number(text)
    if value is None or not value.is_integer() or _NOT_A_PLAIN_NUMBER.search(text):
        return None
    if _DIGITS.fullmatch(text):
        return int(text)  # A float would keep only 15 digits.
    return int(value)


def truth_value(text: str) -> int | None:
    """Return 1 for "true" and 0 for "false", in any letter case, and None for any other text."""
    return _TRUTH_VALUES.get(normalised(text))


def label_key(text: str) -> str | int:
    """Return what all spellings of a label have in common: its whole number, or else its normalised name."""
    number = whole_number(text)
    return normalised(text) if number is None else number


def how_to_name_classes(option_name: str = "classes") -> str:
    """Return the fix that most errors about labels end with."""
    return f"name the class of every column, in order, with {option(option_name)}"


def how_to_mark_unknown() -> str:
    """Return the sentence that errors about a label of no class end with."""
    name = advice(shell="--unknown", python="unknown=, in extraction or in DecisionPolicy")
    return f"If a label marks rows of no class, such as out-of-scope inputs, give it as {name}."


def note_on_several_classes(labels: Sequence[str], classes: Iterable[str]) -> str:
    """Return two sentences, after a space, if a label seems to list several classes. Otherwise the text is empty."""
    known = {label_key(name) for name in classes}
    listed = [label for label in labels if _lists_classes(label, known)]
    if not listed:
        return ""
    return (
        f" The label {listed[0]!r} seems to list several classes. If a row may have several, pass "
        f"{option('task', 'multilabel')}. Otherwise give each row its one true class."
    )


def _lists_classes(label: str, known: set[str | int]) -> bool:
    """Tell whether a label is a list, as "joy,love" is, or joins known classes, as "joy + love" does."""
    parts = [part.strip(" '\"") for part in _LIST_SEPARATOR.split(label.strip("[](){}"))]
    if len(parts) < 2 or "" in parts:
        return False
    is_known = [label_key(part) in known for part in parts]
    if "," not in label:
        return all(is_known)
    # In a name, a comma has a space after it, or stands between digits.
    return any(is_known) or re.search(r"[^\W\d],[^\W\d]|^\[.*\]$", label) is not None


class ClassIndex:
    """Finds the column of a label that is given as a text.

    A label may be a class's exact name, another spelling of that name, an alias, or the column's number. They are
    tried in that order. `names` is empty if the classes have none, and `aliases` has a list for each column.
    """

    def __init__(self, names: Sequence[str], n_classes: int, aliases: Sequence[Sequence[str]] = ()) -> None:
        self._names = names
        self._n_classes = n_classes
        self._by_exact_name = {name: column for column, name in enumerate(names)}
        by_alias = _grouped((normalised(alias), column) for column, each in enumerate(aliases) for alias in each)
        by_name = _grouped((label_key(name), column) for column, name in enumerate(names))
        self._by_key = by_alias | by_name
        # Where classes are named by other numbers, as 1 to 5 stars are, a number is a name and never a column.
        self.accepts_column_numbers = all(whole_number(name) in (None, column) for column, name in enumerate(names))
        self._first_label_by_form: dict[str, str] = {}  # One example of each way in which labels have been written.

    def is_name(self, label: str) -> bool:
        """Tell whether a label is a name or an alias of some class, and not just a column's number."""
        return label_key(label) in self._by_key

    def candidates(self, label: str) -> list[int]:
        """Return every column that a label could mean."""
        if label in self._by_exact_name:
            return [self._by_exact_name[label]]
        key = label_key(label)
        if key in self._by_key:
            return self._by_key[key]
        if isinstance(key, int) and self.accepts_column_numbers and 0 <= key < self._n_classes:
            return [key]
        return []

    def columns(self, labels: Sequence[str]) -> NDArray[np.intp]:
        """Return the column of each of some distinct labels, or -1 if it has none. Refuse an ambiguous label.

        The labels of all calls are taken to be those of one set of data, which should write them in one form.
        """
        columns = {label: self.column(label) for label in labels}
        _check_leading_zeros(columns)
        if -1 not in columns.values():
            self._warn_of_mixed_forms(labels)
        return np.array([columns[label] for label in labels], np.intp)

    def truths_as_numbers(self, labels: Sequence[str]) -> list[str]:
        """Replace "false" and "true" by "0" and "1", if there are two classes and those words are not their names."""
        if self._n_classes > 2 or not self.accepts_column_numbers:
            return list(labels)
        replaced = []
        for label in labels:
            number = truth_value(label)
            replaced.append(label if number is None or self.is_name(label) else str(number))
        return replaced

    def column(self, label: str) -> int:
        """Return the column of one label, or -1 if it has none. Refuse an ambiguous label."""
        columns = self.candidates(label)
        if len(columns) > 1:
            names = self._names or range(self._n_classes)
            choices = " or ".join(f"{names[column]!r} (column {column})" for column in columns)
            raise ValueError(f"The label {label!r} is ambiguous: it may be {choices}. Use one such name or number.")
        return columns[0] if columns else -1

    def _warn_of_mixed_forms(self, labels: Sequence[str]) -> None:
        """Warn, once for each form, if labels are written in several. The rarer ones often mean something else."""
        examples = self._first_label_by_form
        n_forms = len(examples)
        for label in labels:
            examples.setdefault(self._form_of(label), label)
        if len(examples) == n_forms or len(examples) == 1:
            return
        if "decimal comma" in examples:
            label = examples["decimal comma"]
            warn(
                f"The label {label!r} is read as the number {whole_number(label)}, but other labels have no decimal "
                "comma. If it lists several classes, give each row its one true class, or drop such rows."
            )
        if "name" in examples and "column number" in examples:
            number = examples["column number"]
            column = self.column(number)
            meaning = repr(self._names[column]) if self._names else f"column {column}"
            warn(
                f"Some labels are class names, such as {examples['name']!r}, and others are numbers. A number counts "
                f"the columns from 0, so {number!r} is read as {meaning}. If that is wrong, write all labels as names."
            )

    def _form_of(self, label: str) -> str:
        if label in self._by_exact_name:
            return "name"
        if "," in label and whole_number(label) is not None:
            return "decimal comma"
        return "name" if self.is_name(label) else "column number"


def refuse_unlabelled(unmatched: Iterable[str], owner: str) -> None:
    """Refuse negative numbers among labels that match no class. `owner` is what the message calls the data.

    Such a number usually marks a row without a label. If it were made a class, it would shift all the others.
    """
    negative = [label for label in unmatched if (whole_number(label) or 0) < 0]
    if negative:
        raise ValueError(
            f"{owner} has rows labelled {listing(negative)}, which is no class: a negative number usually marks a row "
            "without a label. Drop those rows. If they do have a class, label them with its name or column number. "
            f"{how_to_mark_unknown()}"
        )


def _grouped(pairs: Iterable[tuple[str | int, int]]) -> dict[str | int, list[int]]:
    """Return the sorted columns of each key, from (key, column) pairs."""
    groups = defaultdict(set)
    for key, column in pairs:
        groups[key].add(column)
    return {key: sorted(columns) for key, columns in groups.items()}


def _check_leading_zeros(columns: dict[str, int]) -> None:
    """Refuse labels such as "01" and "1" in one column. Either may mean 1, but data that has both means two classes."""
    first_labels: dict[int, str] = {}
    for label, column in columns.items():
        if column < 0 or whole_number(label) is None:
            continue
        first = first_labels.setdefault(column, label)
        if _LEADING_ZEROS.findall(label) != _LEADING_ZEROS.findall(first):
            raise ValueError(
                f"The labels {first!r} and {label!r} would be the same class. Write them alike, or "
                f"{how_to_name_classes()}."
            )

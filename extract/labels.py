"""Match the user's labels to the model's logit columns."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from extract.sources.base import Source
from skprobe.files.tables import folded
from skprobe.files.tables.text_file import TextFile
from skprobe.messages import listing
from skprobe.network.loading import LoadedModel

_NAME_THEM = "name every logit column, in the network's order, with --classes (classes=)"


class LabelMap:
    """`class_names` names the columns, if anything does, and `columns` turns labels into column numbers."""

    def __init__(
        self, source: Source, model: LoadedModel, classes: Sequence[Any] | str | os.PathLike[str] | None, n_classes: int
    ) -> None:
        self._n_classes = max(n_classes, 2)  # One logit z stands for (0, z).
        self._label_names = None if source.label_names is None else [_text(name) for name in source.label_names]
        self.class_names: list[Any] | None
        aliases: Sequence[Sequence[str]] = ()
        if classes is not None:
            self.class_names = _given_names(classes, self._n_classes)
        elif model.class_names is not None and len(model.class_names) != self._n_classes and model.source_digest:
            raise ValueError(
                f"The model has {len(model.class_names):,} class names for {self._n_classes:,} logit columns. "
                f"Correct its class_names, or {_NAME_THEM}."
            )
        elif model.class_names is not None and len(model.class_names) == self._n_classes:
            self.class_names, aliases = list(model.class_names), model.class_aliases or ()
        elif self._label_names is not None:
            self.class_names = _dataset_names(self._label_names, self._n_classes)
        else:
            self.class_names = _sorted_names(source, self._n_classes)
        names = [_text(name) for name in self.class_names or ()]
        self._exact = {name: column for column, name in enumerate(names)}
        self._by_name = _index((folded(name), column) for column, name in enumerate(names))
        self._by_alias = _index((folded(name), column) for column, each in enumerate(aliases) for name in each)
        numbers = [(_number(name), column) for column, name in enumerate(names) if _number(name) is not None]
        # Where classes are called by numbers, as stars 1 to 5 are, a number is a name and never a column.
        is_named = any(number != column for number, column in numbers)
        self._by_number = _index(numbers if is_named else ((column, column) for column in range(self._n_classes)))

    def columns(self, labels: np.ndarray) -> np.ndarray:
        if labels.dtype.kind in "OS":
            labels = np.array([_text(label) for label in labels.tolist()], str)
        distinct, inverse = np.unique(labels, return_inverse=True)
        texts = [self._spelled(label) for label in distinct.tolist()]
        found = {text: self._match(text) for text in texts}
        _check_zeros(found)
        for text, columns in found.items():
            if len(columns) > 1:
                assert self.class_names is not None
                choices = " or ".join(f"{self.class_names[column]!r} (column {column})" for column in columns)
                raise ValueError(f"The label {text!r} is ambiguous: it may be {choices}. Use that name or number.")
        if not all(found.values()):
            raise self._unmatched([text for text in self._label_names or found if not self._match(text)] or texts)
        return np.array([found[text][0] for text in texts], np.intp)[inverse]

    def _spelled(self, label: Any) -> str:
        if isinstance(label, bool) and folded(str(label)) not in self._by_name:
            label = int(label)
        if self._label_names is None or isinstance(label, str):
            return _text(label)
        if label not in range(len(self._label_names)):
            raise ValueError(
                f"The Dataset gives the label {label}, but its .classes has {len(self._label_names)} names."
            )
        return self._label_names[int(label)]

    def _match(self, text: str) -> list[int]:
        if text in self._exact:
            return [self._exact[text]]
        key = folded(text)
        if key in self._by_name or _number(text) is None:
            return self._by_name.get(key) or self._by_alias.get(key, [])
        return self._by_number.get(_number(text), [])

    def _unmatched(self, labels: list[str]) -> ValueError:
        if self.class_names is None:
            known = f"The model has no class names, and its columns are 0 to {self._n_classes - 1}"
        else:
            known = f"They are {listing(self.class_names)}"
        return ValueError(
            f"These labels match none of the {self._n_classes:,} classes: {listing(labels, 50)}. {known}. "
            f"Correct the labels, or {_NAME_THEM}."
        )


def _text(label: Any) -> str:
    return (label.decode() if isinstance(label, bytes) else str(label)).strip()


def _number(text: str) -> int | None:
    """A whole number, also as a spreadsheet or numpy.savetxt writes one."""
    match = re.fullmatch(r"([+-]?[0-9]{1,18})(\.0*|,0{1,2})?(e\+0+)?", folded(text))
    return int(match[1]) if match else None


def _index(pairs: Iterable[tuple[Any, int]]) -> dict[Any, list[int]]:
    index = defaultdict(set)
    for key, column in pairs:
        index[key].add(column)
    return {key: sorted(columns) for key, columns in index.items()}


def _check_zeros(found: dict[str, list[int]]) -> None:
    """`01` may be a padded 1, but not in data that has both."""
    first: dict[int, str] = {}
    for text in found:
        if _number(text) is not None and len(found[text]) == 1:
            other = first.setdefault(found[text][0], text)
            if len({re.split("[.,e]", folded(each))[0].lstrip("+") for each in (text, other)}) > 1:
                raise ValueError(
                    f"The labels {other!r} and {text!r} would be the same class. Write them alike, or {_NAME_THEM}."
                )


def _given_names(classes: Sequence[Any] | str | os.PathLike[str], n_classes: int) -> list[Any]:
    names: list[Any]
    if not isinstance(classes, str | os.PathLike):
        names = np.asarray(classes).ravel().tolist()
    elif os.path.isfile(path := os.path.expanduser(classes)):
        names = [line.strip() for line in TextFile(Path(path), None).lines() if line.strip()]
    elif isinstance(classes, str) and "," in classes:
        names = [name.strip() for name in classes.split(",")]
    else:
        raise FileNotFoundError(f"The classes {path!r} are neither a file of names nor a list such as cat,dog.")
    if len(names) != n_classes or len(set(names)) != n_classes or "" in names:
        raise ValueError(
            f"--classes (classes=) must name each of the {n_classes:,} logit columns once, but it has "
            f"{len(set(names)):,} different names among {len(names):,}: {listing(names)}."
        )
    return names


def _dataset_names(names: list[str], n_classes: int) -> list[str] | None:
    """A Dataset that has every class numbers them as the model that was trained on its like does."""
    numbers = [_number(name) for name in names]
    if None not in numbers:
        if len(names) == n_classes and numbers != list(range(n_classes)):
            raise ValueError(
                f"The Dataset numbers the classes {listing(names)} as 0, 1, ..., so a class's name and its number "
                f"differ. To say which the model follows, {_NAME_THEM}."
            )
        return None
    return names if len(names) == len(set(names)) == n_classes else None


def _sorted_names(source: Source, n_classes: int) -> list[str] | None:
    """Exactly as many names as columns are taken in sorted order, as torchvision and scikit-learn number them."""
    if source.labels is None or source.labels.dtype.kind not in "USO":
        return None
    written = sorted({_text(label) for label in set(source.labels.tolist())})
    if all(_number(name) is not None for name in written):
        return None
    names = sorted({folded(name) for name in written})
    if len(names) != n_classes:
        raise ValueError(
            f"The data has {len(names):,} different labels ({listing(written, 50)}) for {n_classes:,} logit columns, "
            f"and the model has no class names. Correct the labels, or {_NAME_THEM}."
        )
    if len(written) > n_classes:
        return names
    if not source.from_files:
        return written
    if [folded(name) for name in written] != names:
        raise ValueError(
            f"The labels {listing(written)} sort in another order without their capitals and underscores, and the "
            f"model has no class names. To say which order it has, {_NAME_THEM}."
        )
    return names  # Folded, so that files which spell the labels differently give caches that agree.

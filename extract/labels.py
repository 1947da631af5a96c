"""Match the user's labels to the model's logit columns."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from extract.options import Options
from extract.recorded_classes import with_recorded_classes
from extract.sources.base import Source
from skprobe.files.labels import NAME_THEM, ClassIndex, given_classes, listed_labels, refuse_unlabelled, sorted_classes
from skprobe.files.numbers import whole_number
from skprobe.files.tables import folded
from skprobe.messages import listing, warn
from skprobe.network.answering import Answering
from skprobe.network.loading import LoadedModel


class LabelMap:
    """`class_names` names the columns, if anything does, and `columns` turns labels into column numbers."""

    def __init__(
        self, source: Source, model: LoadedModel, classes: Sequence[Any] | str | os.PathLike[str] | None, n_classes: int
    ) -> None:
        self.n_classes = max(n_classes, 2)  # One logit z stands for (0, z).
        model = with_recorded_classes(model, source, classes, self.n_classes)
        self._label_names = None if source.label_names is None else [_text(name) for name in source.label_names]
        is_prompted = isinstance(model.module, Answering)
        self._how_to_name = "give each class its word, with --answers CLASS=WORD,..." if is_prompted else NAME_THEM
        self.class_names: list[Any] | None
        self._assumed_order: str | None = None
        aliases: Sequence[Sequence[str]] = ()
        if classes is not None:
            self.class_names = given_classes(classes, self.n_classes)
        elif model.class_names is not None and len(model.class_names) != self.n_classes and model.source_digest:
            raise ValueError(
                f"The model has {len(model.class_names):,} class names for {self.n_classes:,} logit columns. "
                f"Correct its class_names, or {NAME_THEM}."
            )
        elif model.class_names is not None and len(model.class_names) == self.n_classes:
            self.class_names = list(model.class_names)
            aliases = model.class_aliases or ()
        elif self._label_names is not None:
            self.class_names = _dataset_names(self._label_names, self.n_classes)
            self._assumed_order = "in the data's own order"
        else:
            self.class_names = _sorted_names(source, self.n_classes)
            self._assumed_order = "in sorted order"
        self._index = ClassIndex([_text(name) for name in self.class_names or ()], self.n_classes, aliases)
        if source.may_ignore_label_names and self._names_are_foreign():
            warn(
                f"The data calls its classes {listing(self._label_names or ())}, and none of those is among "
                f"{listing(self.class_names or ())}. They are taken to be in the same order. If not, {NAME_THEM}."
            )
            self._label_names = list(map(_text, self.class_names or ()))

    @property
    def takes_numbers(self) -> bool:
        """Whether a whole number means that column. It does not where classes are called by other numbers."""
        return self._index.is_numbered

    @property
    def assumptions(self) -> list[str]:
        """A line for the user, if it is the data that names the columns."""
        if self.class_names is None or self._assumed_order is None:
            return []
        return [
            f"Classes: {listing(self.class_names)}, {self._assumed_order}, as the model names none. If training "
            f"numbered them otherwise, {NAME_THEM}."
        ]

    def find(self, names: Sequence[Any]) -> list[int]:
        """The column that each name, alias or number means, and -1 where it means none."""
        return [int(self._index.columns([_text(name)])[0]) for name in names]

    def describe_classes(self) -> str:
        if self.class_names is None:
            return f"The model has no class names, and its columns are 0 to {self.n_classes - 1}"
        return f"They are {listing(self.class_names)}"

    def columns(self, labels: np.ndarray) -> np.ndarray:
        if labels.dtype.kind in "OS":
            labels = np.array([_text(label) for label in labels.tolist()], str)
        if labels.dtype.kind == "f" and np.isnan(labels).any():
            raise ValueError("Some labels are NaN. Drop the rows that have no label, or give them theirs.")
        distinct, inverse = np.unique(labels, return_inverse=True)
        texts = [self._spelled(label) for label in distinct.tolist()]
        columns = self._index.columns(texts)
        if (columns < 0).any():
            refuse_unlabelled([text for text, column in zip(texts, columns, strict=True) if column < 0], "The data")
            unmatched = [text for text in self._label_names or texts if not self._index.candidates(text)]
            raise self._unmatched(unmatched or texts)
        return columns[inverse]

    def _names_are_foreign(self) -> bool:
        """Whether the data has a name for each class, and none is the model's, as with neg and NEGATIVE."""
        names = self._label_names or []
        return len(names) == self.n_classes and not any(map(self._index.candidates, names))

    def _spelled(self, label: Any) -> str:
        if isinstance(label, bool) and not self._index.is_name(str(label)):
            label = int(label)
        if self._label_names is None or isinstance(label, str):
            return _text(label)
        if label not in range(len(self._label_names)):
            refuse_unlabelled([_text(label)], "The Dataset")
            raise ValueError(
                f"The Dataset gives the label {label}, but its .classes has {len(self._label_names)} names."
            )
        return self._label_names[int(label)]

    def _unmatched(self, labels: list[str]) -> ValueError:
        classes = {folded(_text(name)) for name in self.class_names or ()}
        looks_like_nli = any(word in folded(label) for label in labels for word in ("entail", "contradict", "neutral"))
        if "entailment" in classes and not looks_like_nli:
            return ValueError(
                f"The labels {listing(labels)} are not this model's classes: it judges whether one text entails "
                f"another. {self.describe_classes()}. Zero-shot classification with an NLI model is not supported. "
                "Prompt a language model instead, with --prompt and --answers, or label pairs with those classes."
            )
        return ValueError(
            f"These labels match none of the {self.n_classes:,} classes: {listing(labels, 50)}. "
            f"{self.describe_classes()}. Correct the labels, or {self._how_to_name}."
        )


def named_classes(model: LoadedModel, options: Options) -> Sequence[Any] | str | os.PathLike[str] | None:
    """The names that the options give the columns, in place of the model's own."""
    if options.classes is None and options.like is not None:
        return options.like.classes(model.class_names)
    return options.classes


def count_classes(
    source: Source, model: LoadedModel, options: Options, labels: Iterable[np.ndarray | None]
) -> set[int]:
    """How many classes there may be, by their names or else by the batches of `labels`. Empty if nothing tells."""
    classes = named_classes(model, options)
    own = model.recorded_classes or model.class_names or source.label_names
    if names := own if classes is None else listed_labels(classes):
        return {len(names)}
    distinct = {_text(label) for batch in labels if batch is not None for label in set(batch.tolist())}
    numbers = [number for label in distinct if (number := whole_number(label)) is not None]
    return {len(distinct), max(numbers, default=-1) + 1} - {0}


def _text(label: Any) -> str:
    return (label.decode() if isinstance(label, bytes) else str(label)).strip()


def _dataset_names(names: list[str], n_classes: int) -> list[str] | None:
    """A Dataset that has every class numbers them as the model that was trained on its like does."""
    numbers = [whole_number(name) for name in names]
    if None not in numbers:
        if len(names) == n_classes and numbers != list(range(n_classes)):
            raise ValueError(
                f"The Dataset numbers the classes {listing(names)} as 0, 1, ..., so a class's name and its number "
                f"differ. To say which the model follows, {NAME_THEM}."
            )
        return None
    return names if len(names) == len(set(names)) == n_classes else None


def _sorted_names(source: Source, n_classes: int) -> list[str] | None:
    """The classes, if the labels are names."""
    if source.labels is None or source.labels.dtype.kind not in "USO":
        return None
    written = sorted({_text(label) for label in set(source.labels.tolist())})
    if all(whole_number(name) is not None for name in written):
        return None
    if not source.from_files and len(written) == len(set(map(folded, written))) == n_classes:
        return written
    # Folded, so that files which spell the labels differently give caches that agree.
    return [folded(name) for name in sorted_classes(written, n_classes, "The data")]

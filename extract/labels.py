"""Match the labels of the data to the model's logit columns.

`skprobe.labels.order` has the rules that name the columns. This module gathers the evidence for them from the options,
the model and the data.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from extract.options import Options
from extract.sources.base import Source
from skprobe.files.labels import LabelList, listed_labels, read_classes
from skprobe.labels.matching import (
    ClassIndex,
    how_to_name_classes,
    label_text,
    normalised,
    note_on_several_classes,
    refuse_unlabelled,
    whole_number,
)
from skprobe.labels.model_names import ModelNames, own_names
from skprobe.labels.order import ClassOrder, Evidence, Label, OrderSource, find_class_order
from skprobe.messages import advice, listing, option, warn
from skprobe.network.loading import LoadedModel
from skprobe.network.verbalizer import Verbalizer

_NLI_WORDS = ("entail", "contradict", "neutral")  # These mark the labels of natural language inference (NLI).


class LabelMap:
    """Turns the labels of one source into the numbers of a model's logit columns.

    `order` says which class each column stands for, and where that came from.
    """

    def __init__(self, source: Source, model: LoadedModel, options: Options, n_logits: int) -> None:
        self.n_classes = max(n_logits, 2)  # A single logit z stands for the two logits (0, z).
        self._is_prompted = isinstance(model.module, Verbalizer)
        evidence = _evidence(source, model, options, self.n_classes)
        self.order = _class_order(evidence)
        names = [label_text(name) for name in self.class_names or ()]
        self._index = ClassIndex(names, self.n_classes, self.order.aliases)
        self._dataset_names = evidence.dataset  # What the labels 0, 1, ... of a Dataset are called.
        if source.may_ignore_label_names and self._dataset_has_other_names():
            warn(
                f"The data calls its classes {listing(self._dataset_names or ())}, and none of those is among "
                f"{listing(self.class_names or ())}. They are taken to be in the same order. If they are not, "
                f"{how_to_name_classes()}."
            )
            self._dataset_names = names

    @property
    def class_names(self) -> list[Label] | None:
        """The name of each logit column, or None if nothing names them."""
        return self.order.names

    @property
    def accepts_column_numbers(self) -> bool:
        """Whether a whole number means that column. It does not if the classes are named by other numbers."""
        return self._index.accepts_column_numbers

    def columns(self, labels: np.ndarray) -> NDArray[np.intp]:
        """Return the logit column of each label. Refuse labels that match no class."""
        if labels.dtype.kind in "OS":
            labels = np.array([label_text(label) for label in labels.tolist()], str)
        if labels.dtype.kind == "f" and np.isnan(labels).any():
            raise ValueError("Some labels are NaN. Drop the rows that have no label, or label them.")
        distinct, inverse = np.unique(labels, return_inverse=True)
        texts = [self._text_of(label) for label in distinct.tolist()]
        columns = self._index.columns(texts)
        if (columns < 0).any():
            refuse_unlabelled([text for text, column in zip(texts, columns, strict=True) if column < 0], "The data")
            unmatched = [text for text in self._dataset_names or texts if not self._index.candidates(text)]
            raise self._unmatched_error(unmatched or texts)
        return columns[inverse]

    def find(self, names: Sequence[Label]) -> list[int]:
        """Return the column that each name, alias or number means, or -1 where it means none."""
        return [self._index.column(label_text(name)) for name in names]

    def describe_classes(self) -> str:
        """Return a sentence that lists the classes, for the errors about labels that match none."""
        if self.class_names is None:
            return f"The model has no class names, and its columns are 0 to {self.n_classes - 1}."
        return f"The classes are {listing(self.class_names)}."

    def _dataset_has_other_names(self) -> bool:
        """Tell whether the data names every class, but none as the model does, as with "neg" and "NEGATIVE"."""
        names = self._dataset_names or []
        return len(names) == self.n_classes and not any(self._index.candidates(name) for name in names)

    def _text_of(self, label: Label) -> str:
        """Return the text to look up for a label. The number that a Dataset gives stands for its name there."""
        if isinstance(label, bool) and not self._index.is_name(str(label)):
            label = int(label)
        if self._dataset_names is None or isinstance(label, str):
            return label_text(label)
        if label not in range(len(self._dataset_names)):
            refuse_unlabelled([label_text(label)], "The Dataset")
            raise ValueError(
                f"The Dataset gives the label {label}, but its .classes has {len(self._dataset_names)} names. "
                "Correct the label, or .classes."
            )
        return self._dataset_names[int(label)]

    def _unmatched_error(self, labels: list[str]) -> ValueError:
        is_nli_model = any(normalised(label_text(name)) == "entailment" for name in self.class_names or ())
        are_nli_labels = any(word in normalised(label) for label in labels for word in _NLI_WORDS)
        if is_nli_model and not are_nli_labels:
            return ValueError(
                f"The labels {listing(labels)} are not this model's classes: it judges whether one text entails "
                f"another. {self.describe_classes()} Zero-shot classification with an NLI model is not supported. "
                f"Prompt a language model instead, with {option('prompt')} and {option('answers')}, or label pairs "
                "of texts with those classes."
            )
        fix = how_to_name_classes()
        if self._is_prompted:
            answers = advice(shell="--answers CLASS=WORD,...", python="answers={class: word, ...}")
            fix = f"give each class its word, with {answers}"
        several = note_on_several_classes(labels, map(label_text, self.class_names or range(self.n_classes)))
        return ValueError(
            f"These labels match none of the {self.n_classes:,} classes: {listing(labels, 50)}.{several} "
            f"{self.describe_classes()} Correct the labels, or {fix}."
        )


def possible_class_counts(
    source: Source, model: LoadedModel, options: Options, label_batches: Iterable[np.ndarray | None]
) -> set[int]:
    """Return the numbers of classes that the model may have, before it is known which of its outputs is the logits.

    A list of names decides if there is one. Only otherwise is `label_batches` read. The set is empty if nothing tells.
    """
    given = _classes_of_like(model, options) if options.classes is None else options.classes
    own = model.recorded_classes or model.class_names or source.label_names
    names = own if given is None else listed_labels(given)
    if names:
        return {len(names)}
    distinct: set[str] = set()
    for batch in label_batches:
        if batch is not None:
            distinct.update(_distinct_texts(batch))
    numbers = [whole_number(label) for label in distinct]
    largest = max((number for number in numbers if number is not None), default=-1)
    return {len(distinct), largest + 1} - {0}


def _evidence(source: Source, model: LoadedModel, options: Options, n_classes: int) -> Evidence:
    """Return everything that the options, the model and the data say about the classes."""

    def read(classes: LabelList | None) -> list[Label] | None:
        return None if classes is None else read_classes(classes, n_classes)

    of_model = None
    if model.class_names is not None:
        of_model = ModelNames(model.class_names, model.class_aliases or ())
    is_from_factory = bool(model.source_digest)
    recorded_names, recorded_aliases = own_names(model.recorded_classes or [])
    labels = _named_labels(source)
    return Evidence(
        n_classes,
        option=read(options.classes),
        earlier_rows=read(_classes_of_like(model, options)),
        factory=of_model if is_from_factory else None,
        checkpoint=None if recorded_names is None else ModelNames(recorded_names, recorded_aliases or ()),
        names_in_data=() if recorded_names is None else _names_in_data(source),
        model_config=None if is_from_factory else of_model,
        dataset=None if source.label_names is None else [label_text(name) for name in source.label_names],
        labels=labels,
        labels_are_exact=not source.labels_from_files and _has_one_spelling_each(labels or [], n_classes),
    )


def _class_order(evidence: Evidence) -> ClassOrder:
    """Return the order of the classes.

    Names that come from loosely spelled labels are normalised, so that two files that spell the labels differently
    give caches that agree.
    """
    order = find_class_order(evidence)
    if order.source is OrderSource.SORTED_LABELS and not evidence.labels_are_exact:
        return replace(order, names=[normalised(name) for name in order.names or ()])
    return order


def _classes_of_like(model: LoadedModel, options: Options) -> list[Label] | None:
    """Return the names that `like` gives the columns in place of the model's own, unless `classes` overrides it."""
    if options.earlier is None or options.classes is not None:
        return None
    return options.earlier.classes(model.class_names)


def _names_in_data(source: Source) -> list[str]:
    """Return a Dataset's list of classes, or else the source's distinct labels if they are texts."""
    if source.label_names is not None:
        return [label_text(name) for name in source.label_names]
    if source.labels is not None and source.labels.dtype.kind in "USO":
        return list(_distinct_texts(source.labels))
    return []


def _named_labels(source: Source) -> list[str] | None:
    """Return the distinct labels of a source, or None if they are numbers or are not known before the run."""
    if source.labels is None or source.labels.dtype.kind not in "USO":
        return None
    labels = sorted(_distinct_texts(source.labels))
    if all(whole_number(label) is not None for label in labels):
        return None
    return labels


def _has_one_spelling_each(labels: list[str], n_classes: int) -> bool:
    """Tell whether there is one label for each class, even if letter case and underscores are ignored."""
    return len(labels) == len({normalised(label) for label in labels}) == n_classes


def _distinct_texts(labels: np.ndarray) -> set[str]:
    return {label_text(label) for label in set(labels.tolist())}

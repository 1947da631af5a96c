"""Match the labels of the data to the model's logit columns.

`skprobe.labels.order` has the rules that name the columns. This module gathers the evidence for them from the options,
the model and the data.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from extract.options import Options
from extract.sources.base import Batch, Source
from extract.sources.pixels.labels import listed_numbers
from skprobe.files.labels import LabelList, listed_labels, read_classes
from skprobe.labels.label_sets import is_list
from skprobe.labels.matching import (
    ClassIndex,
    how_to_mark_unknown,
    how_to_name_classes,
    label_text,
    normalised,
    note_on_several_classes,
    refuse_unlabelled,
    whole_number,
)
from skprobe.labels.model_names import ModelNames, own_names
from skprobe.labels.order import ClassOrder, Evidence, Label, OrderSource, find_class_order
from skprobe.labels.unknown import NO_CLASS, has_label, is_same_label, unknown_is_class_error
from skprobe.messages import advice, listing, option, warn
from skprobe.network.loading import LoadedModel
from skprobe.network.verbalizer import Verbalizer

_NLI_WORDS = ("entail", "contradict", "neutral")  # These mark the labels of natural language inference (NLI).


class LabelMap:
    """Turns the labels of one source into the numbers of a model's logit columns.

    `order` says which class each column stands for, and where that came from. `unknown` is the label of the rows
    that are of none of the classes. `has_next_step` is for an Extractor, whose labels a later step matches again.
    """

    form: str | None = None  # How the labels are written, for a task that has several ways.

    def __init__(
        self, source: Source, model: LoadedModel, options: Options, n_logits: int, *, has_next_step: bool = False
    ) -> None:
        self.n_classes = max(n_logits, 2)  # A single logit z stands for the two logits (0, z).
        self._is_prompted = isinstance(model.module, Verbalizer)
        self._is_of_responses = model.task == "responses"
        self.unknown = unknown_label(options)
        self._unknown_spellings = _unknown_spellings(source, options)
        evidence = _evidence(source, model, options, self.n_classes)
        self._mask_numbers = listed_numbers(options) if model.task == "pixels" else []
        own_order = _named_by_model(evidence) if self._mask_numbers else None
        if own_order is not None:
            self.order = own_order
        elif has_next_step and self.unknown is None and options.keep_classes is None and _has_one_spare_label(evidence):
            self.order = _order_without_sorting(evidence)
        else:
            self.order = _class_order(evidence)
        names = [label_text(name) for name in self.class_names or ()]
        if own_order is None:
            self._index = ClassIndex(names, self.n_classes, self.order.aliases)
        else:  # Masks are matched by their numbers, and the columns keep the model's names.
            other_names = own_order.aliases or [()] * self.n_classes
            aliases = [[name, *others] for name, others in zip(names, other_names, strict=True)]
            self._index = ClassIndex(list(map(str, self._mask_numbers)), self.n_classes, aliases)
        # What the labels 0, 1, ... of a Dataset are called, apart from that of the rows of no class.
        self._dataset_names = _dataset_names(source, options)
        if self.unknown is not None and self._index.candidates(label_text(self._unknown_spellings[0])):
            raise unknown_is_class_error(self.unknown)
        if source.may_ignore_label_names and self._dataset_has_other_names():
            warn(
                f"The data calls its classes {listing(evidence.dataset or ())}, and none of those is among "
                f"{listing(self.class_names or ())}. They are taken to be in the same order. If they are not, "
                f"{how_to_name_classes()}."
            )
            self._dataset_names = dict(zip(self._dataset_names or (), names, strict=False))

    @property
    def class_names(self) -> list[Label] | None:
        """The name of each logit column, or None if nothing names them."""
        return self.order.names

    @property
    def accepts_column_numbers(self) -> bool:
        """Whether a whole number means that column. It does not if the classes are named by other numbers."""
        return self._index.accepts_column_numbers

    def columns(self, labels: np.ndarray) -> NDArray[np.intp]:
        """Return the logit column of each label, or -1 for a row of no class. Refuse labels that match no class."""
        is_known = ~self.unknown_rows(labels)
        columns = np.full(len(labels), NO_CLASS, np.intp)
        columns[is_known] = self._known_columns(labels[is_known])
        return columns

    def unknown_rows(self, labels: np.ndarray) -> NDArray[np.bool_]:
        """Return which of the labels mark a row of no class."""
        return _has_any_label(labels, self._unknown_spellings)

    def count_unknown(self, source: Source) -> int | None:
        """Return the number of rows of no class. It is None without `unknown`, or if only the run will show it."""
        if self.unknown is None or source.labels is None:
            return None
        return int(np.count_nonzero(self.unknown_rows(source.labels)))

    def unknown_to_record(self, source: Source, example: Batch) -> Label | None:
        """Return `unknown`, unless no row can have that label. A cache without such rows opens in older releases."""
        is_labelled = source.labels is not None or example.labels is not None
        return self.unknown if is_labelled and self.count_unknown(source) != 0 else None

    def unmatched(self, labels: Sequence[str]) -> list[str]:
        """Return the labels that mean no column."""
        return [label for label in labels if not self._index.candidates(label_text(label))]

    def _known_columns(self, labels: np.ndarray) -> NDArray[np.intp]:
        if labels.dtype.kind in "OS":
            labels = np.array([label_text(label) for label in labels.tolist()], str)
        if labels.dtype.kind == "f" and np.isnan(labels).any():
            raise ValueError("Some labels are NaN. Drop the rows that have no label, or label them.")
        distinct, inverse = np.unique(labels, return_inverse=True)
        texts = [self._text_of(label) for label in distinct.tolist()]
        columns = self._index.columns(texts)
        if (columns < 0).any():
            refuse_unlabelled([text for text, column in zip(texts, columns, strict=True) if column < 0], "The data")
            unmatched = self.unmatched(list(self._dataset_names.values()) if self._dataset_names else texts)
            raise self._unmatched_error(unmatched or texts)
        return columns[inverse]

    def find(self, names: Sequence[Label]) -> list[int]:
        """Return the column that each name, alias or number means, or -1 where it means none."""
        return [self._index.column(label_text(name)) for name in names]

    def describe_classes(self) -> str:
        """Return a sentence that lists the classes, for the errors about labels that match none."""
        if self.class_names is None:
            return f"The model has no class names, and its columns are 0 to {self.n_classes - 1}."
        if self._mask_numbers and self.order.source is not OrderSource.OPTION:
            return f"The classes are {listing(self.class_names)}, with the numbers {listing(self._mask_numbers)}."
        return f"The classes are {listing(self.class_names)}."

    def _dataset_has_other_names(self) -> bool:
        """Tell whether the data names every class, but none as the model does, as with "neg" and "NEGATIVE"."""
        names = list((self._dataset_names or {}).values())
        return len(names) == self.n_classes and not any(self._index.candidates(name) for name in names)

    def _text_of(self, label: Label) -> str:
        """Return the text to look up for a label. The number that a Dataset gives stands for its name there."""
        if isinstance(label, bool) and not self._index.is_name(str(label)):
            label = int(label)
        if self._dataset_names is None or isinstance(label, str):
            return label_text(label)
        if label not in self._dataset_names:
            refuse_unlabelled([label_text(label)], "The Dataset")
            raise ValueError(
                f"The Dataset gives the label {label}, but its .classes has {len(self._dataset_names)} names. "
                f"Correct the label, or .classes. {how_to_mark_unknown()}"
            )
        return self._dataset_names[int(label)]

    def _unmatched_error(self, labels: list[str]) -> ValueError:
        if self._is_of_responses:
            return ValueError(
                f"The labels {listing(labels)} do not say whether a response is right. Write 1 or 0, true or false, "
                f"or yes or no. If they are the right answers, name their column with {option('reference_column')}."
            )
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
            f"{self.describe_classes()} Correct the labels, or {fix}. {how_to_mark_unknown()}"
        )


def possible_class_counts(
    source: Source, model: LoadedModel, options: Options, label_batches: Iterable[np.ndarray | None]
) -> set[int]:
    """Return the numbers of classes that the model may have, before it is known which of its outputs is the logits.

    A list of names decides if there is one. Only otherwise is `label_batches` read. The set is empty if nothing tells.
    """
    given = _classes_of_like(model, options) if options.classes is None else options.classes
    own = model.recorded_classes or model.class_names or list((_dataset_names(source, options) or {}).values())
    names = own if given is None else listed_labels(given)
    if names:
        return {len(names)}
    distinct: set[str] = set()
    for batch in label_batches:
        if batch is None:
            continue
        lengths = {len(row) for row in batch.tolist() if is_list(row)}
        if lengths:  # Rows of many labels show the number only if each has a value for every label.
            return lengths if len(lengths) == 1 else set()
        distinct.update(_distinct_texts(_without_unknown(batch, source, options)))
    numbers = [whole_number(label) for label in distinct]
    largest = max((number for number in numbers if number is not None), default=-1)
    return {len(distinct), largest + 1} - {0}


def evidence_of_model(model: LoadedModel, options: Options, n_classes: int) -> Evidence:
    """Return what the options and the model say about the classes."""

    def read(classes: LabelList | None) -> list[Label] | None:
        return None if classes is None else read_classes(classes, n_classes)

    of_model = None
    if model.class_names is not None:
        of_model = ModelNames(model.class_names, model.class_aliases or ())
    is_from_factory = bool(model.source_digest)
    recorded_names, recorded_aliases = own_names(model.recorded_classes or [])
    return Evidence(
        n_classes,
        option=read(options.classes),
        earlier_rows=read(_classes_of_like(model, options)),
        factory=of_model if is_from_factory else None,
        checkpoint=None if recorded_names is None else ModelNames(recorded_names, recorded_aliases or ()),
        model_config=None if is_from_factory else of_model,
    )


def _evidence(source: Source, model: LoadedModel, options: Options, n_classes: int) -> Evidence:
    """Return everything that the options, the model and the data say about the classes."""
    of_model = evidence_of_model(model, options, n_classes)
    known_labels = None if source.labels is None else _without_unknown(source.labels, source, options)
    labels = _named_labels(known_labels)
    dataset_names = _dataset_names(source, options)
    dataset = None if dataset_names is None else list(dataset_names.values())
    return replace(
        of_model,
        names_in_data=() if of_model.checkpoint is None else _names_in_data(dataset, known_labels),
        dataset=dataset,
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


def _named_by_model(evidence: Evidence) -> ClassOrder | None:
    """Return the classes as the model or its checkpoint names them, or None if those have no names or only numbers."""
    order = find_class_order(replace(evidence, option=None, dataset=None, labels=None))
    if order.names is None or any(whole_number(label_text(name)) is not None for name in order.names):
        return None
    return order


def _has_one_spare_label(evidence: Evidence) -> bool:
    """Tell whether the labels are names, and are one more than the classes. That one may mark the rows of no class."""
    labels = evidence.labels or []
    are_names = all(whole_number(label) is None for label in labels)
    return are_names and _has_one_spelling_each(labels, evidence.n_classes + 1)


def _order_without_sorting(evidence: Evidence) -> ClassOrder:
    """Return the order of the classes. If only sorting can give it, the names are left for the next step to sort."""
    order = find_class_order(replace(evidence, labels=None))
    return ClassOrder(None, OrderSource.SORTED_LABELS) if order.names is None else order


def _classes_of_like(model: LoadedModel, options: Options) -> list[Label] | None:
    """Return the names that `like` gives the columns in place of the model's own, unless `classes` overrides it."""
    if options.earlier is None or options.classes is not None:
        return None
    return options.earlier.classes(model.class_names)


def unknown_label(options: Options) -> Label | None:
    """Return the label of the rows of no class: that of the option, or else that of `like`."""
    if options.unknown is None and options.earlier is not None:
        return options.earlier.unknown
    return options.unknown


def _unknown_spellings(source: Source, options: Options) -> list[Label]:
    """Return the labels that mark a row of no class. If a Dataset lists that label, they are its name and number."""
    unknown = unknown_label(options)
    if unknown is None:
        return []
    for number, name in enumerate(() if source.label_names is None else source.label_names):
        if is_same_label(unknown, name) or is_same_label(unknown, number):
            return [name, number]
    return [unknown]


def _has_any_label(labels: np.ndarray, wanted: list[Label]) -> NDArray[np.bool_]:
    is_wanted = np.zeros(len(labels), bool)
    for label in wanted:
        is_wanted |= has_label(labels, label)
    return is_wanted


def _without_unknown(labels: np.ndarray, source: Source, options: Options) -> np.ndarray:
    return labels[~_has_any_label(labels, _unknown_spellings(source, options))]


def _dataset_names(source: Source, options: Options) -> dict[int, str] | None:
    """Return the name of each of a Dataset's numbers, apart from that of the rows of no class."""
    if source.label_names is None:
        return None
    unknown = _unknown_spellings(source, options)
    return {
        number: label_text(name)
        for number, name in enumerate(source.label_names)
        if not any(is_same_label(number, label) for label in unknown)
    }


def _names_in_data(dataset: list[str] | None, labels: np.ndarray | None) -> list[str]:
    """Return a Dataset's list of classes, or else the distinct labels if they are texts."""
    if dataset is not None:
        return dataset
    if labels is not None and labels.dtype.kind in "USO":
        return list(_distinct_texts(labels))
    return []


def _named_labels(labels: np.ndarray | None) -> list[str] | None:
    """Return the distinct labels, or None if they are numbers or are not known before the run."""
    if labels is None or labels.dtype.kind not in "USO":
        return None
    distinct = sorted(_distinct_texts(labels))
    if all(whole_number(label) is not None for label in distinct):
        return None
    return distinct


def _has_one_spelling_each(labels: list[str], n_classes: int) -> bool:
    """Tell whether there is one label for each class, even if letter case and underscores are ignored."""
    return len(labels) == len({normalised(label) for label in labels}) == n_classes


def _distinct_texts(labels: np.ndarray) -> set[str]:
    return {label_text(label) for label in set(labels.tolist())}

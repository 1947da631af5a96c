"""Name the logit columns of an Extractor, so that the next step of a Pipeline can match the labels to them.

A transformer cannot change `y`. So where extraction to a cache rewrites the labels as column numbers, an Extractor
spells each class as `y` does.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from extract.kept import KeptClasses
from extract.label_sets import KeptLabels, LabelSetMap
from extract.labels import LabelMap
from extract.options import Options
from extract.reading import reading_of
from extract.sources.arrays import refuse_label_sets
from extract.sources.base import Source
from skprobe.labels.order import Label, OrderSource
from skprobe.labels.unknown import NO_CLASS, warn_of_no_unknown_rows
from skprobe.messages import listing
from skprobe.network.loading import LoadedModel
from skprobe.provenance import JSON, KeptClassesRecord
from skprobe.schema import Schema


@dataclass(frozen=True)
class Naming:
    """The logit columns that a fitted Extractor keeps, and their names. joblib files hold the fields."""

    class_names: list[Label] | None
    record: dict[str, KeptClassesRecord]  # It has the entry "keep_classes" if only some columns are kept.
    reading: JSON | None = field(default=None, compare=False)  # What the fit read. Version 0.2 did not record it.
    unknown: Label | None = None  # The label of the rows of no class.

    @property
    def columns(self) -> list[int] | slice:
        """An index that selects the kept columns from all of the network's."""
        kept = self.record.get("keep_classes")
        return slice(None) if kept is None else kept["columns"]

    def applied_to(self, whole: Schema) -> Schema:
        """Return the schema of the kept columns, from the schema of all the network's columns."""
        kept = self.record.get("keep_classes")
        n_logits = whole.n_logits if kept is None else len(kept["columns"])
        provenance = replace(whole.provenance, kept_classes=kept, reading=self.reading, unknown=self.unknown)
        return Schema(whole.block_sizes, n_logits, self.class_names, provenance)


def name_columns(source: Source, model: LoadedModel, options: Options, whole: Schema) -> Naming:
    """Choose and name the columns as extraction would, but spell each class as the source's labels do."""
    if whole.task == "multilabel":
        return _name_label_columns(source, model, options, whole)
    refuse_label_sets(source.labels)
    label_map = LabelMap(source, model, options, whole.n_logits or 0, has_next_step=True)
    labels = None if source.labels is None else _labels_to_match(source.labels, label_map)
    kept = KeptClasses(label_map, options.keep_classes, [labels])
    record = kept.record()
    kept_record = {} if record is None else {"keep_classes": record}
    reading = reading_of(source, model, label_map)
    naming = Naming(kept.class_names, kept_record, reading.to_json(), label_map.unknown)
    if options.earlier is not None:
        options.earlier.check(naming.applied_to(whole))
    if labels is None:
        return naming
    if options.unknown is not None and reading.n_unknown == 0:
        warn_of_no_unknown_rows(options.unknown)
    if _are_texts(labels):
        return replace(naming, class_names=_spelled_as_labels(kept, np.unique(labels)))
    if labels.dtype.kind in "biuf":
        _check_numeric_labels(kept, np.unique(labels), has_unknown=label_map.unknown is not None)
    return naming


def _name_label_columns(source: Source, model: LoadedModel, options: Options, whole: Schema) -> Naming:
    """Choose and name the columns of many labels. The next step reads `y` by the same rules, in any spelling."""
    label_map = LabelSetMap(source, model, options, whole.n_logits or 0, source.labels, lambda: [source.labels])
    kept = KeptLabels(label_map, options.keep_classes, [source.labels])
    record = kept.record()
    reading = reading_of(source, model, label_map)
    kept_record = {} if record is None else {"keep_classes": record}
    naming = Naming(kept.class_names, kept_record, reading.to_json(), label_map.unknown)
    if options.earlier is not None:
        options.earlier.check(naming.applied_to(whole))
    return naming


def _labels_to_match(labels: np.ndarray, label_map: LabelMap) -> np.ndarray | None:
    """Return the labels of the rows that have a class, or None if only the next step can tell which those are.

    Without `unknown`, a single label that is no class is left to the next step. That may be a policy which has it as
    its own `unknown`, and any other step refuses it.
    """
    if label_map.class_names is None and label_map.order.source is OrderSource.SORTED_LABELS:
        return None
    if not _are_texts(labels):
        return labels
    if label_map.unknown is not None:
        return labels[~label_map.unknown_rows(labels)]
    distinct = np.unique(labels).tolist()
    unmatched = label_map.unmatched(distinct)
    if len(unmatched) == 1 and len(distinct) > 2:
        return labels[labels != unmatched[0]]
    return labels


def _are_texts(labels: np.ndarray) -> bool:
    return all(isinstance(label, str) for label in labels.tolist())


def _spelled_as_labels(kept: KeptClasses, labels: np.ndarray) -> list[str]:
    """Return the names of the kept classes, with the spelling of the distinct `labels` for those that have rows."""
    spellings: dict[int, str] = {}
    for label, index in zip(labels.tolist(), kept.stored_labels(labels).tolist(), strict=True):
        if index in spellings:
            raise ValueError(f"y spells one class both as {spellings[index]!r} and as {label!r}. Write them alike.")
        spellings[index] = label
    names = kept.class_names or range(kept.n_classes)
    return [spellings.get(index, str(name)) for index, name in enumerate(names)]


def _check_numeric_labels(kept: KeptClasses, labels: np.ndarray, has_unknown: bool) -> None:
    """Refuse numbers that mean some classes to the network, and that a calibrator would read as other columns."""
    lowest = NO_CLASS if has_unknown else 0
    if not np.isin(labels, np.arange(lowest, kept.n_classes)).all():
        return  # The calibrator matches these by name, or refuses them.
    try:
        indices = kept.stored_labels(labels)
    except ValueError:
        return  # They are not classes of the network, so they can only be the numbers of the kept columns.
    if not np.array_equal(indices, labels):
        raise ValueError(
            f"The labels {listing(labels)} stand for the columns {listing(indices)}, but the next step would read "
            "them as column numbers. Pass y as the classes' names, in strings."
        )

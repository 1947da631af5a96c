"""The logit columns that an Extractor gives, named so that the next step of a Pipeline finds the labels."""

import dataclasses
from typing import Any

import numpy as np

from extract.kept import KeptClasses, columns_to_keep
from extract.labels import LabelMap, named_classes
from extract.options import Options
from extract.sources.base import Source
from skprobe.messages import listing
from skprobe.network.loading import LoadedModel
from skprobe.provenance import KeptClassesRecord
from skprobe.schema import Schema


@dataclasses.dataclass(frozen=True)
class Naming:
    class_names: list[Any] | None
    record: dict[str, KeptClassesRecord]  # It has the entry "keep_classes" if only some columns are kept.

    @property
    def columns(self) -> list[int] | slice:
        return self.record["keep_classes"]["columns"] if self.record else slice(None)

    def applied_to(self, whole: Schema) -> Schema:
        n_logits = len(self.record["keep_classes"]["columns"]) if self.record else whole.n_logits
        provenance = dataclasses.replace(whole.provenance, kept_classes=self.record.get("keep_classes"))
        return Schema(whole.block_sizes, n_logits, self.class_names, provenance)


def name_columns(source: Source, model: LoadedModel, options: Options, whole: Schema) -> Naming:
    """As extraction would, but with each class spelled as the source's labels spell it."""
    labels = LabelMap(source, model, named_classes(model, options), whole.n_logits or 0)
    kept = KeptClasses(columns_to_keep(options.keep_classes, [source.labels], labels), labels)
    record = kept.record()
    naming = Naming(kept.class_names, {} if record is None else {"keep_classes": record})
    if options.like is not None:
        options.like.check(naming.applied_to(whole))
    if source.labels is None:
        return naming
    if all(isinstance(label, str) for label in source.labels.tolist()):
        return dataclasses.replace(naming, class_names=_respelled(kept, np.unique(source.labels)))
    if source.labels.dtype.kind in "biuf":
        _check_numbers(kept, np.unique(source.labels))
    return naming


def _respelled(kept: KeptClasses, labels: np.ndarray) -> list[str]:
    spellings: dict[int, str] = {}
    for label, place in zip(labels.tolist(), kept.places(labels).tolist(), strict=True):
        if spellings.setdefault(place, label) != label:
            raise ValueError(f"y spells one class both as {spellings[place]!r} and as {label!r}. Write them alike.")
    names = kept.class_names or range(kept.n_classes)
    return [spellings.get(place, str(name)) for place, name in enumerate(names)]


def _check_numbers(kept: KeptClasses, labels: np.ndarray) -> None:
    """A calibrator reads numbers as columns, and a transformer cannot change y. Those out of range it refuses."""
    if not np.isin(labels, np.arange(kept.n_classes)).all():
        return
    try:
        places = kept.places(labels)
    except ValueError:  # They are no classes of the network, so they can only count the columns.
        return
    if not np.array_equal(places, labels):
        raise ValueError(
            f"The labels {listing(labels)} stand for the columns {listing(places)}, but the next step would read "
            "them as column numbers. Pass y as the classes' names, in strings."
        )

"""Name the logit columns as the checkpoint does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from extract.sources.base import Source
from skprobe.files.labels import ClassIndex, given_classes
from skprobe.files.numbers import whole_number
from skprobe.files.tables import folded
from skprobe.messages import listing, warn
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.names import own_names


def with_recorded_classes(model: LoadedModel, source: Source, classes: Any, n_classes: int) -> LoadedModel:
    """`classes` and a factory's own names win, and the user is told if they differ."""
    names, aliases = own_names(model.recorded_classes or [])
    if names is None:
        return model
    recorded = f"The checkpoint records the classes {listing(names)}"
    own = model.class_names if model.source_digest else None
    given = own if classes is None else given_classes(classes, n_classes)
    if len(names) != n_classes:
        warn(f"{recorded}, but the model has {n_classes:,}. They are not used.")
    elif given is not None:
        if _differ(given, names):
            warn(f"{recorded}. Those that you gave are used: {listing(given)}.")
    elif _are_foreign(source, ClassIndex(names, n_classes, aliases or ())):
        warn(f"{recorded}, and no label is among them. They are not used: check the order, or give --classes.")
    else:
        return replace(model, class_names=names, class_aliases=aliases)
    return model


def _differ(given: Sequence[Any], names: list[str]) -> bool:
    """--like has no names for the columns that were not kept."""
    pairs = zip(map(str, given), names, strict=False)
    return any(folded(ours) != folded(theirs) and not ours.startswith("(column ") for ours, theirs in pairs)


def _are_foreign(source: Source, index: ClassIndex) -> bool:
    """Whether the data calls its classes by names, and by none of these."""
    labels = source.label_names
    if labels is None and source.labels is not None and source.labels.dtype.kind in "UO":
        labels = list(set(source.labels.tolist()))
    texts = [str(label).strip() for label in labels or ()]
    return any(whole_number(text) is None for text in texts) and not any(map(index.candidates, texts))

"""Decide which class each logit column stands for.

An estimator, a score file and an extraction each fill in the `Evidence` that they have. `find_class_order` tries the
rules in `_RULES` on it, from the most trustworthy to the least, and the first rule that applies decides.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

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
from skprobe.labels.model_names import ModelNames
from skprobe.messages import listing, option, warn

# A class may be named by a text, a number or any other value that scikit-learn accepts in y.
Label = Any


class OrderSource(Enum):
    """Where the order of the classes came from. Each value completes the sentence "The order comes from ..."."""

    OPTION = "the classes that you gave"
    ANSWERS = "the answers that you gave"
    TASK = "the task"
    EARLIER_ROWS = "the rows that were extracted or fitted earlier"
    FACTORY = "the class_names of your model"
    CHECKPOINT = "the checkpoint"
    MODEL_CONFIG = "the model's configuration"
    COLUMN_NAMES = "the names of the score columns"
    DATASET = "the data's own list of classes"
    SORTED_LABELS = "sorting the labels"
    COLUMN_NUMBERS = "the numbers of the columns, since nothing names them"


@dataclass(frozen=True)
class ClassOrder:
    """The class of each logit column, and where that order came from."""

    names: list[Label] | None  # None if the classes are known only by the numbers of their columns.
    source: OrderSource
    aliases: Sequence[Sequence[str]] = ()  # For each column, the other names that a label may use.


@dataclass(frozen=True)
class Evidence:
    """Everything that may name the columns. Each list of names is in the columns' order, or None if it is unknown."""

    n_classes: int
    option: list[Label] | None = None  # The option `classes`, which has passed `check_class_names`.
    earlier_rows: list[Label] | None = None  # The classes of `like`, of the hold-out set, or of the activations X.
    factory: ModelNames | None = None  # The `class_names` of a model that the user's own code built.
    checkpoint: ModelNames | None = None
    names_in_data: Sequence[str] = ()  # What the data calls its classes, in any order. They test the checkpoint.
    model_config: ModelNames | None = None
    column_names: list[str] | None = None  # What the header of a score file or a DataFrame calls the classes.
    dataset: list[str] | None = None  # What a Dataset calls its labels 0, 1, ...
    labels: list[Label] | None = None  # The distinct labels, unless they are numbers of columns.
    labels_are_exact: bool = False  # If this is false, "Cat" and "cat" are one class.
    owner: str = "The data"  # What messages call the holder of the labels.
    option_name: str = "classes"  # What messages call the option that names the classes.


def _from_option(evidence: Evidence) -> ClassOrder | None:
    """Use the classes that the user gave."""
    if evidence.option is None:
        return None
    return ClassOrder(evidence.option, OrderSource.OPTION)


def _from_earlier_rows(evidence: Evidence) -> ClassOrder | None:
    """Use class names that are already recorded: in the activations X, in the hold-out set, or in `like`."""
    if evidence.earlier_rows is None:
        return None
    return ClassOrder(evidence.earlier_rows, OrderSource.EARLIER_ROWS)


def _from_factory(evidence: Evidence) -> ClassOrder | None:
    """Use the names that the user's own code gives. A wrong number of them is the user's mistake, and is refused."""
    factory = evidence.factory
    if factory is None:
        return None
    if len(factory.names) != evidence.n_classes:
        raise ValueError(
            f"The model has {len(factory.names):,} class names for {evidence.n_classes:,} logit columns. "
            f"Correct its class_names, or {how_to_name_classes()}."
        )
    return ClassOrder(list(factory.names), OrderSource.FACTORY, factory.aliases)


def _from_checkpoint(evidence: Evidence) -> ClassOrder | None:
    """Use the checkpoint's names, unless the data has names for its classes and uses none of the checkpoint's."""
    checkpoint = evidence.checkpoint
    if checkpoint is None or len(checkpoint.names) != evidence.n_classes:
        return None
    if any(whole_number(name) is None for name in evidence.names_in_data):
        index = ClassIndex(checkpoint.names, evidence.n_classes, checkpoint.aliases)
        if not any(index.candidates(name) for name in evidence.names_in_data):
            return None
    return ClassOrder(list(checkpoint.names), OrderSource.CHECKPOINT, checkpoint.aliases)


def _from_model_config(evidence: Evidence) -> ClassOrder | None:
    """Use the names that a library's model brings, unless its head has been replaced by one of another size."""
    config = evidence.model_config
    if config is None or len(config.names) != evidence.n_classes:
        return None
    return ClassOrder(list(config.names), OrderSource.MODEL_CONFIG, config.aliases)


def _from_column_names(evidence: Evidence) -> ClassOrder | None:
    """Use the names in the header of a score file or a DataFrame."""
    if evidence.column_names is None:
        return None
    return ClassOrder(evidence.column_names, OrderSource.COLUMN_NAMES)


def _from_dataset(evidence: Evidence) -> ClassOrder | None:
    """Use a Dataset's list of classes if it is complete, assuming that training numbered them in the same way."""
    names = evidence.dataset
    if names is None:
        return None
    numbers = [whole_number(name) for name in names]
    are_numbers = None not in numbers
    is_complete = len(names) == evidence.n_classes
    if are_numbers and is_complete and numbers != list(range(evidence.n_classes)):
        raise ValueError(
            f"The Dataset numbers the classes {listing(names)} as 0, 1, ..., so a class's name and its number "
            f"differ. To say which of them the model follows, {how_to_name_classes()}."
        )
    if are_numbers or not is_complete or len(set(names)) < len(names):
        return ClassOrder(None, OrderSource.COLUMN_NUMBERS)
    return ClassOrder(names, OrderSource.DATASET)


def _from_sorted_labels(evidence: Evidence) -> ClassOrder | None:
    """Use the labels in sorted order, as scikit-learn does. There must be one distinct label for each column."""
    labels = evidence.labels
    if labels is None:
        return None
    if evidence.labels_are_exact:
        names = sorted(labels)
    else:
        refuse_unlabelled(labels, evidence.owner)
        names = _sorted_ignoring_spelling(labels)
    texts = [label_text(name) for name in names]
    several = note_on_several_classes(texts, texts)
    fix = how_to_name_classes(evidence.option_name)
    if len(names) != evidence.n_classes:
        of_no_class = f" {how_to_mark_unknown()}" if len(names) > evidence.n_classes else ""
        raise ValueError(
            f"{evidence.owner} has {len(names):,} distinct labels ({listing(names, 50)}) for {evidence.n_classes:,} "
            f"logit columns, and nothing else names the classes.{several} Correct the labels, or {fix}.{of_no_class}"
        )
    if len(labels) == evidence.n_classes and names != sorted(names):
        raise ValueError(
            f"{evidence.owner} has the labels {listing(names)}, which sort in another order with their capitals and "
            f"underscores than without. To say which order the columns have, {fix}."
        )
    if several:
        warn(f"The sorted labels name the columns.{several} If it is one class, {fix}.")
    return ClassOrder(names, OrderSource.SORTED_LABELS)


_RULES: list[Callable[[Evidence], ClassOrder | None]] = [
    _from_option,
    _from_earlier_rows,
    _from_factory,
    _from_checkpoint,
    _from_model_config,
    _from_column_names,
    _from_dataset,
    _from_sorted_labels,
]


def find_class_order(evidence: Evidence) -> ClassOrder:
    """Return the order of the classes by the first rule that applies. If none does, the columns have no names."""
    _warn_if_checkpoint_is_unused(evidence)
    _warn_if_outputs_are_renamed(evidence)
    for rule in _RULES:
        order = rule(evidence)
        if order is not None:
            return order
    return ClassOrder(None, OrderSource.COLUMN_NUMBERS)


def check_class_names(names: Sequence[Label], n_classes: int, option_name: str = "classes") -> None:
    """Refuse a value of the option `classes` that does not give each column a name of its own."""
    n_distinct = len(set(names))
    if not len(names) == n_distinct == n_classes:
        raise ValueError(
            f"{option(option_name)} must name each of the {n_classes:,} logit columns once, but it has {n_distinct:,} "
            f"different names among {len(names):,}: {listing(names)}."
        )


def placeholder_name(column: int) -> str:
    """Return a name for a column whose class is unknown, because the earlier rows did not keep that column."""
    return f"(column {column})"


def _sorted_ignoring_spelling(labels: Sequence[str]) -> list[str]:
    """Return one spelling of each class, sorted by the normalised names."""
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        spellings.setdefault(normalised(label), label)
    return [spellings[key] for key in sorted(spellings)]


def _warn_if_checkpoint_is_unused(evidence: Evidence) -> None:
    """Warn if the checkpoint records classes that will not be used, unless the user has given the same ones."""
    if evidence.checkpoint is None:
        return
    names = evidence.checkpoint.names
    recorded = f"The checkpoint records the classes {listing(names)}"
    given = evidence.option or evidence.earlier_rows
    if given is None and evidence.factory is not None:
        given = list(evidence.factory.names)
    if len(names) != evidence.n_classes:
        warn(f"{recorded}, but the model has {evidence.n_classes:,}. They are not used.")
    elif given is not None:
        if not _are_same_classes(given, names):
            warn(f"{recorded}. Those that you gave are used: {listing(given)}.")
    elif _from_checkpoint(evidence) is None:
        warn(f"{recorded}, and no label is among them. They are not used: check the order, or {how_to_name_classes()}.")


def _warn_if_outputs_are_renamed(evidence: Evidence) -> None:
    """Warn if the option `classes` calls a column by another name than the model itself does."""
    own = evidence.factory or evidence.model_config
    if evidence.option is None or own is None or len(own.names) != evidence.n_classes:
        return
    if evidence.checkpoint is not None and len(evidence.checkpoint.names) == evidence.n_classes:
        return  # The option has been compared with the checkpoint, whose weights replace those of the named model.
    index = ClassIndex(own.names, evidence.n_classes, own.aliases)
    renamed = [
        column for column, name in enumerate(evidence.option) if column not in index.candidates(label_text(name))
    ]
    if renamed:
        warn(
            f"The model calls its outputs {listing(own.names[column] for column in renamed)}, and {option('classes')} "
            f"renames them to {listing(evidence.option[column] for column in renamed)}. A new name does not change "
            f"what an output means. Unless each pair is the same class, drop {option('classes')}, and use a model "
            "that was trained on your classes."
        )


def _are_same_classes(given: Sequence[Label], recorded: Sequence[str]) -> bool:
    for column, (name, recorded_name) in enumerate(zip(given, recorded, strict=False)):
        if name != placeholder_name(column) and normalised(label_text(name)) != normalised(recorded_name):
            return False
    return True

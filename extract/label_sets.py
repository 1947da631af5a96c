"""Extraction for the task "multilabel": tell whether it is the task, and store each row's labels as a vector.

A final sigmoid shows only when the model runs, which is after the data is opened. So sources keep labels of any form,
and `with_settled_task` refuses those that do not suit the task.
"""

import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from extract.kept import KeptClasses
from extract.labels import LabelMap, evidence_of_model, unknown_label
from extract.options import Options
from extract.sources.arrays import refuse_label_sets
from extract.sources.base import Batch, Source
from skprobe.activations import Activations
from skprobe.common.arrays import spread_over
from skprobe.common.extras import is_instance
from skprobe.files.labels import LabelList
from skprobe.labels.label_sets import MISSING, LabelSets, check_coding, read_label_sets
from skprobe.labels.matching import ClassIndex, label_text
from skprobe.labels.order import ClassOrder, OrderSource, find_class_order
from skprobe.messages import counted, listing, option, warn
from skprobe.network.loading import LoadedModel
from skprobe.network.plan import Plan
from skprobe.schema import Schema

_MIN_ROWS_TO_JUDGE = 32  # In fewer rows, a lack of zeros or a poor ranking may be chance.
_MAX_ROWS_TO_SCORE = 10_000
_NEAR_CHANCE = 0.55  # Guessing gives an area under the ROC curve of 0.5.


class _Planned(Protocol):
    schema: Schema


Planned = TypeVar("Planned", bound=_Planned)


def with_settled_task(model: LoadedModel, plan: Plan, options: Options) -> LoadedModel:
    """Return the model with the task that its last operation shows, and refuse a task that contradicts that."""
    if plan.output == "sigmoids":
        if model.task != "multilabel" and (options.given_task is not None or model.task != "classes"):
            raise ValueError(
                f"The model ends in several sigmoids, as a multi-label classifier does, but the task is "
                f"{model.task!r}. Use {option('task', 'multilabel')} if each input has its own labels, or remove the "
                "sigmoid if the classes exclude each other."
            )
        return replace(model, task="multilabel")
    if model.task == "multilabel" and (plan.output == "softmax" or options.prompt is not None):
        raise ValueError(
            f"{option('task', 'multilabel')} needs an independent logit for each label, but this model gives "
            "probabilities that sum to 1, so its classes exclude each other. Drop that option."
        )
    return model


def planned_for_sigmoids(
    plan_job: Callable[[LoadedModel, Options], Planned], model: LoadedModel, data: object, options: Options
) -> Planned:
    """Plan a job. If a table cannot be read with one class a row, and the model ends in sigmoids, read it again."""
    try:
        return plan_job(model, options)
    except ValueError:
        is_open = options.given_task is None and options.earlier is None and model.task == "classes"
        if not (is_open and _is_table(data) and _ends_in_sigmoids(plan_job, model, options)):
            raise
    return plan_job(replace(model, task="multilabel"), options)


def _is_table(data: object) -> bool:
    if isinstance(data, str | os.PathLike):
        return Path(data).expanduser().is_file() and Path(data).suffix not in (".npz", ".py")
    return is_instance(data, "pandas", "DataFrame") or is_instance(data, "datasets", "Dataset")


def _ends_in_sigmoids(
    plan_job: Callable[[LoadedModel, Options], _Planned], model: LoadedModel, options: Options
) -> bool:
    unlabelled = replace(options, no_labels=True, label_column=None, keep_classes=None)
    try:
        with warnings.catch_warnings(action="ignore"):
            return plan_job(model, unlabelled).schema.task == "multilabel"
    except ValueError:  # The first error is the one to report.
        return False


def label_columns(
    source: Source,
    model: LoadedModel,
    options: Options,
    logits: np.ndarray,
    first_batch: Batch,
    label_batches: Callable[[], Iterable[np.ndarray | None]],
) -> tuple[LabelMap, KeptClasses]:
    """Return what matches the labels to the columns of the example's `logits`, and the columns that are kept."""
    first_labels = first_batch.labels if source.labels is None else source.labels
    n_logits = logits.shape[1]
    if model.task != "multilabel":
        refuse_label_sets(first_labels)
        label_map = LabelMap(source, model, options, n_logits)
        return label_map, KeptClasses(label_map, options.keep_classes, label_batches())
    if n_logits == 2 and not logits[:, 0].any():  # A single logit z has become (0, z).
        raise ValueError(
            "The model has one output, so it is a classifier of two classes, which every calibrator takes. Drop "
            f"{option('task', 'multilabel')}."
        )
    set_map = LabelSetMap(source, model, options, n_logits, first_labels, label_batches)
    return set_map, KeptLabels(set_map, options.keep_classes, label_batches())


class LabelSetMap(LabelMap):
    """Turns the labels of one source into a 0, 1 or -1 for each of a model's logit columns.

    `first_labels` are all the labels, or those of the first batch. `label_batches` reads through all of them.
    """

    def __init__(
        self,
        source: Source,
        model: LoadedModel,
        options: Options,
        n_logits: int,
        first_labels: np.ndarray | None,
        label_batches: Callable[[], Iterable[np.ndarray | None]],
    ) -> None:
        self.n_classes = n_logits
        self.unknown = unknown_label(options)  # It marks rows to which no label applies.
        self._may_lack_columns = options.keep_classes is not None
        self._dataset_labels = None if source.label_names is None else [label_text(n) for n in source.label_names]
        evidence = evidence_of_model(model, options, n_logits)
        self.order = find_class_order(replace(evidence, dataset=self._dataset_labels))
        self._first_batch = first_labels if source.labels is None else None
        if first_labels is not None:
            if self._first_batch is not None and self.class_names is None and _holds_texts(first_labels):
                first_labels = np.concatenate([batch for batch in label_batches() if batch is not None])
            self._learn_from(first_labels, is_all=source.labels is not None)
        names = [label_text(name) for name in self.class_names or ()]
        self._index = ClassIndex(names, n_logits, self.order.aliases)

    def columns(self, labels: np.ndarray) -> NDArray[np.int8]:  # type: ignore[override]
        """Return the labels as a matrix of shape (n_rows, n_logits)."""
        first = self._first_batch
        if first is None or first.dtype != object or labels.dtype != object:
            return self._read(labels).matrix
        # The lists of a small batch may all have one length by chance, so they are read with those of the first.
        return self._read(np.concatenate([labels, first])).matrix[: len(labels)]

    def count_unknown(self, source: Source) -> None:
        """Return None, since the rows that `unknown` marks are ordinary rows of zeros, and are not counted."""

    def _learn_from(self, labels: np.ndarray, is_all: bool) -> None:
        """Note the form of the labels, and take their names if nothing else names the columns."""
        sets = self._read(labels, is_whole=is_all)
        if len(labels) >= _MIN_ROWS_TO_JUDGE:
            check_coding(sets.matrix)
        self.form = sets.summary() if is_all else f"in the first rows, {sets.summary()}"
        if self.class_names is None and sets.names is not None:
            source = OrderSource.DATASET if sets.has_named_columns else OrderSource.SORTED_LABELS
            self.order = ClassOrder(sets.names, source)

    def _read(self, labels: np.ndarray, is_whole: bool = False) -> LabelSets:
        return read_label_sets(
            labels,
            self.n_classes,
            self.order.names,
            self.order.aliases,
            own_names=None if self.class_names is None else self._dataset_labels,
            unknown=self.unknown,
            is_whole=is_whole,
            may_lack_columns=self._may_lack_columns,
        )


class KeptLabels(KeptClasses):
    """The labels that are kept. "present" keeps those that apply to some row."""

    def __init__(
        self, label_map: LabelSetMap, keep_classes: LabelList | None, label_batches: Iterable[np.ndarray | None]
    ) -> None:
        super().__init__(label_map, keep_classes, label_batches)
        self.label_format = ([self.n_classes], "|i1")

    def stored_labels(self, labels: np.ndarray) -> NDArray[np.int8]:  # type: ignore[override]
        """Return a 0, 1 or -1 for each row and each kept label. The other labels are dropped with their logits."""
        return np.ascontiguousarray(self._label_map.columns(labels)[:, self._columns], np.int8)

    def _columns_in(self, labels: np.ndarray) -> list[int]:
        return np.flatnonzero((self._label_map.columns(labels) == 1).any(axis=0)).tolist()


def _holds_texts(labels: np.ndarray) -> bool:
    entries = (entry for row in labels.tolist() for entry in (row if isinstance(row, list | tuple | set) else [row]))
    return labels.dtype.kind in "UO" and any(isinstance(entry, str) for entry in entries)


def describe_label_sets(X: Activations, y: np.ndarray | None) -> str:
    """Return the line that the command prints at its end."""
    sizes = f"{counted(len(X))}, {counted(len(X.block_names), 'block')}, {X.schema.n_classes} independent labels"
    if y is None:
        return f"{sizes}; the rows are not labelled"
    areas = _areas_under_roc(X, y)
    return f"{sizes}; the network's mean AUROC is {np.mean(areas):.4f}" if areas else sizes


def warn_of_label_sets(X: Activations, y: np.ndarray) -> None:
    """Warn of labels that no row gives, and of a network that ranks the rows no better than guessing."""
    names = np.array(X.class_names or range(y.shape[1]), object)
    is_absent = (y == MISSING).all(axis=0)
    if is_absent.any():
        warn(
            f"The labels {listing(names[is_absent])} are missing in every row, so nothing can check their "
            f"probabilities. Label them, or leave them out with {option('keep_classes')}."
        )
    areas = _areas_under_roc(X, y)
    if len(y) >= _MIN_ROWS_TO_JUDGE and areas and np.mean(areas) < _NEAR_CHANCE:
        warn(
            f"THE NETWORK IS NEAR CHANCE: its mean AUROC is {np.mean(areas):.3f}, and guessing gives 0.5. Check the "
            f"weights, the preprocessing, and that the labels match its columns ({option('classes')})."
        )


def _areas_under_roc(X: Activations, y: np.ndarray) -> list[float]:
    """Return the area under the ROC curve of each label that has both values, on a sample of the rows."""
    rows = spread_over(len(y), _MAX_ROWS_TO_SCORE)
    logits = np.nan_to_num(X.stored(None, rows))
    areas = []
    for labels, scores in zip(y[rows].T, logits.T, strict=True):
        if (labels == 0).any() and (labels == 1).any():
            is_known = labels != MISSING
            areas.append(float(roc_auc_score(labels[is_known], scores[is_known])))
    return areas

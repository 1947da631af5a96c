"""Open the rows that a command names, which are in caches or in score files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
from sklearn.base import BaseEstimator

from skprobe.activations import Activations, ArrayStore
from skprobe.calibrators.pipelines import class_names, last_step, unknown_of
from skprobe.files.scores import (
    ScoreColumns,
    ScoreFile,
    ScoreOptions,
    arrange,
    labels_beside,
    open_scores,
    read_rows,
    stream_logits,
)
from skprobe.files.scores.base import ScoreRows
from skprobe.files.scores.columns import match_labels
from skprobe.files.scores.groups import warn_of_unused_groups
from skprobe.files.scores.label_sets import match_label_sets
from skprobe.files.scores.labels import labels_of
from skprobe.files.scores.reading import schema_of
from skprobe.labels.unknown import is_same_label, refuse_unknown_class
from skprobe.messages import listing, warn
from skprobe.provenance import Provenance
from skprobe.reading import reading_lines
from skprobe.schema import Schema
from skprobe.storage.cache.reader import CacheStore, load_cache
from skprobe.tasks import POSITION_TASKS, ROW_OF, Task
from skprobe.terminal.progress import say

Labelled = tuple[Activations, np.ndarray]


def is_cache(path: Path) -> bool:
    """Tell whether a file is a cache, by its suffix or else by its content."""
    if path.suffix.lower() in (".h5", ".hdf5", ".partial"):
        return True
    return path.is_file() and h5py.is_hdf5(path)


def check_options_apply(paths: Sequence[Path], options: ScoreOptions, labels: Sequence[Path] = ()) -> None:
    """Refuse an option for score files if all the files are caches, since it would have no effect.

    --task and --unknown may repeat what a cache records. The latter is checked when the cache is read.
    """
    if options.task is not None:
        for path in paths:
            _check_task(path, options.task)
    values = vars(options) | {"labels": labels, "unknown": None, "task": None}
    given = [name for name, value in values.items() if value]
    if given and all(map(is_cache, paths)):
        flag = "--" + given[0].replace("_", "-")
        raise ValueError(f"{flag} is for score files, and {paths[0]} is a cache. Leave it out.")


def read_labelled(
    paths: Sequence[Path], options: ScoreOptions, labels: Sequence[Path], *, for_policy: bool = False
) -> list[Labelled]:
    """Return the rows and labels of each file. The first is the hold-out set, and gives the others their classes.

    A policy's guarantees need independent rows, so `for_policy` warns of a score file whose rows seem to be in groups.
    """
    check_options_apply(paths, options, labels)
    n_score_files = sum(not is_cache(path) for path in paths)
    if labels and len(labels) != n_score_files:
        raise ValueError(
            f"There are {n_score_files} score files and {len(labels)} --labels. Give one for each: the hold-out "
            "set's, then each test set's in order."
        )
    sets: list[Labelled] = []
    remaining_labels = iter(labels)
    for path in paths:
        if is_cache(path):
            sets.append(_read_labelled_cache(path))
            if len(sets) == 1:
                _check_unknown_of_cache(path, sets[0][0].schema, options.unknown)
            continue
        labels_path = next(remaining_labels, None)
        like = sets[0][0].schema if sets else None
        file = open_scores(path, options, labels_path, like, keep_rows=True)
        X, y = read_rows(file, options, labels_path, like)
        tell_reading(path, X.schema)
        if for_policy:
            warn_of_unused_groups(file, X.row_ids, X.class_names or range(file.width))
        del file  # It may hold all the cells of the table.
        sets.append((X, y))
    return sets


def read_training(path: Path, holdout: Activations) -> Labelled:
    """Return the rows and labels of --train, and refuse them unless they were extracted as the hold-out set was."""
    if not (is_cache(path) and holdout.block_names):
        raise ValueError("--train is for the probes, so it and the hold-out set must be caches with blocks.")
    X, y = _read_labelled_cache(path)
    try:
        holdout.schema.check(X.schema)
    except ValueError as error:
        raise ValueError(f"The training set {path} does not match the hold-out set. {error}") from None
    return X, y


def open_for_calibrator(
    path: Path, options: ScoreOptions, calibrator: BaseEstimator, labels_path: Path | None = None
) -> tuple[ScoreFile, ScoreColumns]:
    """Open a score file for a fitted calibrator, and return it with its columns in the calibrator's order."""
    step = last_step(calibrator)
    if getattr(step, "probe_names_", None):
        raise ValueError(
            f"This calibrator needs the network's hidden layers, and {path} is not a cache. Make one with "
            "python -m extract."
        )
    fitted_task = step.schema_.provenance.known_task
    if fitted_task is not None and options.task not in (None, fitted_task):
        raise ValueError(f"Each row that the calibrator was fitted on is {ROW_OF[fitted_task]}. Leave out --task.")
    names = class_names(calibrator)
    are_numbers = names == list(range(len(names)))
    provenance = replace(step.schema_.provenance, unknown=unknown_of(calibrator))
    like = replace(step.schema_, class_names=None if are_numbers else names, provenance=provenance)
    file = open_scores(path, options, labels_path, like)
    columns = arrange(file, options, None, like)
    if not are_numbers and columns.names != [str(name) for name in names]:
        raise ValueError(f"--classes names other classes than the calibrator's, which are {listing(names)}.")
    return file, columns


def read_for_calibrator(
    path: Path, options: ScoreOptions, calibrator: BaseEstimator, labels_path: Path | None = None
) -> tuple[Activations, np.ndarray | None]:
    """Return all rows of a score file for a fitted calibrator, and the column of each label if there are labels.

    A row of no class has the column -1. For many labels a row, the labels are a matrix of 0, 1 and -1.
    """
    file, columns = open_for_calibrator(path, options, calibrator, labels_path)
    labels_path = labels_path or labels_beside(path)
    wanted = ("groups", "ids", "labels") if labels_path is None else ("groups", "ids")
    chunks = list(stream_logits(file, columns, options, wanted))
    logits = np.concatenate([chunk_logits for chunk_logits, _ in chunks])
    rows = ScoreRows.joined([chunk_rows for _, chunk_rows in chunks])
    y: np.ndarray | None = None
    is_labelled = labels_path is not None or rows.labels is not None
    if is_labelled and file.is_multilabel:
        columns, sets = match_label_sets(file, columns, rows, labels_path, options)
        y = sets.matrix
    elif is_labelled:
        y = match_labels(file, columns, labels_of(file, rows, labels_path, options), logits.argmax(axis=1))
    as_read = schema_of(file, columns, options, labels_path, rows.groups, y)
    tell_reading(path, as_read)
    warn_of_unused_groups(file, rows.ids, columns.names or range(file.width))
    recorded = {name: values for name, values in [("groups", rows.groups), ("row_ids", rows.ids)] if values is not None}
    provenance = Provenance(unknown=columns.unknown, reading=as_read.provenance.reading, task=as_read.provenance.task)
    schema = Schema({}, logits.shape[1], provenance=provenance)
    return Activations.from_store(ArrayStore(schema, len(logits), {None: logits}, recorded)), y


def tell_reading(path: Path, schema: Schema) -> None:
    """Print what was read from a score file."""
    for line in reading_lines(schema, f"What was read from {path}:"):
        say(line)


def _check_task(path: Path, task: Task) -> None:
    """Refuse --task if the file is a cache that records another, or a score file that cannot have it."""
    if not is_cache(path):
        if task in POSITION_TASKS:
            raise ValueError(
                f"--task {task} needs a cache, and {path} is a score file. Extract one, or leave the flag out and name "
                "the column of each row's text or image with --group-column."
            )
        return
    recorded = CacheStore(path).schema.task
    if recorded != task:
        raise ValueError(
            f"Each row of the cache {path} is {ROW_OF[recorded]}, so --task {task} does not fit it. Leave the flag "
            f"out, or extract again with --task {task}."
        )


def _check_unknown_of_cache(path: Path, schema: Schema, unknown: str | None) -> None:
    """Refuse --unknown if it is a class of the cache, and warn if the cache has no rows with that label."""
    if unknown is None or is_same_label(unknown, schema.provenance.unknown):
        return
    refuse_unknown_class(unknown, schema.class_names or range(schema.n_classes or 0))
    warn(f"The cache {path} has no rows labelled {unknown!r}. To keep rows of no class, extract with --unknown.")


def _read_labelled_cache(path: Path) -> Labelled:
    X, y = load_cache(path)
    if y is None:
        raise ValueError(f"The cache {path} has no labels. Extract it from labelled data; skprobe predict needs none.")
    return X, y

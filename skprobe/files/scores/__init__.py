"""Read a score file: the logits or probabilities of a user who has no hidden layers, in a table or in arrays.

`open_scores` surveys the file and chooses its columns. `arrange` then decides which class each score column stands
for. `read_rows` reads all rows with their labels, and `stream_logits` reads them in bounded memory.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from skprobe.activations import Activations, ArrayStore, log_odds_of
from skprobe.files.options import ScoreOptions
from skprobe.files.scores import checks
from skprobe.files.scores.arrays import holds_arrays, open_arrays
from skprobe.files.scores.base import MAX_PROBABILITY, ColumnUse, ScoreFile, ScoreRows
from skprobe.files.scores.columns import ScoreColumns, arrange, match_labels, unknown_label
from skprobe.files.scores.label_sets import find_bad_label_score, match_label_sets, open_label_scores
from skprobe.files.scores.labels import labels_beside, labels_of, read_label_file
from skprobe.files.scores.reading import schema_of
from skprobe.files.scores.responses import open_response_scores, warn_of_log_probabilities
from skprobe.files.scores.selection import SUM_TOLERANCE
from skprobe.files.scores.tables import open_table
from skprobe.files.tables import is_parquet
from skprobe.labels.unknown import has_label, warn_of_no_unknown_rows
from skprobe.messages import warn
from skprobe.schema import Schema

__all__ = [
    "ColumnUse",
    "ScoreColumns",
    "ScoreFile",
    "ScoreOptions",
    "arrange",
    "labels_beside",
    "open_scores",
    "read_rows",
    "read_scores",
    "stream_logits",
]


def open_scores(
    path: Path,
    options: ScoreOptions,
    labels_path: Path | None = None,
    like: Schema | None = None,
    *,
    keep_rows: bool = False,
) -> ScoreFile:
    """Check a score file and choose its columns.

    `like` describes the hold-out set, if the rows must agree with one. `keep_rows` spends memory to save time, and is
    for a caller that will read all rows at once.
    """
    if not path.exists():
        raise FileNotFoundError(f"There is no file at {path}. Give a cache, or a table or an array of scores.")
    if path.is_dir() and not is_parquet(path):
        raise ValueError(
            f"{path} is a folder with no .parquet files directly in it. Give a cache, a table or an array of scores, "
            "or a folder of Parquet parts that has no subfolders."
        )
    task = options.task or (like and like.task)
    if task == "responses":
        return open_response_scores(path, options, labels_path is not None, like, keep_rows)
    if options.logits == options.probabilities:
        raise ValueError(
            f"{path} is not a cache, so say what its scores are: pass either --logits or --probabilities. For the "
            "log-probabilities of a language model's responses, pass --task responses."
        )

    @cache
    def other_labels() -> np.ndarray | None:
        return None if labels_path is None else read_label_file(labels_path, path, options)

    if task == "multilabel":
        return open_label_scores(path, options, labels_path is not None, like, keep_rows)
    if holds_arrays(path):
        file = open_arrays(path, options, labels_path is not None)
    else:
        file = open_table(path, options, other_labels, like, keep_rows)
    warn_of_log_probabilities(file)
    checks.check_not_confidence(file, options)
    return file


def read_scores(
    path: Path, options: ScoreOptions, labels_path: Path | None = None, like: Schema | None = None
) -> tuple[Activations, NDArray[np.integer]]:
    """Open a score file and return its labelled rows, as `load_cache` does for a cache."""
    return read_rows(open_scores(path, options, labels_path, like, keep_rows=True), options, labels_path, like)


def read_rows(
    file: ScoreFile, options: ScoreOptions, labels_path: Path | None = None, like: Schema | None = None
) -> tuple[Activations, NDArray[np.integer]]:
    """Return all rows of a score file and the class of each, with the classes in the order of `like`."""
    labels_path = labels_path or labels_beside(file.path)
    if labels_path is None and not file.use.labels:
        raise ValueError(
            f"{file.path} has no labels by a usual name, such as 'label' or 'y'. Name their column with "
            "--label-column, or give a file of them with --labels."
        )
    wanted = ["ids", "groups", "predictions"]
    if labels_path is None:
        wanted.append("labels")
    rows = ScoreRows.joined(list(file.chunks(wanted)))
    if file.is_multilabel:
        return _with_label_sets(file, rows, options, labels_path, like)
    labels = labels_of(file, rows, labels_path, options)
    is_known = ~has_label(labels, unknown_label(options, like))
    distinct = np.unique(labels[is_known]).tolist()
    columns = arrange(file, options, distinct or None, like)
    if like is None and options.unknown is not None and is_known.all():
        warn_of_no_unknown_rows(options.unknown)

    converter = _LogitConverter(file, columns, options)
    logits = converter.convert(rows)
    converter.finish()
    top = logits.argmax(axis=1)
    y = match_labels(file, columns, labels, top)
    if not file.has_responses:  # A response's own score predicts no class.
        checks.check_labelled_rows(file, columns, converter.sample, options, distinct, y[is_known], top[is_known])
    if like is None and (options.logits or not rows.scores.any(axis=0).all()):
        # Probabilities confirm their columns by summing to 1, unless a column is all zeros.
        checks.check_unconfirmed_classes(file, columns, options, distinct, y)

    schema = schema_of(file, columns, options, labels_path, rows.groups, y)
    return _as_activations(schema, logits, rows), y


def _with_label_sets(
    file: ScoreFile, rows: ScoreRows, options: ScoreOptions, labels_path: Path | None, like: Schema | None
) -> tuple[Activations, NDArray[np.int8]]:
    """Return the rows of a score file of many labels, with their matrix of labels."""
    columns, sets = match_label_sets(file, arrange(file, options, None, like), rows, labels_path, options)
    converter = _LogitConverter(file, columns, options)
    logits = converter.convert(rows)
    converter.finish()
    schema = schema_of(file, columns, options, labels_path, rows.groups, sets.matrix, label_form=sets.summary())
    return _as_activations(schema, logits, rows), sets.matrix


def _as_activations(schema: Schema, logits: NDArray[np.floating], rows: ScoreRows) -> Activations:
    recorded = {"groups": rows.groups, "row_ids": rows.ids}
    recorded_arrays = {name: values for name, values in recorded.items() if values is not None}
    return Activations.from_store(ArrayStore(schema, len(logits), {None: logits}, recorded_arrays))


def stream_logits(
    file: ScoreFile, columns: ScoreColumns, options: ScoreOptions, wanted: tuple[str, ...] = ("ids",)
) -> Iterator[tuple[NDArray[np.floating], ScoreRows]]:
    """Yield the logits of each chunk, with one column for each class, and the chunk with its `wanted` fields."""
    converter = _LogitConverter(file, columns, options)
    for rows in file.chunks([*wanted, "predictions"]):
        yield converter.convert(rows), rows
    converter.finish()
    checks.check_predictions(file, columns, converter.sample, options)


class _LogitConverter:
    """Checks a file's scores chunk by chunk, and turns them into logits in the order of the classes."""

    def __init__(self, file: ScoreFile, columns: ScoreColumns, options: ScoreOptions) -> None:
        self.sample = checks.PredictionSample(file)
        self._file = file
        self._order = columns.order
        self._are_logits = options.logits or file.has_responses
        self.look_like_probabilities = options.logits
        self._n_rows = 0

    def convert(self, rows: ScoreRows) -> NDArray[np.floating]:
        """Return the logits of the next chunk."""
        scores = rows.scores
        fault = self._find_fault(scores, self._are_logits)
        if fault is not None:
            row, description = fault
            raise ValueError(f"{self._file.path}, {self._file.locate(self._n_rows + row)}: {description}")
        self.sample.add(rows)
        self._n_rows += len(scores)
        if not self._are_logits:
            convert = log_odds_of if self._file.is_multilabel else _logarithms_of
            return convert(scores)[:, self._order]
        if self.look_like_probabilities and self._find_fault(scores, are_logits=False) is not None:
            self.look_like_probabilities = False
        if self._file.width == 1:
            scores = np.hstack([np.zeros_like(scores), scores])
        return scores[:, self._order]

    def _find_fault(self, scores: NDArray[np.float64], are_logits: bool) -> tuple[int, str] | None:
        if self._file.is_multilabel:
            return find_bad_label_score(scores, are_logits)
        return _find_bad_logit(scores) if are_logits else _find_bad_probability(scores)

    def finish(self) -> None:
        """Warn if all the supposed logits could be probabilities."""
        if self._are_logits and self.look_like_probabilities:
            warn(
                f"The scores in {self._file.path} look like probabilities, but are read as logits. If they are "
                "probabilities, pass --probabilities."
            )


def _logarithms_of(probabilities: NDArray[np.float64]) -> NDArray[np.floating]:
    return Activations.from_probabilities(probabilities).stored(None)


def _find_bad_logit(scores: NDArray[np.float64]) -> tuple[int, str] | None:
    """Return the first row that is not valid as logits, and what is wrong with it."""
    largest = scores.max(axis=1)  # Minus infinity masks a class, which is valid so long as another class is left.
    is_valid = np.isfinite(largest)
    if is_valid.all():
        return None
    row = int(is_valid.argmin())
    return row, f"it holds the logit {largest[row]}. Correct or remove that row."


def _find_bad_probability(scores: NDArray[np.float64]) -> tuple[int, str] | None:
    """Return the first row that is not valid as probabilities, and what is wrong with it."""
    is_valid = (scores >= 0) & (scores <= MAX_PROBABILITY)
    if not is_valid.all():
        row, column = divmod(int(is_valid.argmin()), scores.shape[1])
        return row, (
            f"{scores[row, column]:g} is not a probability. Give values from 0 to 1, or pass --logits if they are "
            "logits. If that column is no class, leave it out with --score-columns."
        )
    totals = scores.sum(axis=1)
    is_off = np.abs(totals - 1) > SUM_TOLERANCE
    if scores.shape[1] == 1 or not is_off.any():
        return None
    row = int(is_off.argmax())
    return row, (
        f"its probabilities sum to {totals[row]:.4g}, not 1. Give one column for every class and no other, or choose "
        "the columns with --score-columns. If each is an independent label's, pass --task multilabel."
    )

"""Check a reading of the scores against what else the file holds: its predictions, its labels and its column names."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from skprobe.files.options import ScoreOptions
from skprobe.files.scores import column_names
from skprobe.files.scores.base import ScoreFile, ScoreRows
from skprobe.files.scores.columns import ScoreColumns, class_index
from skprobe.files.scores.selection import MIN_ROWS_FOR_EVIDENCE
from skprobe.labels.matching import label_key, normalised, whole_number
from skprobe.labels.permutations import clear_permutation, commonest_predictions, permuted_classes, with_moves
from skprobe.messages import listing, warn

# For each class that is in the wrong column, the column that it seems to have.
Moves = dict[int, int]

_SAMPLE_ROWS = 20_000
_SAMPLE_VALUES = 2**22
# A column of predictions holds one of these where the model gave no answer.
_ABSTENTIONS = {"-1", "unsure", "uncertain", "unknown", "abstain", "reject", "rejected", "none", "nan", "na", "?"}


class PredictionSample:
    """The scores and the predictions of evenly spaced rows, gathered while a file is read."""

    def __init__(self, file: ScoreFile) -> None:
        n_wanted = max(1, min(_SAMPLE_ROWS, _SAMPLE_VALUES // file.width))
        self._stride = math.ceil(file.n_rows / n_wanted)
        self._n_seen = 0
        self._chunks: list[ScoreRows] = []

    def add(self, rows: ScoreRows) -> None:
        """Take the sample's rows from the next chunk."""
        if rows.predictions is None:
            return
        chosen = slice(-self._n_seen % self._stride, None, self._stride)
        self._chunks.append(ScoreRows(rows.scores[chosen].copy(), predictions=rows.predictions[chosen].astype(str)))
        self._n_seen += len(rows.scores)

    def rows(self) -> tuple[NDArray[np.float64], NDArray[np.str_]]:
        """Return the scores and the predictions of the sampled rows that have both."""
        rows = ScoreRows.joined(self._chunks)
        assert rows.predictions is not None
        has_both = (rows.predictions != "") & ~np.isnan(rows.scores).any(axis=1)
        return rows.scores[has_both], rows.predictions[has_both]


def check_not_confidence(file: ScoreFile, options: ScoreOptions) -> None:
    """Refuse a single score that is the confidence in whichever class was predicted, and not one class's score.

    A confidence is never low, so the first rows nearly always end this check.
    """
    if file.width > 1 or (options.logits and file.use.predictions is None):
        return
    sample = PredictionSample(file)
    classes: set[str] = set()
    lowest = math.inf
    for rows in file.chunks(["predictions"]):
        sample.add(rows)
        if rows.predictions is not None:
            texts = np.unique(rows.predictions.astype(str)).tolist()
            classes.update(text for text in texts if text and normalised(text) not in _ABSTENTIONS)
        lowest = min(lowest, rows.scores.min())
        lowest_confidence = 1 / max(len(classes), 2) if options.probabilities else 0
        if lowest < lowest_confidence:
            return
    if file.use.predictions is None:
        if file.n_rows >= MIN_ROWS_FOR_EVIDENCE:
            warn(
                f"{file.path}: no score is under 0.5. The scores are read as one class's probability. If they are the "
                "confidence in whichever class was predicted, give one column for each class instead."
            )
        return
    scores, predictions = sample.rows()
    if len(set(predictions)) < 2 or _follow_thresholds(scores[:, 0], predictions, classes, options):
        return
    cause = f"{file.path}: the score seems to be the confidence in the class that {file.use.predictions!r} gives"
    if options.score_columns:
        warn(f"{cause}. It is read as one class's score, as --score-columns asks.")
        return
    raise ValueError(
        f"{cause}, but calibrators need one column for each class. Save them all. With two classes, the second's "
        "probability will do: the confidence where that class is predicted, and 1 minus it elsewhere. If the score is "
        "already that probability, name it with --score-columns."
    )


def _follow_thresholds(
    scores: NDArray[np.float64], predictions: NDArray[np.str_], classes: set[str], options: ScoreOptions
) -> bool:
    """Tell whether each predicted class has a range of scores to itself, in more rows than chance would explain."""
    if set(predictions) <= {"-1", "1"}:  # Beside 1 alone, -1 is a class.
        classes = {"-1", "1"}
    groups = [scores[predictions == text] for text in classes]
    groups = [group for group in groups if len(group)]
    if len(groups) < 2:
        return True
    ranges = sorted((group.min(), group.max()) for group in groups)
    if any(low < previous_high for (_, previous_high), (low, _) in pairwise(ranges)):
        return False
    n_arrangements = math.comb(len(scores), min(3, *map(len, groups)))
    return bool(options.score_columns) or n_arrangements > 100


def check_predictions(
    file: ScoreFile,
    columns: ScoreColumns,
    sample: PredictionSample,
    options: ScoreOptions,
    labels: Sequence[str] = (),
    label_moves: Moves | None = None,
) -> None:
    """Warn if the file's predictions are not the classes with the highest scores.

    They may abstain, follow a cost rule or come from another model, so that alone is never refused. The file is
    refused only if its labels put the columns in the same other order, which `label_moves` gives. `labels` are the
    distinct labels, if the rows have any.
    """
    if not file.has_certain_predictions:
        return
    scores, predictions = sample.rows()
    if file.width == 1:
        other = 1 - scores if options.probabilities else np.zeros_like(scores)
        scores = np.hstack([other, scores])
    scores = scores[:, columns.order]
    is_compared = (scores == scores.max(axis=1, keepdims=True)).sum(axis=1) == 1
    classes = _predicted_classes(file, columns, predictions, labels)
    if classes is not None:
        is_compared &= classes >= 0
        classes = classes[is_compared]
    if not is_compared.any():
        return
    compare = _compare_two_classes if len(columns.order) == 2 else _compare_many_classes
    disagreement, moves = compare(scores[is_compared], predictions[is_compared], classes)
    name = file.use.predictions
    if moves and moves == label_moves:
        raise ValueError(
            f"{file.path}: {name!r} and the labels contradict the scores: {_explain(file, columns, moves)}"
        )
    if moves:
        warn(f"{file.path}: {name!r} contradicts the scores: {_explain(file, columns, moves)}")
    elif disagreement:
        warn(
            f"{file.path}: {name!r} is not the class with the highest score in {disagreement:.1%} of the rows. It is "
            "not used. If it should be that class, check the score columns, and name them with --score-columns."
        )


def check_labelled_rows(
    file: ScoreFile,
    columns: ScoreColumns,
    sample: PredictionSample,
    options: ScoreOptions,
    labels: Sequence[str],
    y: NDArray[np.intp],
    top: NDArray[np.intp],
) -> None:
    """Compare the labels `y` and the file's predictions with the classes `top`, which have the highest scores."""
    moves = clear_permutation(y, top)
    check_predictions(file, columns, sample, options, labels, moves)
    if moves:
        warn(f"{file.path}: the labels contradict the scores: {_explain(file, columns, moves)}")


def check_unconfirmed_classes(
    file: ScoreFile, columns: ScoreColumns, options: ScoreOptions, labels: Sequence[str], y: NDArray[np.intp]
) -> None:
    """Warn of a column that is read as a class only because it holds numbers, if it has no rows or an odd name."""
    if options.score_columns or file.names_are_classes or columns.column_names is None:
        return
    confirmed = {label_key(label) for label in labels}
    if options.classes:
        confirmed.update(label_key(name) for name in columns.names or ())
    names = dict(enumerate(columns.column_names))
    unconfirmed = {column: name for column, name in names.items() if label_key(name) not in confirmed}
    labelled = set(np.unique(y).tolist())
    absent = [name for column, name in unconfirmed.items() if column not in labelled]
    odd = [name for name in unconfirmed.values() if column_names.METADATA.fullmatch(normalised(name))]
    named_like_scores = [name for name in unconfirmed.values() if column_names.SCORE.fullmatch(normalised(name))]
    if len(named_like_scores) == 1:  # It may be the only score, and the other columns something else.
        odd = [name for name in unconfirmed.values() if name not in named_like_scores]
    fix = "name the score columns with --score-columns"
    if absent:
        warn(f"{file.path}: no row is labelled {listing(absent)}. If that is no class, {fix}.")
    elif odd:
        warn(f"{file.path}: {listing(odd)} is read as a class. If it is none, {fix}.")


def _predicted_classes(
    file: ScoreFile, columns: ScoreColumns, predictions: NDArray[np.str_], labels: Sequence[str]
) -> NDArray[np.intp] | None:
    """Return each prediction's class, or -1. Return None if the predictions may name the classes in their own way."""
    n_classes = len(columns.order)
    index = class_index(file, columns)
    distinct, inverse = np.unique(predictions, return_inverse=True)
    texts = index.truths_as_numbers(distinct.tolist())
    numbers = [whole_number(text) for text in texts]
    if not index.accepts_column_numbers and all(number in range(n_classes) for number in numbers):
        return None  # They may be the columns' numbers, where the classes are named by other numbers.
    if not any(map(index.is_name, texts)):
        labels_are_names = any(whole_number(label) is None for label in index.truths_as_numbers(labels))
        counts_from_one = n_classes in numbers
        if labels_are_names or counts_from_one or (columns.names and not labels):
            return None
    candidates = [index.candidates(text) for text in texts]
    classes = np.array([each[0] if len(each) == 1 else -1 for each in candidates], np.intp)[inverse]
    abstains = np.array([normalised(text) in _ABSTENTIONS for text in texts], bool)[inverse]
    n_understood = np.count_nonzero((classes >= 0) | abstains)
    return classes if n_understood > 0.8 * len(classes) else None


def _compare_many_classes(
    scores: NDArray[np.float64], predictions: NDArray[np.str_], classes: NDArray[np.intp] | None
) -> tuple[float, Moves]:
    """Return the fraction of predictions that differ from the highest score, and any order that would explain them."""
    top = scores.argmax(axis=1)
    if classes is None:  # Take each prediction to mean the class that it most often goes with.
        _, numbers = np.unique(predictions, return_inverse=True)
        return float(np.mean(with_moves(numbers, commonest_predictions(numbers, top)) != top)), {}
    disagreement = float(np.mean(classes != top))
    moves = permuted_classes(classes, top, closed=False)
    unexplained = np.mean(with_moves(classes, moves) != top)
    if len(moves) > 1 and 10 * unexplained < disagreement:
        return disagreement, moves
    return disagreement, {}


def _compare_two_classes(
    scores: NDArray[np.float64], predictions: NDArray[np.str_], classes: NDArray[np.intp] | None
) -> tuple[float, Moves]:
    """Do as `_compare_many_classes` does for two classes, whose predictions may use any threshold."""
    if classes is None and len(set(predictions)) > 2:  # One of them may mean "unsure".
        return 0, {}
    margins = scores[:, 1] - scores[:, 0]
    is_second = predictions == predictions[0] if classes is None else classes == 1
    n_errors = _fewest_errors(margins, is_second)
    n_errors_if_swapped = _fewest_errors(-margins, is_second)
    if classes is None:
        return min(n_errors, n_errors_if_swapped) / len(margins), {}
    is_swapped = 10 * n_errors_if_swapped < n_errors or (is_second != (margins > 0)).all()
    return n_errors / len(margins), {0: 1, 1: 0} if is_swapped else {}


def _fewest_errors(margins: NDArray[np.float64], is_second: NDArray[np.bool_]) -> int:
    """Return the errors of the best threshold above which the second class is predicted. Ties may fall either way."""
    ranked = is_second[np.lexsort((is_second, margins))]
    n_errors_at_lowest = np.count_nonzero(~ranked)
    # Raising the threshold past a row adds an error if the row is of the second class, and otherwise removes one.
    changes = np.cumsum(np.where(ranked, 1, -1))
    return int(n_errors_at_lowest + min(0, changes.min()))


def _explain(file: ScoreFile, columns: ScoreColumns, moves: Moves) -> str:
    """Describe the other order of the columns, and how to state it."""
    names = columns.names or [str(number) for number in range(len(columns.order))]
    if file.width == 1:
        scored = names[columns.order.index(1)]
        other = names[columns.order.index(0)]
        return (
            f"the column is read as the score of {scored!r}, and seems to be that of {other!r}. If so, call it "
            f"{f'p_{other}'!r}, or pass --classes {scored},{other}."
        )
    examples = [f"the column read as {names[column]!r} seems to be {names[each]!r}" for each, column in moves.items()]
    return f"{', '.join(examples[:3])}. If so, name the columns by their classes, in the file or with --classes."

"""The figure that a task's own field reports: AUROC for responses, entity F1 for words and mean IoU for pixels.

None of them is a mean over rows, so their intervals come from a bootstrap that draws whole clusters, such as texts.
"""

from collections.abc import Callable

import numpy as np

from skprobe.evaluation.significance import Interval, has_few_groups
from skprobe.evaluation.splits import LabelledSet
from skprobe.labels.entities import are_entity_tags, find_entities
from skprobe.scoring.predictions import LabelledPredictions

_N_DRAWS = 400  # Ten draws then lie beyond each end of a 95% interval.

# This returns a figure, given how many times each row counts.
Measure = Callable[[np.ndarray], float]


def figure_of(holdout: LabelledSet) -> str | None:
    """Return the key of the figure for these rows, or None if their task has none or their tags mark no entities."""
    figure = holdout.traits.figure
    if figure == "entity_f1" and (holdout.X.positions is None or not are_entity_tags(holdout.class_names)):
        return None
    return figure


def bootstrap(figure: str, predictions: LabelledPredictions, scored: LabelledSet, names: list[object]) -> np.ndarray:
    """Return the figure on the scored rows, followed by its value in each draw. Every method gets the same draws.

    `names` holds the name of each class.
    """
    measure = _MEASURES[figure](predictions, scored, names)
    values = [measure(np.ones(len(scored.X)))]
    n_clusters = int(scored.clusters.max()) + 1
    if n_clusters > 1 and not has_few_groups(scored.clusters):
        random = np.random.default_rng(0)
        for _ in range(_N_DRAWS):
            counts = np.bincount(random.integers(n_clusters, size=n_clusters), minlength=n_clusters)
            values.append(measure(counts[scored.clusters]))
    return np.array(values)


def percentile_interval(values: np.ndarray, level: float = 0.95) -> Interval:
    """Return the figure and its interval, from a result of `bootstrap` or from the difference of two."""
    draws = values[1:][np.isfinite(values[1:])]
    if not len(draws):
        return Interval(float(values[0]), np.nan, np.nan)
    low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2]).tolist()
    return Interval(float(values[0]), low, high)


def _auroc(predictions: LabelledPredictions, scored: LabelledSet, names: list[object]) -> Measure:
    """Measure the chance that a right response is more probable than a wrong one. A tie counts as a half."""
    _, ranks = np.unique(predictions.proba[:, 1], return_inverse=True)
    is_right = predictions.columns == 1

    def measure(counts: np.ndarray) -> float:
        right = np.bincount(ranks, counts * is_right)
        wrong = np.bincount(ranks, counts * ~is_right)
        return _ratio(right @ (wrong.cumsum() - wrong / 2), right.sum() * wrong.sum())

    return measure


def _entity_f1(predictions: LabelledPredictions, scored: LabelledSet, names: list[object]) -> Measure:
    """Measure F1 over the entities of all types. A predicted entity is right if its type and its words are."""
    _, texts = np.unique(scored.X.row_ids, return_inverse=True)
    positions = scored.X.positions
    if positions is None:
        raise ValueError(f"The {scored.description} does not say where its words lie. Extract it as the hold-out set.")
    in_reading_order = np.lexsort((positions[:, 0], texts))
    tags = np.array(names, str)
    true, predicted = (
        set(find_entities(tags[columns[in_reading_order]].tolist(), texts[in_reading_order].tolist()))
        for columns in (predictions.columns, predictions.predicted)
    )
    # An entity counts as many times as its first word does.
    found_rows = in_reading_order[[entity.start for entity in true & predicted]]
    all_rows = in_reading_order[[entity.start for entity in (*true, *predicted)]]

    def measure(counts: np.ndarray) -> float:
        return _ratio(2 * counts[found_rows].sum(), counts[all_rows].sum())

    return measure


def _mean_iou(predictions: LabelledPredictions, scored: LabelledSet, names: list[object]) -> Measure:
    """Measure the intersection over union of each class that is labelled or predicted anywhere, and take the mean."""
    n_classes = predictions.proba.shape[1]

    def measure(counts: np.ndarray) -> float:
        labelled = np.bincount(predictions.columns, counts, n_classes)
        predicted = np.bincount(predictions.predicted, counts, n_classes)
        intersections = np.bincount(predictions.columns, counts * predictions.hits, n_classes)
        unions = labelled + predicted - intersections
        return float(np.mean(intersections[unions > 0] / unions[unions > 0]))

    return measure


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else np.nan


_MEASURES = {"auroc": _auroc, "entity_f1": _entity_f1, "mean_iou": _mean_iou}

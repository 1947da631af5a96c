"""The reference that new rows are compared with: a few numbers for each threshold row, and none of its activations."""

from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from skprobe.activations import Activations
from skprobe.calibrators.class_prior import resolve_prior
from skprobe.calibrators.pipelines import last_step, steps_of
from skprobe.common.arrays import spread_over
from skprobe.common.statistics import first_row_per_cluster
from skprobe.decisions.familiarity import (
    NonconformityModel,
    RowFeatures,
    conformal_p_values,
    fit_nonconformity_model,
    nonconformity_scores,
    novelty,
    row_features,
)
from skprobe.rows.folds import find_clusters
from skprobe.rows.identity import content_keys
from skprobe.rows.near_copies import with_near_copies
from skprobe.rows.validation import source_of
from skprobe.schema import Schema

MIN_FREQUENCY = 1e-12  # A class frequency is raised to this, so that no class gets a weight of zero.

_MAX_ROWS = 5000  # A served model compares each input with all of them.
_MODEL_SHARE = 0.25  # This share of the threshold rows fits the nonconformity model, up to the next number.
_MAX_MODEL_ROWS = 512
_MAX_CORRECTION_STEPS = 100
_CORRECTION_TOLERANCE = 1e-6


class ClassShares(TypedDict):
    """The share of some rows that is predicted, and the share that is labelled, as each class."""

    predicted: np.ndarray
    labelled: NotRequired[np.ndarray]


class Reference(TypedDict):
    """What a policy keeps for `familiarity` and `check`. Saved policies store these keys."""

    scorer: NonconformityModel
    schema: Schema
    scores: np.ndarray  # The nonconformity score of each reference row that has a class. Familiarity uses these.
    all_scores: NotRequired[np.ndarray]  # The same for every reference row.
    signals: np.ndarray  # The `drift_features` of each reference row.
    targets: np.ndarray  # The column of each reference row's label, which is -1 for a row of no class.
    predicted: np.ndarray  # The column of each reference row's prediction.
    prior: np.ndarray  # The class frequencies that the calibrated probabilities are meant for.
    is_prior_given: bool  # True if `prior` is the calibrator's class_prior, and False if it was counted.
    to_uniform: np.ndarray  # Factors that adapt the calibrated probabilities to equally common classes.
    overconfidence: float  # The mean confidence minus the accuracy.
    clusters: NotRequired[np.ndarray]  # Rows with the same input have the same number. Version 0.2 kept one of each.
    is_repeat: NotRequired[np.ndarray]  # Whether each reference row repeats one that the calibrator or scorer saw.
    has_groups: NotRequired[bool]  # Whether the hold-out set had a group of several rows.
    # The rest is kept only where the guarantees are means over inputs.
    class_shares: NotRequired[ClassShares]  # These are of all the threshold rows.
    n_supporting: NotRequired[dict[str, np.ndarray]]  # The groups that each guarantee rests on, by class if it is so.
    label_counts: NotRequired[np.ndarray]  # For many labels, this holds what `label_rules` tests their frequencies by.


def fit_reference(
    calibrator: BaseEstimator,
    X: Activations | ArrayLike,
    proba: np.ndarray,
    targets: np.ndarray,
    is_repeat: np.ndarray | None = None,
) -> Reference:
    """Build the reference from rows that were set aside from the fitted calibrator, and their probabilities.

    The rows must be as they come, with their repeats, but with only one row of each group. A target of -1 marks a row
    of no class. `is_repeat` marks the rows that repeat one that the calibrator saw.
    """
    activations = as_activations(calibrator, X)
    if is_repeat is None:
        is_repeat = np.zeros(len(activations), bool)
    used = spread_over(len(activations), _MAX_ROWS + _MAX_MODEL_ROWS)
    clusters = input_clusters(activations[used])
    model, is_left, is_in_model = _fit_model_on_some_rows(
        calibrator, activations[used], proba[used], targets[used], clusters
    )
    is_repeat = is_repeat[used] | is_in_model
    others = np.flatnonzero(is_left & ~_are_likely_copies(clusters, is_repeat))
    others = others[spread_over(len(others), _MAX_ROWS)]
    rows = used[others]
    features = row_features(model, activations[rows], np.log(proba[rows]))
    scores = nonconformity_scores(model, features)

    final_step = last_step(calibrator)
    is_prior_given = getattr(final_step, "class_prior", None) is not None
    has_class = targets >= 0
    if is_prior_given:
        prior = _given_prior(final_step)
    else:
        prior = np.bincount(targets[has_class], minlength=proba.shape[1]) / max(has_class.sum(), 1)
    weights = weights_for_prior(targets, prior)
    correction = _fit_class_correction(proba[has_class], weights[has_class], targets[has_class])
    is_right = proba.argmax(axis=1) == targets
    overconfidence = np.average(rescaled_confidence(proba, correction) - is_right, weights=weights)
    return {
        "scorer": model,
        "schema": activations.schema,
        "scores": scores[has_class[rows]],
        "all_scores": scores,
        "signals": drift_features(model, features),
        "targets": targets[rows],
        "predicted": proba[rows].argmax(axis=1),
        "prior": prior,
        "is_prior_given": is_prior_given,
        "to_uniform": correction / (prior + 1 / len(targets)),  # One more row of each class avoids dividing by zero.
        "overconfidence": float(overconfidence),
        "clusters": clusters[others],
        "is_repeat": is_repeat[others],
    }


def familiarity(reference: Reference, X: Activations, proba: np.ndarray) -> np.ndarray:
    """Return the conformal p-value of each new row. `proba` holds the rows' calibrated probabilities."""
    scores = nonconformity_scores(reference["scorer"], features_of_new_rows(reference, X, proba))
    return conformal_p_values(scores, reference["scores"])


def features_of_new_rows(reference: Reference, X: Activations, proba: np.ndarray) -> RowFeatures:
    """Return the `row_features` of new rows, after checking that they have the blocks that the reference had."""
    if reference["scorer"]["blocks"]:
        if not X.block_names:
            raise ValueError(
                "The policy was fitted with hidden layers and needs them to compare new rows with the hold-out set, "
                "but these rows have only logits. Extract them as the hold-out set was extracted, or fit the policy "
                "on logits alone."
            )
        reference["schema"].check(X.schema)
    return row_features(reference["scorer"], X, np.log(proba))


def drift_features(model: NonconformityModel, features: RowFeatures) -> np.ndarray:
    """Return the columns whose distributions a drift check compares: log-entropy, novelty and block summaries."""
    columns = [features.log_entropy]
    if model["blocks"]:
        columns += [novelty(model, features.summaries), features.summaries]
    return np.column_stack(columns).astype(np.float32)


def drift_feature_names(model: NonconformityModel) -> list[str]:
    """Return what each column of the `drift_features` measures, in words."""
    names = ["the entropy of the prediction"]
    if model["blocks"]:
        names.append("the novelty of the hidden layers")
    for block in model["blocks"]:
        names += [f"the {summary} of the block {block!r}" for summary in ("mean", "principal norm", "norm")]
    return names


def input_clusters(X: Activations) -> np.ndarray:
    """Return a number for each row, which is the same for rows that are equal or nearly so."""
    originals, _ = with_near_copies(X, np.ones(len(X)), None)
    _, keys = content_keys(X)
    return find_clusters(keys, originals)


def as_activations(calibrator: BaseEstimator, X: Activations | ArrayLike) -> Activations:
    """Return X as Activations. A plain array is read as the fitted calibrator reads it: as logits, or as one block."""
    source = source_of(X)
    if isinstance(source, Activations):
        return source
    if last_step(calibrator).schema_.n_logits is None:
        return Activations(blocks={"features": X})
    return Activations(logits=X)


def weights_for_prior(targets: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return row weights that sum to one, under which the classes that occur have the frequencies of `prior`.

    Rows of no class keep their share.
    """
    weights = np.full(len(targets), 1 / len(targets))
    has_class = targets >= 0
    columns = targets[has_class]
    of_classes = np.maximum(prior[columns], MIN_FREQUENCY) / np.bincount(columns)[columns]
    weights[has_class] = has_class.mean() * of_classes / of_classes.sum()
    return weights


def rescaled_confidence(proba: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return the probability of each row's predicted class, once `proba * factors` is normalised to sum to one."""
    return proba.max(axis=1) * factors[proba.argmax(axis=1)] / (proba @ factors)


def _fit_model_on_some_rows(
    calibrator: BaseEstimator, X: Activations, proba: np.ndarray, targets: np.ndarray, clusters: np.ndarray
) -> tuple[NonconformityModel, np.ndarray, np.ndarray]:
    """Fit the nonconformity model on a random part of the rows, with each input once and no rows of no class.

    Return the model, whether each row is left for the reference, and whether the model was given its input. Every row
    has the same chance to be left, so a common input keeps its share. The hidden layers are used only if both X and the
    calibrator's own rows have them. Otherwise there is nothing to fit, and all rows are left.
    """
    fitted_schema = getattr(steps_of(calibrator)[0], "schema_", X.schema)
    if X.block_names and fitted_schema.block_sizes:
        first_rows = np.sort(first_row_per_cluster(clusters, np.arange(len(X))))
        random = np.random.default_rng(0)
        chosen = random.permutation(first_rows)[: min(int(_MODEL_SHARE * len(first_rows)), _MAX_MODEL_ROWS)]
        is_in_model = np.isin(clusters, clusters[chosen])
        is_left = random.random(len(X)) >= len(chosen) / len(first_rows)
        is_left[first_rows] = ~is_in_model[first_rows]
        model_rows = np.sort(chosen[targets[chosen] >= 0])
        if len(model_rows):
            model = fit_nonconformity_model(X[model_rows], np.log(proba[model_rows]))
            if model["blocks"]:
                return model, is_left, is_in_model
    return {"blocks": {}}, np.ones(len(X), bool), np.zeros(len(X), bool)


def _are_likely_copies(clusters: np.ndarray, is_repeat: np.ndarray) -> np.ndarray:
    """Return which repeats of fitted rows are likely to be mere copies, which would look too familiar.

    They are, if a third of the other inputs repeat too, and they come not much more often than those do.
    """
    counts = np.bincount(clusters)
    of_others = counts[np.unique(clusters[~is_repeat])]
    if not len(of_others) or np.mean(of_others > 1) < 1 / 3:
        return np.zeros(len(clusters), bool)
    return is_repeat & (counts[clusters] <= 2 * np.median(of_others))


def _given_prior(calibrator: BaseEstimator) -> np.ndarray:
    """Return the calibrator's `class_prior` as frequencies in the order of its `classes_`."""
    labels = calibrator.column_labels_
    in_network_order = resolve_prior(calibrator.class_prior, labels, calibrator.schema_.class_names)
    return in_network_order[np.argsort(labels)]


def _fit_class_correction(proba: np.ndarray, weights: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return a factor for each class's probability, after which its weighted mean equals the class's frequency.

    Methods such as temperature scaling leave a bias for each class, which a drift check would mistake for label
    shift. Each factor is pulled towards one with the weight of a single row.
    """
    n_classes = proba.shape[1]
    one_row = 1 / max(len(targets), 1)
    frequencies = np.bincount(targets, weights, n_classes) + one_row
    correction = np.ones(n_classes)
    for _ in range(_MAX_CORRECTION_STEPS):
        row_totals = proba @ correction
        mean_proba = correction * ((weights / row_totals) @ proba + one_row)
        correction *= frequencies / mean_proba
        if np.abs(frequencies - mean_proba).max() < _CORRECTION_TOLERANCE:
            break
    return correction

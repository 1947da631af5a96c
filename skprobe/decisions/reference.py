"""What a policy keeps of its set-aside rows, to compare new rows with: a few numbers for each, and no features."""

from typing import Any

import numpy as np

from skprobe.activations import Activations
from skprobe.calibrators.class_prior import resolve_prior
from skprobe.calibrators.pipelines import last_step, steps_of
from skprobe.common.arrays import spread_over
from skprobe.decisions.class_mix import class_weights, fit_correction
from skprobe.decisions.familiarity import Signs, fit_scorer, measure, novelty, p_values, strangeness
from skprobe.rows.validation import source_of

Reference = dict[str, Any]

_MOST_ROWS = 5000  # A served model compares each row with them all.
_SCORER_SHARE = 0.25
_MOST_SCORER_ROWS = 512


def fit_reference(calibrator: Any, X: Any, proba: np.ndarray, targets: np.ndarray) -> Reference:
    """The rows are independent, and new to the calibrator. Some fit the scorer, and are then left out."""
    X = as_activations(calibrator, X)
    first = getattr(steps_of(calibrator)[0], "schema_", X.schema)
    reads_blocks = bool(X.block_names and first.block_sizes)
    shuffled = np.random.default_rng(0).permutation(len(X))
    n_own = min(int(_SCORER_SHARE * len(X)), _MOST_SCORER_ROWS) if reads_blocks else 0
    own = np.sort(shuffled[:n_own])
    scorer = fit_scorer(X[own], np.log(proba[own])) if n_own else {"blocks": {}}
    others = np.sort(shuffled[n_own:] if scorer["blocks"] else shuffled)
    rows = others[spread_over(len(others), _MOST_ROWS)]
    signs = measure(scorer, X[rows], np.log(proba[rows]))
    prior = _expected_prior(last_step(calibrator), targets)
    weights = class_weights(targets, prior)
    correction = fit_correction(proba, weights, targets)
    return {
        "scorer": scorer,
        "schema": X.schema,
        "scores": strangeness(scorer, signs),
        "signals": signals(scorer, signs),
        "targets": targets[rows],
        "predicted": proba[rows].argmax(axis=1),
        "prior": prior,
        "is_prior_given": getattr(last_step(calibrator), "class_prior", None) is not None,
        "to_uniform": correction / (prior + 1 / len(targets)),  # Factors of the probabilities.
        "overconfidence": _overconfidence(proba, correction, targets, weights),
    }


def familiarity(reference: Reference, X: Activations, proba: np.ndarray) -> np.ndarray:
    return p_values(strangeness(reference["scorer"], signs_of(reference, X, proba)), reference["scores"])


def signs_of(reference: Reference, X: Activations, proba: np.ndarray) -> Signs:
    if reference["scorer"]["blocks"]:
        if not X.block_names:
            raise ValueError(
                "The policy was fitted with hidden layers, and needs them to judge inputs. Give it rows that were "
                "extracted like the hold-out set, or fit it on the logits alone."
            )
        reference["schema"].check(X.schema)
    return measure(reference["scorer"], X, np.log(proba))


def signals(scorer: dict[str, Any], signs: Signs) -> np.ndarray:
    """A column for each number whose distribution a check watches."""
    columns = [signs.doubt, novelty(scorer, signs.summaries), signs.summaries] if scorer["blocks"] else [signs.doubt]
    return np.column_stack(columns).astype(np.float32)


def as_activations(calibrator: Any, X: Any) -> Activations:
    """A plain array is what the calibrator takes it for: logits, or else one block."""
    source = source_of(X)
    if isinstance(source, Activations):
        return source
    has_logits = last_step(calibrator).schema_.n_logits is not None
    return Activations(logits=X) if has_logits else Activations(blocks={"features": X})


def _expected_prior(calibrator: Any, targets: np.ndarray) -> np.ndarray:
    """The class frequencies that the probabilities are meant for, in the order of `classes_`."""
    if getattr(calibrator, "class_prior", None) is None:
        return np.bincount(targets, minlength=len(calibrator.classes_)) / len(targets)
    labels = calibrator.column_labels_
    return resolve_prior(calibrator.class_prior, labels, calibrator.schema_.class_names)[np.argsort(labels)]


def _overconfidence(proba: np.ndarray, correction: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    predicted = proba.argmax(axis=1)
    confidence = proba.max(axis=1) * correction[predicted] / (proba @ correction)
    return float(np.average(confidence - (predicted == targets), weights=weights))

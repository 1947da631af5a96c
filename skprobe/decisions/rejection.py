"""Turn unfamiliar rows away before accepting, which helps where rows of no class get confident predictions.

The score is that of `familiarity`, but it is computed from the network's own logits, and is fitted on the planning
rows. So the rule is fixed before any threshold row is seen, and the bound on the error rate stays exact.
"""

from typing import TypedDict

import numpy as np

from skprobe.activations import Activations
from skprobe.common.arrays import spread_over
from skprobe.decisions.acceptance import Predictions
from skprobe.decisions.familiarity import (
    NonconformityModel,
    conformal_p_values,
    fit_nonconformity_model,
    nonconformity_scores,
    row_features,
)

_MIN_ROWS = 50
_MAX_MODEL_ROWS = 512
_KEPT_SHARES = (0.995, 0.99, 0.98, 0.95, 0.9, 0.8)  # Each limit that is tried keeps this share of the ordinary rows.
_MARGIN = 0.7  # A test passes at about this share of max_error, when it has some hundreds of rows.
_MIN_GAIN = 0.02  # A limit must promise to accept this much more of all rows, or the simpler policy is kept.


class Rejection(TypedDict):
    """Rows whose nonconformity score is above the `limit` are never accepted. Saved policies store these keys."""

    scorer: NonconformityModel
    limit: np.ndarray  # Its shape is (1,).


def plan_rejection(
    X: Activations, predictions: Predictions, is_unknown: np.ndarray, max_error: float
) -> Rejection | None:
    """Return the rule under which the most planning rows could be accepted, or None if no rule is clearly of use."""
    known = np.flatnonzero(~is_unknown)
    if len(known) < _MIN_ROWS or X.schema.n_logits is None:
        return None
    ordinary = X[known[spread_over(len(known), min(len(known) // 2, _MAX_MODEL_ROWS))]]
    scorer = fit_nonconformity_model(ordinary, ordinary.shifted_logits())
    scores = _scores(scorer, X)
    limits = np.quantile(scores[known], _KEPT_SHARES)
    counts = [_n_acceptable(predictions.take(scores <= limit), max_error) for limit in limits]
    if max(counts) < _n_acceptable(predictions, max_error) + _MIN_GAIN * len(X):
        return None
    return {"scorer": scorer, "limit": limits[[np.argmax(counts)]]}


def is_kept(rejection: Rejection, X: Activations) -> np.ndarray:
    """Return whether each row is familiar enough to be accepted."""
    if rejection["scorer"]["blocks"] and not X.block_names:
        raise ValueError(
            "This policy accepts only rows whose hidden layers look familiar, but these rows have only logits. "
            "Extract them as the hold-out set was extracted, or fit the policy on logits alone."
        )
    # Among one reference score, the p-value is 1 up to that score. A served model makes the same comparison.
    return conformal_p_values(_scores(rejection["scorer"], X), rejection["limit"]) == 1


def _scores(scorer: NonconformityModel, X: Activations) -> np.ndarray:
    return nonconformity_scores(scorer, row_features(scorer, X, X.shifted_logits()))


def _n_acceptable(predictions: Predictions, max_error: float) -> int:
    """Return the most rows, from the most confident down, whose error rate is safely below the bound."""
    n_wrong = predictions.is_wrong[np.argsort(-predictions.confidences)].cumsum()
    n_rows = np.arange(1, len(n_wrong) + 1)
    return int(n_rows[n_wrong <= _MARGIN * max_error * n_rows].max(initial=0))

"""Estimate how many rows a DecisionPolicy would accept, from the scored predictions and without fitting again."""

import numpy as np

from skprobe.common.statistics import first_row_per_cluster
from skprobe.decisions.acceptance import acceptance_thresholds
from skprobe.evaluation.breakdown import MAX_ERRORS

MAX_POLICY_ROWS = 20_000  # More rows than this take time, and hardly change the share accepted.
_N_DRAWS = 20  # Four further draws in five fall between the second least and the second greatest of these.


def accepted_shares(
    confidence: np.ndarray, hits: np.ndarray, clusters: np.ndarray, n_policy_rows: int, threshold_share: float
) -> np.ndarray:
    """Return the share of the rows that a policy accepts, for each of several draws and each of MAX_ERRORS.

    Each draw stands for another hold-out set of `n_policy_rows` independent rows, which are drawn with replacement.
    The draws are the same for every method, so the methods can be compared draw by draw.
    """
    random = np.random.default_rng(0)
    independent_rows = first_row_per_cluster(clusters, random.permutation(len(clusters)))
    n_threshold_rows = max(1, int(threshold_share * n_policy_rows))
    # Acceptance looks only at the top class. So it gets one column, and a wrong row's label is some other column.
    proba = confidence[:, None]
    targets = (hits == 0).astype(int)
    thresholds = np.empty((_N_DRAWS, len(MAX_ERRORS)))
    for draw in range(_N_DRAWS):
        rows = random.choice(independent_rows, n_policy_rows)[:n_threshold_rows]
        for index, max_error in enumerate(MAX_ERRORS):
            (thresholds[draw, index],) = acceptance_thresholds(proba[rows], targets[rows], max_error)
    return 1 - np.sort(confidence).searchsorted(thresholds) / len(confidence)

"""Tests of independent new rows against a reference. Each gives a p-value that allows for the reference's noise."""

import numpy as np
from scipy import sparse, stats
from scipy.sparse.linalg import splu

_DRAWS = 999
_LEAST_ROWS = 10
_RIDGE = 0.1  # In rows. It matters only for classes that the classifier cannot tell apart.


def mix_p_value(new: np.ndarray, reference: np.ndarray, weights: np.ndarray, n_classes: int) -> float:
    """Whether two sets of classes have the same frequencies: a permutation test of the chi-square statistic.

    A weighted reference counts as Kish's effective number of rows. Its weights sum to one.
    """
    of_new = np.bincount(new, minlength=n_classes)
    totals = of_new + np.rint(np.bincount(reference, weights, n_classes) / (weights @ weights)).astype(int)
    used = totals > 0
    draws = np.random.default_rng(0).multivariate_hypergeometric(totals[used], len(new), _DRAWS)
    expected = totals[used] * len(new) / totals.sum()
    distances = (np.square(np.vstack([of_new[used], draws]) - expected) / expected).sum(axis=1)
    return float(np.mean(distances >= distances[0] * (1 - 1e-9)))


def inputs_p_value(
    new: np.ndarray,
    new_predicted: np.ndarray,
    reference: np.ndarray,
    predicted: np.ndarray,
    targets: np.ndarray,
    prior: np.ndarray,
) -> float:
    """Whether the mean rank of any column differs from the reference's, once that is reweighted to `prior`.

    Each row's ranks first lose an offset for its predicted class, chosen so that every true class is left with a
    mean of about zero. Any mix of classes then has that mean too, so an error in `prior` hardly counts.
    """
    if min(len(new), len(reference)) < _LEAST_ROWS:
        return 1.0
    ranks = stats.rankdata(np.vstack([reference, new]), axis=0) / (len(reference) + len(new))
    of_reference, of_new = np.split(ranks - ranks[: len(reference)].mean(axis=0), [len(reference)])
    counts = np.bincount(targets, minlength=len(prior))
    offsets = _offsets(of_reference, predicted, targets, counts)
    of_reference = of_reference - offsets[predicted]
    of_new = of_new - offsets[new_predicted]
    weights = prior[targets] / counts[targets]
    differences = of_new.mean(axis=0) - weights @ of_reference
    reference_share = np.sum(prior**2 / np.maximum(counts, 1))
    variances = np.maximum(of_new.var(axis=0, ddof=1), weights @ of_reference**2)
    reference_noise = np.maximum(variances * reference_share, weights**2 @ of_reference**2)
    errors = np.sqrt(variances / len(new) + reference_noise)
    largest = np.max(np.abs(differences) / np.maximum(errors, 1e-9))
    freedom = max(min(len(new), 1 / reference_share) - 1, 1)
    return float(min(1, 2 * new.shape[1] * stats.t.sf(largest, freedom)))


def excess_p_value(n_failed: int, n_rows: int, promised: float, n_reference: float) -> float:
    """Whether more rows fail than the promised share, which a threshold from `n_reference` rows keeps only roughly."""
    if not n_rows:
        return 1.0
    return float(stats.betabinom.sf(n_failed - 1, n_rows, promised * n_reference + 1, (1 - promised) * n_reference + 1))


def _offsets(values: np.ndarray, predicted: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Solves for each true class: the mean of `offsets[predicted]` is the mean of `values`."""
    rows = np.arange(len(targets))
    shape = len(counts), len(targets)
    by_label = sparse.csr_array((1 / np.sqrt(counts[targets]), (targets, rows)), shape)
    confusion = by_label @ sparse.csr_array((np.ones(len(targets)), (predicted, rows)), shape).T
    normal = confusion.T @ confusion + _RIDGE * sparse.eye_array(len(counts))
    return splu(normal.tocsc()).solve(confusion.T @ (by_label @ values))

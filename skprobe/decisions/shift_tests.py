"""Two-sample tests of new rows against the reference. Each p-value allows for the sampling noise of both.

- "unknown": the share of rows that are labelled as of no class has changed. This runs only if either set has some.
- "inputs": the bulk of the inputs has changed, by more than a change of class frequencies explains.
- "unfamiliar": more rows are unfamiliar, which finds a few strange rows among many ordinary ones.
- "class mix": the class frequencies have changed, which is called label shift.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse, stats
from scipy.sparse.linalg import splu

from skprobe.decisions.class_frequencies import class_shares, expected_frequencies, shrunk
from skprobe.decisions.drift_samples import Sample
from skprobe.decisions.reference import Reference, weights_for_prior

_MIN_ROWS_FOR_T_TEST = 10
_N_PERMUTATIONS = 999
_RIDGE = 0.1  # Its unit is rows. It matters only for classes that the classifier cannot tell apart.
_TAIL_SHARE = 0.1  # The test of unfamiliar rows looks at this share of the rows. The test of the inputs sees the rest.


class TestedRows(NamedTuple):
    """The new rows or the reference rows, as the tests see them."""

    features: np.ndarray  # The `drift_features`, of shape (n_rows, n_features).
    scores: np.ndarray  # The nonconformity scores.
    predicted: np.ndarray
    targets: np.ndarray | None  # The column of each label, which is -1 for a row of no class.
    size: float  # How many independent rows these are worth.

    def of(self, sample: Sample) -> Self:
        """Return the rows of a sample."""
        rows = sample.rows
        targets = None if self.targets is None else self.targets[rows]
        return type(self)(self.features[rows], self.scores[rows], self.predicted[rows], targets, sample.size)

    @property
    def worth(self) -> float:
        """The share of an independent row that each row is worth."""
        return self.size / len(self.scores)

    @property
    def unknown_share(self) -> float:
        """The share of the rows that are of no class. It needs labels."""
        assert self.targets is not None
        return float(np.mean(self.targets < 0))


class Shift(NamedTuple):
    """What the tests found. `DriftCheck` explains the p-values and the sizes."""

    p_values: dict[str, float]
    sizes: dict[str, float]
    feature: int  # The feature that changed most. One past the last stands for whether the prediction is right.


def shift_between(reference: Reference, new: TestedRows, old: TestedRows, frequencies: np.ndarray) -> Shift:
    """Run the tests. `old` holds reference rows, and `frequencies` are those of the new rows' classes."""
    assert old.targets is not None
    expected = expected_frequencies(reference)
    likely = shrunk(frequencies, new.size, towards=expected)
    if reference["is_prior_given"]:
        weights_before = weights_for_prior(old.targets, expected)
        weights_now = weights_for_prior(old.targets, likely)
    else:
        weights_before = np.full(len(old.targets), 1 / len(old.targets))
        weights_now = weights_for_prior(old.targets, class_shares(old.targets, len(likely)) * likely / expected)

    inputs_p_value, inputs_size, feature = _input_shift(new, old, frequencies, weights_before)
    unfamiliar_p_value, excess = _excess_of_unfamiliar_rows(new, old, weights_now)
    mix_p_value = _label_shift_p_value(new, old, weights_before, len(likely))
    p_values = {"inputs": inputs_p_value, "unfamiliar": unfamiliar_p_value, "class mix": mix_p_value}
    sizes = {"inputs": inputs_size, "unfamiliar": excess, "class mix": float(np.abs(likely - expected).sum() / 2)}
    if has_unknown_labels(new, old):
        p_values["unknown"] = _unknown_share_p_value(new, old)
        sizes["unknown"] = new.unknown_share - old.unknown_share
    return Shift(p_values, sizes, feature)


def has_unknown_labels(new: TestedRows, old: TestedRows) -> bool:
    """Tell whether the new rows have labels, and a row of either set is of no class."""
    return new.targets is not None and new.unknown_share + old.unknown_share > 0


def _unknown_share_p_value(new: TestedRows, old: TestedRows) -> float:
    """Test whether rows of no class are as frequent as before, with Fisher's exact test."""
    counts = [_whole_counts(rows.size * np.array([rows.unknown_share, 1 - rows.unknown_share])) for rows in (new, old)]
    return float(stats.fisher_exact(counts).pvalue)


def _label_shift_p_value(new: TestedRows, old: TestedRows, old_weights: np.ndarray, n_classes: int) -> float:
    """Test whether the labels, or else the predictions, are as frequent as before, with the chi-square statistic.

    `old_weights` sum to one, so dividing by the sum of their squares scales them to Kish's effective sample size.
    """
    new_classes, old_classes = new.predicted, old.predicted
    if new.targets is not None and old.targets is not None:
        new_classes, old_classes = new.targets, old.targets
    # Rows of no class are counted in a first bin, which is dropped. Their share has a test of its own.
    new_counts = np.bincount(new_classes + 1, minlength=n_classes + 1)[1:] * new.worth
    old_counts = np.bincount(old_classes + 1, old_weights, n_classes + 1)[1:] * old.worth / (old_weights @ old_weights)
    counts = _permuted_counts(new_counts, old_counts)
    totals = _whole_counts(new_counts) + _whole_counts(old_counts)
    return _share_at_least_first((np.square(counts) / np.maximum(totals, 1)).sum(axis=1))


def _excess_of_unfamiliar_rows(new: TestedRows, old: TestedRows, old_weights: np.ndarray) -> tuple[float, float]:
    """Test whether the new rows have more than their share of the least familiar rows, and estimate the excess.

    A row in the tail gets a point, and another whenever the share of rows that are as strange falls by a factor of
    the square root of two. The statistic is the new rows' total: a log-rank test of the tail, which needs no choice
    of one limit. The excess is the largest share of the new rows that must be of another kind to explain a gap.
    """
    scores = np.r_[new.scores, old.scores]
    tail_shares = stats.rankdata(-scores) / len(scores)
    points = np.ceil(2 * np.log2(_TAIL_SHARE / tail_shares)).clip(min=0).astype(int)
    new_points, old_points = np.split(points, [len(new.scores)])
    n_bins = points.max() + 1
    new_shares = np.bincount(new_points, minlength=n_bins) / len(new_points)
    old_shares = np.bincount(old_points, old_weights, n_bins)

    # If the rows in the tail have larger weights than the others, the reference is worth fewer rows than Kish says.
    tail_weights = old_weights * old_points**2
    typical_weight = max(old_weights @ old_weights, tail_weights @ old_weights / (tail_weights.sum() or 1))
    counts = _permuted_counts(new_shares * new.size, old_shares * old.worth / typical_weight)
    p_value = _share_at_least_first(counts @ np.arange(n_bins))
    excess = np.max(1 - new_shares.cumsum() / np.maximum(old_shares.cumsum(), 1e-9))
    return p_value, max(0.0, float(excess))


def _permuted_counts(new_counts: np.ndarray, old_counts: np.ndarray) -> np.ndarray:
    """Return the new rows' count in each bin: first as it is, and then after each shuffle of the rows of both sets."""
    observed = _whole_counts(new_counts)
    totals = observed + _whole_counts(old_counts)
    permuted = np.random.default_rng(0).multivariate_hypergeometric(totals, observed.sum(), _N_PERMUTATIONS)
    return np.vstack([observed, permuted])


def _whole_counts(counts: np.ndarray) -> np.ndarray:
    """Round counts so that their running total stays right. Rounding each alone would lose all the small ones."""
    return np.diff(np.rint(counts.cumsum()), prepend=0).astype(int)


def _share_at_least_first(statistics: np.ndarray) -> float:
    """Return the p-value of a permutation test, whose first statistic is the observed one."""
    return float(np.mean(statistics >= statistics[0] * (1 - 1e-9)))  # The margin lets ties count despite rounding.


def _input_shift(
    new: TestedRows, old: TestedRows, frequencies: np.ndarray, weights_before: np.ndarray
) -> tuple[float, float, int]:
    """Test whether the mean rank of any feature differs from the old rows', once those have the new `frequencies`.

    Return the p-value, the size of the clearest change, and its feature. Each feature gets a two-sided t test, with
    Bonferroni's correction. First, an offset for each row's label, or else its prediction, is subtracted from its
    ranks, so that every true class has a mean of about zero. Any mixture of classes then has that mean too, so an
    error in `frequencies` hardly matters. Rows of no class are one more class, which comes first.

    With few rows of each class, the offsets are noisy. So a feature must also differ without them, from the old rows
    with `weights_before`.
    """
    assert old.targets is not None
    if min(new.size, old.size) < _MIN_ROWS_FOR_T_TEST:
        return 1.0, 0.5, 0
    n_old = len(old.targets)
    features = np.vstack([old.features, new.features])
    classes = np.r_[old.predicted, new.predicted]
    unknown_share = old.unknown_share
    if new.targets is not None:
        targets = np.r_[old.targets, new.targets]
        features = np.column_stack([features, classes == targets])  # Whether a row is predicted rightly.
        classes = targets
        unknown_share = new.unknown_share
    prior = np.r_[unknown_share, (1 - unknown_share) * frequencies]
    classes = classes + 1
    old_targets = old.targets + 1

    ranks = stats.rankdata(features, axis=0) / len(features)
    ranks -= ranks[:n_old].mean(axis=0)
    plain_differences = ranks[n_old:].mean(axis=0) - weights_before @ ranks[:n_old]
    plain_variances = ranks.var(axis=0) * (1 / new.size + weights_before @ weights_before / old.worth)
    plain_t_values = np.abs(plain_differences) / np.maximum(np.sqrt(plain_variances), 1e-9)

    class_counts = np.bincount(old_targets, minlength=len(prior))
    ranks -= _class_offsets(ranks[:n_old], classes[:n_old], old_targets, class_counts)[classes]
    old_ranks, new_ranks = np.split(ranks, [n_old])
    old_weights = prior[old_targets] / class_counts[old_targets]
    differences = new_ranks.mean(axis=0) - old_weights @ old_ranks

    # Each variance is estimated in two ways, and the larger is kept. A class with no old rows counts as having one.
    inverse_old_size = np.sum(prior**2 / np.maximum(class_counts * old.worth, 1))
    row_variances = np.maximum(new_ranks.var(axis=0, ddof=1), old_weights @ old_ranks**2)
    old_mean_variances = np.maximum(row_variances * inverse_old_size, old_weights**2 @ old_ranks**2 / old.worth)
    standard_errors = np.sqrt(row_variances / new.size + old_mean_variances)

    t_values = np.minimum(np.abs(differences) / np.maximum(standard_errors, 1e-9), plain_t_values)
    feature = int(t_values.argmax())
    degrees_of_freedom = max(min(new.size, 1 / inverse_old_size) - 1, 1)
    p_value = min(1, 2 * len(t_values) * stats.t.sf(t_values[feature], degrees_of_freedom))
    # A difference of mean ranks, plus a half, is the chance that a new row has a higher value than an old one.
    return float(p_value), float(np.clip(0.5 + differences[feature], 0, 1)), feature


def _class_offsets(
    values: np.ndarray, classes: np.ndarray, targets: np.ndarray, class_counts: np.ndarray
) -> np.ndarray:
    """Return offsets such that, within each true class, `offsets[classes]` has about the same mean as `values`.

    This is ridge regression on the confusion matrix of `targets` and `classes`.
    """
    rows = np.arange(len(targets))
    shape = (len(class_counts), len(targets))
    sum_by_target = sparse.csr_array((1 / np.sqrt(class_counts[targets]), (targets, rows)), shape)
    class_indicators = sparse.csr_array((np.ones(len(targets)), (classes, rows)), shape)
    confusion = sum_by_target @ class_indicators.T
    normal_matrix = confusion.T @ confusion + _RIDGE * sparse.eye_array(len(class_counts))
    return splu(normal_matrix.tocsc()).solve(confusion.T @ (sum_by_target @ values))

"""Estimate how many rows a DecisionPolicy would accept, from the scored predictions and without fitting again."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from skprobe.common.statistics import first_row_per_cluster
from skprobe.decisions.acceptance import AcceptanceTest, Predictions

MAX_POLICY_ROWS = 20_000  # More rows than this take time, and hardly change the share accepted.
_N_TRIALS = 20  # Four further trials in five fall between the second least and the second greatest of these.
_CONFIDENCE = 0.9  # This is a policy's default.


@dataclass
class PolicyTrials:
    """Trials of a policy with one method's predictions. They take time, so they run only when they are asked for.

    Each trial stands for another hold-out set of `n_policy_rows` independent rows, which are drawn with replacement.
    Every method gets the same rows, so methods can be compared trial by trial.
    """

    confidence: np.ndarray
    is_wrong: np.ndarray
    units: np.ndarray  # These two are the fields of a policy's `Observations`.
    clusters: np.ndarray
    n_policy_rows: int
    threshold_share: float
    is_acceptable: np.ndarray | None = None  # The rows whose predicted class can be accepted. None stands for all.
    _shares: dict[float, np.ndarray] = field(default_factory=dict)

    def accepted_shares(self, max_error: float) -> np.ndarray:
        """Return the share of all rows that the policy accepts, in each trial."""
        if max_error not in self._shares:
            thresholds = [test.thresholds(max_error)[self._columns] for test in self._tests()]
            self._shares[max_error] = np.array([np.mean(self.confidence >= each) for each in thresholds])
        return self._shares[max_error]

    @cached_property
    def _columns(self) -> np.ndarray:
        """One bound covers all classes that can be accepted, so they count as the column 0, and any others as 1."""
        if self.is_acceptable is None:
            return np.zeros(len(self.confidence), int)
        return np.where(self.is_acceptable, 0, 1)

    def _tests(self) -> Iterator[AcceptanceTest]:
        """Yield each trial's test. As in a policy, a threshold must pass both with repeated rows and without them."""
        random = np.random.default_rng(0)
        shuffled = random.permutation(len(self.clusters))
        distinct_rows = first_row_per_cluster(self.clusters, shuffled)
        repeats = np.setdiff1d(first_row_per_cluster(self.units, shuffled), distinct_rows)
        n_threshold_rows = max(1, int(self.threshold_share * self.n_policy_rows))
        n_repeats = round(len(repeats) * n_threshold_rows / len(distinct_rows))
        predictions = Predictions(self.confidence, self._columns, self.is_wrong)
        for _ in range(_N_TRIALS):
            thresholds, planning = np.split(random.choice(distinct_rows, self.n_policy_rows), [n_threshold_rows])
            samples = [predictions.take(thresholds)]
            if n_repeats:
                samples.append(predictions.take(np.concatenate([thresholds, random.choice(repeats, n_repeats)])))
            yield AcceptanceTest(
                samples=samples,
                planning=predictions.take(planning),
                rows_per_row=n_threshold_rows / max(len(planning), 1),
                floors=np.array([0, np.inf]),
                confidence=_CONFIDENCE,
                by_class=False,
            )

"""The results of every method on one set of scored rows."""

from collections.abc import Mapping
from types import MappingProxyType

import numpy as np

from skprobe.common.arrays import row_chunks
from skprobe.evaluation.breakdown import MAX_ERRORS, DecisionFigures, mean_set_size
from skprobe.evaluation.field_figures import bootstrap, figure_of, percentile_interval
from skprobe.evaluation.policy_trials import MAX_POLICY_ROWS, PolicyTrials
from skprobe.evaluation.significance import MIN_CLUSTERS, Interval, paired_interval
from skprobe.evaluation.splits import LabelledSet
from skprobe.reporting.tables import Figures
from skprobe.rows.traits import RowTraits
from skprobe.scoring.calibration_error import noise_floor
from skprobe.scoring.predictions import LabelledPredictions, ResponsePredictions

# On a large test set, even the chance difference between two fits of one method is significant. Half a percent of
# the NLL is more than that, and less than any gain that is worth serving.
_MIN_GAIN = 0.005


class Outcome:
    """The results of every method on one set of rows.

    It keeps a few numbers for each row and method, and not the tables of probabilities. NLL is the negative
    log-likelihood.
    """

    # The pickles of versions 0.1 and 0.2 lack these attributes.
    traits = RowTraits()
    figure: str | None = None
    n_inputs: int | None = None
    n_unknown = 0
    n_policy_rows: int | None = None
    columns: np.ndarray | None = None
    _trials: Mapping[str, PolicyTrials] = MappingProxyType({})

    def __init__(self, scored: LabelledSet, holdout: LabelledSet, weights: np.ndarray | None) -> None:
        self.traits = holdout.traits
        self.figure = figure_of(holdout)
        self.weights = weights
        self.n_inputs = scored.n_inputs
        self.n_rows = len(scored.X)
        self.n_unknown = scored.n_unknown
        self.columns = scored.columns
        self.clusters = scored.clusters
        # A policy would be fitted on the hold-out set, but a trial cannot draw more rows than were scored.
        self.n_policy_rows = min(holdout.observations.n_clusters, scored.observations.n_clusters, MAX_POLICY_ROWS)
        self._class_names = holdout.class_names
        self._network = np.ones(self.n_rows, np.intp)  # This is the class that the network claims for each row.
        if self.traits.predicts_class:
            for rows in row_chunks(self.n_rows, scored.X.schema.n_logits or 1):
                self._network[rows] = scored.X.shifted_logits(rows).argmax(axis=1)
        # The keys of all these dicts are the names of the methods.
        self._metrics: dict[str, Figures] = {}
        self._losses: dict[str, dict[str, np.ndarray]] = {}
        self._figure_draws: dict[str, np.ndarray] = {}
        self._seconds: dict[str, float] = {}
        self.answers: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # Each row's confidence, and 1 if it is right.
        self._set_sizes: dict[str, float] = {}
        # Versions 0.1 and 0.2 filled this in. Since then it holds only None, where no policy can be tried, and
        # `decision_figures` computes the figures when they are needed.
        self.decisions: dict[str, DecisionFigures | None] = {}

    @property
    def n_clusters(self) -> int:
        """The number of independent rows. A group, or a row with its copies, counts as one."""
        return int(self.clusters.max()) + 1

    @property
    def has_intervals(self) -> bool:
        """Whether there are enough independent rows to say how large the noise is."""
        return self.n_clusters >= MIN_CLUSTERS

    @property
    def methods(self) -> list[str]:
        return list(self._metrics)

    def add(self, method: str, predictions: LabelledPredictions, scored: LabelledSet, seconds: float) -> None:
        """Score a method's predictions for the scored set. `seconds` is how long one fit of the method took."""
        if not self.traits.predicts_class:
            predictions = ResponsePredictions.of(predictions)
        if self.figure is not None:
            self._figure_draws[method] = bootstrap(self.figure, predictions, scored, self._class_names)
        is_right = predictions.hits == 1
        network_is_right = self._network == predictions.columns
        self._metrics[method] = {
            "nll": predictions.nll(),
            "brier": predictions.brier(),
            "accuracy": predictions.accuracy(),
            "auc": predictions.auc(),
            "ece": predictions.ece(),
            "smooth_ece": predictions.smooth_ece(),
            "ks": predictions.ks(),
            "aurc": predictions.aurc(),
            "ece_floor": noise_floor(predictions.confidence),
            "changed": int((predictions.predicted != self._network).sum()),
            "changed_for_better": int((is_right & ~network_is_right).sum()),
            "changed_for_worse": int((network_is_right & ~is_right).sum()),
        }
        self._losses[method] = {
            "nll": predictions.log_losses,
            "brier": predictions.brier_losses,
            "accuracy": predictions.hits,
        }
        self._seconds[method] = seconds
        self.answers[method] = (predictions.confidence, predictions.hits)
        if not self.traits.can_bound_errors:
            self.decisions[method] = None
        elif self.n_clusters > 1:
            self._set_sizes[method] = mean_set_size(predictions, self.clusters)

    def add_trials(
        self, method: str, scored: LabelledSet, unknown_confidence: np.ndarray, threshold_share: float
    ) -> None:
        """Prepare trials of a policy with a method that has been added. A row of no class is wrong if accepted."""
        assert self.n_policy_rows is not None
        confidence, hits = self.answers[method]
        confidence = np.concatenate([confidence, unknown_confidence])
        trials = PolicyTrials(
            confidence=confidence,
            is_wrong=np.concatenate([hits == 0, np.ones(self.n_unknown, bool)]),
            units=scored.observations.units,
            clusters=scored.observations.clusters,
            n_policy_rows=self.n_policy_rows,
            threshold_share=threshold_share,
            # A policy accepts only the responses that it thinks right.
            is_acceptable=None if self.traits.predicts_class else confidence > 0.5,
        )
        self._trials = {**self._trials, method: trials}

    def all_answers(self, method: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the confidence, the hits and the clusters of all rows. Those of no class come last, and are wrong."""
        trials = self._trials[method]
        return trials.confidence, np.where(trials.is_wrong, 0.0, 1.0), trials.clusters

    def accepted_shares(self, method: str, max_error: float) -> np.ndarray:
        """Return the share that a policy accepts in each trial. Version 0.2 kept only a mean, and 0.1 nothing."""
        if method not in self.decisions:
            return self._trials[method].accepted_shares(max_error)
        figures = self.decisions[method]
        return np.array([np.nan if figures is None else figures["accepted"][MAX_ERRORS.index(max_error)]])

    def decision_figures(self, method: str) -> DecisionFigures | None:
        """Return what a policy would give with this method, or None if the rows are one cluster."""
        if method in self.decisions:
            return self.decisions[method]
        if method not in self._set_sizes:
            return None
        accepted = [float(self.accepted_shares(method, max_error).mean()) for max_error in MAX_ERRORS]
        return {"set_size": self._set_sizes[method], "accepted": accepted}

    def scores(self, method: str) -> Figures:
        """Return the method's metrics, and its differences from the baseline with their 95% intervals."""
        scores = dict(self._metrics[method])
        metrics = list(self._losses[method])
        if self.figure is not None:
            scores[self.figure] = self.figure_interval(method).mean
            metrics.append(self.figure)
        for metric in metrics:
            difference = self.difference(metric, method, self.traits.baseline)
            scores[f"{metric}_difference"] = difference.mean
            scores[f"{metric}_interval"] = [difference.low, difference.high]
        scores["fit_seconds"] = self._seconds[method]
        return scores

    def nll(self, method: str) -> float:
        return float(self._metrics[method]["nll"])

    def figure_interval(self, method: str) -> Interval:
        """Return the figure that the task's field reports, with its 95% interval."""
        return percentile_interval(self._figure_draws[method])

    def mean_confidence(self, method: str) -> float:
        confidence, _ = self.answers[method]
        return float(confidence.mean())

    def gain(self, method: str, other: str) -> float:
        """Return how much lower the NLL of `method` is than that of `other`, as a share of the latter."""
        if self.nll(other) == 0:
            return 0.0
        return 1 - self.nll(method) / self.nll(other)

    def difference(self, metric: str, method: str, other: str, level: float = 0.95) -> Interval:
        """Return the metric of `method` minus that of `other`, with a paired confidence interval."""
        if metric == self.figure:
            return percentile_interval(self._figure_draws[method] - self._figure_draws[other], level)
        with np.errstate(invalid="ignore"):  # Both losses may be infinite.
            differences = self._losses[method][metric] - self._losses[other][metric]
        return paired_interval(differences, self.clusters, self.weights, level)

    def verdict(self, method: str | None, other: str | None = None) -> str:
        """Return "better", "worse" or "no clear difference", for the NLL against that of `other` or the baseline."""
        other = other or self.traits.baseline
        if method is not None and self.has_intervals and abs(self.gain(method, other)) >= _MIN_GAIN:
            difference = self.difference("nll", method, other)
            if difference.high < 0:
                return "better"
            if difference.low > 0:
                return "worse"
        return "no clear difference"

"""The results of `compare`: an `Outcome` for each set of scored rows, and the `Comparison` that the user gets."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from skprobe.common.arrays import row_chunks
from skprobe.evaluation.breakdown import DecisionFigures, decision_figures
from skprobe.evaluation.migration import with_later_attributes
from skprobe.evaluation.significance import Interval, paired_interval
from skprobe.evaluation.splits import LabelledSet
from skprobe.reporting.tables import Figures, Setup, Summary, as_html, as_text
from skprobe.scoring.calibration_error import noise_floor
from skprobe.scoring.contributions import Contributions
from skprobe.scoring.predictions import LabelledPredictions

BASELINE = "temperature"  # Every method is compared with this one.
MIN_CLUSTERS = 20  # The log loss is so skewed that an interval over fewer rows or groups cannot be trusted.

# On a large test set, even the chance difference between two fits of one method is significant. Half a percent of
# the NLL is more than that, and less than any gain that is worth serving.
_MIN_GAIN = 0.005


class Outcome:
    """The results of every method on one set of rows.

    It keeps a few numbers for each row and method, and not the tables of probabilities. NLL is the negative
    log-likelihood.
    """

    def __init__(self, scored: LabelledSet, weights: np.ndarray | None) -> None:
        self.weights = weights
        self.n_rows = len(scored.X)
        self.clusters = scored.clusters
        chunks = row_chunks(len(scored.X), scored.X.schema.n_logits or 1)
        # This is the class that the network itself predicts for each row.
        self._network = np.concatenate([scored.X.shifted_logits(rows).argmax(axis=1) for rows in chunks])
        # The keys of all these dicts are the names of the methods.
        self._metrics: dict[str, Figures] = {}
        self._losses: dict[str, dict[str, np.ndarray]] = {}
        self._seconds: dict[str, float] = {}
        self.answers: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # Each row's confidence, and 1 if it is right.
        self.decisions: dict[str, DecisionFigures | None] = {}

    @property
    def n_clusters(self) -> int:
        """The number of independent rows. A group, or a row with its copies, counts as one."""
        return int(self.clusters.max()) + 1

    @property
    def methods(self) -> list[str]:
        return list(self._metrics)

    def add(self, method: str, predictions: LabelledPredictions, seconds: float) -> None:
        """Score a method's predictions. `seconds` is how long one fit of the method took."""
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
        self.decisions[method] = decision_figures(predictions, self.clusters)

    def scores(self, method: str) -> Figures:
        """Return the method's metrics, and its differences from the baseline with their 95% intervals."""
        scores = dict(self._metrics[method])
        for metric in self._losses[method]:
            difference = self.difference(metric, method, BASELINE)
            scores[f"{metric}_difference"] = difference.mean
            scores[f"{metric}_interval"] = [difference.low, difference.high]
        scores["fit_seconds"] = self._seconds[method]
        return scores

    def nll(self, method: str) -> float:
        return float(self._metrics[method]["nll"])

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
        with np.errstate(invalid="ignore"):  # Both losses may be infinite.
            differences = self._losses[method][metric] - self._losses[other][metric]
        return paired_interval(differences, self.clusters, self.weights, level)

    def verdict(self, method: str | None, other: str = BASELINE) -> str:
        """Return "better", "worse" or "no clear difference", for the NLL of `method` against that of `other`."""
        if method is not None and self.n_clusters >= MIN_CLUSTERS and abs(self.gain(method, other)) >= _MIN_GAIN:
            difference = self.difference("nll", method, other)
            if difference.high < 0:
                return "better"
            if difference.low > 0:
                return "worse"
        return "no clear difference"


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. It prints as a table, and a notebook shows it as one.

    Attributes
    ----------
    recommended : str
        The name of the method to use: the simplest one that no other method beats.
    notes : list of dict
        Reasons why the table may mislead. Each has a "kind", and a "text" that ends with what to do.
    verdict : "better", "no clear difference" or "worse"
        How probe scaling compares with temperature scaling, by a paired test of the negative log-likelihood (NLL)
        on the first test set.
    advice : str
        A sentence or two on which method to use, and why.
    verdicts : dict of str to str
        The verdict on each test set.
    scores : dict
        `scores[test_set][method]` is a dict of that method's figures, such as "nll".
    """

    recommended: str
    notes: list[dict[str, str]]
    verdict: str
    advice: str
    verdicts: dict[str, str]
    scores: dict[str, dict[str, Figures]]
    _setup: Setup
    _contributions: Contributions | None  # These are of the method that the verdict is about.
    _outcomes: dict[str, Outcome] = field(compare=False)
    _details: dict[str, object] = field(default_factory=dict)  # The further parts of the report, by their JSON keys.

    def to_dict(self) -> dict[str, Any]:
        """Return all results as plain values that JSON can hold. A figure that is not finite becomes None."""
        return json.loads(json.dumps(self._summary(), default=str), parse_constant=lambda constant: None)

    def save_report(self, path: str | os.PathLike[str], title: str = "Calibration report") -> None:
        """Write one self-contained HTML page with the advice, the tables and the plots."""
        from skprobe.reporting.report import write_report  # Imported here, because it loads matplotlib.

        plot_data = {name: outcome.answers for name, outcome in self._outcomes.items()}
        write_report(self._summary(), plot_data, path, title)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "recommended" not in state:  # Version 0.1 wrote this pickle.
            state = with_later_attributes(state)
        vars(self).update(state)

    def __repr__(self) -> str:
        return as_text(self._summary())

    def _repr_html_(self) -> str:
        return as_html(self._summary(), "notebook.html")

    def _summary(self) -> Summary:
        """Return the values from which the JSON, the tables and the report are all made."""
        tests = {
            name: {"n_rows": self._outcomes[name].n_rows, "verdict": self.verdicts[name], "methods": scores}
            for name, scores in self.scores.items()
        }
        return {
            "recommended": self.recommended,
            "notes": self.notes,
            "verdict": self.verdict,
            "advice": self.advice,
            "setup": self._setup,
            "tests": tests,
            "probes": None if self._contributions is None else asdict(self._contributions),
            **self._details,
        }

"""The result of `compare`: scores, paired intervals, and the verdict that follows from them."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from skprobe.common.arrays import row_chunks
from skprobe.evaluation.significance import paired_interval
from skprobe.evaluation.splits import Split
from skprobe.reporting.tables import as_html, as_text
from skprobe.scoring.calibration_error import noise_floor
from skprobe.scoring.contributions import Contributions
from skprobe.scoring.predictions import Predictions

BASELINE = "temperature"

# On a large test set, even the chance difference between two fits of one model is significant. Half a percent
# of NLL is above that, and below any gain that is worth serving.
_LEAST_CHANGE = 0.005
_LEAST_UNITS = 20  # An interval over fewer rows or groups cannot be trusted with a loss this skewed.


class Outcome:
    """Every method's results on one set of rows."""

    def __init__(self, split: Split) -> None:
        self.n_rows = len(split.X)
        self.clusters = split.clusters
        chunks = row_chunks(len(split.X), split.X.schema.n_logits or 1)
        self._network = np.concatenate([split.X.shifted_logits(rows).argmax(axis=1) for rows in chunks])
        self._metrics: dict[str, dict[str, Any]] = {}
        self._losses: dict[str, dict[str, np.ndarray]] = {}
        self._seconds: dict[str, float] = {}
        self.answers: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # Each row's confidence and hit, for the plots.

    def add(self, method: str, predictions: Predictions, seconds: float) -> None:
        names = ("nll", "brier", "accuracy", "auc", "ece", "smooth_ece", "ks", "aurc")
        right = predictions.hits == 1
        was_right = self._network == predictions.columns
        self._metrics[method] = {name: getattr(predictions, name)() for name in names} | {
            "ece_floor": noise_floor(predictions.confidence),
            "changed": int((predictions.proba.argmax(axis=1) != self._network).sum()),
            "changed_for_better": int((right & ~was_right).sum()),
            "changed_for_worse": int((was_right & ~right).sum()),
        }
        self._losses[method] = {
            "nll": predictions.log_losses,
            "brier": predictions.brier_losses,
            "accuracy": predictions.hits,
        }
        self._seconds[method] = seconds
        self.answers[method] = predictions.confidence, predictions.hits

    def scores(self, method: str) -> dict[str, Any]:
        scores = dict(self._metrics[method])
        for name, losses in self._losses[method].items():
            mean, low, high = paired_interval(losses - self._losses[BASELINE][name], self.clusters)
            scores |= {f"{name}_difference": mean, f"{name}_interval": [low, high]}
        return scores | {"fit_seconds": self._seconds[method]}

    def verdict(self, method: str | None) -> str:
        if method is not None and self.clusters.max() + 1 >= _LEAST_UNITS:
            scores = self.scores(method)
            low, high = scores["nll_interval"]
            if abs(scores["nll_difference"]) >= _LEAST_CHANGE * self._metrics[BASELINE]["nll"] and low * high > 0:
                return "better" if high < 0 else "worse"
        return "no clear difference"


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It prints as a table, and shows as one in a notebook.

    Attributes
    ----------
    verdict : "better", "no clear difference" or "worse"
        Probe scaling against temperature scaling, on the paired NLL of the first test set.
    advice : str
        One sentence on what to do.
    verdicts : dict of test set to verdict
    scores : dict of test set to dict of method to dict of figures
    """

    verdict: str
    advice: str
    verdicts: dict[str, str]
    scores: dict[str, dict[str, dict[str, Any]]]
    _setup: dict[str, Any]
    _contributions: Contributions | None
    _outcomes: dict[str, Outcome] = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as plain values that JSON can hold. A figure that is not finite is None."""
        return json.loads(json.dumps(self._summary(), default=str), parse_constant=lambda constant: None)

    def save_report(self, path: str | os.PathLike[str], title: str = "Calibration report") -> None:
        """Write one self-contained HTML page with the verdict, the tables and the plots."""
        from skprobe.reporting.report import write_report  # Here, because it loads matplotlib.

        write_report(self._summary(), {name: outcome.answers for name, outcome in self._outcomes.items()}, path, title)

    def __repr__(self) -> str:
        return as_text(self._summary())

    def _repr_html_(self) -> str:
        return as_html(self._summary(), "notebook.html")

    def _summary(self) -> dict[str, Any]:
        """What the JSON, the tables and the report are all made from."""
        tests = {
            name: {"n_rows": self._outcomes[name].n_rows, "verdict": self.verdicts[name], "methods": scores}
            for name, scores in self.scores.items()
        }
        probes = None if self._contributions is None else asdict(self._contributions)
        return {"verdict": self.verdict, "advice": self.advice, "setup": self._setup, "tests": tests, "probes": probes}


def conclude(outcomes: dict[str, Outcome], setup: dict[str, Any], contributions: Contributions | None) -> Comparison:
    scores = {
        name: {method: outcome.scores(method) for method in outcome.answers} for name, outcome in outcomes.items()
    }
    verdicts = {name: outcome.verdict(setup["judged"]) for name, outcome in outcomes.items()}
    first = next(iter(outcomes))
    advice = _advice(outcomes[first], scores[first], verdicts, setup)
    return Comparison(verdicts[first], advice, verdicts, scores, setup, contributions, outcomes)


def _advice(outcome: Outcome, scores: dict[str, Any], verdicts: dict[str, str], setup: dict[str, Any]) -> str:
    judged = setup["judged"]
    if judged is None:
        best = min(scores, key=lambda method: scores[method]["nll"])
        others = (
            f"{best} has the lowest NLL here" if outcome.verdict(best) == "better" else "no baseline clearly beats it"
        )
        return f"With no hidden layers probe scaling is temperature scaling, and {others}."
    verdict = next(iter(verdicts.values()))
    baseline = scores[BASELINE]["nll"]
    change = abs(scores[judged]["nll_difference"]) / baseline if baseline else 0.0
    if verdict == "better":
        worse = ", ".join(name for name, found in verdicts.items() if found == "worse")
        unless = f", unless you expect data like {worse}, where it is worse" if worse else ""
        return f"Use probe scaling, whose NLL is {change:.1%} below temperature scaling's{unless}."
    if verdict == "worse":
        return f"Keep temperature scaling: probe scaling's NLL is {change:.1%} higher on these rows."
    if outcome.clusters.max() + 1 < _LEAST_UNITS:
        return f"Keep temperature scaling for now: it takes at least {_LEAST_UNITS} separate rows or groups to tell."
    more = "more rows" if setup["n_train"] else "more rows, or the training set for the probes,"
    return f"Keep temperature scaling, which is simpler; {more} may yet show a gain."

"""Comparison: the result of `compare`, as the user gets it."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from skprobe.common.extras import require
from skprobe.evaluation.breakdown import COVERAGE, MAX_ERRORS, DecisionFigures
from skprobe.evaluation.migration import with_later_attributes
from skprobe.evaluation.outcome import Outcome
from skprobe.evaluation.practice import in_practice, positive_probabilities
from skprobe.reporting.lead import Summary
from skprobe.reporting.tables import Figures, Setup, as_html, as_text
from skprobe.scoring.contributions import Contributions

if TYPE_CHECKING:
    import pandas as pd

# The setup in a pickle of version 0.1 or 0.2 lacks these entries.
_LATER_SETUP = {
    "task": "classes",
    "baseline": "temperature",
    "figure": None,
    "group": "group",
    "n_unknown": 0,
    "positive": None,
}


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Printed or in a notebook, it shows what changes in practice, and then a table.

    Attributes
    ----------
    recommended : str
        The name of the method to use: the simplest one that no other method beats.
    notes : list of dict
        Reasons why the table may mislead. Each has a "kind", and a "text" that ends with what to do.
    verdict : "better", "no clear difference" or "worse"
        How probe scaling compares with temperature scaling, by a paired test of the negative log-likelihood (NLL)
        on the first test set. For responses, it is compared with Platt scaling.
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
    _max_error: float | None = None  # The bound on errors that the user chose for the leading figures.

    def to_dict(self) -> dict[str, Any]:
        """Return all results as plain values that JSON can hold. A figure that is not finite becomes None."""
        return json.loads(json.dumps(self._full_summary(), default=str), parse_constant=lambda constant: None)

    def to_frame(self) -> "pd.DataFrame":
        """Return the scores as a pandas DataFrame that is indexed by method, with a row for each method and test set.

        The columns are "test", "recommended", and the figures of `scores`. An interval such as "nll_interval" takes
        the two columns "nll_difference_low" and "nll_difference_high". The shares that can go without review are
        "accepted_at_1%" and so on.
        """
        rows = []
        for name, scores in self.scores.items():
            for method, figures in scores.items():
                row = {"method": method, "test": name, "recommended": method == self.recommended}
                rows.append(row | _flat_figures(figures, self._outcomes[name].decision_figures(method)))
        return require("pandas").DataFrame(rows).set_index("method")

    def save_report(self, path: str | os.PathLike[str], title: str = "Calibration report") -> None:
        """Write one self-contained HTML page that leads with what changes in practice, and folds the rest away."""
        from skprobe.reporting.report import write_report  # Imported here, because it loads matplotlib.

        summary = self._full_summary()
        plot_data = {name: outcome.answers for name, outcome in self._outcomes.items()}
        positive_data = {}
        if self._positive_column is not None:
            name, outcome = next(iter(self._outcomes.items()))
            for method in summary["in_practice"][name]["methods"]:
                positive_data[method] = positive_probabilities(outcome, method, self._positive_column)
        write_report(summary, plot_data, positive_data, path, title)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "recommended" not in state:  # Version 0.1 wrote this pickle.
            state = with_later_attributes(state)
        vars(self).update(state, _setup=_LATER_SETUP | state["_setup"])

    def __repr__(self) -> str:
        return as_text(self._summary())

    def _repr_html_(self) -> str:
        return as_html(self._summary(), "notebook.html")

    @property
    def _positive_column(self) -> int | None:
        positive = self._setup["positive"]
        return None if positive is None else positive["column"]

    def _full_summary(self) -> Summary:
        """Return the values for the JSON and the report, which need every method's trials of a policy."""
        first = next(iter(self._outcomes.values()))
        methods = {method: first.decision_figures(method) for method in first.methods}
        decisions = {"coverage": COVERAGE, "max_errors": list(MAX_ERRORS), "methods": methods}
        return self._summary() | {"decisions": decisions}

    def _summary(self) -> Summary:
        """Return the values that a terminal and a notebook show."""
        return {
            "recommended": self.recommended,
            "notes": self.notes,
            "verdict": self.verdict,
            "advice": self.advice,
            "in_practice": in_practice(self._outcomes, self.recommended, self._positive_column, self._max_error),
            "setup": self._setup,
            "tests": self._tests(),
            "probes": None if self._contributions is None else asdict(self._contributions),
            **self._details,
        }

    def _tests(self) -> dict[str, dict[str, object]]:
        """Return the size, the verdict and the scores of each scored set."""
        tests: dict[str, dict[str, object]] = {}
        for name, scores in self.scores.items():
            outcome = self._outcomes[name]
            tests[name] = {
                "n_rows": outcome.n_rows,
                "n_inputs": outcome.n_inputs or outcome.n_rows,
                "n_independent": outcome.n_clusters,
                "n_unknown": outcome.n_unknown,
                "verdict": self.verdicts[name],
                "methods": scores,
            }
        return tests


def _flat_figures(figures: Figures, decisions: DecisionFigures | None) -> dict[str, float]:
    """Return one method's figures on one set, with one number under each name."""
    flat = {}
    for key, value in figures.items():
        if key.endswith("_interval"):
            difference = key.replace("_interval", "_difference")
            flat[f"{difference}_low"], flat[f"{difference}_high"] = value
        else:
            flat[key] = value
    if decisions is not None:
        for max_error, share in zip(MAX_ERRORS, decisions["accepted"], strict=True):
            flat[f"accepted_at_{max_error:.0%}"] = share
        flat["set_size"] = decisions["set_size"]
    return flat

"""The result of `compare`: the method to ship, the reasons to doubt it, and every score."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from skprobe.evaluation.outcome import Outcome
from skprobe.reporting.tables import as_html, as_text
from skprobe.scoring.contributions import Contributions


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It prints as a table, and shows as one in a notebook.

    Attributes
    ----------
    recommended : str
        The method to ship, by its name in the table: the simplest that no other beats.
    notes : list of dict
        Reasons to doubt the table, each with a "kind" and a "text" that gives its remedy.
    verdict : "better", "no clear difference" or "worse"
        Probe scaling against temperature scaling, on the paired NLL of the first test set.
    advice : str
        One sentence on what to do.
    verdicts : dict of test set to verdict
    scores : dict of test set to dict of method to dict of figures
    """

    recommended: str
    notes: list[dict[str, str]]
    verdict: str
    advice: str
    verdicts: dict[str, str]
    scores: dict[str, dict[str, dict[str, Any]]]
    _setup: dict[str, Any]
    _contributions: Contributions | None
    _outcomes: dict[str, Outcome] = field(compare=False)
    _details: dict[str, Any] = field(default_factory=dict)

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
        return {
            "recommended": self.recommended,
            "notes": self.notes,
            "verdict": self.verdict,
            "advice": self.advice,
            "setup": self._setup,
            "tests": tests,
            "probes": probes,
            **self._details,
        }

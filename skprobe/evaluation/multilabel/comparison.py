"""Run a comparison of rows that have many labels each, and hold its result."""

import itertools
import os
from collections.abc import Callable
from typing import cast

import numpy as np
from scipy.special import logit
from sklearn.base import BaseEstimator

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import last_step
from skprobe.evaluation.comparison import Comparison
from skprobe.evaluation.fitting import fit_methods
from skprobe.evaluation.methods import GivenMethods, candidates, choose_methods, frozen_probes
from skprobe.evaluation.multilabel.advice import conclude
from skprobe.evaluation.multilabel.outcome import MultiLabelOutcome
from skprobe.evaluation.splits import ComparisonSets, LabelledSet
from skprobe.multilabel.calibrator import MultiLabelCalibrator
from skprobe.reporting import multilabel as display
from skprobe.reporting.lead import Summary
from skprobe.reporting.tables import Setup


class MultiLabelComparison(Comparison):
    """The result of `compare` for many labels a row. Its verdict is against Platt scaling for each label."""

    def save_report(self, path: str | os.PathLike[str], title: str = "Calibration report") -> None:
        """Write one self-contained HTML page, with the advice, the scores, the table by label and plots."""
        from skprobe.reporting.report import reliability_plots, write_page  # These load matplotlib.

        plots = {
            name: reliability_plots(
                {method: answers for method, answers in outcome.answers.items() if len(answers[0])},
                self.recommended,
                has_bands=outcome.has_intervals,
                axis_labels=("probability of a top label", "share that is present"),
            )
            for name, outcome in self._outcomes.items()
        }
        page = display.as_html(self._summary(), "multilabel_report.html", title=str(title), reliability_plots=plots)
        write_page(page, path)

    def __repr__(self) -> str:
        return display.as_text(self._summary())

    def _repr_html_(self) -> str:
        return display.as_html(self._summary(), "multilabel_notebook.html")

    def _full_summary(self) -> Summary:
        return self._summary()

    def _summary(self) -> Summary:
        outcomes = cast(dict[str, MultiLabelOutcome], self._outcomes)
        first = next(iter(outcomes.values()))
        return {
            "recommended": self.recommended,
            "notes": self.notes,
            "verdict": self.verdict,
            "advice": self.advice,
            "setup": self._setup | {"n_top": first.n_top},
            "tests": self._tests(),
            "by_label": first.by_label(),
        }


def compare_many_labels(
    sets: ComparisonSets,
    given_methods: GivenMethods | None,
    n_jobs: int | None,
    on_progress: Callable[[int, int], None],
    describe: Callable[[str | None], Setup],
) -> MultiLabelComparison:
    """Fit and score the methods, and recommend one. `describe` returns the setup, given the method that is judged."""
    methods, probe_method = choose_methods(given_methods, sets, class_prior=None, keep_top=False)
    overlap_notes = sets.check_overlap(frozen_probes(methods))
    outcomes = {name: MultiLabelOutcome(scored, sets.holdout) for name, scored in sets.scored.items()}

    n_fits = len(methods) * max(len(sets.folds), 1)
    fit_numbers = itertools.count(1)
    on_progress(0, n_fits)
    for name, fits in fit_methods(methods, sets, n_jobs, on_fit=lambda: on_progress(next(fit_numbers), n_fits)):
        for set_name, scored in sets.scored.items():
            outcomes[set_name].add_log_odds(name, _predict(fits.calibrators, sets.folds, scored), fits.seconds)

    eligible = candidates(methods, keep_top=False, traits=sets.holdout.traits)
    conclusion = conclude(sets, outcomes, eligible, overlap_notes)
    verdicts = {name: outcome.verdict(probe_method) for name, outcome in outcomes.items()}
    return MultiLabelComparison(
        recommended=conclusion.recommended,
        notes=[note._asdict() for note in conclusion.notes],
        verdict=next(iter(verdicts.values())),
        advice=conclusion.advice,
        verdicts=verdicts,
        scores={name: {method: outcome.scores(method) for method in methods} for name, outcome in outcomes.items()},
        _setup=describe(probe_method),
        _contributions=None,
        _outcomes=dict(outcomes),
    )


def _predict(calibrators: list[BaseEstimator], folds: list[np.ndarray], scored: LabelledSet) -> np.ndarray:
    """Return one method's log-odds for a set. With folds, each row is predicted by the fit that left it out."""
    if not folds:
        return _log_odds(calibrators[0], scored.X)
    log_odds = np.empty(scored.columns.shape)
    for calibrator, is_held_out in zip(calibrators, folds, strict=True):
        log_odds[is_held_out] = _log_odds(calibrator, scored.X[is_held_out])
    return log_odds


def _log_odds(calibrator: BaseEstimator, X: Activations) -> np.ndarray:
    """Return the log-odds of each label from any multi-label classifier that has `predict_proba`."""
    if isinstance(last_step(calibrator), MultiLabelCalibrator):
        return calibrator.decision_function(X)
    proba = calibrator.predict_proba(X)
    if isinstance(proba, list) and all(part.shape[1] == 2 for part in proba):  # It has one array for each label.
        proba = np.column_stack([part[:, 1] for part in proba])
    if getattr(proba, "shape", None) != (len(X), X.schema.n_logits):
        raise ValueError(
            f"{type(last_step(calibrator)).__name__} does not give one probability for each label. It may have taken "
            "the -1 of missing labels for a class, or have met a label that is never present. Leave that method out."
        )
    return logit(proba)

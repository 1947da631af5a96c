"""compare: fit every calibrator on the same rows, and say whether probe scaling's gain is real."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.evaluation.comparison import Comparison, Outcome, conclude
from skprobe.evaluation.fitting import fit_method, predict
from skprobe.evaluation.methods import Method, choose_methods
from skprobe.evaluation.splits import Splits
from skprobe.scoring.contributions import Contributions, measure_contributions


def compare(
    X: Any,
    y: Any,
    train: tuple[Any, Any] | None = None,
    test: tuple[Any, Any] | Mapping[str, tuple[Any, Any]] | None = None,
    methods: Sequence[Any] | Mapping[str, Any] | None = None,
    groups: Any = None,
    n_jobs: int | None = None,
    *,
    classes: Any = None,
) -> Comparison:
    """Compare calibrators on the same rows, and judge probe scaling against temperature scaling on paired NLL.

    Parameters
    ----------
    X, y : Activations (or logits) and labels
        The hold-out set, which the calibrators are fitted on.
    train : (X, y), optional
        The network's training set, for the probes. Without it they are cross-fitted.
    test : (X, y), or a dict of names to such pairs, optional
        The rows to score; the first set decides the verdict. Without it, every step is refitted inside five
        folds of the hold-out set.
    methods : list of names or estimators, or a dict of names to estimators, optional
        By default "uncalibrated", "temperature", "platt", "isotonic", "spline", "matrix" and "probe".
        Temperature and probe scaling are always included. The verdict is on the one named "probe", or else on
        the first ProbeScalingCalibrator.
    groups : array of shape (n_rows,), optional
        Hold-out rows that belong together. By default those that extraction recorded.
    n_jobs : int, optional
        Fit folds in parallel, through joblib.
    classes : sequence, optional
        The label of each logit column, in the network's order.
    """
    splits = Splits.checked((X, y), train=train, test=test, groups=groups, classes=classes)
    return run_comparison(splits, methods, n_jobs=n_jobs, on_progress=lambda done, total: None)


def run_comparison(splits: Splits, given: Any, *, n_jobs: int | None, on_progress: Callable[..., None]) -> Comparison:
    """`given` is `compare`'s `methods`. `on_progress` is told how many fits are done, and how many there are."""
    methods, judged = choose_methods(given, splits)
    splits.check_apart()
    on_fit = _fit_counter(on_progress, total=len(methods) * (len(splits.folds) or 1))
    outcomes = {title: Outcome(split) for title, split in splits.scored.items()}
    contributions = None
    for name, method in methods.items():  # One at a time, so that one table of probabilities is held.
        calibrators, seconds = fit_method(method, splits, n_jobs, on_fit)
        for title, split in splits.scored.items():
            outcomes[title].add(name, predict(calibrators, splits.folds, split, method.labels), seconds)
        if name == judged and isinstance(calibrators[0], ProbeScalingCalibrator):
            contributions = _contributions(calibrators[0], method, splits)
    return conclude(outcomes, _setup(splits, judged), contributions)


def _fit_counter(on_progress: Callable[..., None], total: int) -> Callable[[], None]:
    """Report that no fit is done, and then one more at each call."""
    on_progress(0, total)
    done = itertools.count(1)
    return lambda: on_progress(next(done), total)


def _contributions(calibrator: ProbeScalingCalibrator, method: Method, splits: Splits) -> Contributions:
    """Measured on the first test set, or on the first fold, which this calibrator did not see."""
    first = next(iter(splits.scored.values()))
    X, y, _ = first.take(splits.folds[0] if splits.folds else slice(None), method.labels)
    return measure_contributions(calibrator, X, y)


def _setup(splits: Splits, judged: str | None) -> dict[str, Any]:
    X = splits.holdout.X
    return {
        "n_holdout": len(X),
        "n_train": len(splits.training.X) if splits.training and judged else 0,
        "n_folds": len(splits.folds),
        "n_classes": X.schema.n_classes,
        "class_names": X.class_names,
        "blocks": X.block_names,
        "model": X.schema.origin.get("model"),
        "judged": judged,
    }

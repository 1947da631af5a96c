"""The methods, in groups that are fitted and stored apart, and what is measured of each."""

import json
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from matplotlib.figure import Figure
from sklearn.frozen import FrozenEstimator

import skprobe
from benchmarks.study.storage import write_json
from skprobe import metrics

BASELINES = {
    "uncalibrated": skprobe.Uncalibrated,
    "temperature": skprobe.TemperatureCalibrator,
    "platt": skprobe.PlattCalibrator,
    "isotonic": skprobe.IsotonicCalibrator,
    "spline": skprobe.SplineCalibrator,
    "matrix": skprobe.MatrixScalingCalibrator,
}
GROUPS = ("baselines", "probe", "paper")
METHODS = {
    "uncalibrated": "uncalibrated",
    "temperature": "temperature",
    "platt": "Platt",
    "isotonic": "isotonic",
    "spline": "spline",
    "matrix": "matrix",
    "paper": "paper's recipe",
    "probe": "skprobe default",
}
METRICS: dict[str, Callable[..., float]] = {
    "nll": metrics.negative_log_likelihood,
    "ece": metrics.expected_calibration_error,
    "brier": metrics.brier_score,
    "accuracy": metrics.accuracy,
    "auc": metrics.auc,
}

Labelled = tuple[skprobe.Activations, np.ndarray]
Result = dict[str, Any]

log = logging.getLogger(__name__)


class Extractor(Protocol):
    def __call__(self, split: str, out: Path, **options: Any) -> Labelled:
        """The activations of "train", "holdout" or a test set, with options for `extract_activations`."""


def pending(folder: Path, groups: Sequence[str]) -> list[str]:
    return [group for group in GROUPS if group in groups and not (folder / f"{group}.json").exists()]


def forget(folder: Path, groups: Sequence[str]) -> None:
    """Discard the groups' results, and any cache that an interrupted run left."""
    for group in groups:
        (folder / f"{group}.json").unlink(missing_ok=True)
        shutil.rmtree(folder / "cache", ignore_errors=True)


def evaluate(folder: Path, groups: Sequence[str], extract: Extractor, tests: Sequence[str], device: str) -> None:
    """Write `GROUP.json` for each group that lacks one, as {method: {test set: measurements}}."""
    for group in pending(folder, groups):
        start = time.perf_counter()
        # The baselines read only logits, so they share the default's caches. Extraction reuses a finished cache.
        cache = folder / "cache" / ("flat" if group == "paper" else "pooled")
        cache.mkdir(parents=True, exist_ok=True)
        options = {"max_features": None} if group == "paper" else {}

        def get(split: str, cache: Path = cache, options: dict[str, Any] = options) -> Labelled:
            return extract(split, cache / f"{split}.h5", **options)

        fitted = dict(_fit(group, get, device))
        results: Result = {method: {} for method in fitted}
        for test in tests:
            X, y = get(test)
            for method, estimator in fitted.items():
                results[method][test] = _measure(estimator, X, y, detailed=test == tests[0])
            if test != tests[0]:  # There may be a hundred shifted sets.
                (cache / f"{test}.h5").unlink()
        write_json(folder / f"{group}.json", results)
        if group != "baselines":
            shutil.rmtree(cache)
        log.info("  %s: %.1f s", group, time.perf_counter() - start)
    shutil.rmtree(folder / "cache", ignore_errors=True)


def read_results(folder: Path) -> Result:
    paths = [folder / f"{group}.json" for group in GROUPS]
    return {method: tests for path in paths if path.exists() for method, tests in json.loads(path.read_text()).items()}


def _fit(group: str, get: Callable[[str], Labelled], device: str) -> Iterator[tuple[str, Any]]:
    holdout = get("holdout")
    if group == "baselines":
        yield from ((method, kind().fit(*holdout)) for method, kind in BASELINES.items())
        return
    recipe: dict[str, Any] = {"solver": "sgd", "alpha": 0} if group == "paper" else {}
    probes = skprobe.LinearProbes(device=device, **recipe).fit(*get("train"))
    yield group, skprobe.ProbeScalingCalibrator(probes=FrozenEstimator(probes), **recipe).fit(*holdout)


def _measure(estimator: Any, X: skprobe.Activations, y: np.ndarray, detailed: bool) -> Result:
    """The metrics, and if `detailed`, the arguments that draw each display again."""
    proba = estimator.predict_proba(X)
    result: Result = {name: float(metric(y, proba)) for name, metric in METRICS.items()}
    if detailed:
        shown = skprobe.ReliabilityDisplay.from_predictions(y, proba, ax=Figure().subplots())
        result["reliability"] = _lists(shown, "edges", "confidence", "accuracy", "counts")
    if detailed and isinstance(estimator, skprobe.ProbeScalingCalibrator):
        bars = skprobe.ProbeContributionDisplay.from_estimator(estimator, X, y, ax=Figure().subplots())
        result["contribution"] = _lists(bars, "names", "depths", "contributions", "accuracies")
    return result


def _lists(display: object, *names: str) -> Result:
    return {name: np.asarray(getattr(display, name)).tolist() for name in names}

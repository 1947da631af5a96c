"""The guarantees that are means over inputs hold, over seeded draws whose positions or labels depend on each other.

The true means come from many new inputs. A frozen calibrator leaves every input of a draw to set the thresholds.
"""

import numpy as np
import pytest
from scipy.stats import binom
from sklearn.frozen import FrozenEstimator

from skprobe import DecisionPolicy, MultiLabelCalibrator, TemperatureCalibrator
from skprobe.decisions.drift_samples import one_row_per_group
from skprobe.decisions.recall import flag_threshold
from skprobe.decisions.sets import set_thresholds
from tests.decisions.dependent import label_sets, positions

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
N_DRAWS = 500
N_CHECKS = 200
TARGET = 0.9  # The coverage, the recall and the confidence.
MOST_FAILURES = binom.ppf(0.99, N_DRAWS, 1 - TARGET)
ENTITIES = np.array([1, 2, 3])


class MeanShare:
    """The mean over inputs of the share of their scores that reach a threshold, for any threshold."""

    def __init__(self, scores, inputs):
        counts = np.bincount(inputs)
        order = np.argsort(scores)
        self.scores = scores[order]
        self.missed = np.r_[0, np.cumsum(1 / counts[inputs[order]])] / np.count_nonzero(counts)

    def __call__(self, thresholds):
        return 1 - self.missed[self.scores.searchsorted(thresholds)]


def thresholds_of_rows(proba, y):
    """Return the least probability in a set and the least that is flagged, if the rows were independent."""
    return 1 - set_thresholds(proba, y, TARGET)[0], flag_threshold(proba, y, ENTITIES, TARGET, TARGET)


@pytest.mark.parametrize(("n_inputs", "mean_length"), [(60, 300), (500, 20)])
def test_positions(n_inputs, mean_length, report):
    calibrator = TemperatureCalibrator().fit(*positions(200, N_DRAWS, mean_length=mean_length))
    X_new, y_new = positions(3_000_000 // mean_length, N_DRAWS + 1, mean_length=mean_length)
    proba = calibrator.predict_proba(X_new)
    of_entities = proba[:, ENTITIES].sum(axis=1)
    coverage = MeanShare(proba[np.arange(len(y_new)), y_new], X_new.row_ids)
    recall = MeanShare(of_entities[y_new > 0], X_new.row_ids[y_new > 0])
    false_flags = MeanShare(of_entities[y_new == 0], X_new.row_ids[y_new == 0])

    found = {"means over inputs": [], "one position an input": [], "every position a row": []}
    for seed in range(N_DRAWS):
        X, y = positions(n_inputs, seed, mean_length=mean_length)
        policy = DecisionPolicy(FrozenEstimator(calibrator), coverage=TARGET, min_recall=TARGET).fit(X, y)
        found["means over inputs"].append((1 - policy.set_thresholds_[0], policy.flag_threshold_))
        proba = calibrator.predict_proba(X)
        kept = one_row_per_group(X.groups, len(y))
        found["one position an input"].append(thresholds_of_rows(proba[kept], y[kept]))
        found["every position a row"].append(thresholds_of_rows(proba, y))

    results = {}
    for name, thresholds in found.items():
        of_sets, of_flags = np.transpose(thresholds)
        coverages, recalls = coverage(of_sets), recall(of_flags)
        results[name] = coverages, recalls
        report(
            f"{name}: coverage {coverages.mean():.2%} (deviation {coverages.std():.2%}), recall {recalls.mean():.2%} "
            f"and too low in {np.mean(recalls < TARGET):.1%}, negatives flagged {false_flags(of_flags).mean():.1%}"
        )
    coverages, recalls = results["means over inputs"]
    assert coverages.mean() >= TARGET - 2 * coverages.std() / np.sqrt(N_DRAWS)
    assert (recalls < TARGET).sum() <= MOST_FAILURES
    coverages, recalls = results["every position a row"]
    assert coverages.mean() < TARGET - 0.02
    assert (recalls < TARGET).sum() > MOST_FAILURES


def test_positions_by_class(report):
    calibrator = TemperatureCalibrator().fit(*positions(200, N_DRAWS))
    X_new, y_new = positions(100_000, N_DRAWS + 1)
    proba = calibrator.predict_proba(X_new)
    options = {"coverage": TARGET, "min_recall": TARGET, "by_class": True}
    policies = [
        DecisionPolicy(FrozenEstimator(calibrator), **options).fit(*positions(200, seed)) for seed in range(N_DRAWS)
    ]
    coverages, recalls = [], []
    for column in range(proba.shape[1]):
        rows = y_new == column
        inputs = X_new.row_ids[rows]
        coverages.append(
            MeanShare(proba[rows, column], inputs)([1 - each.set_thresholds_[column] for each in policies])
        )
        if column in ENTITIES:
            recalls.append(MeanShare(1 - proba[rows, 0], inputs)([each.flag_threshold_ for each in policies]))
    n_failures = (np.min(recalls, axis=0) < TARGET).sum()
    lowest = min(coverages, key=np.mean)
    report(f"lowest coverage {lowest.mean():.2%}, some recall too low in {n_failures / N_DRAWS:.1%}")
    assert lowest.mean() >= TARGET - 2 * lowest.std() / np.sqrt(N_DRAWS)
    assert n_failures <= MOST_FAILURES


@pytest.mark.parametrize("by_class", [False, True])
def test_many_labels(by_class, report):
    """The calibrator is fitted anew in every draw, and a fifth of the labels are missing."""
    X_new, Y_new = label_sets(30_000, N_DRAWS)
    rows, labels = np.nonzero(Y_new)
    recalls, flagged = [], []
    for seed in range(N_DRAWS):
        policy = DecisionPolicy(min_recall=TARGET, by_class=by_class).fit(*label_sets(1000, seed, missing=0.2))
        flags = policy.flag(X_new)
        if by_class:
            recalls.append(np.min((flags * Y_new).sum(axis=0) / Y_new.sum(axis=0)))
        else:
            recalls.append(np.average(flags[rows, labels], weights=1 / Y_new.sum(axis=1)[rows]))
        flagged.append(flags[Y_new == 0].mean())
    n_failures = (np.array(recalls) < TARGET).sum()
    report(
        f"recall {np.mean(recalls):.2%} and too low in {n_failures / N_DRAWS:.1%}, "
        f"negatives flagged {np.mean(flagged):.1%}"
    )
    assert n_failures <= MOST_FAILURES


@pytest.mark.parametrize("task", ["tokens", "multilabel"])
def test_false_alarms(task, report):
    if task == "tokens":
        draw, n_inputs, kind, options = positions, 150, TemperatureCalibrator, {"coverage": TARGET}
    else:
        draw, n_inputs, kind, options = label_sets, 500, MultiLabelCalibrator, {}
    calibrator = FrozenEstimator(kind().fit(*draw(n_inputs, 2 * N_CHECKS)))
    alarms = []
    for seed in range(N_CHECKS):
        policy = DecisionPolicy(calibrator, min_recall=TARGET, **options).fit(*draw(n_inputs, seed))
        X, y = draw(n_inputs, N_CHECKS + seed)
        alarms.append([policy.check(X).drifted, policy.check(X, y).drifted])
    without_labels, with_labels = np.mean(alarms, axis=0)
    report(f"false alarms in {without_labels:.1%} of checks without labels, and {with_labels:.1%} with them")
    assert max(without_labels, with_labels) <= 0.05

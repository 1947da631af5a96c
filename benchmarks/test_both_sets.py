"""Probes from the hold-out set, the training set and both, on the CLINC150 router, beside its head refitted on both."""

import numpy as np
import pytest
from sklearn.model_selection import KFold

from benchmarks import clinc
from benchmarks.reference import nll
from skprobe import TemperatureCalibrator
from skprobe.calibrators.catalogue import make_calibrator
from skprobe.calibrators.probing import with_trained_probes

N_HOLDOUT = 1500
N_TEST = 3000
N_DRAWS = 3


def refitted_head_nll(holdout, test):
    """Return the NLL of the head refitted on both sets, with a temperature from out-of-fold hold-out logits."""
    features = np.vstack([holdout[0], clinc.embeddings("train")])
    labels = np.concatenate([holdout[1], clinc.training_rows()[1]])
    head = clinc.new_head().fit(features, labels)
    logits = np.empty((N_HOLDOUT, len(head.classes_)))
    for _, fold in KFold(5).split(logits):
        others = np.delete(np.arange(len(labels)), fold)
        logits[fold] = clinc.new_head().fit(features[others], labels[others]).decision_function(features[fold])
    calibrator = TemperatureCalibrator(classes=head.classes_).fit(logits, holdout[1])
    return nll(calibrator, head.decision_function(test[0]), test[1])


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
def test_both_sets_gain_more_than_either(report):
    (X, y), (X_test, y_test) = clinc.activations("val"), clinc.activations("test")
    train = clinc.training_activations()
    frozen = with_trained_probes(make_calibrator("memory"), *train)
    losses = {}
    for seed in range(N_DRAWS):
        random = np.random.default_rng(seed)
        rows, test_rows = random.permutation(len(y))[:N_HOLDOUT], random.permutation(len(y_test))[:N_TEST]
        holdout, test = (X[rows], y[rows]), (X_test[test_rows], y_test[test_rows])
        of_draw = {
            "temperature scaling": nll(TemperatureCalibrator().fit(*holdout), *test),
            "hold-out set": nll(make_calibrator("memory").fit(*holdout), *test),
            "training set": nll(frozen.fit(*holdout), *test),
            "both sets": nll(make_calibrator("memory").fit(*holdout, train=train), *test),
            "last layer both": nll(make_calibrator("last layer").fit(*holdout, train=train), *test),
            "head refitted on both": refitted_head_nll(
                (clinc.embeddings("val")[rows], y[rows]), (clinc.embeddings("test")[test_rows], y_test[test_rows])
            ),
        }
        for name, loss in of_draw.items():
            losses.setdefault(name, []).append(loss)
    means = {name: np.mean(values) for name, values in losses.items()}
    for name, values in losses.items():
        change = means[name] / means["temperature scaling"] - 1
        report(f"{name}: mean NLL {means[name]:.4f} ({change:+.1%}); draws {np.round(values, 4).tolist()}")
    assert means["both sets"] < min(means["hold-out set"], means["training set"])

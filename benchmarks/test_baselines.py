"""The baselines' test NLL on the reference networks, and matrix scaling beside probmetrics."""

import numpy as np
import pytest
from scipy.special import softmax

from benchmarks.reference import activations, nll
from skprobe import IsotonicCalibrator, MatrixScalingCalibrator, PlattCalibrator, SplineCalibrator, Uncalibrated

every_network = pytest.mark.parametrize("name", ["vgg", "resnet", "vgg_cifar100"])


@every_network
@pytest.mark.parametrize(("structure", "peer"), [("matrix", "SMSCalibrator"), ("vector", "SVSCalibrator")])
def test_matrix_scaling_matches_probmetrics(name, structure, peer, report):
    oracle = getattr(pytest.importorskip("probmetrics.calibrators"), peer)()
    (X, y), (X_test, y_test) = activations(name, "holdout"), activations(name, "test")
    oracle.fit(softmax(X.logits.astype(np.float64), axis=1), y)
    proba = oracle.predict_proba(softmax(X_test.logits.astype(np.float64), axis=1))
    theirs = -np.log(proba[np.arange(len(y_test)), y_test]).mean()
    ours = nll(MatrixScalingCalibrator(structure=structure).fit(X, y), X_test, y_test)
    report(f"NLL {ours:.4f} against {theirs:.4f} ({ours / theirs - 1:+.2%})")
    assert ours == pytest.approx(theirs, rel=0.005)


@every_network
def test_one_against_the_rest(name, report):
    holdout, test = activations(name, "holdout"), activations(name, "test")
    kinds = Uncalibrated, PlattCalibrator, SplineCalibrator, IsotonicCalibrator
    uncalibrated, platt, spline, isotonic = (nll(kind().fit(*holdout), *test) for kind in kinds)
    report(f"NLL uncalibrated {uncalibrated:.4f}, Platt {platt:.4f}, spline {spline:.4f}, isotonic {isotonic:.4f}")
    assert max(platt, spline) < uncalibrated

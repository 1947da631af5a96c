"""Other class frequencies, a network that expects the wrong ones, and keeping the top class."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator

from skprobe import Activations, LastLayerCalibrator, LinearProbes, ProbeScalingCalibrator, TemperatureCalibrator
from skprobe.calibrators.keep_top import with_top_kept
from tests.synthetic import network_activations, nll, rebuilt, strict_about_warnings, with_counts

pytestmark = strict_about_warnings()
ANIMALS = np.array(["dog", "cat", "owl", "ant"])
PRIOR = np.array([0.7, 0.1, 0.15, 0.05])


@pytest.mark.parametrize("counts", [(500, 500, 2, 2), (900, 200, 40, 9)])
def test_a_skewed_holdout_warns_and_a_uniform_prior_mends_it(counts, unseen):
    data = with_counts(counts)
    baseline = nll(TemperatureCalibrator().fit(*data), *unseen)
    with pytest.warns(UserWarning, match="class mix.* by \\d\\d%.*class_prior"):
        assert nll(ProbeScalingCalibrator().fit(*data), *unseen) > 1.2 * baseline
    assert nll(ProbeScalingCalibrator(class_prior="uniform").fit(*data), *unseen) < baseline


@pytest.mark.parametrize("probes", ["none", "cross-fitted", "frozen", "frozen and skewed", "last layer"])
@pytest.mark.parametrize("network_knows", [False, True])
def test_the_mean_probability_is_the_prior_that_was_given(probes, network_knows, train):
    """The hold-out set is skewed the other way, and the network may or may not have been trained so."""
    skew = np.array([100, 1500, 300, 900])

    def as_given(X, y):
        return rebuilt(X, X.logits + 4 / 1.8 * np.log(skew) * network_knows, {} if probes == "none" else None), y

    calibrator = (LastLayerCalibrator if probes == "last layer" else ProbeScalingCalibrator)(class_prior=PRIOR)
    if "frozen" in probes:
        data = with_counts((30, 30, 600, 600), seed=3) if "skewed" in probes else train
        calibrator.set_params(probes=FrozenEstimator(LinearProbes().fit(*data)))
    calibrator.fit(*as_given(*with_counts(skew)))
    X = as_given(*with_counts((4000 * PRIOR).astype(int), seed=2))[0]
    assert_allclose(calibrator.predict_proba(X).mean(axis=0), PRIOR, atol=0.03)


def test_every_form_of_prior_means_the_same(holdout, unseen):
    X, y = rebuilt(holdout[0], class_names=ANIMALS), holdout[1]
    expected = ProbeScalingCalibrator(class_prior=PRIOR).fit(X, y).predict_proba(unseen[0])
    by_name, order = dict(zip(ANIMALS, 200 * PRIOR, strict=True)), ANIMALS.argsort()
    for labels, prior in [(y, by_name), (y, dict(enumerate(PRIOR))), (y, pd.Series(by_name).sort_index())]:
        assert_allclose(ProbeScalingCalibrator(class_prior=prior).fit(X, labels).predict_proba(unseen[0]), expected)
    for prior in (by_name, PRIOR[order]):
        found = ProbeScalingCalibrator(class_prior=prior).fit(X, ANIMALS[y]).predict_proba(unseen[0])
        assert_allclose(found, expected[:, order])


@pytest.mark.parametrize(
    ("prior", "cause"),
    [
        ("balanced", "must be 'uniform'"),
        ([0.5, 0.5], "4 frequencies"),
        ([1, 1, 1, -1], "none negative"),
        ([0, 0, 0, 0], "not all zero"),
        ([1, 1, 1, np.nan], "must be"),
        ({0: 1, 1: 1, 2: 1}, "lacks 3"),
        ({0: 1, 1: 1, 2: 1, "cat": 1}, "names 'cat'"),
    ],
)
def test_a_bad_prior_is_named(prior, cause, holdout):
    with pytest.raises(ValueError, match=cause):
        ProbeScalingCalibrator(class_prior=prior).fit(*holdout)


def test_fading_falls_back_to_something_calibrated():
    def rare_positives(n_rows, seed):
        random = np.random.default_rng(seed)
        y = (random.random(n_rows) < 0.01).astype(int)
        block = random.normal(size=(n_rows, 4))
        block[:, 0] += 2 * y
        return Activations({"block": block}, 2 * block[:, :1] - 2), y

    X, y = rare_positives(4000, seed=0)
    with pytest.warns(UserWarning, match="class mix"):
        calibrator = ProbeScalingCalibrator().fit(X, y)
    assert calibrator.fade_ is not None
    assert calibrator.predict_proba(rare_positives(50_000, seed=1)[0])[:, 1].mean() == pytest.approx(y.mean(), rel=0.15)


def test_a_network_that_needs_no_intercepts_fades_to_temperature_scaling(holdout):
    fade = ProbeScalingCalibrator().fit(*holdout).fade_
    assert not fade["bias"].any()
    assert fade["inverse_temperature"] == TemperatureCalibrator().fit(*holdout).weights_[0]


@pytest.mark.parametrize("class_prior", [None, PRIOR])
def test_keep_top_changes_no_prediction_and_keeps_some_gain(class_prior, holdout, unseen):
    X, y = rebuilt(unseen[0], unseen[0].logits.round()), unseen[1]  # With ties.
    kept = ProbeScalingCalibrator(keep_top=True, class_prior=class_prior, classes=ANIMALS).fit(
        holdout[0], ANIMALS[holdout[1]]
    )
    proba = kept.predict_proba(X).astype(np.float32)
    assert_array_equal(kept.classes_[proba.argmax(axis=1)], ANIMALS[X.logits.argmax(axis=1)])
    assert_array_equal(kept.predict(X), ANIMALS[X.logits.argmax(axis=1)])
    assert (kept.set_params(keep_top=False).predict(X) != ANIMALS[X.logits.argmax(axis=1)]).mean() > 0.1
    if class_prior is None:
        assert nll(kept.set_params(keep_top=True), X, ANIMALS[y]) < 0.9 * nll(
            TemperatureCalibrator().fit(*holdout), X, y
        )


def test_only_the_classes_that_pass_the_top_are_pooled():
    p = np.array([[0.1, 0.5, 0.35, 0.05], [0.2, 0.45, 0.3, 0.05], [0.6, 0.2, 0.1, 0.1]])
    pooled = softmax(with_top_kept(np.log(p), np.tile([0, -1, -1, -1], (3, 1))), axis=1)
    assert_allclose(pooled, [[0.95 / 3] * 3 + [0.05], [0.325, 0.325, 0.3, 0.05], p[2]], atol=5e-4)


def test_rows_that_the_probes_trained_on_get_a_warning():
    X, y = network_activations(400)
    calibrator = ProbeScalingCalibrator()
    calibrator.fit_predict_proba(X[:300], y[:300])
    calibrator.predict_proba(X[300:])
    with pytest.warns(UserWarning, match="fit_predict_proba"):
        calibrator.predict_proba(X[250:])

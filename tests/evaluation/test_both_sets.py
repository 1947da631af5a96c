"""Comparisons and policies whose probes learn from the training set and the hold-out set together."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skprobe import (
    Blockwise,
    DecisionPolicy,
    LinearProbes,
    MultiLabelCalibrator,
    ProbeScalingCalibrator,
    TemperatureCalibrator,
    compare,
)
from skprobe.evaluation.methods import default_methods
from skprobe.rows.identity import content_keys
from tests.synthetic import network_activations, nll, rebuilt

X, Y = HOLDOUT = network_activations(200, seed=0)
TRAIN = network_activations(300, seed=1)
TEST = network_activations(500, seed=2)


def is_trained_on(probes, rows):
    return np.isin(content_keys(rows)[1], probes.training_keys_)


@pytest.fixture
def fitted(monkeypatch):
    """Return a list that collects each calibrator that is fitted with train=, with its hold-out rows."""
    calls = []
    fit = ProbeScalingCalibrator._fit

    def watched(calibrator, rows, y, weights, groups, train):
        if train is not None:
            calls.append((calibrator, rows))
        return fit(calibrator, rows, y, weights, groups, train)

    monkeypatch.setattr(ProbeScalingCalibrator, "_fit", watched)
    return calls


def test_a_method_of_both_sets_is_the_fit_with_train_and_changes_no_other():
    scores = compare(*HOLDOUT, TRAIN, TEST, methods={"probe": "probe", "mine": "probe both"}).scores["test"]
    assert scores["mine"]["nll"] == pytest.approx(nll(ProbeScalingCalibrator().fit(X, Y, train=TRAIN), *TEST))
    assert scores["probe"]["nll"] == compare(*HOLDOUT, TRAIN, TEST, methods=["probe"]).scores["test"]["probe"]["nll"]


def test_no_fold_learns_from_the_rows_that_score_it(fitted):
    compare(*HOLDOUT, train=TRAIN, methods=["probe both"])
    assert len(fitted) == 5
    assert (sum(~is_trained_on(calibrator.probes_, X) for calibrator, _ in fitted) == 1).all()
    assert all(is_trained_on(calibrator.probes_, TRAIN[0]).all() for calibrator, _ in fitted)


def test_no_fold_learns_from_the_groups_that_score_it(fitted):
    training = rebuilt(TRAIN[0])
    training.store.columns["groups"] = np.arange(300).astype(str)
    compare(*HOLDOUT, train=(training, TRAIN[1]), groups=np.arange(200), methods=["probe both"])
    assert len(fitted) == 5
    for calibrator, _ in fitted:
        expected = np.r_[is_trained_on(calibrator.probes_, X), np.ones(100, bool)]
        assert (is_trained_on(calibrator.probes_, training) == expected).all()


def test_both_sets_are_tried_unless_the_training_set_is_far_larger():
    assert "probe both" in default_methods(X.schema, n_holdout=1000, n_train=3000)
    assert default_methods(X.schema, n_holdout=1000, n_train=3001) == default_methods(X.schema)
    with pytest.raises(ValueError, match="'memory both' also learns from the training set"):
        compare(*HOLDOUT, methods=["memory both"])


@pytest.mark.parametrize("informative", ["first", "last"])
def test_retraining_is_advised_only_if_the_last_layer_has_the_gain(informative):
    def rows(seed):
        X, y = network_activations(400, signal=3, seed=seed, widths=(8,))
        blocks = {name: np.random.default_rng(seed + 9).normal(size=(400, 8)) for name in ("first", "last")}
        return rebuilt(X, blocks=blocks | {informative: X.block("block0")}), y

    result = compare(*rows(0), rows(1), rows(2), methods=["last layer both", "probe both"])
    assert result.recommended != "temperature"
    assert ("cheap to retrain" in result.advice) == (informative == "last")


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")  # The labels exclude each other.
def test_many_labels_learn_from_both_sets():
    holdout, train, test = ((rows, np.eye(4)[y]) for rows, y in (HOLDOUT, TRAIN, TEST))
    scores = compare(*holdout, train, test, methods=["probe both"]).scores["test"]
    assert scores["probe both"]["nll"] == pytest.approx(nll(MultiLabelCalibrator().fit(*holdout, train=train), *test))
    policy = DecisionPolicy(MultiLabelCalibrator(), min_recall=0.5).fit(*holdout, train=train)
    assert is_trained_on(policy.calibrator_.probes_, TRAIN[0]).all()


def test_a_policy_gives_the_training_set_to_its_calibrator():
    policy = DecisionPolicy(coverage=0.9).fit(X, Y, train=TRAIN)
    rows = policy.split(X, Y).fitting
    expected = ProbeScalingCalibrator().fit(X[rows], Y[rows], train=TRAIN).predict_proba(TEST[0])
    assert_allclose(policy.predict_proba(TEST[0]), expected, atol=1e-6)
    pipeline = make_pipeline(Blockwise(StandardScaler()), LinearProbes(), ProbeScalingCalibrator())
    policy = DecisionPolicy(pipeline, coverage=0.9).fit(X, Y, train=TRAIN)
    assert is_trained_on(policy.calibrator_[1], policy.calibrator_[0].transform(TRAIN[0])).all()


def test_a_policy_leaves_out_training_rows_of_no_class_and_of_the_thresholds_groups():
    y, y_train = Y.astype(object), TRAIN[1].astype(object)
    y[-1] = y_train[-10:] = "oos"
    policy = DecisionPolicy(coverage=0.9, unknown="oos")
    policy.fit(X, y, groups=np.arange(200), train=(TRAIN[0], y_train, None, np.arange(300)))
    probes = policy.calibrator_.probes_
    expected = np.r_[is_trained_on(probes, X), np.ones(90, bool), np.zeros(10, bool)]
    assert (is_trained_on(probes, TRAIN[0]) == expected).all()


@pytest.mark.filterwarnings("ignore:.* hold-out rows are also in train")
def test_a_policy_refuses_a_training_set_that_it_cannot_use():
    with pytest.raises(ValueError, match="The probes were trained on"):
        DecisionPolicy(coverage=0.9).fit(X, Y, train=HOLDOUT)
    with pytest.raises(ValueError, match="TemperatureCalibrator has none"):
        DecisionPolicy(TemperatureCalibrator(), coverage=0.9).fit(X, Y, train=TRAIN)
    with pytest.raises(ValueError, match="The calibrator is frozen"):
        DecisionPolicy(FrozenEstimator(TemperatureCalibrator().fit(*TEST)), coverage=0.9).fit(X, Y, train=TRAIN)


def test_a_comparison_says_why_it_takes_no_weights_or_groups_with_the_training_set():
    with pytest.raises(TypeError, match=r"its length is 4.*groups from X"):
        compare(X, Y, train=(*TRAIN, None, np.arange(300)))

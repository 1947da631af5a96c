"""DecisionPolicy as an estimator: which rows it uses, what it refuses, and other libraries' answers."""

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline

import skprobe
from skprobe import DecisionPolicy, LinearProbes, ProbeScalingCalibrator, TemperatureCalibrator
from skprobe.decisions.acceptance import acceptance_thresholds, rows_for_error
from skprobe.decisions.sets import set_thresholds
from skprobe.messages import CalibrationWarning
from skprobe.rows.identity import content_keys
from tests.synthetic import network_activations, rebuilt, with_counts

X, y = network_activations(400)
NEW, NEW_LABELS = network_activations(299, seed=1)


def test_the_calibrator_never_sees_a_threshold_row_or_its_group():
    groups = np.arange(400) // 4
    policy = DecisionPolicy(coverage=0.9).fit(X, y, groups=groups)
    is_trained_on = np.isin(content_keys(X)[1], policy.calibrator_.probes_.training_keys_)
    aside = policy.split(X, y, groups).thresholds
    assert policy.n_threshold_rows_ == len(set(groups[aside])) == 50
    assert is_trained_on.sum() == 200
    assert not set(groups[aside]) & set(groups[is_trained_on])


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
@pytest.mark.parametrize("noise", [0, 0.01])
def test_copies_count_once(noise):
    rows = np.tile(np.arange(400), 3)
    random = np.random.default_rng(0)
    blocks = {name: X.block(name)[rows] for name in X.block_names}
    noisy = {name: block + noise * random.normal(size=block.shape) for name, block in blocks.items()}
    policy = DecisionPolicy(TemperatureCalibrator(), coverage=0.9).fit(rebuilt(X, X.logits[rows], noisy), y[rows])
    assert policy.n_threshold_rows_ == 300


def test_rows_with_coarse_scores_are_no_copies():
    policy = DecisionPolicy(TemperatureCalibrator(), coverage=0.9).fit(np.sign(X.logits), y)
    assert policy.n_threshold_rows_ == 300


def test_a_frozen_calibrator_leaves_all_rows_to_the_thresholds():
    calibrator = ProbeScalingCalibrator().fit(X, y)
    policy = DecisionPolicy(FrozenEstimator(calibrator), coverage=0.9).fit(NEW, NEW_LABELS)
    assert policy.n_threshold_rows_ == len(NEW)
    assert_array_equal(policy.predict_proba(NEW), calibrator.predict_proba(NEW))


def test_rows_that_a_frozen_calibrator_knows_are_refused(tmp_path):
    with pytest.raises(ValueError, match="rows that the calibrator was fitted on"):
        DecisionPolicy(FrozenEstimator(TemperatureCalibrator().fit(X.logits, y))).fit(X.logits, y)
    skprobe.save(make_pipeline(LinearProbes(), ProbeScalingCalibrator()).fit(X, y), tmp_path / "c.h5")
    with pytest.raises(ValueError, match="probes were trained on 400 of these 400"):
        DecisionPolicy(FrozenEstimator(skprobe.load(tmp_path / "c.h5"))).fit(X, y)


def test_probes_before_the_policy_are_refused():
    with pytest.raises(ValueError, match="probes inside the policy"):
        make_pipeline(LinearProbes(), DecisionPolicy()).fit(X, y)


def test_save_and_joblib_keep_the_decisions(tmp_path):
    policy = DecisionPolicy(coverage=0.9, max_error=0.1, set_score="adaptive").fit(X, y)
    skprobe.save(policy, tmp_path / "p.h5")
    joblib.dump(policy, tmp_path / "p.joblib")
    for loaded in (skprobe.load(tmp_path / "p.h5"), joblib.load(tmp_path / "p.joblib")):
        assert_array_equal(loaded.accept(NEW), policy.accept(NEW))
        assert_array_equal(loaded.predict_set(NEW[5:6]), policy.predict_set(NEW)[5:6])


def test_too_few_rows_accept_nothing_and_say_how_many_it_takes():
    with pytest.warns(CalibrationWarning, match="Nothing is accepted.* 289 confident rows"):
        policy = DecisionPolicy(TemperatureCalibrator(), max_error=0.01).fit(X, y)
    assert not policy.accept(NEW).any()
    for n_rows, is_enough in [(rows_for_error(0.01) - 1, False), (rows_for_error(0.01), True)]:
        thresholds = acceptance_thresholds(np.tile([0.995, 0.005], (n_rows, 1)), np.zeros(n_rows, int), 0.01)
        assert np.isfinite(thresholds[0]) == is_enough


@pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")
def test_a_rare_class_is_in_every_set():
    with pytest.warns(CalibrationWarning, match="in every prediction set: 3\\."):
        policy = DecisionPolicy(TemperatureCalibrator(), coverage=0.9, by_class=True).fit(*with_counts([90, 90, 90, 5]))
    assert policy.predict_set(NEW).all(axis=0).tolist() == [False, False, False, True]


def test_a_class_prior_is_warned_of():
    with pytest.warns(CalibrationWarning, match="own class frequencies"):
        DecisionPolicy(ProbeScalingCalibrator(class_prior="uniform"), coverage=0.9).fit(X, y)


@pytest.mark.parametrize(("n_rows", "rank"), [(9, 9), (10, 10), (19, 18), (99, 90), (100, 91)])
def test_the_quantile_is_the_finite_sample_one(n_rows, rank):
    scores = np.arange(1, n_rows + 1) / 128
    assert set_thresholds(np.c_[1 - scores, scores], np.zeros(n_rows, int), 0.9)[0] == rank / 128


@pytest.mark.parametrize("kind", [TemperatureCalibrator, ProbeScalingCalibrator])
def test_mapie_takes_a_calibrator_as_it_is_and_gives_the_same_sets(kind):
    mapie = pytest.importorskip("mapie.classification")
    calibrator = kind().fit(X, y)
    theirs = mapie.SplitConformalClassifier(calibrator, confidence_level=0.9, prefit=True)
    theirs.conformalize(NEW, NEW_LABELS)
    ours = DecisionPolicy(FrozenEstimator(calibrator), coverage=0.9).fit(NEW, NEW_LABELS)
    test = network_activations(2000, seed=2)[0]
    assert_array_equal(theirs.predict_set(test)[1][:, :, 0], ours.predict_set(test))
    assert_allclose(calibrator.predict_proba(test.to_numpy()), calibrator.predict_proba(test), atol=1e-5)


def test_texts_and_bare_logits_are_told_the_fix():
    X, y = network_activations(200)
    policy = DecisionPolicy(coverage=0.9).fit(X, y)
    for texts in (["a text"] * 200, np.array(["a text"] * 200)):
        for call in (policy.predict, policy.predict_set, policy.check, lambda rows: DecisionPolicy().fit(rows, y)):
            with pytest.raises(TypeError, match=r"make_pipeline\(extractor, policy\)"):
                call(texts)
    with pytest.raises(ValueError, match="need the hidden layers too"):
        policy.predict_set(X.logits)

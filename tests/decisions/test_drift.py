"""Familiarity and the drift check. benchmarks/test_policy_sweeps.py measures their rates over many seeds."""

import json

import numpy as np
import pytest
from scipy import stats
from sklearn.frozen import FrozenEstimator

import skprobe
from skprobe import Activations, DecisionPolicy, IsotonicCalibrator, ProbeScalingCalibrator, TemperatureCalibrator
from tests.decisions.draws import (
    SHIFTED_PRIOR,
    checks_under_label_shift,
    count_false_alarms,
    policy_on_logits,
    random_logits,
)
from tests.synthetic import network_activations, rebuilt, with_counts

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def with_wider_block(X, factor):
    return rebuilt(X, blocks={"block0": X.block("block0"), "block1": factor * X.block("block1")})


@pytest.fixture(scope="module")
def policy():
    return DecisionPolicy(TemperatureCalibrator(), coverage=0.9, max_error=0.1).fit(*network_activations(4000))


def test_familiarity_is_uniform_and_falls_with_entropy_and_with_novelty(policy):
    X, _ = network_activations(2000, seed=1)
    assert stats.kstest(policy.familiarity(X), "uniform").statistic < 0.05
    assert np.mean(policy.familiarity(with_wider_block(X, 3)) < 0.05) > 0.95
    assert np.mean(policy.familiarity(rebuilt(X, logits=X.logits / 20)) < 0.05) > 0.95
    np.testing.assert_array_equal(policy.familiarity(X[:3]), policy.familiarity(X)[:3])


def test_familiarity_is_uniform_where_the_calibrator_ties_rows():
    policy = DecisionPolicy(IsotonicCalibrator()).fit(*random_logits(4000, 0, n_classes=2))
    assert stats.kstest(policy.familiarity(random_logits(2000, 1, n_classes=2)[0]), "uniform").statistic < 0.05


def test_coarse_scores_are_neither_unfamiliar_nor_drifted():
    (X, y), (new, _) = random_logits(2000, 0, n_classes=2), random_logits(1000, 1, n_classes=2)
    policy = DecisionPolicy(TemperatureCalibrator()).fit(np.round(X / 4), y)
    assert np.mean(policy.familiarity(np.round(new / 4)) <= 0.1) <= 0.1
    result = policy.check(np.round(new / 4))
    assert (result.drifted, result.n_independent) == (False, 1000)


def test_hidden_layers_are_needed_once_fitted_on(policy):
    with pytest.raises(ValueError, match="fitted with hidden layers"):
        policy.familiarity(network_activations(5)[0].logits)


@pytest.mark.parametrize(("n_rows", "n_classes", "margin"), [(200, 4, 1.8), (1000, 4, 0.7), (1000, 100, 3)])
@pytest.mark.parametrize("with_labels", [False, True])
def test_false_alarms_are_rare(n_rows, n_classes, margin, with_labels):
    assert count_false_alarms(8, n_rows, n_classes, margin, with_labels) <= 1


@pytest.mark.parametrize("margin", [1.0, 2.5])
def test_label_shift_is_not_called_changed_inputs(margin):
    checks = checks_under_label_shift(8, margin)
    assert sum(check.cause == "class mix" for check in checks) >= 7
    np.testing.assert_allclose(np.mean([check.class_prior for check in checks], axis=0), SHIFTED_PRIOR, atol=0.04)


def test_label_shift_with_hidden_layers_and_its_remedy(policy):
    X, y = with_counts([1000, 100, 100, 100])
    result = policy.check(X)
    assert (result.drifted, result.cause) == (True, "class mix")
    assert result.expected_accuracy == pytest.approx(np.mean(policy.predict(X) == y), abs=0.03)
    mended = DecisionPolicy(ProbeScalingCalibrator(class_prior=result.class_prior)).fit(*network_activations(2000))
    assert not mended.check(X).drifted


def test_changed_inputs_are_found_where_the_logits_are_as_before(policy):
    X, _ = network_activations(500, seed=2)
    assert not policy.check(X).drifted
    assert policy.check(with_wider_block(X, 1.2)).cause == "inputs"


def test_copies_and_groups_count_once(policy):
    X, _ = network_activations(100, seed=3)
    rows = np.repeat(np.arange(100), 10)
    random = np.random.default_rng(0)
    blocks = {
        name: X.block(name)[rows] + random.normal(0, 0.01, (1000, X.block(name).shape[1])) for name in X.block_names
    }
    for result in (policy.check(X[rows]), policy.check(Activations(blocks, X.logits[rows]))):
        assert (result.drifted, result.n_independent) == (False, 100)
    assert policy.check(network_activations(1000, seed=3)[0], groups=rows).n_independent == 100


def test_labels_show_broken_guarantees(policy):
    X, y = network_activations(1000, seed=4)
    kept = policy.check(X, y)
    assert not kept.drifted
    assert kept.measured["accuracy"] == np.mean(policy.predict(X) == y)
    broken = policy.check(X, np.r_[np.roll(y[:300], 1), y[300:]])
    assert broken.drifted
    assert max(broken.p_values["coverage"], broken.p_values["error"]) < 1e-4


def test_the_text_has_a_sentence_only_for_what_matters(policy):
    X, y = network_activations(1000, seed=4)
    unchanged = str(policy.check(X, y))
    assert unchanged.startswith("Drift: none found, in 1,000 rows.\n")
    assert "differ" not in unchanged
    assert "can be missed" in unchanged
    assert "in 250 groups" in str(policy.check(X, groups=np.arange(1000) // 4))
    shifted = str(policy.check(with_counts([1000, 100, 100, 100])[0]))
    assert "The class frequencies differ" in shifted
    assert "The inputs differ" not in shifted
    assert "class_prior=" in shifted
    assert "--class-prior" not in shifted


def test_wrong_labels_are_not_blamed_on_the_inputs_alone(policy):
    X, y = network_activations(500, seed=2)
    assert not policy.check(X).drifted
    assert "Check that the labels are right" in policy.check(X, np.roll(y, 1)).advice


def test_a_small_reference_gets_a_warning():
    with pytest.warns(UserWarning, match="only 10 reference rows"):
        policy_on_logits(20, 0).check(random_logits(200, 1)[0])


def test_string_labels_and_a_frozen_calibrator_survive_saving(tmp_path):
    names = np.array(["d", "a", "c", "b"])
    (X, y), (own, of_own) = network_activations(600), network_activations(600, seed=5)
    calibrator = TemperatureCalibrator(classes=names).fit(own, names[of_own])
    policy = DecisionPolicy(FrozenEstimator(calibrator)).fit(X, names[y])
    skprobe.save(policy, tmp_path / "policy.h5")
    loaded = skprobe.load(tmp_path / "policy.h5")
    new, _ = with_counts([400, 40, 40, 40])
    np.testing.assert_array_equal(loaded.familiarity(new), policy.familiarity(new))
    found = json.loads(json.dumps(loaded.check(new).to_dict()))
    assert found["classes"][np.argmax(found["class_prior"])] == "d"

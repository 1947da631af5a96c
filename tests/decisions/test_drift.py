import json

import numpy as np
import pytest
from scipy import stats
from sklearn.frozen import FrozenEstimator

import skprobe
from skprobe import Activations, DecisionPolicy, IsotonicCalibrator, ProbeScalingCalibrator, TemperatureCalibrator
from tests.synthetic import network_activations, rebuilt, with_counts

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def logits_of(n_rows, seed, n_classes=4, prior=None, margin=1.8):
    random = np.random.default_rng(seed)
    y = random.choice(n_classes, n_rows, p=prior)
    return 4 * (margin * np.eye(n_classes)[y] + random.normal(size=(n_rows, n_classes))), y


def of_logits(n_rows, seed, n_classes=4, margin=1.8, **options):
    rows = logits_of(n_rows, 10_000 + seed, n_classes, margin=margin)
    return DecisionPolicy(TemperatureCalibrator(), **options).fit(*rows)


def with_wider_block(X, factor):
    return rebuilt(X, blocks={"block0": X.block("block0"), "block1": factor * X.block("block1")})


@pytest.fixture(scope="module")
def policy():
    return DecisionPolicy(TemperatureCalibrator(), coverage=0.9, max_error=0.1).fit(*network_activations(4000))


def test_familiarity_is_uniform_and_sees_either_sign(policy):
    X, _ = network_activations(2000, seed=1)
    assert stats.kstest(policy.familiarity(X), "uniform").statistic < 0.05
    assert np.mean(policy.familiarity(with_wider_block(X, 3)) < 0.05) > 0.95
    assert np.mean(policy.familiarity(rebuilt(X, logits=X.logits / 20)) < 0.05) > 0.95
    np.testing.assert_array_equal(policy.familiarity(X[:3]), policy.familiarity(X)[:3])


def test_familiarity_is_uniform_where_the_calibrator_ties_rows():
    policy = DecisionPolicy(IsotonicCalibrator()).fit(*logits_of(4000, 0, n_classes=2))
    assert stats.kstest(policy.familiarity(logits_of(2000, 1, n_classes=2)[0]), "uniform").statistic < 0.05


def test_coarse_scores_are_neither_unfamiliar_nor_drifted():
    (X, y), (new, _) = logits_of(2000, 0, n_classes=2), logits_of(1000, 1, n_classes=2)
    policy = DecisionPolicy(TemperatureCalibrator()).fit(np.round(X / 4), y)
    assert np.mean(policy.familiarity(np.round(new / 4)) <= 0.1) <= 0.1
    result = policy.check(np.round(new / 4))
    assert (result.drifted, result.n_independent) == (False, 1000)


def test_hidden_layers_are_needed_once_fitted_on(policy):
    with pytest.raises(ValueError, match="fitted with hidden layers"):
        policy.familiarity(network_activations(5)[0].logits)


@pytest.mark.slow
@pytest.mark.parametrize(("n_rows", "n_classes", "margin"), [(200, 4, 1.8), (1000, 4, 0.7), (1000, 100, 3)])
@pytest.mark.parametrize("with_labels", [False, True])
def test_false_alarms_over_references_and_new_rows(n_rows, n_classes, margin, with_labels):
    alarms = []
    for seed in range(60):
        X, y = logits_of(1000, seed, n_classes, margin=margin)
        policy = of_logits(n_rows, seed, n_classes, margin, coverage=0.9, max_error=0.2)
        alarms.append(policy.check(X, y if with_labels else None).drifted)
    assert np.mean(alarms) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("margin", [1.0, 2.5])
def test_a_changed_mix_is_not_called_changed_inputs(margin):
    prior = np.array([10, 1, 1, 1]) / 13
    found = [
        of_logits(2000, seed, margin=margin).check(logits_of(2000, seed, prior=prior, margin=margin)[0])
        for seed in range(60)
    ]
    assert np.mean([result.cause == "class mix" for result in found]) >= 0.95
    np.testing.assert_allclose(np.mean([result.class_prior for result in found], axis=0), prior, atol=0.02)


def test_a_changed_mix_with_hidden_layers_and_its_remedy(policy):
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


def test_wrong_labels_are_not_blamed_on_the_inputs_alone(policy):
    X, y = network_activations(500, seed=2)
    assert not policy.check(X).drifted
    assert "Check that the labels are right" in policy.check(X, np.roll(y, 1)).advice


def test_a_small_reference_gets_a_warning():
    with pytest.warns(UserWarning, match="rows to compare with number only 10,"):
        of_logits(20, 0).check(logits_of(200, 1)[0])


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

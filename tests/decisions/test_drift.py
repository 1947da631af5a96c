"""Familiarity and the drift check. benchmarks/test_drift.py measures their rates over many seeds."""

import json
import re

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
from tests.decisions.traffic import KINDS, checks_without_drift, traffic, with_strangers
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


def test_a_few_strangers_raise_an_alarm_that_gives_their_share_and_their_rows():
    results = []
    for seed in range(10):
        policy = DecisionPolicy(TemperatureCalibrator(), max_error=0.05).fit(*with_strangers(2000, 0, 100 + seed))
        X, _ = with_strangers(1000, 0.05, seed)
        results.append(policy.check(X))
    assert sum("unfamiliar" in result.failed_tests and result.cause == "inputs" for result in results) >= 9
    assert np.mean([result.sizes["unfamiliar"] for result in results]) == pytest.approx(0.05, abs=0.015)
    result, familiarity = results[-1], policy.familiarity(X)
    assert result.unfamiliar_share == np.mean(familiarity <= 0.01)
    assert result.reference_unfamiliar_share == pytest.approx(0.01, abs=0.001)
    assert (result.accepted_share, result.reference_accepted_share) == (policy.accept(X).mean(), policy.accepted_share_)
    assert max(result.strangest_rows) < 50
    assert re.search(rf"unfamiliar +1\.0% +{result.unfamiliar_share:.1%}\n", str(result))


@pytest.mark.parametrize("kind", KINDS[1:])
def test_repeated_rows_cause_no_false_alarms(kind):
    checks = checks_without_drift(kind, n_draws=4, n_holdout=3000, n_new=20_000 if kind == "recurring" else 4000)
    assert sum(any(result.drifted for result in pair) for pair in checks) <= 1


@pytest.mark.parametrize("kind", KINDS[1:])
def test_repeated_rows_do_not_hide_drift(kind):
    policy = DecisionPolicy(TemperatureCalibrator()).fit(*traffic(kind, 3000, 1))
    X, _ = traffic(kind, 3000, 2)
    assert policy.check(np.vstack([X, random_logits(1500, 3)[0] / 3])).cause == "inputs"


def test_figures_are_by_row_and_an_input_whose_labels_differ_is_no_copy():
    policy = policy_on_logits(3000, 0, max_error=0.08)
    X, y = traffic("one ambiguous input", 2000, 1)
    result = policy.check(X, y)
    is_wrong = policy.predict(X) != y
    assert result.measured == pytest.approx(
        {"accuracy": 1 - is_wrong.mean(), "error": is_wrong[policy.accept(X)].mean()}
    )
    assert "error" in result.failed_tests


def test_a_flood_of_one_input_is_reported_without_an_alarm():
    X, _ = random_logits(1000, 1)
    X[600:] = 0
    result = policy_on_logits(2000, 0).check(X)
    assert (result.drifted, result.unfamiliar_share > 0.4, result.strangest_rows[0]) == (False, True, 600)
    assert "row 600, comes 400 times" in result.notes[0]
    assert "treat this as drift" in result.notes[0]


def test_few_groups_are_called_groups_and_figures_are_still_by_row(policy):
    X, y = network_activations(600, seed=4)
    with pytest.warns(UserWarning, match="only 3 groups"):
        result = policy.check(X, y, groups=np.arange(600) % 3)
    assert result.measured["accuracy"] == np.mean(policy.predict(X) == y)


def test_a_gap_within_chance_is_shown_beside_the_promise():
    policy = policy_on_logits(3000, 0, max_error=0.05)
    X, _ = random_logits(1000, 1)
    y = policy.predict(X)
    accepted = np.flatnonzero(policy.accept(X))
    spoiled = accepted[: round(0.061 * len(accepted))]
    y[spoiled] = (y[spoiled] + 1) % 4
    text = " ".join(str(policy.check(X, y)).split())
    share = len(spoiled) / len(accepted)
    assert f"{share:.1%} are wrong, and the promise is at most 5%. The gap is within chance" in text


@pytest.mark.parametrize("by_class", [False, True])
def test_labels_test_the_recall_and_only_the_classes_that_may_be_accepted(by_class):
    policy = policy_on_logits(4000, 0, max_error=0.1, accept_classes=0, min_recall=0.9, positive=1, by_class=by_class)
    X, y = random_logits(2000, 1)
    kept = policy.check(X, y)
    assert not kept.drifted
    assert kept.promised == {"error": 0.1, "recall": 0.9}
    assert kept.measured["recall"] == pytest.approx(policy.flag(X)[y == 1].mean())
    assert kept.measured["error"] == np.mean(y[policy.accept(X)] != 0)
    assert (kept.flagged_share, kept.reference_flagged_share) == (policy.flag(X).mean(), policy.flagged_share_)
    broken = policy.check(X, np.where((y == 2) & (np.arange(2000) < 1000), 1, y))
    assert "recall" in broken.failed_tests
    assert "error" not in broken.failed_tests


def test_rows_of_no_class_are_expected_at_their_share_and_are_errors_if_accepted():
    policy = DecisionPolicy(TemperatureCalibrator(), coverage=0.9, max_error=0.1, unknown=-1)
    policy.fit(*with_strangers(4000, 0.1, 0))
    X, y = with_strangers(2000, 0.1, 1)
    result = policy.check(X, y)
    assert not result.drifted
    assert not policy.check(X).drifted
    assert result.reference_unfamiliar_share == pytest.approx(result.unfamiliar_share, abs=0.03)
    assert result.measured["unknown"] == 0.1
    assert policy.accept(X)[:200].any()
    assert result.measured["error"] == np.mean((policy.predict(X) != y)[policy.accept(X)])
    assert result.measured["coverage"] == pytest.approx(policy.predict_set(X)[np.arange(2000), y][200:].mean())
    X, y = with_strangers(2000, 0.2, 2)
    assert policy.check(X).cause == policy.check(X, y).cause == "inputs"


def test_the_prior_of_many_classes_is_shrunk():
    prior = np.r_[np.full(5, 10), np.ones(145)] / 195
    X, y = random_logits(600, 1, 150, prior, margin=5)
    policy = policy_on_logits(3000, 0, 150, margin=5)
    counted = np.bincount(y, minlength=150) / 600
    assert counted.min() == 0
    np.testing.assert_array_equal(policy.check(X, y).class_prior, counted)
    for estimate in (policy.check(X).class_prior, policy.check(X, y).suggested_prior):
        assert estimate.min() > 1e-3
        assert np.abs(estimate - prior).sum() < 0.9 * np.abs(counted - prior).sum()


def test_copies_of_rows_that_were_fitted_on_do_not_bias_the_reference():
    n_alarms = 0
    for seed in range(8):
        X, y = network_activations(400, seed=seed, widths=(100, 100))
        twice = np.repeat(np.arange(400), 2)
        policy = DecisionPolicy(TemperatureCalibrator()).fit(X[twice], y[twice])
        n_alarms += policy.check(network_activations(1000, seed=100 + seed, widths=(100, 100))[0]).drifted
    assert n_alarms <= 1


@pytest.mark.parametrize(("before", "now"), [(0.12, 0.3), (0.3, 0.6), (0.3, 0.12)])
def test_labels_show_a_change_in_the_share_of_rows_of_no_class(before, now):
    policy = DecisionPolicy(TemperatureCalibrator(), unknown=-1).fit(*with_strangers(1000, before, 0))
    result = policy.check(*with_strangers(500, now, 1))
    assert (result.cause, result.failed_tests[0], result.unknown_share) == ("inputs", "unknown", now)
    assert result.reference_unknown_share == pytest.approx(before, abs=0.02)
    assert re.search(rf"of no class +{result.reference_unknown_share:.1%} +{now:.1%}\n", str(result))
    assert not policy.check(*with_strangers(500, before, 1)).drifted


def test_rows_without_the_groups_that_the_fit_had_get_a_warning(tmp_path, recwarn):
    (X, y), (new, _) = random_logits(600, 0), random_logits(200, 1)
    policy = DecisionPolicy(TemperatureCalibrator()).fit(X, y, groups=np.arange(600) // 2)
    skprobe.save(policy, tmp_path / "policy.h5")
    with pytest.warns(UserWarning, match="fitted with groups, but these rows have none"):
        skprobe.load(tmp_path / "policy.h5").check(new)
    policy.check(new, groups=np.arange(200))
    policy.fit(X, y, groups=np.arange(600)).check(new)
    assert not recwarn.list

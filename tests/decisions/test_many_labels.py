"""A policy for rows that have many labels."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import binom
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

import skprobe
from skprobe import DecisionPolicy, MultiLabelCalibrator, TemperatureCalibrator
from skprobe.messages import CalibrationWarning
from tests.decisions.dependent import label_sets, mean_share


@pytest.fixture(scope="module")
def calibrator():
    return FrozenEstimator(MultiLabelCalibrator().fit(*label_sets(300, 99)))


def mean_recall(flags, Y):
    rows, labels = np.nonzero(Y == 1)
    return mean_share(flags[rows, labels], rows)


def test_the_threshold_agrees_with_mapies(calibrator):
    control = pytest.importorskip("mapie.risk_control")
    X, Y = label_sets(600, 0)
    policy = DecisionPolicy(calibrator, min_recall=0.9).fit(X, Y)
    has_label = Y.any(axis=1)  # MAPIE refuses the other rows.
    thresholds = {}
    for bound in ("hoeffding", "wsr"):
        controller = control.MultiLabelClassificationController(
            lambda proba: proba, method="rcps", confidence_level=0.9, rcps_bound=bound
        )
        thresholds[bound] = controller.calibrate(policy.predict_proba(X[has_label]), Y[has_label]).best_predict_param[0]
    assert (policy.flag_threshold_ > thresholds["hoeffding"]).all()
    assert_allclose(policy.flag_threshold_, thresholds["wsr"], atol=0.03)


@pytest.mark.parametrize("by_class", [False, True])
def test_the_recall_holds_over_draws_with_missing_labels(calibrator, by_class):
    X, Y = label_sets(5000, 1000)
    recalls = []
    for seed in range(20):
        policy = DecisionPolicy(calibrator, min_recall=0.8, by_class=by_class).fit(*label_sets(500, seed, missing=0.3))
        flags = policy.flag(X)
        recalls.append(((flags * Y).sum(axis=0) / Y.sum(axis=0)).min() if by_class else mean_recall(flags, Y))
    assert (np.array(recalls) < 0.8).sum() <= binom.ppf(0.9, 20, 0.1)
    assert np.mean(recalls) < 0.88
    assert "Missing labels are left out" in policy.guarantees_[0]


def test_a_label_with_too_few_positives_is_flagged_in_every_row(calibrator):
    X, Y = label_sets(500, 0, shares=(0.4, 0.3, 0.2, 0.01))
    with pytest.warns(CalibrationWarning, match="flagged in every row: 'a'. A recall of 90% needs 36 rows with 'a'"):
        policy = DecisionPolicy(calibrator, min_recall=0.9, by_class=True).fit(X, Y)
    assert policy.flag(X).all(axis=0).tolist() == [False, False, False, True]


def test_the_default_calibrator_is_served_and_saved_alike(tmp_path):
    policy = DecisionPolicy(min_recall=0.9, positive=["d", "b"]).fit(*label_sets(600, 0, with_block=True))
    assert isinstance(policy.calibrator_, MultiLabelCalibrator)
    X, _ = label_sets(200, 1, with_block=True)
    expected = policy.decisions(X, policy.predict_proba(X))
    assert expected["flag"].any(axis=0).tolist() == [True, False, True, False]
    tensors = [torch.tensor(values).float() for values in (X.block("hidden"), policy.calibrator_.decision_function(X))]
    outputs = policy.served()({"hidden": tensors[0]}, tensors[1], torch.tensor(X.logits).float())
    assert_array_equal(outputs["flag"], expected["flag"])
    assert_allclose(outputs["familiarity"], expected["familiarity"], atol=0.01)
    assert 0.4 < expected["familiarity"].mean() < 0.6
    skprobe.save(policy, tmp_path / "p.h5")
    assert_array_equal(skprobe.load(tmp_path / "p.h5").flag(X), expected["flag"])


def test_plain_logits_take_their_names_from_a_table_of_labels():
    pandas = pytest.importorskip("pandas")
    X, Y = label_sets(400, 0)
    table = pandas.DataFrame(Y, columns=list("dcba"))
    policy = DecisionPolicy(MultiLabelCalibrator(), min_recall=0.9, positive="c").fit(X.logits, table)
    assert policy.classes_.tolist() == list("dcba")
    assert policy.positive_columns_.tolist() == [1]
    lists = [[name for name, has in row.items() if has] for _, row in table.iterrows()]
    assert policy.check(X.logits, lists).measured["recall"] == policy.flag(X.logits)[Y[:, 1] == 1, 1].mean()


@pytest.mark.parametrize(
    "option",
    [{"coverage": 0.9}, {"max_error": 0.1}, {"accept_classes": 1}, {"unknown": "none"}, {"set_score": "adaptive"}],
)
def test_options_for_one_class_a_row_are_refused_by_name(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}= is not available where each row is an input with any"):
        DecisionPolicy(**option).fit(*label_sets(50, 0))


def test_a_calibrator_of_one_class_a_row_is_refused():
    with pytest.raises(ValueError, match="Use MultiLabelCalibrator"):
        DecisionPolicy(TemperatureCalibrator(), min_recall=0.9).fit(*label_sets(50, 0))


def test_rows_that_a_frozen_calibrator_has_seen_are_refused(calibrator):
    with pytest.raises(ValueError, match="the rows that the calibrator was fitted on"):
        DecisionPolicy(calibrator, min_recall=0.9).fit(*label_sets(300, 99))


def test_copies_and_the_rows_of_a_group_count_once(calibrator):
    X, Y = label_sets(200, 0)
    expected = DecisionPolicy(calibrator, min_recall=0.9).fit(X, Y)
    rows = np.tile(np.arange(200), 4)
    assert_array_equal(clone(expected).fit(X[rows], Y[rows]).flag_threshold_, expected.flag_threshold_)
    grouped = DecisionPolicy(calibrator, min_recall=0.9)
    with pytest.warns(CalibrationWarning, match="needs 22 groups with a positive .* there are 20"):
        grouped.fit(X, Y, groups=np.arange(200) // 10)


def test_check_finds_changed_inputs_labels_and_recall(calibrator):
    policy = DecisionPolicy(calibrator, min_recall=0.9).fit(*label_sets(1500, 0))
    X, Y = label_sets(1000, 1, missing=0.2)
    result = policy.check(X, Y)
    assert not result.drifted
    assert not policy.check(X).drifted
    assert result.measured["recall"] == pytest.approx(mean_recall(policy.flag(X), Y))
    assert_allclose(result.class_shares, (Y == 1).sum(axis=0) / (Y >= 0).sum(axis=0))

    X, Y = label_sets(1000, 2, shares=(0.4, 0.3, 0.2, 0.25))
    assert "class mix" in policy.check(X).failed_tests
    assert "Some label is not as frequent" in str(policy.check(X, Y))
    X, Y = label_sets(1000, 3, skill=2)
    assert policy.check(X).cause == "inputs"
    assert "recall" in policy.check(X, Y).failed_tests

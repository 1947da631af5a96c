"""Equal rows and groups in a policy's hold-out set. test_guarantees.py tests the rates that they give."""

import warnings

import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator
from typer.testing import CliRunner

from skprobe import DecisionPolicy, ProbeScalingCalibrator, TemperatureCalibrator, load
from skprobe.cli import app
from skprobe.messages import CalibrationWarning
from tests.decisions.draws import ambiguous_input_with_a_hidden_layer, plain_rows
from tests.synthetic import network_activations

pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")


def test_copies_count_once_however_many_there_are_and_are_reported():
    logits, y = plain_rows(300, 0)
    rows = np.repeat(np.arange(300), [10, 21] + [10] * 298)
    with pytest.warns(CalibrationWarning, match="2,711 of the 3,011 rows repeat another.* rows 10, 11, 12 and 18 more"):
        policy = DecisionPolicy(TemperatureCalibrator(), coverage=0.9).fit(logits[rows], y[rows])
    assert policy.n_threshold_rows_ == 225
    assert "2,711 of the 3,011 rows" in policy.guarantees_[-1]
    split = policy.split(logits[rows], y[rows])
    assert not set(rows[split.fitting]) & set(rows[split.thresholds])
    assert not set(split.fitting) & set(split.traffic)


def test_a_few_copies_with_another_label_are_still_copies():
    logits, y = plain_rows(300, 0)
    rows = np.repeat(np.arange(300), 10)
    y = y[rows]
    y[::300] = 1 - y[::300]
    assert DecisionPolicy(TemperatureCalibrator(), coverage=0.9).fit(logits[rows], y).n_threshold_rows_ == 225


def test_a_common_input_has_its_weight_on_whichever_side_it_falls():
    X, y = ambiguous_input_with_a_hidden_layer(1000, 0)
    is_common = X.logits[:, 1] == 0
    sides = set()
    for seed in range(6):
        split = DecisionPolicy(random_state=seed).split(X, y)
        sides.add(is_common[split.fitting].any())
        assert is_common[split.traffic].mean() == pytest.approx(is_common.mean(), abs=0.04)
    assert sides == {False, True}


@pytest.mark.parametrize("kind", [TemperatureCalibrator, ProbeScalingCalibrator])
def test_an_input_that_recurs_is_no_leak_for_a_frozen_calibrator(kind):
    calibrator = kind().fit(*ambiguous_input_with_a_hidden_layer(400, 0))
    with warnings.catch_warnings(record=True, action="always") as caught:
        DecisionPolicy(FrozenEstimator(calibrator), coverage=0.9).fit(*ambiguous_input_with_a_hidden_layer(400, 1))
    assert ["repeat another" in str(each.message) for each in caught] == [True]


def test_a_group_for_each_row_says_that_equal_scores_are_no_copies():
    y = np.arange(400) % 2
    votes = 3.0 * np.eye(2)[y]
    with pytest.warns(CalibrationWarning, match=r"groups=np.arange\(len\(y\)\)"):
        assert DecisionPolicy(TemperatureCalibrator(), max_error=0.05).fit(votes, y).accepted_share_ == 0
    assert DecisionPolicy(TemperatureCalibrator(), max_error=0.05).fit(votes, y, np.arange(400)).accepted_share_ == 1


def test_rounded_scores_without_errors_are_not_refused_as_a_leak():
    y = np.arange(400) % 2
    votes = 3.0 * np.eye(2)[y]
    calibrator = FrozenEstimator(TemperatureCalibrator().fit(votes[:100], y[:100]))
    with pytest.warns(CalibrationWarning, match="Unless the scores are rounded, that is a leak"):
        policy = DecisionPolicy(calibrator, max_error=0.05).fit(votes[100:], y[100:], np.arange(300))
    assert policy.accepted_share_ == 1


def test_too_few_groups_are_called_groups():
    X, y = network_activations(300)
    policy = DecisionPolicy(TemperatureCalibrator(), coverage=0.9, max_error=0.1, min_recall=0.9, positive=1)
    policy.fit(X, y, groups=np.arange(300) % 3)
    assert len(policy.shortfalls_) == 3
    for message in policy.shortfalls_:
        assert "The 300 rows are in 3 groups, and each group counts once" in message
        assert "Add rows" not in message


def test_the_column_of_the_groups_is_named(tmp_path):
    logits, y = plain_rows(90, 0)
    lines = [f"{a},{b},{label},s{row % 3}" for row, ((a, b), label) in enumerate(zip(logits, y, strict=True))]
    (tmp_path / "s.csv").write_text("\n".join(["logit_0,logit_1,label,group", *lines]))
    arguments = ["fit", str(tmp_path / "s.csv"), "--logits", "--max-error", "0.1", "-o", str(tmp_path / "p.h5")]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert "in 3 groups, from the column 'group'" in load(tmp_path / "p.h5").shortfalls_[0]

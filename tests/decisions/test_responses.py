"""A policy for responses accepts only those that it thinks right."""

import numpy as np
import pytest

from skprobe import DecisionPolicy, PlattCalibrator
from tests.decisions.dependent import responses


@pytest.mark.parametrize("max_error", [0.15, 0.6])  # The second would allow a threshold below one half.
def test_the_bound_is_on_the_wrong_responses_among_the_accepted(max_error):
    policy = DecisionPolicy(max_error=max_error).fit(*responses(2000, 0))
    X, y = responses(5000, 1)
    is_accepted = policy.accept(X)
    assert is_accepted.mean() > 0.15
    assert (policy.predict(X)[is_accepted] == 1).all()
    assert 1 - y[is_accepted].mean() <= max_error
    assert f"at most {max_error:.0%} of accepted responses are wrong" in policy.guarantees_[0]
    result = policy.check(X, y)
    assert result.measured["error"] == pytest.approx(1 - y[is_accepted].mean())
    assert "Of the accepted responses" in str(result)
    assert not result.drifted


def test_on_logits_alone_the_default_calibrator_is_as_good_as_platt_scaling():
    X, y = responses(2000, 0)
    policy = DecisionPolicy(max_error=0.2).fit(X, y)
    rows = policy.split(X, y).fitting
    expected = PlattCalibrator().fit(X[rows], y[rows]).predict_proba(X)
    np.testing.assert_allclose(policy.predict_proba(X), expected, atol=0.03)


def test_the_responses_to_one_prompt_count_once_and_wrong_ones_can_be_asked_for():
    X, y = responses(3000, 0, per_prompt=3)
    policy = DecisionPolicy(max_error=0.15, accept_classes=[0, 1]).fit(X, y)
    assert policy.n_threshold_rows_ == 750
    assert "responses to one prompt" in policy.guarantees_[-1]
    assert set(policy.predict(X)[policy.accept(X)]) == {0, 1}

"""Calibrator files in format version 2, which every later release must open with the same results.

Each was fitted on other images than version1/cache.h5 holds, through the same network. Never write them again.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from skprobe import CalibratedModel, load, load_cache
from tests.released import test_version1 as version1
from tests.synthetic import small_cnn

FOLDER = Path(__file__).parent / "version2"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))


def rows():
    return load_cache(version1.FOLDER / "cache.h5")[0]


@pytest.mark.parametrize("name", ["temperature", "last_layer", "prior_and_top", "memory"])
def test_a_calibrator_predicts_and_serves(name):
    calibrator, model = load(FOLDER / f"{name}.h5"), small_cnn()
    assert_allclose(calibrator.predict_proba(rows()), EXPECTED[name], atol=1e-4)
    weights = np.load(version1.FOLDER / "weights.npz")
    model.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    served = CalibratedModel(model, calibrator)(torch.tensor(version1.EXPECTED["inputs"])).softmax(dim=1)
    assert_allclose(served, EXPECTED[name], atol=2e-3)


def test_a_policy_decides():
    policy, X = load(FOLDER / "policy.h5"), rows()
    assert_allclose(policy.predict_proba(X), EXPECTED["policy"], atol=1e-4)
    assert_array_equal(policy.predict_set(X), EXPECTED["sets"])
    assert_array_equal(policy.accept(X), EXPECTED["accepted"])
    assert_allclose(policy.familiarity(X), EXPECTED["familiarity"], atol=0.01)
    assert policy.check(X).expected_accuracy == pytest.approx(EXPECTED["expected_accuracy"], abs=1e-3)

"""Files in format version 1, which every later release must open with the same results. Never write them again."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator

from skprobe import CalibratedModel, ProbeScalingCalibrator, load, load_cache
from tests.synthetic import small_cnn

# The records hold predictions for the few rows that were fitted on, which skprobe warns about.
pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

FOLDER = Path(__file__).parent / "version1"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
CALIBRATORS = ["uncalibrated", "temperature", "platt", "isotonic", "spline", "matrix", "probe", "kinds", "pipeline"]


@pytest.mark.parametrize("name", ["cache.h5", "sharded.h5"])
def test_a_cache_opens_whole(name):
    X, y = load_cache(FOLDER / name)
    assert (X.block_names, X.class_names) == (["0", "1"], ["dog", "cat", "owl"])
    assert_array_equal(X.to_numpy(), EXPECTED["activations"])
    assert_array_equal(y, EXPECTED["labels"])
    assert_array_equal(X.groups, np.arange(100) // 2)


@pytest.mark.parametrize("name", CALIBRATORS)
def test_a_calibrator_predicts_and_serves(name):
    calibrator, model = load(FOLDER / f"{name}.h5"), small_cnn()
    assert_allclose(calibrator.predict_proba(load_cache(FOLDER / "cache.h5")[0]), EXPECTED[name], atol=1e-5)
    model.load_state_dict({key: torch.tensor(value) for key, value in np.load(FOLDER / "weights.npz").items()})
    served = CalibratedModel(model, calibrator)(torch.tensor(EXPECTED["inputs"])).softmax(dim=1)
    assert_allclose(served, EXPECTED[name], atol=2e-3)


def test_saved_probes_still_know_their_training_rows():
    with pytest.raises(ValueError, match="trained on 100 of these 100"):
        ProbeScalingCalibrator(probes=FrozenEstimator(load(FOLDER / "probe.h5").probes_)).fit(
            *load_cache(FOLDER / "cache.h5")
        )

"""Fitting gives the probabilities that it gave in the release, up to rounding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.released import examples

# The records hold predictions for the few rows that were fitted on, which skprobe warns about.
pytestmark = pytest.mark.filterwarnings("ignore::skprobe.messages.CalibrationWarning")

EXPECTED = dict(np.load(examples.RECORDS / "fits.npz"))


@pytest.mark.parametrize("name", examples.REPEATABLE)
def test_a_fit_gives_the_released_probabilities(name):
    calibrator = examples.REPEATABLE[name]().fit(*examples.fitting_rows(name))
    X, _ = examples.all_rows()
    assert_allclose(calibrator.predict_proba(X), EXPECTED[name], atol=1e-4)

"""Every calibrator's numpy and torch formulas agree, however extreme the logits."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

from skprobe import Activations, ProbeScalingCalibrator
from skprobe.calibrators.catalogue import METHODS, make_calibrator
from tests.synthetic import network_activations

LOGIT = st.one_of(
    st.floats(-20, 20, width=32), st.floats(-(2.0**100), 2.0**100, width=32), st.sampled_from([-np.inf, 0.0, 1e4, -1e4])
)
LOGITS = arrays(np.float32, (3, 4), elements=LOGIT).filter(lambda logits: np.isfinite(logits).any(axis=1).all())
VARIANTS = {method: make_calibrator(method) for method in METHODS} | {
    "prior": ProbeScalingCalibrator(class_prior=[7, 2, 1, 0]),
    "keep top": ProbeScalingCalibrator(keep_top=True),
}


@cache
def fitted(method):
    X, y = network_activations(503)
    calibrator = VARIANTS[method].fit(X[3:], y[3:])
    return calibrator, calibrator.head(), {name: X.block(name)[:3] for name in X.block_names}


@pytest.mark.parametrize("method", VARIANTS)
@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(logits=LOGITS)
@pytest.mark.slow
def test_numpy_and_torch_agree(method, logits):
    calibrator, head, blocks = fitted(method)
    expected = calibrator.predict_proba(Activations(blocks, logits))
    found = head({name: torch.tensor(values) for name, values in blocks.items()}, torch.tensor(logits))
    assert_allclose(expected.sum(axis=1), 1)
    assert_allclose(found.softmax(dim=1), expected, atol=1e-4, equal_nan=False)

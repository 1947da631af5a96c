"""A saved DecisionPolicy whose state is at version 2, with a recall guarantee and a limit on familiarity.

Every later release must open it with the same decisions. Never write its files again.
"""

from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from skprobe import Activations, load

FOLDER = Path(__file__).parent / "policy2"


def test_it_flags_accepts_and_turns_unfamiliar_rows_away():
    expected = dict(np.load(FOLDER / "expected.npz"))
    X = Activations({"hidden": expected["hidden"]}, expected["logits"])
    policy = load(FOLDER / "policy.h5")
    assert_allclose(policy.predict_proba(X), expected["probabilities"], atol=1e-6)
    assert_array_equal(policy.flag(X), expected["flagged"])
    assert_array_equal(policy.accept(X), expected["accepted"])
    assert policy.rejection_ is not None

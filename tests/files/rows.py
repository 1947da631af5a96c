"""Sixty rows of a fair classifier, whose classes are not in sorted order."""

import numpy as np
import pandas as pd
from scipy.special import softmax

NAMES = np.array(["dog", "cat", "fox"])
Y = np.arange(60) % 3
LOGITS = np.round(np.random.default_rng(0).normal(size=(60, 3)) + 2 * np.eye(3)[Y], 4)
PROBA = softmax(LOGITS, axis=1)
TOP = LOGITS.argmax(axis=1)


def frame(scores=LOGITS, columns=NAMES, **more):
    return pd.DataFrame(scores, columns=columns).assign(**more)


def csv(*arguments, **more):
    return frame(*arguments, **more).to_csv(index=False)


def assert_read(found, logits=LOGITS, y=Y):
    np.testing.assert_allclose(found[0].logits, logits, atol=1e-6)
    np.testing.assert_array_equal(found[1], y)

"""A cache of format version 3, whose rows have many labels, and saved MultiLabelCalibrators that were fitted on it.

Every later release must open them with the same results. Never write their files again.
"""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skprobe import load, load_cache

FOLDER = Path(__file__).parent / "multilabel3"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))


def test_the_cache_has_its_task_and_its_matrix_of_labels():
    X, y = load_cache(FOLDER / "cache.h5")
    assert (X.schema.task, X.class_names) == ("multilabel", ["joy", "anger", "love"])
    assert_array_equal(y, EXPECTED["labels"], strict=True)
    assert_allclose(X.logits, EXPECTED["logits"], atol=1e-5)


@pytest.mark.filterwarnings("ignore:The probes were trained on rows of X")
@pytest.mark.parametrize("method", ["probe", "isotonic"])
def test_a_calibrator_gives_the_same_probabilities(method):
    X, _ = load_cache(FOLDER / "cache.h5")
    assert_allclose(load(FOLDER / f"{method}.h5").predict_proba(X), EXPECTED[method], atol=1e-5)

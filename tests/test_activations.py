import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from skprobe import Activations

A, B, Z = np.arange(12.0).reshape(4, 3), np.arange(8.0).reshape(4, 2), -np.arange(8.0).reshape(4, 2)


def test_attributes():
    X = Activations({"b": B, "a": torch.tensor(A).bfloat16()}, Z, ["no", "yes"])
    assert (X.block_names, X.block_sizes, X.shape, X.class_names) == (["b", "a"], [2, 3], (4, 7), ["no", "yes"])
    assert_array_equal(X.to_numpy(), np.hstack([B, A, Z]))
    with pytest.raises(KeyError, match="'b', 'a'"):
        X.block("c")


@pytest.mark.parametrize(
    "key", [slice(1, 3), slice(None, None, -1), [3, 0, 0], [-1], np.array([True, False, True, False]), ([2, 1], ...)]
)
def test_rows_are_indexed_as_numpy_does(key):
    X = Activations({"a": A}, Z)
    assert_array_equal(X[key].block("a"), A[key])
    assert_array_equal(X[::-1][key].logits, Z[::-1][key])
    assert_array_equal(X[key].row_ids, np.arange(4)[key])


@pytest.mark.parametrize("key", [[4], (slice(None), 0), "a", [0.5]])
def test_other_indexing_is_refused(key):
    with pytest.raises(IndexError):
        Activations({"a": A}, Z)[key]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "empty"),
        ({"blocks": {"a": A}, "logits": Z[:3]}, "'a' has 4, logits has 3"),
        ({"blocks": {"a": A[None]}}, "must be 2-D"),
        ({"logits": Z, "class_names": ["one"]}, "1 names for 2"),
        ({"logits": [["a", "b"]]}, "real numbers"),
    ],
)
def test_bad_arrays_name_the_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Activations(**arguments)


def test_from_probabilities():
    p = np.array([[0.2, 0.8, 0.0], [1e-40, 1.0, 0.0]])
    logits = Activations.from_probabilities(p).logits
    assert np.isfinite(logits).all()
    assert_allclose(softmax(logits, axis=1), p, atol=1e-11)
    assert logits[1, 2] < logits[1, 0]
    assert_allclose(np.exp(Activations.from_probabilities([0.25]).logits), [[0.75, 0.25]])
    with pytest.raises(ValueError, match="row 1 holds -2"):
        Activations.from_probabilities([[0.5, 0.5], [-2, 3]])
    with pytest.raises(ValueError, match="row 0 sums to 1.8"):
        Activations.from_probabilities([[0.9, 0.9]])

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax
from torch import nn
from torch.nn import functional

from extract import extract_activations
from skprobe import TemperatureCalibrator
from skprobe.network.dropout import _SeededDropout
from tests.synthetic import images, trained_cnn


def run(model, X, **options):
    return extract_activations(model, (X, None), dtype="float32", device="cpu", **options)[0]


def test_masks_are_independent_draws_at_the_rate():
    masks = []
    for seed in range(2):
        with _SeededDropout(seed, 0):
            masks += [functional.dropout(torch.ones(2, 50, 20, 20), 0.3, False)[0].ravel() for _ in range(2)]
    masks += [masks[0].roll(shift) for shift in (1, 20, 400)]
    assert_allclose(masks[0].unique(), [0, 1 / 0.7], rtol=1e-6)
    assert_allclose(np.mean(masks, axis=1), 1, atol=0.02)
    assert_allclose(np.corrcoef(masks), np.eye(len(masks)), atol=0.03)


@pytest.mark.slow
def test_it_is_the_mean_over_passes_with_only_dropout_on():
    cnn, X = trained_cnn(), images(20)[0]
    model = nn.Sequential(cnn[0], nn.Dropout2d(0.3), cnn[1], nn.Dropout(0.5), *cnn[3:]).eval()
    found = run(model, X, mc_dropout=400, blocks=["0", "2"])
    assert_allclose(found.block("0"), run(model, X, blocks=["0"]).block("0"), atol=1e-4)  # Batch norm stays frozen.
    model[1].train(), model[3].train()
    many = torch.tensor(X).repeat(1000, 1, 1, 1)
    with torch.no_grad():
        assert_allclose(np.exp(found.logits), model(many).softmax(1).view(1000, 20, 3).mean(0), atol=0.05)
        assert_allclose(found.block("2"), model[:3](many).view(1000, 20, -1).mean(0), rtol=0.1, atol=0.05)
    assert np.abs(np.exp(found.logits) - softmax(run(model.eval(), X).logits, axis=1)).max() > 0.1


def test_rows_depend_on_the_seed_and_not_on_their_batch():
    model, (X, y) = trained_cnn(0.3), images(50)
    expected = run(model, X, mc_dropout=3)
    assert_allclose(run(model, X[::-1], mc_dropout=3, batch_size=7).logits[::-1], expected.logits, atol=1e-5)
    assert not np.allclose(run(model, X, mc_dropout=3, seed=1).logits, expected.logits, atol=1e-2)
    with pytest.raises(ValueError, match="other MC dropout"):
        TemperatureCalibrator().fit(expected, y).predict(run(model, X))

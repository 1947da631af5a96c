import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.nn import functional
from torch.utils import data

from extract import extract_activations
from tests.synthetic import images, small_cnn, trained_cnn


class Stream(data.IterableDataset):
    def __init__(self, X, y):
        self.rows = list(zip(X, y, strict=True))

    def __iter__(self):
        return iter(self.rows)


def test_features_are_the_blocks_flattened_or_pooled():
    model, (X, y) = trained_cnn(), images(70)
    with torch.no_grad():
        first, logits = model[0](torch.tensor(X)), model(torch.tensor(X))
    whole, labels = extract_activations(model, (X, y), max_features=None, dtype="float32", device="cpu")
    assert_array_equal(labels, y)
    assert_allclose(whole.logits, logits, atol=1e-5)
    assert_allclose(whole.block("0"), first.flatten(1), atol=1e-5)
    pooled, _ = extract_activations(model, (X.astype(np.float64), y), max_features=40, dtype="float32", device="cpu")
    assert_allclose(pooled.block("0"), functional.adaptive_avg_pool2d(first, 3).flatten(1), atol=1e-5)
    assert extract_activations(model, (X, y), max_features=1)[0].block_sizes == [4, 6]


def test_the_model_is_left_as_it_was():
    model, (X, _) = small_cnn(dropout=0.5).train(), images(20)
    model[1].eval()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    logits = extract_activations(model, (X, None), device="cpu")[0].logits
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (model.training, model[1].training) == (True, False)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert_allclose(logits, model.eval()(torch.tensor(X)).detach(), atol=1e-5)


@pytest.mark.parametrize("to_disk", [False, True])
@pytest.mark.parametrize("kind", ["dataset", "shuffled", "distributed", "stream", "dicts", "tensors", "npz"])
def test_every_kind_of_data_gives_every_row_once(kind, to_disk, tmp_path):
    model, (X, y) = trained_cnn(), images(1101)
    dataset = data.TensorDataset(torch.tensor(X), torch.tensor(y))
    np.savez(tmp_path / "data.npz", X=X, y=y)
    given = {
        "dataset": dataset,
        "shuffled": data.DataLoader(dataset, 50, shuffle=True, drop_last=True),
        "distributed": data.DataLoader(dataset, 50, sampler=data.DistributedSampler(dataset, 2, 0)),
        "stream": Stream(X, y),
        "dicts": [{"input": row, "label": label} for row, label in dataset],
        "tensors": dataset.tensors,
        "npz": tmp_path / "data.npz",
    }[kind]
    found, labels = extract_activations(model, given, tmp_path / "out.h5" if to_disk else None)
    assert_array_equal(labels, y)
    assert_allclose(found.to_numpy(), extract_activations(model, (X, y))[0].to_numpy(), atol=1e-2)


def test_string_labels_and_unlabelled_data():
    X, y = images(30)
    names = np.array(["dog", "cat", "owl"])
    found, labels = extract_activations(trained_cnn(), (X, names[y]), classes=names)
    assert found.class_names == ["dog", "cat", "owl"]
    assert_array_equal(labels, y)
    assert extract_activations(trained_cnn(), (X, None))[1] is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda X, y: {"data": (X[:0], y[:0])}, "empty"),
        (lambda X, y: {"data": (X, y[1:])}, "inputs has 10, labels has 9"),
        (lambda X, y: {"data": (X, np.eye(3)[y])}, "one-hot"),
        (lambda X, y: {"data": (X, y + 3)}, "classes"),
        (lambda X, y: {"data": (X[:, 0], y)}, r"failed on a batch of float32 \(2, 8, 8\)"),
        (lambda X, y: {"data": (np.where(np.arange(10)[:, None, None, None] == 4, np.nan, X), y)}, "NaN .* row 4"),
        (lambda X, y: {"blocks": ["0.7"]}, "matches the block '0.7'"),
        (lambda X, y: {"max_features": 0}, "max_features"),
        (lambda X, y: {"model": nn.Conv2d(1, 3, 1)}, "one row of logits"),
    ],
)
def test_bad_input_names_the_cause(change, cause):
    X, y = images(10)
    with pytest.raises(ValueError, match=cause):
        extract_activations(**{"model": small_cnn(), "data": (X, y), **change(X, y)})


def test_a_tuple_of_inputs_is_not_taken_for_a_dataset():
    X, y = images(10)
    with pytest.raises(TypeError, match="a dict of their names to arrays"):
        extract_activations(small_cnn(), ((X, X), y))


def test_a_model_that_writes_to_its_input_leaves_the_users_array_alone():
    X, y = images(10)
    extract_activations(nn.Sequential(nn.ReLU(inplace=True), small_cnn()), (X, y))
    assert_array_equal(X, images(10)[0])

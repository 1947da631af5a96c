"""Groups stay with their rows, whatever the user's collate function does to a batch."""

import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

from extract import extract_activations

pytestmark = pytest.mark.filterwarnings("ignore:THE NETWORK IS NEAR CHANCE")

N_ITEMS = 24
GROUPS = np.array([f"speaker {index // 2}" for index in range(N_ITEMS)])


class Summing(nn.Module):
    """Its first logit is the sum of a row's tokens, which tells the item that the row came from."""

    def forward(self, tokens):
        total = tokens.float().sum(1, keepdim=True)
        return torch.cat([total, -total], dim=1)


def items():
    """Return texts of which each is the start of all the longer ones."""
    lengths = np.random.default_rng(0).permutation(N_ITEMS) + 1
    return [(torch.arange(1, length + 1), index % 2) for index, length in enumerate(lengths)]


def padded(batch, side="right"):
    tokens = pad_sequence([item[0] for item in batch], batch_first=True, padding_side=side)
    return tokens, torch.tensor([item[1] for item in batch])


def by_length(batch):
    batch.sort(key=lambda item: -len(item[0]))
    return batch


def noisy(batch):
    tokens, labels = padded(batch)
    return tokens + len(batch) / 1000 * (tokens == 1), labels


def extracted(collate, data=None, **options):
    loader = DataLoader(data or items(), 8, collate_fn=collate)
    return extract_activations(Summing(), loader, blocks=[], progress=False, **{"groups": GROUPS, **options})[0]


def true_groups(X):
    by_sum = {int(tokens.sum()): group for (tokens, _), group in zip(items(), GROUPS, strict=True)}
    return [by_sum[int(total)] for total in np.asarray(X.logits)[:, 0]]


@pytest.mark.parametrize(
    ("collate", "n_rows"),
    [
        (padded, 24),
        (lambda batch: padded(by_length(batch)), 24),
        (lambda batch: padded(by_length(batch), "left"), 24),
        (lambda batch: padded([item for item in batch if len(item[0]) > 4]), 20),
        (lambda batch: padded(batch * 2), 48),
    ],
)
def test_groups_follow_rows_that_are_sorted_dropped_or_repeated(collate, n_rows):
    X = extracted(collate)
    assert len(X) == n_rows
    assert list(X.groups) == true_groups(X)


def test_a_cache_holds_the_groups_of_sorted_rows(tmp_path):
    for _ in range(2):  # The second run finds the cache finished.
        X = extracted(lambda batch: padded(by_length(batch)), out=tmp_path / "cache.h5")
        assert list(X.groups) == true_groups(X)


@pytest.mark.filterwarnings("ignore:A row's result depends")
def test_rows_that_cannot_be_recognised_are_judged_by_their_labels():
    X = extracted(noisy)
    assert list(X.groups) == true_groups(X)
    with pytest.raises(ValueError, match="changes the rows' order"):
        extracted(lambda batch: noisy(by_length(batch)))
    with pytest.warns(UserWarning, match="If it sorts a batch"):
        extracted(noisy, no_labels=True)


def test_the_advice_for_a_stream_works():
    class Stream(IterableDataset):
        def __iter__(self):
            return ((*item, group) for item, group in zip(items(), GROUPS.tolist(), strict=True))

    with pytest.warns(UserWarning, match="cannot follow the rows of a stream"):
        extracted(lambda batch: padded(by_length(batch)), Stream())
    X = extracted(
        lambda batch: (*padded(by_length(batch)), {"group": [item[2] for item in batch]}), Stream(), groups=None
    )
    assert list(X.groups) == true_groups(X)


@pytest.mark.parametrize("container", [dict, types.SimpleNamespace])
def test_rows_that_are_joined_end_to_end_are_refused_with_the_recipe(container):
    def joined(batch):
        return container(tokens=torch.cat([item[0] for item in batch]), y=padded(batch)[1])

    with pytest.raises(ValueError, match="recipe for graphs"):
        extracted(joined, groups=None)

import pytest
import torch
from torch.nn import functional

from skprobe.network.pooling import Pooling, TokenMask


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("space", "budget", "grid"),
    [
        ((7, 7), 40, (3, 3)),
        ((7, 7), 4, (1, 1)),
        ((5, 2), 32, (4, 2)),
        ((3, 3), 999, (3, 3)),
        ((30,), 12, (3,)),
        ((4, 5, 6), 40, (2, 2, 2)),
        ((130, 130), 400, (10, 10)),
        ((600, 2), 32, (4, 2)),
        ((9000,), 800, (200,)),
    ],
)
def test_it_equals_adaptive_average_pooling(space, budget, grid, channels_last):
    x = torch.randn(2, 4, *space)
    expected = getattr(functional, f"adaptive_avg_pool{len(space)}d")(x, grid)
    if channels_last:
        x, expected = x.movedim(1, -1), expected.movedim(1, -1)
    pooling = Pooling.fitting(tuple(x.shape[1:]), 0, channels_last, False, budget)
    torch.testing.assert_close(pooling(x, None), expected.flatten(1))


def test_channels_are_never_dropped():
    x = torch.randn(2, 50, 3, 3)
    torch.testing.assert_close(Pooling.fitting((50, 3, 3), 0, False, False, 8)(x, None), x.mean((2, 3)))


def test_no_budget_flattens_into_a_copy():
    x = torch.randn(2, 3, 4, 4)
    expected, features = x.flatten(1).clone(), Pooling.fitting((3, 4, 4), 0, False, False, None)(x, None)
    x.zero_()
    assert torch.equal(features, expected)


def test_a_class_token_keeps_a_cell_and_patches_are_pooled_as_a_square():
    x = torch.randn(2, 37, 4)
    patches = functional.adaptive_avg_pool2d(x[:, 1:].mT.reshape(2, 4, 6, 6), 2).flatten(2).mT
    expected = torch.cat([x[:, :1], patches], 1).flatten(1)
    torch.testing.assert_close(Pooling.fitting((37, 4), 0, True, False, 20)(x, None), expected)


def test_padding_is_left_out_even_if_it_is_nan():
    x, mask = torch.randn(2, 4, 3), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 0]]).bool()
    expected = torch.stack([x[0, 2:].mean(0), x[1, :3].mean(0)])
    x[~mask] = torch.nan
    torch.testing.assert_close(Pooling.fitting((4, 3), 0, True, True, 99)(x, TokenMask(mask)), expected)
    torch.testing.assert_close(Pooling.fitting((3, 4), 0, False, True, 99)(x.mT, TokenMask(mask)), expected)


def test_half_precision_is_summed_in_float32():
    x = torch.full((1, 2, 8, 8), 60_000, dtype=torch.float16)
    assert Pooling.fitting((2, 8, 8), 0, False, False, 2)(x, None).tolist() == [[60_000, 60_000]]

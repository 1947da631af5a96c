"""Keep a text's result independent of the padding that its batch gives it."""

from collections.abc import Callable

import torch
from torch import nn

from skprobe.network.inputs import Inputs
from skprobe.network.plan import Plan
from skprobe.network.tap import TappedNetwork

_SHORT = "A good film."
_LONG = "A good film, and a much longer text than the other one is."


def rounding_of(model: nn.Module) -> float:
    """How far rounding alone may move a result, as a share of its size. A GPU multiplies float32 in fewer bits."""
    is_half = any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters())
    return 0.1 if is_half else 2e-3


def check_padding(
    model: nn.Module, plan: Plan, tokenize: Callable[..., dict[str, torch.Tensor]], device: torch.device
) -> None:
    """Refuse a model whose blocks for a text are not the same alone and beside a longer one."""
    taps = [tap for tap in plan.taps if tap.pooling.grid is not None]
    network = TappedNetwork(model, taps)
    batches = [Inputs((), tokenize(texts)).suited_to(model, device) for texts in ([_SHORT], [_SHORT, _LONG])]
    try:
        with torch.no_grad():
            alone, padded = (network(**batch.kwargs)[0] for batch in batches)
    finally:
        network.release()
    rounding = rounding_of(model)
    for tap, own, found in zip(taps, alone, padded, strict=True):
        if own[0].shape != found[0].shape or (own[0] - found[0]).norm() > rounding * own.norm():
            raise ValueError(
                f"The model mixes padding into a text, so the block {tap.name!r} would depend on the other texts "
                "of its batch. Run each text alone and keep one mean for each channel, with --batch-size 1 "
                "--max-features 1 (batch_size=1, max_features=1), and serve texts one at a time."
            )

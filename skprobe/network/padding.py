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
    is_quantized = any(hasattr(module, "_packed_params") for module in model.modules())
    return 0.1 if is_half or is_quantized else 2e-3


def check_padding(
    model: nn.Module, plan: Plan, tokenize: Callable[..., dict[str, torch.Tensor]], device: torch.device
) -> None:
    """Refuse a model whose blocks or logits for a text are not the same alone and beside a longer one."""
    network = TappedNetwork(model, [tap for tap in plan.taps if tap.pooling.grid is not None], logits_at=plan.logits_at)
    try:
        alone = _first_row(network, Inputs((), tokenize([_SHORT])).suited_to(model, device))
        padded = _first_row(network, Inputs((), tokenize([_SHORT, _LONG])).suited_to(model, device))
    finally:
        network.release()
    rounding = rounding_of(model)
    for title, own in alone.items():
        if own.shape != padded[title].shape or (own - padded[title]).norm() > rounding * own.norm():
            raise ValueError(
                f"The model mixes padding into a text, so {title} would depend on the other texts of its batch. "
                "Run each text alone and keep one mean for each channel, with --batch-size 1 --max-features 1 "
                "(batch_size=1, max_features=1), and serve texts one at a time."
            )


def _first_row(network: TappedNetwork, inputs: Inputs) -> dict[str, torch.Tensor]:
    with torch.no_grad():
        features, logits = network(**inputs.kwargs)
    row = {f"the block {tap.name!r}": block[0] for tap, block in zip(network.taps, features, strict=True)}
    if "attention_mask" in inputs.kwargs:  # A model that takes none was trained with its padding.
        row["its probabilities"] = logits[0].softmax(dim=0)
    return row

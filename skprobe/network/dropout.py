"""MC dropout: average several passes of a network in eval mode, with only its dropout switched on.

The mask of each pass is a fixed function of the seed and of each unit's place, shared by all rows. So a row's
result does not depend on its batch, rank or device, and serving and export repeat extraction exactly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from skprobe.network.kept import with_kept_columns
from skprobe.network.plan import Plan
from skprobe.network.tap import TappedNetwork
from skprobe.provenance import Provenance

_PRIME = 2**31 - 1  # Squares of numbers below it fit in int64.
_AXIS_FACTORS = (1_103_515_245, 214_013_001, 1_664_525_003, 22_695_477, 134_775_813, 69_069_011)
_BY_CHANNEL = (functional.dropout1d, functional.dropout2d, functional.dropout3d)


class _SeededDropout(TorchFunctionMode):
    """Catches dropout as a function, which nn.Dropout also calls, so that no module leaves eval mode."""

    def __init__(self, seed: int, token_batch_axis: int) -> None:
        super().__init__()
        self.seed, self.token_batch_axis, self.sites = seed, token_batch_axis, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not functional.dropout and func not in _BY_CHANNEL:
            return func(*args, **kwargs)
        x, rate = args[0], args[1] if len(args) > 1 else kwargs.get("p", 0.5)
        if rate == 0:
            return x
        self.sites += 1
        start = pow(self.seed * 1_000_003 + self.sites + 2, 5, _PRIME)
        noise = torch.full((1,) * x.dim(), start, dtype=torch.int64, device=x.device)
        batch_axis = self.token_batch_axis if x.dim() == 3 else 0
        for axis in [1] if func in _BY_CHANNEL else [a for a in range(x.dim()) if a != batch_axis]:
            place = torch.arange(x.shape[axis], device=x.device).view([-1] + [1] * (x.dim() - axis - 1))
            noise = (noise + place * _AXIS_FACTORS[axis % len(_AXIS_FACTORS)]) % _PRIME
        for constant in (12_345, 1_013_904_223):
            noise = (noise * noise + constant) % _PRIME
        return x * ((noise >= int(rate * _PRIME)).to(x.dtype) / max(1 - rate, 1e-12))


class MCDropout(nn.Module):
    """The mean features, and the log of the mean probabilities, over seeded passes."""

    def __init__(self, network: TappedNetwork, passes: int, seed: int, token_batch_axis: int) -> None:
        super().__init__()
        self.network, self.passes, self.seed, self.token_batch_axis = network, passes, seed, token_batch_axis

    def forward(self, *args: Any, **kwargs: Any) -> tuple[list[torch.Tensor], torch.Tensor]:
        totals: list[torch.Tensor] = []
        log_probabilities = []
        for index in range(self.passes):
            dropout = _SeededDropout(self.seed * self.passes + index, self.token_batch_axis)
            with dropout:
                features, logits = self.network(*args, **kwargs)
            if not dropout.sites:
                raise ValueError(
                    "MC dropout was asked for, but the model has no dropout with a rate above 0. Build it "
                    "with the dropout that it was trained with, or leave the option out."
                )
            totals = [a + b for a, b in zip(totals, features, strict=True)] if index else features
            log_probabilities.append(logits.log_softmax(dim=1))
        mean = torch.stack(log_probabilities).logsumexp(dim=0).log_softmax(dim=1)
        return [total / self.passes for total in totals], mean


def tapped_network(model: nn.Module, provenance: Provenance, blocks: list[str] | None = None) -> nn.Module:
    """The module that gives features and logits as `provenance` records, for all its blocks or for some."""
    plan = Plan.from_provenance(provenance)
    chosen = [tap for tap in plan.taps if blocks is None or tap.name in blocks]
    network = TappedNetwork(model, chosen, plan.output, plan.logits_block, plan.logits_at)
    if provenance.mc_dropout is None:
        return with_kept_columns(network, provenance)
    token_batch_axis = max((tap.pooling.batch_axis for tap in plan.taps), default=0)
    averaged = MCDropout(network, provenance.mc_dropout["passes"], provenance.mc_dropout["seed"], token_batch_axis)
    return with_kept_columns(averaged, provenance)

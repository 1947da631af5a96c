"""Monte Carlo (MC) dropout: average several passes of a network in eval mode, with only its dropout switched on.

The dropout mask of each pass is a hash of the seed and of each activation's index, and all rows share it. So a row's
result does not depend on its batch, process or device, and serving and export repeat extraction exactly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# The constants of the hash. They decide the masks, so the features in existing caches depend on them.
_PRIME = 2**31 - 1  # The square of a smaller number fits in int64.
_SEED_FACTOR = 1_000_003
_AXIS_FACTORS = (1_103_515_245, 214_013_001, 1_664_525_003, 22_695_477, 134_775_813, 69_069_011)
_INCREMENTS = (12_345, 1_013_904_223)

_CHANNEL_DROPOUTS = (functional.dropout1d, functional.dropout2d, functional.dropout3d)


class MCDropout(nn.Module):
    """A tapped network that returns the mean features, and the log of the mean probabilities, over seeded passes.

    `token_batch_axis` is the axis that holds the rows in the network's tensors of three axes. If `is_multilabel`, each
    logit has a sigmoid of its own, and the result is the log-odds of the mean probabilities.
    """

    is_multilabel = False  # A network that an earlier version pickled lacks this.

    def __init__(
        self, network: nn.Module, passes: int, seed: int, token_batch_axis: int, is_multilabel: bool = False
    ) -> None:
        super().__init__()
        self.network = network
        self.is_multilabel = is_multilabel
        self.passes = passes
        self.seed = seed
        self.token_batch_axis = token_batch_axis

    def forward(self, *args: object, **kwargs: object) -> tuple[list[Tensor], Tensor]:
        totals: list[Tensor] = []
        log_probabilities = []
        for index in range(self.passes):
            dropout = _SeededDropout(self.seed * self.passes + index, self.token_batch_axis)
            with dropout:
                features, logits = self.network(*args, **kwargs)
            if dropout.n_calls == 0:
                raise ValueError(
                    "MC dropout was asked for, but the model has no dropout with a rate above 0. Build it "
                    "with the dropout that it was trained with, or leave the option out."
                )
            if index == 0:
                totals = features
            else:
                totals = [total + block for total, block in zip(totals, features, strict=True)]
            if self.is_multilabel:  # Each label is two classes, "absent" and "present", on a new axis.
                logits = torch.stack([torch.zeros_like(logits), logits], dim=1)
            log_probabilities.append(logits.log_softmax(dim=1))
        log_mean = torch.stack(log_probabilities).logsumexp(dim=0).log_softmax(dim=1)
        if self.is_multilabel:
            log_mean = log_mean[:, 1] - log_mean[:, 0]
        return [total / self.passes for total in totals], log_mean


class WithoutDropout(TorchFunctionMode):
    """A context in which the dropout functions that `MCDropout` replaces do nothing, even if a model leaves them on."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple[Any, ...] = (), kwargs: dict | None = None
    ) -> object:
        if func is functional.dropout or func in _CHANNEL_DROPOUTS:
            return args[0]
        return func(*args, **(kwargs or {}))


class _SeededDropout(TorchFunctionMode):
    """A context that replaces torch's dropout functions. nn.Dropout calls those, so no module leaves eval mode."""

    def __init__(self, seed: int, token_batch_axis: int) -> None:
        super().__init__()
        self.seed = seed
        self.token_batch_axis = token_batch_axis
        self.n_calls = 0

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple[Any, ...] = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is not functional.dropout and func not in _CHANNEL_DROPOUTS:
            return func(*args, **kwargs)
        x = args[0]
        rate = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
        if rate == 0:
            return x
        self.n_calls += 1
        if func in _CHANNEL_DROPOUTS:
            axes = [1]
        else:
            batch_axis = self.token_batch_axis if x.dim() == 3 else 0
            axes = [axis for axis in range(x.dim()) if axis != batch_axis]
        is_kept = self._hashes(x, axes) >= int(rate * _PRIME)
        return x * (is_kept.to(x.dtype) / max(1 - rate, 1e-12))

    def _hashes(self, x: Tensor, axes: list[int]) -> Tensor:
        """Return pseudo-random integers below `_PRIME` that broadcast to `x`, and vary only along `axes`."""
        start = pow(self.seed * _SEED_FACTOR + self.n_calls + 2, 5, _PRIME)
        hashes = torch.full((1,) * x.dim(), start, dtype=torch.int64, device=x.device)
        for axis in axes:
            n_later_axes = x.dim() - axis - 1
            indices = torch.arange(x.shape[axis], device=x.device).view([-1] + [1] * n_later_axes)
            hashes = (hashes + indices * _AXIS_FACTORS[axis % len(_AXIS_FACTORS)]) % _PRIME
        for increment in _INCREMENTS:
            hashes = (hashes * hashes + increment) % _PRIME
        return hashes

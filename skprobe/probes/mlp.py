"""MLPProbes: a small network with one hidden layer on each block."""

import math
from collections.abc import Iterator
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch.nn import functional

from skprobe.common.ranks import current_ranks
from skprobe.probes.applying import Parameters
from skprobe.probes.base import BaseProbes
from skprobe.probes.training.feed import Feed, Piece
from skprobe.probes.training.geometry import Spectrum, fast_dtype, standardise
from skprobe.probes.training.objective import CrossEntropy
from skprobe.rows.validation import check_count

# Chosen by the NLL of calibrated hold-out rows.
_BATCH, _RATE, _WEIGHT_DECAY = 512, 5e-3, 0.05
_LEAST_STEPS = 60  # However few the rows.
_MASKS = 1021  # A prime, so that each row meets them all in turn.


class MLPProbes(BaseProbes):
    """A probe with one hidden layer of ReLU units on each block, trained with AdamW.

    It has the contract of `LinearProbes`, gains more from a large training set, and costs more to fit and serve.

    Parameters
    ----------
    hidden_units : int
    dropout : float
        The share of standardised features that is dropped in training.
    max_iter : int
        Passes over the rows. A small set gets more.
    cv, classes, device, random_state
        As for `LinearProbes`.
    """

    kind = "mlp"
    stored = ("n_iter_",)

    def __init__(
        self,
        *,
        hidden_units: int = 256,
        dropout: float = 0.2,
        max_iter: int = 8,
        cv: Any = 5,
        classes: Any = None,
        device: Any = "auto",
        random_state: Any = 0,
    ) -> None:
        self.hidden_units = hidden_units
        self.dropout = dropout
        self.max_iter = max_iter
        super().__init__(cv=cv, classes=classes, device=device, random_state=random_state)

    def _check_options(self) -> None:
        check_count("hidden_units", self.hidden_units)
        check_count("max_iter", self.max_iter)
        if not (isinstance(self.dropout, Real) and 0 <= float(self.dropout) < 1):
            raise ValueError(f"dropout must be at least 0 and below 1; got {self.dropout!r}.")

    def _fit_models(self, feed: Feed) -> list[Parameters]:
        standardiser, sample = standardise(feed, fast_dtype(feed))
        networks = _Networks(feed, self.hidden_units, self.dropout)
        self.n_iter_ = max(self.max_iter, math.ceil(_LEAST_STEPS / feed.n_batches(_BATCH)))
        steps = self.n_iter_ * feed.n_batches(_BATCH)
        optimiser = torch.optim.AdamW(networks.layers.values(), weight_decay=_WEIGHT_DECAY, fused=True)
        for step, batch in enumerate(feed.shuffled(_BATCH, self.n_iter_)):
            optimiser.param_groups[0]["lr"] = _RATE * min((step + 1) / (0.1 * steps), (1 - step / steps) / 0.9)
            networks.set_gradients(batch, step)
            optimiser.step()
        layers = {name: values.cpu().numpy() for name, values in networks.layers.items()}
        shared = standardiser.to_numpy() | {"novelty": Spectrum.of(sample, feed.data.seed).novelty_directions()}
        return [shared | {name: v[model].copy() for name, v in layers.items()} for model in range(len(layers["bias"]))]

    def probe_logits(self, parameters: dict[str, torch.Tensor], features: torch.Tensor) -> torch.Tensor:
        standardised = (features - parameters["mean"]) / parameters["scale"]
        hidden = functional.linear(standardised, parameters["hidden_weight"], parameters["hidden_bias"]).relu()
        return functional.linear(hidden, parameters["weight"], parameters["bias"])


class _Networks:
    """All the models of a training set. Their first layers share one product with each batch."""

    def __init__(self, feed: Feed, units: int, dropout: float) -> None:
        self.loss = CrossEntropy(feed)
        n_models, n_classes = self.loss.barred.shape
        random = torch.Generator().manual_seed(feed.data.seed)  # On the CPU, so that devices and ranks agree.
        uniform = partial(torch.rand, generator=random, dtype=torch.float32)
        start = {
            "hidden_weight": (2 * uniform(units, feed.width) - 1) / feed.width**0.5,
            "hidden_bias": torch.zeros(units, dtype=torch.float32),
            "weight": (2 * uniform(n_classes, units) - 1) / units**0.5,
            "bias": torch.zeros(n_classes, dtype=torch.float32),
        }
        self.layers = {name: torch.stack([values.to(feed.device)] * n_models) for name, values in start.items()}
        # Drawing a mask for every row would cost more than the products. Each step deals these out afresh.
        kept = uniform(min(_MASKS, max(61, 2**22 // feed.width)), feed.width) >= dropout
        self.masks = (kept / (1 - dropout)).to(feed.device, fast_dtype(feed))

    def set_gradients(self, batch: Iterator[Piece], step: int) -> None:
        first, first_bias, second, second_bias = self.layers.values()
        gradients, mass = [torch.zeros_like(values) for values in self.layers.values()], first.new_zeros(len(first))
        for positions, features in batch:
            x = features * self.masks.index_select(0, (positions + 389 * step) % len(self.masks))
            hidden = (first.flatten(0, 1).to(x.dtype) @ x.T).view(*first_bias.shape, -1)
            hidden = hidden.add_(first_bias[..., None].to(x.dtype)).relu_()
            log_p = self.loss.log_probabilities(second.to(x.dtype) @ hidden, second_bias)
            slopes, weight = self.loss.slopes(log_p, positions)
            by_hidden = (second.mT.to(x.dtype) @ slopes.to(x.dtype)).mul_(hidden.sign())
            gradients[0] += (by_hidden.flatten(0, 1) @ x).view(first.shape).float()
            gradients[1] += by_hidden.sum(dim=2, dtype=torch.float32)
            gradients[2] += (slopes.to(x.dtype) @ hidden.mT).float()
            gradients[3] += slopes.sum(dim=2)
            mass += weight
        current_ranks().add_up([*gradients, mass])
        for values, gradient in zip(self.layers.values(), gradients, strict=True):
            values.grad = gradient.div_(mass.clamp(min=1e-30).view(-1, *[1] * (values.dim() - 1)))

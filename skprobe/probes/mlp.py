"""MLPProbes: a multi-layer perceptron (MLP) with one hidden layer on each block."""

import math
from numbers import Real

import torch
from numpy.typing import ArrayLike
from torch.nn import functional

from skprobe.common.ranks import current_ranks
from skprobe.probes.applying import Parameters
from skprobe.probes.base import BaseProbes, Seed
from skprobe.probes.training.geometry import Spectrum, fast_dtype, standardise
from skprobe.probes.training.loader import FeatureLoader, MicroBatches
from skprobe.probes.training.objective import loss_for
from skprobe.rows.folds import CrossValidation
from skprobe.rows.validation import check_count

# These three were chosen by the negative log-likelihood of calibrated hold-out rows.
_BATCH_SIZE = 512
_PEAK_RATE = 5e-3
_WEIGHT_DECAY = 0.05

_MIN_STEPS = 60  # A small training set gets more epochs, until it has this many steps.

# Drawing a dropout mask for every row would cost more than the matrix products, so rows take theirs from a fixed pool.
# A row moves _MASK_STRIDE masks on at each step. The bounds on the pool's size are primes, so a row meets every mask.
_MAX_MASKS = 1021
_MIN_MASKS = 61
_MASK_VALUES = 2**22  # Between those bounds, the pool holds about this many values.
_MASK_STRIDE = 389


class MLPProbes(BaseProbes):
    """A probe with one hidden layer of ReLU units on each block, trained with AdamW.

    It is used like `LinearProbes`. It gains more from a large training set, and costs more to fit and to serve.

    Parameters
    ----------
    hidden_units : int
        The width of the hidden layer.
    dropout : float
        The fraction of the standardised features that is dropped in training.
    max_iter : int
        The number of passes over the rows. A small training set gets more.
    cv, classes, device, random_state
        As for `LinearProbes`.
    """

    kind = "mlp"
    _takes_many_labels = True
    stored = ("n_iter_",)

    def __init__(
        self,
        *,
        hidden_units: int = 256,
        dropout: float = 0.2,
        max_iter: int = 8,
        cv: CrossValidation = 5,
        classes: ArrayLike | None = None,
        device: str | torch.device = "auto",
        random_state: Seed = 0,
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

    def _fit_models(self, loader: FeatureLoader) -> list[Parameters]:
        standardiser, sample = standardise(loader, fast_dtype(loader))
        networks = _StackedMLPs(loader, self.hidden_units, self.dropout)
        n_batches = loader.n_batches(_BATCH_SIZE)
        self.n_iter_ = max(self.max_iter, math.ceil(_MIN_STEPS / n_batches))
        n_steps = self.n_iter_ * n_batches
        optimiser = torch.optim.AdamW(networks.parameters.values(), weight_decay=_WEIGHT_DECAY, fused=True)
        for step, batch in enumerate(loader.shuffled_batches(_BATCH_SIZE, self.n_iter_)):
            # The learning rate rises linearly over the first tenth of the steps, and then falls linearly to zero.
            warm_up = (step + 1) / (0.1 * n_steps)
            decay = (1 - step / n_steps) / 0.9
            optimiser.param_groups[0]["lr"] = _PEAK_RATE * min(warm_up, decay)
            networks.set_gradients(batch, step)
            optimiser.step()

        shared = standardiser.to_numpy()
        shared["novelty"] = Spectrum.from_sample(sample, loader.data.seed).novelty_directions()
        return [shared | model for model in networks.to_numpy()]

    def probe_logits(self, parameters: dict[str, torch.Tensor], features: torch.Tensor) -> torch.Tensor:
        """Return one probe's logits, from a forward pass on the standardised features."""
        standardised = (features - parameters["mean"]) / parameters["scale"]
        hidden = functional.linear(standardised, parameters["hidden_weight"], parameters["hidden_bias"]).relu()
        return functional.linear(hidden, parameters["weight"], parameters["bias"])


class _StackedMLPs:
    """One MLP for each model of a training set, with the models on the first axis of every parameter.

    Stacking lets the first layers of all models share one matrix product with each batch.
    """

    def __init__(self, loader: FeatureLoader, hidden_units: int, dropout: float) -> None:
        self.cross_entropy = loss_for(loader)
        self.n_models, n_classes = loader.data.seen.shape
        generator = torch.Generator().manual_seed(loader.data.seed)  # It is on the CPU, so devices and ranks agree.

        def initial_weight(n_outputs: int, n_inputs: int) -> torch.Tensor:
            uniform = torch.rand(n_outputs, n_inputs, generator=generator, dtype=torch.float32)
            return (2 * uniform - 1) / n_inputs**0.5

        initial = {
            "hidden_weight": initial_weight(hidden_units, loader.width),
            "hidden_bias": torch.zeros(hidden_units, dtype=torch.float32),
            "weight": initial_weight(n_classes, hidden_units),
        }
        self.parameters = {
            name: torch.stack([values.to(loader.device)] * self.n_models) for name, values in initial.items()
        }
        self.parameters["bias"] = self.cross_entropy.initial_biases()

        n_masks = min(_MAX_MASKS, max(_MIN_MASKS, _MASK_VALUES // loader.width))
        is_kept = torch.rand(n_masks, loader.width, generator=generator, dtype=torch.float32) >= dropout
        self.dropout_masks = (is_kept / (1 - dropout)).to(loader.device, fast_dtype(loader))

    def set_gradients(self, batch: MicroBatches, step: int) -> None:
        """Set each parameter's `grad` to the gradient of the mean cross-entropy on a batch, over all ranks."""
        hidden_weight, hidden_bias, weight, bias = self.parameters.values()
        gradients = {name: torch.zeros_like(values) for name, values in self.parameters.items()}
        total_weight = bias.new_zeros(self.n_models)
        for positions, features in batch:
            mask_indices = (positions + _MASK_STRIDE * step) % len(self.dropout_masks)
            x = features * self.dropout_masks.index_select(0, mask_indices)

            # The forward pass. The hidden activations have the shape (n_models, hidden_units, n_rows).
            hidden = hidden_weight.flatten(0, 1).to(x.dtype) @ x.T
            hidden = hidden.view(*hidden_bias.shape, -1)
            hidden.add_(hidden_bias[..., None].to(x.dtype)).relu_()
            predictions = self.cross_entropy.predictions(weight.to(x.dtype) @ hidden, bias)

            # The backward pass. The sign of a ReLU's output is its derivative.
            grad_logits, batch_weight = self.cross_entropy.slopes(predictions, positions)
            grad_hidden = weight.mT.to(x.dtype) @ grad_logits.to(x.dtype)
            grad_hidden.mul_(hidden.sign())
            gradients["hidden_weight"] += (grad_hidden.flatten(0, 1) @ x).view(hidden_weight.shape).float()
            gradients["hidden_bias"] += grad_hidden.sum(dim=2, dtype=torch.float32)
            gradients["weight"] += (grad_logits.to(x.dtype) @ hidden.mT).float()
            gradients["bias"] += grad_logits.sum(dim=2)
            total_weight += batch_weight

        current_ranks().add_up([*gradients.values(), total_weight])
        total_weight.clamp_(min=1e-30)  # A model may have no rows in this batch.
        for name, gradient in gradients.items():
            gradient.view(self.n_models, -1).div_(total_weight[:, None])
            self.parameters[name].grad = gradient

    def to_numpy(self) -> list[Parameters]:
        """Return a copy of each model's parameters."""
        arrays = {name: values.cpu().numpy() for name, values in self.parameters.items()}
        return [{name: values[model].copy() for name, values in arrays.items()} for model in range(self.n_models)]

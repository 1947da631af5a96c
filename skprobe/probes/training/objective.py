"""The losses that probes minimise, computed for all the models of a training set at once.

Logits have the shape (n_models, n_classes, n_rows) here. With the rows last, the processor's vector instructions are
well used even if there are few classes.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from skprobe.common.devices import cpu_can
from skprobe.common.ranks import current_ranks
from skprobe.probes.training.loader import FeatureLoader, MicroBatches
from skprobe.probes.training.training_set import MultiLabelTrainingSet

# The weights, of shape (n_models, n_classes, n_features), and the biases, of shape (n_models, n_classes).
WeightsAndBiases = tuple[Tensor, Tensor]


class CrossEntropy:
    """The weighted sum of the cross-entropy over some rows, and its derivatives, for each model."""

    def __init__(self, loader: FeatureLoader, dtype: torch.dtype = torch.float32) -> None:
        self.targets = loader.on_device(loader.data.targets)
        self.weights = loader.on_device(loader.data.weights).to(dtype)
        # This is added to the logits, so that a model gives no probability to a class that it does not train on.
        self.class_mask = loader.on_device(np.where(loader.data.seen, 0.0, -1e4)).to(dtype)

    def initial_biases(self) -> Tensor:
        """Return the biases that training starts from, of shape (n_models, n_classes)."""
        return torch.zeros_like(self.class_mask)

    def predictions(self, scores: Tensor, bias: Tensor) -> Tensor:
        """Return the log-softmax of `scores + bias`. The scores may have their models and classes on one axis."""
        scores = scores.view(*bias.shape, -1).to(bias.dtype)
        logits = scores + (bias + self.class_mask)[..., None]
        return logits.log_softmax(dim=1)

    def losses(self, log_p: Tensor, positions: Tensor) -> Tensor:
        """Return each model's loss on the rows at `positions`, in float64."""
        index = self.targets[positions].expand(len(log_p), 1, -1)
        target_log_p = log_p.gather(1, index)[:, 0]
        return -(target_log_p * self.weights[:, positions]).sum(dim=1, dtype=torch.float64)

    def bias_hessians(self, log_p: Tensor, positions: Tensor) -> Tensor:
        """Return the Hessian of each model's loss with respect to its bias: (n_models, n_classes, n_classes)."""
        p = log_p.clamp(min=-20).exp_()
        weighted_p = p * self.weights[:, None, positions]
        diagonal = weighted_p.sum(dim=2).diag_embed()
        return diagonal.baddbmm_(weighted_p, p.mT, alpha=-1)

    def slopes(self, log_p: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient of the losses with respect to the logits, and each model's total row weight.

        The gradient overwrites `log_p`.
        """
        weights = self.weights[:, positions]
        residuals = log_p.clamp_(min=-40).exp_()  # The floor avoids denormal numbers, which are slow.
        index = self.targets[positions].expand(len(residuals), 1, -1)
        residuals.scatter_add_(1, index, residuals.new_full(index.shape, -1.0))
        return residuals.mul_(weights[:, None]), weights.sum(dim=1)


class BinaryCrossEntropy:
    """The counterpart of `CrossEntropy` for many labels a row: the sum of each known label's binary cross-entropy.

    Half a row with the label and half a row without it are spread over the targets. A label that never occurs
    therefore has a finite optimum.
    """

    def __init__(self, loader: FeatureLoader, dtype: torch.dtype = torch.float32) -> None:
        labels = loader.data.targets
        self.labels = loader.on_device(labels)
        self.weights = loader.on_device(loader.data.weights).to(dtype)
        self.has_missing = bool((labels < 0).any())
        n_present = np.einsum("mn,nl->ml", loader.data.weights, labels == 1)
        n_absent = np.einsum("mn,nl->ml", loader.data.weights, labels == 0)
        self.smoothing = loader.on_device(0.5 / (n_present + n_absent + 1)).to(dtype)[..., None]
        self.prior_log_odds = loader.on_device(np.log((n_present + 0.5) / (n_absent + 0.5))).to(dtype)

    def initial_biases(self) -> Tensor:
        """Return each label's log-odds in each model's rows. From zero, a rare label would take many steps."""
        return self.prior_log_odds.clone()

    def predictions(self, scores: Tensor, bias: Tensor) -> Tensor:
        """Return the log-odds `scores + bias`. The scores may have their models and labels on one axis."""
        return scores.view(*bias.shape, -1).to(bias.dtype) + bias[..., None]

    def losses(self, logits: Tensor, positions: Tensor) -> Tensor:
        """Return each model's loss on the rows at `positions`, in float64."""
        labels = self._labels_at(positions)
        targets = labels + self.smoothing * (1 - 2 * labels)
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return self._weighted(losses, labels, positions).sum(dim=(1, 2), dtype=torch.float64)

    def bias_hessians(self, logits: Tensor, positions: Tensor) -> Tensor:
        """Return the Hessian of each model's loss with respect to its bias, which is a diagonal matrix."""
        p = logits.clamp(-20, 20).sigmoid_()
        return self._weighted(p * (1 - p), self._labels_at(positions), positions).sum(dim=2).diag_embed()

    def slopes(self, logits: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient of the losses with respect to the logits, and each model's total row weight.

        The gradient overwrites `logits`.
        """
        labels = self._labels_at(positions)
        residuals = logits.clamp_(min=-40).sigmoid_()  # The floor avoids denormal numbers, which are slow.
        residuals.sub_(labels).addcmul_(self.smoothing, 2 * labels - 1)
        return self._weighted(residuals, labels, positions), self.weights[:, positions].sum(dim=1)

    def _labels_at(self, positions: Tensor) -> Tensor:
        """Return the labels of some rows as floats, of shape (n_labels, n_rows)."""
        return self.labels[positions].T.contiguous().to(self.weights.dtype)

    def _weighted(self, values: Tensor, labels: Tensor, positions: Tensor) -> Tensor:
        """Multiply `values` in place by the weights of their rows, and by zero where the label is missing."""
        if self.has_missing:
            values.mul_(labels.clamp(max=0).add_(1))
        return values.mul_(self.weights[:, None, positions])


def loss_for(loader: FeatureLoader, dtype: torch.dtype = torch.float32) -> CrossEntropy | BinaryCrossEntropy:
    """Return the loss that suits the loader's training set. Every solver gets its loss here."""
    if isinstance(loader.data, MultiLabelTrainingSet):
        return BinaryCrossEntropy(loader, dtype)
    return CrossEntropy(loader, dtype)


class LinearObjective:
    """The objective of a linear probe: the weighted mean cross-entropy + alpha / 2 * |W|^2.

    W acts on the features as the loader gives them. The bias is not penalised.
    """

    def __init__(self, loader: FeatureLoader, alpha: float, dtype: torch.dtype = torch.float32) -> None:
        self.loader = loader
        self.alpha = alpha
        self.cross_entropy = loss_for(loader, dtype)

    def zeros(self) -> WeightsAndBiases:
        """Return new weights and biases of zero for every model."""
        biases = self.cross_entropy.weights.new_zeros(self.loader.data.seen.shape)
        return biases.new_zeros(*biases.shape, self.loader.width), biases

    def start(self) -> WeightsAndBiases:
        """Return new weights and biases for a solver to start from."""
        W, _ = self.zeros()
        return W, self.cross_entropy.initial_biases()

    def gradient(
        self,
        W: Tensor,
        b: Tensor,
        batch: MicroBatches,
        losses: Tensor | None = None,
        bias_hessians: Tensor | None = None,
    ) -> WeightsAndBiases:
        """Return the gradient of the objective on a batch, including the rows that other ranks hold.

        `losses` and `bias_hessians` are optional outputs, which must start at zero. They receive each model's mean
        cross-entropy, and the Hessian of that mean with respect to the bias.
        """
        grad_W, grad_b = self.zeros()
        total_weight = b.new_zeros(len(b))
        for positions, features in batch:
            if features.dtype != torch.bfloat16:
                features = features.to(W.dtype)
            scores = _scores(W.flatten(0, 1).to(features.dtype), features)
            predictions = self.cross_entropy.predictions(scores, b)
            if losses is not None:
                losses += self.cross_entropy.losses(predictions, positions)
            if bias_hessians is not None:
                bias_hessians += self.cross_entropy.bias_hessians(predictions, positions)
            grad_logits, weight = self.cross_entropy.slopes(predictions, positions)
            flat_grad_W = grad_logits.flatten(0, 1).to(features.dtype) @ features
            grad_W += flat_grad_W.view(W.shape).to(W.dtype)
            grad_b += grad_logits.sum(dim=2)
            total_weight += weight

        sums = [grad_W, grad_b, total_weight, losses, bias_hessians]
        current_ranks().add_up([total for total in sums if total is not None])

        # Turn the sums into means. A model may have no rows in this batch, which the floor allows for.
        normaliser = total_weight.clamp_(min=1e-30).reciprocal_()
        if losses is not None:
            losses *= normaliser
        if bias_hessians is not None:
            bias_hessians *= normaliser[:, None, None]
        grad_W.mul_(normaliser[:, None, None]).add_(W, alpha=self.alpha)
        grad_b.mul_(normaliser[:, None])
        return grad_W, grad_b


def _scores(W: Tensor, features: Tensor) -> Tensor:
    """Return `W @ features.T`.

    For few classes, a CPU with AVX-512 computes the transposed product up to twice as quickly, and one without it more
    slowly. The two forms round differently.
    """
    if len(W) <= 32 and W.is_cpu and W.dtype != torch.bfloat16 and cpu_can("avx512_f"):
        return (features @ W.T).T.contiguous()
    return W @ features.T

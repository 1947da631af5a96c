"""The losses that probes minimise, computed for all the models of a training set at once.

Logits have the shape (n_models, n_classes, n_rows) here. With the rows last, the processor's vector instructions are
well used even if there are few classes.
"""

import numpy as np
import torch
from torch import Tensor

from skprobe.common.ranks import current_ranks
from skprobe.probes.training.loader import FeatureLoader, MicroBatches

# The weights, of shape (n_models, n_classes, n_features), and the biases, of shape (n_models, n_classes).
WeightsAndBiases = tuple[Tensor, Tensor]


class CrossEntropy:
    """The weighted sum of the cross-entropy over some rows, and its derivatives, for each model."""

    def __init__(self, loader: FeatureLoader, dtype: torch.dtype = torch.float32) -> None:
        self.targets = loader.on_device(loader.data.targets)
        self.weights = loader.on_device(loader.data.weights).to(dtype)
        # This is added to the logits, so that a model gives no probability to a class that it does not train on.
        self.class_mask = loader.on_device(np.where(loader.data.seen, 0.0, -1e4)).to(dtype)

    def log_probabilities(self, scores: Tensor, bias: Tensor) -> Tensor:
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


class LinearObjective:
    """The objective of a linear probe: the weighted mean cross-entropy + alpha / 2 * |W|^2.

    W acts on the features as the loader gives them. The bias is not penalised.
    """

    def __init__(self, loader: FeatureLoader, alpha: float, dtype: torch.dtype = torch.float32) -> None:
        self.loader = loader
        self.alpha = alpha
        self.cross_entropy = CrossEntropy(loader, dtype)

    def zeros(self) -> WeightsAndBiases:
        """Return new weights and biases of zero for every model."""
        biases = torch.zeros_like(self.cross_entropy.class_mask)
        return biases.new_zeros(*biases.shape, self.loader.width), biases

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
            log_p = self.cross_entropy.log_probabilities(scores, b)
            if losses is not None:
                losses += self.cross_entropy.losses(log_p, positions)
            if bias_hessians is not None:
                bias_hessians += self.cross_entropy.bias_hessians(log_p, positions)
            grad_logits, weight = self.cross_entropy.slopes(log_p, positions)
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

    For few classes, some CPUs compute the transposed product up to twice as quickly. The two forms round differently.
    """
    if len(W) <= 32 and W.is_cpu and W.dtype != torch.bfloat16:
        return (features @ W.T).T.contiguous()
    return W @ features.T

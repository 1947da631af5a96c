"""The cross-entropy of all the models of a training set, side by side.

Logits have the shape (n_models, n_classes, n_rows): with the rows last, few classes still fill the vector units.
"""

import numpy as np
import torch

from skprobe.probes.training.feed import Feed


class CrossEntropy:
    def __init__(self, feed: Feed, dtype: torch.dtype = torch.float32) -> None:
        self.targets = feed.on_device(feed.data.targets)
        self.weights = feed.on_device(feed.data.weights).to(dtype)
        # A model gives no probability to a class that it never sees.
        self.barred = feed.on_device(np.where(feed.data.seen, 0.0, -1e4)).to(dtype)

    def log_probabilities(self, scores: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return (scores.view(*bias.shape, -1).to(bias.dtype) + (bias + self.barred)[..., None]).log_softmax(dim=1)

    def losses(self, log_p: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Each model's weighted sum over these rows."""
        of_label = log_p.gather(1, self.targets[positions].expand(len(log_p), 1, -1))[:, 0]
        return -(of_label * self.weights[:, positions]).sum(dim=1, dtype=torch.float64)

    def curvatures(self, log_p: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The Hessian of `losses` by the bias, of shape (n_models, n_classes, n_classes)."""
        p = log_p.clamp(min=-20).exp_()
        weighted = p * self.weights[:, None, positions]
        return weighted.sum(dim=2).diag_embed().baddbmm_(weighted, p.mT, alpha=-1)

    def slopes(self, log_p: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradient of `losses` by the logits, in place of `log_p`, and each model's total weight."""
        weights = self.weights[:, positions]
        residual = log_p.clamp_(min=-40).exp_()  # The floor avoids denormal numbers, which are slow.
        index = self.targets[positions].expand(len(residual), 1, -1)
        residual.scatter_add_(1, index, residual.new_full(index.shape, -1.0))
        return residual.mul_(weights[:, None]), weights.sum(dim=1)

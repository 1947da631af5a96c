"""LinearProbes: a multinomial linear classifier on each block."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
import torch

from skprobe.messages import check_choice
from skprobe.probes.base import BaseProbes, Parameters
from skprobe.probes.geometry import standardisation
from skprobe.probes.lbfgs import lbfgs
from skprobe.probes.solvers import Problem, paper_sgd, preconditioned_sgd
from skprobe.probes.training import Feed
from skprobe.validation import check_penalty

_SOLVERS = {"auto": (preconditioned_sgd, 4), "lbfgs": (lbfgs, 1000), "sgd": (paper_sgd, 50)}


class LinearProbes(BaseProbes):
    """A multinomial linear probe on each block, trained with torch.

    `fit_transform` gives out-of-fold logits; `transform` uses one fit on all rows.

    Parameters
    ----------
    alpha : "auto" or float
        The probes minimise the mean cross-entropy + alpha / 2 * |W|^2, where W acts on standardised
        features. "auto" falls as the number of distinct rows grows.
    solver : "auto", "lbfgs" or "sgd"
        "auto" is a few epochs of preconditioned SGD. "lbfgs" converges, or warns. "sgd" is the paper's
        recipe, on features as they are; with it "auto" means no penalty.
    max_iter : int, optional
        Passes over the rows. By default the solver decides.
    cv : int, splitter or list of splits
        The folds of `fit_transform`. Identical rows, and groups, stay in one fold.
    classes : sequence, optional
        The label of each logit column, in the network's order.
    device : "auto" or a torch device
    random_state : int, RandomState or None

    Attributes
    ----------
    probes_ : dict of block name to dict of arrays
        A probe's logits are `((x - mean) / scale) @ weight.T + bias`, for the classes in `seen_`.
    seen_ : bool array of shape (n_classes,)
        The columns that occurred in training. On the others, probes repeat the network.
    classes_ : array of shape (n_classes,)
    """

    def __init__(
        self,
        *,
        alpha: float | str = "auto",
        solver: str = "auto",
        max_iter: int | None = None,
        cv: Any = 5,
        classes: Any = None,
        device: Any = "auto",
        random_state: Any = 0,
    ) -> None:
        self.alpha = alpha
        self.solver = solver
        self.max_iter = max_iter
        self.cv = cv
        self.classes = classes
        self.device = device
        self.random_state = random_state

    def _check_options(self) -> None:
        check_penalty(self.alpha)
        check_choice("solver", self.solver, _SOLVERS)
        if self.max_iter is not None and not (isinstance(self.max_iter, Integral) and self.max_iter >= 1):
            raise ValueError(f"max_iter must be None or a whole number of at least 1; got {self.max_iter!r}.")

    def _fit_block(self, feed: Feed) -> list[Parameters]:
        solve, passes = _SOLVERS[self.solver]
        precise = self.solver == "lbfgs" and feed.n_rows * feed.width <= 2**22
        dtype = torch.float64 if precise else torch.float32
        if self.solver == "sgd":
            mean = torch.zeros(feed.width, device=feed.device)
            scale, default_alpha = mean + 1, 0.0
        else:
            mean, scale = standardisation(feed, dtype)
            default_alpha = 1e-2 * (5000 / feed.n_rows) ** (2 if feed.n_rows > 5000 else 1)
        alpha = default_alpha if self.alpha == "auto" else float(self.alpha)
        W, b = solve(Problem(feed, mean, scale, alpha), self.max_iter or passes)
        if not (W.isfinite().all() and b.isfinite().all()):
            raise ValueError(f"The probe on {feed.block!r} diverged. Use solver='auto', or rescale the features.")
        self.n_iter_ = self.max_iter or passes
        shared = {"mean": mean.cpu().numpy(), "scale": scale.cpu().numpy()}
        pairs = zip(W.cpu().numpy(), b.cpu().numpy(), strict=True)
        return [{**shared, "weight": np.array(weight), "bias": np.array(bias)} for weight, bias in pairs]

    @staticmethod
    def _scores(parameters: dict[str, torch.Tensor], features: torch.Tensor) -> torch.Tensor:
        weight = parameters["weight"] / parameters["scale"]
        return torch.addmm(parameters["bias"], features - parameters["mean"], weight.T)

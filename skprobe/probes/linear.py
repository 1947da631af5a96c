"""LinearProbes: a multinomial linear classifier on each block."""

from typing import Any

import numpy as np
import torch

from skprobe.common.state import defining_class, register
from skprobe.messages import check_choice, listing
from skprobe.probes.applying import Parameters
from skprobe.probes.base import BaseProbes
from skprobe.probes.served_linear import served_together
from skprobe.probes.training.feed import Feed
from skprobe.probes.training.geometry import Spectrum, Standardiser, fast_dtype, standardise
from skprobe.probes.training.lbfgs import lbfgs
from skprobe.probes.training.solvers import Problem, default_solver, paper_sgd
from skprobe.rows.validation import check_count, check_penalty

_PASSES = {"lbfgs": 1000, "sgd": 50}
_FLOAT64_VALUES = 2**22  # A larger block converges in float32.


class LinearProbes(BaseProbes):
    """A multinomial linear probe on each block, trained with torch.

    `fit_transform` gives out-of-fold logits; `transform` uses one fit on all rows.

    Parameters
    ----------
    alpha : "auto" or float
        The probes minimise the mean cross-entropy + ``alpha / 2 * |W|^2``, where W acts on standardised
        features. "auto" falls as the number of distinct rows grows.
    solver : "auto", "lbfgs" or "sgd"
        "auto" is a few epochs of preconditioned SGD. "lbfgs" converges, or warns. "sgd" is the paper's
        recipe, on features as they are; with it "auto" means no penalty.
    max_iter : int, optional
        Passes over the rows. By default the solver decides.
    cv : int, splitter or list of splits
        The folds of `fit_transform`. Copies of a row, near ones too, and groups stay in one fold.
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

    References
    ----------
    Alain and Bengio (2016), "Understanding intermediate layers using linear classifier probes".
    https://arxiv.org/abs/1610.01644
    """

    kind = "linear"
    stored = ("n_iter_",)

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
        super().__init__(cv=cv, classes=classes, device=device, random_state=random_state)

    def _check_options(self) -> None:
        check_penalty(self.alpha)
        check_choice("solver", self.solver, ["auto", *_PASSES])
        if self.max_iter is not None:
            check_count("max_iter", self.max_iter)

    def _fit_models(self, feed: Feed) -> list[Parameters]:
        solve, epochs = default_solver(feed)
        passes = self.max_iter or _PASSES.get(self.solver, epochs)
        alpha = self._penalty(feed.n_rows)
        if self.solver == "sgd":
            shared = Standardiser(torch.zeros(feed.width).float(), torch.ones(feed.width).float()).to_numpy()
            feed.open(torch.Tensor.copy_, feed.take(np.arange(1)).dtype)
            W, b = paper_sgd(Problem(feed, alpha), passes)
        else:
            exact = torch.float64 if feed.n_rows * feed.width <= _FLOAT64_VALUES else torch.float32
            standardiser, sample = standardise(feed, exact if self.solver == "lbfgs" else fast_dtype(feed))
            spectrum = Spectrum.of(sample, feed.data.seed)
            shared = standardiser.to_numpy() | {"novelty": spectrum.novelty_directions()}
            if self.solver == "lbfgs":
                W, b = lbfgs(Problem(feed, alpha, exact), sample, passes)
            else:
                W, b = solve(Problem(feed, alpha), spectrum, passes)
        if not (W.isfinite().all() and b.isfinite().all()):
            raise ValueError(f"The probe on {listing(feed.blocks)} diverged. Use solver='auto', or rescale its inputs.")
        self.n_iter_ = passes
        pairs = zip(W.cpu().numpy(), b.cpu().numpy(), strict=True)
        return [{**shared, "weight": np.array(weight), "bias": np.array(bias)} for weight, bias in pairs]

    def _penalty(self, n_rows: int) -> float:
        if self.alpha != "auto":
            return float(self.alpha)
        # A normal prior of fixed width gives 1 / n. Once rows outnumber features, less does better.
        return 0.0 if self.solver == "sgd" else 50 / n_rows * min(1.0, 5000 / n_rows)

    def probe_logits(self, parameters: dict[str, torch.Tensor], features: torch.Tensor) -> torch.Tensor:
        weight = parameters["weight"] / parameters["scale"]
        return torch.addmm(parameters["bias"], features - parameters["mean"], weight.T)

    def served(self, used: np.ndarray, with_novelty: bool) -> list[torch.nn.Module]:
        if defining_class(self, "probe_logits") is not LinearProbes:
            return super().served(used, with_novelty)
        names = [list(self.inputs_)[place] for place in used]
        probes = [self.probes_[name] for name in names]
        return served_together(probes, [self.inputs_[name] for name in names], self.seen_, with_novelty)


@register
class LastBlockProbe(LinearProbes):
    """The probe of `LastLayerCalibrator`."""

    def choose_inputs(self, block_names: list[str]) -> dict[str, list[str]]:
        return super().choose_inputs(block_names[-1:])

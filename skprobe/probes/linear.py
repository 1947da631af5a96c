"""LinearProbes: a multinomial linear classifier on each block."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from skprobe.common.state import defining_class, register
from skprobe.messages import check_choice, listing
from skprobe.probes.applying import Parameters
from skprobe.probes.base import BaseProbes, Seed
from skprobe.probes.served import served_together
from skprobe.probes.training.geometry import Spectrum, Standardiser, fast_dtype, standardise
from skprobe.probes.training.gram import dual_descent, has_few_rows, standardised_gram
from skprobe.probes.training.lbfgs import lbfgs
from skprobe.probes.training.loader import FeatureLoader
from skprobe.probes.training.objective import LinearObjective, WeightsAndBiases
from skprobe.probes.training.sgd import default_solver, paper_sgd
from skprobe.rows.folds import CrossValidation
from skprobe.rows.validation import check_count, check_penalty

_DEFAULT_MAX_ITER = {"lbfgs": 1000, "sgd": 50}
_MAX_FLOAT64_VALUES = 2**22  # L-BFGS solves a larger block in float32.


class LinearProbes(BaseProbes):
    """A multinomial linear probe on each block, trained with torch.

    `fit_transform` returns out-of-fold logits. `transform` uses the probes that were trained on all rows. With many
    labels a row, a probe is a logistic regression for each label, and all labels are trained together.

    Parameters
    ----------
    alpha : "auto" or float
        The probes minimise the mean cross-entropy + ``alpha / 2 * |W|^2``, where W acts on standardised
        features. "auto" falls as the number of distinct rows grows.
    solver : "auto", "lbfgs" or "sgd"
        "auto" runs a few epochs of preconditioned gradient descent: in batches, or with few rows through their Gram
        matrix. "lbfgs" runs until it converges, and warns if it does not. "sgd" is the paper's recipe. It does not
        standardise the features, and with it ``alpha="auto"`` means no penalty.
    max_iter : int, optional
        The number of passes over the rows. By default the solver decides.
    cv : int, splitter or list of splits
        The folds of `fit_transform`. A row stays in one fold with its copies, its near copies and its group.
    classes : sequence, optional
        The label of each logit column, in the network's order.
    device : "auto" or a torch device
    random_state : int, RandomState or None

    Attributes
    ----------
    probes_ : dict of block name to dict of arrays
        A probe's logits are `((x - mean) / scale) @ weight.T + bias`, for the classes in `seen_`.
    seen_ : bool array of shape (n_classes,)
        Whether each class occurred in training. For the other classes, probes repeat the network's probability.
    classes_ : array of shape (n_classes,)

    References
    ----------
    Alain and Bengio (2016), "Understanding intermediate layers using linear classifier probes".
    https://arxiv.org/abs/1610.01644
    """

    kind = "linear"
    _takes_many_labels = True
    stored = ("n_iter_",)

    def __init__(
        self,
        *,
        alpha: float | str = "auto",
        solver: str = "auto",
        max_iter: int | None = None,
        cv: CrossValidation = 5,
        classes: ArrayLike | None = None,
        device: str | torch.device = "auto",
        random_state: Seed = 0,
    ) -> None:
        self.alpha = alpha
        self.solver = solver
        self.max_iter = max_iter
        super().__init__(cv=cv, classes=classes, device=device, random_state=random_state)

    def _check_options(self) -> None:
        check_penalty(self.alpha)
        check_choice("solver", self.solver, ["auto", *_DEFAULT_MAX_ITER])
        if self.max_iter is not None:
            check_count("max_iter", self.max_iter)

    def _fit_models(self, loader: FeatureLoader) -> list[Parameters]:
        _, default_epochs = default_solver(loader)
        n_passes = self.max_iter or _DEFAULT_MAX_ITER.get(self.solver, default_epochs)
        shared, (W, b) = self._solve(loader, n_passes)
        if not (W.isfinite().all() and b.isfinite().all()):
            raise ValueError(
                f"The probe on {listing(loader.blocks)} diverged: its weights are not finite. Rescale the features, "
                "or leave the solver of LinearProbes at 'auto'."
            )
        self.n_iter_ = n_passes
        models = []
        for weight, bias in zip(W.cpu().numpy(), b.cpu().numpy(), strict=True):
            # Copy the arrays, so that the model on all rows does not keep the folds' memory alive.
            models.append(shared | {"weight": np.array(weight), "bias": np.array(bias)})
        return models

    def _solve(self, loader: FeatureLoader, n_passes: int) -> tuple[Parameters, WeightsAndBiases]:
        """Run the solver. Return the parameters that all models share, and the weights and biases of each model."""
        alpha = self._penalty(loader.n_rows)
        if self.solver == "sgd":
            identity = Standardiser(mean=torch.zeros(loader.width).float(), scale=torch.ones(loader.width).float())
            stored_dtype = loader.read(np.arange(1)).dtype
            loader.start(torch.Tensor.copy_, stored_dtype)
            return identity.to_numpy(), paper_sgd(LinearObjective(loader, alpha), n_passes)

        if self.solver == "auto" and has_few_rows(loader.n_rows, loader.width):
            standardiser, gram = standardised_gram(loader)
            shared = standardiser.to_numpy() | {"novelty": gram.spectrum.novelty_directions()}
            return shared, dual_descent(LinearObjective(loader, alpha), gram, n_passes)

        if self.solver == "auto":
            dtype = fast_dtype(loader)
        elif loader.n_rows * loader.width <= _MAX_FLOAT64_VALUES:
            dtype = torch.float64
        else:
            dtype = torch.float32
        standardiser, sample = standardise(loader, dtype)
        spectrum = Spectrum.from_sample(sample, loader.data.seed)
        shared = standardiser.to_numpy()
        shared["novelty"] = spectrum.novelty_directions()
        if self.solver == "lbfgs":
            return shared, lbfgs(LinearObjective(loader, alpha, dtype), sample, n_passes)
        solve, _ = default_solver(loader)
        return shared, solve(LinearObjective(loader, alpha), spectrum, n_passes)

    def _penalty(self, n_rows: int) -> float:
        """Return the value of alpha for this many distinct rows."""
        if self.alpha != "auto":
            return float(self.alpha)
        if self.solver == "sgd":
            return 0.0
        # A fixed normal prior on the weights gives a penalty in proportion to 1 / n_rows. Once the rows outnumber
        # the features, a smaller penalty does better.
        return 50 / n_rows * min(1.0, 5000 / n_rows)

    def probe_logits(self, parameters: dict[str, torch.Tensor], features: torch.Tensor) -> torch.Tensor:
        """Return one probe's logits, which are a linear function of the standardised features."""
        weight = parameters["weight"] / parameters["scale"]
        return torch.addmm(parameters["bias"], features - parameters["mean"], weight.T)

    def served(self, used: np.ndarray, with_novelty: bool) -> list[torch.nn.Module]:
        """Return torch modules that compute the probes at the indices `used`, several in each matrix product."""
        if defining_class(self, "probe_logits") is not LinearProbes:  # A subclass's own formula may not be linear.
            return super().served(used, with_novelty)
        names = self._names_at(used)
        probes = [self.probes_[name] for name in names]
        inputs = [self.inputs_[name] for name in names]
        return served_together(probes, inputs, self._has_logit, with_novelty)


@register
class LastBlockProbe(LinearProbes):
    """A single linear probe on the last block, which `LastLayerCalibrator` uses."""

    def choose_inputs(self, block_names: list[str]) -> dict[str, list[str]]:
        return super().choose_inputs(block_names[-1:])

"""NeighborProbes: a vote of the nearest training rows in each block."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn import functional

from skprobe.common.arrays import row_chunks
from skprobe.common.ranks import current_ranks
from skprobe.probes.applying import Parameters
from skprobe.probes.base import BaseProbes, Seed
from skprobe.probes.training.geometry import Spectrum, Standardiser, fast_dtype, standardise
from skprobe.probes.training.loader import FeatureLoader
from skprobe.rows.folds import CrossValidation
from skprobe.rows.validation import check_count

# These three were chosen by the negative log-likelihood of calibrated hold-out rows.
_WHITENING = 0.35  # A component is divided by this power of its variance. 0 changes nothing, and 0.5 whitens fully.
_SHARPNESS = 4  # A neighbour's vote is weighted by this power of its closeness.
_PRIOR_VOTES = 0.08  # For each neighbour, this much of a vote is spread evenly over the classes.

# Every training row is compared with the rows of one fold's model. Without this bound, the cost would be quadratic.
_MAX_ROWS_IN_A_FOLD = 5000


class NeighborProbes(BaseProbes):
    """A k-nearest-neighbour classifier on each block, by cosine similarity. Its logits are the logs of smoothed votes.

    It is used like `LinearProbes`, and gains most where there are many classes. It keeps a projection of its
    training rows, so it costs the most to store and to serve.

    Parameters
    ----------
    n_neighbors : int
        The number of training rows that vote.
    n_components : int
        Rows are compared on this many partly whitened principal components.
    max_rows : int
        If there are more training rows, a random sample of this many is kept. Out-of-fold votes use up to 5,000.
    cv, classes, device, random_state
        As for `LinearProbes`.

    References
    ----------
    A related vote at each layer: Papernot and McDaniel (2018), "Deep k-nearest neighbors".
    https://arxiv.org/abs/1803.04765
    """

    kind = "neighbors"

    def __init__(
        self,
        *,
        n_neighbors: int = 100,
        n_components: int = 96,
        max_rows: int = 100_000,
        cv: CrossValidation = 5,
        classes: ArrayLike | None = None,
        device: str | torch.device = "auto",
        random_state: Seed = 0,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.n_components = n_components
        self.max_rows = max_rows
        super().__init__(cv=cv, classes=classes, device=device, random_state=random_state)

    def remembered_rows(self) -> int:
        """Return how many training rows each probe stores."""
        return max((len(parameters["references"]) for parameters in self.probes_.values()), default=0)

    def _check_options(self) -> None:
        for name in ("n_neighbors", "n_components", "max_rows"):
            check_count(name, getattr(self, name))

    def _fit_models(self, loader: FeatureLoader) -> list[Parameters]:
        data = loader.data
        standardiser, sample = standardise(loader, fast_dtype(loader), keep=False)
        # Find more directions than are needed, because the last ones that are found are inaccurate.
        spectrum = Spectrum.from_sample(sample, data.seed, rank=max(256, 2 * self.n_components))
        gains = (spectrum.variances + 0.01) ** -_WHITENING
        projection = (spectrum.directions * gains[:, None])[: self.n_components].contiguous()

        n_kept = min(loader.n_rows, self.max_rows)  # The first positions are a random sample.
        references = _project_rows(loader, n_kept, standardiser, projection).cpu().numpy()
        shared = standardiser.to_numpy()
        shared["projection"] = projection.cpu().numpy()
        shared["novelty"] = spectrum.novelty_directions()

        models = []
        for index, weights in enumerate(data.weights[:, :n_kept]):
            voters = np.flatnonzero(weights)
            if len(voters) == 0:
                voters = np.arange(1)  # The formula needs at least one row. This one has no weight.
            if index > 0:
                voters = voters[:_MAX_ROWS_IN_A_FOLD]
            own = {
                "references": references[voters],
                "targets": data.targets[voters],
                "votes": weights[voters],
                # Export needs the numbers of neighbours and of classes as shapes, so they are these arrays' lengths.
                "ranking": np.arange(min(self.n_neighbors + 1, len(voters))),
                "prior": np.full(data.n_classes, _PRIOR_VOTES * self.n_neighbors / data.n_classes),
            }
            models.append(shared | own)
        return models

    def _values_per_row(self, parameters: Parameters) -> int:
        # A row holds one similarity for each reference. Counting an eighth of them allows larger chunks of rows.
        return len(parameters["references"]) // 8

    def probe_logits(self, parameters: dict[str, torch.Tensor], features: torch.Tensor) -> torch.Tensor:
        """Return one probe's logits, which are the logs of each class's votes."""
        standardised = (features - parameters["mean"]) / parameters["scale"]
        points = functional.normalize(functional.linear(standardised, parameters["projection"]), dim=1)
        cosines = functional.linear(points, parameters["references"])
        nearest_cosines, neighbours = cosines.topk(parameters["ranking"].shape[0], dim=1)
        # A vote falls to zero at the farthest neighbour, so it hardly matters if rounding swaps that one for another.
        closeness = (nearest_cosines - nearest_cosines[:, -1:]) ** _SHARPNESS
        closeness = closeness / (closeness.mean(dim=1, keepdim=True) + 1e-3**_SHARPNESS)
        prior = parameters["prior"].expand(features.shape[0], -1)
        classes = parameters["targets"][neighbours]
        votes = closeness * parameters["votes"][neighbours]
        return prior.scatter_add(1, classes, votes).log()


def _project_rows(
    loader: FeatureLoader, n_rows: int, standardiser: Standardiser, projection: torch.Tensor
) -> torch.Tensor:
    """Return the rows at the first `n_rows` positions, projected and at unit length. The ranks divide the work."""
    ranks = current_ranks()
    in_file_order = np.argsort(loader.data.rows[:n_rows])
    own_positions = in_file_order[ranks.rank :: ranks.size]
    points = projection.new_zeros(n_rows, len(projection))
    for chunk in row_chunks(len(own_positions), loader.width, 2**21 >> loader.retries):
        positions = own_positions[chunk]
        projected = standardiser(loader.read(positions)).to(projection.dtype) @ projection.T
        points[loader.on_device(positions)] = functional.normalize(projected, dim=1)
    ranks.add_up([points])
    return points

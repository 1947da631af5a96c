"""NeighborProbes: a vote of the nearest training rows in each block."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from skprobe.common.arrays import row_chunks
from skprobe.common.ranks import current_ranks
from skprobe.probes.applying import Parameters
from skprobe.probes.base import BaseProbes
from skprobe.probes.training.feed import Feed
from skprobe.probes.training.geometry import Spectrum, fast_dtype, standardise
from skprobe.rows.validation import check_count

# Chosen by the NLL of calibrated hold-out rows.
_WHITENING = 0.35  # Of the variance's power: 0 leaves the components alone, and 0.5 makes them equal.
_SHARPNESS = 4  # The power of a neighbour's closeness that weights its vote.
_PRIOR = 0.08  # The votes that are shared evenly among the classes, for each neighbour.
# Every training row is scored by the model of a fold, so without a bound that would take the square of the rows.
_MOST_ROWS_IN_A_FOLD = 5000


class NeighborProbes(BaseProbes):
    """A probe on each block that gives the log of a smoothed vote of the nearest training rows, by cosine.

    It has the contract of `LinearProbes`, and gains most where there are many classes. It keeps a projection
    of its training rows, so it costs the most to store and serve.

    Parameters
    ----------
    n_neighbors : int
    n_components : int
        Rows are compared on this many partly whitened principal components.
    max_rows : int
        Past this many training rows, a random sample of them is kept. Out-of-fold votes use up to 5,000.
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
        cv: Any = 5,
        classes: Any = None,
        device: Any = "auto",
        random_state: Any = 0,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.n_components = n_components
        self.max_rows = max_rows
        super().__init__(cv=cv, classes=classes, device=device, random_state=random_state)

    def remembered_rows(self) -> int:
        return max((len(parameters["references"]) for parameters in self.probes_.values()), default=0)

    def _check_options(self) -> None:
        for name in ("n_neighbors", "n_components", "max_rows"):
            check_count(name, getattr(self, name))

    def _fit_models(self, feed: Feed) -> list[Parameters]:
        standardiser, sample = standardise(feed, fast_dtype(feed), keep=False)
        rank = max(256, 2 * self.n_components)  # The last ones found are rough.
        spectrum = Spectrum.of(sample, feed.data.seed, rank)
        gains = (spectrum.variances + 0.01) ** -_WHITENING
        projection = (spectrum.directions * gains[:, None])[: self.n_components].contiguous()

        kept, ranks = np.arange(min(feed.n_rows, self.max_rows)), current_ranks()  # In order of hash, so at random.
        own = kept[np.argsort(feed.data.rows[kept])][ranks.rank :: ranks.size]
        references = projection.new_zeros(len(kept), len(projection))
        for part in row_chunks(len(own), feed.width, 2**21 >> feed.retries):
            projected = standardiser(feed.take(own[part])).to(projection.dtype) @ projection.T
            references[feed.on_device(own[part])] = functional.normalize(projected, dim=1)
        ranks.add_up([references])

        shared, stored = standardiser.to_numpy() | {"projection": projection.cpu().numpy()}, references.cpu().numpy()
        shared["novelty"] = spectrum.novelty_directions()
        models: list[Parameters] = []
        for weights, seen in zip(feed.data.weights[:, kept], feed.data.seen, strict=True):
            rows = np.flatnonzero(weights) if weights.any() else kept[:1]
            rows = rows[:_MOST_ROWS_IN_A_FOLD] if models else rows
            voters = {"references": stored[rows], "targets": feed.data.targets[rows], "votes": weights[rows]}
            # Arrays whose lengths say how many neighbours and classes there are, which export needs as shapes.
            ranking = np.arange(min(self.n_neighbors + 1, len(rows)))
            prior = np.full(len(seen), _PRIOR * self.n_neighbors / len(seen))
            models.append(shared | voters | {"ranking": ranking, "prior": prior})
        return models

    def _row_values(self, parameters: Parameters) -> int:
        return len(parameters["references"]) // 8

    def probe_logits(self, parameters: dict[str, torch.Tensor], features: torch.Tensor) -> torch.Tensor:
        projected = functional.linear((features - parameters["mean"]) / parameters["scale"], parameters["projection"])
        similarity = functional.linear(functional.normalize(projected, dim=1), parameters["references"])
        nearest, rows = similarity.topk(parameters["ranking"].shape[0], dim=1)
        # A vote falls to nothing at the edge of the neighbourhood, so rounding cannot flip one in or out.
        closeness = (nearest - nearest[:, -1:]) ** _SHARPNESS
        closeness = closeness / (closeness.mean(dim=1, keepdim=True) + 1e-3**_SHARPNESS)
        prior = parameters["prior"].expand(features.shape[0], -1)
        return prior.scatter_add(1, parameters["targets"][rows], closeness * parameters["votes"][rows]).log()

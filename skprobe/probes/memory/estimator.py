"""MemoryProbes: a kernel classifier on an embedding of all blocks together."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from skprobe.activations import Activations
from skprobe.common.arrays import row_chunks
from skprobe.common.devices import probe_device
from skprobe.common.torch_settings import usual_torch
from skprobe.network.head import Features
from skprobe.probes.applying import ProbeOutput, logit_indices, network_logits
from skprobe.probes.base import BaseProbes, Seed
from skprobe.probes.logits import LogitTable
from skprobe.probes.memory.building import build_memory
from skprobe.probes.memory.formula import SHARPNESSES, Memory, MultiLabelMemory
from skprobe.probes.memory.voting import out_of_fold_tally, tally
from skprobe.probes.reading import read_block, to_device
from skprobe.probes.served import Abstention
from skprobe.probes.training.scheduling import for_each_probe
from skprobe.probes.training.training_set import TrainingSet
from skprobe.rows.folds import CrossValidation
from skprobe.rows.validation import check_count

# The points and the votes of a span of rows are held at once. Its features and its logits are held a chunk at a time.
_SPAN_VALUES = 2**26
_CHUNK_VALUES = 2**23
_MIN_VALUES_PER_ROW = 1024  # This allows for a row's point, and its copy.


class MemoryProbes(BaseProbes):
    """A kernel classifier: stored training rows vote for their labels, each weighted by its similarity to the new row.

    Similarity is measured on all blocks together. The four probes are the same vote at four sharpnesses, which are
    inverse bandwidths of the kernel. The saved and exported files hold a projection of each stored row, and its label.

    It is used like `LinearProbes`. It gains most in a list with them, and when trained on the network's training set.

    Parameters
    ----------
    n_components : int
        The number of dimensions in which rows are compared. A stored row takes that many bytes.
    max_rows : int
        If there are more training rows, a random sample of this many is stored, with the same fraction of each class.
    cv : int, splitter or list of splits
        With a number, `fit_transform` needs no folds: it leaves each row, its copies and its group out of that row's
        vote. With a splitter or splits, it leaves out the row's whole fold. Of more than 8,192 rows, the distant
        ones are sampled for these votes.
    classes, device, random_state
        As for `LinearProbes`.
    """

    kind = "memory"
    _takes_many_labels = True

    def __init__(
        self,
        *,
        n_components: int = 512,
        max_rows: int = 100_000,
        cv: CrossValidation = 5,
        classes: ArrayLike | None = None,
        device: str | torch.device = "auto",
        random_state: Seed = 0,
    ) -> None:
        self.n_components = n_components
        self.max_rows = max_rows
        super().__init__(cv=cv, classes=classes, device=device, random_state=random_state)

    def choose_inputs(self, block_names: list[str]) -> dict[str, list[str]]:
        """Return one probe for each sharpness, each of which reads all blocks."""
        if not block_names:
            return {}
        return {f"sharpness {sharpness}": block_names for sharpness in SHARPNESSES}

    def remembered_rows(self) -> int:
        """Return how many training rows are stored, not counting padding."""
        return sum(int(np.count_nonzero(parameters["votes"])) for parameters in self.probes_.values())

    def served(self, used: np.ndarray, with_novelty: bool) -> list[torch.nn.Module]:
        """Return a torch module that computes the probes at the indices `used`."""
        return [_ServedMemory(self._memory(), self._blocks(), used.tolist(), self._has_logit, with_novelty)]

    def _check_options(self) -> None:
        check_count("n_components", self.n_components)
        check_count("max_rows", self.max_rows)

    def _blocks(self) -> list[str]:
        """Return the blocks that are read, which are the same for all four probes."""
        return next(iter(self.inputs_.values()))

    def _memory(self) -> Memory:
        parameters = self.probes_["memory"]
        kind = MultiLabelMemory if "labels" in parameters else Memory
        return kind(parameters, n_blocks=len(self._blocks()), n_classes=int(self._has_logit.sum()))

    def _train(self, data: TrainingSet) -> list[ProbeOutput]:
        if not self.inputs_:
            self.probes_ = {}
            return []
        parameters, stored_positions = build_memory(data, self.n_components, self.max_rows, probe_device(self.device))
        self.probes_ = {"memory": parameters}
        if data.clusters is None:
            return []
        clusters = data.clusters.astype(np.int32)
        return self._outputs(data.holdout, clusters, stored_clusters=clusters[data.rows[stored_positions]])

    @usual_torch()
    def _outputs(
        self, X: Activations, clusters: np.ndarray | None = None, stored_clusters: np.ndarray | None = None
    ) -> list[ProbeOutput]:
        """Return the output of each of the four probes for X.

        If the clusters of X's rows and of the stored rows are given, no row gets a vote from its own cluster.
        """
        if not self.inputs_:
            return []
        device = probe_device(self.device)
        memory = self._memory().to(device)
        blocks = self._blocks()
        n_classes = len(self.seen_)
        seen = to_device(self.seen_, device)
        indices = to_device(logit_indices(self._has_logit), device)

        def tally_of(points: Tensor, rows: slice, retries: int) -> Tensor:
            if clusters is None or stored_clusters is None:
                return tally(memory, points, retries)
            both_clusters = to_device(clusters[rows], device), to_device(stored_clusters, device)
            return out_of_fold_tally(memory, self.probes_["memory"], points, retries, *both_clusters)

        def log_probabilities(votes: Tensor, rows: slice) -> Tensor:
            has_voters = seen
            if clusters is not None:  # Abstain on a class whose stored rows were all left out.
                has_voters = seen & memory.has_voters(votes)[:, indices]
            network = to_device(network_logits(X, rows, n_classes).astype(np.float32), device)
            return self._link.abstaining(memory.logits(votes), indices, network, has_voters)

        def apply(name: str, retries: int) -> list[ProbeOutput]:
            tables = [LogitTable(len(X), n_classes, np.float32, n_tables=len(SHARPNESSES)) for _ in SHARPNESSES]
            novelty = np.empty(len(X))
            # Out-of-fold votes are the quicker, the more points are tallied together.
            span_values = _SPAN_VALUES if clusters is not None else _CHUNK_VALUES
            for span in row_chunks(len(X), max(_MIN_VALUES_PER_ROW, 4 * n_classes), span_values >> retries):
                points = []
                for rows in _chunks_of(span, X.shape[1], retries):
                    own_points, own_novelty = memory.embed([read_block(X, block, rows, device) for block in blocks])
                    points.append(own_points)
                    novelty[rows] = own_novelty.cpu().numpy()
                votes = tally_of(torch.cat(points), span, retries)
                for rows in _chunks_of(span, 16 * n_classes, retries):
                    own_votes = votes[:, rows.start - span.start : rows.stop - span.start]
                    for table, log_p in zip(tables, log_probabilities(own_votes, rows).cpu().numpy(), strict=True):
                        table.write(rows, log_p)
            return [ProbeOutput(table, novelty, is_joint=True) for table in tables]

        # This is a single job. It goes through `for_each_probe` to be retried if the device runs out of memory.
        return for_each_probe(apply, ["memory"], device, n_values=0)[0]


def _chunks_of(span: slice, values_per_row: int, retries: int) -> Iterator[slice]:
    """Cut a span of rows into chunks, which are halved `retries` times."""
    for chunk in row_chunks(span.stop - span.start, values_per_row, _CHUNK_VALUES >> retries):
        yield slice(span.start + chunk.start, span.start + chunk.stop)


class _ServedMemory(torch.nn.Module):
    """The memory probes at the indices `used`, as a module for serving and export."""

    def __init__(
        self, memory: Memory, blocks: list[str], used: list[int], seen: np.ndarray, with_novelty: bool
    ) -> None:
        super().__init__()
        self.memory = memory
        self.blocks = blocks
        self.used = used
        self.abstention = Abstention(seen)
        self.with_novelty = with_novelty

    def forward(self, features: Features, network: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits, of shape (n_probes, n_rows, n_classes), and the novelty, (n_rows, n_probes), or None."""
        points, novelty = self.memory.embed([features[block] for block in self.blocks])
        by_sharpness = self.memory.logits(self.memory.tally(points))
        logits = torch.stack([by_sharpness[index] for index in self.used])
        logits = self.abstention.forward(logits, network)
        if not self.with_novelty:
            return logits, None
        return logits, novelty[:, None].expand(-1, len(self.used))

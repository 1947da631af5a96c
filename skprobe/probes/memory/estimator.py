"""MemoryProbes: a kernel vote of remembered rows, over all blocks at once."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from skprobe.activations import Activations
from skprobe.common.arrays import row_chunks
from skprobe.common.devices import probe_device
from skprobe.common.torch_settings import usual_torch
from skprobe.network.head import Features
from skprobe.probes.applying import Output, abstaining, class_places, network_logits
from skprobe.probes.base import BaseProbes
from skprobe.probes.logits import LogitTable
from skprobe.probes.memory.building import build_memory
from skprobe.probes.memory.formula import SHARPNESSES, Memory, vote_logits
from skprobe.probes.served import Abstention
from skprobe.probes.training.feed import read_block, to_device
from skprobe.probes.training.scheduling import for_each_probe
from skprobe.probes.training.training_set import TrainingSet
from skprobe.rows.validation import check_count

# Compared with the memory at once.
_MOST_POINTS = 256
_MOST_PAIRS = 2**25


class MemoryProbes(BaseProbes):
    """Remembered rows vote for their labels, each by how like the new row it is in all blocks together.

    It has the contract of `LinearProbes`, and gains most beside them, with the network's training set. Its four
    probes are the same vote at four sharpnesses. The saved and exported files hold a projection of each remembered
    row, and its label.

    Parameters
    ----------
    n_components : int
        The dimensions in which rows are compared. A remembered row takes that many bytes.
    max_rows : int
        Past this many training rows, a random sample of each class is remembered.
    cv : int, splitter or list of splits
        `fit_transform` leaves each row out of its own vote, with its copies and its group, and needs no folds. Given
        a splitter or splits, it leaves out the row's whole fold.
    classes, device, random_state
        As for `LinearProbes`.
    """

    kind = "memory"

    def __init__(
        self,
        *,
        n_components: int = 512,
        max_rows: int = 100_000,
        cv: Any = 5,
        classes: Any = None,
        device: Any = "auto",
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.max_rows = max_rows
        super().__init__(cv=cv, classes=classes, device=device, random_state=random_state)

    def choose_inputs(self, block_names: list[str]) -> dict[str, list[str]]:
        return {f"sharpness {sharpness}": block_names for sharpness in SHARPNESSES if block_names}

    def remembered_rows(self) -> int:
        return sum(int(np.count_nonzero(parameters["votes"])) for parameters in self.probes_.values())

    def served(self, used: np.ndarray, with_novelty: bool) -> list[torch.nn.Module]:
        return [_ServedMemory(self._memory(), self._blocks(), used.tolist(), self.seen_, with_novelty)]

    def _check_options(self) -> None:
        check_count("n_components", self.n_components)
        check_count("max_rows", self.max_rows)

    def _blocks(self) -> list[str]:
        return next(iter(self.inputs_.values()))

    def _memory(self) -> Memory:
        return Memory(self.probes_["memory"], len(self._blocks()), int(self.seen_.sum()))

    def _train(self, data: TrainingSet) -> list[Output]:
        if not self.inputs_:
            self.probes_ = {}
            return []
        parameters, positions = build_memory(data, self.n_components, self.max_rows, probe_device(self.device))
        self.probes_ = {"memory": parameters}
        return [] if data.units is None else self._outputs(data.X, data.units, data.units[data.rows[positions]])

    @usual_torch()
    def _outputs(self, X: Activations, units: Any = None, remembered_units: Any = None) -> list[Output]:
        """If units are given, no row gets a vote from its own."""
        if not self.inputs_:
            return []
        device = probe_device(self.device)
        memory = self._memory().to(device)
        places = to_device(class_places(self.seen_), device)
        seen = to_device(self.seen_, device)
        of_memory = None if units is None else to_device(remembered_units.astype(np.int32), device)[:, None]
        at_once = min(_MOST_POINTS, _MOST_PAIRS // len(self.probes_["memory"]["rows"]))

        def log_probabilities(points: Tensor, rows: slice, retries: int) -> Tensor:
            tallies = []
            for part in row_chunks(len(points), 1, max(1, at_once >> retries)):
                is_own = None
                if of_memory is not None:
                    is_own = of_memory == to_device(units[rows][part].astype(np.int32), device)
                tallies.append(memory.tally(points[part], is_own))
            tally = torch.cat(tallies, dim=1)
            has_votes = seen if units is None else seen & (tally[0, :, places] > 0)
            network = to_device(network_logits(X, rows, len(seen)).astype(np.float32), device)
            return abstaining(vote_logits(tally), places, network, has_votes)

        def job(name: str, retries: int) -> list[Output]:
            tables = [LogitTable(len(X), len(seen), np.float32, len(SHARPNESSES)) for _ in SHARPNESSES]
            novelty = np.empty(len(X))
            for rows in row_chunks(len(X), max(X.shape[1], 16 * len(seen)), 2**23 >> retries):
                points, of_rows = memory.embed([read_block(X, block, rows, device) for block in self._blocks()])
                novelty[rows] = of_rows.cpu().numpy()
                for table, values in zip(tables, log_probabilities(points, rows, retries).cpu().numpy(), strict=True):
                    table.write(rows, values)
            return [Output(table, novelty, is_joint=True) for table in tables]

        return for_each_probe(job, ["memory"], device, 0)[0]


class _ServedMemory(torch.nn.Module):
    def __init__(self, memory: Memory, blocks: list[str], used: list[int], seen: np.ndarray, with_novelty: bool):
        super().__init__()
        self.memory = memory
        self.blocks = blocks
        self.used = used
        self.abstention = Abstention(seen)
        self.with_novelty = with_novelty

    def forward(self, features: Features, network: Tensor) -> tuple[Tensor, Tensor | None]:
        points, novelty = self.memory.embed([features[block] for block in self.blocks])
        logits = vote_logits(self.memory.tally(points))
        of_used = self.abstention.forward(torch.stack([logits[place] for place in self.used]), network)
        return of_used, novelty[:, None].expand(-1, len(self.used)) if self.with_novelty else None

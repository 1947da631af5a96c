"""Trained probes as torch modules, for serving and export. They are the `readers` of a calibration head.

`ServedProbes` runs probes of any kind, one after another. `BatchedLinearProbes` runs many linear probes in one batched
product, because the number of operations sets the latency.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from skprobe.network.head import Constants, Features, row_dots
from skprobe.probes.applying import LEAST_ENERGY, Formula, Parameters, abstain_on_unseen, log_novelty, logit_indices

# The probes of a batch are padded to one width. That may make their product at most this many times larger.
_MAX_PADDING_FACTOR = 1.5


class Abstention(Constants):
    """Extend probes' logits to all classes, if the probes were trained on only the `seen` ones.

    A class that the probes never saw keeps the network's probability.
    """

    def __init__(self, seen: np.ndarray) -> None:
        super().__init__({} if seen.all() else {"places": logit_indices(seen), "seen": seen})

    def forward(self, logits: Tensor, network_logits: Tensor) -> Tensor:
        if not self.names:
            return logits
        state = self.tensors()
        return abstain_on_unseen(logits, state["places"], network_logits, state["seen"])


class ServedProbe(Constants):
    """One probe of any kind, whose `formula` computes logits from its `parameters` and some features."""

    def __init__(self, parameters: Parameters, formula: Formula, with_novelty: bool) -> None:
        arrays = {name: values for name, values in parameters.items() if name != "novelty"}
        if with_novelty:
            arrays["novelty"] = parameters["novelty"] / parameters["scale"]
        super().__init__(arrays)
        self.formula = formula

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the probe's logits, and the projections that measure novelty, or None if they were not asked for."""
        parameters = self.tensors()
        logits = self.formula(parameters, features)
        if "novelty" not in parameters:
            return logits, None
        return logits, functional.linear(features - parameters["mean"], parameters["novelty"])


class ServedProbes(nn.Module):
    """Several probes of one kind. `inputs` lists, for each probe, the blocks whose features it reads."""

    def __init__(
        self, probes: list[ServedProbe], inputs: list[list[str]], seen: np.ndarray, with_novelty: bool
    ) -> None:
        super().__init__()
        self.probes = nn.ModuleList(probes)
        self.inputs = inputs
        self.blocks = {block for blocks in inputs for block in blocks}
        self.abstention = Abstention(seen)
        self.with_novelty = with_novelty

    def forward(self, features: Features, network_logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits, of shape (n_probes, n_rows, n_classes), and the novelty, (n_rows, n_probes), or None."""
        all_logits = []
        all_projections = []
        for probe, blocks in zip(self.probes, self.inputs, strict=True):
            parts = [features[block] for block in blocks]
            joined = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
            logits, projections = probe.forward(joined)
            all_logits.append(logits)
            all_projections.append(projections)
        stacked = self.abstention.forward(torch.stack(all_logits), network_logits)
        if not self.with_novelty:
            return stacked, None
        return stacked, log_novelty(torch.stack(all_projections, dim=1))


class BatchedLinearProbes(nn.Module):
    """Several linear probes as one batched product. Each one's features are padded with zeros to the largest width."""

    def __init__(self, probes: list[Parameters], inputs: list[list[str]], seen: np.ndarray, with_novelty: bool) -> None:
        super().__init__()
        self.inputs = inputs
        self.blocks = {block for blocks in inputs for block in blocks}
        self.n_classes = len(probes[0]["bias"])
        self.with_novelty = with_novelty
        self.abstention = Abstention(seen)
        width = max(len(probe["mean"]) for probe in probes)
        self.paddings = [width - len(probe["mean"]) for probe in probes]

        means = []
        weights = []
        biases = []
        for probe, padding in zip(probes, self.paddings, strict=True):
            # The outputs of a probe are its logits, and then the projections that measure novelty.
            weight = np.vstack([probe["weight"], probe["novelty"]]) if with_novelty else probe["weight"]
            means.append(np.pad(probe["mean"], (0, padding)))
            weights.append(np.pad((weight / probe["scale"]).T, ((0, padding), (0, 0))))
            biases.append(np.pad(probe["bias"], (0, len(weight) - self.n_classes)))
        self.constants = Constants(
            {
                "means": np.concatenate(means),
                "weights": np.array(weights),  # (n_probes, width, n_outputs)
                "biases": np.array(biases)[:, None],
                "zero": np.zeros((1, 1)),
                "least_energy": np.array([LEAST_ENERGY]),
            }
        )

    def forward(self, features: Features, network_logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits, of shape (n_probes, n_rows, n_classes), and the novelty, (n_rows, n_probes), or None."""
        state = self.constants.tensors()
        n_probes, width, _ = state["weights"].shape
        columns = []
        for blocks, padding in zip(self.inputs, self.paddings, strict=True):
            columns += [features[block] for block in blocks]
            if padding:
                columns.append(state["zero"].expand(network_logits.shape[0], padding))
        # The mean could be moved into the bias, but that would lose digits where it is much larger than the scale.
        centred = (torch.cat(columns, dim=1) - state["means"]).view(-1, n_probes, width)
        outputs = torch.baddbmm(state["biases"], centred.transpose(0, 1), state["weights"])
        logits = self.abstention.forward(outputs[..., : self.n_classes], network_logits)
        if not self.with_novelty:
            return logits, None
        projections = outputs[..., self.n_classes :]
        energies = row_dots(projections, projections, state["least_energy"])
        return logits, energies.log().view(n_probes, -1).T

    def each_probe(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each probe's mean, its weights of shape (n_features, n_classes), and its bias, without the padding."""
        state = self.constants.tensors()
        n_probes, width, _ = state["weights"].shape
        means = state["means"].view(n_probes, width)
        for index, padding in enumerate(self.paddings):
            own = slice(width - padding)
            logits = slice(self.n_classes)
            yield means[index, own], state["weights"][index, own, logits], state["biases"][index, 0, logits]


def served_together(
    probes: list[Parameters], inputs: list[list[str]], seen: np.ndarray, with_novelty: bool
) -> list[nn.Module]:
    """Return linear probes as a few modules: one for each run of consecutive probes whose widths are similar."""
    widths = [len(probe["mean"]) for probe in probes]
    return [BatchedLinearProbes(probes[run], inputs[run], seen, with_novelty) for run in _runs_of_similar(widths)]


def _runs_of_similar(widths: list[int]) -> Iterator[slice]:
    """Cut the probes into runs. A run ends where one more probe would need too much padding."""
    start = 0
    for index in range(1, len(widths)):
        extended = widths[start : index + 1]
        padded_size = len(extended) * max(extended)
        if padded_size > _MAX_PADDING_FACTOR * sum(extended):
            yield slice(start, index)
            start = index
    yield slice(start, len(widths))

"""Serve many linear probes in one batched product, since the number of operations sets the latency."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from skprobe.network.head import Constants, Features, row_dots
from skprobe.probes.applying import LEAST_ENERGY, Parameters
from skprobe.probes.served import Abstention

_MOST_PADDED = 1.5  # The size of a product, over what its probes would take apart.


def served_together(
    probes: list[Parameters], inputs: list[list[str]], seen: np.ndarray, with_novelty: bool
) -> list[nn.Module]:
    """A module for each run of probes whose widths are alike."""
    widths = [len(probe["mean"]) for probe in probes]
    return [_LinearRun(probes[run], inputs[run], seen, with_novelty) for run in _runs(widths)]


def _runs(widths: list[int]) -> Iterator[slice]:
    start = 0
    for place in range(1, len(widths)):
        longer = widths[start : place + 1]
        if len(longer) * max(longer) > _MOST_PADDED * sum(longer):
            yield slice(start, place)
            start = place
    yield slice(start, len(widths))


class _LinearRun(nn.Module):
    """Gives what `ServedProbes` does. Each probe's features are padded with zeros to the widest's."""

    def __init__(self, probes: list[Parameters], inputs: list[list[str]], seen: np.ndarray, with_novelty: bool) -> None:
        super().__init__()
        self.inputs = inputs
        self.blocks = {block for blocks in inputs for block in blocks}
        self.n_classes = len(probes[0]["bias"])
        self.with_novelty = with_novelty
        self.abstention = Abstention(seen)
        widest = max(len(probe["mean"]) for probe in probes)
        self.paddings = [widest - len(probe["mean"]) for probe in probes]
        parts = zip(*(_padded(probe, widest, with_novelty) for probe in probes), strict=True)
        means, weights, biases = map(np.array, parts)
        arrays = {"means": means.ravel(), "weights": weights, "biases": biases[:, None]}
        self.constants = Constants(arrays | {"zero": np.zeros((1, 1)), "least_energy": np.array([LEAST_ENERGY])})

    def forward(self, features: Features, network: Tensor) -> tuple[Tensor, Tensor | None]:
        state = self.constants.tensors()
        n_probes, widest, _ = state["weights"].shape
        columns = []
        for blocks, padding in zip(self.inputs, self.paddings, strict=True):
            columns += [features[block] for block in blocks]
            if padding:
                columns.append(state["zero"].expand(network.shape[0], padding))
        # The mean could go into the bias, but where it dwarfs the scale that would cost digits.
        centred = (torch.cat(columns, dim=1) - state["means"]).view(-1, n_probes, widest)
        outputs = torch.baddbmm(state["biases"], centred.transpose(0, 1), state["weights"])
        logits = self.abstention.forward(outputs[..., : self.n_classes], network)
        if not self.with_novelty:
            return logits, None
        projections = outputs[..., self.n_classes :]
        return logits, row_dots(projections, projections, state["least_energy"]).log().view(n_probes, -1).T


def _padded(probe: Parameters, width: int, with_novelty: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, the weights of shape (width, n_outputs), and the bias. The outputs for novelty come last."""
    weight = np.vstack([probe["weight"], probe["novelty"]]) if with_novelty else probe["weight"]
    padding = (0, width - len(probe["mean"]))
    bias = np.pad(probe["bias"], (0, len(weight) - len(probe["bias"])))
    return np.pad(probe["mean"], padding), np.pad((weight / probe["scale"]).T, (padding, (0, 0))), bias

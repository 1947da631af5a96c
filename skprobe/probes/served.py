"""Trained probes as torch modules, for serving and export."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from skprobe.network.head import Constants, Features
from skprobe.probes.applying import Formula, Parameters, abstaining, class_places, log_novelty


class ServedProbe(Constants):
    """Gives one probe's logits, and the projections that measure novelty if those are wanted."""

    def __init__(self, parameters: Parameters, formula: Formula, with_novelty: bool) -> None:
        arrays = {name: values for name, values in parameters.items() if name != "novelty"}
        if with_novelty:
            arrays["novelty"] = parameters["novelty"] / parameters["scale"]
        super().__init__(arrays)
        self.formula = formula

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        parameters = self.tensors()
        logits = self.formula(parameters, features)
        if "novelty" not in parameters:
            return logits, None
        return logits, functional.linear(features - parameters["mean"], parameters["novelty"])


class Abstention(Constants):
    """Spreads probes' logits over all classes, if they were trained on only some."""

    def __init__(self, seen: np.ndarray) -> None:
        super().__init__({} if seen.all() else {"places": class_places(seen), "seen": seen})

    def forward(self, logits: Tensor, network: Tensor) -> Tensor:
        return abstaining(logits, network=network, **self.tensors()) if self.names else logits


class ServedProbes(nn.Module):
    """Gives some probes' logits, of shape (n_probes, n_rows, n_classes), and their novelty, (n_rows, n_probes)."""

    def __init__(
        self, probes: list[ServedProbe], inputs: list[list[str]], seen: np.ndarray, with_novelty: bool
    ) -> None:
        super().__init__()
        self.probes = nn.ModuleList(probes)
        self.inputs = inputs
        self.blocks = {block for blocks in inputs for block in blocks}
        self.abstention = Abstention(seen)
        self.with_novelty = with_novelty

    def forward(self, features: Features, network: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs = ([features[block] for block in blocks] for blocks in self.inputs)
        outputs = [
            probe.forward(parts[0] if len(parts) == 1 else torch.cat(parts, dim=1))
            for probe, parts in zip(self.probes, inputs, strict=True)
        ]
        logits = self.abstention.forward(torch.stack([output[0] for output in outputs]), network)
        if not self.with_novelty:
            return logits, None
        return logits, log_novelty(torch.stack([output[1] for output in outputs], dim=1))

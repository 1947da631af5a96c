"""A policy's decisions as a torch module, in the network's column order."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skprobe.calibrators.pipelines import network_order
from skprobe.network.head import Constants, Features

# Coarse probabilities put many rows exactly on a set's threshold, and float32 must not push them all out.
_RELATIVE_SLACK = 1e-4
_TOTAL_SLACK = 1e-6


class ServedPolicy(nn.Module):
    """From calibrated logits to the named outputs. `blocks` names the features that it needs."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        order = network_order(policy)
        arrays = {}
        if policy.accept_thresholds_ is not None:
            arrays["most_doubt"] = np.maximum(1 - policy.accept_thresholds_[order], -1)
        if policy.set_thresholds_ is not None:
            limits = np.minimum(policy.set_thresholds_[order], 2)
            if policy.set_score == "probability":
                arrays["least_probability"] = (1 - limits) * (1 - _RELATIVE_SLACK)
            else:
                arrays["most_ahead"] = (limits if policy.by_class else limits[:1]) + _TOTAL_SLACK
        self.constants = Constants(arrays)
        self.blocks: set[str] = set()

    def forward(self, features: Features, logits: Tensor) -> dict[str, Tensor]:
        state = self.constants.tensors()
        proba = logits.softmax(dim=1)
        outputs = {"logits": logits}
        if "most_doubt" in state:
            outputs["accept"] = _accepted(proba, state["most_doubt"])
        if "least_probability" in state:
            outputs["prediction_set"] = proba >= state["least_probability"]
        if "most_ahead" in state:
            outputs["prediction_set"] = _adaptive_sets(proba, state["most_ahead"])
        return outputs


def _accepted(proba: Tensor, most_doubt: Tensor) -> Tensor:
    """The other classes are summed, since float32 cannot tell probabilities close to 1 apart."""
    predicted = proba.argmax(dim=1)
    is_top = torch.arange(proba.shape[1], device=proba.device) == predicted[:, None]
    return proba.masked_fill(is_top, 0).sum(dim=1) <= most_doubt[predicted]


def _adaptive_sets(proba: Tensor, most_ahead: Tensor) -> Tensor:
    """A class is in if it is as probable as the last one that its limit admits, so tied classes go together."""
    ranked = proba.topk(proba.shape[1], dim=1).values
    last = (ranked[:, :-1].cumsum(dim=1)[:, :, None] <= most_ahead).long().sum(dim=1)
    return proba >= ranked.gather(1, last)

"""A policy's decisions as a torch module, in the network's column order."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skprobe.calibrators.pipelines import network_order
from skprobe.decisions.familiarity import familiarity_constants, familiarity_torch
from skprobe.network.head import Constants, Features

# Coarse probabilities put many rows exactly on a set's threshold, and float32 must not push them all out.
_SLACK = 1 - 2e-5


class ServedPolicy(nn.Module):
    """From calibrated logits to the named outputs. `blocks` names the features that it needs."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        order = network_order(policy)
        arrays = {}
        if policy.accept_thresholds_ is not None:
            arrays["most_doubt"] = np.maximum(1 - policy.accept_thresholds_[order], -1)
        if policy.set_thresholds_ is not None:
            limits = np.minimum(policy.set_thresholds_[order], 1)
            if policy.set_score == "probability":
                arrays["least_odds"] = _SLACK * (1 - limits) / (limits + np.finfo(np.float64).epsneg)
            else:
                arrays["least_tail"] = _SLACK * (1 - (limits if policy.by_class else limits[:1]))
        self.constants = Constants(arrays)
        scorer = policy.reference_["scorer"]
        self.of_familiarity = Constants(familiarity_constants(scorer, policy.reference_["scores"]))
        self.watched = list(scorer["blocks"])
        self.blocks = set(self.watched)

    def forward(self, features: Features, logits: Tensor, network: Tensor) -> dict[str, Tensor]:
        """`logits` are calibrated, and `network` holds the network's own."""
        state = self.constants.tensors()
        proba = logits.softmax(dim=1)
        outputs = {"logits": logits}
        if "most_doubt" in state:
            outputs["accept"] = _accepted(proba, state["most_doubt"])
        if "least_odds" in state:
            outputs["prediction_set"] = proba >= state["least_odds"] * _complements(proba)
        if "least_tail" in state:
            outputs["prediction_set"] = _adaptive_sets(proba, state["least_tail"])
        outputs["familiarity"] = familiarity_torch(
            features, network, logits, self.of_familiarity.tensors(), self.watched
        )
        return outputs


def _complements(proba: Tensor) -> Tensor:
    """1 - p. For the top class the others are summed, since float32 cannot tell probabilities close to 1 apart."""
    is_top = torch.arange(proba.shape[1], device=proba.device) == proba.argmax(dim=1, keepdim=True)
    return torch.where(is_top, proba.masked_fill(is_top, 0).sum(dim=1, keepdim=True), 1 - proba)


def _accepted(proba: Tensor, most_doubt: Tensor) -> Tensor:
    return _complements(proba).amin(dim=1) <= most_doubt[proba.argmax(dim=1)]


def _adaptive_sets(proba: Tensor, least_tail: Tensor) -> Tensor:
    """A class is in if it and those no more probable add up to its limit. Small sums keep their precision."""
    rising = proba.topk(proba.shape[1], dim=1, largest=False).values
    first = (rising[:, :-1].cumsum(dim=1)[:, :, None] < least_tail).long().sum(dim=1)
    return proba >= rising.gather(1, first)

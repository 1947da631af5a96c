"""A policy's decisions as a torch module, with the classes in the network's column order."""

import numpy as np
import torch
from scipy.special import logit
from sklearn.base import BaseEstimator
from torch import Tensor, nn

from skprobe.calibrators.pipelines import network_order
from skprobe.decisions.familiarity import MIN_LABEL_ERROR, add_tiny, familiarity_constants, familiarity_torch
from skprobe.network.head import Constants, Features

# A calibrator with few distinct probabilities puts many rows exactly on the threshold of a prediction set. The
# thresholds are lowered by this factor, so that rounding to float32 does not push all of those rows out.
_SLACK = 1 - 2e-5


class ServedPolicy(nn.Module):
    """Turn calibrated logits into a fitted DecisionPolicy's outputs. `blocks` names the features that it reads.

    float32 cannot tell probabilities near 1 apart. So each threshold is restated in terms of small numbers, which keep
    their precision. These constants are present only where the policy makes that decision:

    - "most_doubt": for each predicted class, the largest 1 - p at which a row is accepted.
    - "least_odds": for each class, the smallest p / (1 - p) at which it is in the prediction set.
    - "least_tail": for adaptive sets, the smallest sum of a class's probability and all that are no larger.
    - "flag_weights": a row is flagged if its probabilities, times these, sum to at least zero.
    """

    rejection_blocks: list[str] | None = None  # This is None unless the policy turns unfamiliar rows away.
    gives_familiarity = True

    def __init__(self, policy: BaseEstimator) -> None:
        super().__init__()
        self.constants = Constants(_restated_thresholds(policy))
        scorer = policy.reference_["scorer"]
        self.of_familiarity = Constants(familiarity_constants(scorer, policy.reference_["scores"]))
        self.watched = list(scorer["blocks"])  # The blocks that familiarity reads, in its own order.
        self.blocks = set(self.watched)
        rejection = policy.rejection_
        if rejection is not None:
            self.of_rejection = Constants(familiarity_constants(rejection["scorer"], rejection["limit"]))
            self.rejection_blocks = list(rejection["scorer"]["blocks"])
            self.blocks.update(self.rejection_blocks)

    def drop_familiarity(self) -> None:
        """Leave out the output "familiarity", and the arrays and blocks that only it needs."""
        self.gives_familiarity = False
        self.of_familiarity = Constants({})
        self.blocks = set(self.rejection_blocks or ())

    def forward(self, features: Features, logits: Tensor, network_logits: Tensor) -> dict[str, Tensor]:
        """Return the calibrated `logits` and the decisions for them, by name."""
        thresholds = self.constants.tensors()
        proba = logits.softmax(dim=1)
        outputs = {"logits": logits}
        if "most_doubt" in thresholds:
            outputs["accept"] = _accepted(proba, thresholds["most_doubt"])
        if self.rejection_blocks is not None:
            state = self.of_rejection.tensors()
            p_values = familiarity_torch(features, network_logits, network_logits, state, self.rejection_blocks)
            outputs["accept"] = outputs["accept"] & (p_values > 0.75)  # Each p-value is a half or one.
        if "flag_weights" in thresholds:
            outputs["flag"] = (proba * thresholds["flag_weights"]).sum(dim=1) >= 0
        if "least_odds" in thresholds:
            outputs["prediction_set"] = proba >= thresholds["least_odds"] * _complements(proba)
        if "least_tail" in thresholds:
            outputs["prediction_set"] = _adaptive_sets(proba, thresholds["least_tail"])
        if self.gives_familiarity:
            state = self.of_familiarity.tensors()
            outputs["familiarity"] = familiarity_torch(features, network_logits, logits, state, self.watched)
        return outputs


class ServedLabelPolicy(nn.Module):
    """Turn the calibrated log-odds of many labels into a fitted DecisionPolicy's outputs, as `ServedPolicy` does."""

    def __init__(self, policy: BaseEstimator) -> None:
        super().__init__()
        thresholds = {}
        if policy.flag_threshold_ is not None:
            largest = np.finfo(np.float32).max  # This stands for infinity, where a label is always or never flagged.
            thresholds["least_log_odds"] = logit(np.minimum(policy.flag_threshold_, 1)).clip(-largest, largest)
        self.constants = Constants(thresholds)
        scorer = policy.reference_["scorer"]
        self.of_familiarity = Constants(familiarity_constants(scorer, policy.reference_["scores"]))
        self.watched = list(scorer["blocks"])
        self.blocks = set(self.watched)

    def forward(self, features: Features, logits: Tensor, network_logits: Tensor) -> dict[str, Tensor]:
        """Return the calibrated `logits` and the decisions for them, by name."""
        thresholds = self.constants.tensors()
        outputs = {"logits": logits}
        if "least_log_odds" in thresholds:
            outputs["flag"] = logits >= thresholds["least_log_odds"]
        odds = (-logits.abs()).exp()  # ONNX's own sigmoid is not precise near zero.
        wrong = add_tiny((odds / (1 + odds)).mean(dim=1, keepdim=True), MIN_LABEL_ERROR)
        right_and_wrong = torch.cat([1 - wrong, wrong], dim=1).log()
        if network_logits.shape[1] == 1:  # Familiarity reads a single logit z as (0, z).
            network_logits = torch.cat([torch.zeros_like(network_logits), network_logits], dim=1)
        state = self.of_familiarity.tensors()
        outputs["familiarity"] = familiarity_torch(features, network_logits, right_and_wrong, state, self.watched)
        return outputs


def _restated_thresholds(policy: BaseEstimator) -> dict[str, np.ndarray]:
    """Return the constants that `ServedPolicy` describes."""
    order = network_order(policy)
    thresholds = {}
    if policy.accept_thresholds_ is not None:
        # A class that is never accepted has an infinite threshold, which becomes -1 here.
        thresholds["most_doubt"] = np.maximum(1 - policy.accept_thresholds_[order], -1)
    if policy.flag_threshold_ is not None:
        is_positive = np.isin(order, policy.positive_columns_)
        thresholds["flag_weights"] = is_positive - policy.flag_threshold_
    if policy.set_thresholds_ is None:
        return thresholds
    max_scores = np.minimum(policy.set_thresholds_[order], 1)
    if policy.set_score == "probability":
        thresholds["least_odds"] = _SLACK * (1 - max_scores) / (max_scores + np.finfo(np.float64).epsneg)
    elif policy.by_class:
        thresholds["least_tail"] = _SLACK * (1 - max_scores)
    else:
        thresholds["least_tail"] = _SLACK * (1 - max_scores[:1])  # All classes share one threshold.
    return thresholds


def _complements(proba: Tensor) -> Tensor:
    """Return 1 - p for each class. For the top class it is the sum of the others, which float32 does not round to 0."""
    is_top = torch.arange(proba.shape[1], device=proba.device) == proba.argmax(dim=1, keepdim=True)
    sum_of_others = proba.masked_fill(is_top, 0).sum(dim=1, keepdim=True)
    return torch.where(is_top, sum_of_others, 1 - proba)


def _accepted(proba: Tensor, max_complements: Tensor) -> Tensor:
    """Tell for each row whether 1 - p of its predicted class is within the limit of that class."""
    return _complements(proba).amin(dim=1) <= max_complements[proba.argmax(dim=1)]


def _adaptive_sets(proba: Tensor, min_tail: Tensor) -> Tensor:
    """Tell for each row and class whether that class and all no more probable ones add up to at least `min_tail`."""
    ascending = proba.topk(proba.shape[1], dim=1, largest=False).values
    tails = ascending[:, :-1].cumsum(dim=1)  # The top class is left out of the sums, so it is always in the set.
    n_excluded = (tails[:, :, None] < min_tail).long().sum(dim=1)
    return proba >= ascending.gather(1, n_excluded)

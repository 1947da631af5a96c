"""Fading: a fallback for out-of-distribution rows, from probe scaling to the network calibrated on its own.

A network can be invariant to a change, such as a mirrored image, that a probe on a spatial grid is not. The probes are
then wrong while the network is right. Such a row shows two things at once: its features are novel, and the probes
disagree with the network. Either of these alone also marks the ordinary hard rows on which probes gain the most, so
the gate score of a row adds the two:

    gate score = log(KL divergence from the fallback to probe scaling) + novelty_scale * (novelty - usual novelty)

Below a threshold, the prediction is probe scaling's. Above it, the fallback's probabilities are mixed in, with a weight
that rises linearly to one.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from skprobe.calibrators.algorithm1 import combined_logits
from skprobe.calibrators.class_prior import NetworkAlone
from skprobe.common.arrays import log_softmax, row_chunks
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.identity import effective_rows

if TYPE_CHECKING:
    from torch import Tensor


class _Settings(NamedTuple):
    quantile: float  # This share of the hold-out rows lies below the threshold, and keeps exactly softmax(R(x) beta).
    novelty_weight: float  # What one standard deviation of novelty adds to the gate score.
    ramp: float
    softening: float


# These were chosen on clean and corrupted hold-out images, to trade the gain on clean ones against the worst loss.
# Memory probes, whose novelty is that of all blocks together, fade far more gradually. They hold up better under shift
# than linear probes do, gain most on hard rows, and measure novelty better.
_PER_BLOCK = _Settings(quantile=0.97, novelty_weight=2.0, ramp=2.0, softening=1.0)
_JOINT = _Settings(quantile=0.9, novelty_weight=3.0, ramp=10.0, softening=0.85)

_MIN_DIVERGENCE = 1e-4  # A smaller divergence is mostly rounding error.
_MIN_KEPT_WEIGHT = 1e-30  # This keeps the log of probe scaling's weight in the mixture finite.
_PRIOR_ROWS = 30  # Each class's usual novelty is shrunk towards the overall mean, as if by this many rows.


@dataclass(frozen=True)
class Fade:
    """A fitted fallback and its gate. The public attribute `fade_` is a dict of these fields, so their names stay."""

    inverse_temperature: float  # This and `bias` calibrate the network on its own.
    bias: np.ndarray
    ramp: float  # The fallback's weight reaches one this far above the threshold.
    softening: float  # A factor on the fallback's logits. On very novel rows, the network is overconfident too.
    is_watched: np.ndarray  # Whether each probe's novelty counts in the gate score.
    usual_novelty: np.ndarray  # The mean novelty of the hold-out rows, for each class that the network predicts.
    novelty_scale: float
    threshold: float

    def apply(self, combined: np.ndarray, logits: np.ndarray, novelty: np.ndarray) -> np.ndarray:
        """Return probe scaling's log-probabilities, mixed with the fallback's in the rows above the threshold.

        `combined` is R(x) beta, and `logits` are the network's. `novelty` is the sum of the watched probes' novelties,
        each weighted by its beta.
        """
        log_p = log_softmax(combined)
        scores = self.gate_scores(log_p, logits, novelty)
        rows = scores > self.threshold
        weight = np.minimum((scores[rows, None] - self.threshold) / self.ramp, 1)
        kept_weight = np.maximum(1 - weight, _MIN_KEPT_WEIGHT)
        fallback = _network_log_proba(logits[rows] * self.softening, self)
        log_p[rows] = np.logaddexp(log_p[rows] + np.log(kept_weight), fallback + np.log(weight))
        return log_p

    def gate_scores(self, log_p: np.ndarray, logits: np.ndarray, novelty: np.ndarray) -> np.ndarray:
        """Return the gate score of each row. `log_p` holds probe scaling's log-probabilities."""
        network_log_p = _network_log_proba(logits, self)
        network_p = np.exp(network_log_p)
        divergence = np.maximum(np.einsum("nk,nk->n", network_p, network_log_p - log_p), 0)
        excess_novelty = novelty - network_p @ self.usual_novelty
        return np.log(divergence + _MIN_DIVERGENCE) + self.novelty_scale * excess_novelty

    def network_scales(self) -> list[float]:
        """Return the factors on the network's logits that `faded_logits_torch` needs: with softening, then without."""
        if self.softening == 1:
            return [self.inverse_temperature]
        return [self.softening * self.inverse_temperature, self.inverse_temperature]

    def constants(self, watched_beta: np.ndarray) -> dict[str, np.ndarray]:
        """Return the state of `faded_logits_torch`, given the weights of the watched probes.

        Before clipping, the fallback's weight is linear in these features: the log of the divergence, each probe's
        novelty, and the network's probabilities. So is probe scaling's weight, and one matrix product gives both.
        The joblib files of served models hold the keys of this dict, so the keys must not change.
        """
        # The probabilities sum to one, so a constant term can be added to each of their coefficients.
        class_offsets = self.novelty_scale * self.usual_novelty + self.threshold
        fallback_coefficients = np.r_[1, self.novelty_scale * watched_beta, -class_offsets] / self.ramp
        constant_one = np.r_[0, np.zeros(len(watched_beta)), np.ones(len(class_offsets))]
        return {
            "least_disagreement": np.array([_MIN_DIVERGENCE]),
            "of_signs": np.column_stack([constant_one - fallback_coefficients, fallback_coefficients]),
            "least_shares": np.array([_MIN_KEPT_WEIGHT, 0]),
            "most_shares": np.ones(2),
        }


def fit_fade(
    R: ProbeLogits, beta: np.ndarray, bias: np.ndarray, fallback: NetworkAlone, weights: np.ndarray
) -> Fade | None:
    """Fit the gate on the hold-out rows, without their labels. Return None if the probes cannot measure novelty."""
    if R.novelty is None:
        return None
    if beta[:-1] @ R.is_joint > 0:
        settings = _JOINT
        is_watched = np.array(R.is_joint)
    else:
        settings = _PER_BLOCK
        is_watched = np.ones(len(beta) - 1, bool)
    watched_beta = beta[:-1] * is_watched
    novelty = watched_beta @ R.novelty
    usual_novelty, deviation = _usual_novelty(R, novelty, fallback, weights)
    novelty_scale = 0.0
    if deviation > 1e-6 * watched_beta.sum():
        novelty_scale = float(settings.novelty_weight / deviation)
    fade = Fade(
        inverse_temperature=fallback.inverse_temperature,
        bias=fallback.bias,
        ramp=settings.ramp,
        softening=settings.softening,
        is_watched=is_watched,
        usual_novelty=usual_novelty,
        novelty_scale=novelty_scale,
        threshold=np.inf,
    )

    scores = np.empty(len(R))
    for rows in row_chunks(*R.shape):
        stack = R.stack(rows)
        log_p = log_softmax(combined_logits(stack, beta) + bias)
        scores[rows] = fade.gate_scores(log_p, stack[-1], novelty[rows])
    order = np.argsort(scores)
    rank = np.searchsorted(np.cumsum(weights[order]), settings.quantile * weights.sum() * (1 - 1e-12))
    return replace(fade, threshold=float(scores[order[rank]]))


def _usual_novelty(
    R: ProbeLogits, novelty: np.ndarray, fallback: NetworkAlone, weights: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the mean novelty of each class, and the standard deviation of the rows' novelty around those means.

    Some classes are more varied than others. A row belongs to each class with the network's probability of it.
    """

    def probabilities(rows: slice) -> np.ndarray:
        return np.exp(_network_log_proba(R.source.shifted_logits(rows), fallback))

    chunks = list(row_chunks(*R.shape))
    counts = weights * effective_rows(R.keys, weights) / weights.sum()
    mean = np.average(novelty, weights=weights)
    row_terms = np.array([counts, counts * (novelty - mean)])
    class_counts, class_excess = np.sum([row_terms[:, rows] @ probabilities(rows) for rows in chunks], axis=0)
    usual = mean + class_excess / (class_counts + _PRIOR_ROWS)
    expected = np.concatenate([probabilities(rows) @ usual for rows in chunks])
    return usual, np.sqrt(np.average((novelty - expected) ** 2, weights=weights))


def _network_log_proba(logits: np.ndarray, calibration: NetworkAlone | Fade) -> np.ndarray:
    return log_softmax(logits * calibration.inverse_temperature + calibration.bias)


def faded_logits_torch(logits: Tensor, novelties: list[Tensor], state: dict[str, Tensor]) -> Tensor:
    """Compute `Fade.apply` in torch, with no branch on the data.

    `logits` stacks R(x) beta and the network's calibrated logits for each of `Fade.network_scales`. `novelties` have
    one column for each watched probe. The number of operations is kept small, because it sets the latency on a GPU.
    """
    import torch

    from skprobe.network.head import row_dots

    log_p = logits.log_softmax(dim=2)
    probed_log_p = log_p[0]
    network_log_p = log_p[-1]
    network_p = network_log_p.exp()
    divergence = row_dots(network_p, network_log_p - probed_log_p, state["least_disagreement"])
    features = torch.cat([divergence.log(), *novelties, network_p], dim=1)
    mixture_weights = features.mm(state["of_signs"]).clamp(state["least_shares"], state["most_shares"])
    parts = log_p[:2] + mixture_weights.log().T[..., None]
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # The ONNX form of logaddexp underflows.
        return parts.logsumexp(dim=0)
    return torch.logaddexp(parts[0], parts[1])

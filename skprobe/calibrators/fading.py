"""Fall back to the network, calibrated on its own, on rows where nothing vouches for the probes.

A network can be invariant to a change, such as a mirrored image, that a probe on a spatial grid is not. Such a
row shows in two ways at once: its features are novel, and the probes overrule the network. Either sign alone
also marks the ordinary hard rows on which probes gain the most.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from skprobe.calibrators.algorithm1 import combined_logits
from skprobe.common.arrays import log_softmax, row_chunks
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.identity import effective_rows

if TYPE_CHECKING:
    from torch import Tensor


class _Style(NamedTuple):
    untouched: float  # The share of hold-out rows that keep exactly softmax(R(x) beta).
    novelty_weight: float  # For each standard deviation of novelty, against the log of the disagreement.
    ramp: float  # From no fading to all of it, in the same unit.
    softening: float  # Of the fallback's logits. On rows that novel, the network is usually too sure as well.


# Chosen on clean and corrupted hold-out images, trading the clean gain against the worst loss. A memory holds up
# better than a line does, gains most on hard rows, and measures novelty better, so it fades far more gradually.
_BY_BLOCK = _Style(untouched=0.97, novelty_weight=2.0, ramp=2.0, softening=1.0)
_JOINT = _Style(untouched=0.9, novelty_weight=3.0, ramp=10.0, softening=0.85)

_LEAST_DISAGREEMENT = 1e-4  # Below this it is mostly rounding.
_LEAST_KEPT = 1e-30
_PRIOR_ROWS = 30  # A class's usual novelty leans to the overall mean as if by this many rows.


def fit_fade(
    R: ProbeLogits, beta: np.ndarray, bias: np.ndarray, fallback: dict[str, Any], weights: np.ndarray
) -> dict[str, Any] | None:
    """What `faded_logits` needs, or None if the probes cannot tell novelty. It uses no labels.

    `fallback` holds the "inverse_temperature" and the "bias" that calibrate the network on its own. Some classes
    are more varied than others, so novelty counts from what is usual for the network's prediction.
    """
    if R.novelty is None:
        return None
    has_joint = beta[:-1] @ R.is_joint > 0
    style = _JOINT if has_joint else _BY_BLOCK
    is_watched = np.array(R.is_joint) if has_joint else np.ones(len(beta) - 1, bool)
    shares = beta[:-1] * is_watched
    novelty = shares @ R.novelty
    chunks = list(row_chunks(*R.shape))
    counts = weights * effective_rows(R.keys, weights) / weights.sum()
    mean = np.average(novelty, weights=weights)

    def beliefs(rows: slice) -> np.ndarray:
        return np.exp(_tempered(R.source.shifted_logits(rows), fallback))

    terms = np.array([counts, counts * (novelty - mean)])
    masses, excesses = np.sum([terms[:, rows] @ beliefs(rows) for rows in chunks], axis=0)
    usual = mean + excesses / (masses + _PRIOR_ROWS)
    surprise = novelty - np.concatenate([beliefs(rows) @ usual for rows in chunks])
    deviation = np.sqrt(np.average(surprise**2, weights=weights))
    fade = {
        **fallback,
        "ramp": style.ramp,
        "softening": style.softening,
        "is_watched": is_watched,
        "usual_novelty": usual,
        "novelty_scale": float(style.novelty_weight / deviation) if deviation > 1e-6 * shares.sum() else 0.0,
    }
    doubt = np.empty(len(R))
    for rows in chunks:
        stack = R.stack(rows)
        doubt[rows] = _doubt(combined_logits(stack, beta) + bias, stack[-1], novelty[rows], fade)[0]
    order = np.argsort(doubt)
    place = np.searchsorted(np.cumsum(weights[order]), style.untouched * weights.sum() * (1 - 1e-12))
    return fade | {"threshold": float(doubt[order[place]])}


def faded_logits(combined: np.ndarray, logits: np.ndarray, novelty: np.ndarray, fade: dict[str, Any]) -> np.ndarray:
    """Probe scaling's log-probabilities, mixed with the fallback's as far as a row passes the threshold.

    `combined` is R(x) beta, `logits` are the network's, and `novelty` is the watched probes', weighted by beta.
    """
    doubt, probed = _doubt(combined, logits, novelty, fade)
    rows = doubt > fade["threshold"]
    share = np.minimum((doubt[rows, None] - fade["threshold"]) / fade["ramp"], 1)
    fallback = _tempered(logits[rows] * fade["softening"], fade)
    probed[rows] = np.logaddexp(probed[rows] + np.log(np.maximum(1 - share, _LEAST_KEPT)), fallback + np.log(share))
    return probed


def fallbacks(fade: dict[str, Any]) -> list[tuple[float, np.ndarray]]:
    """The weights of the network's logits, and the biases, that `faded_logits_torch` needs applied."""
    softenings = dict.fromkeys([fade["softening"], 1.0])
    return [(softening * fade["inverse_temperature"], fade["bias"]) for softening in softenings]


def fade_constants(fade: dict[str, Any], of_watched: np.ndarray) -> dict[str, Any]:
    """What `faded_logits_torch` needs, given the weights of the watched probes.

    The share that fades is linear in each sign, and so is the share that is kept. They get a column each.
    """
    # Beliefs sum to one, so the constant terms go with what is usual for each class.
    allowances = fade["novelty_scale"] * fade["usual_novelty"] + fade["threshold"]
    of_signs = np.r_[1, fade["novelty_scale"] * of_watched, -allowances] / fade["ramp"]
    is_belief = np.arange(len(of_signs)) > len(of_watched)
    return {
        "least_disagreement": np.array([_LEAST_DISAGREEMENT]),
        "of_signs": np.column_stack([is_belief - of_signs, of_signs]),
        "least_shares": np.array([_LEAST_KEPT, 0]),
        "most_shares": np.ones(2),
    }


def faded_logits_torch(logits: Tensor, novelties: list[Tensor], state: dict[str, Tensor]) -> Tensor:
    """As `faded_logits`, with no branch on the data and in few operations, as those set the latency on a GPU.

    `logits` stacks R(x) beta and the `fallbacks`. `novelties` have a column for each watched probe.
    """
    import torch

    from skprobe.network.head import row_dots

    log_p = logits.log_softmax(dim=2)
    probed = log_p[0]
    tempered = log_p[-1]
    beliefs = tempered.exp()
    disagreement = row_dots(beliefs, tempered - probed, state["least_disagreement"])
    signs = torch.cat([disagreement.log(), *novelties, beliefs], dim=1)
    shares = signs.mm(state["of_signs"]).clamp(state["least_shares"], state["most_shares"])
    parts = log_p[:2] + shares.log().T[..., None]
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # ONNX spells logaddexp in a way that underflows.
        return parts.logsumexp(dim=0)
    return torch.logaddexp(parts[0], parts[1])


def _tempered(logits: np.ndarray, fallback: dict[str, Any]) -> np.ndarray:
    return log_softmax(logits * fallback["inverse_temperature"] + fallback["bias"])


def _doubt(
    combined: np.ndarray, logits: np.ndarray, novelty: np.ndarray, fade: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    probed = log_softmax(combined)
    tempered = _tempered(logits, fade)
    beliefs = np.exp(tempered)
    disagreement = np.maximum(np.einsum("nk,nk->n", beliefs, tempered - probed), 0)
    surprise = novelty - beliefs @ fade["usual_novelty"]
    return np.log(disagreement + _LEAST_DISAGREEMENT) + fade["novelty_scale"] * surprise, probed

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
    probed[rows] = np.logaddexp(probed[rows] + np.log(np.maximum(1 - share, 1e-30)), fallback + np.log(share))
    return probed


def fade_constants(fade: dict[str, Any], of_watched: np.ndarray) -> dict[str, Any]:
    """What `faded_logits_torch` needs, given the weights of the watched probes. Doubt is in ramps."""
    scale = fade["novelty_scale"] / fade["ramp"]
    constants = {
        "inverse_temperature": fade["inverse_temperature"],
        "disagreement_weight": 1 / fade["ramp"],
        "novelty_weights": scale * of_watched[:, None],
        "allowances": scale * fade["usual_novelty"][:, None] + fade["threshold"] / fade["ramp"],  # Beliefs sum to one.
    }
    if fade["bias"].any():
        constants["fallback_bias"] = fade["bias"]
    if fade["softening"] != 1:
        constants["softening"] = fade["softening"]
    return constants


def faded_logits_torch(combined: Tensor, logits: Tensor, novelty: Tensor, state: dict[str, Tensor]) -> Tensor:
    """As `faded_logits`, with no branch on the data. `novelty` has a column for each probe."""
    probed = combined.log_softmax(dim=1)
    tempered = _tempered_torch(logits, state)
    beliefs = tempered.exp()
    disagreement = (beliefs * (tempered - probed)).sum(dim=1, keepdim=True).clamp(min=0.0)
    doubt = (disagreement + _LEAST_DISAGREEMENT).log() * state["disagreement_weight"]
    share = doubt.addmm(novelty, state["novelty_weights"]).addmm(beliefs, state["allowances"], alpha=-1).clamp(0.0, 1.0)
    fallback = _tempered_torch(logits * state["softening"], state) if "softening" in state else tempered
    kept = probed + (1 - share).clamp(min=1e-30).log()
    faded = fallback + share.log()
    larger = kept.maximum(faded)  # ONNX spells logaddexp in a way that underflows.
    return larger + (kept.minimum(faded) - larger).exp().log1p()


def _tempered_torch(logits: Tensor, state: dict[str, Tensor]) -> Tensor:
    tempered = logits * state["inverse_temperature"]
    return (tempered + state["fallback_bias"] if "fallback_bias" in state else tempered).log_softmax(dim=1)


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

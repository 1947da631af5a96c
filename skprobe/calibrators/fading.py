"""Fall back to the network, calibrated on its own, on rows where nothing vouches for the probes.

A network can be invariant to a change, such as a mirrored image, that a probe on a spatial grid is not. Such a
row shows in two ways at once: its features are novel, and the probes overrule the network. Either sign alone
also marks the ordinary hard rows on which probes gain the most.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from skprobe.calibrators.algorithm1 import combined_logits
from skprobe.common.arrays import log_softmax, row_chunks
from skprobe.probes.logits import ProbeLogits
from skprobe.rows.identity import effective_rows

if TYPE_CHECKING:
    from torch import Tensor

# Chosen on clean and corrupted hold-out images, trading the clean gain against the worst loss.
_UNTOUCHED = 0.97  # The share of hold-out rows that keep exactly softmax(R(x) beta).
_NOVELTY_WEIGHT = 2.0  # For each standard deviation of novelty, against the log of the disagreement.
_RAMP = 2.0  # From no fading to all of it, in the same unit.
_LEAST_DISAGREEMENT = 1e-4  # Below this it is mostly rounding.
_PRIOR_ROWS = 30  # A class's usual novelty leans to the overall mean as if by this many rows.


def fit_fade(
    R: ProbeLogits, beta: np.ndarray, bias: np.ndarray, fallback: dict[str, Any], weights: np.ndarray
) -> dict[str, Any] | None:
    """What `faded_logits` needs, or None if there is nothing to fade. It uses no labels.

    `fallback` holds the "inverse_temperature" and the "bias" that calibrate the network on its own. Some classes
    are more varied than others, so novelty counts from what is usual for the network's prediction.
    """
    if R.novelty is None or not beta[:-1].any():
        return None
    novelty = beta[:-1] @ R.novelty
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
        "usual_novelty": usual,
        "novelty_scale": float(_NOVELTY_WEIGHT / deviation) if deviation > 1e-6 * beta[:-1].sum() else 0.0,
    }
    doubt = np.empty(len(R))
    for rows in chunks:
        stack = R.stack(rows)
        doubt[rows] = _doubt(combined_logits(stack, beta) + bias, stack[-1], novelty[rows], fade)[0]
    order = np.argsort(doubt)
    place = np.searchsorted(np.cumsum(weights[order]), _UNTOUCHED * weights.sum() * (1 - 1e-12))
    return fade | {"threshold": float(doubt[order[place]])}


def faded_logits(combined: np.ndarray, logits: np.ndarray, novelty: np.ndarray, fade: dict[str, Any]) -> np.ndarray:
    """Probe scaling's log-probabilities, mixed with the fallback's as far as a row passes the threshold.

    `combined` is R(x) beta, `logits` are the network's, and `novelty` is weighted by beta.
    """
    doubt, probed, tempered = _doubt(combined, logits, novelty, fade)
    rows = doubt > fade["threshold"]
    share = np.minimum((doubt[rows, None] - fade["threshold"]) / _RAMP, 1)
    probed[rows] = np.logaddexp(probed[rows] + np.log(np.maximum(1 - share, 1e-30)), tempered[rows] + np.log(share))
    return probed


def fade_constants(beta: np.ndarray, fade: dict[str, Any]) -> dict[str, Any]:
    """What `faded_logits_torch` needs, for the probes whose weights, and then the network's, are `beta`."""
    scale = fade["novelty_scale"]
    return {
        "inverse_temperature": fade["inverse_temperature"],
        **({"fallback_bias": fade["bias"]} if fade["bias"].any() else {}),
        "novelty_weights": scale * beta[:-1, None],
        "allowances": scale * fade["usual_novelty"][:, None] + fade["threshold"],  # Beliefs sum to one.
    }


def faded_logits_torch(combined: Tensor, logits: Tensor, novelty: Tensor, state: dict[str, Tensor]) -> Tensor:
    """As `faded_logits`, with no branch on the data. `novelty` has a column for each probe."""
    probed = combined.log_softmax(dim=1)
    tempered = logits * state["inverse_temperature"]
    if "fallback_bias" in state:
        tempered = tempered + state["fallback_bias"]
    tempered = tempered.log_softmax(dim=1)
    beliefs = tempered.exp()
    disagreement = (beliefs * (tempered - probed)).sum(dim=1, keepdim=True).clamp(min=0.0)
    doubt = (disagreement + _LEAST_DISAGREEMENT).log().addmm(novelty, state["novelty_weights"])
    share = doubt.addmm(beliefs, state["allowances"], beta=1 / _RAMP, alpha=-1 / _RAMP).clamp(0.0, 1.0)
    kept = probed + (1 - share).clamp(min=1e-30).log()
    faded = tempered + share.log()
    larger = kept.maximum(faded)  # ONNX spells logaddexp in a way that underflows.
    return larger + (kept.minimum(faded) - larger).exp().log1p()


def _tempered(logits: np.ndarray, fallback: dict[str, Any]) -> np.ndarray:
    return log_softmax(logits * fallback["inverse_temperature"] + fallback["bias"])


def _doubt(
    combined: np.ndarray, logits: np.ndarray, novelty: np.ndarray, fade: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    probed = log_softmax(combined)
    tempered = _tempered(logits, fade)
    beliefs = np.exp(tempered)
    disagreement = np.maximum(np.einsum("nk,nk->n", beliefs, tempered - probed), 0)
    surprise = novelty - beliefs @ fade["usual_novelty"]
    return np.log(disagreement + _LEAST_DISAGREEMENT) + fade["novelty_scale"] * surprise, probed, tempered

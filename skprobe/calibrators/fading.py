"""Fall back to temperature scaling on rows that the hold-out set gives no reason to trust the probes on.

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
    R: ProbeLogits, beta: np.ndarray, inverse_temperature: float, weights: np.ndarray
) -> dict[str, Any] | None:
    """What `faded_logits` needs, or None if there is nothing to fade. It uses no labels.

    Some classes are more varied than others, so novelty counts from what is usual for the network's prediction.
    """
    if R.novelty is None or not beta[:-1].any():
        return None
    novelty, chunks = beta[:-1] @ R.novelty, list(row_chunks(*R.shape))
    counts = weights * effective_rows(R.keys, weights) / weights.sum()
    mean = np.average(novelty, weights=weights)

    def beliefs(rows: slice) -> np.ndarray:
        return np.exp(log_softmax(R.source.shifted_logits(rows) * inverse_temperature))

    terms = np.array([counts, counts * (novelty - mean)])
    masses, excesses = np.sum([terms[:, rows] @ beliefs(rows) for rows in chunks], axis=0)
    usual = mean + excesses / (masses + _PRIOR_ROWS)
    surprise = novelty - np.concatenate([beliefs(rows) @ usual for rows in chunks])
    deviation = np.sqrt(np.average(surprise**2, weights=weights))
    fade = {
        "inverse_temperature": float(inverse_temperature),
        "usual_novelty": usual,
        "novelty_scale": float(_NOVELTY_WEIGHT / deviation) if deviation > 1e-6 * beta[:-1].sum() else 0.0,
    }
    doubt = np.concatenate([_doubt(R[rows], beta, fade)[0] for rows in chunks])
    order = np.argsort(doubt)
    place = np.searchsorted(np.cumsum(weights[order]), _UNTOUCHED * weights.sum() * (1 - 1e-12))
    return fade | {"threshold": float(doubt[order[place]])}


def faded_logits(R: ProbeLogits, beta: np.ndarray, fade: dict[str, Any]) -> np.ndarray:
    """Probe scaling's log-probabilities, mixed with temperature scaling's as far as a row passes the threshold."""
    doubt, probed, tempered = _doubt(R, beta, fade)
    rows = doubt > fade["threshold"]
    share = np.minimum((doubt[rows, None] - fade["threshold"]) / _RAMP, 1)
    probed[rows] = np.logaddexp(probed[rows] + np.log(np.maximum(1 - share, 1e-30)), tempered[rows] + np.log(share))
    return probed


def fade_constants(beta: np.ndarray, fade: dict[str, Any]) -> dict[str, Any]:
    """What `faded_logits_torch` needs, for the probes whose weights, and then the network's, are `beta`."""
    scale = fade["novelty_scale"]
    return {
        "inverse_temperature": fade["inverse_temperature"],
        "novelty_weights": scale * beta[:-1, None],
        "allowances": scale * fade["usual_novelty"][:, None] + fade["threshold"],  # Beliefs sum to one.
    }


def faded_logits_torch(combined: Tensor, logits: Tensor, novelty: Tensor, state: dict[str, Tensor]) -> Tensor:
    """As `faded_logits`, with no branch on the data. `combined` is R(x) beta, and `logits` are the network's."""
    probed = combined.log_softmax(dim=1)
    tempered = (logits * state["inverse_temperature"]).log_softmax(dim=1)
    beliefs = tempered.exp()
    disagreement = (beliefs * (tempered - probed)).sum(dim=1, keepdim=True).clamp(min=0.0)
    doubt = (disagreement + _LEAST_DISAGREEMENT).log().addmm(novelty, state["novelty_weights"])
    share = doubt.addmm(beliefs, state["allowances"], beta=1 / _RAMP, alpha=-1 / _RAMP).clamp(0.0, 1.0)
    kept = probed + (1 - share).clamp(min=1e-30).log()
    faded = tempered + share.log()
    larger = kept.maximum(faded)  # ONNX spells logaddexp in a way that underflows.
    return larger + (kept.minimum(faded) - larger).exp().log1p()


def _doubt(R: ProbeLogits, beta: np.ndarray, fade: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    stack = R.stack(slice(None))
    probed = log_softmax(combined_logits(stack, beta))
    tempered = log_softmax(stack[-1] * fade["inverse_temperature"])
    beliefs = np.exp(tempered)
    disagreement = np.maximum(np.einsum("nk,nk->n", beliefs, tempered - probed), 0)
    surprise = beta[:-1] @ R.novelty - beliefs @ fade["usual_novelty"]
    return np.log(disagreement + _LEAST_DISAGREEMENT) + fade["novelty_scale"] * surprise, probed, tempered

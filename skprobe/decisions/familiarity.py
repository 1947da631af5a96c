"""How like the hold-out set's rows a row is: a conformal p-value, from two signs of an unfamiliar input.

Doubt, the entropy of the calibrated prediction, finds inputs of no known class. Novelty, a Mahalanobis distance of
the hidden layers' energies, finds noise, blur and other kinds of input, even where the prediction is confident.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from sklearn.utils.extmath import randomized_svd

from skprobe.activations import Activations
from skprobe.common.arrays import row_chunks, spread_over

if TYPE_CHECKING:
    from torch import Tensor

    from skprobe.network.head import Features

Scorer = dict[str, Any]  # What turns a row into a score. It is fitted on other rows than those that it ranks among.

_BLOCKS = 8  # Evenly spaced, as are the features of each.
_FEATURES = 512
_COMPONENTS = 8
_LEAST_ROWS = 12  # With fewer to fit on, the hidden layers are not used.
_MOST_DEVIATIONS = 1e4
_SHRINKAGE = 0.05  # Of the summaries' correlations.
_SOFTENING = 0.5  # It lets the unlikely classes count. Chosen on flipped, blended and spliced hold-out images.
# Another kind of input lies far out in novelty, so a small share of the false alarms is enough to find it.
_NOVELTY_SHARE = 0.05
_TIE_BREAK = 0.01  # Of the network's own doubt. A calibrator such as isotonic regression gives many rows one answer.
_ROUNDING = 1e-4  # Scores this close are tied, so that float32 and float64 count the same ties.
_LEAST_ENTROPY = 1e-10


class Signs(NamedTuple):
    doubt: np.ndarray  # (n_rows,)
    summaries: np.ndarray  # (n_rows, 3 * n_blocks)


def fit_scorer(X: Activations, log_proba: np.ndarray) -> Scorer:
    """It uses no labels."""
    names = X.block_names if len(X) >= _LEAST_ROWS else []
    used = [names[place] for place in spread_over(len(names), _BLOCKS)] if names else []
    scorer: Scorer = {"blocks": {name: _fit_block(X, name) for name in used}}
    if used:
        signs = measure(scorer, X, log_proba)
        scorer |= _fit_whitening(signs.summaries)
        scorer["doubt_knots"] = _tail_knots(signs.doubt)
        scorer["novelty_knots"] = _tail_knots(novelty(scorer, signs.summaries))
    return scorer


def measure(scorer: Scorer, X: Activations, log_proba: np.ndarray) -> Signs:
    doubt = np.empty(len(X))
    summaries = np.empty((len(X), len(scorer["blocks"]), 3))
    for rows in row_chunks(len(X), max(_FEATURES, log_proba.shape[1]), 2**21):
        doubt[rows] = _log_entropy(log_proba[rows])
        if X.schema.n_logits is not None:
            doubt[rows] += _TIE_BREAK * _log_entropy(X.shifted_logits(rows))
        for place, (name, block) in enumerate(scorer["blocks"].items()):
            summaries[rows, place] = _summaries(_features(X, name, rows, block["columns"]), block)
    return Signs(doubt, summaries.reshape(len(X), -1))


def novelty(scorer: Scorer, summaries: np.ndarray) -> np.ndarray:
    return np.log(np.square((summaries - scorer["centre"]) @ scorer["whitening"]).sum(axis=1) + 1e-2)


def strangeness(scorer: Scorer, signs: Signs) -> np.ndarray:
    """The log of a weighted sum of how rare each sign is: the harmonic mean of two p-values."""
    if not scorer["blocks"]:
        return signs.doubt
    of_doubt = _log_rarity(signs.doubt, scorer["doubt_knots"])
    of_novelty = _log_rarity(novelty(scorer, signs.summaries), scorer["novelty_knots"])
    return np.logaddexp(of_doubt, of_novelty + np.log(_NOVELTY_SHARE))


def p_values(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Ties count in a row's favour, so that no more than a share p of familiar rows get p or less."""
    n_below = np.searchsorted(np.sort(reference), scores - _ROUNDING)
    return (1 + len(reference) - n_below) / (1 + len(reference))


def familiarity_constants(scorer: Scorer, reference: np.ndarray) -> dict[str, Any]:
    """What `familiarity_torch` needs."""
    constants = {name: values for name, values in scorer.items() if name != "blocks"}
    for place, block in enumerate(scorer["blocks"].values()):
        constants |= {f"{name}{place}": values for name, values in block.items()}
    return constants | {"reference": reference + _ROUNDING}


def familiarity_torch(
    features: Features, logits: Tensor, calibrated: Tensor, state: dict[str, Tensor], blocks: list[str]
) -> Tensor:
    """As `p_values` of `strangeness`. `logits` are the network's, and `blocks` are the scorer's, in its order."""
    import torch

    scores = _log_entropy_torch(calibrated) + _TIE_BREAK * _log_entropy_torch(logits)
    if blocks:
        summaries = torch.cat([_summaries_torch(features[name], state, place) for place, name in enumerate(blocks)], 1)
        distances = ((summaries - state["centre"]) @ state["whitening"]).square().sum(dim=1, keepdim=True)
        of_doubt = _log_rarity_torch(scores, state["doubt_knots"])
        of_novelty = _log_rarity_torch((distances + 1e-2).log(), state["novelty_knots"])
        scores = torch.cat([of_doubt, of_novelty + float(np.log(_NOVELTY_SHARE))], 1).logsumexp(dim=1, keepdim=True)
    n_above = (state["reference"] >= scores).float().sum(dim=1)
    return (1 + n_above) / (1 + state["reference"].shape[0])


def _features(X: Activations, name: str, rows: slice, columns: np.ndarray) -> np.ndarray:
    features = X.stored(name, rows, columns).astype(np.float64)
    X.refuse_non_finite(name, features, rows)
    return features


def _fit_block(X: Activations, name: str) -> dict[str, np.ndarray]:
    columns = spread_over(X.schema.block_sizes[name], _FEATURES)
    features = _features(X, name, slice(None), columns)
    mean = features.mean(axis=0)
    deviation = features.std(axis=0)
    scale = deviation + 0.1 * deviation.mean() if deviation.any() else np.ones_like(deviation)
    rank = max(1, min(_COMPONENTS, len(features) // 4, len(columns) // 2))
    directions = randomized_svd((features - mean) / scale, rank, random_state=0)[2].T
    return {"columns": columns, "mean": mean, "scale": scale, "directions": directions}


def _summaries(features: np.ndarray, block: dict[str, np.ndarray]) -> np.ndarray:
    """A block's mean level, and its log-energy along its main directions and in all."""
    standardised = ((features - block["mean"]) / block["scale"]).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
    main = np.square(standardised @ block["directions"]).sum(axis=1)
    total = np.square(standardised).sum(axis=1)
    return np.column_stack([standardised.mean(axis=1), np.log(main + 1), np.log(total + 1)])


def _summaries_torch(features: Tensor, state: dict[str, Tensor], place: int) -> Tensor:
    import torch

    columns, mean, scale, directions = (state[f"{name}{place}"] for name in ("columns", "mean", "scale", "directions"))
    standardised = ((features.index_select(1, columns) - mean) / scale).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
    main = (standardised @ directions).square().sum(dim=1)
    total = standardised.square().sum(dim=1)
    return torch.stack([standardised.mean(dim=1), (main + 1).log(), (total + 1).log()], dim=1)


def _fit_whitening(summaries: np.ndarray) -> dict[str, np.ndarray]:
    centre = summaries.mean(axis=0)
    scale = np.maximum(summaries.std(axis=0), 1e-3)
    standardised = (summaries - centre) / scale
    variances, directions = np.linalg.eigh(standardised.T @ standardised / len(summaries))
    floor = _SHRINKAGE + summaries.shape[1] / len(summaries)
    return {"centre": centre, "whitening": directions / np.sqrt(variances + floor) / scale[:, None]}


def _log_entropy(logits: np.ndarray) -> np.ndarray:
    """Of the softened prediction."""
    gaps = (logits.max(axis=1, keepdims=True) - logits) * _SOFTENING
    odds = np.exp(-gaps)
    total = odds.sum(axis=1)
    return np.log(np.log(total) + (odds * gaps).sum(axis=1) / total + _LEAST_ENTROPY)


def _log_entropy_torch(logits: Tensor) -> Tensor:
    """The same. The top class is kept out of the sum, where float32 would lose the others beside it."""
    gaps = (logits.amax(dim=1, keepdim=True) - logits).clamp(max=1e4) * _SOFTENING  # A masked class has -inf.
    odds = (-gaps).exp()
    is_top = (gaps == 0).float()
    rest = (odds - is_top).sum(dim=1, keepdim=True) + (is_top.sum(dim=1, keepdim=True) - 1)
    log_total = (rest - rest.square() / 2).where(rest < 1e-3, (1 + rest).log())  # ONNX has no log1p.
    return (log_total + (odds * gaps).sum(dim=1, keepdim=True) / (1 + rest) + _LEAST_ENTROPY).log()


def _tail_knots(values: np.ndarray) -> np.ndarray:
    """The values that are passed by all rows, a half, a quarter and so on, down to a few rows."""
    halvings = np.arange(max(3, int(np.log2(len(values))) - 1))
    return np.quantile(values, 1 - 0.5**halvings) + 1e-3 * halvings  # No two may be equal.


def _log_rarity(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """About minus the log of the share of rows above each value. Beyond the knots it goes on at the mean slope."""
    within = ((values[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1).sum(axis=1)
    beyond = values - values.clip(knots[0], knots[-1])
    return np.log(2) * (within + beyond * (len(knots) - 2) / (knots[-1] - knots[1]))


def _log_rarity_torch(values: Tensor, knots: Tensor) -> Tensor:
    within = ((values - knots[:-1]) / (knots[1:] - knots[:-1])).clamp(0.0, 1.0).sum(dim=1, keepdim=True)
    beyond = values - values.maximum(knots[0]).minimum(knots[-1])
    return float(np.log(2)) * (within + beyond * (knots.shape[0] - 2) / (knots[-1] - knots[1]))

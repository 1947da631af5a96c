"""Out-of-distribution detection: a conformal p-value that says how much a row is like the hold-out rows.

A row's nonconformity score combines two measures:

- The entropy of the calibrated prediction finds inputs that are of none of the classes.
- The novelty of the hidden layers finds noise, blur and other unusual inputs, even if the prediction is confident.
  Each block is reduced to three summary numbers, and novelty is the Mahalanobis distance of those summaries.

The second half of this file repeats the same formulas in torch, for served models.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict, cast

import numpy as np
from sklearn.utils.extmath import randomized_svd

from skprobe.activations import Activations
from skprobe.common.arrays import row_chunks, spread_over
from skprobe.common.statistics import mean_and_scale

if TYPE_CHECKING:
    from torch import Tensor

    from skprobe.network.head import Features

_MAX_BLOCKS = 8  # The blocks that are used are evenly spaced, and so are the features within each.
_MAX_FEATURES = 512
_MAX_COMPONENTS = 8
_MIN_ROWS = 12  # With fewer rows to fit on, the hidden layers are not used.
_MAX_Z_SCORE = 1e4  # Standardised features are clipped here.
_SHRINKAGE = 0.05  # This is added to the diagonal of the summaries' correlation matrix.
_MIN_SQUARED_DISTANCE = 1e-2  # This and the next are added before taking a logarithm.
_MIN_ENTROPY = 1e-10
# Logits are multiplied by this before the entropy is taken, so that the unlikely classes count too. The value was
# chosen on flipped, blended and spliced hold-out images.
_INVERSE_TEMPERATURE = 0.5
# The entropy of the network's own logits is added with this weight. It breaks ties, since a calibrator such as
# isotonic regression gives the same probabilities to many rows.
_NETWORK_ENTROPY_WEIGHT = 0.01
# An unusual kind of input has a very high novelty, so a small share of the false alarms is enough to find it.
_NOVELTY_WEIGHT = 0.05
MIN_LABEL_ERROR = 1e-9  # With many labels, this is added to a row's mean chance of an error, which rounding may lose.
_TIE_TOLERANCE = 1e-4  # Scores this close count as tied, so that float32 and float64 find the same ties.


class BlockModel(TypedDict):
    """The `columns` that are read from one block, how to standardise them, and their principal `directions`."""

    columns: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    directions: np.ndarray


class NonconformityModel(TypedDict):
    """What turns a row into its nonconformity score. Saved policies store these keys.

    The model must be fitted on other rows than those that a new row's score is ranked among. If `blocks` is empty,
    the other keys are absent, and the score is the entropy alone.
    """

    blocks: dict[str, BlockModel]
    centre: NotRequired[np.ndarray]  # The mean of the blocks' summaries.
    whitening: NotRequired[np.ndarray]
    doubt_knots: NotRequired[np.ndarray]  # The tail quantiles of the log-entropy.
    novelty_knots: NotRequired[np.ndarray]  # The tail quantiles of the novelty.


class RowFeatures(NamedTuple):
    """The few numbers for each row from which its nonconformity score is computed."""

    log_entropy: np.ndarray  # Its shape is (n_rows,).
    summaries: np.ndarray  # Its shape is (n_rows, 3 * n_blocks).


def fit_nonconformity_model(X: Activations, log_proba: np.ndarray) -> NonconformityModel:
    """Learn what ordinary rows look like from their activations and calibrated log-probabilities, without labels."""
    if len(X) < _MIN_ROWS or not X.block_names:
        return {"blocks": {}}
    names = [X.block_names[index] for index in spread_over(len(X.block_names), _MAX_BLOCKS)]
    model: NonconformityModel = {"blocks": {name: _fit_block(X, name) for name in names}}
    features = row_features(model, X, log_proba)
    model["centre"], model["whitening"] = _fit_whitening(features.summaries)
    model["doubt_knots"] = _tail_quantiles(features.log_entropy)
    model["novelty_knots"] = _tail_quantiles(novelty(model, features.summaries))
    return model


def row_features(model: NonconformityModel, X: Activations, log_proba: np.ndarray) -> RowFeatures:
    """Return each row's log-entropy, and the summaries of the blocks that the model reads."""
    log_entropy = np.empty(len(X))
    summaries = np.empty((len(X), len(model["blocks"]), 3))
    for rows in row_chunks(len(X), max(_MAX_FEATURES, log_proba.shape[1]), 2**21):
        log_entropy[rows] = _log_entropy(log_proba[rows])
        if X.schema.n_logits is not None:
            log_entropy[rows] += _NETWORK_ENTROPY_WEIGHT * _log_entropy(X.shifted_logits(rows))
        for index, (name, block) in enumerate(model["blocks"].items()):
            values = _read_block(X, name, rows, block["columns"])
            summaries[rows, index] = _block_summaries(values, block)
    return RowFeatures(log_entropy, summaries.reshape(len(X), -1))


def novelty(model: NonconformityModel, summaries: np.ndarray) -> np.ndarray:
    """Return the logarithm of each row's squared Mahalanobis distance from the ordinary rows."""
    whitened = (summaries - model["centre"]) @ model["whitening"]
    return np.log(np.square(whitened).sum(axis=1) + _MIN_SQUARED_DISTANCE)


def nonconformity_scores(model: NonconformityModel, features: RowFeatures) -> np.ndarray:
    """Return a score for each row, which is higher the less the row is like the ordinary ones.

    Entropy and novelty each give a tail probability p. The score is the logarithm of a weighted sum of 1 / p, so it
    ranks rows as the weighted harmonic mean of the two p-values does.
    """
    if not model["blocks"]:
        return features.log_entropy
    entropy_surprisal = _surprisal(features.log_entropy, model["doubt_knots"])
    novelty_surprisal = _surprisal(novelty(model, features.summaries), model["novelty_knots"])
    return np.logaddexp(entropy_surprisal, novelty_surprisal + np.log(_NOVELTY_WEIGHT))


def conformal_p_values(scores: np.ndarray, reference_scores: np.ndarray) -> np.ndarray:
    """Return, for each score, the share of the reference scores and itself that are at least as high.

    Ties count in the row's favour, so that at most a share p of ordinary rows get a value of p or less.
    """
    n_below = np.searchsorted(np.sort(reference_scores), scores - _TIE_TOLERANCE)
    return (1 + len(reference_scores) - n_below) / (1 + len(reference_scores))


def _read_block(X: Activations, name: str, rows: slice, columns: np.ndarray) -> np.ndarray:
    """Return some rows and columns of a block in float64, and refuse values that are not finite."""
    values = X.stored(name, rows, columns).astype(np.float64)
    X.refuse_non_finite(name, values, rows)
    return values


def _fit_block(X: Activations, name: str) -> BlockModel:
    """Choose some columns of a block, standardise them, and find their first principal components."""
    columns = spread_over(X.schema.block_sizes[name], _MAX_FEATURES)
    values = _read_block(X, name, slice(None), columns)
    mean, scale = mean_and_scale(values)
    n_components = max(1, min(_MAX_COMPONENTS, len(values) // 4, len(columns) // 2))
    _, _, components = randomized_svd((values - mean) / scale, n_components, random_state=0)
    return {"columns": columns, "mean": mean, "scale": scale, "directions": components.T}


def _block_summaries(values: np.ndarray, block: BlockModel) -> np.ndarray:
    """Return three numbers for each row of standardised features.

    They are the mean, the log of the squared norm along the principal directions, and the log of the whole squared
    norm.
    """
    standardised = ((values - block["mean"]) / block["scale"]).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
    principal = np.square(standardised @ block["directions"]).sum(axis=1)
    total = np.square(standardised).sum(axis=1)
    return np.column_stack([standardised.mean(axis=1), np.log(principal + 1), np.log(total + 1)])


def _fit_whitening(summaries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of the summaries, and a matrix that whitens them. Fewer rows get more shrinkage."""
    n_rows, n_summaries = summaries.shape
    centre = summaries.mean(axis=0)
    scale = np.maximum(summaries.std(axis=0), 1e-3)
    standardised = (summaries - centre) / scale
    variances, directions = np.linalg.eigh(standardised.T @ standardised / n_rows)
    shrinkage = _SHRINKAGE + n_summaries / n_rows
    return centre, directions / np.sqrt(variances + shrinkage) / scale[:, None]


def _log_entropy(logits: np.ndarray) -> np.ndarray:
    """Return the logarithm of the entropy of softmax(_INVERSE_TEMPERATURE * logits), for each row."""
    gaps = (logits.max(axis=1, keepdims=True) - logits) * _INVERSE_TEMPERATURE
    odds = np.exp(-gaps)
    total = odds.sum(axis=1)
    entropy = np.log(total) + (odds * gaps).sum(axis=1) / total
    return np.log(entropy + _MIN_ENTROPY)


def _tail_quantiles(values: np.ndarray) -> np.ndarray:
    """Return the values that are reached by all rows, by a half of them, a quarter and so on, down to a few rows."""
    n_quantiles = max(3, int(np.log2(len(values))) - 1)
    halvings = np.arange(n_quantiles)
    return np.quantile(values, 1 - 0.5**halvings) + 1e-3 * halvings  # The small steps keep any two from being equal.


def _surprisal(values: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return about -log(the share of ordinary rows above each value), by interpolating the tail quantiles.

    Each quantile halves that share. Outside the quantiles, the result goes on as a line with the tail's mean slope.
    """
    halvings = ((values[:, None] - quantiles[:-1]) / np.diff(quantiles)).clip(0, 1).sum(axis=1)
    overshoot = values - values.clip(quantiles[0], quantiles[-1])
    further_halvings = overshoot * (len(quantiles) - 2) / (quantiles[-1] - quantiles[1])
    return np.log(2) * (halvings + further_halvings)


def familiarity_constants(model: NonconformityModel, reference_scores: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays that `familiarity_torch` needs, under the names that a served model's state_dict has."""
    constants = {name: values for name, values in model.items() if name != "blocks"}
    for index, block in enumerate(model["blocks"].values()):
        for name, values in block.items():
            constants[f"{name}{index}"] = values
    constants["reference"] = reference_scores + _TIE_TOLERANCE
    return cast(dict[str, np.ndarray], constants)


def familiarity_torch(
    features: Features, logits: Tensor, calibrated: Tensor, state: Mapping[str, Tensor], blocks: list[str]
) -> Tensor:
    """Return the `conformal_p_values` of the `nonconformity_scores`, computed in torch.

    `logits` are the network's own, and `calibrated` are the calibrated logits. `state` holds the
    `familiarity_constants`, and `blocks` names the nonconformity model's blocks, in its order.
    """
    import torch

    scores = _log_entropy_torch(calibrated) + _NETWORK_ENTROPY_WEIGHT * _log_entropy_torch(logits)
    if blocks:
        summaries = [_block_summaries_torch(features[name], state, index) for index, name in enumerate(blocks)]
        whitened = (torch.cat(summaries, 1) - state["centre"]) @ state["whitening"]
        novelties = (whitened.square().sum(dim=1, keepdim=True) + _MIN_SQUARED_DISTANCE).log()
        entropy_surprisal = _surprisal_torch(scores, state["doubt_knots"])
        novelty_surprisal = _surprisal_torch(novelties, state["novelty_knots"])
        terms = torch.cat([entropy_surprisal, novelty_surprisal + float(np.log(_NOVELTY_WEIGHT))], 1)
        scores = terms.logsumexp(dim=1, keepdim=True)
    n_at_least = (state["reference"] >= scores).float().sum(dim=1)
    return (1 + n_at_least) / (1 + state["reference"].shape[0])


def _block_summaries_torch(features: Tensor, state: Mapping[str, Tensor], index: int) -> Tensor:
    """Return `_block_summaries` for the model's block number `index`, given all of that block's features."""
    import torch

    values = features.index_select(1, state[f"columns{index}"])
    standardised = ((values - state[f"mean{index}"]) / state[f"scale{index}"]).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)
    principal = (standardised @ state[f"directions{index}"]).square().sum(dim=1)
    total = standardised.square().sum(dim=1)
    return torch.stack([standardised.mean(dim=1), (principal + 1).log(), (total + 1).log()], dim=1)


def _log_entropy_torch(logits: Tensor) -> Tensor:
    """Return `_log_entropy` as a column.

    The top class's odds of 1 are kept out of the sum, because in float32 they would hide the tiny odds of the others.
    """
    gaps = (logits.amax(dim=1, keepdim=True) - logits).clamp(max=1e4)  # A masked class has the logit -inf.
    gaps = gaps * _INVERSE_TEMPERATURE
    odds = (-gaps).exp()
    is_top = (gaps == 0).float()
    n_tied_with_top = is_top.sum(dim=1, keepdim=True) - 1
    other_odds = (odds - is_top).sum(dim=1, keepdim=True) + n_tied_with_top
    # ONNX has no log1p, so small values take the first two terms of its series.
    series = other_odds - other_odds.square() / 2
    log_total = series.where(other_odds < 1e-3, (1 + other_odds).log())
    entropy = log_total + (odds * gaps).sum(dim=1, keepdim=True) / (1 + other_odds)
    return add_tiny(entropy, _MIN_ENTROPY).log()


def add_tiny(values: Tensor, tiny: float) -> Tensor:
    """Return `values + tiny` in a form that survives an export. ONNX's optimiser takes 1e-8 or less for zero."""
    return (values / tiny + 1) * tiny


def _surprisal_torch(values: Tensor, quantiles: Tensor) -> Tensor:
    """Return `_surprisal` for a column of values."""
    halvings = ((values - quantiles[:-1]) / (quantiles[1:] - quantiles[:-1])).clamp(0.0, 1.0).sum(dim=1, keepdim=True)
    overshoot = values - values.maximum(quantiles[0]).minimum(quantiles[-1])
    further_halvings = overshoot * (quantiles.shape[0] - 2) / (quantiles[-1] - quantiles[1])
    return float(np.log(2)) * (halvings + further_halvings)

"""Apply a trained probe to rows, to get their log-probabilities and their novelty.

*Novelty* is an out-of-distribution score: it is larger for a row whose features are less like the training rows'.
A probe *abstains* on a class that it was not trained on: it repeats the network's probability for that class.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skprobe.activations import Activations
from skprobe.common.arrays import row_chunks
from skprobe.probes.logits import LogitTable, network_scores
from skprobe.probes.reading import read_blocks, to_device

Parameters = dict[str, np.ndarray]  # The arrays of one trained model, by name.
Formula = Callable[[dict[str, Tensor], Tensor], Tensor]  # It computes logits from those parameters and the features.

LEAST_ENERGY = 1e-2  # This is added to a sum of squares (an energy), so that its logarithm is finite.


class Softmax:
    """The link function of exclusive classes. A probe's output is their log-probabilities."""

    def has_logit(self, seen: np.ndarray) -> np.ndarray:
        """Return which classes a probe's formula gives a logit for: those that occurred in its training."""
        return seen

    def output(self, logits: Tensor) -> Tensor:
        """Return the output of a probe that has seen every class."""
        return logits.log_softmax(dim=-1)

    def abstaining(self, logits: Tensor, indices: Tensor, network: Tensor, seen: Tensor) -> Tensor:
        """Return the output of a probe that has `seen` only some classes."""
        return abstain_on_unseen(logits, indices, network, seen)


class Sigmoid:
    """The link function of independent labels. A probe's output is their log-odds."""

    def has_logit(self, seen: np.ndarray) -> np.ndarray:
        """Return which labels a probe's formula gives a logit for: all of them."""
        return np.ones_like(seen)

    def output(self, logits: Tensor) -> Tensor:
        """Return the output of a probe that has seen every label."""
        return logits

    def abstaining(self, logits: Tensor, indices: Tensor, network: Tensor, seen: Tensor) -> Tensor:
        """Return the output of a probe that has `seen` only some labels."""
        return torch.where(seen, logits, network)


Link = Softmax | Sigmoid


@dataclass(frozen=True)
class TrainedProbe:
    """One probe, with either a single model that was trained on all rows, or one model for each fold."""

    name: str
    blocks: list[str]
    formula: Formula
    models: list[Parameters]
    seen: np.ndarray  # (n_models, n_classes): whether the model was trained on the class.
    has_logit: np.ndarray  # (n_classes,): whether the formula gives a logit for the class.
    values_per_row: int  # The formula's working memory for each row, which limits the rows in a chunk.
    link: Link


@dataclass(frozen=True)
class ProbeOutput:
    """One probe's log-probabilities for some rows, and the novelty of each row if the probe measures it."""

    table: LogitTable
    novelty: np.ndarray | None
    is_joint: bool = False  # Whether the novelty is measured on all blocks together.


def apply_probe(
    probe: TrainedProbe, X: Activations, folds: np.ndarray | None, device: torch.device, retries: int
) -> ProbeOutput:
    """Return the probe's output for every row of X. With `folds`, each row goes to the model that held it out.

    The chunks of rows are halved `retries` times, to fit the device's memory.
    """
    n_classes = len(probe.has_logit)
    is_float64 = any(X.stored(block, slice(1)).dtype == np.float64 for block in probe.blocks)
    dtype = torch.float64 if is_float64 else torch.float32
    table = LogitTable(len(X), n_classes, np.float64 if is_float64 else np.float32, n_tables=len(X.block_names))
    models = [_as_tensors(model, device, dtype) for model in probe.models]
    novelty = np.empty(len(X)) if "novelty" in models[0] else None

    width = sum(X.schema.block_sizes[block] for block in probe.blocks)
    for rows in row_chunks(len(X), max(width, n_classes, probe.values_per_row), 2**21 >> retries):
        features = read_blocks(X, probe.blocks, rows, device).to(dtype)
        if novelty is not None:
            # The models of all folds have the same mean, scale and novelty directions.
            novelty[rows] = _novelty(models[0], features).cpu().numpy()
        network = None
        if not probe.seen.all():
            network = to_device(network_logits(X, rows, n_classes), device).to(dtype)

        log_p = np.empty((len(features), n_classes), table.dtype)
        for fold, parameters in enumerate(models):
            in_fold = slice(None) if folds is None else np.flatnonzero(folds[rows] == fold)
            index = in_fold if isinstance(in_fold, slice) else to_device(in_fold, device)
            logits = probe.formula(parameters, features[index])
            if network is None:
                fold_log_p = probe.link.output(logits)
            else:
                indices = to_device(logit_indices(probe.has_logit), device)
                seen = to_device(probe.seen[fold], device)
                fold_log_p = probe.link.abstaining(logits, indices, network[index], seen)
            log_p[in_fold] = fold_log_p.cpu().numpy()
        if not np.isfinite(log_p).all():
            raise ValueError(
                f"The probe {probe.name!r} gave logits that are not finite. Look for extremely large values among "
                "its features, and rescale them or leave their rows out."
            )
        table.write(rows, log_p)
    return ProbeOutput(table, novelty)


def log_novelty(projections: Tensor) -> Tensor:
    """Return each row's novelty, which is the log of the squared length of its whitened projections."""
    return (projections.square().sum(dim=-1) + LEAST_ENERGY).log()


def logit_indices(has_logit: np.ndarray) -> np.ndarray:
    """Return each class's index among a probe's logits. A class without a logit gets a neighbour's, as a placeholder.

    >>> logit_indices(np.array([True, False, True])).tolist()
    [0, 0, 1]
    """
    return np.maximum(np.cumsum(has_logit) - 1, 0)


def abstain_on_unseen(logits: Tensor, indices: Tensor, network: Tensor, seen: Tensor) -> Tensor:
    """Return log-probabilities over all classes, from the logits of a probe that has seen only some of them.

    An unseen class keeps the probability that the `network` logits give it. The seen classes divide the rest as the
    probe says. `indices` comes from `logit_indices`.
    """
    masked = torch.finfo(logits.dtype).min / 4  # This acts as minus infinity, but cannot overflow or give NaN.
    network_log_p = network.log_softmax(dim=-1)
    log_p_of_any_seen = torch.where(seen, network_log_p, masked).logsumexp(dim=-1, keepdim=True)
    log_p_given_seen = torch.where(seen, logits.index_select(-1, indices), masked).log_softmax(dim=-1)
    return torch.where(seen, log_p_given_seen + log_p_of_any_seen, network_log_p)


def network_logits(X: Activations, rows: slice, n_classes: int) -> np.ndarray:
    """Return the network's logits for some rows, or equal logits for all classes if X has none."""
    if X.schema.n_logits is None:
        return np.zeros((rows.stop - rows.start, n_classes))
    return network_scores(X, rows)


def _novelty(parameters: dict[str, Tensor], features: Tensor) -> Tensor:
    directions = parameters["novelty"] / parameters["scale"]
    return log_novelty((features - parameters["mean"]) @ directions.T)


def _as_tensors(parameters: Parameters, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the parameters on the device, with the floating-point ones in `dtype`."""
    tensors = {}
    for name, values in parameters.items():
        tensor = to_device(values, device)
        tensors[name] = tensor.to(dtype) if tensor.is_floating_point() else tensor
    return tensors

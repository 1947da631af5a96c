"""Run a trained probe over rows: its log-probabilities, its abstention on unseen classes, and each row's novelty."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skprobe.activations import Activations
from skprobe.common.arrays import row_chunks
from skprobe.probes.logits import LogitTable
from skprobe.probes.training.feed import read_blocks, to_device

Parameters = dict[str, np.ndarray]  # Of one trained model of one probe.
Formula = Callable[[dict[str, Tensor], Tensor], Tensor]  # From those parameters and features to logits.

LEAST_ENERGY = 1e-2  # Keeps the log of a row's novelty finite.


@dataclass(frozen=True)
class Probe:
    """One probe, as trained on all rows or once for each fold."""

    name: str
    blocks: list[str]
    formula: Formula
    models: list[Parameters]
    seen: np.ndarray  # (n_models, n_classes): whether the model was trained on that class.
    present: np.ndarray  # (n_classes,): the classes that the formula gives logits for.
    row_values: int  # How much the formula holds for each row.


@dataclass(frozen=True)
class Output:
    table: LogitTable
    novelty: np.ndarray | None
    is_joint: bool = False  # Whether that is the novelty of all blocks together.


def apply_probe(probe: Probe, X: Activations, folds: np.ndarray | None, device: torch.device, retries: int) -> Output:
    """Each row's log-probabilities from the model of its fold, and its novelty."""
    n_classes = len(probe.present)
    is_wide = any(X.stored(block, slice(1)).dtype == np.float64 for block in probe.blocks)
    dtype = torch.float64 if is_wide else torch.float32
    table = LogitTable(len(X), n_classes, np.float64 if is_wide else np.float32, len(X.block_names))
    models = [_as_tensors(model, device, dtype) for model in probe.models]
    novelty = np.empty(len(X)) if "novelty" in models[0] else None
    width = sum(X.schema.block_sizes[block] for block in probe.blocks)
    for rows in row_chunks(len(X), max(width, n_classes, probe.row_values), 2**21 >> retries):
        features = read_blocks(X, probe.blocks, rows, device).to(dtype)
        if novelty is not None:
            shared = models[0]  # All folds have the same mean, scale and directions.
            projections = (features - shared["mean"]) @ (shared["novelty"] / shared["scale"]).T
            novelty[rows] = log_novelty(projections).cpu().numpy()
        network = None if probe.seen.all() else to_device(network_logits(X, rows, n_classes), device).to(dtype)
        result = np.empty((len(features), n_classes), table.dtype)
        for fold, parameters in enumerate(models):
            part = slice(None) if folds is None else np.flatnonzero(folds[rows] == fold)
            index = part if isinstance(part, slice) else to_device(part, device)
            logits = probe.formula(parameters, features[index])
            if network is None:
                logits = logits.log_softmax(dim=-1)
            else:
                places = to_device(class_places(probe.present), device)
                logits = abstaining(logits, places, network[index], to_device(probe.seen[fold], device))
            result[part] = logits.cpu().numpy()
        if not np.isfinite(result).all():
            raise ValueError(f"The probe {probe.name!r} gave logits that are not finite. Look for extreme features.")
        table.write(rows, result)
    return Output(table, novelty)


def log_novelty(projections: Tensor) -> Tensor:
    return (projections.square().sum(dim=-1) + LEAST_ENERGY).log()


def class_places(present: np.ndarray) -> np.ndarray:
    """Each class's place among the `present` ones. An absent class borrows a neighbour's."""
    return np.maximum(np.cumsum(present) - 1, 0)


def abstaining(logits: Tensor, places: Tensor, network: Tensor, seen: Tensor) -> Tensor:
    """Log-probabilities in which each unseen class keeps the network's, and the seen ones share the rest."""
    nothing = torch.finfo(logits.dtype).min / 4
    network = network.log_softmax(dim=-1)
    rest = torch.where(seen, network, nothing).logsumexp(dim=-1, keepdim=True)
    among_seen = torch.where(seen, logits.index_select(-1, places), nothing).log_softmax(dim=-1)
    return torch.where(seen, among_seen + rest, network)


def _as_tensors(parameters: Parameters, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    tensors = {name: to_device(values, device) for name, values in parameters.items()}
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def network_logits(X: Activations, rows: slice, n_classes: int) -> np.ndarray:
    if X.schema.n_logits is None:
        return np.zeros((rows.stop - rows.start, n_classes))
    return X.shifted_logits(rows)

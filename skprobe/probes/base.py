"""What every kind of probe shares: cross-fitting, abstention and the memory of its training rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
import xxhash
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.common.arrays import row_chunks
from skprobe.common.devices import resolve_device
from skprobe.probes.logits import LogitTable, ProbeLogits
from skprobe.probes.training.feed import Feed, TrainingSet, read_block, to_device
from skprobe.probes.training.scheduling import for_each_block
from skprobe.rows.classes import resolve_classes
from skprobe.rows.folds import check_cv, deal_folds, find_clusters, given_folds
from skprobe.rows.identity import content_keys
from skprobe.rows.validation import check_activations, check_groups, check_labels, check_weights

Parameters = dict[str, np.ndarray]  # Of one probe on one block.
Output = tuple[LogitTable, np.ndarray | None]  # Its logits for some rows, and their novelty.


class BaseProbes(TransformerMixin, BaseEstimator, ABC, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    _kind: str  # Its short name.
    cv: Any
    classes: Any
    device: Any
    random_state: Any

    __metadata_request__fit = {"sample_weight": True, "groups": True}

    @abstractmethod
    def _check_options(self) -> None: ...

    @abstractmethod
    def _fit_block(self, feed: Feed) -> list[Parameters]:
        """Train every model of the training set on one block."""

    @staticmethod
    @abstractmethod
    def _scores(parameters: dict[str, torch.Tensor], features: torch.Tensor) -> torch.Tensor:
        """One probe's logits for the classes that occur in training."""

    @staticmethod
    def _row_values(parameters: Parameters) -> int:
        """How much `_scores` holds for each row, if that is more than the features."""
        return 0

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train a probe on each block, on all rows. `groups` matters only to `fit_transform`."""
        self._fit(X, y, sample_weight, groups, cross_fit=False)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> ProbeLogits:
        """Fit, and give each row the logits of probes that never saw it, its copies or its group."""
        return self._fit(X, y, sample_weight, groups, cross_fit=True)

    def transform(self, X: Any) -> ProbeLogits:
        """The logits of the probes that were trained on all rows."""
        check_is_fitted(self, "probes_")
        X = check_activations(self, X, reset=False, plain="block")
        keys = content_keys(X)[1]

        def job(block: str, squeeze: int) -> Output:
            return self._table(X, block, [self.probes_[block]], self.seen_[None], None, squeeze)

        outputs = for_each_block(job, list(self.probes_), resolve_device(self.device), len(X) * X.shape[1])
        return self._result(X, outputs, keys, np.isin(keys, self.training_keys_), check_groups(None, X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "probes_")

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any, cross_fit: bool) -> ProbeLogits:
        self._check_options()
        check_cv(self.cv)
        device = resolve_device(self.device)
        self.__dict__.pop("probes_", None)
        X = check_activations(self, X, reset=True, plain="block")
        y, weights, groups = (check_labels(y, len(X)), check_weights(sample_weight, len(X)), check_groups(groups, X))
        self.column_labels_, columns = resolve_classes(y, X.schema.n_classes, X.class_names, self.classes)
        if len(self.column_labels_) < 2:
            raise ValueError("y holds one class, and X has no logits to tell of others. Give two or more classes.")
        self.classes_ = np.sort(self.column_labels_)
        feature_keys, keys = content_keys(X)
        self.training_keys_ = np.unique(keys[weights > 0])
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))

        rows, totals = _merge_copies(feature_keys, columns, weights)
        present, targets = np.unique(columns[rows], return_inverse=True)
        self.seen_ = np.isin(np.arange(len(self.column_labels_)), present)
        folds, model_weights = None, totals[None]
        if cross_fit:
            clusters = find_clusters(feature_keys, groups)
            if isinstance(self.cv, Integral):
                folds = deal_folds(clusters, columns, rows, int(self.cv), seed)
            else:
                folds = given_folds(self.cv, clusters, columns, groups, weights)
            held_out = folds[rows] == np.arange(folds.max() + 1)[:, None]
            model_weights = np.vstack([totals, totals * ~held_out])
        seen = np.array([np.bincount(columns[rows], w, len(self.seen_)) > 0 for w in model_weights])
        data = TrainingSet(X, rows, targets, model_weights, seen[:, self.seen_], seed)

        def job(block: str, squeeze: int) -> tuple[Parameters, Output | None]:
            probe, *of_folds = self._fit_block(Feed(data, block, device, squeeze))
            return probe, self._table(X, block, of_folds, seen[1:], folds, squeeze) if cross_fit else None

        results = for_each_block(job, X.block_names, device, len(X) * X.shape[1])
        self.probes_ = {block: probe for block, (probe, _) in zip(X.block_names, results, strict=True)}
        outputs = [output for _, output in results if output is not None]
        digest = xxhash.xxh3_64()
        for parameters in self.probes_.values():
            for values in parameters.values():
                digest.update(values.tobytes())
        self.fit_id_ = digest.hexdigest()
        return self._result(X, outputs, keys, np.zeros(len(X), bool), groups)

    def _table(
        self,
        X: Activations,
        block: str,
        models: list[Parameters],
        seen: np.ndarray,
        folds: np.ndarray | None,
        squeeze: int,
    ) -> Output:
        """Each row's log-probabilities from the model of its fold, and its novelty."""
        device, n_classes = resolve_device(self.device), len(self.seen_)
        wide = X.stored(block, slice(1)).dtype == np.float64
        dtype = torch.float64 if wide else torch.float32
        table = LogitTable(len(X), n_classes, np.float64 if wide else np.float32, len(X.block_names))
        on_device = [as_tensors(model, device, dtype) for model in models]
        novelty = np.empty(len(X)) if "novelty" in models[0] else None
        present = to_device(np.flatnonzero(self.seen_), device)
        width = max(X.schema.block_sizes[block], n_classes, self._row_values(models[0]))
        for rows in row_chunks(len(X), width, 2**21 >> squeeze):
            features = read_block(X, block, rows, device).to(dtype)
            if novelty is not None:
                first = on_device[0]  # All folds share the mean, the scale and the directions.
                projections = (features - first["mean"]) @ (first["novelty"] / first["scale"]).T
                novelty[rows] = log_novelty(projections).cpu().numpy()
            result = np.empty((len(features), n_classes), table.dtype)
            network = None if seen.all() else to_device(_network_logits(X, rows, n_classes), device).to(dtype)
            for fold, parameters in enumerate(on_device):
                part = slice(None) if folds is None else np.flatnonzero(folds[rows] == fold)
                index = part if isinstance(part, slice) else to_device(part, device)
                scores = self._scores(parameters, features[index])
                if network is None:
                    scores = scores.log_softmax(dim=-1)
                else:
                    scores = scores.new_zeros(len(scores), n_classes).index_copy_(1, present, scores)
                    scores = abstaining(scores, network[index], to_device(seen[fold], device))
                result[part] = scores.cpu().numpy()
            table.write(rows, result)
        return table, novelty

    def _result(
        self, X: Activations, outputs: list[Output], keys: np.ndarray, trained_on: np.ndarray, groups: Any
    ) -> ProbeLogits:
        names, tables = list(self.probes_), [table for table, _ in outputs]
        novelties = [novelty for _, novelty in outputs if novelty is not None]
        novelty, trained_on = np.array(novelties) if novelties else None, trained_on & bool(tables)
        return ProbeLogits(
            X, names, names, tables, self.column_labels_, self.fit_id_, trained_on, keys, groups, novelty
        )


def as_tensors(parameters: Parameters, device: torch.device, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    tensors = {name: to_device(values, device) for name, values in parameters.items()}
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def log_novelty(projections: torch.Tensor) -> torch.Tensor:
    return (projections.square().sum(dim=-1) + 1e-2).log()


def abstaining(scores: torch.Tensor, network: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    """Log-probabilities in which each unseen class keeps the network's, and the seen ones share the rest."""
    nothing = torch.finfo(scores.dtype).min / 4
    network = network.log_softmax(dim=-1)
    rest = torch.where(seen, network, nothing).logsumexp(dim=-1, keepdim=True)
    return torch.where(seen, torch.where(seen, scores, nothing).log_softmax(dim=-1) + rest, network)


def _network_logits(X: Activations, rows: slice, n_classes: int) -> np.ndarray:
    if X.schema.n_logits is None:
        return np.zeros((rows.stop - rows.start, n_classes))
    return X.shifted_logits(rows)


def _merge_copies(keys: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One row for each distinct pair of features and label, in order of key, and the total weight of each."""
    order = np.lexsort((columns, keys))
    order = order[weights[order] > 0]
    is_first = np.r_[True, (np.diff(keys[order]) != 0) | (np.diff(columns[order]) != 0)]
    totals = np.add.reduceat(weights[order], np.flatnonzero(is_first))
    return order[is_first], totals / totals.mean()

"""The base class of all probes, which checks the input, cross-fits, and records which rows were trained on."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import torch
import xxhash
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.common.devices import probe_device
from skprobe.common.own_output import OwnOutputTransformer
from skprobe.common.state import State, StoredEstimator
from skprobe.messages import warn
from skprobe.probes.applying import Link, Parameters, ProbeOutput, Sigmoid, Softmax, TrainedProbe, apply_probe
from skprobe.probes.logits import ProbeLogits
from skprobe.probes.served import ServedProbe, ServedProbes
from skprobe.probes.training.geometry import Spectrum, standardise
from skprobe.probes.training.loader import FeatureLoader
from skprobe.probes.training.scheduling import for_each_probe
from skprobe.probes.training.training_set import MultiLabelTrainingSet, TrainingSet
from skprobe.rows.both_sets import Train, check_overlap, check_train, join, warn_of_mismatched_labels
from skprobe.rows.folds import CrossValidation, check_cv
from skprobe.rows.identity import content_keys
from skprobe.rows.label_matrix import as_multilabel, check_label_matrix, has_many_labels, without_unlabelled
from skprobe.rows.near_copies import sketch_of, with_near_copies
from skprobe.rows.notes import needs_diagnostics, warn_of
from skprobe.rows.validation import check_activations, check_groups, check_labels, check_weights, leave_out_unknown

Seed = int | np.random.RandomState | None


def _add_inputs(state: State) -> None:
    """Migrate from version 1, in which each probe read the one block that it was named after."""
    if "probes_" in state:
        state["inputs_"] = {name: [name] for name in state["probes_"]}


def _add_class_frequencies_and_sketch(state: State) -> None:
    """Migrate from version 2, which kept neither the class frequencies nor a sketch of the training rows."""
    if "probes_" in state:
        state.update(class_shares_=None, training_sketch_=None)


class BaseProbes(OwnOutputTransformer, StoredEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """The base class of every kind of probe.

    A new kind defines `fit_probe` and `probe_logits`; see docs/guides/extending.md.

    Parameters
    ----------
    cv : int, splitter or list of splits
        The folds of `fit_transform`. A row stays in one fold with its copies, its near copies and its group.
    classes : sequence, optional
        The label of each logit column, in the network's order.
    device : "auto" or a torch device
    random_state : int, RandomState or None

    Attributes
    ----------
    kind : str
        A short name, which tells probes apart in a list of several kinds.
    probes_ : dict of probe name to dict of arrays
        The parameters of each probe, as trained on all rows.
    inputs_ : dict of probe name to list of str
        The blocks that each probe reads.
    seen_ : bool array of shape (n_classes,)
        Whether each class occurred in training. For the other classes, probes repeat the network's probability. One of
        many labels counts as seen if it was present in some rows and absent from others.
    """

    kind: ClassVar[str] = "custom"
    _takes_many_labels: ClassVar[bool] = False  # Whether this kind can be trained on a `MultiLabelTrainingSet`.
    stored: ClassVar[tuple[str, ...]] = (
        "probes_",
        "inputs_",
        "seen_",
        "class_shares_",
        "training_keys_",
        "training_sketch_",
        "fit_id_",
    )
    migrations = (_add_inputs, _add_class_frequencies_and_sketch)
    __metadata_request__fit = {"sample_weight": True, "groups": True, "train": True}

    # These defaults serve a subclass whose constructor does not take the options.
    cv: CrossValidation = 5
    classes: ArrayLike | None = None
    device: str | torch.device = "auto"
    random_state: Seed = 0

    def __init__(
        self,
        *,
        cv: CrossValidation = 5,
        classes: ArrayLike | None = None,
        device: str | torch.device = "auto",
        random_state: Seed = 0,
    ) -> None:
        self.cv = cv
        self.classes = classes
        self.device = device
        self.random_state = random_state

    def choose_inputs(self, block_names: list[str]) -> dict[str, list[str]]:
        """Return each probe's name, with the blocks whose concatenated features it reads.

        By default there is one probe for each block.
        """
        return {name: [name] for name in block_names}

    def fit_probe(
        self, features: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor, n_classes: int
    ) -> dict[str, torch.Tensor]:
        """Train one probe, and return its parameters by name.

        `features` has the shape (n_rows, n_features). `targets` and `weights` have the shape (n_rows,), and hold
        class numbers below `n_classes` and weights above zero. A fold may lack a class, whose logit is then ignored.
        """
        raise NotImplementedError(f"{type(self).__name__} must define fit_probe.")

    def probe_logits(self, parameters: dict[str, torch.Tensor], features: torch.Tensor) -> torch.Tensor:
        """Return one probe's logits, of shape (n_rows, n_classes). Prediction, serving and export all call this."""
        raise NotImplementedError(f"{type(self).__name__} must define probe_logits.")

    def fit(
        self,
        X: Activations | ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        train: Train | None = None,
    ) -> Self:
        """Train the probes on all rows. `groups` matters only to `fit_transform`.

        Parameters
        ----------
        X : Activations, or one block's features of shape (n_rows, n_features)
        y : array of shape (n_rows,)
            The labels, as indices of logit columns or as class names. For many labels a row, y is as for
            `MultiLabelCalibrator`.
        sample_weight : array of shape (n_rows,), optional
            A whole number acts as that many copies of the row.
        groups : array of shape (n_rows,), optional
            Rows that belong together, such as one patient's. The default is the groups that extraction recorded.
        train : (X, y), or the path of a cache, optional
            More rows to learn from, as for `ProbeScalingCalibrator.fit`. `fit_transform` gives no logits for them.
        """
        self._fit(self._training_set(X, y, sample_weight, groups, train, cross_fit=False))
        return self

    def fit_transform(
        self,
        X: Activations | ArrayLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        train: Train | None = None,
    ) -> ProbeLogits:
        """Train the probes, and return out-of-fold logits.

        Each row's logits come from models that were not trained on that row, its copies, its near copies or its
        group. The arguments are those of `fit`.
        """
        data = self._training_set(X, y, sample_weight, groups, train, cross_fit=True)
        outputs = self._fit(data)
        n_rows = len(data.holdout)
        row_groups = None if data.groups is None else data.groups[:n_rows]
        result = self._as_probe_logits(data.holdout, outputs, data.keys[:n_rows], np.zeros(n_rows, bool), row_groups)
        return replace(result, n_train=len(data.X) - n_rows)

    def transform(self, X: Activations | ArrayLike) -> ProbeLogits:
        """Return the logits of the probes that were trained on all rows.

        The result is an X for `ProbeScalingCalibrator`, with logits of shape (n_rows, n_classes) for each probe.
        """
        check_is_fitted(self)
        X = check_activations(self, X, reset=False, plain="block")
        if self.schema_.task == "multilabel":
            X = as_multilabel(X)
        elif X.schema.task == "multilabel":
            raise ValueError(
                "The task of X is 'multilabel', but the probes were trained on one class a row. Train them on rows of "
                "the same task."
            )
        outputs = self._outputs(X)
        _, keys = content_keys(X)
        trained_on = np.isin(keys, self.training_keys_)
        result = self._as_probe_logits(X, outputs, keys, trained_on, check_groups(None, X))
        sketches = [] if self.training_sketch_ is None else [self.training_sketch_]
        return replace(result, sketches=sketches)

    def served(self, used: np.ndarray, with_novelty: bool) -> list[torch.nn.Module]:
        """Return torch modules that compute the probes at the indices `used`, for skprobe's calibrators to serve."""
        names = self._names_at(used)
        # A clone has only the options, so a served model does not hold the parameters twice.
        probes = [ServedProbe(self.probes_[name], clone(self).probe_logits, with_novelty) for name in names]
        inputs = [self.inputs_[name] for name in names]
        return [ServedProbes(probes, inputs, self._has_logit, with_novelty)]

    def remembered_rows(self) -> int:
        """Return how many training rows are stored in the parameters, each as a projection with its label."""
        return 0

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "probes_")

    @property
    def _link(self) -> Link:
        """The link function of the rows that the probes were trained on."""
        return Sigmoid() if self.schema_.task == "multilabel" else Softmax()

    @property
    def _has_logit(self) -> np.ndarray:
        """Whether `probe_logits` gives a logit for each class."""
        return self._link.has_logit(self.seen_)

    def _check_options(self) -> None:
        """Refuse invalid values of the options that a subclass adds."""

    def _values_per_row(self, parameters: Parameters) -> int:
        """Return how many values `probe_logits` holds for each row, or zero if that is no more than the features."""
        return 0

    def _names_at(self, indices: np.ndarray) -> list[str]:
        names = list(self.inputs_)
        return [names[index] for index in indices]

    def _training_set(
        self,
        X: Activations | ArrayLike,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None,
        train: Train | None,
        cross_fit: bool,
    ) -> TrainingSet:
        """Check the input, set the attributes that describe its classes and rows, and return the training set."""
        self._check_options()
        check_cv(self.cv)
        self.__dict__.pop("probes_", None)  # If this fit fails, the estimator must not pass for a fitted one.
        X = check_activations(self, X, reset=True, plain="block")
        kind = TrainingSet
        if has_many_labels(X, y):
            kind = MultiLabelTrainingSet
            X = as_multilabel(X)
            self.schema_ = X.schema
        holdout = X
        if train is not None:
            train = check_train(self, train)
            if cross_fit and needs_diagnostics():
                check_overlap(X, check_weights(sample_weight, len(X)), train.X)
            X, y, sample_weight, groups = join(X, y, sample_weight, groups, train, self.classes)
        if kind is MultiLabelTrainingSet:
            targets, weights = self._read_many_labels(X, y, sample_weight)
        else:
            targets, weights = self._read_classes(X, y, sample_weight)
            # Cross-fitted rows are a calibrator's hold-out set, whose labels it checks itself.
            unchecked = slice(len(holdout) if cross_fit else 0, None)
            warn_of_mismatched_labels(X[unchecked], targets[unchecked], weights[unchecked], self.column_labels_)
        row_groups = check_groups(groups, X)
        self.inputs_ = {name: list(blocks) for name, blocks in self.choose_inputs(X.block_names).items()}

        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        if cross_fit and needs_diagnostics():
            row_groups, note = with_near_copies(X, weights * (np.arange(len(X)) < len(holdout)), row_groups)
            warn_of(note)
        if cross_fit and row_groups is not None:
            _warn_if_one_group(row_groups[weights > 0])
        cv = self.cv if cross_fit else None
        data = kind.from_rows(X, targets, weights, row_groups, cv, seed, holdout)
        self.training_keys_ = np.unique(data.keys[weights > 0])
        self.training_sketch_ = sketch_of(X, data.rows, len(self.training_keys_))
        return data

    def _read_classes(
        self, X: Activations, y: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Set the attributes that describe the classes, and return each row's logit column and its weight."""
        labels = check_labels(y, len(X))
        weights = check_weights(sample_weight, len(X))
        labels, weights = leave_out_unknown(labels, weights, X.schema)
        self.column_labels_, targets = X.schema.resolve_classes(labels, self.classes)
        if len(self.column_labels_) < 2:
            raise ValueError(
                "The labels hold only one class, and the data has no logits that show other classes. Give rows of "
                "two or more classes."
            )
        self.classes_ = np.sort(self.column_labels_)
        self.class_shares_ = np.bincount(targets, weights, len(self.classes_)) / weights.sum()
        self.seen_ = self.class_shares_ > 0
        return targets, weights

    def _read_many_labels(
        self, X: Activations, y: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Set the attributes that describe the labels, and return their matrix and each row's weight."""
        if not self._takes_many_labels:
            raise ValueError(
                f"{type(self).__name__} learns one class a row, but the task of these rows is 'multilabel'. Use "
                "LinearProbes, MemoryProbes or MLPProbes."
            )
        self.column_labels_, labels = check_label_matrix(y, X, self.classes)
        weights = without_unlabelled(labels, check_weights(sample_weight, len(X)))
        self.classes_ = self.column_labels_
        self.class_shares_ = None
        trained = labels[weights > 0]
        self.seen_ = (trained == 1).any(axis=0) & (trained == 0).any(axis=0)
        return labels, weights

    def _fit(self, data: TrainingSet) -> list[ProbeOutput]:
        """Train the probes and record the identity of this fit. Return what `_train` returns."""
        outputs = self._train(data)
        self.fit_id_ = _hash_parameters(self.probes_)
        return outputs

    def _train(self, data: TrainingSet) -> list[ProbeOutput]:
        """Set `probes_`. Return each probe's out-of-fold output, or an empty list if there are no folds."""
        device = probe_device(self.device)
        n_folds = len(data.seen) - 1
        seen_by_fold = np.zeros((n_folds, len(self.seen_)), bool)
        seen_by_fold[:, self._has_logit] = data.seen[1:]

        def train(name: str, retries: int) -> tuple[Parameters, ProbeOutput | None]:
            full_model, *fold_models = self._fit_models(FeatureLoader(data, self.inputs_[name], device, retries))
            if not fold_models:
                return full_model, None
            probe = self._trained_probe(name, fold_models, seen_by_fold)
            return full_model, apply_probe(probe, data.holdout, data.folds, device, retries)

        results = for_each_probe(train, list(self.inputs_), device, len(data.X) * data.X.shape[1])
        self.probes_ = {name: model for name, (model, _) in zip(self.inputs_, results, strict=True)}
        return [output for _, output in results if output is not None]

    def _fit_models(self, loader: FeatureLoader) -> list[Parameters]:
        """Return one probe's parameters for each model of the training set: first on all rows, then for each fold.

        This calls `fit_probe` once for each model. skprobe's own kinds override it, to train all models at once on
        streamed rows.
        """
        data = loader.data
        standardiser, sample = standardise(loader, torch.float32, keep=False)
        shared = standardiser.to_numpy()
        shared["novelty"] = Spectrum.from_sample(sample, data.seed).novelty_directions()
        models = []
        for weights in data.weights:
            if not weights.any():
                # A model without rows abstains on every class, so any parameters will do.
                weights = data.weights[0]
            positions = np.flatnonzero(weights)
            targets = loader.on_device(data.targets[positions])
            row_weights = loader.on_device(weights[positions]).float()
            with torch.enable_grad():
                tensors = self.fit_probe(loader.read(positions).float(), targets, row_weights, int(self.seen_.sum()))
            reserved = sorted(shared.keys() & tensors.keys())
            if reserved:
                raise ValueError(
                    f"skprobe keeps a parameter {reserved[0]!r} for each probe, so fit_probe must not return one of "
                    "that name. Give yours another name."
                )
            own = {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
            models.append(shared | own)
        return models

    def _outputs(self, X: Activations) -> list[ProbeOutput]:
        """Return each probe's output for X, from its model that was trained on all rows."""
        device = probe_device(self.device)

        def apply(name: str, retries: int) -> ProbeOutput:
            probe = self._trained_probe(name, [self.probes_[name]], self.seen_[None])
            return apply_probe(probe, X, None, device, retries)

        return for_each_probe(apply, list(self.probes_), device, len(X) * X.shape[1])

    def _trained_probe(self, name: str, models: list[Parameters], seen: np.ndarray) -> TrainedProbe:
        return TrainedProbe(
            name=name,
            blocks=self.inputs_[name],
            formula=self.probe_logits,
            models=models,
            seen=seen,
            has_logit=self._has_logit,
            values_per_row=self._values_per_row(models[0]),
            link=self._link,
        )

    def _as_probe_logits(
        self,
        X: Activations,
        outputs: list[ProbeOutput],
        keys: np.ndarray,
        trained_on: np.ndarray,
        groups: np.ndarray | None,
    ) -> ProbeLogits:
        """Gather the probes' outputs, with what a calibrator needs to know about the rows and this fit."""
        if not outputs:
            trained_on = np.zeros_like(trained_on)  # With no probes, nothing has learnt from any row.
        novelties = [output.novelty for output in outputs if output.novelty is not None]
        return ProbeLogits(
            source=X,
            names=list(self.inputs_),
            blocks=[max(blocks, key=X.block_names.index) for blocks in self.inputs_.values()],
            tables=[output.table for output in outputs],
            column_labels=self.column_labels_,
            fit_id=self.fit_id_,
            trained_on=trained_on,
            keys=keys,
            groups=groups,
            novelty=np.array(novelties) if novelties else None,
            is_joint=[output.is_joint for output in outputs],
            class_shares=[self.class_shares_] * len(outputs),
        )


def _warn_if_one_group(groups: np.ndarray) -> None:
    if len(groups) > 1 and (groups == groups[0]).all():
        warn(
            "All rows of this fit are in one group, so no row can be held out, and the probes will get no weight. "
            "Give finer groups, or train the probes on other rows."
        )


def _hash_parameters(probes: dict[str, Parameters]) -> str:
    digest = xxhash.xxh3_64()
    for parameters in probes.values():
        for values in parameters.values():
            digest.update(values.tobytes())
    return digest.hexdigest()

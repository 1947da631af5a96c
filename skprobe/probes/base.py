"""What every kind of probe shares: cross-fitting, and the memory of its training rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
import xxhash
from sklearn.base import clone
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.common.devices import probe_device
from skprobe.common.own_output import OwnOutputTransformer
from skprobe.common.state import State, StoredEstimator
from skprobe.messages import warn
from skprobe.probes.applying import Output, Parameters, Probe, apply_probe
from skprobe.probes.logits import ProbeLogits
from skprobe.probes.served import ServedProbe, ServedProbes
from skprobe.probes.training.feed import Feed
from skprobe.probes.training.geometry import Spectrum, standardise
from skprobe.probes.training.scheduling import for_each_probe
from skprobe.probes.training.training_set import TrainingSet
from skprobe.rows.classes import resolve_classes
from skprobe.rows.folds import check_cv
from skprobe.rows.identity import content_keys
from skprobe.rows.near_copies import with_near_copies
from skprobe.rows.notes import needs_review, warn_of
from skprobe.rows.sketches import sketch_of
from skprobe.rows.validation import check_activations, check_groups, check_labels, check_weights


def _name_the_inputs(state: State) -> None:
    """In version 1, each probe read the block that it was named after."""
    if "probes_" in state:
        state["inputs_"] = {name: [name] for name in state["probes_"]}


def _add_shares_and_sketch(state: State) -> None:
    """Version 2 kept neither its class frequencies nor a sketch of its rows."""
    if "probes_" in state:
        state.update(class_shares_=None, training_sketch_=None)


class BaseProbes(OwnOutputTransformer, StoredEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """The base of every kind of probe; see docs/guides/extending.md.

    A new kind defines `fit_probe` and `probe_logits`.

    Parameters
    ----------
    cv : int, splitter or list of splits
        The folds of `fit_transform`. Copies of a row, near ones too, and groups stay in one fold.
    classes : sequence, optional
        The label of each logit column, in the network's order.
    device : "auto" or a torch device
    random_state : int, RandomState or None

    Attributes
    ----------
    kind : str
        A short name, which tells probes apart in a list of several kinds.
    probes_ : dict of probe name to dict of arrays
    inputs_ : dict of probe name to the blocks that it reads
    seen_ : bool array of shape (n_classes,)
        The columns that occurred in training. On the others, probes repeat the network.
    """

    kind: ClassVar[str] = "custom"
    stored: ClassVar[tuple[str, ...]] = (
        "probes_",
        "inputs_",
        "seen_",
        "class_shares_",
        "training_keys_",
        "training_sketch_",
        "fit_id_",
    )
    migrations = (_name_the_inputs, _add_shares_and_sketch)
    __metadata_request__fit = {"sample_weight": True, "groups": True}

    # For a subclass whose constructor does not take them.
    cv: Any = 5
    classes: Any = None
    device: Any = "auto"
    random_state: Any = 0

    def __init__(self, *, cv: Any = 5, classes: Any = None, device: Any = "auto", random_state: Any = 0) -> None:
        self.cv = cv
        self.classes = classes
        self.device = device
        self.random_state = random_state

    def choose_inputs(self, block_names: list[str]) -> dict[str, list[str]]:
        """Each probe's name, and the blocks whose features it is given side by side. By default, one a block."""
        return {name: [name] for name in block_names}

    def fit_probe(
        self, features: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor, n_classes: int
    ) -> dict[str, torch.Tensor]:
        """Train one probe, and give its parameters by name.

        `features` has the shape (n_rows, n_features). `targets` and `weights` have the shape (n_rows,), and hold
        class numbers below `n_classes` and weights above zero. A fold may lack a class, whose logit is then ignored.
        """
        raise NotImplementedError(f"{type(self).__name__} must define fit_probe.")

    def probe_logits(self, parameters: dict[str, torch.Tensor], features: torch.Tensor) -> torch.Tensor:
        """One probe's logits, of shape (n_rows, n_classes). Prediction, serving and export all run this."""
        raise NotImplementedError(f"{type(self).__name__} must define probe_logits.")

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train the probes on all rows. `groups` matters only to `fit_transform`.

        Parameters
        ----------
        X : Activations, or one block's features of shape (n_rows, n_features)
        y : array of shape (n_rows,)
            Numbers of logit columns, or class names.
        sample_weight : array of shape (n_rows,), optional
            A whole number acts as that many copies of the row.
        groups : array of shape (n_rows,), optional
            Rows that belong together, such as one patient's. By default those that extraction recorded.
        """
        self._fit(self._training_set(X, y, sample_weight, groups, cross_fit=False))
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> ProbeLogits:
        """Fit, and give each row the logits of probes that never saw it, its group, or a copy however near."""
        data = self._training_set(X, y, sample_weight, groups, cross_fit=True)
        outputs = self._fit(data)
        return self._result(data.X, outputs, data.keys, np.zeros(len(data.X), bool), data.groups)

    def transform(self, X: Any) -> ProbeLogits:
        """The logits of the probes that were trained on all rows.

        The result is an X for `ProbeScalingCalibrator`, with logits of shape (n_rows, n_classes) for each probe.
        """
        check_is_fitted(self)
        X = check_activations(self, X, reset=False, plain="block")
        outputs = self._outputs(X)
        keys = content_keys(X)[1]
        result = self._result(X, outputs, keys, np.isin(keys, self.training_keys_), check_groups(None, X))
        return replace(result, sketches=[] if self.training_sketch_ is None else [self.training_sketch_])

    def served(self, used: np.ndarray, with_novelty: bool) -> list[torch.nn.Module]:
        """The probes at the places `used`, as the readers of a `Head`. This is for skprobe's own calibrators."""
        names = [list(self.inputs_)[place] for place in used]
        # The clone has only the options, so that a served model does not hold the parameters twice.
        probes = [ServedProbe(self.probes_[name], clone(self).probe_logits, with_novelty) for name in names]
        return [ServedProbes(probes, [self.inputs_[name] for name in names], self.seen_, with_novelty)]

    def remembered_rows(self) -> int:
        """How many training rows the parameters hold a projection of, with their labels."""
        return 0

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "probes_")

    def _check_options(self) -> None:
        """A kind with options of its own checks them here."""

    def _row_values(self, parameters: Parameters) -> int:
        """How much `probe_logits` holds for each row, if that is more than the features."""
        return 0

    def _fit_models(self, feed: Feed) -> list[Parameters]:
        """Train one probe for each model of the training set. skprobe's own kinds do so side by side, streaming."""
        standardiser, sample = standardise(feed, torch.float32, keep=False)
        shared = standardiser.to_numpy() | {"novelty": Spectrum.of(sample, feed.data.seed).novelty_directions()}
        models = []
        for weights in feed.data.weights:
            weights = weights if weights.any() else feed.data.weights[0]  # With no rows it abstains, whatever it is.
            rows = np.flatnonzero(weights)
            targets = feed.on_device(feed.data.targets[rows])
            with torch.enable_grad():
                tensors = self.fit_probe(
                    feed.take(rows).float(), targets, feed.on_device(weights[rows]).float(), int(self.seen_.sum())
                )
            if taken := sorted(shared.keys() & tensors.keys()):
                raise ValueError(f"skprobe keeps a parameter {taken[0]!r} for each probe. Give yours another name.")
            models.append(shared | {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()})
        return models

    def _training_set(self, X: Any, y: Any, sample_weight: Any, groups: Any, cross_fit: bool) -> TrainingSet:
        """Check the input, and record what it says of the classes and rows."""
        self._check_options()
        check_cv(self.cv)
        self.__dict__.pop("probes_", None)
        X = check_activations(self, X, reset=True, plain="block")
        y = check_labels(y, len(X))
        weights = check_weights(sample_weight, len(X))
        groups = check_groups(groups, X)
        self.column_labels_, targets = resolve_classes(y, X.schema.n_classes, X.class_names, self.classes)
        if len(self.column_labels_) < 2:
            raise ValueError("y holds one class, and X has no logits to tell of others. Give two or more classes.")
        self.classes_ = np.sort(self.column_labels_)
        self.class_shares_ = np.bincount(targets, weights, len(self.classes_)) / weights.sum()
        self.seen_ = self.class_shares_ > 0
        self.inputs_ = {name: list(blocks) for name, blocks in self.choose_inputs(X.block_names).items()}
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        if cross_fit and needs_review():
            groups, note = with_near_copies(X, weights, groups)
            warn_of(note)
        if cross_fit and groups is not None:
            _warn_of_one_group(groups[weights > 0])
        data = TrainingSet.of(X, targets, weights, groups, self.cv if cross_fit else None, seed)
        self.training_keys_ = np.unique(data.keys[weights > 0])
        self.training_sketch_ = sketch_of(X, data.rows, len(self.training_keys_))
        return data

    def _fit(self, data: TrainingSet) -> list[Output]:
        outputs = self._train(data)
        self.fit_id_ = _digest(self.probes_)
        return outputs

    def _outputs(self, X: Activations) -> list[Output]:
        """Of each probe, as it was trained on all rows."""
        device = probe_device(self.device)

        def job(name: str, retries: int) -> Output:
            return apply_probe(self._probe(name, [self.probes_[name]], self.seen_[None]), X, None, device, retries)

        return for_each_probe(job, list(self.probes_), device, len(X) * X.shape[1])

    def _train(self, data: TrainingSet) -> list[Output]:
        """Set `probes_`, and give each probe's out-of-fold output if there are folds."""
        device = probe_device(self.device)
        seen_by_fold = np.zeros((len(data.seen) - 1, len(self.seen_)), bool)
        seen_by_fold[:, self.seen_] = data.seen[1:]

        def job(name: str, retries: int) -> tuple[Parameters, Output | None]:
            on_all_rows, *on_folds = self._fit_models(Feed(data, self.inputs_[name], device, retries))
            if not on_folds:
                return on_all_rows, None
            probe = self._probe(name, on_folds, seen_by_fold)
            return on_all_rows, apply_probe(probe, data.X, data.folds, device, retries)

        results = for_each_probe(job, list(self.inputs_), device, len(data.X) * data.X.shape[1])
        self.probes_ = {name: parameters for name, (parameters, _) in zip(self.inputs_, results, strict=True)}
        return [output for _, output in results if output is not None]

    def _probe(self, name: str, models: list[Parameters], seen: np.ndarray) -> Probe:
        return Probe(name, self.inputs_[name], self.probe_logits, models, seen, self.seen_, self._row_values(models[0]))

    def _result(
        self, X: Activations, outputs: list[Output], keys: np.ndarray, trained_on: np.ndarray, groups: Any
    ) -> ProbeLogits:
        novelties = [output.novelty for output in outputs if output.novelty is not None]
        return ProbeLogits(
            source=X,
            names=list(self.inputs_),
            blocks=[max(blocks, key=X.block_names.index) for blocks in self.inputs_.values()],
            tables=[output.table for output in outputs],
            column_labels=self.column_labels_,
            fit_id=self.fit_id_,
            trained_on=trained_on & bool(outputs),
            keys=keys,
            groups=groups,
            novelty=np.array(novelties) if novelties else None,
            is_joint=[output.is_joint for output in outputs],
            class_shares=[self.class_shares_] * len(outputs),
        )


def _warn_of_one_group(groups: np.ndarray) -> None:
    if len(groups) > 1 and (groups == groups[0]).all():
        warn(
            "All rows of this fit are in one group, so none can be held out, and the probes will get no weight. Give "
            "finer groups, or train the probes on other rows."
        )


def _digest(probes: dict[str, Parameters]) -> str:
    digest = xxhash.xxh3_64()
    for parameters in probes.values():
        for values in parameters.values():
            digest.update(values.tobytes())
    return digest.hexdigest()

"""Get R(x) for the hold-out rows, always from probes that were not trained on those rows.

`fit_probes` cross-fits unfitted probes and applies frozen ones. `HoldOut` then keeps the rows that beta may be fitted
on, and refuses a leak from the probes' training set.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from skprobe.activations import Activations
from skprobe.calibrators.pipelines import Probes, listed, unfrozen
from skprobe.common.reuse import reusable, reusing
from skprobe.common.statistics import effective_sample_size
from skprobe.messages import advice, warn
from skprobe.probes.logits import ProbeLogits, concatenated
from skprobe.rows.both_sets import Train, TrainingRows, check_overlap, check_train
from skprobe.rows.folds import find_clusters
from skprobe.rows.identity import keys_of_inputs
from skprobe.rows.near_copies import Overlap, Sketch, overlap_note, shared_rows, tolerated_overlap, with_near_copies
from skprobe.rows.notes import needs_diagnostics, skipping_diagnostics, warn_of
from skprobe.rows.validation import check_groups, leave_out_unknown, source_of

_FROZEN_WITH_TRAIN = "The probes are frozen, so they cannot learn from train=. Pass unfitted probes, or omit train=."
# A calibrator passes these options on to its probes, unless they have these default values.
_SHARED_DEFAULTS = {"cv": 5, "classes": None, "device": "auto", "random_state": 0}

_Arguments = dict[str, np.ndarray | TrainingRows | None]  # The keywords of a probe estimator's `fit_transform`.


@reusing()
def fit_probes(
    calibrator: BaseEstimator,
    X: Activations | ProbeLogits,
    y: np.ndarray,
    weights: np.ndarray,
    groups: ArrayLike | None,
    train: Train | None = None,
) -> tuple[Probes, ProbeLogits]:
    """Return the fitted probes of a `ProbingCalibrator`, and their logits for X.

    The probes are None if X is the output of probes already, or has no blocks. In the result's `groups`, rows that
    are nearly identical share a group, so that they stay in one fold. The probes also learn from `train`.
    """
    # The probes leave out the rows of no class themselves, so they get y and the weights as they were given.
    known_labels, known_weights = y, weights
    if y.ndim == 1:
        known_labels, known_weights = leave_out_unknown(y, weights, source_of(X).schema)
    if isinstance(X, ProbeLogits):
        if calibrator.probes is not None:
            raise ValueError("X is already the output of probes. Leave probes=None, or pass the Activations.")
        if train is not None and not X.n_train:
            raise ValueError(
                "X is the output of probes that are frozen, or were fitted without train=. Pass train= to unfitted "
                "probes, as in pipeline.fit(X, y, linearprobes__train=...), or omit it."
            )
        known_groups = X.groups
        if groups is not None or known_groups is None:
            known_groups = check_groups(groups, X.source)
        return None, replace(X, groups=_join_near_copies(X.source, known_weights, known_groups))

    check_probes(calibrator.probes)
    joined_groups = _join_near_copies(X, known_weights, check_groups(groups, X))
    has_frozen_probes = any(isinstance(kind, FrozenEstimator) for kind in listed(calibrator.probes))
    training_rows = None
    if train is not None:
        if has_frozen_probes:
            raise ValueError(_FROZEN_WITH_TRAIN)
        training_rows = check_train(calibrator, train)
        if needs_diagnostics():  # A comparison checks the whole sets once, and not each fold.
            check_overlap(X, known_weights, training_rows.X)
    if not X.block_names and not has_frozen_probes:
        labels, _ = X.schema.resolve_classes(known_labels, calibrator.classes)
        return None, replace(logits_alone(X, labels), groups=joined_groups)

    fitted = []
    parts = []
    for kind in ready_probes(calibrator):
        # A Pipeline accepts only the arguments that it routes, so the probes in it search for near copies themselves.
        is_pipeline = isinstance(kind, Pipeline)
        arguments: _Arguments = {}
        if (weights != 1).any():
            arguments["sample_weight"] = weights
        if groups is not None or training_rows is not None or not is_pipeline:
            arguments["groups"] = joined_groups
        if training_rows is not None:
            arguments["train"] = training_rows.with_group_numbers(X.groups if groups is None else groups, joined_groups)
        with skipping_diagnostics(not is_pipeline):
            probes, logits = _fit_one_kind(kind, X, y, arguments)
        fitted.append(probes)
        parts.append(logits)
    R = replace(_concatenated(parts, fitted), groups=joined_groups)
    return _unlisted(fitted), R


@reusable
def _fit_one_kind(
    kind: BaseEstimator, X: Activations, y: np.ndarray, arguments: _Arguments
) -> tuple[BaseEstimator, ProbeLogits]:
    """Return the fitted probes and their logits for X, which are out of fold unless the probes are frozen."""
    if isinstance(kind, FrozenEstimator):
        return unfrozen(kind), kind.transform(X)
    train = arguments.get("train")
    if isinstance(kind, Pipeline) and isinstance(train, TrainingRows):
        # A Pipeline would not pass the training rows through its steps.
        *transformers, probes = [step for _, step in kind.steps if hasattr(step, "fit")]
        for transformer in transformers:
            X = transformer.fit(X, y).transform(X)
            train = train._replace(X=transformer.transform(train.X))
        with skipping_diagnostics():
            _, logits = _fit_one_kind(probes, X, y, arguments | {"train": train})
        return kind, logits
    return kind, kind.fit_transform(X, y, **arguments)


def _join_near_copies(X: Activations, weights: np.ndarray, groups: np.ndarray | None) -> np.ndarray | None:
    """Return groups in which near copies are together, and warn if there are any."""
    if needs_diagnostics():  # If not, the caller has done both already.
        groups, note = with_near_copies(X, weights, groups)
        warn_of(note)
    return groups


@dataclass(frozen=True)
class HoldOut:
    """The rows that beta is fitted on: those that have a weight above zero, and that no probe was trained on."""

    R: ProbeLogits
    logits: np.ndarray  # The network's column of R(x). For exclusive classes, the largest of each row is zero.
    targets: np.ndarray
    weights: np.ndarray
    clusters: np.ndarray  # Exact copies, near copies and the rows of a group have the same cluster number.

    @classmethod
    def of(cls, R: ProbeLogits, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> HoldOut:
        """Select the usable rows. Raise an error if the probes were trained on more than a few of the rows."""
        _check_for_leak(R, weights > 0)
        is_used = (weights > 0) & ~R.trained_on
        if not is_used.all():
            R = R[is_used]
            logits = logits[is_used]
            targets = targets[is_used]
            weights = weights[is_used]
        return cls(R, logits, targets, weights, find_clusters(keys_of_inputs(R.source, R.keys), R.groups))

    @property
    def has_errors(self) -> bool:
        """Whether the network's prediction is wrong on any row. Of tied classes, it predicts the first."""
        return bool((self.logits.argmax(axis=1) != self.targets).any())

    @property
    def bounds_network_weight(self) -> bool:
        """Whether some label's logit is below the largest. If none is, the loss falls as the network's weight grows."""
        return bool(self.logits[np.arange(len(self.targets)), self.targets].any())

    @property
    def effective_size(self) -> float:
        """Kish's effective number of clusters."""
        return effective_sample_size(np.bincount(self.clusters, self.weights))


def _check_for_leak(R: ProbeLogits, has_weight: np.ndarray) -> None:
    """Refuse hold-out rows that the probes were trained on, or warn if there are only a few, or only near copies."""
    n_rows = int(has_weight.sum())
    n_leaked, overlap = _leaked_rows(R.source, has_weight, R.trained_on, list(R.sketches))
    if n_leaked > tolerated_overlap(n_rows):
        raise ValueError(
            f"The probes were trained on {n_leaked:,} of these {n_rows:,} hold-out rows, so the calibrator would trust "
            "them far too much. Fit it on rows that the probes never saw, or "
            + advice(shell="leave out --train.", python="pass unfitted probes, which are cross-fitted.")
        )
    n_identical = np.count_nonzero(has_weight & R.trained_on)
    if n_identical:
        warn(f"{n_identical} of {n_rows:,} hold-out rows were also in the probes' training set, and are left out.")
    if needs_diagnostics():
        warn_of(overlap_note(overlap, "hold-out set", "probes' training set"))


@reusable
def _leaked_rows(
    X: Activations, has_weight: np.ndarray, trained_on: np.ndarray, sketches: list[Sketch]
) -> tuple[int, Overlap]:
    return shared_rows(trained_on[has_weight], sketches, X[has_weight])


def check_probes(probes: Probes) -> None:
    """Refuse a value of the option `probes` unless each kind in it is an unfitted or a frozen probe estimator."""
    if isinstance(probes, list | tuple) and not probes:
        raise ValueError("probes is an empty list. Give at least one probe estimator, or None for the default.")
    for kind in listed(probes):
        if isinstance(kind, FrozenEstimator):
            continue
        if not hasattr(kind, "fit_transform") or isinstance(kind, type):
            raise TypeError(
                f"probes must be a probe estimator such as LinearProbes(), or a list of them, not {kind!r}."
            )
        try:
            check_is_fitted(kind)
        except NotFittedError:
            continue
        raise ValueError(
            "The probes are already fitted but not frozen, so scikit-learn's clone would discard their fit. Wrap them "
            "in sklearn.frozen.FrozenEstimator to keep it, or pass unfitted probes to cross-fit them."
        )


def ready_probes(calibrator: BaseEstimator) -> list[BaseEstimator]:
    """Return the calibrator's kinds of probe: frozen ones as they are, and others as clones with its options."""
    options = {}
    for name, default in _SHARED_DEFAULTS.items():
        value = getattr(calibrator, name)
        if type(value) is not type(default) or value != default:  # The type comes first, as a value may be an array.
            options[name] = value
    kinds = listed(calibrator.probes) or [calibrator.default_probes()]
    return [_clone_with_options(kind, options) for kind in kinds]


def _clone_with_options(kind: BaseEstimator, options: dict[str, object]) -> BaseEstimator:
    """Return a clone with these options, which in a Pipeline go to the last step. Frozen probes do not change."""
    if isinstance(kind, FrozenEstimator):
        return kind
    cloned = clone(kind)
    final = cloned
    while isinstance(final, Pipeline):
        final = final[-1]
    if not isinstance(final, FrozenEstimator):
        final.set_params(**options)
    return cloned


@reusing()
def with_trained_probes(calibrator: BaseEstimator, X: Activations, y: np.ndarray) -> BaseEstimator:
    """Return a clone of a `ProbeScalingCalibrator`, or of its Pipeline, with probes trained on X and frozen."""
    if isinstance(calibrator, Pipeline):
        return _pipeline_with_trained_probes(calibrator, X, y)
    kinds = ready_probes(calibrator)
    if any(isinstance(kind, FrozenEstimator) for kind in kinds):
        raise ValueError(_FROZEN_WITH_TRAIN)
    frozen = [_train_and_freeze(kind, X, y) for kind in kinds]
    return clone(calibrator).set_params(probes=_unlisted(frozen))


def _pipeline_with_trained_probes(pipeline: Pipeline, X: Activations, y: np.ndarray) -> Pipeline:
    """Train and freeze the steps up to the probes, which are a step of their own or lie inside the last step."""
    from skprobe.probes.base import BaseProbes  # This loads torch.

    *steps, (final_name, final) = clone(pipeline).steps
    for index, (name, step) in enumerate(steps):
        if isinstance(step, FrozenEstimator) and isinstance(step.estimator, BaseProbes):
            raise ValueError(_FROZEN_WITH_TRAIN)
        if not hasattr(step, "fit"):  # The step is "passthrough" or None.
            continue
        steps[index] = name, FrozenEstimator(step.fit(X, y))
        if isinstance(step, BaseProbes):
            return Pipeline([*steps, (final_name, final)])
        X = step.transform(X)
    return Pipeline([*steps, (final_name, with_trained_probes(final, X, y))])


@reusable
def _train_and_freeze(kind: BaseEstimator, X: Activations, y: np.ndarray) -> FrozenEstimator:
    return FrozenEstimator(kind.fit(X, y))


@reusing()
def transformed(probes: Probes, X: Activations) -> ProbeLogits:
    """Return R(x) for new rows, from the probes that `fit_probes` returned."""
    kinds = listed(probes)
    return _concatenated([kind.transform(X) for kind in kinds], kinds)


def logits_alone(X: Activations, labels: np.ndarray) -> ProbeLogits:
    """Return an R(x) that holds only the network's logits. Equal logits are not copies, so each row has its own key."""
    return ProbeLogits(
        source=X,
        names=[],
        blocks=[],
        tables=[],
        column_labels=labels,
        fit_id="",
        trained_on=np.zeros(len(X), bool),
        keys=np.arange(len(X), dtype=np.uint64),
    )


def _concatenated(parts: Sequence[ProbeLogits], kinds: Sequence[BaseEstimator]) -> ProbeLogits:
    """Join the logits of several kinds of probe. A kind that occurs twice has its position added to its name."""
    for part in parts:
        if not isinstance(part, ProbeLogits):
            raise TypeError(
                f"probes must be a probe estimator such as LinearProbes(), but it returned {type(part).__name__}."
            )
    if len(parts) == 1:
        return parts[0]
    names = [getattr(kind, "kind", "pipeline") for kind in kinds]
    unique_names = []
    for position, name in enumerate(names, start=1):
        unique_names.append(name if names.count(name) == 1 else f"{name}{position}")
    return concatenated(list(parts), unique_names)


def _unlisted(kinds: list[BaseEstimator]) -> Probes:
    """Return a single kind of probe as itself, and several as a list."""
    return kinds[0] if len(kinds) == 1 else kinds

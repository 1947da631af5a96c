"""DecisionPolicy: a calibrator, and thresholds on its probabilities that come with guarantees."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from skprobe.activations import Activations
from skprobe.calibrators.base import BaseCalibrator
from skprobe.calibrators.pipelines import last_step, steps_of, thawed
from skprobe.calibrators.probe_scaling import ProbeScalingCalibrator
from skprobe.common.state import StoredEstimator
from skprobe.decisions.acceptance import acceptance_thresholds, accepted
from skprobe.decisions.drift import DriftCheck, check_rows
from skprobe.decisions.guarantees import guarantees, shortfalls
from skprobe.decisions.reference import as_activations, familiarity, fit_reference
from skprobe.decisions.sets import SCORES, prediction_sets, set_thresholds
from skprobe.decisions.threshold_rows import (
    Split,
    checked_rows,
    refuse_calibration_rows,
    refuse_raw_inputs,
    split_rows,
    unseen_probabilities,
)
from skprobe.messages import check_choice, warn
from skprobe.rows.classes import columns_of, resolve_classes
from skprobe.rows.validation import check_labels, check_switch, source_of

if TYPE_CHECKING:
    from skprobe.decisions.served import ServedPolicy


class DecisionPolicy(ClassifierMixin, StoredEstimator):
    """A classifier around a calibrator, which also gives short lists of classes, and says which rows to accept.

    Each guarantee holds while new rows are like the hold-out set's, in their class frequencies too. A group, or a
    row with its copies, counts once: the guarantee is then for a random row of a new group. There are no sample
    weights, as the guarantees count rows.

    Parameters
    ----------
    calibrator : calibrator, Pipeline that ends in one, FrozenEstimator of either, or None
        None is `ProbeScalingCalibrator()`. A frozen one must have been fitted on other rows than the policy's.
    coverage : float between 0 and 1, optional
        `predict_set` holds the true class for at least this share of rows, on average over hold-out sets.
    max_error : float between 0 and 1, optional
        At most this share of the rows that `accept` passes are predicted wrongly.
    confidence : float between 0 and 1
        The least chance, over hold-out sets, that `max_error` is kept.
    by_class : bool
        Keep `coverage` for each true class, and `max_error` for all predicted classes at once.
    set_score : "probability" or "adaptive"
        Admit each class above some probability, which gives the smallest sets. Or admit classes from the top until
        they reach some total, which gives hard rows longer lists and no row an empty one.
    threshold_share : float between 0 and 1
        The share of rows that is set aside for the thresholds. With a frozen calibrator, all are used.
    random_state : int, RandomState or None

    Attributes
    ----------
    calibrator_ : the fitted calibrator
        It never saw the threshold rows.
    set_thresholds_, accept_thresholds_ : array of shape (n_classes,), or None
        The highest score in a set, and the least probability that is accepted. Infinite where rows were too few.
    n_threshold_rows_ : int
    mean_set_size_, accepted_share_ : float or None
        On the threshold rows.
    guarantees_ : list of str
        The promises and their condition, in plain words.
    reference_ : dict
        What `familiarity` and `check` compare with: a few numbers for each of up to 5,000 threshold rows.
    classes_ : array of shape (n_classes,)

    References
    ----------
    Sets by probability: Sadinle et al. (2019), "Least ambiguous set-valued classifiers with bounded error levels".
    https://arxiv.org/abs/1609.00451

    Adaptive sets: Romano et al. (2020), "Classification with valid and adaptive coverage".
    https://arxiv.org/abs/2006.02544

    `max_error`: Angelopoulos et al. (2021), "Learn then Test". https://arxiv.org/abs/2110.01052

    `familiarity`: Bates et al. (2023), "Testing for outliers with conformal p-values".
    https://arxiv.org/abs/2104.08279

    The class frequencies in `check`: Saerens et al. (2002), "Adjusting the outputs of a classifier to new a priori
    probabilities". https://doi.org/10.1162/089976602753284446
    """

    stored = (
        "calibrator_",
        "set_thresholds_",
        "accept_thresholds_",
        "n_threshold_rows_",
        "mean_set_size_",
        "accepted_share_",
        "guarantees_",
        "reference_",
    )
    __metadata_request__fit = {"groups": True}

    def __init__(
        self,
        calibrator: Any = None,
        *,
        coverage: float | None = None,
        max_error: float | None = None,
        confidence: float = 0.9,
        by_class: bool = False,
        set_score: str = "probability",
        threshold_share: float = 0.5,
        random_state: Any = 0,
    ) -> None:
        self.calibrator = calibrator
        self.coverage = coverage
        self.max_error = max_error
        self.confidence = confidence
        self.by_class = by_class
        self.set_score = set_score
        self.threshold_share = threshold_share
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the calibrator on some hold-out rows, unless it is frozen, and the thresholds on the others.

        Parameters
        ----------
        X : Activations, or logits of shape (n_rows, n_classes)
        y : array of shape (n_rows,)
            Numbers of logit columns, or class names.
        groups : array of shape (n_rows,), optional
            Rows that belong together, such as one patient's. By default those that extraction recorded.
        """
        self.__dict__.pop("classes_", None)
        self.check_options()
        X = checked_rows(X)
        y = check_labels(y, len(X))
        split = self.split(X, y, groups)
        if self._is_frozen:
            self.calibrator_ = thawed(self.calibrator)
            refuse_calibration_rows(last_step(self.calibrator_), X, y)
        else:
            self.calibrator_ = self._fit_calibrator(X, y, groups, split.fitting)
        classes = self.calibrator_.classes_
        targets = columns_of(y, classes, "calibrator's classes", "Use the labels that it was fitted on.")
        unseen, proba = unseen_probabilities(self.calibrator_, _rows_of(X, split.thresholds))
        rows = split.thresholds[unseen]
        self._fit_thresholds(proba, targets[rows])
        self.reference_ = fit_reference(self.calibrator_, _rows_of(X, rows), proba, targets[rows])
        self._copy_input_facts()
        self.classes_ = classes
        self.guarantees_ = guarantees(self)
        self._review()
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The calibrator's most probable label for each row, accepted or not."""
        check_is_fitted(self)
        refuse_raw_inputs(X)
        return self.calibrator_.predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The calibrator's probabilities, in the order of `classes_`."""
        check_is_fitted(self)
        refuse_raw_inputs(X)
        return self.calibrator_.predict_proba(X)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The calibrator's log-probabilities, in the order of `classes_`."""
        check_is_fitted(self)
        refuse_raw_inputs(X)
        return self.calibrator_.predict_log_proba(X)

    def predict_set(self, X: Any) -> np.ndarray:
        """Booleans of shape (n_rows, n_classes), in the order of `classes_`: the classes on each row's list."""
        check_is_fitted(self)
        if self.set_thresholds_ is None:
            raise ValueError("This policy has no sets. Fit it with a coverage, such as coverage=0.95.")
        return prediction_sets(self.predict_proba(X), self.set_thresholds_, self.set_score)

    def accept(self, X: Any) -> np.ndarray:
        """Booleans of shape (n_rows,): whether each row's prediction can go without review."""
        check_is_fitted(self)
        if self.accept_thresholds_ is None:
            raise ValueError("This policy has no rule for accepting. Fit it with a bound, such as max_error=0.01.")
        return accepted(self.predict_proba(X), self.accept_thresholds_)

    def familiarity(self, X: Any) -> np.ndarray:
        """P-values of shape (n_rows,): uniform on rows like the hold-out set's, and small for inputs unlike them."""
        proba = self.predict_proba(X)
        return familiarity(self.reference_, as_activations(self.calibrator_, X), proba)

    def check(self, X: Any, y: Any = None, groups: Any = None) -> DriftCheck:
        """Whether new rows have drifted from the hold-out set's. With labels, it also tests the guarantees.

        The arguments are as for `fit`, but y is optional.

        Returns
        -------
        DriftCheck
        """
        check_is_fitted(self)
        refuse_raw_inputs(X)
        return check_rows(self, X, y, groups)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    # The next four are for skprobe's own use.

    def check_options(self) -> None:
        for name in ("coverage", "max_error", "confidence", "threshold_share"):
            value = getattr(self, name)
            is_left_out = value is None and name in ("coverage", "max_error")
            if not is_left_out and not (isinstance(value, Real) and 0 < float(value) < 1):
                raise ValueError(f"{name} must be a share above 0 and below 1 (5% is 0.05); got {value!r}.")
        check_switch("by_class", self.by_class)
        check_choice("set_score", self.set_score, SCORES)
        if self.calibrator is not None and not isinstance(last_step(self.calibrator), BaseCalibrator):
            raise TypeError(
                f"calibrator must be a calibrator, or a Pipeline that ends in one, not {self.calibrator!r}."
            )

    def split(self, X: Any, y: np.ndarray, groups: Any = None) -> Split:
        """The rows for the calibrator, and those for the thresholds. They do not depend on the method."""
        return split_rows(X, y, groups, 1 if self._is_frozen else self.threshold_share, self.random_state)

    def decisions(self, X: Any, proba: np.ndarray) -> dict[str, np.ndarray]:
        """Each output beside the probabilities, by name. Columns are in the order of `classes_`, as in `proba`."""
        outputs = {}
        if self.accept_thresholds_ is not None:
            outputs["accept"] = accepted(proba, self.accept_thresholds_)
        if self.set_thresholds_ is not None:
            outputs["prediction_set"] = prediction_sets(proba, self.set_thresholds_, self.set_score)
        source = as_activations(self.calibrator_, X)
        if source.block_names or not self.reference_["scorer"]["blocks"]:
            outputs["familiarity"] = familiarity(self.reference_, source, proba)
        else:
            warn("There is no familiarity for these rows, as the policy judges it from hidden layers. Give a cache.")
        return outputs

    def served(self) -> ServedPolicy:
        """The same as a torch module."""
        from skprobe.decisions.served import ServedPolicy  # Here, so that logits alone never load torch.

        return ServedPolicy(self)

    @property
    def _is_frozen(self) -> bool:
        return isinstance(self.calibrator, FrozenEstimator)

    def _fit_calibrator(self, X: Any, y: np.ndarray, groups: Any, rows: np.ndarray) -> Any:
        if not len(rows):
            raise ValueError("X has only 1 sample or group, so none can be set aside. Use a few hundred.")
        calibrator = ProbeScalingCalibrator() if self.calibrator is None else clone(self.calibrator)
        steps = calibrator.steps if isinstance(calibrator, Pipeline) else [("", calibrator)]
        unfitted = {name: step for name, step in steps if hasattr(step, "fit") and step is thawed(step)}
        if len(np.unique(y[rows])) < len(np.unique(y)):
            for step in unfitted.values():
                _name_classes(step, X, y)
        options = {
            f"{name}__groups" if name else "groups": np.asarray(groups)[rows]
            for name, step in unfitted.items()
            if groups is not None and has_fit_parameter(step, "groups")
        }
        return calibrator.fit(_rows_of(X, rows), y[rows], **options)

    def _fit_thresholds(self, proba: np.ndarray, targets: np.ndarray) -> None:
        self.n_threshold_rows_ = len(targets)
        self.set_thresholds_: np.ndarray | None = None
        self.accept_thresholds_: np.ndarray | None = None
        self.mean_set_size_: float | None = None
        self.accepted_share_: float | None = None
        if self.coverage is not None:
            limits = set_thresholds(proba, targets, self.coverage, by_class=self.by_class, score=self.set_score)
            self.set_thresholds_ = limits
            self.mean_set_size_ = float(prediction_sets(proba, limits, self.set_score).sum(axis=1).mean())
        if self.max_error is not None:
            limits = acceptance_thresholds(proba, targets, self.max_error, self.confidence, by_class=self.by_class)
            self.accept_thresholds_ = limits
            self.accepted_share_ = float(accepted(proba, limits).mean())

    def _copy_input_facts(self) -> None:
        first = steps_of(self.calibrator_)[0]
        for name in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
            if hasattr(first, name):
                setattr(self, name, getattr(first, name))

    def _review(self) -> None:
        for text in shortfalls(self):
            warn(text)
        needs_same_mix = self.max_error is not None or (self.coverage is not None and not self.by_class)
        if needs_same_mix and getattr(last_step(self.calibrator_), "class_prior", None) is not None:
            warn(
                "class_prior changes the probabilities, but the guarantees are for the hold-out set's own class "
                "frequencies, so fewer rows may be accepted, or none. Only coverage with by_class holds at others. "
                "Use a hold-out set with the wanted ones."
            )


def _rows_of(X: Any, rows: np.ndarray) -> Any:
    return X[rows] if isinstance(source_of(X), Activations) else _safe_indexing(X, rows)


def _name_classes(step: Any, X: Any, y: np.ndarray) -> None:
    """Tell a step of all the labels, as its own rows lack some."""
    if step.get_params().get("classes", ()) is not None:
        return
    source = source_of(X)
    if isinstance(source, Activations):
        step.set_params(classes=resolve_classes(y, source.schema.n_classes, source.class_names)[0])
    elif isinstance(step, ProbeScalingCalibrator) or len(np.unique(y)) == max(X.shape[1], 2):
        step.set_params(classes=np.unique(y))

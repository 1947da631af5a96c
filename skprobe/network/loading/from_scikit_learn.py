"""Take scikit-learn's fitted MLPClassifier, alone or at the end of a Pipeline.

The classifier becomes a torch module with the same weights, and the steps before it become its preprocessor.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline
from torch import Tensor, nn

from skprobe.network.loading.loaded import LoadedModel
from skprobe.network.loading.original import Original
from skprobe.preprocessing.features import FeaturePreprocessor, RowOf

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": torch.clone,
    "logistic": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
}

_FIT_FIRST = (
    "Fit it on its training rows first, since skprobe never trains the model. scikit-learn's clone also undoes a fit, "
    "as a search does to the values in its grid: there, wrap the fitted model in sklearn.frozen.FrozenEstimator."
)


class Dense(nn.Linear):
    """One layer of an MLPClassifier with its activation. It casts its input to the precision of its weights."""

    def __init__(self, weights: np.ndarray, bias: np.ndarray, activation: str) -> None:
        n_inputs, n_outputs = weights.shape
        super().__init__(n_inputs, n_outputs, device="meta")  # On this device, no random weights are drawn.
        self.weight = nn.Parameter(torch.tensor(np.ascontiguousarray(weights.T), device="cpu"), requires_grad=False)
        self.bias = nn.Parameter(torch.tensor(bias, dtype=self.weight.dtype, device="cpu"), requires_grad=False)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return _ACTIVATIONS[self.activation](super().forward(input.to(self.weight.dtype)))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


def is_scikit_learn(model: object) -> bool:
    """Tell whether this is an estimator of scikit-learn, and not also a torch module."""
    return isinstance(model, BaseEstimator) and not isinstance(model, nn.Module)


def from_scikit_learn(model: BaseEstimator) -> LoadedModel:
    """Describe a fitted MLPClassifier, also inside a Pipeline, a FrozenEstimator or a search. It is not changed."""
    _check_is_supported(_steps_of(model)[-1])
    private = _private_copy(model)
    *earlier_steps, classifier = _steps_of(private)
    # imbalanced-learn's Pipeline uses its samplers only in `fit`.
    steps = [step for step in earlier_steps if step not in (None, "passthrough") and not hasattr(step, "fit_resample")]
    preprocessor = FeaturePreprocessor(steps, classifier)
    is_multi_label = classifier.out_activation_ == "logistic" and classifier.n_outputs_ > 1
    scores = partial(_own_probabilities, private, preprocessor, classifier.n_outputs_)
    return LoadedModel(
        _as_module(classifier),
        class_names=_class_names(classifier),
        preprocessor=preprocessor,
        original=Original(f"the {type(model).__name__}", scores, preprocessor, is_multi_label=is_multi_label),
        task="multilabel" if is_multi_label else "classes",
    )


def _class_names(classifier: MLPClassifier) -> list[Any] | None:
    """Return the classes in their own type, or None if they are just the numbers of the columns."""
    labels = classifier.classes_.tolist()
    if labels == list(range(len(labels))):
        return None
    return labels


def _unwrapped(model: Any) -> Any:
    """Return the estimator to which a FrozenEstimator or a fitted search passes its calls."""
    if isinstance(model, FrozenEstimator):
        return _unwrapped(model.estimator)
    if hasattr(model, "best_estimator_"):
        return _unwrapped(model.best_estimator_)
    return model


def _steps_of(model: Any) -> list[Any]:
    """Return the estimators that `predict_proba` runs one after another, without the wrappers around them."""
    model = _unwrapped(model)
    if isinstance(model, Pipeline):
        return [inner for _, step in model.steps for inner in _steps_of(step)]
    return [model]


def _private_copy(model: Any) -> Any:
    """Return a copy that can be called without changing the model. Even `transform` writes to some estimators."""
    model = _unwrapped(model)
    if isinstance(model, MLPClassifier):
        return copy.copy(model)  # Its weights are only read.
    if not isinstance(model, Pipeline):
        return copy.deepcopy(model)
    duplicate = copy.copy(model)
    duplicate.steps = [(name, _private_copy(step)) for name, step in model.steps]
    return duplicate


def _own_probabilities(model: Any, preprocessor: FeaturePreprocessor, n_logits: int, row: RowOf) -> Tensor:
    """Return `predict_proba` for one row. Two classes have one logit, so only the second's probability is given."""
    (probabilities,) = model.predict_proba(preprocessor.own_columns(row.as_batch()))
    return torch.tensor(probabilities[-n_logits:])


def _check_is_supported(estimator: Any) -> None:
    """Refuse anything but a fitted MLPClassifier of two or more classes or labels."""
    name = type(estimator).__name__
    if hasattr(estimator, "refit") and hasattr(estimator, "cv") and hasattr(estimator, "estimator"):
        if not hasattr(estimator, "cv_results_"):
            raise ValueError(f"The {name} is not fitted. {_FIT_FIRST}")
        raise ValueError(
            f"The {name} holds no fitted model, because it has refit=False. Fit one with its best_params_."
        )
    if not isinstance(estimator, MLPClassifier):
        raise TypeError(_why_not_supported(estimator))
    if not hasattr(estimator, "coefs_"):
        raise ValueError(f"The {name} is not fitted. {_FIT_FIRST}")
    if len(estimator.classes_) < 2:
        raise ValueError(f"The {name} was fitted on one class. Fit it on rows of at least two.")


def _why_not_supported(estimator: Any) -> str:
    """Return the cause and the fix for a last step that is not an MLPClassifier."""
    name = type(estimator).__name__
    has_tags = isinstance(estimator, BaseEstimator)
    if isinstance(getattr(estimator, "module_", None), nn.Module):  # It is a network of skorch.
        return f"The {name} wraps a torch module. Give that as the model: it is its attribute module_."
    if has_tags and is_regressor(estimator):
        return (
            f"The {name} is a regressor: it predicts numbers, and skprobe calibrates the probabilities of classes. "
            "Fit an MLPClassifier."
        )
    if not (has_tags and is_classifier(estimator)) and not hasattr(estimator, "predict_proba"):
        return f"The model ends in {estimator!r:.60}, which is not a classifier. End it in a fitted MLPClassifier."
    rows = "Activations.from_probabilities(model.predict_proba(inputs), model.classes_)"
    if not hasattr(estimator, "predict_proba"):
        rows = "Activations({}, model.decision_function(inputs), class_names=model.classes_)"
    return (
        f"Of scikit-learn's classifiers, skprobe reads the hidden layers of MLPClassifier only, and this is a {name}. "
        f"Calibrate its outputs instead: fit a calibrator such as TemperatureCalibrator on {rows}, as docs/recipes.md "
        "shows."
    )


def _as_module(classifier: MLPClassifier) -> nn.Sequential:
    """Return a module with the layers hidden1, hidden2, ... and output. For two classes it gives one logit."""
    *hidden, last = zip(classifier.coefs_, classifier.intercepts_, strict=True)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for depth, (weights, bias) in enumerate(hidden, 1):
        layers[f"hidden{depth}"] = Dense(weights, bias, classifier.activation)
    layers["output"] = Dense(*last, "identity")
    return nn.Sequential(layers).eval()
